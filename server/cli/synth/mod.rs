//! `candor synth`: a GGUF with a real model's shapes and types, and random weights. Its text is noise; its cost per
//! token is that of the real model, in candor and in llama-server.

mod shapes;
mod tensors;

use std::error::Error;
use std::path::PathBuf;

use candor_models::gguf::Writer;

use shapes::{CONV_KERNEL, Family, Name, RECURRENT_DIM, Shape};
use tensors::{Recipe, add_tensors};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SynthArgs {
    /// The model to imitate
    shape: Name,
    /// The mix of block formats
    #[arg(ignore_case = true)]
    quant: Recipe,
    /// The file to write
    out: PathBuf,
}

pub(super) fn run(SynthArgs { shape, quant, out }: SynthArgs) -> Result<(), Box<dyn Error>> {
    if out.exists() {
        return Err(format!("{} exists; delete it or name another file", out.display()).into());
    }
    let (shape, mut file) = (shape.shape(), Writer::default());
    add_keys(&mut file, &shape);
    add_vocabulary(&mut file, shape.vocab);
    add_tensors(&mut file, &shape, quant);
    Ok(file.write(&out).map_err(|error| format!("cannot write {}: {error}", out.display()))?)
}

fn add_keys(file: &mut Writer, shape: &Shape) {
    let key = |name: &str| format!("{}.{name}", shape.architecture);
    file.set("general.architecture", shape.architecture).set("general.name", "synthetic");
    file.set(&key("rope.freq_base"), 1e6f32).set(&key("attention.layer_norm_rms_epsilon"), 1e-6f32);
    let full_dim = shape.head_dim_of(shape.layers - 1);
    let mut counts = vec![
        ("block_count", shape.layers),
        ("context_length", shape.context),
        ("embedding_length", shape.width),
        ("feed_forward_length", shape.hidden),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("attention.key_length", full_dim),
        ("attention.value_length", full_dim),
        ("rope.dimension_count", if matches!(shape.family, Family::DeltaNet { .. }) { full_dim / 4 } else { full_dim }),
    ];
    if let Some((all, used)) = shape.experts {
        counts.extend([("expert_count", all), ("expert_used_count", used)]);
        counts.push(("expert_feed_forward_length", shape.hidden));
    }
    for (name, count) in counts {
        file.set(&key(name), count as u32);
    }
    let layers = || 0..shape.layers;
    let counts = match shape.family {
        Family::Plain => Vec::new(),
        Family::DeltaNet { heads } => {
            file.set(&key("rope.dimension_sections"), vec![11i32, 11, 10, 0]);
            vec![
                ("full_attention_interval", 4),
                ("ssm.conv_kernel", CONV_KERNEL),
                ("ssm.state_size", RECURRENT_DIM),
                ("ssm.group_count", heads),
                ("ssm.time_step_rank", heads),
                ("ssm.inner_size", heads * RECURRENT_DIM),
            ]
        }
        Family::Gemma4 { window, shared, per_layer_dim } => {
            file.set(&key("feed_forward_length"), Vec::from_iter(layers().map(|layer| shape.hidden_of(layer) as i32)));
            file.set(
                &key("attention.sliding_window_pattern"),
                Vec::from_iter(layers().map(|layer| shape.slides(layer))),
            );
            file.set(&key("rope.freq_base_swa"), 1e4f32).set(&key("final_logit_softcapping"), 30f32);
            vec![
                ("attention.sliding_window", window),
                ("attention.shared_kv_layers", shared),
                ("attention.key_length_swa", shape.head_dim),
                ("attention.value_length_swa", shape.head_dim),
                ("rope.dimension_count_swa", shape.head_dim),
                ("embedding_length_per_layer_input", per_layer_dim),
            ]
        }
    };
    for (name, count) in counts {
        file.set(&key(name), count as u32);
    }
}

/// Every byte, then words made by one merge each, so that the tokenizer is as slow to load as a real one.
fn add_vocabulary(file: &mut Writer, size: usize) {
    const CONTROL: [&str; 2] = ["<|im_start|>", "<|im_end|>"];
    const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                            {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
    // Byte-level vocabularies spell a byte as itself if it is printable, and otherwise as a letter from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let letter = |byte: u8| match byte {
        33..=126 | 161..=172 | 174.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    let mut tokens: Vec<String> = (0..=255).filter_map(letter).map(String::from).collect();
    let (normal, mut merges) = (size - CONTROL.len(), Vec::new());
    for (word, last) in (0..normal - 256).zip(('a'..='z').cycle()) {
        let stem = tokens[if word < 26 { usize::from(b' ') } else { 255 + word / 26 }].clone();
        merges.push(format!("{stem} {last}"));
        tokens.push(format!("{stem}{last}"));
    }
    tokens.extend(CONTROL.map(String::from));
    let types: Vec<i32> = (0..size).map(|token| if token < normal { 1 } else { 3 }).collect();
    file.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "gpt-2").set("tokenizer.ggml.merges", merges);
    file.set("tokenizer.ggml.tokens", tokens).set("tokenizer.ggml.token_type", types);
    file.set("tokenizer.ggml.bos_token_id", normal as u32).set("tokenizer.ggml.eos_token_id", normal as u32 + 1);
    file.set("tokenizer.ggml.add_bos_token", false).set("tokenizer.chat_template", TEMPLATE);
}
