//! What the containers of `self-test` run. Bookend's image has no other program, and is on every node already.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7070);
/// Longer than kubelet takes to start the next container.
const LATENESS: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub(crate) enum Part {
    /// Read the token whose file this variable names
    ReadToken { variable: String },
    /// Be a sidecar that is slow to start
    ListenLate,
    /// Call it at once
    Call,
    /// Be a sidecar that crashes at its first call
    CrashWhenCalled,
    /// Call it until it has answered twice
    CallTwice,
}

impl Part {
    pub(crate) fn play(self) -> Result<()> {
        match self {
            Self::ReadToken { variable } => read_token(&variable),
            Self::ListenLate => {
                sleep(LATENESS);
                TcpListener::bind(ADDRESS)?.incoming().for_each(drop);
                Ok(())
            }
            Self::Call => TcpStream::connect(ADDRESS)
                .map(drop)
                .context("the main container ran before its sidecar was ready"),
            Self::CrashWhenCalled => {
                TcpListener::bind(ADDRESS)?.accept()?;
                bail!("the sidecar crashes, as it is meant to")
            }
            Self::CallTwice => {
                call_patiently().context("the sidecar never listened")?;
                sleep(POLL);
                call_patiently().context("the sidecar was not started again after its crash")?;
                // Its second crash would race the stop.
                sleep(LATENESS);
                Ok(())
            }
        }
    }
}

fn read_token(variable: &str) -> Result<()> {
    let file = std::env::var(variable).with_context(|| format!("it has no {variable}"))?;
    let token = std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?;
    ensure!(token.split('.').count() == 3, "{file} holds no token");
    Ok(())
}

fn call_patiently() -> std::io::Result<()> {
    let began = Instant::now();
    loop {
        match TcpStream::connect(ADDRESS) {
            Err(_) if began.elapsed() < PATIENCE => sleep(POLL),
            result => return result.map(drop),
        }
    }
}
