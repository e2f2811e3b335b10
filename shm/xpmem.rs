//! xpmem: a kernel module that maps one process's memory into another, for plain copies.
//!
//! A process offers its whole address space as one segment. Peers attach windows of it, and the
//! module fills them page by page. When the owner unmaps memory or forks, the module empties those
//! pages in every window, so a window that is kept never shows old bytes.
//!
//! Touching a page that the owner no longer has raises SIGBUS. That is why xpmem is opt-in.
#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    io, ptr,
    sync::{Mutex, OnceLock, PoisonError},
};

use libloading::Library;
use rustix::{fs::Access, io::Errno};

use super::fork::Origin;

const DEVICE: &str = "/dev/xpmem";
const LIBRARY: &str = "libxpmem.so.0";
const READ_WRITE: c_int = 2;
const PERMIT_MODE: c_int = 1;
const OWNER_ONLY: usize = 0o600;

/// The pages of a window stay pinned once touched, so a peer has at most 1 GiB of them.
const WINDOW: usize = 32 << 20;
const MOST_WINDOWS: usize = 32;

#[repr(C)]
struct XpmemAddr {
    permit: i64,
    offset: libc::off_t,
}

/// The functions of `xpmem.h`. Each returns -1 and sets `errno` on failure.
#[derive(Debug)]
struct Functions {
    make: unsafe extern "C" fn(*mut c_void, usize, c_int, *mut c_void) -> i64,
    get: unsafe extern "C" fn(i64, c_int, c_int, *mut c_void) -> i64,
    release: unsafe extern "C" fn(i64) -> c_int,
    attach: unsafe extern "C" fn(XpmemAddr, usize, *mut c_void) -> *mut c_void,
    detach: unsafe extern "C" fn(*mut c_void) -> c_int,
    _library: Library,
}

fn functions() -> Result<&'static Functions, String> {
    static FUNCTIONS: OnceLock<Result<Functions, String>> = OnceLock::new();
    // Only libxpmem may open it: closing any descriptor of the device ends the process's segments.
    rustix::fs::access(DEVICE, Access::READ_OK | Access::WRITE_OK).map_err(
        |error| match error {
            Errno::NOENT => format!("there is no {DEVICE}; load the module of openucx/xpmem"),
            _ => format!("cannot use {DEVICE}: {error}; give it mode 0666 with a udev rule"),
        },
    )?;
    // SAFETY: libxpmem runs no code as it loads, and the types are those of its header.
    let load = || unsafe {
        let library = Library::new(LIBRARY)?;
        Ok(Functions {
            make: *library.get(b"xpmem_make")?,
            get: *library.get(b"xpmem_get")?,
            release: *library.get(b"xpmem_release")?,
            attach: *library.get(b"xpmem_attach")?,
            detach: *library.get(b"xpmem_detach")?,
            _library: library,
        })
    };
    let explain = |error: libloading::Error| {
        format!("{error}; install libxpmem, or add its directory to LD_LIBRARY_PATH")
    };
    FUNCTIONS.get_or_init(|| load().map_err(explain)).as_ref().map_err(String::clone)
}

/// Checks that the module and its library are there. An error says how to get them.
pub(crate) fn probe() -> Result<(), String> {
    functions().map(drop)
}

/// Offers this process's memory to the other processes of its user, and returns the segment's id.
/// It is never taken back, since that would raise SIGBUS in a peer that is copying.
pub(crate) fn expose() -> Result<u64, String> {
    static SEGMENT: Mutex<Option<(Origin, u64)>> = Mutex::new(None);
    let functions = functions()?;
    let mut segment = SEGMENT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, id)) = segment.filter(|(origin, _)| !origin.is_ancestor()) {
        return Ok(id);
    }
    let refused = |error: io::Error| format!("the xpmem module refused this process: {error}");
    let origin = Origin::here().map_err(refused)?;
    let mode = ptr::without_provenance_mut(OWNER_ONLY);
    // SAFETY: this only records a range with the kernel. The greatest size stands for all memory.
    let id = unsafe { (functions.make)(ptr::null_mut(), usize::MAX, PERMIT_MODE, mode) };
    let id = u64::try_from(id).map_err(|_| refused(io::Error::last_os_error()))?;
    *segment = Some((origin, id));
    Ok(id)
}

/// A peer's memory. It costs nothing until it is first reached.
#[derive(Debug)]
pub(crate) struct View {
    /// Zero if the peer has not exposed itself.
    segment: u64,
    permit: Option<Permit>,
}

#[derive(Debug)]
struct Permit {
    functions: &'static Functions,
    id: i64,
    origin: Origin,
    /// Where each starts in the peer, and here. The last was used last.
    windows: Vec<(u64, usize)>,
}

impl View {
    pub(crate) fn new(segment: u64) -> Self {
        Self { segment, permit: None }
    }

    /// Where the peer's `address` is mapped until the next call, and how many of `len` bytes are.
    pub(crate) fn reach(&mut self, address: u64, len: usize) -> io::Result<(*mut u8, usize)> {
        let permit = match &mut self.permit {
            Some(permit) => permit,
            none => none.insert(Permit::get(self.segment)?),
        };
        let within = address as usize % WINDOW;
        let window = permit.window(address - within as u64)?;
        Ok((ptr::with_exposed_provenance_mut(window + within), len.min(WINDOW - within)))
    }
}

impl Permit {
    fn get(segment: u64) -> io::Result<Self> {
        let (functions, origin) = (functions().map_err(io::Error::other)?, Origin::here()?);
        if segment == 0 {
            return Err(io::Error::other("the peer has no xpmem; put it in its NEARWIRE_MOVERS"));
        }
        // SAFETY: the kernel checks every argument, and touches no memory.
        match unsafe { (functions.get)(segment as i64, READ_WRITE, PERMIT_MODE, ptr::null_mut()) } {
            -1 => Err(io::Error::last_os_error()),
            id => Ok(Self { functions, id, origin, windows: Vec::new() }),
        }
    }

    fn window(&mut self, start: u64) -> io::Result<usize> {
        let here = match self.windows.iter().rposition(|window| window.0 == start) {
            Some(at) => self.windows.remove(at).1,
            None => {
                if self.windows.len() == MOST_WINDOWS {
                    let oldest = ptr::with_exposed_provenance_mut(self.windows.remove(0).1);
                    // SAFETY: we attached it, and what `reach` returned for it has expired.
                    unsafe { (self.functions.detach)(oldest) };
                }
                // On x86-64 the last window, which may hold the stack, lacks its last page.
                let shorter = WINDOW - rustix::param::page_size();
                self.attach(start, WINDOW).or_else(|error| match error.raw_os_error() {
                    Some(libc::EINVAL) => self.attach(start, shorter),
                    _ => Err(error),
                })?
            }
        };
        self.windows.push((start, here));
        Ok(here)
    }

    fn attach(&self, start: u64, len: usize) -> io::Result<usize> {
        let place = XpmemAddr { permit: self.id, offset: start as libc::off_t };
        // SAFETY: the kernel picks a free address, so no mapping is replaced.
        match unsafe { (self.functions.attach)(place, len, ptr::null_mut()) }.expose_provenance() {
            usize::MAX => Err(io::Error::last_os_error()),
            here => Ok(here),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        // A forked child has neither the permit nor its windows.
        if !self.origin.is_ancestor() {
            // SAFETY: this detaches the windows, and what `reach` returned has expired.
            unsafe { (self.functions.release)(self.id) };
        }
    }
}
