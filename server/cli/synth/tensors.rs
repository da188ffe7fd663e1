//! A shape's tensors, in the formats of a recipe.

use std::collections::HashMap;

use bytes::Bytes;
use candor_kernels::{Format, SynthRng};
use candor_models::gguf::Writer;
use clap::ValueEnum;

use super::shapes::{CONV_KERNEL, Family, RECURRENT_DIM, Shape};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "verbatim")]
#[allow(non_camel_case_types)]
pub(super) enum Recipe {
    Q4_K_M,
    Q5_K_M,
    Q8_0,
    Q4_0,
    IQ4_XS,
    MXFP4_MOE,
    IQ1_S,
    IQ1_M,
    IQ2_XXS,
    IQ2_XS,
    IQ2_S,
    IQ3_XXS,
    IQ3_S,
    NVFP4,
}

impl Recipe {
    /// The type that llama-quantize gives a tensor when it has no importance matrix. Below four bits it has one,
    /// and these recipes give every matrix but the output their own format.
    fn format(self, shape: &Shape, layer: usize, stem: &str) -> Format {
        use Recipe::*;
        let eighth = shape.layers / 8;
        let favoured = layer < eighth || layer >= 7 * shape.layers / 8 || (layer - eighth) % 3 == 2;
        let (values, down) = (["attn_v", "attn_qkv"].contains(&stem), stem.starts_with("ffn_down"));
        match self {
            _ if ["ffn_gate_inp", "ssm_conv1d"].contains(&stem) => Format::F32,
            _ if stem == "per_layer_model_proj" => Format::BF16,
            MXFP4_MOE if stem.ends_with("_exps") => Format::MXFP4,
            MXFP4_MOE | Q8_0 => Format::Q8_0,
            _ if stem == "per_layer_token_embd" => Format::Q6_K,
            _ if stem == if shape.tied { "token_embd" } else { "output" } => Format::Q6_K,
            Q4_K_M | Q5_K_M if favoured && (values || down) => Format::Q6_K,
            IQ4_XS if values && shape.heads >= 4 * shape.kv_heads || down && layer < eighth => Format::Q5_K,
            Q4_K_M => Format::Q4_K,
            Q5_K_M => Format::Q5_K,
            Q4_0 => Format::Q4_0,
            IQ4_XS => Format::IQ4_XS,
            IQ1_S => Format::IQ1_S,
            IQ1_M => Format::IQ1_M,
            IQ2_XXS => Format::IQ2_XXS,
            IQ2_XS => Format::IQ2_XS,
            IQ2_S => Format::IQ2_S,
            IQ3_XXS => Format::IQ3_XXS,
            IQ3_S => Format::IQ3_S,
            NVFP4 => Format::NVFP4,
        }
    }
}

