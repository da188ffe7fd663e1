//! Who gets in: callers with the key, and no web page that has not been allowed.
//!
//! A page on any site can make its visitor's browser call a local server, either directly, which shows in `Origin`,
//! or by pointing its own name at the loopback address, which shows in `Host`.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN,
    ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_REQUEST_HEADERS, AUTHORIZATION, HOST, ORIGIN, VARY,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::{Choice, ConstantTimeEq};

use super::error::ApiError;
use super::{allowance, page, refuse};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Access")]
pub(super) struct Args {
    /// Require this key, or one of several with commas between them, everywhere but /health and the page
    #[arg(long, env = "CANDOR_API_KEY", hide_env_values = true, value_name = "KEY", value_delimiter = ',')]
    api_key: Vec<String>,
    /// As --api-key, from a file with one key on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let web pages from this origin call the server, such as http://localhost:3000, or * for all. May be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors_origin: Vec<String>,
    /// On a loopback address, also answer to this name, such as a proxy's. May be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
}

pub(super) struct Access {
    keys: Vec<String>,
    origins: Vec<String>,
    /// The names that the server answers to, beside the local ones. `None` on a public address, where any may be its.
    hosts: Option<Vec<String>>,
}

impl Access {
    pub(super) fn new(args: Args, host: &str, address: IpAddr) -> Result<Access, String> {
        let Args { api_key, api_key_file, cors_origin, mut allow_host } = args;
        let mut keys: Vec<String> = api_key.iter().map(|key| key.trim().to_owned()).collect();
        if let Some(path) = api_key_file {
            let name = format!("--api-key-file {}", path.display());
            let text = fs::read_to_string(&path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            let found: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect();
            if found.is_empty() {
                return Err(format!("{name} has no key. Put one on each line"));
            }
            keys.extend(found.into_iter().map(str::to_owned));
        }
        // An empty key is usually a variable that was not set, and must not leave the server open.
        if keys.iter().any(|key| key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~'))) {
            return Err("an API key is empty or not printable ASCII. Check --api-key, --api-key-file and their \
                        variables"
                .into());
        }
        if keys.is_empty() && !address.is_loopback() {
            tracing::warn!("{host} is open to other machines, and without --api-key anyone there can use the model");
        }
        allow_host.push(host.to_owned());
        Ok(Access { keys, origins: cors_origin, hosts: address.is_loopback().then_some(allow_host) })
    }

    /// The origin of a request that comes from another site's page and may do so.
    fn check_site(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let host = headers.get(HOST).map(HeaderValue::as_bytes);
        if let (Some(names), Some(host)) = (&self.hosts, host)
            && !Authority::try_from(host).is_ok_and(|host| is_ours(host.host(), names))
        {
            return Err(ApiError::Foreign { header: "Host", flag: "--allow-host NAME" });
        }
        let Some(origin) = headers.get(ORIGIN) else { return Ok(None) };
        let text = origin.to_str().unwrap_or_default();
        // Behind a proxy the two headers may differ for the server's own page, but then the browser says that it is.
        let own = text.split_once("://").is_some_and(|(_, site)| Some(site.as_bytes()) == host)
            || headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin");
        if self.origins.iter().any(|allowed| allowed == "*" || allowed.eq_ignore_ascii_case(text)) {
            Ok(Some(origin.clone()))
        } else if own {
            Ok(None)
        } else {
            Err(ApiError::Foreign { header: "Origin", flag: "--cors-origin ORIGIN" })
        }
    }

    fn has_key(&self, headers: &HeaderMap) -> bool {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let bearer = text(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let mut found = Choice::from(u8::from(self.keys.is_empty()));
        for offered in [bearer, text("x-api-key")].into_iter().flatten() {
            self.keys.iter().for_each(|key| found |= key.as_bytes().ct_eq(offered.as_bytes()));
        }
        found.into()
    }
}

fn is_ours(name: &str, names: &[String]) -> bool {
    let name = name.trim_matches(['[', ']']).to_ascii_lowercase();
    name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified())
        || name.rsplit('.').next() == Some("localhost")
        || names.iter().any(|known| known.eq_ignore_ascii_case(&name))
}

pub(super) async fn check(State(access): State<Arc<Access>>, request: Request, next: Next) -> Response {
    let origin = match access.check_site(request.headers()) {
        Ok(origin) => origin,
        Err(error) => return turn_away(request, error),
    };
    let path = request.uri().path();
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        // A browser asks this before it sends any key.
        let wanted = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let headers = wanted.map(|names| [(ACCESS_CONTROL_ALLOW_HEADERS, names)]);
        (StatusCode::NO_CONTENT, [(ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")], headers, ()).into_response()
    } else if matches!(path, "/health" | "/v1/health") || page::has(path) || access.has_key(request.headers()) {
        next.run(request).await
    } else {
        turn_away(request, ApiError::Unauthorized)
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
        headers.append(VARY, HeaderValue::from_static("origin"));
    }
    response
}

fn turn_away(request: Request, error: ApiError) -> Response {
    let (head, body) = request.into_parts();
    allowance::discard(body.into_data_stream());
    refuse(head.uri.path(), error)
}

fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_end_matches('/');
    let is_origin = text == "*" || text.split_once("://").is_some_and(|(_, site)| site.parse::<Authority>().is_ok());
    is_origin.then(|| text.to_owned()).ok_or("expected a scheme and a host, such as http://localhost:3000, or *")
}

#[test]
fn only_local_and_listed_names_are_ours() {
    let ours = |name| is_ours(name, &["Proxy.example".to_owned()]);
    assert!(["localhost", "app.LOCALHOST", "127.0.0.2", "[::1]", "0.0.0.0", "proxy.example"].into_iter().all(ours));
    assert!(!["localhost.example", "notlocalhost", "127.0.0.1.example", "example", ""].into_iter().any(ours));
}
