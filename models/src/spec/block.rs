//! The words that architectures are written in: each reads one familiar piece of a layer from the file. The larger
//! ones have files of their own beside this.

use candor_kernels::{CacheId, Linear, RmsNorm, Vector};

use super::hyper_connection::HyperConnection;
use super::layer::{FeedForward, Layer, Mixer};
use super::tensors::Tensors;
use crate::error::Result;
use crate::keys::Keys;
use crate::rope::Positions;

/// Reads the tensors `blk.INDEX.*`.
pub(crate) struct Block<'r, 'a> {
    pub index: usize,
    /// The layers that are run: prediction layers do not count.
    pub layers: usize,
    pub width: usize,
    pub vocab: usize,
    pub epsilon: f32,
    pub sliding_window: Option<usize>,
    pub keys: Keys<'a>,
    pub tensors: &'r mut Tensors<'a>,
    pub positions: &'r mut Positions<'a>,
    pub earlier: &'r [Layer],
    /// The caches and recurrent states of the layers so far.
    pub cache_count: &'r mut usize,
}

impl Block<'_, '_> {
    pub fn name(&self, name: &str) -> String {
        format!("blk.{}.{name}", self.index)
    }

    pub fn has(&self, stem: &str) -> bool {
        self.tensors.has(&self.name(&format!("{stem}.weight")))
    }

    pub fn vector(&mut self, stem: &str, len: usize) -> Result<Vector> {
        self.tensors.vector(&self.name(&format!("{stem}.weight")), 1, len)
    }

    pub fn norm(&mut self, stem: &str, len: usize) -> Result<RmsNorm> {
        Ok(RmsNorm { weight: self.vector(stem, len)?, epsilon: self.epsilon })
    }

    pub fn linear(&mut self, stem: &str, rows: usize, cols: usize) -> Result<Linear> {
        self.tensors.linear(&self.name(stem), [1, rows, cols])
    }

    /// One of the projections that a fused one repeats every `period` rows: each of these runs, given by its
    /// start and its length, from every period.
    pub(super) fn interleaved(&mut self, fused: &Linear, period: usize, runs: &[(usize, usize)]) -> Linear {
        let starts = || (0..fused.weight.rows()).step_by(period);
        let runs: Vec<_> =
            runs.iter().flat_map(|&(start, len)| starts().map(move |at| at + start..at + start + len)).collect();
        let of_runs = |bias: &Vector| runs.iter().flat_map(|run| &bias[run.clone()]).copied().collect::<Vec<_>>();
        let bias = fused.bias.as_ref().map(|bias| of_runs(bias).into());
        let weight = fused.weight.gather(runs);
        self.tensors.made_bytes += if weight.is_deferred() { weight.size_bytes() as u64 } else { 0 };
        Linear { weight, scale: fused.scale.clone(), bias }
    }

    pub(super) fn next_cache_id(&mut self) -> CacheId {
        *self.cache_count += 1;
        CacheId(*self.cache_count - 1)
    }

    /// The usual layer: each half is normalized on the way in, and added to the residual as it is.
    pub fn layer(&mut self, mixer: impl Into<Mixer>, feed_forward: FeedForward) -> Result<Layer> {
        let stem =
            if self.has("post_attention_norm") && !self.has("ffn_norm") { "post_attention_norm" } else { "ffn_norm" };
        let feed_forward = Some((Some(self.norm(stem, self.width)?), feed_forward));
        Ok(Layer { mixer: Some(mixer.into()), feed_forward, ..Layer::default() })
    }

    /// Gemma's layer: each half is normalized on the way out too.
    pub fn sandwich_layer(&mut self, mixer: impl Into<Mixer>, feed_forward: FeedForward) -> Result<Layer> {
        Ok(Layer {
            post_attn_norm: Some(self.norm("post_attention_norm", self.width)?),
            post_ffn_norm: Some(self.norm("post_ffw_norm", self.width)?),
            ..self.layer(mixer, feed_forward)?
        })
    }

    /// BERT's layer: each half reads the residual as it is, and the sum is normalized.
    pub fn post_norm_layer(&mut self, mixer: impl Into<Mixer>, feed_forward: FeedForward) -> Result<Layer> {
        let mut norm = |stem| self.tensors.layer_norm(&self.name(stem), self.width, self.epsilon);
        let residual_norms = Some([norm("attn_output_norm")?, norm("layer_output_norm")?]);
        Ok(Layer {
            mixer: Some(mixer.into()),
            feed_forward: Some((None, feed_forward)),
            residual_norms,
            ..Layer::default()
        })
    }

    pub fn hyper_connection(&mut self, stem: &str) -> Result<HyperConnection> {
        HyperConnection::read(self.keys, self.tensors, &self.name(stem), self.width, self.epsilon, false)
    }
}

/// The projections in a fused one, given the rows of each.
pub(super) fn parts<const N: usize>(fused: &Linear, lengths: [usize; N]) -> [Linear; N] {
    let mut end = 0;
    lengths.map(|len| {
        end += len;
        let of_each_part = |bias: &Vector| {
            Vector::from(Vec::from_iter(
                bias.chunks(fused.weight.rows()).flat_map(|part| &part[end - len..end]).copied(),
            ))
        };
        let bias = fused.bias.as_ref().map(of_each_part);
        Linear { weight: fused.weight.slice(end - len..end), scale: fused.scale.clone(), bias }
    })
}
