//! The templates that a file may name instead of spelling out, by llama.cpp's names for them.
//!
//! They write no BOS, which a prompt gets if its model wants one. A role that one leaves out is handled as in any
//! template: see `rearrange`.

const TEMPLATES: [(&[&str], &str); 9] = [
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

/// Mistral's have a space after each marker, unless the tokenizer is Tekken.
pub(super) fn named(name: &str) -> Option<String> {
    let (_, source) = TEMPLATES.iter().find(|(names, _)| names.contains(&name))?;
    Some(source.replace("GAP", if name.ends_with("tekken") { "" } else { "{{ ' ' }}" }))
}

pub(super) fn names() -> String {
    TEMPLATES.iter().flat_map(|(names, _)| *names).copied().collect::<Vec<_>>().join(", ")
}
