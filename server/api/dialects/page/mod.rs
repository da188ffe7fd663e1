//! The page at `/`: the plan, the live load and a small chat. It is the files here, as they are written, and it gets
//! everything else from the API.

use axum::Router;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, VARY};
use axum::response::{IntoResponse, Response};
use axum::routing::get;

/// Ollama's clients look for these very words.
const PLAIN: &str = "Ollama is running";

/// The browser runs no script but ours and asks no other server for anything, whatever a reply may say.
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";

const FILES: [(&str, &str, &str); 11] = [
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/chat.js", SCRIPT, include_str!("chat.js")),
    ("/client.js", SCRIPT, include_str!("client.js")),
    ("/elements.js", SCRIPT, include_str!("elements.js")),
    ("/load.js", SCRIPT, include_str!("load.js")),
    ("/overflow.js", SCRIPT, include_str!("overflow.js")),
    ("/page.js", SCRIPT, include_str!("page.js")),
    ("/picker.js", SCRIPT, include_str!("picker.js")),
    ("/plan.js", SCRIPT, include_str!("plan.js")),
    ("/storage.js", SCRIPT, include_str!("storage.js")),
    ("/transcript.js", SCRIPT, include_str!("transcript.js")),
];

pub(in crate::api) fn routes<S: Clone + Send + Sync + 'static>(shown: bool) -> Router<S> {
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
