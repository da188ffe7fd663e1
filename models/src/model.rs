//! A loaded model: its spec, with the layers placed on devices in runs.

use std::ops::Range;
use std::sync::LazyLock;

use candor_kernels::cuda::Gpu;
use candor_kernels::{Allocation, Backend, Chunk, Experts, Input, KvType, Limits, PageId, Reference, Tier, Vector};

use crate::decoder::{self, STREAM};
use crate::error::{Result, refuse};
use crate::spec::{Layer, Mixer, Spec};

#[derive(Clone, Debug)]
pub enum Device {
    Cpu {
        threads: usize,
        tier: Tier,
    },
    Cuda(Gpu),
    /// The slow back end that the others are tested against.
    Reference,
}

#[derive(Clone, Debug)]
pub struct Setup {
    /// The devices in the order of their layers, each with how many it runs.
    pub devices: Vec<(Device, usize)>,
    pub kv: KvType,
    pub limits: Limits,
    /// The pages of each cache group. On the CPU, memory is committed as pages are first written.
    pub pages: Vec<usize>,
}

/// Consecutive layers on one device.
struct Run {
    backend: Box<dyn Backend>,
    layers: Range<usize>,
}

pub struct Model {
    spec: Spec,
    runs: Vec<Run>,
}

/// The kernels trust a table of experts. It is checked here and not with the spec, because that means reading it.
fn check_expert_table(index: usize, layer: &Layer) -> Result<()> {
    let Some(Experts { router, routing, .. }) = &layer.feed_forward.experts else { return Ok(()) };
    let (table, count) = (routing.by_token.as_ref().map_or(&[][..], Vector::integers), router.weight.rows());
    let sound = |row: &[u32]| (0..row.len()).all(|nth| (row[nth] as usize) < count && !row[..nth].contains(&row[nth]));
    match table.chunks(routing.used).position(|row| !sound(row)) {
        Some(token) => refuse!(
            "blk.{index}.ffn_gate_tid2eid.weight does not give token {token} distinct experts below {count}; \
             download or convert the file again"
        ),
        None => Ok(()),
    }
}

impl Model {
    pub fn load(spec: Spec, setup: &Setup) -> Result<Model> {
        assert_eq!(setup.pages.len(), spec.groups.len(), "one pool for each cache group");
        let placed: usize = setup.devices.iter().map(|(_, layers)| layers).sum();
        assert_eq!(placed, spec.layers.len(), "each layer has one device");
        spec.layers.iter().enumerate().try_for_each(|(index, layer)| check_expert_table(index, layer))?;
        let mut runs: Vec<Run> = Vec::new();
        for (device, count) in setup.devices.iter().filter(|(_, count)| *count > 0) {
            let start = runs.last().map_or(0, |run| run.layers.end);
            let layers = start..start + count;
            let layout = &decoder::layout(&spec, layers.clone());
            let allocation = Allocation { layout, limits: setup.limits, kv: setup.kv, pages: &setup.pages };
            let backend = match device {
                Device::Cpu { threads, tier } => candor_kernels::cpu::backend(*tier, *threads, allocation)?,
                Device::Cuda(gpu) => gpu.load(&spec.manifest(layers.clone())).and_then(|()| gpu.backend(allocation))?,
                Device::Reference => Box::new(Reference::new(layout)),
            };
            runs.push(Run { backend, layers });
        }
        for layer in &spec.layers {
            if let Mixer::Latent { key_up, .. } = &layer.mixing.mixer {
                LazyLock::force(key_up);
            }
        }
        Ok(Model { spec, runs })
    }

    /// Runs a batch, which leaves its keys and values in the chunks' pages.
    pub fn forward(&mut self, chunks: &[Chunk]) -> Result<()> {
        let spec = &self.spec;
        if let Some(token) = chunks.iter().flat_map(|chunk| chunk.tokens).find(|token| **token as usize >= spec.vocab())
        {
            refuse!("token {token} is outside the model's {} embeddings", spec.vocab());
        }
        let narrows = chunks.iter().any(|chunk| chunk.outputs < chunk.tokens.len());
        let (carried, width) = decoder::carried(spec);
        let mut previous: Option<&mut Box<dyn Backend>> = None;
        for Run { backend, layers } in &mut self.runs {
            backend.begin(chunks);
            match previous {
                None => decoder::embed(backend.as_mut(), chunks, spec),
                Some(previous) => backend.write(carried, width, previous.read(carried)?),
            }
            for (cache, index) in layers.clone().enumerate() {
                if narrows && index + 1 == spec.layers.len() {
                    let outputs: Vec<_> =
                        chunks.iter().filter(|chunk| chunk.outputs > 0).map(Chunk::output_part).collect();
                    decoder::last_layer(backend.as_mut(), chunks, &outputs, cache, &spec.layers[index]);
                } else {
                    decoder::whole_layer(backend.as_mut(), chunks, cache, &spec.layers[index]);
                }
            }
            previous = Some(backend);
        }
        if let Some(last) = previous.filter(|_| chunks.iter().any(|chunk| chunk.outputs > 0)) {
            decoder::enter(last.as_mut(), spec.output_gate.as_ref());
        }
        Ok(())
    }

    /// A row of logits for each of these outputs of the last batch, numbered across its chunks.
    pub fn logits(&mut self, outputs: Range<usize>) -> Result<&mut [f32]> {
        let (spec, last) = (&self.spec, self.runs.len() - 1);
        let logits = self.runs[last].backend.logits(Input(STREAM, Some(&spec.output_norm)), outputs, &spec.output)?;
        if let Some(cap) = spec.logit_cap {
            logits.iter_mut().for_each(|logit| *logit = cap * (*logit / cap).tanh());
        }
        Ok(logits)
    }

    pub fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.runs.iter_mut().for_each(|run| run.backend.copy_page(group, from, to));
        Ok(())
    }
}
