//! Launching kernels, at once or as a graph.
//!
//! A decode step is hundreds of short kernels, and launching them one by one takes about as long as running them. So a
//! small batch's launches are only written down. If they are, word for word, those of a graph that is already made,
//! that graph runs instead. Nothing that changes from step to step is an argument: it is in the batch's table.

use std::ffi::c_void;

use bytemuck::Pod;

use super::driver::{CudaFunction, CudaGraph, DevicePtr, LaunchConfig, StreamGuard};
use super::gpu::Gpu;
use super::modules::Module;
use crate::error::Result;

/// The most graphs that are kept. A server needs one for each number of replies that decode together.
const GRAPHS: usize = 24;
/// No kernel has more parameters.
const MOST_ARGUMENTS: usize = 12;

/// A kernel's arguments. Sizes are passed through [`int`].
macro_rules! arguments {
    ($($argument:expr),*) => { &[$(bytemuck::bytes_of(&$argument)),*] };
}
pub(super) use arguments;

/// A size as a kernel takes it. Windows and lengths past its range mean "never", and so does its greatest value.
pub(super) fn int(size: usize) -> i32 {
    size.try_into().unwrap_or(i32::MAX)
}

/// Declares the twin of a kernel's `struct`. `Pod` refuses padding, so the two layouts cannot differ by it.
macro_rules! parameters {
    ($($(#[$doc:meta])* $visibility:vis struct $name:ident $fields:tt)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name $fields
    )*};
}
pub(super) use parameters;

impl LaunchConfig {
    pub fn new(blocks: [usize; 3], threads: usize) -> LaunchConfig {
        LaunchConfig { blocks, threads, shared_bytes: 0 }
    }

    /// At least `count` threads along x.
    pub fn flat(count: usize, threads: usize) -> LaunchConfig {
        LaunchConfig::new([count.div_ceil(threads), 1, 1], threads)
    }

    /// Rows along x, and along y as many blocks as give each `per_thread` columns a thread.
    pub fn rows(rows: usize, cols: usize, per_thread: usize) -> LaunchConfig {
        let threads = cols.div_ceil(per_thread).next_multiple_of(32).clamp(32, 256);
        // The rows' reductions take a float for each warp.
        LaunchConfig::new([rows, cols.div_ceil(per_thread * threads), 1], threads).sharing(32)
    }

    /// One block for each row.
    pub fn whole_rows(rows: usize, cols: usize) -> LaunchConfig {
        LaunchConfig { blocks: [rows, 1, 1], ..LaunchConfig::rows(rows, cols, 8) }
    }

    pub fn sharing(self, shared_bytes: usize) -> LaunchConfig {
        LaunchConfig { shared_bytes, ..self }
    }
}

#[derive(Clone, PartialEq)]
struct Launch {
    function: CudaFunction,
    config: LaunchConfig,
    /// Where each argument starts among the list's words.
    arguments: [u32; MOST_ARGUMENTS],
}

#[derive(Clone, Default, PartialEq)]
struct LaunchList {
    launches: Vec<Launch>,
    words: Vec<u64>,
}

impl LaunchList {
    fn run(&self, stream: &StreamGuard) -> Result<()> {
        self.launches.iter().try_for_each(|launch| {
            let mut arguments =
                launch.arguments.map(|at| self.words[at as usize..].as_ptr().cast::<c_void>().cast_mut());
            // SAFETY: each pointer is to a whole argument. That they match the kernel is what the tests check.
            unsafe { stream.launch(launch.function, launch.config, &mut arguments) }
        })
    }

    fn clear(&mut self) {
        self.launches.clear();
        self.words.clear();
    }
}

pub(super) struct Queue {
    gpu: Gpu,
    /// Whether launches wait for [`Queue::replay`] or [`Queue::flush`].
    pub deferring: bool,
    waiting: LaunchList,
    /// The last to be used comes last.
    graphs: Vec<(LaunchList, CudaGraph)>,
}

impl Queue {
    pub fn new(gpu: &Gpu) -> Queue {
        Queue { gpu: gpu.clone(), deferring: false, waiting: LaunchList::default(), graphs: Vec::new() }
    }

    pub fn launch(&mut self, module: Module, name: &str, config: LaunchConfig, arguments: &[&[u8]]) -> Result<()> {
        if config.blocks.contains(&0) {
            return Ok(());
        }
        let mut launch = Launch { function: self.gpu.function(module, name)?, config, arguments: [0; MOST_ARGUMENTS] };
        let words = &mut self.waiting.words;
        for (index, bytes) in arguments.iter().enumerate() {
            let start = words.len();
            words.resize(start + bytes.len().div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut words[start..])[..bytes.len()].copy_from_slice(bytes);
            launch.arguments[index] = start as u32;
        }
        self.waiting.launches.push(launch);
        if self.deferring { Ok(()) } else { self.flush() }
    }

    /// Launches what is waiting, so that other work can follow it on the stream.
    pub fn flush(&mut self) -> Result<()> {
        let result = self.gpu.context().enter().and_then(|stream| self.waiting.run(&stream));
        self.waiting.clear();
        result
    }

    /// Launches what is waiting as a graph.
    pub fn replay(&mut self) -> Result<()> {
        if self.waiting.launches.is_empty() {
            return Ok(());
        }
        let entry = match self.graphs.iter().rposition(|(known, _)| *known == self.waiting) {
            Some(index) => self.graphs.remove(index),
            None => {
                self.graphs.drain(..(self.graphs.len() + 1).saturating_sub(GRAPHS));
                (self.waiting.clone(), CudaGraph::capture(self.gpu.context(), |stream| self.waiting.run(stream))?)
            }
        };
        self.waiting.clear();
        self.graphs.push_mut(entry).1.launch()
    }

    /// Copies values to the device, after what is waiting.
    pub fn upload<T: Pod>(&mut self, to: DevicePtr, values: &[T]) -> Result<()> {
        self.flush()?;
        if values.is_empty() { Ok(()) } else { self.gpu.context().upload(to, bytemuck::cast_slice(values)) }
    }
}
