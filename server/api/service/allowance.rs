//! Keeps requests inside the memory that the plan gives them.
//!
//! Half of it is for bodies, from their first byte until their prompts are queued, and half for replies, from then
//! until they have been sent. A request waits for its share of each in turn. No reply ever waits for a body's share,
//! so they cannot deadlock.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::api::access::discard;
use crate::api::error::ApiError;
use crate::api::prompt::Prompt;
use crate::api::request::Options;

/// Parsing, rendering and tokenizing a body take up to this many times its size.
const BODY_COPIES: usize = 16;
/// Others may be waiting for an upload's share, so it may fall only this far behind a pace of 100 kB a second.
const UPLOAD_LAG: Duration = Duration::from_secs(30);
const UPLOAD_TIME_PER_BYTE: Duration = Duration::from_micros(10);

/// A choice's channel, sampler and job.
const CHOICE_BYTES: usize = 5 << 10;
/// A grammar, and the states that following it usually builds up.
const CONSTRAINT_BYTES: usize = 2 << 20;
/// A token of a prompt or a reply, and the copies of its text.
const TOKEN_BYTES: usize = 16;
/// A scored token, and each of its alternatives, as numbers and then as JSON. Chat's shape is the longer.
const ECHOED_SCORE_BYTES: (usize, usize) = (176, 36);
const GENERATED_SCORE_BYTES: (usize, usize) = (256, 96);

pub(super) struct Allowance {
    bodies: Budget,
    replies: Budget,
}

struct Budget {
    bytes: usize,
    free: Arc<Semaphore>,
}

impl Budget {
    fn new(bytes: u64) -> Budget {
        let bytes = bytes.min(u32::MAX.into()) as usize;
        Budget { bytes, free: Arc::new(Semaphore::new(bytes)) }
    }

    /// Waits, in order of arrival, for this many bytes, or for all that there are.
    async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        let bytes = bytes.min(self.bytes) as u32;
        Arc::clone(&self.free).acquire_many_owned(bytes).await.expect("the semaphore is never closed")
    }
}

impl Allowance {
    pub(super) fn new(bytes: u64) -> Allowance {
        Allowance { bodies: Budget::new(bytes / 2 / BODY_COPIES as u64), replies: Budget::new(bytes / 2) }
    }

    pub(super) fn body_limit(&self) -> usize {
        self.bodies.bytes
    }

    /// A body of unknown length holds the largest share until it has arrived.
    pub(super) async fn read(&self, body: Body) -> Result<(Vec<u8>, OwnedSemaphorePermit), ApiError> {
        let limit = self.body_limit();
        let declared = body.size_hint().exact().map_or(limit, |length| length as usize);
        let mut chunks = body.into_data_stream();
        if declared <= limit {
            let mut share = self.bodies.take(declared).await;
            let mut bytes = Vec::with_capacity(declared);
            let mut deadline = Instant::now() + UPLOAD_LAG;
            loop {
                let chunk = timeout_at(deadline, chunks.next()).await.map_err(|_| ApiError::Stalled)?;
                match chunk.transpose().map_err(|error| ApiError::Body(error.to_string()))? {
                    Some(chunk) if bytes.len() + chunk.len() > limit => break,
                    Some(chunk) => {
                        bytes.extend_from_slice(&chunk);
                        let earned = UPLOAD_TIME_PER_BYTE * chunk.len() as u32;
                        deadline = (deadline + earned).min(Instant::now() + UPLOAD_LAG);
                    }
                    None => {
                        drop(share.split(declared - bytes.len()));
                        return Ok((bytes, share));
                    }
                }
            }
        }
        discard(chunks);
        Err(ApiError::TooLarge(limit))
    }

    /// The share for the longest replies that a request can get. It is refused only if what is certain does not fit,
    /// because most replies end long before their ceiling.
    pub(super) async fn reply(
        &self,
        prompts: &[Prompt],
        options: &Options,
        window: usize,
    ) -> Result<OwnedSemaphorePermit, ApiError> {
        let per_token = |scored: bool, (score, alternative)| match options.logprobs {
            Some(alternatives) if scored => score + alternatives * alternative,
            _ if options.token_ids => 2 * TOKEN_BYTES,
            _ => TOKEN_BYTES,
        };
        // A stop string has a table with a word for each of its bytes.
        let stops: usize = options.stop.iter().map(|stop| stop.len() * (1 + size_of::<usize>())).sum();
        let per_choice = CHOICE_BYTES + stops + size_of_val(&options.sampling.logit_bias[..]);
        let (mut certain, mut possible) = (0, 0usize);
        for Prompt { tokens, format, constraint, .. } in prompts {
            let length = tokens.len();
            possible = possible.saturating_add(format.bytes() + constraint.as_ref().map_or(0, |_| CONSTRAINT_BYTES));
            certain += options.samples * (per_choice + length * per_token(options.echo, ECHOED_SCORE_BYTES));
            let generated = options.max_tokens.unwrap_or(window).min(window - length);
            let bytes = generated.saturating_mul(options.samples * per_token(true, GENERATED_SCORE_BYTES));
            possible = possible.saturating_add(bytes);
        }
        if certain > self.replies.bytes {
            return Err(ApiError::ReplyTooLarge { needed: certain, limit: self.replies.bytes });
        }
        Ok(self.replies.take(possible.saturating_add(certain)).await)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::pin::pin;

    use futures_util::{FutureExt, stream};

    use super::*;

    fn chunked(chunks: usize) -> Body {
        Body::from_stream(stream::iter(vec![Ok::<_, Infallible>("0123456789"); chunks]))
    }

    #[tokio::test]
    async fn bodies_wait_for_each_other_whether_or_not_they_state_a_length() {
        let allowance = Allowance::new(100 * 2 * BODY_COPIES as u64);
        for body in [chunked(11), Body::from(vec![0; 101])] {
            assert!(matches!(allowance.read(body).await, Err(ApiError::TooLarge(100))));
        }
        let first = allowance.read(chunked(6)).await.unwrap();
        let _second = allowance.read(Body::from(vec![0; 40])).now_or_never().unwrap().unwrap();
        let mut third = pin!(allowance.read(Body::from("!")));
        assert!(third.as_mut().now_or_never().is_none());
        drop(first);
        assert_eq!(third.await.unwrap().0, b"!");
    }
}
