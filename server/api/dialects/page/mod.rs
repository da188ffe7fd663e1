//! The page at `/`: the plan, the live load and a small chat. It is three files as they are written here, and it gets
//! everything else from the API.

use std::sync::Arc;

use axum::Router;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, VARY};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

use crate::api::service::Service;

/// Ollama's clients look for these very words.
const PLAIN: &str = "Ollama is running";

/// The browser runs no script but ours and asks no other server for anything, whatever a reply may say.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const FILES: [(&str, &str, &str); 2] = [
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("page.js")),
];

pub(super) fn routes(shown: bool) -> Router<Arc<Service>> {
    if !shown {
        return Router::new().route("/", get(PLAIN));
    }
    let add = |routes: Router<_>, (path, kind, text)| routes.route(path, get(async move || file(kind, text)));
    FILES.into_iter().fold(Router::new().route("/", get(root)), add)
}

/// Whether this is one of the page's files, which hold nothing about the model.
pub(in crate::api) fn is_page_file(path: &str) -> bool {
    path == "/" || FILES.iter().any(|file| file.0 == path)
}

async fn root(headers: HeaderMap) -> impl IntoResponse {
    let is_browser = headers.get(ACCEPT).is_some_and(|kinds| kinds.to_str().is_ok_and(|k| k.contains("text/html")));
    let body =
        if is_browser { file("text/html; charset=utf-8", include_str!("index.html")) } else { PLAIN.into_response() };
    ([(VARY, "accept")], body)
}

fn file(kind: &'static str, text: &'static str) -> Response {
    ([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")], text).into_response()
}
