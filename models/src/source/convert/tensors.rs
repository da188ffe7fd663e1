//! A checkpoint's tensors under their GGUF names, quantized a row at a time so that memory stays small.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use candor_kernels::Format;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use super::config::Config;
use super::description::ConvertError;
use super::q8_0;
use crate::gguf::{TensorInfo, write_padding};

const F32: u32 = Format::F32 as u32;
const Q8_0: u32 = Format::Q8_0 as u32;

/// A layer's modules by their names in the checkpoint and in a GGUF, and whether every architecture has them.
const LAYER: [(&str, &str, bool); 11] = [
    ("input_layernorm", "attn_norm", true),
    ("self_attn.q_proj", "attn_q", true),
    ("self_attn.k_proj", "attn_k", true),
    ("self_attn.v_proj", "attn_v", true),
    ("self_attn.q_norm", "attn_q_norm", false),
    ("self_attn.k_norm", "attn_k_norm", false),
    ("self_attn.o_proj", "attn_output", true),
    ("post_attention_layernorm", "ffn_norm", true),
    ("mlp.gate_proj", "ffn_gate", true),
    ("mlp.up_proj", "ffn_up", true),
    ("mlp.down_proj", "ffn_down", true),
];

/// The tensors to write, the embedding first.
pub(super) struct CheckpointWeights(Vec<(TensorInfo, TensorSource)>);

enum TensorSource {
    Checkpoint(CheckpointTensor),
    Computed(Vec<f32>),
}

struct CheckpointTensor {
    shard: PathBuf,
    name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    /// Set for llama's queries and keys, whose heads a GGUF holds with their two halves interleaved.
    interleaved_head: Option<usize>,
}

impl CheckpointWeights {
    /// Finds a place for every tensor and a tensor for every place, without reading any.
    pub(super) fn plan(
        shards: impl Iterator<Item = PathBuf>,
        config: &Config,
        rope_freqs: Option<Vec<f32>>,
    ) -> Result<CheckpointWeights, ConvertError> {
        let mut unplaced = index(shards)?;
        if config.tie_word_embeddings {
            unplaced.remove("lm_head.weight");
        }
        let whole = [("model.embed_tokens", "token_embd", true), ("model.norm", "output_norm", true)];
        let whole = whole.into_iter().chain([("lm_head", "output", !config.tie_word_embeddings)]);
        let layers = (0..config.num_hidden_layers.get()).flat_map(|layer| {
            LAYER
                .map(|(from, to, needed)| (format!("model.layers.{layer}.{from}"), format!("blk.{layer}.{to}"), needed))
        });

        let mut tensors = Vec::new();
        for (from, to, needed) in whole.map(|(from, to, needed)| (from.into(), to.into(), needed)).chain(layers) {
            let rotated = config.model_type == "llama" && (to.ends_with("attn_q") || to.ends_with("attn_k"));
            for part in ["weight", "bias"] {
                match unplaced.remove(&format!("{from}.{part}")) {
                    Some(stored) => {
                        let stored = CheckpointTensor {
                            interleaved_head: rotated.then_some(config.head_size() as usize),
                            ..stored
                        };
                        tensors.push((stored.describe(format!("{to}.{part}"))?, TensorSource::Checkpoint(stored)));
                    }
                    None if needed && part == "weight" => {
                        return Err(format!("it has no tensor {from}.weight; check that every shard is there").into());
                    }
                    None => {}
                }
            }
        }
        if let Some(name) = unplaced.keys().next() {
            return Err(format!("its tensor {name} has no place in a {} model", config.model_type).into());
        }
        if let Some(values) = rope_freqs {
            tensors.push((
                TensorInfo::new("rope_freqs.weight".into(), vec![values.len()], F32)?,
                TensorSource::Computed(values),
            ));
        }
        Ok(CheckpointWeights(tensors))
    }

    pub(super) fn vocabulary_size(&self) -> usize {
        self.0[0].0.dims.last().copied().unwrap_or(0)
    }

    pub(super) fn table(&self) -> Vec<TensorInfo> {
        self.0.iter().map(|(info, _)| info.clone()).collect()
    }

