//! gpt-oss: sliding and full layers in turn, attention sinks, biases everywhere, and experts with clamped gates.

use candor_kernels::{Activation, RopeStyle, Scoring};

use super::{Architecture, Sliding};
use crate::error::{Result, refuse};
use crate::rope::{RopeScaling, Rules};
use crate::spec::{Block, GqaLayout, Layer};

const OLLAMA_NAME: &str = "gptoss";
const ROPE: Rules =
    Rules { round_ramp: false, implied: |_| Ok(Some((RopeScaling::Yarn, None))), ..Rules::paired(RopeStyle::Neox) };

pub(super) const GPT_OSS: Architecture = Architecture {
    other_name: Some(OLLAMA_NAME),
    sliding: Sliding::BeforeLastOf(2),
    ..Architecture::new("gpt-oss", ROPE, layer)
};

fn layer(block: &mut Block) -> Result<Layer> {
    if block.keys.architecture == OLLAMA_NAME && block.has("ffn_gate_up_exps") {
        refuse!("this early Ollama blob interleaves the rows of ffn_gate_up_exps; pull the model again");
    }
    let mut self_attn = block.grouped_attention(GqaLayout::Plain)?;
    self_attn.attention.sinks = Some(block.vector("attn_sinks", self_attn.attention.heads)?);
    // A softmax over the chosen experts is a softmax over all of them, normalized again.
    let feed_forward = block.experts(Activation::ClampedSilu, Scoring::Softmax, true)?;
    block.layer(self_attn, feed_forward)
}
