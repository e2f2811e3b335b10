//! GPU memory, which is copied in pieces on a stream of our own. A process that has not loaded CUDA pays
//! two loads for each buffer, and never has it loaded by us.

use std::{
    ffi::{CStr, CString, c_int, c_uint, c_void},
    ptr::{self, null_mut},
    sync::{
        OnceLock,
        atomic::{
            AtomicPtr,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use libloading::os::unix::{Library, RTLD_LAZY};

use super::{
    abi::*,
    status::{Answer, Status, fail},
};
use crate::engine::{Pack, Unpack, rma::Staged};

/// The most that one copy moves.
const PIECE: usize = 1 << 20;

/// A word that is null for as long as CUDA cannot have been loaded: the link from the last library that we
/// have seen in the loader's list to the next.
static NEXT_LIBRARY: AtomicPtr<AtomicPtr<c_void>> = AtomicPtr::new((&raw const UNKNOWN).cast_mut());
static UNKNOWN: AtomicPtr<c_void> = AtomicPtr::new(ptr::dangling_mut());
static DRIVER: OnceLock<Driver> = OnceLock::new();

#[inline(always)]
pub(super) fn may_be_loaded() -> bool {
    // SAFETY: the word is static, or in the entry of a library that stays loaded. Acquire: pairs with the store in
    // `driver`. Relaxed: whoever has a device pointer is ordered after the loading by that.
    !unsafe { &*NEXT_LIBRARY.load(Acquire) }.load(Relaxed).is_null()
}

/// The link in the loader's entry for its last library, which is kept from being unloaded.
fn link_from_last_library() -> Option<*mut AtomicPtr<c_void>> {
    unsafe extern "C" fn note(library: *mut libc::dl_phdr_info, _: usize, last: Pointer) -> c_int {
        // SAFETY: the loader gives a valid entry, and `last` is the string below.
        unsafe { *last.cast() = CString::from(CStr::from_ptr((*library).dlpi_name)) };
        0
    }
    let (mut last, mut entry) = (CString::default(), null_mut::<AtomicPtr<c_void>>());
    // SAFETY: nothing is loaded. The fourth word of a `link_map` is its link, as <link.h> declares.
    unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut last).cast());
        let handle = libc::dlopen(last.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let is_found = !handle.is_null()
            && libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut entry).cast()) == 0;
        is_found.then(|| entry.add(3))
    }
}

macro_rules! driver {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        struct Driver { $($name: unsafe extern "C" fn($($argument),*) -> c_int,)* }

        impl Driver {
            fn find() -> Option<Self> {
                // SAFETY: the library is loaded already, and stays so. The types are those of its manual.
                unsafe {
                    let library = Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Some(Self { $($name: *library.get(stringify!($name).as_bytes()).ok()?,)* })
                }
            }
        }
    };
}

driver! {
    cuPointerGetAttributes(c_uint, *const c_int, *const Pointer, *const u8);
    cuDeviceGet(*mut c_int, c_int);
    cuDevicePrimaryCtxRetain(*mut Pointer, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuCtxPushCurrent_v2(Pointer);
    cuCtxPopCurrent_v2(*mut Pointer);
    cuStreamCreate(*mut Pointer, c_uint);
    cuStreamSynchronize(Pointer);
    cuStreamDestroy_v2(Pointer);
    cuMemcpyAsync(*mut u8, *const u8, usize, Pointer);
    cuMemAlloc_v2(*mut *mut u8, usize);
    cuMemFree_v2(*mut u8);
}

fn driver() -> Option<&'static Driver> {
    if DRIVER.get().is_none() && may_be_loaded() {
        // First, so that a driver which is loaded from now on comes after that library.
        let link = link_from_last_library();
        let is_loaded = Driver::find().map(|driver| DRIVER.set(driver)).is_some();
        let link = link.filter(|_| !is_loaded).unwrap_or((&raw const UNKNOWN).cast_mut());
        // Release: pairs with the load in `may_be_loaded`.
        NEXT_LIBRARY.store(link, Release);
    }
    DRIVER.get()
}

pub(super) fn is_loaded() -> bool {
    driver().is_some()
}

#[inline]
pub(crate) fn is_on_gpu(address: *const u8) -> bool {
    may_be_loaded() && Owner::of(address).is_some()
}

