//! The shared heap, and registered memory.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::{
    arguments::{create, destroy, length, result, span},
    error::{Fault, guard, nw_error},
    worker::{enter, nw_worker},
};
use crate::{Buffer, Registered};

/// The caller's own memory, registered with the rails.
pub struct nw_region {
    _registered: Registered<()>,
}

/// By address.
fn allocated() -> MutexGuard<'static, BTreeMap<usize, Buffer>> {
    static ALLOCATED: Mutex<BTreeMap<usize, Buffer>> = Mutex::new(BTreeMap::new());
    ALLOCATED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Allocates zero bytes in the shared heap of the worker's context. A large message from them takes
/// one plain copy, or over RDMA none. They are aligned to 64 bytes, and may outlive the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_alloc(
    worker: *mut nw_worker,
    len: usize,
    memory: *mut *mut c_void,
) -> nw_error {
    guard(|| {
        // SAFETY: the header's terms.
        let (memory, host) =
            unsafe { (result(memory, "memory")?.write(ptr::null_mut()), enter(worker)?) };
        // Each needs an address of its own.
        let mut buffer = host.buffer(length(len)?.max(1))?;
        *memory = buffer.as_mut_ptr().cast();
        allocated().insert(memory.addr(), buffer);
        Ok(())
    })
}

/// Frees what `nw_alloc` gave, on any thread. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_free(memory: *mut c_void) -> nw_error {
    guard(|| {
        let buffer = allocated().remove(&memory.addr());
        let foreign =
            Fault::Argument("this memory is not from nw_alloc, or has been freed already");
        (buffer.is_some() || memory.is_null()).then_some(()).ok_or(foreign)
    })
}

/// Registers memory with the rails once, instead of for each large message. It must stay mapped
/// until the region is destroyed, and overlap no other region, nor the shared heap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_region_create(
    worker: *mut nw_worker,
    memory: *mut c_void,
    len: usize,
    region: *mut *mut nw_region,
) -> nw_error {
    // SAFETY: the header's terms, and those above.
    unsafe {
        create(region, || {
            Ok(nw_region { _registered: enter(worker)?.register_raw(span(memory, len)?)? })
        })
    }
}

/// Ends the registration.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nw_region_destroy(region: *mut nw_region) -> nw_error {
    // SAFETY: the header's terms.
    unsafe { destroy(region) }
}
