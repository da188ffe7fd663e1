//! Models on the Hugging Face hub. One that is in the cache starts without a request.

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::{Deserialize, Serialize};

use super::cache::{self, RepositoryCache, variable};
use super::choice::{self, Choice};
use super::{SourceError, at, files_in};

/// How many connections a file gets. Each one carries on from where the last broke off.
const ATTEMPTS: usize = 4;

pub(super) struct Repository<'a> {
    pub(super) id: &'a str,
    pub(super) cache: RepositoryCache,
    quant: Option<&'a str>,
}

/// A commit's files, as the hub's API lists them. It is kept, so that the same choice is made without the network.
#[derive(Deserialize, Serialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize, Serialize)]
struct Sibling {
    rfilename: String,
}

impl<'a> Repository<'a> {
    pub(super) fn named(name: &'a str) -> Result<Self, SourceError> {
        let (id, quant) = name.split_once(':').map_or((name, None), |(id, quant)| (id, Some(quant)));
        if !id.split_once('/').is_some_and(|(owner, name)| is_plain(owner) && is_plain(name)) || quant == Some("") {
            return Err(SourceError::BadName(format!("hf:{name}")));
        }
        Ok(Repository { id, cache: RepositoryCache::new(id)?, quant })
    }

    /// The folder that holds the chosen files, once they are all there.
    pub(super) fn fetch(&self, offline: bool) -> Result<(PathBuf, Choice), SourceError> {
        if let Some(cached) = self.cached_as_listed() {
            return Ok(cached);
        }
        let (hub, listing) = match Hub::connect(offline).and_then(|hub| hub.list(self.id).map(|list| (hub, list))) {
            Ok(answer) => answer,
            Err(why) => {
                let Some(cached) = self.cached_by_anyone() else { return Err(self.failure("", why)) };
                tracing::info!("using the cached files of hf:{} without asking the hub: {why}", self.id);
                return Ok(cached);
            }
        };
        let choice =
            self.choose(&listing).map_err(|why| SourceError::NoChoice { place: format!("hf:{}", self.id), why })?;
        let snapshot = self.cache.snapshot(&listing.sha);
        for file in choice.files().iter().filter(|file| !snapshot.join(file).exists()) {
            self.download(&hub, &listing.sha, file)?;
        }
        let json = serde_json::to_vec(&listing).expect("strings serialize");
        cache::write_atomically(&self.listing_path()?, &json)?;
        self.cache.set_commit(&listing.sha)?;
        Ok((snapshot, choice))
    }

    fn choose(&self, listing: &Listing) -> Result<Choice, String> {
        let stays_inside =
            |name: &String| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        let files: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.clone()).filter(stays_inside).collect();
        choice::in_repository(&files, self.quant)
    }

    fn listing_path(&self) -> Result<PathBuf, SourceError> {
        Ok(cache::assets()?.join("listings").join(format!("{}.json", self.id)))
    }

    fn cached_as_listed(&self) -> Option<(PathBuf, Choice)> {
        let listing: Listing = serde_json::from_slice(&fs::read(self.listing_path().ok()?).ok()?).ok()?;
        let commit = self.cache.commit().filter(|commit| *commit == listing.sha)?;
        complete(self.cache.snapshot(&commit), self.choose(&listing).ok()?)
    }

    /// The best that can be done with the files at hand, which another client may have downloaded.
    fn cached_by_anyone(&self) -> Option<(PathBuf, Choice)> {
        let snapshot = self.cache.snapshot(&self.cache.commit()?);
        let choice = choice::in_repository(&files_in(&snapshot, 4).ok()?, self.quant).ok()?;
        complete(snapshot, choice)
    }

    fn download(&self, hub: &Hub, commit: &str, file: &str) -> Result<(), SourceError> {
        let url = hub.url(&[self.id, "resolve", commit, file]);
        let (etag, size) = hub.describe(&url).map_err(|why| self.failure(file, why))?;
        self.cache.add(commit, file, &etag, |partial| {
            tracing::info!("downloading {file} ({}) from hf:{}", indicatif::HumanBytes(size), self.id);
            let style =
                ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left");
            let bar = ProgressBar::new(size).with_style(style.expect("the template is valid"));
            let mut out = File::options().append(true).create(true).open(partial).map_err(at(partial))?;
            let mut outcome = Ok(());
            for _ in 0..ATTEMPTS {
                outcome = hub.resume(&url, size, &mut out, &bar).map_err(at(partial))?;
                if outcome.is_ok() {
                    return out.sync_all().map_err(at(partial));
                }
            }
            outcome.map_err(|why| self.failure(file, format!("{why}; start again to carry on from there")))
        })
    }

    fn failure(&self, file: &str, why: String) -> SourceError {
        let of = if file.is_empty() { "" } else { " of " };
        SourceError::Hub { what: format!("{file}{of}hf:{}", self.id), why }
    }
}

