//! The architectures that candor runs. Each is one short file that says how its layers are put together.

mod deepseek2;
mod deepseek4;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod laguna;
mod llama;
mod qwen;
mod qwen_hybrid;

use crate::error::{Result, refuse};
use crate::keys::Keys;
use crate::rope::Rules;
use crate::spec::{Block, Layer};

const ALL: &[Architecture] = &[
    deepseek2::DEEPSEEK2,
    deepseek4::DEEPSEEK4,
    gemma3::GEMMA3,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    laguna::LAGUNA,
    llama::LLAMA,
    llama::MISTRAL3,
    deepseek2::MISTRAL4,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen_hybrid::QWEN35,
    qwen_hybrid::QWEN35_MOE,
    qwen::QWEN3_MOE,
    qwen_hybrid::QWEN3_NEXT,
    qwen::QWEN3_VL,
    qwen::QWEN3_VL_MOE,
];

/// The name of every architecture, as `general.architecture` has it.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ALL.iter().map(|architecture| architecture.name)
}

pub(crate) fn find(name: &str) -> Result<&'static Architecture> {
    match ALL.iter().find(|architecture| architecture.name == name || architecture.other_name == Some(name)) {
        Some(architecture) => Ok(architecture),
        None => {
            refuse!(
                "candor does not run the architecture {name:?}; it runs {}",
                architectures().collect::<Vec<_>>().join(", ")
            )
        }
    }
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

pub(crate) struct Architecture {
    pub name: &'static str,
    /// The name in Ollama's blobs, where it differs.
    pub other_name: Option<&'static str>,
    pub rope: Rules,
    pub sliding: Sliding,
    /// Whether embeddings are multiplied by the square root of their width.
    pub scales_embedding: bool,
    /// Whether the residual is several streams, which the output reads through a hyper-connection of its own.
    pub hyper_connections: bool,
    /// The norms' epsilon, if files may leave it out.
    pub epsilon: Option<f64>,
    /// Whether `final_logit_softcapping` holds in a file with these keys and so many layers.
    pub trusts_logit_cap: fn(Keys, usize) -> bool,
    pub layer: fn(&mut Block) -> Result<Layer>,
}

impl Architecture {
    const fn new(name: &'static str, rope: Rules, layer: fn(&mut Block) -> Result<Layer>) -> Architecture {
        Architecture {
            name,
            other_name: None,
            rope,
            sliding: Sliding::NoLayer,
            scales_embedding: false,
            hyper_connections: false,
            epsilon: None,
            trusts_logit_cap: |_, _| true,
            layer,
        }
    }

    pub fn sliding_window(&self, keys: Keys, layer: usize) -> Result<Option<usize>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let Some(window) = keys.count("attention.sliding_window")? else { return Ok(None) };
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
