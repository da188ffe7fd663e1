//! Hands out a file's tensors by name and shape, and notices those that nobody asked for.

use std::collections::BTreeMap;

use candor_kernels::{Format, LayerNorm, Linear, Matrix, Vector};

use crate::error::{Result, refuse};
use crate::gguf::{Tensor, type_name};

/// The ends of usual names, each with another spelling: that of Ollama's blobs, or of LFM2's files.
const SPELLINGS: &[(&str, &str)] = &[
    ("attn_gate.weight", "attn_g.weight"),
    ("attn_output.weight", "attn_out.weight"),
    ("attn_output.bias", "attn_out.bias"),
    ("attn_sinks.weight", "attn_sinks"),
    ("dense_2.weight", "dense.0.weight"),
    ("dense_3.weight", "dense.1.weight"),
    ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    ("ffn_latent_down.weight", "ffn_latent_in.weight"),
    ("ffn_latent_up.weight", "ffn_latent_out.weight"),
    ("output_norm.weight", "norm.weight"),
    ("output_norm.weight", "token_embd_norm.weight"),
    ("ssm_dt.bias", "ssm_dt"),
];

/// In a shape: whatever size the tensor has there.
pub(crate) const ANY: usize = 0;

pub(crate) struct Tensors<'a> {
    unread: BTreeMap<&'a str, &'a Tensor>,
    /// The memory that the tensors taken so far will occupy.
    pub bytes: u64,
    /// What weights that are made, and not mapped, will take.
    pub made_bytes: u64,
    /// By length.
    ones: BTreeMap<usize, Vector>,
}

