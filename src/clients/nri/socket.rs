//! Where a plugin dials the runtime.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use super::NRI_REMEDY;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// containerd's NRI socket, or the simulation's model of it.
pub(crate) trait Socket: Send + Sync {
    /// Fails if there is nothing to dial. It costs the runtime nothing.
    fn check(&self) -> Result<()>;

    fn dial(&self) -> BoxFuture<'_, Result<Box<dyn Duplex>>>;
}

impl Socket for PathBuf {
    fn check(&self) -> Result<()> {
        let path = self.display();
        ensure!(
            self.exists(),
            "cannot connect to the NRI socket {path}: there is none ({NRI_REMEDY})"
        );
        Ok(())
    }

    fn dial(&self) -> BoxFuture<'_, Result<Box<dyn Duplex>>> {
        Box::pin(async move {
            let path = self.display();
            match UnixStream::connect(self).await {
                Ok(stream) => Ok(Box::new(stream) as _),
                Err(error) => Err(anyhow!(
                    "cannot connect to the NRI socket {path}: {error} ({NRI_REMEDY})"
                )),
            }
        })
    }
}
