//! What a run of layers takes on the device that holds it: by arithmetic, and on a GPU also by trying it.

use std::ops::Range;

use candor_kernels::cuda::{self, FEW_ROWS, Gpu, Manifest};
use candor_kernels::{Allocation, Chunk, Input, KvType, Limits, PAGE_TOKENS, PageId, cpu};

use crate::decoder::{self, STREAM};
use crate::error::Result;
use crate::spec::{CacheGroup, Compressed, Gate, Layer, Mixer, Spec};

/// One device's part of a model. None of it depends on the window.
#[derive(Clone, Debug)]
pub struct Share {
    pub weights_bytes: u64,
    pub scratch_bytes: u64,
    /// The model's cache groups, with what a page of each takes in these layers.
    pub groups: Vec<CacheGroup>,
}

impl Spec {
    /// The host's part when it runs the first `count` layers. It always keeps the embeddings.
    pub fn cpu_share(&self, count: usize, kv: KvType, limits: Limits, threads: usize) -> Share {
        let embeddings = self.embedding.format().bytes_for(self.embedding.rows() * self.embedding.cols()) as u64;
        let part = || embeddings + self.made_bytes + self.manifest(0..count).bytes();
        let whole = count == self.layers.len();
        let scratch = || cpu::scratch_bytes(&decoder::layout(self, 0..count), limits, threads) as u64;
        Share {
            weights_bytes: if whole { self.weights_bytes() } else { part() },
            scratch_bytes: if count > 0 { scratch() } else { 0 },
            groups: self.groups_of(0..count, kv),
        }
    }

    /// The output matrix goes with the last layer.
    pub fn gpu_share(&self, layers: Range<usize>, kv: KvType, limits: Limits) -> Share {
        Share {
            weights_bytes: self.manifest(layers.clone()).bytes(),
            scratch_bytes: cuda::scratch_bytes(&decoder::layout(self, layers.clone()), limits) as u64,
            groups: self.groups_of(layers, kv),
        }
    }

    /// Compiles this model's kernels for a card, and compares what they compute there with the CPU reference.
    pub fn check(&self, gpu: &Gpu, kv: KvType) -> Result<()> {
        let all = 0..self.layers.len();
        Ok(gpu.check_model(&self.manifest(all.clone()), &decoder::layout(self, all), kv)?)
    }

    /// Runs the layers on a card, on the largest batch and on each that becomes a graph, and leaves their weights there.
    /// Gives the memory that was then free or that the share accounts for: the rest is the driver's and cuBLAS's.
    pub fn rehearse(&self, gpu: &Gpu, layers: Range<usize>, kv: KvType, limits: Limits) -> Result<u64> {
        gpu.load(&self.manifest(layers.clone()))?;
        let pool = limits.batch_tokens.div_ceil(PAGE_TOKENS).max(FEW_ROWS);
        let (layout, pages) = (&decoder::layout(self, layers.clone()), &vec![pool; self.groups.len()]);
        let mut backend = gpu.backend(Allocation { layout, limits, kv, pages })?;
        let from = |first: usize| vec![(first..pool).map(|page| PageId(page as u32)).collect(); pages.len()];
        let (tables, tokens) = ((0..FEW_ROWS).map(from).collect::<Vec<_>>(), vec![0; limits.batch_tokens]);
        let decodes = (1..=limits.sequences.min(FEW_ROWS)).map(|sequences| (sequences, 1));
        for (sequences, count) in decodes.chain([(1, limits.batch_tokens)]) {
            let (tokens, tables) = (&tokens[..count], tables[..sequences].iter());
            let chunks: Vec<_> = tables.map(|pages| Chunk { tokens, start: 0, pages, outputs: count }).collect();
            backend.begin(&chunks);
            decoder::embed(backend.as_mut(), &chunks, self);
            for (cache, layer) in self.layers[layers.clone()].iter().enumerate() {
                decoder::whole_layer(backend.as_mut(), &chunks, cache, layer);
            }
            if layers.end == self.layers.len() {
                decoder::enter(backend.as_mut(), self.output_gate.as_ref());
                let rows = 0..sequences.min(limits.logit_rows);
                backend.logits(Input(STREAM, Some(&self.output_norm)), rows, &self.output)?;
            } else {
                backend.read(decoder::carried(self).0)?;
            }
        }
        let share = self.gpu_share(layers, kv, limits);
        let cache: u64 = share.groups.iter().map(|group| group.page_bytes * pool as u64).sum();
        Ok(gpu.memory()?.0 + share.weights_bytes + share.scratch_bytes + cache)
    }

    pub(crate) fn manifest(&self, layers: Range<usize>) -> Manifest {
        let mut manifest = Manifest::default();
        self.layers[layers.clone()].iter().for_each(|layer| list(layer, &mut manifest));
        if layers.end == self.layers.len() {
            self.output_gate.iter().for_each(|gate| list_gate(gate, &mut manifest));
            manifest.add_norm(&self.output_norm);
            manifest.add_linear(&self.output);
        }
        manifest.add_format(self.embedding.format());
        manifest
    }
}

fn list_gate(Gate { norm, logits, gating }: &Gate, manifest: &mut Manifest) {
    manifest.add_norm(norm);
    manifest.add_linear(logits);
    manifest.add_gating(gating);
}

fn list(layer: &Layer, manifest: &mut Manifest) {
    let Layer { mixing, after_mixing, feed_forward_norm, feed_forward, after_feed_forward, gates } = layer;
    gates.iter().flatten().for_each(|gate| list_gate(gate, manifest));
    match &mixing.mixer {
        Mixer::Grouped { query, key, value, gate } => {
            [query, key, value].into_iter().chain(gate).for_each(|linear| manifest.add_linear(linear));
        }
        Mixer::Latent { query_down, query, latent, key_up, value_up } => {
            [query, latent].into_iter().for_each(|linear| manifest.add_linear(linear));
            [key_up, value_up].into_iter().for_each(|matrix| manifest.add_matrix(matrix));
            if let Some((down, norm)) = query_down {
                manifest.add_linear(down);
                manifest.add_norm(norm);
            }
        }
        Mixer::Compressed(Compressed { query_down: (down, norm), query, latent, pooled, index, output_down }) => {
            let others = pooled.iter().chain(index).flatten();
            [down, query, latent].into_iter().chain(others).for_each(|linear| manifest.add_linear(linear));
            manifest.add_norm(norm);
            manifest.add_matrix(output_down);
        }
    }
    manifest.add_attention(&mixing.attention);
    manifest.add_linear(&mixing.output);
    manifest.add_feed_forward(feed_forward);
    let norms = [&mixing.norm, feed_forward_norm].into_iter().chain(after_mixing).chain(after_feed_forward);
    norms.for_each(|norm| manifest.add_norm(norm));
}
