//! The few calls of the CUDA driver that the back end makes, with owners for what they return.
//!
//! A context is current for one thread only, and a model is loaded on one thread and run on another, so every method
//! first makes its context current. All work goes to the context's one stream, which orders it. Models on
//! different threads take turns at the stream, or one's launches would land in a graph that the other is capturing.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::error::{DeviceError, Result, fail};

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => { check(stringify!($function), sys::$function($($argument),*)) };
}

fn check(call: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves either null or a static string.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    fail!("{call} failed: {} (CUDA error {})", text.to_string_lossy(), result as u32)
}

/// Runs a call that has one result.
fn output<T: Default>(call: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

pub(super) enum StartFailure {
    NoLibrary,
    /// The toolkit's library for linking was found, which may hide the driver's.
    Stub,
    NoDevice(DeviceError),
    Other(DeviceError),
}

/// The newest CUDA that the driver supports, as major and minor, and its devices.
pub(super) fn start() -> std::result::Result<((i32, i32), Vec<DeviceProperties>), StartFailure> {
    // SAFETY: loading NVIDIA's library has no precondition, and each call writes one integer.
    unsafe {
        if !sys::is_culib_present() {
            return Err(StartFailure::NoLibrary);
        }
        let started = sys::cuInit(0);
        check("cuInit", started).map_err(|error| match started {
            CUresult::CUDA_ERROR_STUB_LIBRARY => StartFailure::Stub,
            CUresult::CUDA_ERROR_NO_DEVICE => StartFailure::NoDevice(error),
            _ => StartFailure::Other(error),
        })?;
        let describe = || {
            let version = output(|version| call!(cuDriverGetVersion(version)))?;
            let cards = (0..output(|count| call!(cuDeviceGetCount(count)))?).map(DeviceProperties::describe);
            Ok(((version / 1000, version % 1000 / 10), cards.collect::<Result<_>>()?))
        };
        describe().map_err(StartFailure::Other)
    }
}

#[derive(Clone)]
pub(super) struct DeviceProperties {
    device: sys::CUdevice,
    pub ordinal: c_int,
    pub model: String,
    /// 75 for compute capability 7.5.
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block may ask for.
    pub shared_bytes: usize,
    pub integrated: bool,
    /// Whether the system ends kernels that run long, as it does on a card that draws a desktop.
    pub watchdog: bool,
}

impl DeviceProperties {
    pub fn dotted_capability(&self) -> String {
        format!("{}.{}", self.capability / 10, self.capability % 10)
    }

    fn describe(ordinal: c_int) -> Result<DeviceProperties> {
        let mut name = [0u8; 256];
        // SAFETY: the driver is started, and the name has the room that is stated, with a final zero to spare.
        unsafe {
            let device = output(|device| call!(cuDeviceGet(device, ordinal)))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            let read = |attribute| output(|value| call!(cuDeviceGetAttribute(value, attribute, device)));
            let major = read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            Ok(DeviceProperties {
                device,
                ordinal,
                model: CStr::from_ptr(name.as_ptr().cast()).to_string_lossy().into_owned(),
                capability: (10 * major + read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
                multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
                integrated: read(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
                watchdog: read(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
            })
        }
    }
}

/// One of the driver's handles.
#[derive(Clone, Copy, PartialEq)]
struct DriverHandle<T>(T);

// SAFETY: the driver is thread-safe, and handles are not pointers that Rust reads through.
unsafe impl<T> Send for DriverHandle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for DriverHandle<T> {}

pub(super) struct CudaContext {
    pub properties: DeviceProperties,
    context: DriverHandle<sys::CUcontext>,
    stream: Mutex<DriverHandle<sys::CUstream>>,
}

/// The sole use of a context's stream.
pub(super) struct StreamGuard<'a>(MutexGuard<'a, DriverHandle<sys::CUstream>>);

/// A place in a device's memory. 0 is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct DevicePtr(pub u64);

impl DevicePtr {
    pub const NULL: DevicePtr = DevicePtr(0);

    /// The address `count` values further on. Null stays null.
    pub fn after<T>(self, count: usize) -> DevicePtr {
        if self == DevicePtr::NULL { self } else { DevicePtr(self.0 + (count * size_of::<T>()) as u64) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct CudaFunction(DriverHandle<sys::CUfunction>);

#[derive(Clone, Copy, PartialEq)]
pub(super) struct LaunchConfig {
    pub blocks: [usize; 3],
    pub threads: usize,
    pub shared_bytes: usize,
}

impl CudaContext {
    pub fn open(properties: DeviceProperties) -> Result<Arc<CudaContext>> {
        // SAFETY: the device is the driver's own, and each call writes one handle.
        unsafe {
            let context = DriverHandle(output(|context| call!(cuDevicePrimaryCtxRetain(context, properties.device)))?);
            let context = CudaContext { properties, context, stream: Mutex::new(DriverHandle(null_mut())) };
            // The default stream cannot be captured.
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            call!(cuStreamCreate(&mut context.enter()?.0.0, flags))?;
            Ok(Arc::new(context))
        }
    }

    /// Makes this the thread's context, and waits for a turn at its stream.
    pub fn enter(&self) -> Result<StreamGuard<'_>> {
        let stream = StreamGuard(self.stream.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxSetCurrent(self.context.0)) }.map(|()| stream)
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let _stream = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes these two numbers.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| (free as u64, total as u64))
    }

    pub fn upload(&self, to: DevicePtr, bytes: &[u8]) -> Result<()> {
        let stream = self.enter()?;
        // SAFETY: the bytes stay borrowed until the stream has finished with them.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.0, bytes.as_ptr().cast(), bytes.len(), stream.raw())) }?;
        stream.wait()
    }

    pub fn download<T: bytemuck::Pod>(&self, from: DevicePtr, values: &mut [T]) -> Result<()> {
        let stream = self.enter()?;
        // SAFETY: as above, and any bytes are a value.
        unsafe { call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.0, size_of_val(values), stream.raw())) }?;
        stream.wait()
    }

    pub fn copy(&self, from: DevicePtr, to: DevicePtr, bytes: usize) -> Result<()> {
        let stream = self.enter()?;
        // SAFETY: no host memory is involved.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, stream.raw())) }
    }

    /// Waits for the stream, and keeps it while something that it used is destroyed. A fault changes nothing then.
    fn drain(&self) -> Option<StreamGuard<'_>> {
        self.enter().ok().inspect(|stream| _ = stream.wait())
    }

    /// Has the driver compile PTX, and finds its kernels. Those that are `wide` may use all the shared memory that a
    /// block can have. Modules last as long as the context.
    pub fn load(&self, ptx: &CStr, names: &[&str], wide: &[&str]) -> Result<Vec<CudaFunction>> {
        let _stream = self.enter()?;
        // SAFETY: the text ends in a zero.
        let module =
            unsafe { output(|module| call!(cuModuleLoadData(module, ptx.as_ptr().cast()))) }.map_err(|error| {
                DeviceError(format!("{error}; the driver must be installed whole, with its libnvidia-ptxjitcompiler"))
            })?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let find = |name: &&str| {
            let is_wide = wide.contains(name);
            let name = CString::new(*name).expect("a kernel's name is an identifier");
            // SAFETY: the module is loaded and the name ends in a zero.
            unsafe {
                let function = output(|function| call!(cuModuleGetFunction(function, module, name.as_ptr())))?;
                if is_wide {
                    call!(cuFuncSetAttribute(function, limit, self.properties.shared_bytes as c_int))?;
                }
                Ok(CudaFunction(DriverHandle(function)))
            }
        };
        names.iter().map(find).collect()
    }
}

