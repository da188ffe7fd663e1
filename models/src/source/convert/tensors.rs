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

use super::description::ConvertError;
use super::placement::{CheckpointLayout, TensorChange, TensorPlace};
use super::q8_0;
use crate::gguf::{TensorInfo, write_padding};

const F32: u32 = Format::F32 as u32;
const Q8_0: u32 = Format::Q8_0 as u32;

/// Small tensors whose every value counts, which llama.cpp's converter does not round either.
const UNROUNDED: [&str; 4] = ["position_embd.", "token_types.", "cls.", "dense_"];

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
    change: TensorChange,
}

impl CheckpointWeights {
    /// Finds a place for every tensor and a tensor for every place, without reading any.
    pub(super) fn plan(
        folder: &Path,
        files: &[String],
        layout: &CheckpointLayout,
        rope_freqs: Option<Vec<f32>>,
    ) -> Result<CheckpointWeights, ConvertError> {
        let (mut unplaced, mut tensors) = (index(folder, files, layout)?, Vec::new());
        for TensorPlace { from, to, is_needed, change } in &layout.places {
            for part in ["weight", "bias"] {
                match unplaced.remove(&format!("{from}.{part}")) {
                    Some(stored) => {
                        let stored = CheckpointTensor { change: *change, ..stored };
                        tensors.push((stored.describe(format!("{to}.{part}"))?, TensorSource::Checkpoint(stored)));
                    }
                    None if *is_needed && part == "weight" => {
                        let name = format!("{}{from}.weight", layout.prefixes[0]);
                        return Err(format!(
                            "it has no tensor {name}, with that prefix or without; check that every shard is there"
                        )
                        .into());
                    }
                    None => {}
                }
            }
        }
        if let Some(CheckpointTensor { name, .. }) = unplaced.values().next() {
            return Err(format!("its tensor {name} has no place in a {} model", layout.model_type).into());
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
        let (mut shape, rounds) = (self.shape.clone(), !UNROUNDED.iter().any(|start| name.starts_with(start)));
        if let (TensorChange::SkipRows(skipped), Some(rows)) = (self.change, shape.first_mut()) {
            *rows = rows.saturating_sub(skipped);
        }
        let type_id = match shape[..] {
            _ if shape.contains(&0) => None,
            [rows, ..] if matches!(self.change, TensorChange::InterleaveHeads(head) if !rows.is_multiple_of(head)) => {
                None
            }
            [_, columns] if rounds && columns.is_multiple_of(Format::Q8_0.block_weights()) => Some(Q8_0),
            [_] | [_, _] => Some(F32),
            _ => None,
        };
        let type_id =
            type_id.ok_or_else(|| format!("its tensor {} cannot have the shape {:?}", self.name, self.shape))?;
        Ok(TensorInfo::new(name, shape.into_iter().rev().collect(), type_id)?)
    }

    fn write(&self, type_id: u32, out: &mut impl Write) -> Result<(), ConvertError> {
        // Mapped anew for each tensor, so that only one is resident at a time.
        let shard = map(&self.shard)?;
        let data = parse(&shard, &self.shard)?.tensor(&self.name)?.data();
        let (rows, columns) = (self.shape[0], self.shape.get(1).copied().unwrap_or(1));
        let row_bytes = data.len() / rows;
        let stored_row = |row: usize| match self.change {
            TensorChange::InterleaveHeads(head) => row / head * head + row % head / 2 + row % 2 * (head / 2),
            TensorChange::SkipRows(skipped) => row + skipped,
            _ => row,
        };
        let (mut values, mut bytes) = (vec![0.0; columns], Vec::new());
        for row in (0..rows).map(stored_row).filter(|row| *row < rows) {
            widen(self.dtype, &data[row * row_bytes..][..row_bytes], &mut values);
            if self.change == TensorChange::AddOne {
                values.iter_mut().for_each(|value| *value += 1.0);
            }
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

/// By their usual names. Those of a module in a folder of its own start with that.
fn index(
    folder: &Path,
    files: &[String],
    layout: &CheckpointLayout,
) -> Result<BTreeMap<String, CheckpointTensor>, ConvertError> {
    let mut tensors = BTreeMap::new();
    for file in files.iter().filter(|file| file.ends_with(".safetensors")) {
        let (shard, module) = (folder.join(file), file.trim_end_matches(|letter| letter != '/'));
        let mapping = map(&shard)?;
        for (name, view) in parse(&mapping, &shard)?.tensors() {
            let Some(usual) = layout.usual_name(&name) else { continue };
            let dtype @ (Dtype::F32 | Dtype::F16 | Dtype::BF16) = view.dtype() else {
                return Err(format!("its tensor {name} is {:?}, not F32, F16 or BF16", view.dtype()).into());
            };
            let shape = view.shape().to_vec();
            let stored =
                CheckpointTensor { shard: shard.clone(), name: name.clone(), shape, dtype, change: TensorChange::None };
            if let Some(earlier) = tensors.insert(format!("{module}{usual}"), stored) {
                return Err(
                    format!("{} is in two of its safetensors files; remove the stale ones", earlier.name).into()
                );
            }
        }
    }
    Ok(tensors)
}