impl<'a> Tensors<'a> {
    pub fn new(tensors: &'a [Tensor]) -> Tensors<'a> {
        Tensors {
            unread: tensors.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect(),
            bytes: 0,
            made_bytes: 0,
            ones: BTreeMap::new(),
        }
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        let others =
            SPELLINGS.iter().filter_map(|(usual, other)| Some(format!("{}{other}", name.strip_suffix(usual)?)));
        [name.to_owned()].into_iter().chain(others).find_map(|name| self.unread.get(name.as_str()).copied())
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// `shape` is parts, rows and columns.
    fn take(&mut self, name: &str, shape: [usize; 3]) -> Result<(&'a Tensor, Format, [usize; 3])> {
        let tensor = self.required(name)?;
        let Some(format) = Format::from_type_id(tensor.type_id) else {
            let known: Vec<String> = Format::ALL.iter().map(|format| format!("{format:?}")).collect();
            refuse!(
                "tensor {name} has type {}, which candor does not run; choose a file made of {} (Q4_K_M and Q8_0 files are)",
                type_name(tensor.type_id),
                known.join(", ")
            )
        };
        Ok((tensor, format, self.accept(tensor, shape, format.block_weights())?))
    }

    fn required(&self, name: &str) -> Result<&'a Tensor> {
        match self.find(name) {
            Some(tensor) => Ok(tensor),
            None => refuse!(
                "tensor {name} is missing; the file is not a whole model, or is a variant that candor does not run"
            ),
        }
    }

    /// Counts a tensor as read, if it has this shape, and gives what it has there.
    fn accept(&mut self, tensor: &Tensor, shape: [usize; 3], block: usize) -> Result<[usize; 3]> {
        let name = &tensor.name;
        let found = [2, 1, 0].map(|axis| tensor.dims.get(axis).copied().unwrap_or(1));
        let agrees = found.iter().zip(shape).all(|(found, wanted)| *found > 0 && (wanted == ANY || wanted == *found));
        let whole = found[2].is_multiple_of(block) && tensor.dims.iter().skip(3).all(|size| *size == 1);
        if !(agrees && whole) {
            let wanted = shape.iter().rev().map(|size| if *size == ANY { "any".to_owned() } else { size.to_string() });
            refuse!(
                "tensor {name} has shape {:?}, but the file's keys call for [{}]; the file needs converting again",
                tensor.dims,
                wanted
                    .take(tensor.dims.len().max(if shape[0] > 1 { 3 } else { 1 + usize::from(shape[1] != 1) }))
                    .collect::<Vec<_>>()
                    .join(", ")
            );
        }
        self.unread.remove(tensor.name.as_str());
        self.bytes += tensor.data.len() as u64;
        Ok(found)
    }

    /// A table of 32-bit integers, for [`Vector::integers`].
    pub fn integers(&mut self, name: &str, [rows, cols]: [usize; 2]) -> Result<Vector> {
        let tensor = self.required(name)?;
        if type_name(tensor.type_id) != "I32" {
            refuse!(
                "tensor {name} has type {}, but must be I32; the file needs converting again",
                type_name(tensor.type_id)
            );
        }
        self.accept(tensor, [1, rows, cols], 1)?;
        Ok(Vector::new(Format::F32, tensor.data.clone()))
    }

    pub fn matrix(&mut self, name: &str, shape: [usize; 3]) -> Result<Matrix> {
        let (tensor, format, shape) = self.take(name, shape)?;
        Ok(Matrix::new(format, shape, tensor.data.clone()))
    }

    /// `runs` vectors of `len` values, one after another.
    pub fn vector(&mut self, name: &str, runs: usize, len: usize) -> Result<Vector> {
        let (tensor, format, _) = self.take(name, [1, runs, len])?;
        let vector = Vector::new(format, tensor.data.clone());
        self.bytes += if format == Format::F32 { 0 } else { size_of_val(&*vector) as u64 };
        Ok(vector)
    }

    /// For norms that have no weights. All of one length share it.
    pub fn ones(&mut self, len: usize) -> Vector {
        let make = || {
            self.made_bytes += (len * size_of::<f32>()) as u64;
            vec![1.0; len].into()
        };
        self.ones.entry(len).or_insert_with(make).clone()
    }

    pub fn optional_vector(&mut self, name: &str, runs: usize, len: usize) -> Result<Option<Vector>> {
        self.has(name).then(|| self.vector(name, runs, len)).transpose()
    }

    /// `stem.weight`, with `stem.scale` and `stem.bias` if the file has them.
    pub fn linear(&mut self, stem: &str, shape: [usize; 3]) -> Result<Linear> {
        let weight = self.matrix(&format!("{stem}.weight"), shape)?;
        let bias = self.optional_vector(&format!("{stem}.bias"), weight.parts(), weight.rows())?;
        let scale = self.optional_vector(&format!("{stem}.scale"), 1, weight.parts())?;
        // This one is for rounding activations to four bits, which candor does not do.
        self.set_aside(&format!("{stem}.input_scale"));
        Ok(Linear { weight, scale, bias })
    }

    pub fn layer_norm(&mut self, stem: &str, len: usize, epsilon: f32) -> Result<LayerNorm> {
        let mut read = |part| self.vector(&format!("{stem}.{part}"), 1, len);
        Ok(LayerNorm { weight: read("weight")?, bias: read("bias")?, epsilon })
    }

    pub fn set_aside(&mut self, name: &str) {
        self.unread.remove(name);
    }

    /// Sets aside the tensors that `unused` picks, and counts them.
    pub fn skip(&mut self, unused: impl Fn(&str) -> bool) -> usize {
        let before = self.unread.len();
        self.unread.retain(|name, _| !unused(name));
        before - self.unread.len()
    }

    /// A tensor that nothing uses means that the model computes something that candor would leave out.
    pub fn check_all_read(&self, architecture: &str) -> Result<()> {
        let Some(name) = self.unread.keys().next() else { return Ok(()) };
        refuse!(
            "tensor {name} has no place in candor's {architecture} ({} such in all), so the results would be wrong; \
             this variant is not supported",
            self.unread.len()
        )
    }
}
