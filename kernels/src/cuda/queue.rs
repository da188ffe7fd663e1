//! Launching kernels, at once or as a graph.
//!
//! A decode step is hundreds of short kernels, and launching them one by one takes about as long as running them. So its
//! launches are only written down. If they are, word for word, those of the graph that was made for as many sequences,
//! that graph runs instead. Nothing that changes from step to step is an argument: it is in the batch's table.
//!
//! A step has one graph for each segment, which ends where the host reads something. Graphs take the card's memory, up
//! to 64 KB for a launch, so there are none but those of the decodes that a warm-up runs, and none is ever replaced.

use std::ffi::c_void;

use bytemuck::Pod;

use super::driver::{CudaFunction, CudaGraph, DevicePtr, LaunchConfig, StreamGuard};
use super::gpu::Gpu;
use super::modules::Module;
use super::scratch::FEW_ROWS;
use crate::error::Result;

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
    /// In a decode of few sequences, their number and the segment. Launches then wait for a replay or a flush.
    decode: Option<(usize, usize)>,
    waiting: LaunchList,
    /// By the number of sequences, and then by segment.
    graphs: [Vec<(LaunchList, CudaGraph)>; FEW_ROWS + 1],
}

impl Queue {
    pub fn new(gpu: &Gpu) -> Queue {
        Queue { gpu: gpu.clone(), decode: None, waiting: LaunchList::default(), graphs: Default::default() }
    }

    /// `decodes` is the number of sequences, if each has one token in the batch and wants its output.
    pub fn start_step(&mut self, decodes: Option<usize>) {
        self.decode = decodes.filter(|count| *count <= FEW_ROWS && self.gpu.makes_graphs()).map(|count| (count, 0));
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
        if self.decode.is_some() { Ok(()) } else { self.flush() }
    }

    /// Launches what is waiting, so that other work can follow it on the stream.
    pub fn flush(&mut self) -> Result<()> {
        let result = self.gpu.context().enter().and_then(|stream| self.waiting.run(&stream));
        self.waiting.clear();
        result
    }

    /// Ends a segment: launches what is waiting, as a graph if it can.
    fn replay(&mut self) -> Result<()> {
        match self.launch_graph() {
            Ok(true) => self.waiting.clear(),
            Ok(false) => self.flush()?,
            Err(error) => {
                // If the card itself has failed, this says so, and graphs are not to blame.
                self.decode = None;
                self.flush()?;
                self.gpu.give_up_graphs(&error);
            }
        }
        Ok(())
    }

    /// Gives whether it did.
    fn launch_graph(&mut self) -> Result<bool> {
        let Some((sequences, segment)) = self.decode.as_mut().filter(|_| !self.waiting.launches.is_empty()) else {
            return Ok(false);
        };
        let (graphs, index) = (&mut self.graphs[*sequences], std::mem::replace(segment, *segment + 1));
        if index == graphs.len() {
            let graph = CudaGraph::capture(self.gpu.context(), |stream| self.waiting.run(stream))?;
            graphs.push((self.waiting.clone(), graph));
        }
        let (known, graph) = &graphs[index];
        if *known == self.waiting { graph.launch().map(|()| true) } else { Ok(false) }
    }

    /// Ends a segment, and copies values to the host.
    pub fn download<T: Pod>(&mut self, from: DevicePtr, values: &mut [T]) -> Result<()> {
        self.replay()?;
        if values.is_empty() { Ok(()) } else { self.gpu.context().download(from, values) }
    }

    /// Copies values within the device, after what is waiting.
    pub fn copy<T>(&mut self, from: DevicePtr, to: DevicePtr, count: usize) -> Result<()> {
        self.flush()?;
        self.gpu.context().copy(from, to, count * size_of::<T>())
    }

    /// Copies values to the device, after what is waiting.
    pub fn upload<T: Pod>(&mut self, to: DevicePtr, values: &[T]) -> Result<()> {
        self.flush()?;
        if values.is_empty() { Ok(()) } else { self.gpu.context().upload(to, bytemuck::cast_slice(values)) }
    }
}
