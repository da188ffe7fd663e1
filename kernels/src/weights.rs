//! Views of a model's weights. They share the file's mapping, so cloning one copies nothing.

use std::ops::{Deref, Range};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;

use crate::{Format, Mlp};

/// The most rows that a kernel reads as one run of bytes. Such a run starts at a multiple of this.
pub(crate) const CONTIGUOUS_ROWS: usize = 64;

/// A matrix with one row per output, or a stack of such matrices: one part per expert or head.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    parts: usize,
    rows: usize,
    cols: usize,
    part_stride: usize,
    bytes: MatrixBytes,
}

#[derive(Clone)]
enum MatrixBytes {
    Ready(Bytes),
    /// With the row of the bytes at which each [`CONTIGUOUS_ROWS`] of the matrix start.
    Gathered(Bytes, Arc<[usize]>),
    Deferred(Arc<LazyLock<Bytes, Box<dyn FnOnce() -> Bytes + Send>>>),
}

/// Tells views apart: where the bytes are, the format and the shape.
pub(crate) type MatrixKey = [usize; 6];
pub(crate) type VectorKey = [usize; 2];

impl Matrix {
    /// # Panics
    /// If `bytes` does not hold exactly that many whole blocks.
    pub fn new(format: Format, [parts, rows, cols]: [usize; 3], bytes: Bytes) -> Matrix {
        let part_stride = rows * format.bytes_for(cols);
        assert!(cols.is_multiple_of(format.block_weights()) && bytes.len() == parts * part_stride);
        Matrix { format, parts, rows, cols, part_stride, bytes: MatrixBytes::Ready(bytes) }
    }

    /// One whose bytes take work to make, which planning has no need to do. They are made when they are first read.
    pub fn deferred(format: Format, shape: [usize; 3], make: impl FnOnce() -> Bytes + Send + 'static) -> Matrix {
        let [parts, rows, cols] = shape;
        assert!(cols.is_multiple_of(format.block_weights()));
        let bytes = MatrixBytes::Deferred(Arc::new(LazyLock::new(Box::new(make))));
        Matrix { format, parts, rows, cols, part_stride: rows * format.bytes_for(cols), bytes }
    }

    fn bytes(&self) -> &Bytes {
        match &self.bytes {
            MatrixBytes::Ready(bytes) | MatrixBytes::Gathered(bytes, _) => bytes,
            MatrixBytes::Deferred(bytes) => bytes,
        }
    }

    pub(crate) fn key(&self) -> MatrixKey {
        let address = match &self.bytes {
            MatrixBytes::Ready(bytes) => bytes.as_ptr().addr(),
            MatrixBytes::Gathered(_, starts) => starts.as_ptr().addr(),
            MatrixBytes::Deferred(bytes) => Arc::as_ptr(bytes).addr(),
        };
        [address, self.format as usize, self.parts, self.rows, self.cols, self.part_stride]
    }

    /// What its weights take in their block format.
    pub fn size_bytes(&self) -> usize {
        self.parts * self.rows * self.row_bytes()
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn parts(&self) -> usize {
        self.parts
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn cols(&self) -> usize {
        self.cols
    }

    /// Some rows of every part: one of the projections in a fused tensor.
    pub fn slice(&self, rows: Range<usize>) -> Matrix {
        assert!(rows.end <= self.rows && !self.is_gathered());
        let bytes = MatrixBytes::Ready(self.bytes().slice(rows.start * self.row_bytes()..));
        Matrix { rows: rows.len(), bytes, ..*self }
    }

    /// A stack made by cutting a plain matrix into runs of rows.
    pub fn split(&self, parts: usize) -> Matrix {
        assert!(self.parts == 1 && self.rows.is_multiple_of(parts) && !self.is_gathered());
        let rows = self.rows / parts;
        Matrix { parts, rows, part_stride: rows * self.row_bytes(), ..self.clone() }
    }

    /// These runs of a plain matrix's rows, in their order: one of the projections that a fused tensor interleaves.
    /// Short runs have to be copied.
    pub fn gather(&self, runs: Vec<Range<usize>>) -> Matrix {
        assert!(self.parts == 1 && !self.is_gathered() && runs.iter().all(|run| run.end <= self.rows));
        let rows = runs.iter().map(Range::len).sum();
        if runs.iter().all(|run| run.len().is_multiple_of(CONTIGUOUS_ROWS)) {
            let starts = runs.into_iter().flat_map(|run| run.step_by(CONTIGUOUS_ROWS)).collect();
            let bytes = MatrixBytes::Gathered(self.bytes().clone(), starts);
            return Matrix { rows, part_stride: rows * self.row_bytes(), bytes, ..*self };
        }
        let whole = self.clone();
        let copy = move || runs.into_iter().map(|run| whole.bytes_of(0, run)).collect::<Vec<_>>().concat().into();
        Matrix::deferred(self.format, [1, rows, self.cols], copy)
    }

    fn is_gathered(&self) -> bool {
        matches!(self.bytes, MatrixBytes::Gathered(..))
    }

    /// Whether its bytes are made, and so take memory beside the file's.
    pub fn is_deferred(&self) -> bool {
        matches!(self.bytes, MatrixBytes::Deferred(_))
    }

    pub fn decode_row(&self, part: usize, row: usize, out: &mut [f32]) {
        self.format.decode(self.bytes_of(part, row..row + 1), out);
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.cols)
    }

    pub(crate) fn bytes_of(&self, part: usize, rows: Range<usize>) -> &[u8] {
        assert!(part < self.parts && rows.end <= self.rows);
        let first = match &self.bytes {
            MatrixBytes::Gathered(_, starts) => {
                assert!(rows.start % CONTIGUOUS_ROWS + rows.len() <= CONTIGUOUS_ROWS);
                starts[rows.start / CONTIGUOUS_ROWS] + rows.start % CONTIGUOUS_ROWS
            }
            _ => rows.start,
        };
        &self.bytes()[part * self.part_stride + first * self.row_bytes()..][..rows.len() * self.row_bytes()]
    }

    /// The bytes of some parts: in one run, unless they have other rows between them.
    pub(crate) fn runs_of_bytes(&self, parts: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let part_bytes = self.rows * self.row_bytes();
        let joined = if part_bytes == self.part_stride { parts.len().max(1) } else { 1 };
        let run_rows = if self.is_gathered() { CONTIGUOUS_ROWS } else { self.rows };
        parts.step_by(joined).flat_map(move |part| {
            (0..self.rows).step_by(run_rows).map(move |row| match self.is_gathered() {
                true => self.bytes_of(part, row..row + run_rows),
                false => &self.bytes()[part * self.part_stride..][..joined * part_bytes],
            })
        })
    }
}

/// Weights that are used one by one, as `f32`: norms, biases, sinks.
#[derive(Clone)]
pub struct Vector(VectorData);

#[derive(Clone)]
enum VectorData {
    Mapped(Bytes),
    Decoded(Arc<[f32]>),
}

impl Vector {
    pub fn new(format: Format, bytes: Bytes) -> Vector {
        if format == Format::F32 && bytemuck::try_cast_slice::<u8, f32>(&bytes).is_ok() {
            return Vector(VectorData::Mapped(bytes));
        }
        let mut floats = vec![0.0; bytes.len() / format.block_bytes() * format.block_weights()];
        format.decode(&bytes, &mut floats);
        floats.into()
    }