/// Tensors by the stems of their names, with their dimensions.
type Listing = Vec<(&'static str, Vec<usize>)>;

fn outer(shape @ &Shape { width, vocab, .. }: &Shape) -> Listing {
    let mut all = vec![("token_embd", vec![width, vocab]), ("output_norm", vec![width])];
    all.extend((!shape.tied).then(|| ("output", vec![width, vocab])));
    if let Family::Gemma4 { per_layer_dim: dim, .. } = shape.family {
        all.extend([
            ("rope_freqs", vec![shape.head_dim]),
            ("per_layer_token_embd", vec![shape.layers * dim, vocab]),
            ("per_layer_model_proj", vec![width, shape.layers * dim]),
            ("per_layer_proj_norm", vec![dim]),
        ]);
    }
    all
}

fn mixer(shape @ &Shape { width, .. }: &Shape, layer: usize) -> Listing {
    if let (Family::DeltaNet { heads }, true) = (shape.family, shape.is_recurrent(layer)) {
        let inner = heads * RECURRENT_DIM;
        return vec![
            ("attn_qkv", vec![width, 3 * inner]),
            ("attn_gate", vec![width, inner]),
            ("ssm_alpha", vec![width, heads]),
            ("ssm_beta", vec![width, heads]),
            ("ssm_conv1d", vec![CONV_KERNEL, 3 * inner]),
            ("ssm_a", vec![heads]),
            ("ssm_dt", vec![heads]),
            ("ssm_norm", vec![RECURRENT_DIM]),
            ("ssm_out", vec![inner, width]),
        ];
    }
    let (dim, has_gate) = (shape.head_dim_of(layer), matches!(shape.family, Family::DeltaNet { .. }));
    let (queries, keys) = (shape.heads * dim, shape.kv_heads * dim);
    let mut all = vec![
        ("attn_q", vec![width, queries << usize::from(has_gate)]),
        ("attn_k", vec![width, keys]),
        ("attn_v", vec![width, keys]),
        ("attn_output", vec![queries, width]),
    ];
    if shape.architecture != "llama" {
        all.extend([("attn_q_norm", vec![dim]), ("attn_k_norm", vec![dim])]);
    }
    all.retain(|(stem, _)| !(shape.shares_cache(layer) && (stem.starts_with("attn_k") || *stem == "attn_v")));
    all
}

fn inner(shape @ &Shape { width, .. }: &Shape, layer: usize) -> Listing {
    let (mut all, hidden) = ([vec![("attn_norm", vec![width])], mixer(shape, layer)].concat(), shape.hidden_of(layer));
    let norms: &[_] = match shape.family {
        Family::Plain => &["ffn_norm"],
        Family::DeltaNet { .. } => &["post_attention_norm"],
        Family::Gemma4 { .. } => &["post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"],
    };
    all.extend(norms.iter().map(|stem| (*stem, vec![width])));
    all.extend(match shape.experts {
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
    if let Family::Gemma4 { per_layer_dim: dim, .. } = shape.family {
        all.extend([("inp_gate", vec![width, dim]), ("proj", vec![dim, width]), ("layer_output_scale", vec![1])]);
    }
    all
}

/// Entry `at` of a vector of `len`.
fn entry(shape: &Shape, stem: &str, at: usize, len: usize) -> f32 {
    match stem {
        "ssm_a" => -0.05,
        "ssm_dt" => 0.0,
        "rope_freqs" if at >= len / 4 => 1e30,
        // Nothing else scales Gemma 4's logits of attention.
        "attn_q_norm" if matches!(shape.family, Family::Gemma4 { .. }) => (len as f32).powf(-0.5),
        _ => 1.0,
    }
}

pub(super) fn add_tensors(file: &mut Writer, shape: &Shape, recipe: Recipe) {
    // Layers repeat each other's bytes. The file has a copy for each, but this program needs memory for only one.
    let (mut rng, mut made) = (SynthRng(0), HashMap::<_, Bytes>::new());
    let layers = (0..shape.layers).map(|layer| (format!("blk.{layer}."), layer, inner(shape, layer)));
    for (prefix, layer, tensors) in [(String::new(), 0, outer(shape))].into_iter().chain(layers) {
        for (stem, dims) in tensors {
            let format = if dims.len() == 1 { Format::F32 } else { recipe.format(shape, layer, stem) };
            let (size, suffix) = match stem {
                // Loud embeddings keep the tokens' states apart, so that they are routed to different experts.
                "token_embd" if shape.experts.is_some() => (2.0, ".weight"),
                "ssm_conv1d" => (0.5, ".weight"),
                "ssm_a" => (0.0, ""),
                "ssm_dt" => (0.0, ".bias"),
                _ => (0.02, ".weight"),
            };
            let bytes = made.entry((stem, dims.clone(), format as u32)).or_insert_with(|| match dims[..] {
                [len] => (0..len).flat_map(|at| entry(shape, stem, at, len).to_le_bytes()).collect(),
                _ => rng.blocks(format, dims.iter().product(), size).into(),
            });
            file.set_tensor(&format!("{prefix}{stem}{suffix}"), &dims, format as u32, bytes.clone());
        }
    }
}
