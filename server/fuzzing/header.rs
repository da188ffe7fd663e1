//! Any bytes are either refused as a GGUF header, or can be printed, explained and asked for a tokenizer.

use std::path::Path;
use std::sync::LazyLock;

use candor_models::explain_rope;
use candor_models::gguf::{Gguf, Header, Writer};
use candor_models::tokenizer::Tokenizer;

use super::Dice;

/// The headers of some reference cases, each with one tensor and a few tokens.
static HEADERS: LazyLock<[Vec<u8>; 5]> = LazyLock::new(|| {
    ["llama3", "qwen3-custom-yarn", "gemma3", "laguna-xs", "deepseek4"].map(|name| {
        let path = format!("{}/tests/reference/cases/{name}.gguf", env!("CARGO_MANIFEST_DIR"));
        let (file, mut bytes) = (Gguf::open(Path::new(&path)).unwrap(), Vec::new());
        let mut small = Writer::from(&file);
        for tensor in file.tensors() {
            small.remove_tensor(&tensor.name);
        }
        for (key, _) in file.metadata().iter().filter(|(key, _)| key.ends_with("_token_id")) {
            small.set(key, 3u32);
        }
        small.set("tokenizer.ggml.tokens", ["a", "b", "ab", "<s>"].map(String::from).to_vec());
        small.set("tokenizer.ggml.token_type", vec![1, 1, 1, 3]).set("tokenizer.ggml.merges", vec!["a b".to_owned()]);
        small.remove("tokenizer.chat_template").set_tensor("t", &[2, 1], 0, vec![0; 8]).write_to(&mut bytes).unwrap();
        bytes
    })
});

/// The bytes are edits to a header.
pub fn gguf_header(bytes: &[u8]) -> bool {
    let mut dice = Dice(bytes);
    let mut header = dice.pick(&*HEADERS).clone();
    let encodes = dice.below(256) == 255;
    while !dice.are_spent() && !header.is_empty() {
        let (at, byte) = (dice.below(header.len()), dice.below(256) as u8);
        match dice.below(16) {
            0 => header.truncate(at),
            1 => header.insert(at, byte),
            2 => _ = header.remove(at),
            3 => header[at..].iter_mut().take(8).for_each(|old| *old = byte),
            _ => header[at] = byte,
        }
    }
    let Ok(Header { metadata, .. }) = Header::read(&header[..], Path::new("fuzzed")) else { return false };
    for (_, value) in metadata.iter() {
        _ = (value.to_string(), serde_json::to_string(value));
    }
    explain_rope(&metadata);
    // Building an encoder compiles regular expressions, which takes as long as a hundred other cases.
    if let Some(tokenizer) = Tokenizer::new(&metadata).ok().filter(|_| encodes) {
        tokenizer.decode(&tokenizer.encode("<s>Héllo,  ab\n", true), true);
    }
    true
}