    /// The values of a vector that was made from 32-bit integers.
    pub fn integers(&self) -> &[u32] {
        bytemuck::cast_slice(self)
    }

    pub(crate) fn key(&self) -> VectorKey {
        [self.as_ptr().addr(), self.len()]
    }
}

impl From<Vec<f32>> for Vector {
    fn from(floats: Vec<f32>) -> Vector {
        Vector(VectorData::Decoded(floats.into()))
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &self.0 {
            VectorData::Mapped(bytes) => bytemuck::cast_slice(bytes),
            VectorData::Decoded(floats) => floats,
        }
    }
}

/// The weights that some operations read, each once.
#[derive(Clone, Default)]
pub struct WeightSet {
    pub(crate) matrices: Vec<Matrix>,
    pub(crate) vectors: Vec<Vector>,
}

impl WeightSet {
    pub(crate) fn new(matrices: Vec<Matrix>, vectors: Vec<Vector>) -> WeightSet {
        WeightSet::union([WeightSet { matrices, vectors }].iter())
    }

    pub(crate) fn union<'a>(sets: impl Iterator<Item = &'a WeightSet> + Clone) -> WeightSet {
        WeightSet {
            matrices: distinct(sets.clone().flat_map(|set| &set.matrices), Matrix::key),
            vectors: distinct(sets.flat_map(|set| &set.vectors), Vector::key),
        }
    }

    /// The matrices of each MLP, without their scales and biases.
    pub fn matrices_of(mlps: &[Mlp]) -> WeightSet {
        let matrices = mlps.iter().flat_map(Mlp::linears).map(|linear| &linear.weight);
        WeightSet { matrices: distinct(matrices, Matrix::key), vectors: Vec::new() }
    }

    /// All but the matrices of these MLPs. Their scales and biases stay.
    pub fn without_matrices_of(&self, mlps: &[Mlp]) -> WeightSet {
        let left_out = WeightSet::matrices_of(mlps).matrices;
        let stays = |matrix: &&Matrix| left_out.binary_search_by_key(&matrix.key(), Matrix::key).is_err();
        WeightSet { matrices: self.matrices.iter().filter(stays).cloned().collect(), vectors: self.vectors.clone() }
    }

    /// What they take on the host.
    pub fn bytes(&self) -> u64 {
        let vectors = self.vectors.iter().map(|vector| size_of_val(&**vector));
        self.matrices.iter().map(Matrix::size_bytes).chain(vectors).sum::<usize>() as u64
    }

    /// Makes those that are deferred, so that no operation has to.
    pub fn materialize(&self) {
        self.matrices.iter().for_each(|matrix| _ = matrix.bytes());
    }
}

/// In the order of their addresses, which for plain views is that of the file.
fn distinct<'a, T: Clone + 'a, K: Ord + Copy>(views: impl Iterator<Item = &'a T>, key: fn(&T) -> K) -> Vec<T> {
    let mut keyed: Vec<_> = views.map(|view| (key(view), view)).collect();
    keyed.sort_unstable_by_key(|(key, _)| *key);
    keyed.dedup_by_key(|(key, _)| *key);
    keyed.into_iter().map(|(_, view)| view.clone()).collect()
}
