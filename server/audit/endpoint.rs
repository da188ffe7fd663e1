//! The one address that the audit talks to. No proxy is used and no redirect is followed.

use std::cell::Cell;
use std::io::Read;
use std::thread;
use std::time::{Duration, Instant};

use candor_models::source::root_cause;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{StatusCode, Url};
use serde_json::Value;

use super::Result;

/// Routes that people give as a server's address, the longer ones first.
const ROUTE_ENDINGS: [&str; 7] =
    ["/v1/chat/completions", "/v1/completions", "/v1/models", "/api/generate", "/api/chat", "/v1", "/api"];
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// A prompt is at most about twice as long as an earlier one, and attention is quadratic.
const SLOWDOWN: u32 = 10;
const BUSY_WAITS: [u64; 3] = [1, 2, 4];
const MOST_BODY_BYTES: u64 = 16 << 20;
const MOST_QUOTED_CHARS: usize = 300;

pub(crate) struct Endpoint {
    /// With no slash at its end, and no password.
    pub base: String,
    url: Url,
    key: Option<String>,
    client: Client,
    timeout: Duration,
    slowest: Cell<Duration>,
}

pub(super) struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// A string, if the body is not JSON.
    pub body: Value,
}

impl Answer {
    pub fn is_success(&self) -> bool {
        self.status.is_success() && self.body["error"].is_null()
    }

    /// The server's own words for what went wrong.
    pub fn complaint(&self) -> String {
        let body = &self.body;
        let message =
            [&body["error"]["message"], &body["error"], &body["message"], body].into_iter().find_map(Value::as_str);
        let text = message.map_or_else(|| body.to_string(), str::to_owned);
        let words = Vec::from_iter(text.split_whitespace()).join(" ");
        format!("{}: {}", self.status, String::from_iter(words.chars().take(MOST_QUOTED_CHARS)))
    }
}

impl Endpoint {
    pub fn new(address: &str, key: Option<String>, timeout: Duration) -> Result<Endpoint> {
        let address = address.trim();
        let whole = if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
        let url = Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("the server's address is not an HTTP URL, such as http://localhost:11434")?;
        let path = url.path().trim_end_matches('/');
        let path = ROUTE_ENDINGS.iter().find_map(|ending| path.strip_suffix(ending)).unwrap_or(path).to_owned();
        url.set_path(&path);
        let builder = Client::builder().user_agent(concat!("candor/", env!("CARGO_PKG_VERSION")));
        let client = builder.no_proxy().redirect(Policy::none()).connect_timeout(LOOKUP_TIMEOUT).build();
        let client = client.map_err(|error| root_cause(&error))?;
        let base = url.origin().ascii_serialization() + &path;
        Ok(Endpoint { base, url, key, client, timeout, slowest: Cell::default() })
    }

    pub(super) fn port(&self) -> Option<u16> {
        self.url.port()
    }

    fn url(&self, route: &str) -> Url {
        let mut url = self.url.clone();
        url.set_path(&format!("{}{route}", self.url.path().trim_end_matches('/')));
        url
    }

    /// What a route that describes the server says, or null if it has no such route. A body makes it a POST.
    pub(super) fn look_up(&self, route: &str, body: Option<&Value>) -> Result<Value> {
        let request = match body {
            Some(body) => self.client.post(self.url(route)).json(body),
            None => self.client.get(self.url(route)),
        };
        let answer = self.send(request, route, LOOKUP_TIMEOUT.min(self.timeout))?;
        Ok(if answer.is_success() && answer.body.is_object() { answer.body } else { Value::Null })
    }

    /// Asks the model for something. A status that says nothing about the request itself is an error.
    pub(super) fn post(&self, route: &str, body: &Value) -> Result<Answer> {
        let (base, mut waits) = (&self.base, BUSY_WAITS.into_iter());
        loop {
            let (start, timeout) = (Instant::now(), self.timeout + self.slowest.get() * SLOWDOWN);
            let answer = self.send(self.client.post(self.url(route)).json(body), route, timeout)?;
            self.slowest.set(self.slowest.get().max(start.elapsed()));
            let advice = match answer.status.as_u16() {
                300..=399 => {
                    let target = answer.headers.get(LOCATION).and_then(|to| to.to_str().ok()).unwrap_or("elsewhere");
                    format!("It redirects to {target}, and the audit contacts only the address that it is given")
                }
                401 | 403 if self.key.is_some() => "Check --api-key".to_owned(),
                401 | 403 => "Pass its key as --api-key".to_owned(),
                408 | 429 | 502..=504 => match waits.next() {
                    Some(seconds) => {
                        thread::sleep(Duration::from_secs(seconds));
                        continue;
                    }
                    None => "It is busy or still loading; try again later".to_owned(),
                },
                _ => return Ok(answer),
            };
            return Err(format!("{base}{route} answered {}. {advice}", answer.complaint()));
        }
    }

    fn send(&self, request: RequestBuilder, route: &str, timeout: Duration) -> Result<Answer> {
        let (request, base) = (self.key.iter().fold(request.timeout(timeout), RequestBuilder::bearer_auth), &self.base);
        let response = request.send().map_err(|error| match root_cause(&error) {
            cause if error.is_connect() => {
                format!("nothing answers at {base} ({cause}); check the address, and that the server is running")
            }
            _ if error.is_timeout() => format!(
                "{base}{route} did not answer in {} s; if the server is only slow or loading, try again, or raise --timeout",
                timeout.as_secs()
            ),
            cause if error.is_builder() => format!("the request cannot be sent ({cause}); check --api-key"),
            cause => format!("{base}{route} gave no HTTP answer ({cause}); check the address, and the server's log"),
        })?;
        let (status, headers, mut bytes) = (response.status(), response.headers().clone(), Vec::new());
        let read = response.take(MOST_BODY_BYTES).read_to_end(&mut bytes);
        read.map_err(|error| format!("the answer of {base}{route} broke off ({}); try again", root_cause(&error)))?;
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into());
        Ok(Answer { status, headers, body })
    }
}

/// A number of tokens in a server's answer. Zero is how some say that they do not know.
pub(super) fn count(value: &Value) -> Option<usize> {
    value.as_u64().filter(|count| (1..=u32::MAX.into()).contains(count)).map(|count| count as usize)
}

#[test]
fn an_address_may_be_given_as_clients_take_it() {
    let cases = [
        ("localhost:11434", "http://localhost:11434"),
        ("http://me:secret@[::1]:8080/v1/", "http://[::1]:8080"),
        ("https://example.com/llm/v1/chat/completions", "https://example.com/llm"),
    ];
    for (address, base) in cases {
        let endpoint = Endpoint::new(address, None, Duration::ZERO).unwrap();
        assert_eq!(endpoint.base, base);
        assert_eq!(endpoint.url("/props").path(), Url::parse(&format!("{base}/props")).unwrap().path());
    }
}
