//! Writes the redirect into the current network namespace, as nftables rules over netlink. In `nft`'s words:
//!
//! ```text
//! table ip bookend {
//!     chain output {
//!         type nat hook output priority -150;
//!         ip daddr ADDRESS tcp dport PORT meta mark MARK dnat to ADDRESS:PORT
//!         ip daddr ADDRESS tcp dport PORT dnat to LISTENER
//!     }
//! }
//! ```
//!
//! The first translation that a connection meets is its only one, and meshes hook in later, at -100. So the second
//! rule wins over a mesh's, and the first keeps what Bookend passes through from going round by the mesh's proxy.
//!
//! The crates for this link a C library or need clang, and two rules are little to encode.

use std::io::{self, Read, Write};
use std::net::SocketAddrV4;
use std::time::Duration;

use nix::libc;
use socket2::{Domain, Protocol, Socket, Type};

/// On the connections that Bookend passes through. It shares no bit with the attributes of kube-proxy, Cilium or Calico.
pub(super) const MARK: u32 = 0x0000_00b0;

const REGISTER: u32 = libc::NFT_REG_1 as u32;
const SECOND_REGISTER: u32 = libc::NFT_REG_2 as u32;

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn name(kind: u16, value: &str) -> Vec<u8> {
    attribute(kind, format!("{value}\0").as_bytes())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | libc::NLA_F_NESTED as u16, &parts.concat())
}

// The numbers of the attributes below are those of linux/netfilter/nf_tables.h.
fn expression(kind: &str, parts: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[name(1, kind), nested(2, parts)])
}

fn equals(value: &[u8]) -> Vec<u8> {
    expression(
        "cmp",
        &[
            number(1, REGISTER),
            number(2, libc::NFT_CMP_EQ as u32),
            nested(3, &[attribute(1, value)]),
        ],
    )
}

fn meta_is(key: i32, value: &[u8]) -> Vec<u8> {
    [
        expression("meta", &[number(1, REGISTER), number(2, key as u32)]),
        equals(value),
    ]
    .concat()
}

fn header_has(header: i32, offset: u32, value: &[u8]) -> Vec<u8> {
    let load = [
        number(1, REGISTER),
        number(2, header as u32),
        number(3, offset),
        number(4, value.len() as u32),
    ];
    [expression("payload", &load), equals(value)].concat()
}

fn translate_to(to: SocketAddrV4) -> Vec<u8> {
    let set = |register, value: &[u8]| {
        expression(
            "immediate",
            &[number(1, register), nested(2, &[attribute(1, value)])],
        )
    };
    let nat = [
        number(1, libc::NFT_NAT_DNAT as u32),
        number(2, libc::NFPROTO_IPV4 as u32),
        number(3, REGISTER),
        number(5, SECOND_REGISTER),
    ];
    [
        set(REGISTER, &to.ip().octets()),
        set(SECOND_REGISTER, &to.port().to_be_bytes()),
        expression("nat", &nat),
    ]
    .concat()
}

fn message(kind: i32, flags: i32, family: i32, resource: i32, body: &[Vec<u8>]) -> Vec<u8> {
    let body = [
        &[family as u8, 0][..],
        &(resource as u16).to_be_bytes(),
        &body.concat(),
    ]
    .concat();
    let flags = (flags | libc::NLM_F_REQUEST) as u16;
    [
        &(16 + body.len() as u32).to_ne_bytes()[..],
        &(kind as u16).to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &body,
    ]
    .concat()
}

/// The messages of one transaction, which replaces any earlier rules with no moment in between.
fn changes(address: SocketAddrV4, listener: SocketAddrV4) -> Vec<Vec<u8>> {
    let change = |kind: i32, flags, body: &[Vec<u8>]| {
        message(
            libc::NFNL_SUBSYS_NFTABLES << 8 | kind,
            flags | libc::NLM_F_ACK,
            libc::NFPROTO_IPV4,
            0,
            body,
        )
    };
    let table = || name(1, "bookend");
    let hook = nested(
        4,
        &[
            number(1, libc::NF_INET_LOCAL_OUT as u32),
            number(2, (-150i32).cast_unsigned()),
        ],
    );
    let rule = |rest: Vec<u8>| {
        let expressions = [
            header_has(libc::NFT_PAYLOAD_NETWORK_HEADER, 16, &address.ip().octets()),
            meta_is(libc::NFT_META_L4PROTO, &[libc::IPPROTO_TCP as u8]),
            header_has(
                libc::NFT_PAYLOAD_TRANSPORT_HEADER,
                2,
                &address.port().to_be_bytes(),
            ),
            rest,
        ];
        change(
            libc::NFT_MSG_NEWRULE,
            libc::NLM_F_CREATE | libc::NLM_F_APPEND,
            &[table(), name(2, "output"), nested(4, &expressions)],
        )
    };
    vec![
        change(libc::NFT_MSG_NEWTABLE, libc::NLM_F_CREATE, &[table()]),
        change(
            libc::NFT_MSG_NEWCHAIN,
            libc::NLM_F_CREATE,
            &[table(), name(3, "output"), hook, name(7, "nat")],
        ),
        change(libc::NFT_MSG_DELRULE, 0, &[table(), name(2, "output")]),
        rule(
            [
                meta_is(libc::NFT_META_MARK, &MARK.to_ne_bytes()),
                translate_to(address),
            ]
            .concat(),
        ),
        rule(translate_to(listener)),
    ]
}

pub(super) fn install(address: SocketAddrV4, listener: SocketAddrV4) -> io::Result<()> {
    let changes = changes(address, listener);
    let bracket = |kind| message(kind, 0, libc::AF_UNSPEC, libc::NFNL_SUBSYS_NFTABLES, &[]);
    let send = || {
        let mut socket = Socket::new(
            Domain::from(libc::AF_NETLINK),
            Type::from(libc::SOCK_RAW),
            Some(Protocol::from(libc::NETLINK_NETFILTER)),
        )?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        socket.write_all(
            &[
                bracket(libc::NFNL_MSG_BATCH_BEGIN),
                changes.concat(),
                bracket(libc::NFNL_MSG_BATCH_END),
            ]
            .concat(),
        )?;
        for _ in &changes {
            // Each acknowledgement is a datagram: a header of 16 bytes, then 0 or a negative error number.
            let mut reply = [0; 20];
            socket.read_exact(&mut reply)?;
            let [.., a, b, c, d] = reply;
            if let error @ ..0 = i32::from_ne_bytes([a, b, c, d]) {
                return Err(io::Error::from_raw_os_error(-error));
            }
        }
        Ok(())
    };
    send().map_err(|error| {
        io::Error::other(format!(
            "cannot add the redirect, which needs NET_ADMIN and nf_tables: {error}"
        ))
    })
}
