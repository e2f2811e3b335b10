//! Cross-memory attach: the kernel copies between two address spaces.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    io, ptr,
    sync::atomic::{Ordering::Acquire, fence},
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
    /// A read has found the guard, and the peer showed life after it.
    is_proven: bool,
}

/// No pid is freed and given out again this quickly.
const TRUSTED_FOR: Duration = Duration::from_micros(500);

impl Cma {
    pub(crate) fn new(pid: libc::pid_t, guard: Guard) -> Self {
        Self { pid, guard, checked: None, is_proven: false }
    }

    /// Reads `len` bytes, which must be under 2 GiB, from the peer's `address`. The guard costs the kernel a second walk
    /// of the peer's pages, so after the first it is left out for as long as the peer `shows_life`.
    ///
    /// # Safety
    /// `to` is valid for `len` bytes of writes.
    pub(crate) unsafe fn read(
        &mut self,
        address: u64,
        to: *mut u8,
        len: usize,
        shows_life: impl Fn() -> bool,
    ) -> io::Result<()> {
        if self.is_proven {
            let (local, remote) = (span(to.cast(), len), remote_span(address, len));
            // SAFETY: the kernel writes only to the local span, and checks the remote one.
            let moved = unsafe { libc::process_vm_readv(self.pid, &local, 1, &remote, 1, 0) };
            // Pairs with the kernel's atomic update of the lock, which comes before the pid or the memory changes.
            fence(Acquire);
            if shows_life() {
                return check_whole(moved, len);
            }
        }
        self.is_proven = false;
        // SAFETY: the caller's promise.
        unsafe { self.read_guarded(address, to, len) }?;
        self.is_proven = shows_life();
        Ok(())
    }

    unsafe fn read_guarded(&self, address: u64, to: *mut u8, len: usize) -> io::Result<()> {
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
            unsafe { self.read_guarded(0, ptr::null_mut(), 0) }?;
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
    unsafe { Cma::new(std::process::id() as _, guard).read_guarded(0, ptr::null_mut(), 0) }
        .map_err(|error| {
            format!("process_vm_readv fails: {error}; in a container, add CAP_SYS_PTRACE")
        })?;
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    #[test]
    fn the_guard_is_left_out_only_after_a_first_read_and_while_the_peer_shows_life() {
        let word = AtomicU64::new(0);
        let guard = Guard { address: word.as_ptr().expose_provenance() as u64, value: 7 };
        let mut cma = Cma::new(std::process::id() as _, guard);
        let mut reads = |value, shows_life| {
            word.store(value, Relaxed);
            // SAFETY: the byte is ours.
            unsafe { cma.read(guard.address, &mut 0, 1, || shows_life) }.is_ok()
        };
        assert!(!reads(0, true) && reads(7, true) && reads(0, true));
        assert!(!reads(0, false) && !reads(0, true));
    }
}
