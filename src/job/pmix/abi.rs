//! The few types and functions of PMIx's C interface that start-up needs. They are alike in
//! versions 2 to 6.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use libloading::os::unix::Library;

pub(super) type Status = c_int;
pub(super) const SUCCESS: Status = 0;
/// A non-blocking call has finished at once, and will not call back.
pub(super) const OPERATION_SUCCEEDED: Status = -157;
pub(super) const RANK_WILDCARD: u32 = u32::MAX - 1;
pub(super) const SCOPE_GLOBAL: u8 = 3;
pub(super) const BOOL: u16 = 1;
pub(super) const UINT32: u16 = 14;
pub(super) const BYTE_OBJECT: u16 = 27;

/// `pmix_proc_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Proc {
    pub(super) namespace: [u8; 256],
    pub(super) rank: u32,
}

/// `pmix_value_t`.
#[repr(C)]
pub(super) struct Value {
    pub(super) kind: u16,
    pub(super) data: Data,
}

#[repr(C)]
pub(super) union Data {
    flag: bool,
    pub(super) uint32: u32,
    pub(super) bytes: Bytes,
    /// `pmix_envar_t` is the largest member.
    room: [usize; 3],
}

/// `pmix_byte_object_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Bytes {
    pub(super) start: *const u8,
    pub(super) len: usize,
}

/// `pmix_info_t`.
#[repr(C)]
pub(super) struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    /// The attribute `name`, set to true.
    pub(super) fn flag(name: &CStr) -> Self {
        let (mut key, mut data) = ([0; 512], Data { room: [0; 3] });
        key[..name.count_bytes()].copy_from_slice(name.to_bytes());
        data.flag = true;
        Self { key, flags: 0, value: Value { kind: BOOL, data } }
    }
}

type Callback = unsafe extern "C" fn(Status, *mut c_void);

pub(super) struct Functions {
    pub(super) init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> Status,
    pub(super) finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    pub(super) abort: unsafe extern "C" fn(Status, *const c_char, *mut Proc, usize) -> Status,
    pub(super) put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    pub(super) commit: unsafe extern "C" fn() -> Status,
    pub(super) fence_nb: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        Callback,
        *mut c_void,
    ) -> Status,
    pub(super) get: unsafe extern "C" fn(
        *const Proc,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    pub(super) error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    pub(super) fn of(library: &'static Library) -> Result<Self, libloading::Error> {
        // SAFETY: each field's type is that of its function in `pmix.h`, and the library stays loaded.
        unsafe {
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence_nb: *library.get(b"PMIx_Fence_nb")?,
                get: *library.get(b"PMIx_Get")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }
}
