//! The driver's calls, with the rules that its documentation states. Numbers are those of `cuda.h`.

use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, ptr, slice};

use crate::card::{CARDS, CURRENT, Card, MIB, Work};
use crate::memory::{GlobalMemory, Mapping};
use crate::ptx::{Kernel, Launch, Module};
use crate::settings::{self, capability, number, refuses, shared_limit, trace};
use crate::{fault, require};

#[derive(Clone, Copy)]
#[repr(i32)]
enum Status {
    Success = 0,
    InvalidValue = 1,
    OutOfMemory = 2,
    NoDevice = 100,
    InvalidPtx = 218,
    NotFound = 500,
    IllegalAddress = 700,
    NotSupported = 801,
}

// What the driver takes for itself, so that there is an overhead to measure.
const CONTEXT_BYTES: usize = 100 * MIB;
const MODULE_BYTES: usize = MIB;
const GRANULE: usize = 2 * MIB;
/// What a block has without opting in to more.
const USUAL_SHARED_BYTES: usize = 48 << 10;

struct LoadedModule {
    context: usize,
    module: Module,
}

struct Function {
    context: usize,
    kernel: &'static Kernel,
    most_dynamic_bytes: AtomicUsize,
}

struct Graph(Vec<Work>);

struct GraphInstance {
    work: Vec<Work>,
    bytes: usize,
}

fn give<T>(place: &mut T, value: T) -> Status {
    *place = value;
    Status::Success
}

