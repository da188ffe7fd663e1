//! Weights on a device. Operations are given views of the file, so a card keeps a map from each view to its copy.

use std::collections::HashMap;

use super::driver::{Address, Geometry, Memory};
use super::modules::Module;
use super::queue::{Queue, arguments, int, parameters};
use super::{Gpu, Result};
use crate::{Attention, FeedForward, Format, Gating, Linear, Matrix, Norm, Routing, Vector};

/// Every plane starts on a line of the device's cache.
const ALIGNMENT: usize = 128;
/// The most bytes of a matrix that are on the device in the file's order at one time.
const TRANSFER_BYTES: usize = 32 << 20;

/// A format's blocks as the device holds them. `formats.cuh` gives the reason.
#[derive(Clone, Copy)]
pub(super) struct Blocks {
    pub weights: usize,
    pub body: usize,
    pub rest: usize,
    /// Where the body starts in a block of the file.
    body_at: usize,
}

impl Blocks {
    pub fn of(format: Format) -> Blocks {
        let weights = format.block_weights().max(32);
        let (bytes, rest) = (format.bytes_for(weights), format.bytes_for(weights) % 16);
        let rest_is_last = matches!(format, Format::Q2_K | Format::Q3_K | Format::Q6_K);
        Blocks { weights, body: bytes - rest, rest, body_at: if rest_is_last { 0 } else { rest } }
    }

    fn per_row(self, matrix: &Matrix) -> usize {
        matrix.cols().div_ceil(self.weights)
    }
}

parameters! {
    pub(super) struct Planes {
        pub body: Address,
        rest: Address,
    }

    pub(super) struct DeviceNorm {
        weight: Address,
        len: i32,
        epsilon: f32,
    }
}

impl Planes {
    /// Where the second plane starts and where it ends, for `rows` rows like the matrix's.
    pub fn extent(matrix: &Matrix, rows: usize) -> [usize; 2] {
        let blocks = Blocks::of(matrix.format());
        let [body, rest] = [blocks.body, blocks.rest].map(|bytes| aligned(rows * blocks.per_row(matrix) * bytes));
        [body, body + rest]
    }

    pub fn at(start: Address, matrix: &Matrix, rows: usize) -> Planes {
        Planes { body: start, rest: start.after::<u8>(Planes::extent(matrix, rows)[0]) }
    }

    pub fn skip_rows(self, matrix: &Matrix, rows: usize) -> Planes {
        let blocks = Blocks::of(matrix.format());
        let count = rows * blocks.per_row(matrix);
        Planes { body: self.body.after::<u8>(count * blocks.body), rest: self.rest.after::<u8>(count * blocks.rest) }
    }

