//! Cross-memory attach: the kernel copies between two address spaces.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io, ptr,
    time::{Duration, Instant},
};

use libc::iovec;
use rustix::thread::{CapabilitySet, capabilities};

/// A random word at a known address. A process that holds it is the peer, and not a stranger that
/// has the same pid in another namespace, or has inherited the number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Guard {
    pub(crate) address: u64,
    pub(crate) value: u64,
}

#[derive(Debug)]
pub(crate) struct Cma {
    /// In our namespace. Zero if the peer cannot be seen from it.
    pid: libc::pid_t,
    guard: Guard,
    /// When a write last checked the guard.
    checked: Option<Instant>,
}

/// No pid is freed and given out again this quickly.
const TRUSTED_FOR: Duration = Duration::from_micros(500);

impl Cma {
    pub(crate) fn new(pid: libc::pid_t, guard: Guard) -> Self {
        Self { pid, guard, checked: None }
    }

    /// Reads `len` bytes, which must be under 2 GiB, from the peer's `address`.
    ///
    /// # Safety
    /// `to` is valid for `len` bytes of writes.
    pub(crate) unsafe fn read(&self, address: u64, to: *mut u8, len: usize) -> io::Result<()> {
        if self.pid == 0 {
            return Err(io::Error::other("the peer is in another PID namespace"));
        }
        let mut seen = 0u64;
        let local = [span((&raw mut seen).cast(), 8), span(to.cast(), len)];
        let remote = [remote_span(self.guard.address, 8), remote_span(address, len)];
        // SAFETY: the kernel writes only to the local spans, and checks the remote ones.
        let moved =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        check_whole(moved, 8 + len)?;
        if seen != self.guard.value {
            return Err(io::Error::other("the peer's pid now names another process"));
        }
        Ok(())
    }

    /// Writes `len` bytes, which must be under 2 GiB, to an `address` that the peer has lent us.
    ///
    /// # Safety
    /// `from` is valid for `len` bytes of reads.
    pub(crate) unsafe fn write(
        &mut self,
        from: *const u8,
        address: u64,
        len: usize,
    ) -> io::Result<()> {
        // One call cannot both read and write, so the guard takes its own.
        let now = Instant::now();
        if self.checked.is_none_or(|checked| now - checked > TRUSTED_FOR) {
            // SAFETY: nothing is written through the pointer.
            unsafe { self.read(0, ptr::null_mut(), 0) }?;
            self.checked = Some(now);
        }
        let (local, remote) = (span(from.cast_mut().cast(), len), remote_span(address, len));
        // SAFETY: the kernel only reads the local span, and checks the remote one.
        check_whole(unsafe { libc::process_vm_writev(self.pid, &local, 1, &remote, 1, 0) }, len)
    }
}

/// Checks what would keep sibling processes from reading each other. An error says what to change.
pub(crate) fn probe() -> Result<(), String> {
    let value = 1u64;
    let guard = Guard { address: (&raw const value).expose_provenance() as u64, value };
    // SAFETY: nothing is written through the pointer.
    unsafe { Cma::new(std::process::id() as _, guard).read(0, ptr::null_mut(), 0) }.map_err(
        |error| format!("process_vm_readv fails: {error}; in a container, add CAP_SYS_PTRACE"),
    )?;
    let privileged =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    match scope.trim() {
        "1" if !privileged && super::yama::ptracer().is_none() => {
            Err("Yama's ptrace_scope is 1, so only the ranks of one launcher have it; for other \
             processes, run `sysctl kernel.yama.ptrace_scope=0` as root"
                .into())
        }
        "2" if !privileged => {
            Err("Yama's ptrace_scope is 2; run `sysctl kernel.yama.ptrace_scope=1` as root".into())
        }
        "3" => Err("Yama's ptrace_scope is 3; boot with kernel.yama.ptrace_scope=0".into()),
        _ => Ok(()),
    }
}

fn span(iov_base: *mut c_void, iov_len: usize) -> iovec {
    iovec { iov_base, iov_len }
}

fn remote_span(address: u64, len: usize) -> iovec {
    span(ptr::without_provenance_mut(address as usize), len)
}

fn check_whole(moved: isize, wanted: usize) -> io::Result<()> {
    match usize::try_from(moved) {
        Err(_) => Err(io::Error::last_os_error()),
        Ok(moved) if moved < wanted => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Ok(_) => Ok(()),
    }
}