impl StreamGuard<'_> {
    pub fn raw(&self) -> sys::CUstream {
        self.0.0
    }

    /// Waits for the stream. A kernel's fault shows here.
    fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as the context.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    /// # Safety
    /// There is a pointer to a value for each of the kernel's parameters, and addresses among them are device memory.
    pub unsafe fn launch(
        &self,
        function: CudaFunction,
        config: LaunchConfig,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let ([x, y, z], stream) = (config.blocks.map(|count| count as u32), self.raw());
        let (threads, shared) = (config.threads as u32, config.shared_bytes as u32);
        // SAFETY: passed on to the caller. The driver copies the values before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function.0.0,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared,
                stream,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: everything that lives in the context keeps it alive, so nothing is left that uses it.
        unsafe {
            if let Some(stream) = self.enter().ok().filter(|stream| !stream.raw().is_null()) {
                sys::cuStreamDestroy_v2(stream.raw());
            }
            sys::cuDevicePrimaryCtxRelease_v2(self.properties.device);
        }
    }
}

/// Device memory, with unspecified contents.
pub(super) struct DeviceBuffer {
    context: Arc<CudaContext>,
    pub start: DevicePtr,
    pub bytes: usize,
}

impl DeviceBuffer {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<DeviceBuffer> {
        let _stream = context.enter()?;
        // SAFETY: it writes one address. It refuses a size of 0.
        let start = unsafe { output(|start| call!(cuMemAlloc_v2(start, bytes.max(1)))) }
            .map_err(|error| DeviceError(format!("cannot allocate {} MiB: {error}", bytes.div_ceil(1 << 20))))?;
        Ok(DeviceBuffer { context: context.clone(), start: DevicePtr(start), bytes })
    }

