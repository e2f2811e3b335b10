//! The ways in which an address gets other pages. The guest's tests use them too.
#![allow(unsafe_code)]

use std::{ffi::c_void, io::Error, ops::Range, ptr, slice};

use libc::{MAP_FIXED, MAP_FIXED_NOREPLACE, MREMAP_FIXED, MREMAP_MAYMOVE};
use rustix::param::page_size;

const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
/// For this much, malloc makes a mapping, and `free` unmaps it.
const ALWAYS_MAPPED: usize = 64 << 20;

// The C library's own, since a sanitizer's `free` keeps the pages.
unsafe extern "C" {
    fn __libc_malloc(len: usize) -> *mut c_void;
    fn __libc_free(start: *mut c_void);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Free,
    Munmap,
    MunmapLastPage,
    SystemCall,
    MapOver,
    MoveAway,
    MovePagesAway,
    MoveOver,
    ShrinkAndGrow,
    DontNeed,
    LazyFree,
    Brk,
    AttachOver,
    AttachAndDetach,
}

impl Way {
    pub const ALL: [Self; 14] = [
        Self::Free,
        Self::Munmap,
        Self::MunmapLastPage,
        Self::SystemCall,
        Self::MapOver,
        Self::MoveAway,
        Self::MovePagesAway,
        Self::MoveOver,
        Self::ShrinkAndGrow,
        Self::DontNeed,
        Self::LazyFree,
        Self::Brk,
        Self::AttachOver,
        Self::AttachAndDetach,
    ];

    /// Memory that can go this way. `len` is a whole number of pages.
    pub fn allocate(self, len: usize) -> Pages {
        // SAFETY: each call only gives new memory. Tests run on a thread whose malloc does not use brk.
        let start = unsafe {
            match self {
                Self::Free => __libc_malloc(ALWAYS_MAPPED),
                Self::Brk => {
                    let start = checked(libc::sbrk((len + page_size()) as isize));
                    start.map_addr(|it| it.next_multiple_of(page_size()))
                }
                _ => return Pages::new(len),
            }
        };
        Pages { start, len }
    }

    /// Takes away some or all of what [`allocate`](Self::allocate) gave, and puts new pages there.
    pub fn replace(self, pages: &mut Pages) {
        let Pages { start, len } = *pages;
        let (null, page) = (ptr::null_mut(), page_size());
        // SAFETY: the pages are the caller's alone, and are readable and writable again at the end.
        unsafe {
            let attach = || {
                let id = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
                checked(libc::shmat(id, start, libc::SHM_REMAP));
                libc::shmctl(id, libc::IPC_RMID, ptr::null_mut());
            };
            let move_to = |from, to: *mut c_void, flags| {
                checked(libc::mremap(from, len, len, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to));
            };
            match self {
                Self::Free => {
                    __libc_free(start);
                    let first = start.map_addr(|it| it / page * page);
                    map(first, len + page, MAP_FIXED_NOREPLACE);
                }
                Self::Munmap | Self::MunmapLastPage => {
                    let kept = if self == Self::Munmap { 0 } else { len - page };
                    assert_eq!(libc::munmap(start.byte_add(kept), len - kept), 0);
                    map(start.byte_add(kept), len - kept, MAP_FIXED_NOREPLACE);
                }
                Self::SystemCall => {
                    assert_eq!(libc::syscall(libc::SYS_munmap, start, len), 0);
                    map(start, len, MAP_FIXED_NOREPLACE);
                }
                Self::MapOver => _ = map(start, len, MAP_FIXED),
                Self::MoveAway => {
                    move_to(start, map(null, len, 0), 0);
                    map(start, len, MAP_FIXED_NOREPLACE);
                }
                Self::MovePagesAway => move_to(start, map(null, len, 0), libc::MREMAP_DONTUNMAP),
                Self::MoveOver => move_to(map(null, len, 0), start, 0),
                Self::ShrinkAndGrow => {
                    checked(libc::mremap(start, len, page, 0));
                    checked(libc::mremap(start, page, len, 0));
                }
                Self::DontNeed => assert_eq!(libc::madvise(start, len, libc::MADV_DONTNEED), 0),
                Self::LazyFree => {
                    assert_eq!(libc::madvise(start, len, libc::MADV_FREE), 0);
                    assert_eq!(libc::madvise(start, len, libc::MADV_PAGEOUT), 0);
                }
                Self::Brk => {
                    checked(libc::sbrk(-(len as isize)));
                    checked(libc::sbrk(len as isize));
                }
                Self::AttachOver => attach(),
                Self::AttachAndDetach => {
                    attach();
                    assert_eq!(libc::shmdt(start), 0);
                    map(start, len, MAP_FIXED_NOREPLACE);
                }
            }
        }
    }
}

/// Readable and writable memory, which is never given back.
#[derive(Debug)]
pub struct Pages {
    start: *mut c_void,
    len: usize,
}

impl Pages {
    /// A mapping that no other is merged with, between two pages that cannot be used.
    pub fn new(len: usize) -> Self {
        let page = page_size();
        // SAFETY: it replaces only the middle of a new mapping.
        unsafe {
            let room = libc::mmap(ptr::null_mut(), len + 2 * page, 0, ANONYMOUS, -1, 0);
            Self { start: map(checked(room).byte_add(page), len, MAP_FIXED), len }
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.expose_provenance()..self.start.addr() + self.len
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are mapped, and ours alone.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

/// # Safety
/// Nothing uses what `MAP_FIXED` replaces.
unsafe fn map(at: *mut c_void, len: usize, flags: i32) -> *mut c_void {
    // SAFETY: the caller's promise.
    checked(unsafe { libc::mmap(at, len, READ_WRITE, ANONYMOUS | flags, -1, 0) })
}

#[track_caller]
fn checked(address: *mut c_void) -> *mut c_void {
    assert_ne!(address, libc::MAP_FAILED, "{}", Error::last_os_error());
    address
}
