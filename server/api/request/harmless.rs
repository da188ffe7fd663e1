//! The fields that candor does not read and that change nothing in a reply, so that no warning names them.

/// Of a request: who asks, where and how fast it is served, what is stored, and what tunes a sampler that is off.
const OF_REQUESTS: &str = "adaptive_decay anthropic_beta anthropic_version betas client_metadata dynatemp_exponent id_slot \
    inference_geo keep_alive metadata mirostat_eta mirostat_tau n_keep prediction priority prompt_cache_key \
    prompt_cache_options prompt_cache_retention request_id safety_identifier service_tier speed store user";
/// Of the objects inside one: records of how an earlier reply came about, marks for a provider's cache, and Ollama's
/// options for loading a model.
const OF_PARTS: &str = "annotations caller citations defer_loading display eager_input_streaming f16_kv id include_obfuscation index \
    logprobs low_vram main_gpu mirostat_eta mirostat_tau num_batch num_gpu num_keep num_thread numa parsed parsed_arguments \
    phase signature status use_mlock use_mmap";
const ANYWHERE: [&str; 2] = ["cache_control", "prompt_cache_breakpoint"];

/// An empty list or object asks for nothing.
pub(super) fn is_harmless(name: &str, json: &str, depth: usize) -> bool {
    let names = if depth == 0 { OF_REQUESTS } else { OF_PARTS };
    ["[]", "{}"].contains(&json) || names.split(' ').chain(ANYWHERE).any(|harmless| harmless == name)
}
