//! A client for the Hugging Face hub's HTTP API: list a repository, describe a file, and read it from an offset.

use std::error::Error;
use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, ETAG, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::{Deserialize, Serialize};

use super::cache::{self, variable};
use super::text::read_text;

/// A commit's files, as the hub's API lists them. It is kept, so that the same choice is made without the network.
#[derive(Deserialize, Serialize)]
pub(super) struct Listing {
    pub sha: String,
    pub siblings: Vec<Sibling>,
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

/// A connection to the hub. Its errors are reasons, for `SourceError::Hub`.
pub(super) struct HubClient {
    endpoint: Url,
    token: Option<String>,
    client: Client,
    /// Stops at the redirect to the file store, since it is the hub's own answer that describes the file.
    hub_only_client: Client,
}

impl HubClient {
    pub fn connect(offline: bool) -> Result<HubClient, String> {
        if offline {
            return Err("--offline allows only what is in the cache; start once without it".to_owned());
        }
        if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        {
            return Err("HF_HUB_OFFLINE is set, so only what is in the cache can be used".to_owned());
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host).ok_or("HF_ENDPOINT is not a URL")?;
        let saved_token = || read_text(&cache::location("HF_TOKEN_PATH", "token").ok()?).ok();
        let token = variable("HF_TOKEN").or_else(saved_token).map(|token| token.trim().to_owned());

        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(30), |seconds| seconds.parse::<u32>());
        let timeout =
            Duration::from_secs(seconds.or(Err("HF_HUB_DOWNLOAD_TIMEOUT is not a number of seconds"))?.into());
        let client = |redirects| {
            let builder = Client::builder().user_agent(concat!("candor/", env!("CARGO_PKG_VERSION")));
            builder.timeout(timeout).redirect(redirects).build().map_err(|error| root_cause(&error))
        };
        let origin = endpoint.origin();
        let within_hub = Policy::custom(move |attempt| {
            if attempt.url().origin() == origin { Policy::default().redirect(attempt) } else { attempt.stop() }
        });
        Ok(HubClient { endpoint, token, client: client(Policy::default())?, hub_only_client: client(within_hub)? })
    }

    fn url(&self, parts: &[&str]) -> Url {
        let mut url = self.endpoint.clone();
        let segments = parts.iter().flat_map(|part| part.split('/'));
        url.path_segments_mut().expect("the endpoint has a host").pop_if_empty().extend(segments);
        url
    }

    fn send(&self, method: Method, url: &Url, from: u64) -> Result<Response, String> {
        let client = if method == Method::HEAD { &self.hub_only_client } else { &self.client };
        let mut request = client.request(method, url.clone()).header(ACCEPT_ENCODING, "identity");
        if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            request = request.bearer_auth(token);
        }
        if from > 0 {
            request = request.header(RANGE, format!("bytes={from}-"));
        }
        let hub = self.endpoint.origin().ascii_serialization();
        let response = request.send().map_err(|error| {
            format!("{hub} did not answer ({}); check the network and HF_ENDPOINT", root_cause(&error))
        })?;
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::NOT_FOUND) => Err(format!(
                "{hub} answered {status}; check the name, and for a private or gated model set HF_TOKEN to a token with access"
            )),
            status if status.as_u16() >= 400 => Err(format!("{hub} answered {status}")),
            _ => Ok(response),
        }
    }

    pub fn list(&self, id: &str) -> Result<Listing, String> {
        let response = self.send(Method::GET, &self.url(&["api/models", id, "revision/main"]), 0)?;
        let listing = response.json().ok().filter(|listing: &Listing| is_plain(&listing.sha));
        listing.ok_or_else(|| "the answer is not a list of files; check HF_ENDPOINT".to_owned())
    }

    pub fn describe(&self, id: &str, commit: &str, file: &str) -> Result<RemoteFile, String> {
        let url = self.url(&[id, "resolve", commit, file]);
        let response = self.send(Method::HEAD, &url, 0)?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let etag = header("x-linked-etag").or(header(ETAG.as_str()));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain(etag));
        let size =
            header("x-linked-size").or(header(CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success()));
        let described = etag.map(str::to_owned).zip(size.and_then(|size| size.parse().ok()));
        let (etag, size) = described.ok_or("the answer lacks the file's ETag or size; check HF_ENDPOINT")?;
        Ok(RemoteFile { url, etag, size })
    }

    /// Asks for a file from byte `from` on. A server may answer with another part, so this also gives the byte at which
    /// the body starts, if the answer tells.
    pub fn read(&self, file: &RemoteFile, from: u64) -> Result<(Option<u64>, Response), String> {
        let response = self.send(Method::GET, &file.url, from)?;
        let start = match (response.status(), response.headers().get(CONTENT_RANGE)) {
            (StatusCode::PARTIAL_CONTENT, Some(range)) => {
                range.to_str().ok().and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok())
            }
            (StatusCode::PARTIAL_CONTENT, None) => {
                Some(from).filter(|from| response.content_length() == Some(file.size - from))
            }
            _ => Some(0),
        };
        Ok((start, response))
    }
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
