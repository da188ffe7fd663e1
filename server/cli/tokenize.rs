//! `candor tokenize`: how many tokens a text takes, from the model's header alone.

use std::error::Error;
use std::io::{self, Write};

use candor_models::gguf::Header;
use candor_models::source;
use candor_models::tokenizer::Tokenizer;

#[derive(clap::Args)]
pub(crate) struct TokenizeArgs {
    /// A GGUF file (a vocabulary alone will do), a folder, hf:ORG/REPO[:QUANT], or ollama:NAME[:TAG]
    #[arg(short, long)]
    model: String,
    /// Use only the cached files of a hub model
    #[arg(long)]
    offline: bool,
    /// Print the token ids, as {"tokens": [...]}, instead of their count
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: TokenizeArgs) -> Result<(), Box<dyn Error>> {
    let source = source::resolve(&args.model, args.offline)?;
    let tokenizer = match source.file() {
        Some(path) => Tokenizer::new(&Header::open(path)?.metadata),
        None => Tokenizer::new(source.preview()?.metadata()),
    }?;
    let text =
        io::read_to_string(io::stdin()).map_err(|error| format!("standard input must be UTF-8 text: {error}"))?;
    if let Some(first) = tokenizer.unknown_characters(&text).first() {
        tracing::warn!("the vocabulary has no tokens for some characters, such as U+{:04X}", u32::from(*first));
    }
    let tokens = tokenizer.encode(&text, false);
    let report = if args.json { serde_json::json!({"tokens": tokens}).to_string() } else { tokens.len().to_string() };
    Ok(writeln!(io::stdout(), "{report}")?)
}