    pub(super) fn write(&self, out: &mut impl Write) -> Result<(), ConvertError> {
        for (info, source) in &self.0 {
            match source {
                TensorSource::Checkpoint(stored) => stored.write(info.type_id, out)?,
                TensorSource::Computed(values) => {
                    values.iter().try_for_each(|value| out.write_all(&value.to_le_bytes()))?
                }
            }
            write_padding(out, info.size.unwrap_or(0))?;
        }
        Ok(())
    }
}

impl CheckpointTensor {
    fn describe(&self, name: String) -> Result<TensorInfo, ConvertError> {
        let type_id = match self.shape[..] {
            _ if self.shape.contains(&0) => None,
            [_, columns] if columns.is_multiple_of(Format::Q8_0.block_weights()) => Some(Q8_0),
            [_] | [_, _] => Some(F32),
            _ => None,
        };
        let type_id = type_id.filter(|_| self.shape[0].is_multiple_of(self.interleaved_head.unwrap_or(1)));
        let type_id =
            type_id.ok_or_else(|| format!("its tensor {} cannot have the shape {:?}", self.name, self.shape))?;
        Ok(TensorInfo::new(name, self.shape.iter().rev().copied().collect(), type_id)?)
    }

    fn write(&self, type_id: u32, out: &mut impl Write) -> Result<(), ConvertError> {
        // Mapped anew for each tensor, so that only one is resident at a time.
        let shard = map(&self.shard)?;
        let data = parse(&shard, &self.shard)?.tensor(&self.name)?.data();
        let (rows, columns) = (self.shape[0], self.shape.get(1).copied().unwrap_or(1));
        let row_bytes = data.len() / rows;
        let stored_row = |row: usize| match self.interleaved_head {
            Some(head) => row / head * head + row % head / 2 + row % 2 * (head / 2),
            None => row,
        };
        let (mut values, mut bytes) = (vec![0.0; columns], Vec::new());
        for row in (0..rows).map(stored_row) {
            widen(self.dtype, &data[row * row_bytes..][..row_bytes], &mut values);
            match type_id {
                Q8_0 => q8_0::quantize(&values, &mut bytes),
                _ => bytes.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            }
            out.write_all(&bytes)?;
            bytes.clear();
        }
        Ok(())
    }
}

/// Reads F32, F16 or BF16 values, which need not be aligned.
fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) {
    let halves = || bytes.as_chunks().0.iter().map(|bytes| u16::from_le_bytes(*bytes)).collect::<Vec<_>>();
    match dtype {
        Dtype::F16 => halves().reinterpret_cast::<f16>().convert_to_f32_slice(values),
        Dtype::BF16 => halves().reinterpret_cast::<bf16>().convert_to_f32_slice(values),
        _ => values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes)),
    }
}

fn map(shard: &Path) -> Result<Mmap, ConvertError> {
    // SAFETY: the mapping is read-only, and model files are replaced by renaming, not changed while in use.
    let mapped = File::open(shard).and_then(|file| unsafe { Mmap::map(&file) });
    Ok(mapped.map_err(|error| format!("{}: {error}", shard.display()))?)
}

fn parse<'a>(bytes: &'a [u8], shard: &Path) -> Result<SafeTensors<'a>, ConvertError> {
    let damaged = |error| format!("truncated or damaged weights ({}: {error}); download them again", shard.display());
    Ok(SafeTensors::deserialize(bytes).map_err(damaged)?)
}

fn index(shards: impl Iterator<Item = PathBuf>) -> Result<BTreeMap<String, CheckpointTensor>, ConvertError> {
    let mut tensors = BTreeMap::new();
    for shard in shards {
        let mapping = map(&shard)?;
        // Older checkpoints store the RoPE frequencies, which follow from the configuration.
        for (name, view) in
            parse(&mapping, &shard)?.tensors().into_iter().filter(|(name, _)| !name.ends_with("rotary_emb.inv_freq"))
        {
            let dtype @ (Dtype::F32 | Dtype::F16 | Dtype::BF16) = view.dtype() else {
                return Err(format!("its tensor {name} is {:?}, not F32, F16 or BF16", view.dtype()).into());
            };
            let shape = view.shape().to_vec();
            let stored =
                CheckpointTensor { shard: shard.clone(), name: name.clone(), shape, dtype, interleaved_head: None };
            if let Some(earlier) = tensors.insert(name, stored) {
                return Err(
                    format!("{} is in two of its safetensors files; remove the stale ones", earlier.name).into()
                );
            }
        }
    }
    Ok(tensors)
}
