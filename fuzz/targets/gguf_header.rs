//! Any bytes are either refused as a GGUF header, or can be printed, explained and asked for a tokenizer.

#![no_main]

use std::path::Path;

use candor_models::explain_rope;
use candor_models::gguf::Header;
use candor_models::tokenizer::Tokenizer;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(Header { metadata, .. }) = Header::read(bytes, Path::new("fuzzed")) else { return };
    for (_, value) in metadata.iter() {
        _ = (value.to_string(), serde_json::to_string(value));
    }
    explain_rope(&metadata);
    if let Ok(tokenizer) = Tokenizer::new(&metadata) {
        tokenizer.decode(&tokenizer.encode("<s>Héllo,  world\n", true), true);
    }
});
