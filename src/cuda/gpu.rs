//! A device, its primary context, and how a driver call is made in it.

use std::{
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc},
    thread,
    time::Duration,
};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::{
    engine::rma::{Failure, Queue},
    error::{Error, Result},
};

/// Waiting threads need independent scheduling, and the header uses acquire and release.
const LEAST_CAPABILITY: u32 = 70;
/// A kernel on another stream that runs for longer than this under a drop may be waiting on a list.
const PATIENCE: Duration = Duration::from_secs(2);

/// Those of the process's lists, each with its device and the stream of its `Gpu`. All those of a device share a context.
static QUEUES: Mutex<Vec<Listed>> = Mutex::new(Vec::new());

type Listed = ((sys::CUdevice, usize), Weak<Queue>);

/// One GPU, with a stream for [`Kernel::launch`](super::Kernel::launch). Clones share it.
///
/// Dropping any of its memory, lists or kernels waits for the kernels that are running. Those could
/// be waiting for this thread's progress, so under a kernel on its own stream it first makes its lists fail. If it
/// has to wait for 2 s, it does that to all the device's lists.
#[derive(Clone, Debug)]
pub struct Gpu(pub(super) Arc<Inner>);

#[derive(Debug)]
pub(super) struct Inner {
    pub(super) primary: Primary,
    pub(super) stream: sys::CUstream,
    capability: u32,
}

// SAFETY: the driver's handles may be used from any thread, and at once.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

/// A hold on a device's primary context.
#[derive(Debug)]
pub(super) struct Primary {
    pub(super) device: sys::CUdevice,
    pub(super) context: sys::CUcontext,
}

pub(super) fn check(action: &str, result: CUresult) -> Result<()> {
    result.result().map_err(|error| {
        let cause = error.error_string().unwrap_or_default().to_string_lossy();
        Error::Cuda(format!("cannot {action}: {cause} ({result:?})"))
    })
}

/// Makes a call that has one result.
pub(super) fn ask<T>(action: &str, mut out: T, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    check(action, call(&raw mut out)).map(|()| out)
}

pub(super) fn count() -> Result<i32> {
    // SAFETY: the driver has been loaded, and the result has room.
    ask("count the GPUs", 0, |count| unsafe { sys::cuDeviceGetCount(count) })
}

pub(super) fn device(ordinal: i32) -> Result<sys::CUdevice> {
    // SAFETY: as in `count`.
    ask("find the GPU", 0, |device| unsafe { sys::cuDeviceGet(device, ordinal) })
}

impl Primary {
    pub(super) fn retain(device: sys::CUdevice) -> Result<Self> {
        // SAFETY: as in `count`.
        let retain = |context| unsafe { sys::cuDevicePrimaryCtxRetain(context, device) };
        Ok(Self { device, context: ask("open the GPU", ptr::null_mut(), retain)? })
    }

    /// Makes a call in this context, and leaves the thread's own as it was.
    fn within(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained.
        let pushed = unsafe { sys::cuCtxPushCurrent_v2(self.context) };
        if pushed != CUresult::CUDA_SUCCESS {
            return pushed;
        }
        let result = call();
        // SAFETY: it is the one just pushed.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        result
    }

    pub(super) fn attribute(&self, attribute: Attribute) -> Result<u32> {
        // SAFETY: as in `count`.
        let read = |value| unsafe { sys::cuDeviceGetAttribute(value, attribute, self.device) };
        ask("read the GPU's limits", 0, read).map(|value| value as u32)
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: it was retained once.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Gpu {
    /// Opens the GPU with this number among those that `CUDA_VISIBLE_DEVICES` leaves.
    pub fn open(ordinal: u32) -> Result<Self> {
        // SAFETY: it only tries to load NVIDIA's library, without which any other call panics.
        if !unsafe { sys::is_culib_present() } {
            let why = "there is no driver (libcuda.so.1); use a machine with an NVIDIA GPU";
            return Err(Error::Cuda(why.into()));
        }
        // SAFETY: it may be called any number of times.
        check("start the driver", unsafe { sys::cuInit(0) })?;
        let count = count()?;
        if ordinal >= count as u32 {
            let why = format!("there is no GPU {ordinal}; {count} can be seen, numbered from 0");
            return Err(Error::Cuda(why));
        }
        let primary = Primary::retain(device(ordinal as i32)?)?;
        let major = primary.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = primary.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let capability = 10 * major + minor;
        if capability < LEAST_CAPABILITY {
            let why =
                format!("GPU {ordinal} has compute capability {major}.{minor}; use 7.0 or up");
            return Err(Error::Cuda(why));
        }
        // Copies on the default stream must not wait for a kernel that waits for them.
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: as in `count`.
        let create = |stream| primary.within(|| unsafe { sys::cuStreamCreate(stream, flags) });
        let stream = ask("make a stream", ptr::null_mut(), create)?;
        Ok(Self(Arc::new(Inner { primary, stream, capability })))
    }

    /// Its compute capability, as 90 for 9.0.
    pub fn capability(&self) -> u32 {
        self.0.capability
    }

    /// Whether every kernel launched here has ended. It does not wait, since they may be waiting
    /// for the worker's progress.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives as long as `self`.
        match self.within(|| unsafe { sys::cuStreamQuery(self.0.stream) }) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("run the kernel", result).map(|()| true),
        }
    }

    pub(super) fn within(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        self.0.primary.within(call)
    }

    pub(super) fn call(&self, action: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(action, self.within(call))
    }

    pub(super) fn ask<T>(
        &self,
        action: &str,
        out: T,
        call: impl FnOnce(*mut T) -> CUresult,
    ) -> Result<T> {
        ask(action, out, |out| self.within(|| call(out)))
    }

    pub(super) fn adopt(&self, queue: &Arc<Queue>) {
        let mut queues = queues();
        queues.retain(|(_, queue)| queue.strong_count() != 0);
        queues.push((self.owner(), Arc::downgrade(queue)));
    }

    fn owner(&self) -> (sys::CUdevice, usize) {
        (self.0.primary.device, self.0.stream.addr())
    }

    /// Frees something once no kernel can be using it. A failure leaves nothing to be done.
    pub(super) fn free(&self, call: impl FnOnce() -> CUresult) {
        let (device, stream) = self.owner();
        let fail_lists = |only: Option<usize>| {
            let queues = queues();
            let chosen = queues.iter().filter(|(it, _)| *it == (device, only.unwrap_or(it.1)));
            chosen
                .filter_map(|(_, queue)| queue.upgrade())
                .for_each(|queue| queue.fail(Failure::Closed));
        };
        if let Ok(false) = self.is_idle() {
            fail_lists(Some(stream));
        }
        // The driver cannot say whether a whole context is idle, but only wait until it is.
        let (waiting, waited) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let watch = move || {
                if waited.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
                    fail_lists(None);
                }
            };
            let has_lists =
                queues().iter().any(|(it, queue)| it.0 == device && queue.strong_count() != 0);
            if has_lists && thread::Builder::new().spawn_scoped(scope, watch).is_err() {
                fail_lists(None);
            }
            // SAFETY: it only waits.
            self.within(|| unsafe { sys::cuCtxSynchronize() });
            drop(waiting);
        });
        self.within(call);
    }
}

fn queues() -> MutexGuard<'static, Vec<Listed>> {
    QUEUES.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: the stream is not used again.
        self.primary.within(|| unsafe { sys::cuStreamDestroy_v2(self.stream) });
    }
}