fn check(action: &str, result: c_int) -> Answer {
    if result == 0 {
        return Ok(());
    }
    Err(fail(UCS_ERR_IO_ERROR, format_args!("CUDA: cannot {action}: its error is {result}")))
}

/// Where some GPU memory belongs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Owner {
    /// Null for memory from a pool, which any of its device's contexts can reach.
    context: Pointer,
    ordinal: c_int,
    pub(super) memory_type: u32,
}

impl Owner {
    /// `None` for host memory.
    pub(super) fn of(address: *const u8) -> Option<Self> {
        // The context, the type of memory, whether it is managed, and the device's ordinal.
        const ATTRIBUTES: [c_int; 4] = [1, 2, 8, 9];
        const DEVICE_MEMORY: c_uint = 2;
        let (mut context, mut kind, mut is_managed, mut ordinal) =
            (null_mut::<c_void>(), 0 as c_uint, 0 as c_uint, 0);
        let answers: [Pointer; 4] = [
            (&raw mut context).cast(),
            (&raw mut kind).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut ordinal).cast(),
        ];
        // SAFETY: each answer has room. It needs no context, and before `cuInit` there is no GPU memory.
        let result = unsafe {
            (driver()?.cuPointerGetAttributes)(4, ATTRIBUTES.as_ptr(), answers.as_ptr(), address)
        };
        let memory_type =
            if is_managed == 0 { UCS_MEMORY_TYPE_CUDA } else { UCS_MEMORY_TYPE_CUDA_MANAGED };
        (result == 0 && kind == DEVICE_MEMORY).then_some(Self { context, ordinal, memory_type })
    }
}

/// Memory of the current context's GPU.
#[derive(Debug)]
pub(super) struct Allocation(pub(super) *mut u8);

impl Allocation {
    pub(super) fn new(len: usize) -> Answer<Self> {
        let driver = driver().ok_or_else(|| {
            fail(UCS_ERR_UNSUPPORTED, "GPU memory needs a CUDA context; make one first")
        })?;
        let mut start = null_mut();
        // SAFETY: the answer has room.
        check("allocate GPU memory", unsafe { (driver.cuMemAlloc_v2)(&raw mut start, len) })
            .map(|()| Self(start))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(Ok(stream)) = Owner::of(self.0).map(Stream::new) {
            // SAFETY: it came from `cuMemAlloc`.
            _ = stream.within("free GPU memory", |driver| unsafe { (driver.cuMemFree_v2)(self.0) });
        }
    }
}

/// It does not wait for the program's kernels, which may be waiting for the message.
#[derive(derive_more::Debug)]
struct Stream {
    #[debug(skip)]
    driver: &'static Driver,
    context: Pointer,
    /// The device, if the context is its primary one, and is held by us.
    retained: Option<c_int>,
    stream: Pointer,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    fn new(Owner { context, ordinal, .. }: Owner) -> Answer<Self> {
        const NON_BLOCKING: c_uint = 1;
        let driver = driver().expect("only the driver knows of an owner");
        let (mut this, mut device, mut stream) =
            (Self { driver, context, retained: None, stream: null_mut() }, 0, null_mut());
        // SAFETY: each answer has room.
        unsafe {
            if context.is_null() {
                check("find a GPU", (driver.cuDeviceGet)(&raw mut device, ordinal))?;
                check(
                    "open a GPU",
                    (driver.cuDevicePrimaryCtxRetain)(&raw mut this.context, device),
                )?;
                this.retained = Some(device);
            }
            this.within("make a stream", |driver| {
                (driver.cuStreamCreate)(&raw mut stream, NON_BLOCKING)
            })?;
        }
        this.stream = stream;
        Ok(this)
    }

    /// Makes a call in the memory's context, and leaves the thread's own as it was.
    fn within(&self, action: &str, call: impl FnOnce(&Driver) -> c_int) -> Answer {
        // SAFETY: a context outlives its memory.
        check(action, unsafe { (self.driver.cuCtxPushCurrent_v2)(self.context) })?;
        let result = call(self.driver);
        // SAFETY: it is the one just pushed.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut null_mut()) };
        check(action, result)
    }

