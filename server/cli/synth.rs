//! `candor synth`: a GGUF with a real model's shapes and types, and random weights. Its text is noise; its cost per
//! token is that of the real model, in candor and in llama-server.

use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;

use bytes::Bytes;
use candor_kernels::{Format, SynthRng};
use candor_models::gguf::Writer;
use clap::ValueEnum;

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

#[derive(Clone, Copy, ValueEnum)]
enum Name {
    /// Llama-3.2-1B
    #[value(name = "llama-1b")]
    Llama1b,
    /// Llama-3-8B
    #[value(name = "llama-8b")]
    Llama8b,
    /// Qwen3-0.6B
    #[value(name = "qwen3-0.6b")]
    Qwen3Small,
    /// Qwen3-30B-A3B, cut to 4 of its 48 layers and a third of its vocabulary
    Qwen3Moe,
}

struct Shape {
    architecture: &'static str,
    layers: usize,
    width: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    hidden: usize,
    /// How many there are, and how many a token uses.
    experts: Option<(usize, usize)>,
    vocab: usize,
    context: usize,
    /// Whether the embeddings are the output matrix too.
    tied: bool,
}

impl Name {
    fn shape(self) -> Shape {
        let llama = Shape {
            architecture: "llama",
            layers: 16,
            width: 2048,
            heads: 32,
            kv_heads: 8,
            head_dim: 64,
            hidden: 8192,
            experts: None,
            vocab: 128256,
            context: 131072,
            tied: true,
        };
        let qwen = Shape { architecture: "qwen3", head_dim: 128, vocab: 151936, context: 40960, ..llama };
        match self {
            Name::Llama1b => llama,
            Name::Llama8b => Shape { layers: 32, width: 4096, head_dim: 128, hidden: 14336, tied: false, ..llama },
            Name::Qwen3Small => Shape { layers: 28, width: 1024, heads: 16, hidden: 3072, ..qwen },
            Name::Qwen3Moe => Shape {
                architecture: "qwen3moe",
                layers: 4,
                kv_heads: 4,
                hidden: 768,
                experts: Some((128, 8)),
                vocab: 49152,
                tied: false,
                ..qwen
            },
        }
    }
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
#[allow(non_camel_case_types)]
enum Recipe {
    Q4_K_M,
    Q5_K_M,
    Q8_0,
    Q4_0,
    IQ4_XS,
    MXFP4_MOE,
}

impl Recipe {
    /// The type that llama-quantize gives a tensor when it has no importance matrix.
    fn format(self, shape: &Shape, layer: usize, stem: &str) -> Format {
        use Recipe::*;
        let eighth = shape.layers / 8;
        let favoured = layer < eighth || layer >= 7 * shape.layers / 8 || (layer - eighth) % 3 == 2;
        let (values, down) = (stem == "attn_v", stem.starts_with("ffn_down"));
        match self {
            _ if stem == "ffn_gate_inp" => Format::F32,
            MXFP4_MOE if stem.ends_with("_exps") => Format::MXFP4,
            MXFP4_MOE | Q8_0 => Format::Q8_0,
            _ if stem == if shape.tied { "token_embd" } else { "output" } => Format::Q6_K,
            Q4_K_M | Q5_K_M if favoured && (values || down) => Format::Q6_K,
            IQ4_XS if values && shape.heads >= 4 * shape.kv_heads || down && layer < eighth => Format::Q5_K,
            Q4_K_M => Format::Q4_K,
            Q5_K_M => Format::Q5_K,
            Q4_0 => Format::Q4_0,
            IQ4_XS => Format::IQ4_XS,
        }
    }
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
    let mut counts = vec![
        ("block_count", shape.layers),
        ("context_length", shape.context),
        ("embedding_length", shape.width),
        ("feed_forward_length", shape.hidden),
        ("attention.head_count", shape.heads),
        ("attention.head_count_kv", shape.kv_heads),
        ("attention.key_length", shape.head_dim),
        ("attention.value_length", shape.head_dim),
        ("rope.dimension_count", shape.head_dim),
    ];
    if let Some((all, used)) = shape.experts {
        counts.extend([("expert_count", all), ("expert_used_count", used)]);
        counts.push(("expert_feed_forward_length", shape.hidden));
    }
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

fn add_tensors(file: &mut Writer, shape: &Shape, recipe: Recipe) {
    let Shape { width, hidden, head_dim, vocab, .. } = *shape;
    let (queries, keys) = (shape.heads * head_dim, shape.kv_heads * head_dim);
    let mut outer = vec![("token_embd", vec![width, vocab]), ("output_norm", vec![width])];
    outer.extend((!shape.tied).then(|| ("output", vec![width, vocab])));
    let mut inner = vec![
        ("attn_norm", vec![width]),
        ("attn_q", vec![width, queries]),
        ("attn_k", vec![width, keys]),
        ("attn_v", vec![width, keys]),
        ("attn_output", vec![queries, width]),
        ("ffn_norm", vec![width]),
    ];
    if shape.architecture != "llama" {
        inner.extend([("attn_q_norm", vec![head_dim]), ("attn_k_norm", vec![head_dim])]);
    }
    inner.extend(match shape.experts {
        None => {
            vec![("ffn_gate", vec![width, hidden]), ("ffn_up", vec![width, hidden]), ("ffn_down", vec![hidden, width])]
        }
        Some((all, _)) => vec![
            ("ffn_gate_inp", vec![width, all]),
            ("ffn_gate_exps", vec![width, hidden, all]),
            ("ffn_up_exps", vec![width, hidden, all]),
            ("ffn_down_exps", vec![hidden, width, all]),
        ],
    });

    // Layers repeat each other's bytes. The file has a copy for each, but this program needs memory for only one.
    let (mut rng, mut made) = (SynthRng(0), HashMap::<_, Bytes>::new());
    let layers = (0..shape.layers).map(|layer| (format!("blk.{layer}."), layer, &inner));
    for (prefix, layer, tensors) in [(String::new(), 0, &outer)].into_iter().chain(layers) {
        for (stem, dims) in tensors {
            let format = if dims.len() == 1 { Format::F32 } else { recipe.format(shape, layer, stem) };
            // Loud embeddings keep the tokens' states apart, so that they are routed to different experts.
            let size = if *stem == "token_embd" && shape.experts.is_some() { 2.0 } else { 0.02 };
            let bytes = made.entry((stem, format as u32)).or_insert_with(|| match dims[..] {
                [len] => 1f32.to_le_bytes().repeat(len).into(),
                _ => rng.blocks(format, dims.iter().product(), size).into(),
            });
            file.set_tensor(&format!("{prefix}{stem}.weight"), dims, format as u32, bytes.clone());
        }
    }
}