    /// The start, if there is room for `count` values.
    pub fn room<T>(&self, count: usize) -> Result<DevicePtr> {
        match count * size_of::<T>() {
            bytes if bytes <= self.bytes => Ok(self.start),
            bytes => fail!("an operation needs {bytes} bytes where {} were set aside", self.bytes),
        }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let _stream = self.context.drain();
        // SAFETY: the stream has finished with the memory, or has failed and runs nothing more.
        unsafe { sys::cuMemFree_v2(self.start.0) };
    }
}

/// Page-locked floats, which a device writes to at the full speed of its bus.
pub(super) struct PinnedBuffer {
    context: Arc<CudaContext>,
    start: DriverHandle<*mut c_void>,
    len: usize,
}

impl PinnedBuffer {
    pub fn new(context: &Arc<CudaContext>, len: usize) -> Result<PinnedBuffer> {
        let _stream = context.enter()?;
        // SAFETY: the allocation has room for `len` floats, which are given values here.
        unsafe {
            let start = output(|start| call!(cuMemAllocHost_v2(start, len.max(1) * size_of::<f32>())))?;
            start.cast::<f32>().write_bytes(0, len);
            Ok(PinnedBuffer { context: context.clone(), start: DriverHandle(start), len })
        }
    }

    pub fn floats(&mut self) -> &mut [f32] {
        // SAFETY: this owns them, and a download is over before it returns.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.len) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let _stream = self.context.enter();
        // SAFETY: nothing borrows the floats any more.
        unsafe { sys::cuMemFreeHost(self.start.0) };
    }
}

/// Launches that the driver runs as one.
pub(super) struct CudaGraph {
    context: Arc<CudaContext>,
    graph: DriverHandle<sys::CUgraphExec>,
}

impl CudaGraph {
    /// Records, and does not run, what `launches` launches.
    pub fn capture(context: &Arc<CudaContext>, launches: impl FnOnce(&StreamGuard) -> Result<()>) -> Result<CudaGraph> {
        let guard = context.enter()?;
        let stream = guard.raw();
        // SAFETY: the capture is ended whatever happens, and an instance does not depend on its graph.
        unsafe {
            call!(cuStreamBeginCapture_v2(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let launched = launches(&guard);
            let ended = output(|graph| call!(cuStreamEndCapture(stream, graph)));
            let graph = launched.and(ended)?;
            let instance = output(|instance| call!(cuGraphInstantiateWithFlags(instance, graph, 0)));
            sys::cuGraphDestroy(graph);
            Ok(CudaGraph { context: context.clone(), graph: DriverHandle(instance?) })
        }
    }

    pub fn launch(&self) -> Result<()> {
        let stream = self.context.enter()?;
        // SAFETY: the instance is alive, and its launches were sound when they were captured.
        unsafe { call!(cuGraphLaunch(self.graph.0, stream.raw())) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        let _stream = self.context.drain();
        // SAFETY: the instance is not running, and is not used again.
        unsafe { sys::cuGraphExecDestroy(self.graph.0) };
    }
}