fn give_handle<T>(place: &mut *mut T, value: T) -> Status {
    give(place, Box::into_raw(Box::new(value)))
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: u32) -> Status {
    if CARDS.is_empty() { Status::NoDevice } else { Status::Success }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(status: Status, text: &mut *const c_char) -> Status {
    let known = match status {
        Status::OutOfMemory => c"out of memory",
        Status::NoDevice => c"no CUDA-capable device is detected",
        Status::IllegalAddress => c"an illegal memory access was encountered",
        Status::NotSupported => c"operation not supported",
        _ => return Status::InvalidValue,
    };
    give(text, known.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> Status {
    give(version, settings::driver_version() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut i32) -> Status {
    give(count, CARDS.len() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut i32, ordinal: i32) -> Status {
    give(device, ordinal)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetName(name: &mut [u8; 24], room: i32, _device: i32) -> Status {
    if room < 24 { Status::InvalidValue } else { give(name, *b"test double on the host\0") }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: &mut i32, attribute: i32, _device: i32) -> Status {
    let found = match attribute {
        16 => number("SMS", 3),
        17 => number("DISPLAY", 0),
        18 => number("INTEGRATED", 0),
        75 => capability() / 10,
        76 => capability() % 10,
        97 => shared_limit(),
        _ => return Status::InvalidValue,
    };
    give(value, found as i32)
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: i32) -> Status {
    let mut card = CARDS[device as usize].lock().unwrap();
    if card.retained == 0 {
        card.taken_bytes = number("OTHERS_MIB", 0) * MIB;
        if !card.take(CONTEXT_BYTES) {
            return Status::OutOfMemory;
        }
    }
    card.retained += 1;
    give(context, card.handle())
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    let mut card = CARDS[device as usize].lock().unwrap();
    card.retained -= 1;
    require(card.retained > 0 || card.allocated_bytes == 0, "memory does not outlive its context");
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> Status {
    CURRENT.set(context.checked_sub(1));
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut usize, _flags: u32) -> Status {
    give(stream, Card::current().handle())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> Status {
    Card::current().expect_own(stream);
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> Status {
    let mut card = Card::idle();
    card.expect_own(stream);
    if card.drain() { Status::Success } else { Status::IllegalAddress }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) -> Status {
    let card = Card::current();
    *total = card.total_bytes;
    give(free, card.free_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(start: &mut u64, bytes: usize) -> Status {
    let mut card = Card::idle();
    match bytes.next_multiple_of(GRANULE) {
        0 => return Status::InvalidValue,
        rounded if rounded > card.free_bytes() => return Status::OutOfMemory,
        rounded => card.allocated_bytes += rounded,
    }
    trace("allocated");
    give(start, card.map(Mapping::new(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(start: u64) -> Status {
    let mut card = Card::idle();
    let bytes = card.memory.allocation(start).map_or(0, |mapping| mem::replace(mapping, Mapping::FREED).len());
    require(bytes > 0, "what is freed is an allocation of this card");
    card.allocated_bytes -= bytes.next_multiple_of(GRANULE);
    Status::Success
}

unsafe extern "C" {
    safe fn malloc(bytes: usize) -> *mut u8;
    fn free(start: *mut u8);
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(start: &mut *mut u8, bytes: usize) -> Status {
    drop(Card::idle());
    give(start, malloc(bytes))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeHost(start: *mut u8) -> Status {
    // SAFETY: it came from `cuMemAllocHost_v2`.
    unsafe { free(start) };
    Status::Success
}

fn copy(stream: usize, work: impl Fn(&mut GlobalMemory) -> crate::Result + Send + Sync + 'static) -> Status {
    Card::idle().enqueue(stream, Arc::new(move |memory| work(memory).map_err(|why| format!("in a copy, {why}"))));
    Status::Success
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, bytes: usize, stream: usize) -> Status {
    trace(format_args!("uploaded {bytes}"));
    copy(stream, move |memory| {
        // SAFETY: the caller keeps the host's bytes until it has waited for the stream.
        memory.range(to, bytes).map(|to| unsafe { ptr::copy(from as _, to.as_mut_ptr(), bytes) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, bytes: usize, stream: usize) -> Status {
    copy(stream, move |memory| {
        // SAFETY: as above.
        memory.range(from, bytes).map(|from| unsafe { ptr::copy(from.as_ptr(), to as _, bytes) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: usize) -> Status {
    require(to.abs_diff(from) >= bytes as u64, "a copy does not overlap itself");
    copy(stream, move |memory| {
        let copied = memory.range(from, bytes)?.to_vec();
        memory.range(to, bytes).map(|to| to.copy_from_slice(&copied))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(loaded: &mut *mut LoadedModule, image: *const c_char) -> Status {
    // SAFETY: PTX ends in a zero.
    let mut text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    if let Some((old, new)) = settings::text("PLANT").as_ref().and_then(|plant| plant.split_once("=>")) {
        text = text.replace(old, new).into();
    }
    let place_global = |bytes: &[u8]| {
        let mut mapping = Mapping::new(bytes.len());
        mapping.copy_from_slice(bytes);
        Card::idle().map(mapping)
    };
    let (module, mut card) = (Module::parse(&text, place_global).unwrap_or_else(|why| fault(why)), Card::idle());
    match module.target {
        target if target > capability() => Status::InvalidPtx,
        _ if !card.take(MODULE_BYTES) => Status::OutOfMemory,
        _ => give_handle(loaded, LoadedModule { context: card.handle(), module }),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: &mut *mut Function,
    loaded: &'static LoadedModule,
    name: *const c_char,
) -> Status {
    // SAFETY: a name ends in a zero.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let Some(kernel) = loaded.module.kernels.iter().find(|kernel| kernel.name == name) else { return Status::NotFound };
    let Some(room) = USUAL_SHARED_BYTES.checked_sub(kernel.static_shared_bytes()) else { return Status::InvalidPtx };
    give_handle(function, Function { context: loaded.context, kernel, most_dynamic_bytes: room.into() })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: &Function, attribute: i32, bytes: i32) -> Status {
    if attribute != 8 || function.kernel.static_shared_bytes() + bytes as usize > shared_limit() {
        return Status::InvalidValue;
    }
    function.most_dynamic_bytes.store(bytes as usize, Relaxed);
    Status::Success
}

#[unsafe(no_mangle)]
#[rustfmt::skip]
unsafe extern "C" fn cuLaunchKernel(
    function: &Function, x: u32, y: u32, z: u32, threads: u32, threads_y: u32, threads_z: u32, dynamic_bytes: u32,
    stream: usize, arguments: *const *const u8, extra: usize,
) -> Status {
    let (kernel, grid, dynamic_bytes) = (function.kernel, [x, y, z], dynamic_bytes as usize);
    let rule = |holds, rule: &str| require(holds, &format!("{rule}, in a launch of {}", kernel.name));
    rule(!grid.contains(&0) && x < 1 << 31 && y < 1 << 16 && z < 1 << 16, "the grid's limits");
    rule((1..=kernel.most_threads.min(1024)).contains(&threads), "the kernel's launch bounds");
    rule(threads.is_multiple_of(32) && (threads_y, threads_z, extra) == (1, 1, 0), "blocks are rows of whole warps");
    rule(dynamic_bytes <= function.most_dynamic_bytes.load(Relaxed), "the function's limit on shared memory");
    rule(kernel.parameter_bytes.iter().sum::<usize>() <= 4096, "parameters take at most 4 KiB");
    // SAFETY: there is a pointer to a value for each parameter.
    let value = |(index, bytes): (usize, &usize)| unsafe { slice::from_raw_parts(*arguments.add(index), *bytes) }.to_vec();
    let parameters = kernel.parameter_bytes.iter().enumerate().map(value).collect();
    let launch = Launch { grid, threads, dynamic_bytes, parameters };
    trace(&kernel.name);
    let mut card = Card::current();
    card.expect_own(function.context);
    // Nothing may depend on the order of blocks or of warps, so it changes from one run to the next.
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    card.enqueue(stream, Arc::new(move |memory| kernel.run(&launch, memory, RUNS.fetch_add(1, Relaxed))));
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, _mode: i32) -> Status {
    let mut card = Card::idle();
    card.expect_own(stream);
    if refuses("cuStreamBeginCapture") { Status::NotSupported } else { give(&mut card.captured, Some(Vec::new())) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: &mut *mut Graph) -> Status {
    let mut card = Card::current();
    card.expect_own(stream);
    match card.captured.take() {
        None => Status::InvalidValue,
        Some(_) if refuses("cuStreamEndCapture") => Status::NotSupported,
        Some(work) => give_handle(graph, Graph(work)),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(instance: &mut *mut GraphInstance, graph: &Graph, _flags: u64) -> Status {
    // Version 550 of the driver, which came with CUDA 12.4, made them much smaller.
    let bytes = graph.0.len() * if settings::driver_version() < 12040 { 64 << 10 } else { 4 << 10 };
    if refuses("cuGraphInstantiate") || !Card::idle().take(bytes) {
        return Status::OutOfMemory;
    }
    trace("graph made");
    give_handle(instance, GraphInstance { work: graph.0.clone(), bytes })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(instance: &GraphInstance, stream: usize) -> Status {
    trace("graph launched");
    let mut card = Card::idle();
    instance.work.iter().for_each(|work| card.enqueue(stream, work.clone()));
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(_graph: Box<Graph>) -> Status {
    Status::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(instance: Box<GraphInstance>) -> Status {
    Card::current().taken_bytes -= instance.bytes;
    Status::Success
}