fn complete(snapshot: PathBuf, choice: Choice) -> Option<(PathBuf, Choice)> {
    choice.files().iter().all(|file| snapshot.join(file).exists()).then_some((snapshot, choice))
}

/// Whether a name from outside is safe as one part of a path.
fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c != '.') && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// A connection to the hub. Its errors are reasons, for [`SourceError::Hub`].
struct Hub {
    endpoint: Url,
    token: Option<String>,
    client: Client,
    /// Stops at the redirect to the file store, since it is the hub's own answer that describes the file.
    hub_only_client: Client,
}

impl Hub {
    fn connect(offline: bool) -> Result<Hub, String> {
        if offline {
            return Err("--offline allows only what is in the cache; start once without it".to_owned());
        }
        if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        {
            return Err("HF_HUB_OFFLINE is set, so only what is in the cache can be used".to_owned());
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let endpoint = Url::parse(&endpoint).ok().filter(Url::has_host).ok_or("HF_ENDPOINT is not a URL")?;
        let saved_token = || fs::read_to_string(cache::location("HF_TOKEN_PATH", "token").ok()?).ok();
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
        Ok(Hub { endpoint, token, client: client(Policy::default())?, hub_only_client: client(within_hub)? })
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

    fn list(&self, id: &str) -> Result<Listing, String> {
        let response = self.send(Method::GET, &self.url(&["api/models", id, "revision/main"]), 0)?;
        let listing = response.json().ok().filter(|listing: &Listing| is_plain(&listing.sha));
        listing.ok_or_else(|| "the answer is not a list of files; check HF_ENDPOINT".to_owned())
    }

    /// A file's entity tag, which names its blob, and its size.
    fn describe(&self, url: &Url) -> Result<(String, u64), String> {
        let response = self.send(Method::HEAD, url, 0)?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let etag = header("x-linked-etag").or(header(ETAG.as_str()));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain(etag));
        let size =
            header("x-linked-size").or(header(CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success()));
        let described = etag.map(str::to_owned).zip(size.and_then(|size| size.parse().ok()));
        described.ok_or_else(|| "the answer lacks the file's ETag or size; check HF_ENDPOINT".to_owned())
    }

    /// Appends what `out` still lacks. The outer error is the disk's; the inner one is the network's, and may pass.
    fn resume(&self, url: &Url, size: u64, out: &mut File, bar: &ProgressBar) -> std::io::Result<Result<(), String>> {
        let mut have = Some(out.metadata()?.len()).filter(|&have| have < size).unwrap_or(0);
        let mut response = match self.send(Method::GET, url, have) {
            Ok(response) => response,
            Err(why) => return Ok(Err(why)),
        };
        if response.status() != StatusCode::PARTIAL_CONTENT {
            out.set_len(0)?;
            have = 0;
        }
        let mut buffer = vec![0; 1 << 16];
        while let Ok(read @ 1..) = response.read(&mut buffer) {
            out.write_all(&buffer[..read])?;
            have += read as u64;
            bar.set_position(have);
            if have > size {
                break;
            }
        }
        Ok(if have == size { Ok(()) } else { Err(format!("the download stopped at {have} of {size} bytes")) })
    }
}

fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
