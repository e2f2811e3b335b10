//! The kernel's reports of pages that leave the address space.
//!
//! Mappings are registered in write-protect mode, but no page is ever protected, so there are no
//! fault events. A thread that unmaps, moves or discards their pages waits until its event is read.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::{AsRawFd, OwnedFd},
    sync::atomic::{Ordering::SeqCst, fence},
};

use linux_raw_sys::{general as abi, ioctl as opcode};
use memmap2::MmapMut;
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::fstat,
    io::Errno,
    ioctl::{Opcode, Updater, ioctl},
    mm::{UserfaultfdFlags, userfaultfd},
    param::page_size,
};

const EVENTS: u32 =
    abi::UFFD_FEATURE_EVENT_UNMAP | abi::UFFD_FEATURE_EVENT_REMAP | abi::UFFD_FEATURE_EVENT_REMOVE;
/// Asked for only because it came with Linux 5.19. Before that, a write after `mprotect` could
/// replace a pinned page with a copy, and there is no event for that.
const SINCE_5_19: u32 = abi::UFFD_FEATURE_WP_HUGETLBFS_SHMEM;

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Probe {
    /// They lie in one registered mapping, and every event so far has been read.
    Watched,
    Unwatched,
    /// Some thread, for any address, has an event that may not have been read.
    EventPending,
    /// The program has closed the descriptor.
    Closed,
}

#[derive(Debug)]
pub(super) struct Userfaultfd {
    descriptor: OwnedFd,
    /// Each userfaultfd has its own device and inode, which tell it from a later file of the same number.
    identity: (u64, u64),
}

impl Userfaultfd {
    /// Fails unless the kernel does all that the cache relies on.
    pub(super) fn open() -> io::Result<Self> {
        // Leaving out the kernel's own faults is what makes the call unprivileged.
        let flags = UserfaultfdFlags::from_bits_retain(abi::UFFD_USER_MODE_ONLY)
            | UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK;
        let explain = |errno| match errno {
            Errno::INVAL => too_old(),
            _ => io::Error::other(format!(
                "userfaultfd: {}; a container's seccomp profile must allow that call",
                io::Error::from(errno)
            )),
        };
        // SAFETY: no method of this type changes a page or holds up a fault.
        let descriptor = unsafe { userfaultfd(flags) }.map_err(explain)?;
        let this = Self { identity: identity(&descriptor)?, descriptor };
        let features = (EVENTS | abi::UFFD_FEATURE_PAGEFAULT_FLAG_WP | SINCE_5_19).into();
        let mut api = abi::uffdio_api { api: abi::UFFD_API.into(), features, ioctls: 0 };
        // SAFETY: the struct is the opcode's.
        unsafe { this.control::<{ opcode::UFFDIO_API as Opcode }, _>(&mut api) }
            .map_err(explain)?;
        // Some kernels clear a feature that they lack, and do not fail.
        (api.features & features == features && this.probes_work()?)
            .then_some(this)
            .ok_or_else(too_old)
    }

    /// Tries [`probe`](Self::probe) on a page of our own, since it reads meaning into error numbers.
    fn probes_work(&self) -> io::Result<bool> {
        let page = MmapMut::map_anon(page_size())?;
        let pages = page.as_ptr().addr()..page.as_ptr().addr() + page.len();
        let before = self.probe(&pages);
        self.register(&pages)?;
        let after = self.probe(&pages);
        // SAFETY: the struct is the opcode's, and the page is ours.
        let unregistered = unsafe {
            self.control::<{ opcode::UFFDIO_UNREGISTER as Opcode }, _>(&mut range(&pages))
        };
        // Nobody reads events yet, so unmapping a page that is still registered would never return.
        unregistered.inspect_err(|_| std::mem::forget(page))?;
        Ok((before, after) == (Probe::Unwatched, Probe::Watched))
    }

