//! Reads a request's body. Only what has arrived is charged, so an upload that stalls keeps nothing from others.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use crate::allowance::Holding;
use crate::api::access::{Caller, discard};
use crate::api::connection::Activity;
use crate::api::error::ApiError;

/// An upload may fall this far behind a pace of 100 kB a second.
const MAX_LAG: Duration = Duration::from_secs(30);
const TIME_PER_BYTE: Duration = Duration::from_micros(10);

/// A request's body, not yet read, and who sent it.
pub(in crate::api) struct Upload {
    body: Body,
    caller: Caller,
    connection: Activity,
}

impl<S: Sync> FromRequest<S> for Upload {
    type Rejection = Infallible;

    async fn from_request(mut request: Request, _: &S) -> Result<Upload, Infallible> {
        let caller = request.extensions_mut().remove().expect("access has been checked");
        let connection = request.extensions_mut().remove().unwrap_or_default();
        Ok(Upload { caller, connection, body: request.into_body() })
    }
}

impl Upload {
    pub(in crate::api) fn into_body(self) -> Body {
        self.body
    }

    pub(in crate::api) async fn read(self, limit: usize, holding: &mut Holding) -> Result<(Vec<u8>, Caller), ApiError> {
        Ok((read(self.body, &self.connection, limit, holding).await?, self.caller))
    }
}

async fn read(body: Body, connection: &Activity, limit: usize, holding: &mut Holding) -> Result<Vec<u8>, ApiError> {
    let most = body.size_hint().exact().map_or(limit, |length| length as usize);
    let (mut chunks, mut bytes, mut patience) = (body.into_data_stream(), Vec::new(), MAX_LAG);
    if most > limit {
        discard(chunks);
        return Err(ApiError::TooLarge(limit));
    }
    loop {
        let asked = Instant::now();
        let chunk = timeout(patience, connection.receiving(chunks.next())).await.map_err(|_| ApiError::Stalled)?;
        let Some(chunk) = chunk.transpose().map_err(|error| ApiError::Body(error.to_string()))? else {
            return Ok(bytes);
        };
        patience = (patience.saturating_sub(asked.elapsed()) + TIME_PER_BYTE * chunk.len() as u32).min(MAX_LAG);
        let length = bytes.len() + chunk.len();
        if length > most {
            discard(chunks);
            return Err(ApiError::TooLarge(limit));
        } else if length > bytes.capacity() {
            let capacity = (2 * length).min(most);
            holding.resize(capacity).await;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&chunk);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;
    use crate::allowance::Allowance;

    #[tokio::test]
    async fn a_body_is_limited_and_charged_as_it_arrives() {
        let chunks = |count| stream::iter(vec![Ok::<_, Infallible>("0123456789"); count]);
        let (connection, mut holding) = (Activity::default(), Allowance::new(1 << 20).holding());
        let stalled = Body::from_stream(chunks(1).chain(stream::pending()));
        assert!(read(stalled, &connection, 100, &mut holding).now_or_never().is_none());
        assert_eq!(holding.bytes(), 20);
        assert_eq!(read(Body::from_stream(chunks(10)), &connection, 100, &mut holding).await.unwrap().len(), 100);
        for body in [Body::from_stream(chunks(11)), Body::from(vec![0; 101])] {
            assert!(matches!(read(body, &connection, 100, &mut holding).await, Err(ApiError::TooLarge(100))));
        }
    }
}
