//! The settings that mend a finding in each server, and the command that would serve the model with candor.

use candor_models::{RopeReport, RopeScaling};

use super::discovery::{Advertisement, Product};

/// Names come from the server, and the commands are there to be pasted.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).map_or_else(|_| "MODEL".to_owned(), Into::into)
}

/// How to get a window of so many tokens.
pub(super) fn longer_window(server: &Advertisement, tokens: Option<usize>) -> String {
    let (window, model) = (
        tokens.map_or("N".to_owned(), |tokens| tokens.to_string()),
        quoted(server.model.as_deref().unwrap_or("MODEL")),
    );
    match (server.server, tokens.zip(server.slots).filter(|(_, slots)| *slots > 1)) {
        (Product::Ollama, _) if server.stores_window => {
            format!("set PARAMETER num_ctx {window} in the model's Modelfile, and create it again")
        }
        (Product::Ollama, _) => format!("restart Ollama with OLLAMA_CONTEXT_LENGTH={window}"),
        (Product::LlamaServer, Some((tokens, slots))) => {
            format!("start llama-server with -c {window} -np 1, or -c {} -np {slots}", tokens * slots)
        }
        (Product::LlamaServer, None) => format!("start llama-server with -c {window} -np 1"),
        (Product::LmStudio, _) => format!("lms load {model} --context-length {window}"),
        (Product::Vllm, _) => format!("start vLLM with --max-model-len {window}"),
        (Product::Candor, _) => format!("start candor with --ctx {window}; if that does not fit, it says what would"),
        (Product::Unknown, _) => format!("set the server's context length to {window}"),
    }
}

/// How to get an error in place of a loss.
pub(super) fn no_silence(product: Product) -> &'static str {
    match product {
        Product::Ollama => {
            r#"for an error in place of a loss, send "truncate": false to /api/chat; /v1 has no such setting"#
        }
        Product::LlamaServer => "start llama-server with --no-context-shift",
        Product::LmStudio => "set the model's Context Overflow to Stop at Limit",
        _ => "look for a setting that truncates prompts, in the server or in a proxy before it, and turn it off",
    }
}

/// How to have the file's scaling applied.
pub(super) fn scaling(product: Product, rope: &RopeReport) -> String {
    let mut flags = format!("--rope-scaling {} --rope-scale {}", rope.kind, rope.factor);
    if let (RopeScaling::Yarn, Some(original), Some(fast), Some(slow)) =
        (rope.kind, rope.original_context, rope.beta_fast, rope.beta_slow)
    {
        flags += &format!(" --yarn-orig-ctx {original} --yarn-beta-fast {fast} --yarn-beta-slow {slow}");
    }
    match product {
        Product::LlamaServer => format!("start llama-server with {flags}, and audit it again"),
        Product::Candor => "start candor without its RoPE flags".to_owned(),
        _ => "the audit knows of no setting that makes this server apply the keys".to_owned(),
    }
}

/// `file` is the model as the user has named it.
pub(super) fn candor_command(server: &Advertisement, file: Option<&str>, port: Option<u16>) -> String {
    let stored =
        server.model.as_ref().filter(|_| server.server == Product::Ollama).map(|name| format!("ollama:{name}"));
    let model = stored.as_deref().or(file).or(server.path.as_deref().filter(|path| path.ends_with(".gguf")));
    let usual = if server.server == Product::Ollama { "ollama:NAME" } else { "MODEL.gguf" };
    let port = port.filter(|port| *port != 8080).map(|port| format!(" --port {port}")).unwrap_or_default();
    format!("candor serve --model {}{port}", quoted(model.unwrap_or(usual)))
}
