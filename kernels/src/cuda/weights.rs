//! Weights on a device. Operations are given views of the file, so a model keeps a map from each view to its copy.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::blocks::DeviceBlocks;
use super::driver::{DeviceBuffer, DevicePtr, LaunchConfig};
use super::gpu::Gpu;
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use crate::error::{Result, fail};
use crate::weights::{MatrixKey, VectorKey};
use crate::{Matrix, RmsNorm, Vector, WeightSet};

/// Every plane starts on a line of the device's cache.
const ALIGNMENT: usize = 128;
/// The most bytes of a matrix that are on the device in the file's order at one time.
const TRANSFER_BYTES: usize = 32 << 20;

parameters! {
    pub(super) struct Planes {
        pub body: DevicePtr,
        rest: DevicePtr,
    }

    pub(super) struct NormParams {
        weight: DevicePtr,
        pub len: i32,
        epsilon: f32,
    }
}

impl Planes {
    /// Where the second plane starts and where it ends, for `rows` rows like the matrix's.
    pub fn extent(matrix: &Matrix, rows: usize) -> [usize; 2] {
        let blocks = DeviceBlocks::of(matrix.format());
        let [body, rest] = [blocks.body, blocks.rest].map(|bytes| aligned(rows * blocks.per_row(matrix) * bytes));
        [body, body + rest]
    }

    pub fn at(start: DevicePtr, matrix: &Matrix, rows: usize) -> Planes {
        Planes { body: start, rest: start.after::<u8>(Planes::extent(matrix, rows)[0]) }
    }

    pub fn skip_rows(self, matrix: &Matrix, rows: usize) -> Planes {
        let blocks = DeviceBlocks::of(matrix.format());
        let count = rows * blocks.per_row(matrix);
        Planes { body: self.body.after::<u8>(count * blocks.body), rest: self.rest.after::<u8>(count * blocks.rest) }
    }

    /// Fills the planes with some parts of the matrix.
    pub fn upload(
        self,
        queue: &mut Queue,
        matrix: &Matrix,
        parts: Range<usize>,
        transfer: &DeviceBuffer,
    ) -> Result<()> {
        let (step, mut done) = (transfer.bytes / matrix.row_bytes() * matrix.row_bytes(), 0);
        for rows in matrix.runs_of_bytes(parts).flat_map(|run| run.chunks(step)) {
            self.skip_rows(matrix, done).fill(queue, matrix, rows, transfer)?;
            done += rows.len() / matrix.row_bytes();
        }
        Ok(())
    }

    /// Fills the planes with whole rows of the matrix, as the file has them, by way of `transfer`.
    pub fn fill(self, queue: &mut Queue, matrix: &Matrix, rows: &[u8], transfer: &DeviceBuffer) -> Result<()> {
        let (from, blocks) = (transfer.room::<u8>(rows.len())?, DeviceBlocks::of(matrix.format()));
        queue.upload(from, rows)?;
        let count = rows.len() / matrix.row_bytes() * blocks.per_row(matrix);
        let [row_bytes, per_row, body_at, body, rest] =
            [matrix.row_bytes(), blocks.per_row(matrix), blocks.body_at, blocks.body, blocks.rest].map(int);
        let config = LaunchConfig::flat(count * blocks.body / 16, 256);
        let (to_body, to_rest) = (self.body, self.rest);
        queue.launch(
            Module::Rows,
            "split_blocks",
            config,
            arguments![from, row_bytes, per_row, int(count), body_at, body, rest, to_body, to_rest],
        )
    }
}

fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT)
}

fn matrix_bytes(matrix: &Matrix) -> usize {
    Planes::extent(matrix, matrix.parts() * matrix.rows())[1]
}

fn vector_bytes(vector: &Vector) -> usize {
    aligned(size_of_val(&**vector))
}

pub(super) fn transfer_bytes(matrix: &Matrix) -> usize {
    matrix.size_bytes().min(TRANSFER_BYTES).max(matrix.row_bytes())
}

/// What weights take on a card.
pub fn weights_bytes(weights: &WeightSet) -> u64 {
    weights.matrices.iter().map(matrix_bytes).chain(weights.vectors.iter().map(vector_bytes)).sum::<usize>() as u64
}

/// A handle to weights on a card. They are freed when the last handle and back end are gone.
#[derive(Clone)]
pub struct GpuWeights(Arc<Resident>);

struct Resident {
    gpu: Gpu,
    matrices: HashMap<MatrixKey, Planes>,
    vectors: HashMap<VectorKey, DevicePtr>,
    /// Kept so that no other view can come to have one of their keys.
    _views: WeightSet,
    _memory: DeviceBuffer,
}

impl Resident {
    fn upload(gpu: &Gpu, weights: &WeightSet) -> Result<Resident> {
        let memory = DeviceBuffer::new(gpu.context(), weights_bytes(weights) as usize)?;
        let transfer =
            DeviceBuffer::new(gpu.context(), weights.matrices.iter().map(transfer_bytes).max().unwrap_or(0))?;
        let (mut queue, mut next) = (Queue::new(gpu), memory.start);
        let (mut matrices, mut vectors) = (HashMap::new(), HashMap::new());
        for matrix in &weights.matrices {
            let planes = Planes::at(next, matrix, matrix.parts() * matrix.rows());
            planes.upload(&mut queue, matrix, 0..matrix.parts(), &transfer)?;
            matrices.insert(matrix.key(), planes);
            next = next.after::<u8>(matrix_bytes(matrix));
        }
        for vector in &weights.vectors {
            queue.upload(next, vector)?;
            vectors.insert(vector.key(), next);
            next = next.after::<u8>(vector_bytes(vector));
        }
        Ok(Resident { gpu: gpu.clone(), matrices, vectors, _views: weights.clone(), _memory: memory })
    }
}

impl GpuWeights {
    /// Copies weights to a card, in one allocation.
    pub fn load(gpu: &Gpu, weights: &WeightSet) -> Result<GpuWeights> {
        Ok(GpuWeights(Arc::new(Resident::upload(gpu, weights).map_err(|error| gpu.blame(error))?)))
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    pub(super) fn matrix(&self, matrix: &Matrix) -> Result<Planes> {
        match self.0.matrices.get(&matrix.key()) {
            Some(planes) => Ok(*planes),
            None => fail!("a matrix of {} by {} is not among the planned weights", matrix.rows(), matrix.cols()),
        }
    }

    pub(super) fn vector(&self, vector: Option<&Vector>) -> Result<DevicePtr> {
        let Some(vector) = vector else { return Ok(DevicePtr::NULL) };
        match self.0.vectors.get(&vector.key()) {
            Some(start) => Ok(*start),
            None => fail!("a vector of {} values is not among the planned weights", vector.len()),
        }
    }

    pub(super) fn norm(&self, norm: Option<&RmsNorm>) -> Result<NormParams> {
        let Some(RmsNorm { weight, epsilon }) = norm else { return Ok(NormParams::default()) };
        Ok(NormParams { weight: self.vector(Some(weight))?, len: int(weight.len()), epsilon: *epsilon })
    }
}
