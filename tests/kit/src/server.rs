//! Just enough of an HTTP server and client for stand-ins, and for requests that a real client would tidy up.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;

use crate::node;

pub struct Request {
    pub method: String,
    pub path: String,
    pub peer: std::net::IpAddr,
    /// The name that the client gave in its TLS greeting.
    pub server_name: Option<String>,
    /// The headers in lower case, and as they came.
    pub head: String,
    raw_head: String,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self
            .raw_head
            .lines()
            .filter_map(|line| line.split_once(':'));
        headers
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map_or("", |(_, value)| value.trim())
    }

    pub fn form(&self, name: &str) -> String {
        form_urlencoded::parse(&self.body)
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into())
            .unwrap_or_default()
    }

    /// Sends it on as it came, so that a signature still holds.
    pub fn forward(&self, address: &str) -> io::Result<Response> {
        let Self { method, path, .. } = self;
        let headers = self.raw_head.replace('\n', "\r\n");
        let head = format!("{method} {path} HTTP/1.1\r\n{headers}\r\n");
        let mut response =
            Client::connect(address)?.send(&[head.as_bytes(), &self.body].concat())?;
        response.head.clear();
        Ok(response)
    }
}

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn new(status: u16, body: impl ToString) -> Self {
        Self {
            status,
            head: "content-type: application/json\r\n".into(),
            body: body.to_string(),
        }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body)
            .unwrap_or_else(|_| panic!("not JSON: {} {}", self.status, self.body))
    }
}

/// The first line's words, the headers, and the body.
fn read_message(stream: &mut impl BufRead) -> io::Result<(Vec<String>, String, Vec<u8>)> {
    let mut lines = stream.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let head: String = lines
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .map(|line| line + "\n")
        .collect();
    let length = head.lines().find_map(|line| {
        line.to_lowercase()
            .strip_prefix("content-length:")?
            .trim()
            .parse()
            .ok()
    });
    let mut body = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut body)?;
    Ok((first.split(' ').map(String::from).collect(), head, body))
}

/// Serves for as long as the process lives. With `tls`, the certificate is from the node's authority.
pub fn serve(
    address: &str,
    tls: bool,
    handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
) {
    let pem = std::fs::read(format!("{}/server.pem", node::FOLDER)).unwrap();
    let certificate = CertificateDer::from_pem_slice(&pem).unwrap();
    let key = PrivateKeyDer::from_pem_slice(&pem).unwrap();
    #[allow(deprecated, reason = "the provider that Bookend uses")]
    let config = Arc::new(
        rustls::ServerConfig::builder()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap(),
    );
    accept(address, move |mut stream| {
        let peer = stream.peer_addr()?.ip();
        if !tls {
            return answer(stream, peer, None, &handler);
        }
        let mut connection = rustls::ServerConnection::new(config.clone()).unwrap();
        connection.complete_io(&mut stream)?;
        let server_name = connection.server_name().map(String::from);
        let stream = rustls::StreamOwned::new(connection, stream);
        answer(stream, peer, server_name.as_deref(), &handler)
    });
}

fn accept(address: &str, handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) {
    let listener = TcpListener::bind(address).unwrap();
    let handle = Arc::new(handle);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || stream.set_nodelay(true).and_then(|()| handle(stream)));
        }
    });
}

fn answer(
    stream: impl Read + Write,
    peer: std::net::IpAddr,
    server_name: Option<&str>,
    handler: &impl Fn(&Request) -> Response,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let (words, head, body) = read_message(&mut stream)?;
        let Response { status, head, body } = handler(&Request {
            method: words[0].clone(),
            path: words[1].clone(),
            peer,
            server_name: server_name.map(String::from),
            head: head.to_lowercase(),
            raw_head: head,
            body,
        });
        stream.get_mut().write_all(
            format!(
                "HTTP/1.1 {status} X\r\n{head}content-length: {}\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )?;
        stream.get_mut().flush()?;
    }
}

/// Passes connections on, and holds back all that a client sends by `delay`.
pub fn relay(address: &str, target: String, delay: std::time::Duration) {
    accept(address, move |mut client| {
        let mut server = TcpStream::connect(&target)?;
        server.set_nodelay(true)?;
        let mut from_server = server.try_clone()?;
        let mut to_client = client.try_clone()?;
        std::thread::spawn(move || {
            (
                io::copy(&mut from_server, &mut to_client),
                to_client.shutdown(std::net::Shutdown::Both),
            )
        });
        let (queue, queued) = std::sync::mpsc::channel::<(std::time::Instant, Vec<u8>)>();
        std::thread::spawn(move || {
            for (at, bytes) in queued {
                std::thread::sleep(delay.saturating_sub(at.elapsed()));
                server.write_all(&bytes)?;
            }
            server.shutdown(std::net::Shutdown::Both)
        });
        let mut buffer = [0; 16 << 10];
        while let count @ 1.. = client.read(&mut buffer)? {
            queue
                .send((std::time::Instant::now(), buffer[..count].into()))
                .map_err(io::Error::other)?;
        }
        Ok(())
    });
}

/// An HTTPS proxy. It sends on each address that it is asked to connect to.
pub fn proxy(address: &str) -> std::sync::mpsc::Receiver<String> {
    let (asked, targets) = std::sync::mpsc::channel();
    accept(address, move |mut client| {
        let (words, ..) = read_message(&mut BufReader::new(&client))?;
        let mut server = TcpStream::connect(&words[1])?;
        let _ = asked.send(words[1].clone());
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut from_server = server.try_clone()?;
        let mut to_client = client.try_clone()?;
        std::thread::spawn(move || io::copy(&mut from_server, &mut to_client));
        io::copy(&mut client, &mut server).map(drop)
    });
    targets
}

/// One connection, on which requests go out exactly as they are written.
pub struct Client(BufReader<TcpStream>);

impl Client {
    pub fn connect(address: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(crate::WAIT_LIMIT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// `headers` are whole lines.
    pub fn get(&mut self, path: &str, headers: &str) -> io::Result<Response> {
        self.send(format!("GET {path} HTTP/1.1\r\nHost: metadata\r\n{headers}\r\n").as_bytes())
    }

    fn send(&mut self, request: &[u8]) -> io::Result<Response> {
        self.0.get_mut().write_all(request)?;
        let (words, head, body) = read_message(&mut self.0)?;
        Ok(Response {
            status: words[1].parse().unwrap(),
            head: head.to_lowercase(),
            body: String::from_utf8_lossy(&body).into(),
        })
    }
}