    /// # Safety
    /// Both are valid for `len` bytes, on the host or on a GPU.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Answer {
        // SAFETY: the caller's promise, and the copy is over before this returns.
        self.within("copy GPU memory", |driver| unsafe {
            match (driver.cuMemcpyAsync)(to, from, len, self.stream) {
                0 => (driver.cuStreamSynchronize)(self.stream),
                error => error,
            }
        })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: each was made or retained by `new`.
        unsafe {
            if !self.stream.is_null() {
                _ = self.within("end a stream", |driver| (driver.cuStreamDestroy_v2)(self.stream));
            }
            self.retained
                .into_iter()
                .for_each(|device| _ = (self.driver.cuDevicePrimaryCtxRelease_v2)(device));
        }
    }
}

/// A list of buffers, of which some are a GPU's.
#[derive(derive_more::Debug)]
#[debug("Buffers({len} bytes)")]
pub(super) struct Buffers {
    stream: Stream,
    parts: Vec<ucp_dt_iov_t>,
    len: usize,
}

// SAFETY: `new` makes the caller vouch for the buffers, whichever thread copies them.
unsafe impl Send for Buffers {}

impl Buffers {
    /// # Safety
    /// The parts are valid for as long as the result is used.
    pub(super) unsafe fn new(owner: Owner, parts: Vec<ucp_dt_iov_t>) -> Answer<Self> {
        Ok(Self {
            stream: Stream::new(owner)?,
            len: parts.iter().map(|part| part.length).sum(),
            parts,
        })
    }

    /// Calls `copy` with each stretch of the `len` bytes from `offset`: its address, its place among them, and its length.
    fn each(
        &self,
        offset: usize,
        len: usize,
        copy: impl Fn(*mut u8, usize, usize) -> Answer,
    ) -> Answer {
        offset
            .checked_add(len)
            .filter(|&end| end <= self.len)
            .ok_or(Status(UCS_ERR_INVALID_PARAM))?;
        let mut start = 0;
        self.parts.iter().try_for_each(|part| {
            let (from, to) = (start.max(offset), (start + part.length).min(offset + len));
            let address = part.buffer.wrapping_add(from - start);
            start += part.length;
            if from < to { copy(address, from - offset, to - from) } else { Ok(()) }
        })
    }

    fn copy_out(&self, offset: usize, room: &mut [u8]) -> Answer {
        let start = room.as_mut_ptr();
        // SAFETY: each stretch lies in a part, and in `room`.
        self.each(offset, room.len(), |from, at, len| unsafe {
            self.stream.copy(start.add(at), from, len)
        })
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) -> Answer {
        // SAFETY: as in `copy_out`.
        self.each(offset, bytes.len(), |to, at, len| unsafe {
            self.stream.copy(to, bytes[at..].as_ptr(), len)
        })
    }
}

impl Staged for Buffers {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Option<()> {
        self.copy_out(offset as usize, buffer).ok()
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Option<()> {
        self.copy_in(offset as usize, bytes).ok()
    }
}

/// An operation's buffers. A frame is too short to be worth a copy of its own, so a piece is kept on the host.
pub(super) struct Staging {
    buffers: Buffers,
    piece: Vec<u8>,
    /// Where the piece starts in the message.
    start: usize,
    /// The piece has yet to be copied to the GPU.
    is_dirty: bool,
    status: Status,
}

impl Staging {
    pub(super) fn new(buffers: Buffers) -> Self {
        Self { buffers, piece: Vec::new(), start: 0, is_dirty: false, status: Status::OK }
    }

    /// Copies what has been unpacked to the GPU, and says how all copies have gone.
    pub(super) fn finish(&mut self) -> Status {
        if std::mem::take(&mut self.is_dirty) {
            self.status =
                self.status.and(Status::of(|| self.buffers.copy_in(self.start, &self.piece)));
        }
        self.status
    }
}

impl Pack for Staging {
    fn packed_len(&self) -> usize {
        self.buffers.len
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) {
        if offset < self.start || offset + room.len() > self.start + self.piece.len() {
            self.piece.resize(PIECE.max(room.len()).min(self.buffers.len - offset), 0);
            self.start = offset;
            self.status =
                self.status.and(Status::of(|| self.buffers.copy_out(offset, &mut self.piece)));
        }
        room.copy_from_slice(&self.piece[offset - self.start..][..room.len()]);
    }
}

impl Unpack for Staging {
    fn capacity(&self) -> usize {
        self.buffers.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        if offset != self.start + self.piece.len() || self.piece.len() >= PIECE {
            self.finish();
            self.piece.clear();
            self.start = offset;
        }
        self.piece.extend_from_slice(bytes);
        self.is_dirty = true;
    }
}