    /// Asks for the events of a mapping. It fails if another userfaultfd has any of it.
    pub(super) fn register(&self, mapping: &Range<usize>) -> io::Result<()> {
        let mode = abi::UFFDIO_REGISTER_MODE_WP.into();
        let mut request = abi::uffdio_register { range: range(mapping), mode, ioctls: 0 };
        // SAFETY: the struct is the opcode's, and this mode changes no page.
        Ok(unsafe { self.control::<{ opcode::UFFDIO_REGISTER as Opcode }, _>(&mut request) }?)
    }

    /// For pages of private anonymous memory.
    ///
    /// `UFFDIO_CONTINUE` checks for pending events, then looks the mapping up, and only then refuses
    /// anonymous memory. So it takes the same time for any length. `UFFDIO_WRITEPROTECT` gives the
    /// same answers, but rewrites every page table entry.
    pub(super) fn probe(&self, pages: &Range<usize>) -> Probe {
        if identity(&self.descriptor) != Ok(self.identity) {
            return Probe::Closed;
        }
        let mut request = abi::uffdio_continue { range: range(pages), mode: 0, mapped: 0 };
        // SAFETY: the struct is the opcode's, and the call changes no byte of any memory.
        let answer =
            unsafe { self.control::<{ opcode::UFFDIO_CONTINUE as Opcode }, _>(&mut request) };
        // Pairs with the fence in `Journal::record`, through the kernel's count of pending events.
        fence(SeqCst);
        match answer {
            Err(Errno::INVAL) => Probe::Watched,
            Err(Errno::AGAIN) => Probe::EventPending,
            _ => Probe::Unwatched,
        }
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        _ = poll(&mut [PollFd::new(&self.descriptor, PollFlags::IN)], None);
    }

    /// Reads an event, which lets its thread go on. Gives the addresses that it is about, of which a
    /// move has two ranges. It neither blocks nor allocates.
    pub(super) fn read(&self) -> [Option<Range<usize>>; 2] {
        let mut bytes = [0u8; size_of::<abi::uffd_msg>()];
        if rustix::io::read(&self.descriptor, &mut bytes) != Ok(bytes.len()) {
            return [None, None];
        }
        // SAFETY: the struct and every member of its union are plain integers.
        let (event, moved, removed) = unsafe {
            let message = bytes.as_ptr().cast::<abi::uffd_msg>().read_unaligned();
            (message.event, message.arg.remap, message.arg.remove)
        };
        let at = |start: u64| Some(start as usize..(start + moved.len) as usize);
        match event.into() {
            abi::UFFD_EVENT_REMAP => [at(moved.from), at(moved.to)],
            _ => [Some(removed.start as usize..removed.end as usize), None],
        }
    }

    /// Gives the calling thread a descriptor table of its own, with nothing else in it. Whatever the
    /// program then closes or opens, that thread goes on reading this file, and never another.
    ///
    /// # Safety
    /// The thread must use no other descriptor from here on.
    pub(super) unsafe fn isolate_thread(&self) -> io::Result<()> {
        let close = |first: u32, last: u32| {
            // SAFETY: only this thread's copies are closed, and by the caller's promise it needs none.
            match unsafe {
                libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
            } {
                0 => Ok(()),
                _ => Err(io::Error::last_os_error()),
            }
        };
        let ours = self.descriptor.as_raw_fd() as u32;
        close(ours + 1, u32::MAX)?;
        ours.checked_sub(1).map_or(Ok(()), |last| close(0, last))
    }

    /// # Safety
    /// `T` is the struct of the opcode, and the request breaks no invariant of the memory that it names.
    unsafe fn control<const OPCODE: Opcode, T>(&self, request: &mut T) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        unsafe { ioctl(&self.descriptor, Updater::<OPCODE, T>::new(request)) }
    }
}

#[allow(clippy::useless_conversion, reason = "the fields' types depend on the architecture")]
fn identity(descriptor: &OwnedFd) -> Result<(u64, u64), Errno> {
    fstat(descriptor).map(|status| (status.st_dev.into(), status.st_ino.into()))
}

fn range(pages: &Range<usize>) -> abi::uffdio_range {
    abi::uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

fn too_old() -> io::Error {
    io::Error::other("it needs userfaultfd's write-protect mode as of Linux 5.19, or 6.10 on Arm")
}
