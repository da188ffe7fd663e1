//! The architectures that candor runs. Each is one short file that says how its layers are put together.

mod bert;
mod deepseek2;
mod deepseek4;
mod gemma;
mod gemma3;
mod gemma4;
mod glm;
mod gpt_oss;
mod granite;
mod laguna;
mod lfm2;
mod llama;
mod minimax;
mod nemotron;
mod phi3;
mod qwen;
mod qwen_hybrid;

use std::cmp::Reverse;

use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::rope::Rules;
use crate::spec::{Block, Layer, Tensors};

const ALL: &[Architecture] = &[
    bert::BERT,
    deepseek2::DEEPSEEK2,
    deepseek4::DEEPSEEK4,
    gemma::GEMMA,
    gemma3::GEMMA_EMBEDDING,
    gemma::GEMMA2,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    glm::GLM4_MOE,
    gpt_oss::GPT_OSS,
    granite::GRANITE,
    granite::GRANITE_HYBRID,
    granite::GRANITE_MOE,
    laguna::LAGUNA,
    lfm2::LFM2,
    lfm2::LFM2_MOE,
    llama::LLAMA,
    minimax::MINIMAX_M2,
    llama::MISTRAL3,
    deepseek2::MISTRAL4,
    nemotron::NEMOTRON_H,
    nemotron::NEMOTRON_H_MOE,
    bert::NOMIC_BERT,
    phi3::PHI3,
    qwen::QWEN2,
    qwen::QWEN2_VL,
    qwen::QWEN3,
    qwen_hybrid::QWEN35,
    qwen_hybrid::QWEN35_MOE,
    qwen::QWEN3_MOE,
    qwen_hybrid::QWEN3_NEXT,
    qwen::QWEN3_VL,
    qwen::QWEN3_VL_MOE,
    llama::SMOLLM3,
];

/// The name of every architecture, as `general.architecture` has it.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|architecture| architecture.name)
}

pub(crate) fn find(name: &str) -> Result<&'static Architecture> {
    match ALL.iter().find(|architecture| architecture.name == name || architecture.other_name == Some(name)) {
        Some(architecture) => Ok(architecture),
        None => {
            let all = architectures().collect::<Vec<_>>().join(", ");
            let nearest = nearest(name).map_or(String::new(), |nearest| format!("the nearest is {nearest}, and "));
            refuse!("candor does not run the architecture {name:?}; {nearest}it runs {all}")
        }
    }
}

/// Ollama's blobs of EmbeddingGemma call it `gemma3`, and only its dense layers tell.
pub(crate) fn of_file(keys: Keys, tensors: &Tensors) -> Result<&'static Architecture> {
    let embeds = keys.architecture == gemma3::GEMMA3.name && tensors.has("dense_2.weight");
    find(if embeds { gemma3::GEMMA_EMBEDDING.name } else { keys.architecture })
}

/// The architecture of the same makers, or with most of the same name.
fn nearest(name: &str) -> Option<&'static str> {
    let name = match name {
        "mllama" => "llama",
        "gemma3n" => "gemma4",
        "chatglm" => "glm4",
        name if name.contains("bert") && !name.starts_with("nomic") => "bert",
        name => name,
    };
    let common = |known: &&str| known.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
    architectures().filter(|known| common(known) >= 3).min_by_key(|known| Reverse(common(known)))
}

/// Which layers slide, in a file that has a sliding window and no list of layers.
#[derive(Clone, Copy)]
pub(crate) enum Sliding {
    NoLayer,
    EveryLayer,
    /// All but the first of each so many layers.
    AfterFirstOf(usize),
    /// All but the last of each so many layers.
    BeforeLastOf(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Structure {
    /// Causal, unless a file says otherwise.
    Decoder,
    /// A decoder's layers, which are always bidirectional.
    Encoder,
    /// An encoder with [`crate::spec::BertEmbeddings`], and no norm after its last layer.
    Bert,
}

/// What is done to a model's embeddings and to its logits.
pub(crate) struct Scales {
    pub embedding: f64,
    pub logits: f64,
    pub logit_cap: Option<f64>,
}

impl Scales {
    fn plain(keys: Keys) -> Result<Scales> {
        Ok(Scales { embedding: 1.0, logits: 1.0, logit_cap: keys.positive("final_logit_softcapping")? })
    }
}

pub(crate) struct Architecture {
    pub name: &'static str,
    /// The name in Ollama's blobs, where it differs.
    pub other_name: Option<&'static str>,
    pub structure: Structure,
    pub rope: Rules,
    pub sliding: Sliding,
    /// The sliding window, if files may leave it out.
    pub window: Option<usize>,
    /// Whether the residual is several streams, which the output reads through a hyper-connection of its own.
    pub hyper_connections: bool,
    /// Whether a prediction layer is one more like the others, after a [`crate::spec::PredictionInput`].
    pub predicts: bool,
    /// The norms' epsilon, if files may leave it out.
    pub epsilon: Option<f64>,
    /// For a file with these keys and so many layers.
    pub scales: fn(Keys, usize) -> Result<Scales>,
    pub layer: fn(&mut Block) -> Result<Layer>,
}

impl Architecture {
    const fn new(name: &'static str, rope: Rules, layer: fn(&mut Block) -> Result<Layer>) -> Architecture {
        Architecture {
            name,
            other_name: None,
            structure: Structure::Decoder,
            rope,
            sliding: Sliding::NoLayer,
            window: None,
            hyper_connections: false,
            predicts: false,
            epsilon: None,
            scales: |keys, _| Scales::plain(keys),
            layer,
        }
    }

    pub fn sliding_window(&self, keys: Keys, layer: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(window) = keys.count("attention.sliding_window")?.or(self.window) else { return Ok(None) };
        let slides = match keys.layer_entry(PATTERN, layer)? {
            Some(entry) => entry != 0,
            None => match (self.sliding, keys.count(PATTERN)?) {
                (Sliding::AfterFirstOf(usual), period) => !layer.is_multiple_of(period.unwrap_or(usual)),
                (Sliding::BeforeLastOf(period), None) | (_, Some(period)) => !(layer + 1).is_multiple_of(period),
                (Sliding::EveryLayer, None) => true,
                (Sliding::NoLayer, None) => false,
            },
        };
        Ok(slides.then_some(window))
    }
}
