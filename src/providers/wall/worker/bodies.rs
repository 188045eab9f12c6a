//! The bodies that pass through a pod's server. Each counts against the pod's budget until its last byte is dropped.

use std::fmt::Display;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Body;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use crate::model::limits;
use crate::providers::budget::{Hold, OverBudget, Pool};

struct Counted {
    content: Vec<u8>,
    _hold: Hold,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}

pub(crate) fn counted(content: Vec<u8>, pool: &Pool) -> Result<Bytes> {
    let mut hold = pool.hold();
    hold.resize(content.capacity())?;
    Ok(Bytes::from_owner(Counted {
        content,
        _hold: hold,
    }))
}

pub(crate) async fn read(
    mut body: impl Body<Data = Bytes, Error: Display> + Unpin,
    pool: &Pool,
) -> Result<Bytes> {
    let most = limits::METADATA_BODY_BYTES;
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(most);
    let mut hold = pool.hold();
    hold.resize(declared.min(most))?;
    let mut content = Vec::with_capacity(declared.min(most));
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| anyhow!("{error}"))?;
        let chunk = frame.into_data().unwrap_or_default();
        ensure!(
            content.len() + chunk.len() <= most,
            "the body is over the limit of {most} bytes"
        );
        content.extend_from_slice(&chunk);
        hold.resize(content.capacity())?;
    }
    Ok(Bytes::from_owner(Counted {
        content,
        _hold: hold,
    }))
}

/// As `read`, for what the pod sends.
pub(crate) async fn read_request(
    body: impl Body<Data = Bytes, Error: Display> + Unpin,
    pool: &Pool,
) -> Result<Bytes> {
    let time = limits::METADATA_BODY_TIME;
    timeout(time, read(body, pool))
        .await
        .with_context(|| format!("the body was not sent within {time:?}, the limit"))?
}

/// The status that tells a client of this failure.
pub(crate) fn status_for(error: &anyhow::Error) -> StatusCode {
    if error.is::<OverBudget>() {
        StatusCode::TOO_MANY_REQUESTS
    } else if error.is::<Elapsed>() {
        StatusCode::REQUEST_TIMEOUT
    } else {
        StatusCode::INTERNAL_SERVER_ERROR
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures_util::stream;
    use http_body_util::{Full, StreamBody};
    use hyper::body::Frame;

    use super::*;
    use crate::providers::budget::tests::budget;

    #[tokio::test(start_paused = true)]
    async fn a_body_has_a_size_a_deadline_and_a_place_in_the_pods_budget() {
        let pool = &budget().bodies;
        let of_size = |size| read_request(Full::new(Bytes::from(vec![0; size])), pool);
        let status = |result: Result<Bytes>| status_for(&result.unwrap_err()).as_u16();
        let most = limits::METADATA_BODY_BYTES;
        assert_eq!(status(of_size(most + 1).await), 500);

        let silent = StreamBody::new(stream::pending::<Result<Frame<Bytes>, Infallible>>());
        assert_eq!(status(read_request(silent, pool).await), 408);

        let mut kept = Vec::new();
        for _ in 0..limits::BODY_BYTES.pod / most {
            kept.push(of_size(most).await.unwrap());
        }
        assert_eq!(status(of_size(1).await), 429);
        assert_eq!(status(counted(vec![0], pool)), 429);
        kept.pop();
        assert_eq!(of_size(most).await.unwrap().len(), most);
    }
}
