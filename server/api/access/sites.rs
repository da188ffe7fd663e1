//! Keeps out web pages that have not been allowed.
//!
//! A page on any site can make its visitor's browser call a local server, either directly, which shows in `Origin`,
//! or by pointing its own name at the loopback address, which shows in `Host`.

use std::net::IpAddr;
use std::sync::Arc;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::api::error::ApiError;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SiteArgs {
    /// Let web pages from this origin call the server, such as http://localhost:3000, in which * stands for anything. May be
    /// repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    cors_origin: Vec<String>,
    /// On a loopback address, also answer to this name, such as a proxy's. May be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
}

pub(super) struct Sites {
    origins: Vec<String>,
    /// The names that the server answers to, beside the local ones. `None` on a public address, where any may be its.
    hosts: Option<Vec<String>>,
}

impl Sites {
    pub(super) fn new(SiteArgs { cors_origin, mut allow_host }: SiteArgs, host: &str, address: IpAddr) -> Sites {
        allow_host.push(host.to_owned());
        Sites { origins: cors_origin, hosts: address.is_loopback().then_some(allow_host) }
    }

    /// Refuses a request from a foreign page. CORS alone would let it run, and only hide the reply.
    pub(super) fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let host = headers.get(HOST).map(HeaderValue::as_bytes);
        if let (Some(names), Some(host)) = (&self.hosts, host)
            && !Authority::try_from(host).is_ok_and(|host| is_ours(host.host(), names))
        {
            return Err(ApiError::Foreign { header: "Host", flag: "--allow-host NAME" });
        }
        let Some(origin) = headers.get(ORIGIN) else { return Ok(()) };
        let text = origin.to_str().unwrap_or_default();
        // Behind a proxy the two headers may differ for the server's own page, but then the browser says that it is.
        let own = text.split_once("://").is_some_and(|(_, site)| Some(site.as_bytes()) == host)
            || headers.get("sec-fetch-site").is_some_and(|site| site == "same-origin");
        if own || self.allows(origin) {
            Ok(())
        } else {
            Err(ApiError::Foreign { header: "Origin", flag: "--cors-origin ORIGIN" })
        }
    }

    /// What tells a browser that an allowed page may read replies, if any page is allowed.
    pub(super) fn cors(self: Arc<Self>) -> Option<CorsLayer> {
        let layer = CorsLayer::new().allow_methods([Method::GET, Method::POST]).expose_headers(Any);
        let layer = (!self.origins.is_empty()).then_some(layer.allow_headers(AllowHeaders::mirror_request()))?;
        Some(layer.allow_origin(AllowOrigin::predicate(move |origin, _| self.allows(origin))))
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        origin
            .to_str()
            .is_ok_and(|origin| self.origins.iter().any(|allowed| matches(allowed, &origin.to_ascii_lowercase())))
    }
}

fn matches(pattern: &str, origin: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => origin.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == origin,
    }
}

fn is_ours(name: &str, names: &[String]) -> bool {
    let name = name.trim_matches(['[', ']']).to_ascii_lowercase();
    name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified())
        || name.rsplit('.').next() == Some("localhost")
        || names.iter().any(|known| known.eq_ignore_ascii_case(&name))
}

fn origin(text: &str) -> Result<String, &'static str> {
    let text = text.trim().trim_end_matches('/');
    let is_site = |(_, site): (&str, &str)| site.replace('*', "0").parse::<Authority>().is_ok();
    let is_origin = text == "*" || (text.split_once("://").is_some_and(is_site) && text.matches('*').count() <= 1);
    is_origin
        .then(|| text.to_ascii_lowercase())
        .ok_or("expected a scheme and a host, such as http://localhost:3000, with one * at most")
}

#[test]
fn a_star_stands_for_anything_in_its_place() {
    assert!(
        matches("http://localhost:*", "http://localhost:3000") && matches("https://*.example", "https://a.b.example")
    );
    assert!(
        !matches("http://localhost:*", "http://localhost.example:1")
            && !matches("https://*.example", "https://example")
    );
}

#[test]
fn only_local_and_listed_names_are_ours() {
    let ours = |name| is_ours(name, &["Proxy.example".to_owned()]);
    assert!(["localhost", "app.LOCALHOST", "127.0.0.2", "[::1]", "0.0.0.0", "proxy.example"].into_iter().all(ours));
    assert!(!["localhost.example", "notlocalhost", "127.0.0.1.example", "example", ""].into_iter().any(ours));
}
