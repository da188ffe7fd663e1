//! API keys: the ones that the server has, and the one that a request brings.

use std::path::PathBuf;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use candor_models::source::read_text;
use subtle::ConstantTimeEq;

const KEY_HEADER: &str = "x-api-key";

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct KeyArgs {
    /// Require this key, or one of several with commas between them, everywhere but /health and the page
    #[arg(long, env = "CANDOR_API_KEY", hide_env_values = true, value_name = "KEY", value_delimiter = ',')]
    api_key: Vec<String>,
    /// As --api-key, from a file with one key on each line
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
}

/// The key that a request came with, even to a server that asks for none: a proxy in front of it may.
#[derive(Clone, Hash)]
pub(in crate::api) struct Caller(Option<Box<[u8]>>);

impl Caller {
    /// Names the caller in a request to a child.
    pub(in crate::api) fn sign(&self, request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        self.0.iter().fold(request, |request, key| request.header(KEY_HEADER, &**key))
    }

    pub(super) fn signed(headers: &HeaderMap) -> Caller {
        Caller(headers.get(KEY_HEADER).map(|key| key.as_bytes().into()))
    }
}

pub(super) struct ApiKeys(Vec<String>);

impl ApiKeys {
    pub(super) fn new(KeyArgs { api_key, api_key_file }: KeyArgs) -> Result<ApiKeys, String> {
        let mut keys: Vec<String> = api_key.iter().map(|key| key.trim().to_owned()).collect();
        if let Some(path) = api_key_file {
            let name = format!("--api-key-file {}", path.display());
            let text = read_text(&path).map_err(|cause| format!("cannot read {name}: {cause}"))?;
            let lines = text.split(['\n', '\r']).map(str::trim);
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
        Ok(ApiKeys(keys))
    }

    pub(super) fn are_required(&self) -> bool {
        !self.0.is_empty()
    }

    /// `None` for a request that may not come in.
    pub(super) fn identify(&self, headers: &HeaderMap) -> Option<Caller> {
        let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
        let mut offered = bearer.into_iter().chain(headers.get(KEY_HEADER).map(|key| key.as_bytes()));
        if !self.are_required() {
            return Some(Caller(offered.next().map(Box::from)));
        }
        let matches = |offered: &&[u8]| self.0.iter().filter(|key| key.as_bytes().ct_eq(offered).into()).count() > 0;
        offered.find(matches).map(|key| Caller(Some(key.into())))
    }
}
