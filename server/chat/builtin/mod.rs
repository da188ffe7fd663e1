//! The templates that a flag or a file may name instead of spelling out, by llama.cpp's names where it has them, and the
//! choice of one for a file that has none.
//!
//! They write no BOS where a prompt gets one by itself. A role that one leaves out is handled as in any template: see
//! `rearrange`.

use candor_models::gguf::Metadata;
use candor_models::tokenizer::Tokenizer;

const LAGUNA_XS_LAYERS: u64 = 40;

const TEMPLATES: &[(&[&str], &str)] = &[
    (&["gpt-oss"], include_str!("gpt-oss.jinja")),
    (&["gemma4"], concat!("{% set is_large = false %}", include_str!("gemma4.jinja"))),
    (&["gemma4-large"], concat!("{% set is_large = true %}", include_str!("gemma4.jinja"))),
    (&["laguna"], include_str!("laguna.jinja")),
    (&["laguna-s"], include_str!("laguna-s.jinja")),
    (&["qwen"], concat!("{% set thinks = false %}", include_str!("qwen.jinja"))),
    (&["qwen3"], concat!("{% set thinks = true %}", include_str!("qwen.jinja"))),
    (&["qwen35"], include_str!("qwen35.jinja")),
    (&["glm"], include_str!("glm.jinja")),
    (&["lfm2"], include_str!("lfm2.jinja")),
    (
        &["granite"],
        "{% for m in messages if m.role != 'tool' %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n\
         {% endfor %}{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}",
    ),
    (
        &["deepseek3"],
        "{% for m in messages %}{% if m.role == 'system' and loop.first %}{{ m.content }}\
         {% elif m.role == 'user' %}<｜User｜>{{ m.content }}\
         {% elif m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}<｜end▁of▁sentence｜>{% endif %}{% endfor %}\
         {% if add_generation_prompt %}<｜Assistant｜>{% endif %}{# A reply may open with <think>. #}",
    ),
    (
        &["minimax-m2"],
        "]~!b[{% for m in messages if m.role != 'tool' %}]~b]{{ 'ai' if m.role == 'assistant' else m.role }}\n\
         {{ m.content }}[e~[\n{% endfor %}{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}",
    ),
    (
        &["kimi-k2"],
        "{% for m in messages if m.role != 'tool' %}<|im_{{ m.role }}|>{{ m.role }}<|im_middle|>{{ m.content }}<|im_end|>\
         {% endfor %}{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}",
    ),
    (
        &["chatml"],
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
         {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
    (
        &["llama3"],
        "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>\
         {% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    ),
    (
        &["gemma"],
        "{% for m in messages if m.role in ['user', 'assistant'] %}\
         <start_of_turn>{{ 'user' if m.role == 'user' else 'model' }}\n{{ m.content | trim }}<end_of_turn>\n{% endfor %}\
         {% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    ),
    (
        &["phi3"],
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}\
         {% if add_generation_prompt %}<|assistant|>\n{% endif %}",
    ),
    (
        &["phi4"],
        "{% for m in messages %}<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>{% endfor %}\
         {% if add_generation_prompt %}<|im_start|>assistant<|im_sep|>{% endif %}",
    ),
    (
        &["zephyr"],
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}\
         {% if add_generation_prompt %}<|assistant|>\n{% endif %}",
    ),
    (
        &["llama2", "mistral-v1"],
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]\
         {% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
    ),
    (
        &["mistral-v3", "mistral-v3-tekken"],
        "{% for m in messages %}{% if m.role == 'user' %}[INST]GAP{{ m.content }}[/INST]\
         {% elif m.role == 'assistant' %}GAP{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
    ),
    (
        &["mistral-v7", "mistral-v7-tekken"],
        "{% for m in messages %}{% if m.role == 'system' %}[SYSTEM_PROMPT]GAP{{ m.content }}[/SYSTEM_PROMPT]\
         {% elif m.role == 'user' %}[INST]GAP{{ m.content }}[/INST]\
         {% elif m.role == 'assistant' %}GAP{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
    ),
];

/// The start of an architecture's name, a marker that only its chat models' vocabularies have, and the template. The
/// first row that fits holds.
const FAMILIES: &[(&str, &str, &str)] = &[
    ("gpt", "<|channel|>", "gpt-oss"),
    ("gemma4", "<|turn>", "gemma4"),
    ("gemma", "<start_of_turn>", "gemma"),
    ("laguna", "</assistant>", "laguna"),
    ("qwen35", "<|im_start|>", "qwen35"),
    ("nemotron_h", "<|im_start|>", "qwen35"),
    ("qwen3", "<|im_start|>", "qwen3"),
    ("qwen2", "<|im_start|>", "qwen"),
    ("smollm3", "<|im_start|>", "qwen3"),
    ("lfm2", "<|im_start|>", "lfm2"),
    ("granite", "<|start_of_role|>", "granite"),
    ("minimax", "]~b]", "minimax-m2"),
    ("phi3", "<|im_sep|>", "phi4"),
    ("phi3", "<|assistant|>", "phi3"),
    ("", "<|observation|>", "glm"),
    ("", "<|im_middle|>", "kimi-k2"),
    ("", "<｜Assistant｜>", "deepseek3"),
    ("llama", "<|start_header_id|>", "llama3"),
    ("", "[SYSTEM_PROMPT]", "mistral-v7"),
    ("", "[INST]", "mistral-v3"),
];

/// The template of a model's family, if its architecture and its vocabulary agree on one.
pub(super) fn implied(metadata: &Metadata, tokenizer: &Tokenizer) -> Option<&'static str> {
    let architecture = metadata.string("general.architecture").ok()??;
    let count = |name: &str| metadata.integer(&format!("{architecture}.{name}")).ok().flatten().unwrap_or(0);
    let has =
        |marker: &str| tokenizer.markers_in(marker).iter().any(|token| tokenizer.spelling(*token) == marker.as_bytes());
    let (.., name) = FAMILIES.iter().find(|(family, marker, _)| architecture.starts_with(family) && has(marker))?;
    let is_tekken = metadata.string("tokenizer.ggml.model").ok()? == Some("gpt2");
    Some(match *name {
        "gemma4" if count("embedding_length_per_layer_input") == 0 => "gemma4-large",
        "laguna" if count("block_count") > LAGUNA_XS_LAYERS => "laguna-s",
        "mistral-v7" if is_tekken => "mistral-v7-tekken",
        "mistral-v3" if is_tekken => "mistral-v3-tekken",
        name => name,
    })
}

/// Mistral's have a space after each marker, unless the tokenizer is Tekken.
pub(super) fn named(name: &str) -> Option<String> {
    let (_, source) = TEMPLATES.iter().find(|(names, _)| names.contains(&name))?;
    Some(source.replace("GAP", if name.ends_with("tekken") { "" } else { "{{ ' ' }}" }))
}

pub(super) fn names() -> String {
    TEMPLATES.iter().flat_map(|(names, _)| *names).copied().collect::<Vec<_>>().join(", ")
}
