//! Views of a model's weights. They share the file's mapping, so cloning one copies nothing.

use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;

use crate::Format;

/// A matrix with one row per output, or a stack of such matrices: one part per expert or head.
#[derive(Clone)]
pub struct Matrix {
    format: Format,
    parts: usize,
    rows: usize,
    cols: usize,
    part_stride: usize,
    bytes: Bytes,
}

impl Matrix {
    /// # Panics
    /// If `bytes` does not hold exactly that many whole blocks.
    pub fn new(format: Format, [parts, rows, cols]: [usize; 3], bytes: Bytes) -> Matrix {
        let part_stride = rows * format.bytes_for(cols);
        assert!(cols.is_multiple_of(format.block_weights()) && bytes.len() == parts * part_stride);
        Matrix { format, parts, rows, cols, part_stride, bytes }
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
        assert!(rows.end <= self.rows);
        Matrix { rows: rows.len(), bytes: self.bytes.slice(rows.start * self.row_bytes()..), ..self.clone() }
    }

    /// A stack made by cutting a plain matrix into runs of rows.
    pub fn split(&self, parts: usize) -> Matrix {
        assert!(self.parts == 1 && self.rows.is_multiple_of(parts));
        let rows = self.rows / parts;
        Matrix { parts, rows, part_stride: rows * self.row_bytes(), ..self.clone() }
    }

    pub fn decode_row(&self, part: usize, row: usize, out: &mut [f32]) {
        self.format.decode(self.bytes_of(part, row..row + 1), out);
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.format.bytes_for(self.cols)
    }

    pub(crate) fn bytes_of(&self, part: usize, rows: Range<usize>) -> &[u8] {
        assert!(part < self.parts && rows.end <= self.rows);
        &self.bytes[part * self.part_stride + rows.start * self.row_bytes()..][..rows.len() * self.row_bytes()]
    }
}

/// Weights that are used one by one, as `f32`: norms, biases, sinks.
#[derive(Clone)]
pub struct Vector(Floats);

#[derive(Clone)]
enum Floats {
    Mapped(Bytes),
    Decoded(Arc<[f32]>),
}

impl Vector {
    pub fn new(format: Format, bytes: Bytes) -> Vector {
        if format == Format::F32 && bytemuck::try_cast_slice::<u8, f32>(&bytes).is_ok() {
            return Vector(Floats::Mapped(bytes));
        }
        let mut floats = vec![0.0; bytes.len() / format.block_bytes() * format.block_weights()];
        format.decode(&bytes, &mut floats);
        floats.into()
    }

    /// The values of a vector that was made from 32-bit integers.
    pub fn integers(&self) -> &[u32] {
        bytemuck::cast_slice(self)
    }
}

impl From<Vec<f32>> for Vector {
    fn from(floats: Vec<f32>) -> Vector {
        Vector(Floats::Decoded(floats.into()))
    }
}

impl Deref for Vector {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &self.0 {
            Floats::Mapped(bytes) => bytemuck::cast_slice(bytes),
            Floats::Decoded(floats) => floats,
        }
    }
}