    /// Fills the planes with whole rows of the matrix, as the file has them, by way of `transfer`.
    pub fn fill(self, queue: &mut Queue, matrix: &Matrix, rows: &[u8], transfer: &Memory) -> Result<()> {
        let (from, blocks) = (transfer.room::<u8>(rows.len())?, Blocks::of(matrix.format()));
        queue.upload(from, rows)?;
        let count = rows.len() / matrix.row_bytes() * blocks.per_row(matrix);
        let [row_bytes, per_row, body_at, body, rest] =
            [matrix.row_bytes(), blocks.per_row(matrix), blocks.body_at, blocks.body, blocks.rest].map(int);
        let geometry = Geometry::flat(count * blocks.body / 16, 256);
        let (to_body, to_rest) = (self.body, self.rest);
        queue.launch(
            Module::Rows,
            "split_blocks",
            geometry,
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

/// The weights of some layers: what they take on a device, and which kernels they call for.
#[derive(Default)]
pub struct Manifest {
    matrices: Vec<Matrix>,
    vectors: Vec<Vector>,
    pub(super) formats: Vec<Format>,
    /// Each way of routing, with the number of experts.
    pub(super) routings: Vec<(Routing, usize)>,
    /// How many residual streams there are, if they have gates.
    pub(super) streams: Option<usize>,
}

impl Manifest {
    /// For embeddings, which stay on the host: only a batch's rows go to the device.
    pub fn add_format(&mut self, format: Format) {
        if !self.formats.contains(&format) {
            self.formats.push(format);
        }
    }

    pub fn add_matrix(&mut self, matrix: &Matrix) {
        self.add_format(matrix.format());
        self.matrices.push(matrix.clone());
    }

    pub fn add_linear(&mut self, linear: &Linear) {
        self.add_matrix(&linear.weight);
        self.vectors.extend(linear.bias.clone());
    }

    pub fn add_norm(&mut self, norm: &Norm) {
        self.vectors.push(norm.weight.clone());
    }

    pub fn add_attention(&mut self, attention: &Attention) {
        attention.query_norm.iter().chain(&attention.key_norm).for_each(|norm| self.add_norm(norm));
        self.vectors.extend(attention.sinks.clone());
        for pooling in attention.poolings() {
            self.add_attention(&pooling.attention);
            self.vectors.push(pooling.bias.clone());
        }
    }

    pub fn add_gating(&mut self, gating: &Gating) {
        self.vectors.extend([gating.scales.clone(), gating.bias.clone()]);
        self.streams = Some(gating.streams);
    }

    pub fn add_feed_forward(&mut self, network: &FeedForward) {
        for gated in network.dense.iter().chain(network.experts.iter().map(|experts| &experts.networks)) {
            [&gated.gate, &gated.up, &gated.down].into_iter().for_each(|linear| self.add_linear(linear));
        }
        if let Some(experts) = &network.experts {
            self.add_linear(&experts.router);
            self.vectors.extend(experts.routing.bias.iter().chain(&experts.routing.by_token).cloned());
            self.routings.push((experts.routing.clone(), experts.router.weight.rows()));
        }
    }

    pub fn bytes(&self) -> u64 {
        let vectors = self.vectors.iter().map(|vector| aligned(size_of_val(&**vector)));
        self.matrices.iter().map(matrix_bytes).chain(vectors).sum::<usize>() as u64
    }
}

/// A view's first byte and its shape. Each entry keeps its view, so that no other can come to have the same key.
type Key = (usize, [usize; 4]);

fn key(matrix: &Matrix) -> Key {
    (matrix.bytes_of(0, 0..0).as_ptr().addr(), [matrix.format() as usize, matrix.parts(), matrix.rows(), matrix.cols()])
}

#[derive(Default)]
pub(super) struct Resident {
    matrices: HashMap<Key, (Matrix, Planes)>,
    vectors: HashMap<(usize, usize), (Vector, Address)>,
    allocations: Vec<Memory>,
    /// What is left of the last allocation.
    spare: (Address, usize),
}

impl Resident {
    fn reserve(&mut self, gpu: &Gpu, bytes: usize) -> Result<()> {
        if bytes > self.spare.1 {
            self.spare = (self.allocations.push_mut(Memory::new(gpu.context(), bytes)?).start, bytes);
        }
        Ok(())
    }

    fn take(&mut self, gpu: &Gpu, bytes: usize) -> Result<Address> {
        self.reserve(gpu, bytes)?;
        let (start, left) = self.spare;
        self.spare = (start.after::<u8>(bytes), left - bytes);
        Ok(start)
    }

    fn upload(&mut self, gpu: &Gpu, matrix: &Matrix, transfer: &Memory) -> Result<Planes> {
        let planes = Planes::at(self.take(gpu, matrix_bytes(matrix))?, matrix, matrix.parts() * matrix.rows());
        let (mut queue, step) = (Queue::new(gpu), transfer.bytes / matrix.row_bytes());
        for part in 0..matrix.parts() {
            for first in (0..matrix.rows()).step_by(step) {
                let rows = matrix.bytes_of(part, first..matrix.rows().min(first + step));
                planes.skip_rows(matrix, part * matrix.rows() + first).fill(&mut queue, matrix, rows, transfer)?;
            }
        }
        self.matrices.insert(key(matrix), (matrix.clone(), planes));
        Ok(planes)
    }
}

fn transfer_bytes(matrix: &Matrix) -> usize {
    (matrix.rows() * matrix.row_bytes()).min(TRANSFER_BYTES).max(matrix.row_bytes())
}

impl Gpu {
    /// Copies weights to the card, in one allocation, unless they are there already.
    pub fn load(&self, manifest: &Manifest) -> Result<()> {
        let load = || {
            let mut resident = self.resident();
            if manifest.matrices.iter().all(|matrix| resident.matrices.contains_key(&key(matrix))) {
                return Ok(());
            }
            resident.reserve(self, manifest.bytes() as usize)?;
            let transfer =
                Memory::new(self.context(), manifest.matrices.iter().map(transfer_bytes).max().unwrap_or(0))?;
            manifest.matrices.iter().try_for_each(|matrix| resident.upload(self, matrix, &transfer).map(drop))?;
            drop(resident);
            manifest.vectors.iter().try_for_each(|vector| self.vector(Some(vector)).map(drop))
        };
        load().map_err(|error| self.blame(error))
    }

    /// Frees all weights. No back end may be using them.
    pub fn unload(&self) {
        *self.resident() = Resident::default();
    }

    /// Weights that no manifest listed are copied when they are first used.
    pub(super) fn matrix(&self, matrix: &Matrix) -> Result<Planes> {
        let mut resident = self.resident();
        match resident.matrices.get(&key(matrix)) {
            Some((_, planes)) => Ok(*planes),
            None => resident.upload(self, matrix, &Memory::new(self.context(), transfer_bytes(matrix))?),
        }
    }

    pub(super) fn vector(&self, vector: Option<&Vector>) -> Result<Address> {
        let Some(vector) = vector else { return Ok(Address::NULL) };
        let (mut resident, key) = (self.resident(), (vector.as_ptr().addr(), vector.len()));
        if let Some((_, address)) = resident.vectors.get(&key) {
            return Ok(*address);
        }
        let address = resident.take(self, aligned(size_of_val(&**vector)))?;
        self.context().upload(address, bytemuck::cast_slice(vector))?;
        resident.vectors.insert(key, (vector.clone(), address));
        Ok(address)
    }

    pub(super) fn norm(&self, norm: Option<&Norm>) -> Result<DeviceNorm> {
        let Some(Norm { weight, epsilon }) = norm else { return Ok(DeviceNorm::default()) };
        Ok(DeviceNorm { weight: self.vector(Some(weight))?, len: int(weight.len()), epsilon: *epsilon })
    }
}
