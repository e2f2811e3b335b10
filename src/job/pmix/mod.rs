//! A client of PMIx, through a libpmix that is found at run time.
#![allow(unsafe_code)]

mod abi;
mod library;

use std::{
    ffi::{CStr, c_void},
    ptr, slice,
    sync::mpsc::{self, Sender},
    time::Duration,
};

use abi::{Bytes, Data, Functions, Info, Proc, Status, Value};

use super::{launcher::Launcher, watchdog};
use crate::error::{Error, Result};

const KEY: &CStr = c"nearwire.card";

pub(super) struct Pmix {
    functions: Functions,
    own: Proc,
    size: u32,
}

/// What a fence needs until it calls back, which may be after its caller has given up.
struct Fence {
    collect: Info,
    done: Sender<Status>,
}

impl Pmix {
    pub(super) fn open() -> Result<Self> {
        let functions = Functions::of(library::load()?)
            .map_err(|error| Error::Job(format!("libpmix is unusable: {error}")))?;
        let mut pmix = Self { functions, own: Proc { namespace: [0; 256], rank: 0 }, size: 0 };
        // SAFETY: `own` is a `pmix_proc_t` to fill, and there are no attributes.
        let status = unsafe { (pmix.functions.init)(&mut pmix.own, ptr::null_mut(), 0) };
        // With no server, libpmix says UNREACH and offers to go on as a job of one.
        pmix.check(
            status,
            "reach the launcher; if none started this process, unset the PMIX_* variables",
        )?;
        let size = pmix.get(abi::RANK_WILDCARD, c"pmix.job.size", abi::UINT32, "learn the size")?;
        pmix.size = size.try_into().map_or(0, u32::from_ne_bytes);
        if pmix.own.rank >= pmix.size {
            let (rank, size) = (pmix.own.rank, pmix.size);
            return Err(Error::Job(format!("PMIx calls this rank {rank} of {size}")));
        }
        Ok(pmix)
    }

    fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == abi::SUCCESS {
            return Ok(());
        }
        // SAFETY: the function returns a static string for any number.
        let name = unsafe { CStr::from_ptr((self.functions.error_string)(status)) };
        Err(Error::Job(format!("PMIx says {}: it cannot {action}", name.to_string_lossy())))
    }

    /// The bytes of a value. There are none if it is not of this `kind`.
    fn get(&self, rank: u32, key: &CStr, kind: u16, action: &str) -> Result<Vec<u8>> {
        let (owner, mut value) = (Proc { rank, ..self.own }, ptr::null_mut());
        // SAFETY: all pointers outlive the call, which blocks.
        let status =
            unsafe { (self.functions.get)(&owner, key.as_ptr(), ptr::null(), 0, &mut value) };
        self.check(status, action)?;
        // SAFETY: success gives the caller a value from `malloc`, whose `kind` names the valid
        // member. A byte object's bytes are from `malloc` too.
        unsafe {
            let bytes = match value.as_ref().filter(|value| value.kind == kind) {
                Some(Value { kind: abi::UINT32, data }) => data.uint32.to_ne_bytes().into(),
                Some(Value { kind: abi::BYTE_OBJECT, data }) if !data.bytes.start.is_null() => {
                    let copy = slice::from_raw_parts(data.bytes.start, data.bytes.len).to_vec();
                    libc::free(data.bytes.start.cast_mut().cast());
                    copy
                }
                _ => Vec::new(),
            };
            libc::free(value.cast());
            Ok(bytes)
        }
    }

    /// Waits for all ranks, and brings what they have put to this machine.
    fn fence(&self, timeout: Duration) -> Result<()> {
        unsafe extern "C" fn finish(status: Status, fence: *mut c_void) {
            // SAFETY: it is the box that is leaked below, and this is called once.
            _ = unsafe { Box::from_raw(fence.cast::<Fence>()) }.done.send(status);
        }
        let (done, outcome) = mpsc::channel();
        let fence = Box::into_raw(Box::new(Fence { collect: Info::flag(c"pmix.collect"), done }));
        // SAFETY: no list of processes means all. Only a call that succeeds will call back, and the
        // attribute lives until then.
        unsafe {
            let collect = &raw const (*fence).collect;
            match (self.functions.fence_nb)(ptr::null(), 0, collect, 1, finish, fence.cast()) {
                abi::SUCCESS => {}
                abi::OPERATION_SUCCEEDED => finish(abi::SUCCESS, fence.cast()),
                failure => finish(failure, fence.cast()),
            }
        }
        // SAFETY: the message is a C string, and no list of processes means all.
        let abort = || unsafe {
            (self.functions.abort)(
                1,
                c"a rank has ended without joining".as_ptr(),
                ptr::null_mut(),
                0,
            );
        };
        let status = watchdog::wait(timeout, |time| outcome.recv_timeout(time).ok(), abort)?;
        self.check(status, "gather all ranks; another may have failed")
    }
}

impl Launcher for Pmix {
    fn rank(&self) -> usize {
        self.own.rank as usize
    }

    fn exchange(&mut self, ours: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        let bytes = Bytes { start: ours.as_ptr(), len: ours.len() };
        let mut value = Value { kind: abi::BYTE_OBJECT, data: Data { bytes } };
        // SAFETY: the call copies the key and the bytes.
        let status = unsafe { (self.functions.put)(abi::SCOPE_GLOBAL, KEY.as_ptr(), &mut value) };
        self.check(status, "store this rank's address")?;
        // SAFETY: the library is initialised.
        self.check(unsafe { (self.functions.commit)() }, "publish this rank's address")?;
        self.fence(timeout)?;
        let info = |rank| {
            let action = format!("find the address of rank {rank}, which must use nearwire");
            self.get(rank, KEY, abi::BYTE_OBJECT, &action)
        };
        (0..self.size).map(info).collect()
    }

    fn finalize(&mut self) {
        // SAFETY: it pairs with the `init` in `open`. A launcher that has gone need not be told.
        unsafe { (self.functions.finalize)(ptr::null(), 0) };
    }
}
