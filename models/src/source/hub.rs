//! A client for the Hugging Face hub's HTTP API: list a repository, describe a file, and read a range of it.

use std::error::Error;
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::{Deserialize, Serialize};

use super::text::read_text;
use super::variables::{is_on, location, variable};

const RETRIES: u32 = 5;
const MOST_REDIRECTS: usize = 10;
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 60);

/// A commit's files, as the hub's API lists them. It is kept, so that the same choice is made without the network.
#[derive(Deserialize, Serialize)]
pub(super) struct Listing {
    pub sha: String,
    pub siblings: Vec<Sibling>,
    /// The commits that the same revision named at earlier downloads, the latest first.
    #[serde(default)]
    pub earlier: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Sibling {
    pub rfilename: String,
}

pub(super) struct RemoteFile {
    url: Url,
    /// The entity tag, which names the file's blob.
    pub etag: String,
    pub size: u64,
}

/// Whether a name from outside is safe as one part of a path.
pub(super) fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Why a request brought nothing.
pub(super) struct HubFailure {
    pub why: String,
    /// Whether the same request might do better a little later.
    pub is_passing: bool,
}

/// The waits between attempts that bring nothing. They double, and come to an end.
#[derive(Default)]
pub(super) struct Backoff(u32);

impl Backoff {
    pub fn next(&mut self) -> Option<Duration> {
        self.0 += 1;
        (self.0 <= RETRIES).then(|| Duration::from_millis(125 << self.0))
    }
}

/// A connection to the hub. Its errors are reasons, for `SourceError::Hub`.
pub(super) struct HubClient {
    endpoint: Url,
    token: Option<String>,
    /// It follows no redirect by itself.
    client: Client,
}

impl HubClient {
    pub fn connect(offline: bool) -> Result<HubClient, String> {
        if offline {
            return Err("--offline allows only what is in the cache; start once without it".to_owned());
        }
        if is_on("HF_HUB_OFFLINE") {
            return Err(
                "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set, so only what is in the cache can be used".to_owned()
            );
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host).ok_or("HF_ENDPOINT is not a URL")?;
        let saved_token = || read_text(&location("HF_TOKEN_PATH", "token").ok()?).ok();
        let token = variable("HF_TOKEN").or_else(saved_token).map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"));

        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(30), |seconds| seconds.parse::<u32>());
        let timeout =
            Duration::from_secs(seconds.or(Err("HF_HUB_DOWNLOAD_TIMEOUT is not a number of seconds"))?.into());
        let builder = Client::builder().user_agent(concat!("candor/", env!("CARGO_PKG_VERSION")));
        let client = builder.timeout(timeout).redirect(Policy::none()).build().map_err(|error| root_cause(&error))?;
        Ok(HubClient { endpoint, token, client })
    }

    fn url<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(segments);
        url
    }

    /// Only the hub's own origin gets the token. A `HEAD` stops at the redirect to the file store, since it is the hub's
    /// answer that describes the file.
    fn follow(&self, method: &Method, url: &Url, range: Option<&Range<u64>>) -> Result<Response, String> {
        let (mut url, hub) = (url.clone(), self.endpoint.origin());
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.client.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == hub) {
                request = request.bearer_auth(token);
            }
            if let Some(Range { start, end }) = range {
                request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
            }
            let response = request.send().map_err(|error| {
                let (host, cause) = (url.origin().ascii_serialization(), root_cause(&error));
                format!("{host} did not answer ({cause}); check the network, any proxy, and HF_ENDPOINT")
            })?;
            let next = header(&response, "location").filter(|_| response.status().is_redirection());
            match next.and_then(|next| url.join(next).ok()) {
                Some(next) if method != Method::HEAD || next.origin() == hub => url = next,
                _ => return Ok(response),
            }
        }
        Err("the redirects do not end; check HF_ENDPOINT".to_owned())
    }

    /// Waits while the hub is busy, for as long as it asks.
    fn send(&self, method: Method, url: &Url, range: Option<&Range<u64>>) -> Result<Response, HubFailure> {
        let (hub, start, mut backoff) =
            (self.endpoint.origin().ascii_serialization(), Instant::now(), Backoff::default());
        let advice = loop {
            let response = self.follow(&method, url, range).map_err(|why| HubFailure { why, is_passing: true })?;
            let status = response.status();
            let advice = match status.as_u16() {
                ..=399 => return Ok(response),
                401 | 403 | 404 => {
                    break format!(
                        "{status}; check the name, and for a private or gated model set HF_TOKEN to a token with access"
                    );
                }
                429 => "try again later, or set HF_TOKEN, which has a higher limit",
                408 | 500.. => "try again later",
                _ => break status.to_string(),
            };
            let asked = asked_wait(&response).map(|wait| wait.max(Duration::from_millis(500)));
            match asked.or_else(|| backoff.next()).filter(|wait| start.elapsed().saturating_add(*wait) < LONGEST_WAIT) {
                Some(wait) => {
                    tracing::warn!("{hub} answered {status}; asking again in {:.1} s", wait.as_secs_f32());
                    thread::sleep(wait);
                }
                None => break format!("{status}; {advice}"),
            }
        };
        Err(HubFailure { why: format!("{hub} answered {advice}"), is_passing: false })
    }

    pub fn list(&self, id: &str, revision: &str) -> Result<Listing, String> {
        let url = self.url(["api", "models"].into_iter().chain(id.split('/')).chain(["revision", revision]));
        let response = self.send(Method::GET, &url, None).map_err(|failure| failure.why)?;
        let listing = response.json().ok().filter(|listing: &Listing| is_plain(&listing.sha));
        listing.ok_or_else(|| "the answer is not a list of files; check HF_ENDPOINT".to_owned())
    }

    pub fn describe(&self, id: &str, commit: &str, file: &str) -> Result<RemoteFile, String> {
        let url = self.url([id, "resolve", commit, file].into_iter().flat_map(|part| part.split('/')));
        let response = self.send(Method::HEAD, &url, None).map_err(|failure| failure.why)?;
        let header = |name| header(&response, name);
        let etag = header("x-linked-etag").or(header("etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain(etag));
        let size = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        let described = etag.map(str::to_owned).zip(size.and_then(|size| size.parse().ok()));
        let (etag, size) = described.ok_or("the answer lacks the file's ETag or size; check HF_ENDPOINT")?;
        Ok(RemoteFile { url, etag, size })
    }

    /// Asks for a range of a file, or for all of it. A server may answer with another part, so this also gives the byte
    /// at which the body starts, if the answer tells.
    pub fn read(&self, file: &RemoteFile, range: Option<&Range<u64>>) -> Result<(Option<u64>, Response), HubFailure> {
        let response = self.send(Method::GET, &file.url, range)?;
        let start = match (response.status(), header(&response, "content-range")) {
            (StatusCode::PARTIAL_CONTENT, Some(part)) => {
                part.strip_prefix("bytes ").and_then(|part| part.split_once('-')?.0.parse().ok())
            }
            (StatusCode::PARTIAL_CONTENT, None) => range
                .filter(|range| response.content_length() == Some(range.end - range.start))
                .map(|range| range.start),
            _ => Some(0),
        };
        Ok((start, response))
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After`, or from the hub's own `RateLimit: "api";r=0;t=55`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS);
    let reset = || limit?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    header(response, "retry-after").or_else(reset)?.parse().ok().map(Duration::from_secs)
}

/// The innermost of a chain of errors, which says more than an HTTP client's own.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
