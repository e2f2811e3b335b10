//! Shared memory that loom can watch.
//!
//! Plain reads and writes are tracked by cache line. The first word of a line is both plain bytes
//! and an atomic, as it is in a ring: payload written there is what a later load finds, and a plain
//! access that races with an atomic one panics.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fs::File,
    io,
    mem::ManuallyDrop,
    ops::Deref,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
    rc::Rc,
    slice,
    sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed},
};

use loom::{cell::UnsafeCell, sync::atomic::AtomicU64};

use super::LINE;

const WORD: usize = size_of::<u64>();

#[derive(Debug, Default)]
pub(crate) struct Word(AtomicU64);

impl Word {
    /// loom's swap always reads the newest value, but a real one may overtake a store that is not
    /// ordered before it. That can be played out when the swap changes nothing: it is then a load.
    pub(crate) fn swap(&self, new: u64, order: Ordering) -> u64 {
        let load = if matches!(order, Acquire | AcqRel) { Acquire } else { Relaxed };
        if matches!(order, Acquire | Relaxed) && self.0.load(load) == new {
            return new;
        }
        self.0.swap(new, order)
    }

    fn write_plainly(&self, value: u64) {
        // SAFETY: the atomic is only a handle to loom's state, and the copy is not dropped.
        let mut handle = ManuallyDrop::new(unsafe { (&raw const self.0).read() });
        handle.with_mut(|word| *word = value);
    }

    fn read_plainly(&self) -> u64 {
        // SAFETY: loom panics if a store races with this.
        unsafe { self.0.unsync_load() }
    }
}

impl Deref for Word {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        &self.0
    }
}

/// loom's objects, given their offsets on first use. They must all be made before the threads
/// start, and one for every offset would make each schedule many times slower.
#[derive(Debug)]
struct Pool<T> {
    objects: Vec<T>,
    offsets: RefCell<Vec<usize>>,
}

impl<T: Default> Pool<T> {
    fn new(count: usize) -> Self {
        Self { objects: (0..count).map(|_| T::default()).collect(), offsets: RefCell::default() }
    }

    fn at(&self, offset: usize) -> &T {
        let mut offsets = self.offsets.borrow_mut();
        let index = offsets.iter().position(|&known| known == offset).unwrap_or_else(|| {
            offsets.push(offset);
            offsets.len() - 1
        });
        self.objects.get(index).expect("the model touches more memory than its pool holds")
    }
}

#[derive(Debug)]
struct Memory {
    bytes: Vec<Cell<u8>>,
    words: Pool<Word>,
    lines: Pool<UnsafeCell<()>>,
}

thread_local! {
    /// Not loom's kind: all the threads of a model share it.
    static FILES: RefCell<HashMap<RawFd, Rc<Memory>>> = RefCell::default();
}

/// The descriptor is only a name for the memory.
pub(crate) fn create_file(_name: &str, len: u64) -> io::Result<OwnedFd> {
    let (file, len) = (File::open("/dev/null")?, len as usize);
    let lines = len.saturating_sub(super::FIRST_MARK) / LINE;
    let memory = Memory {
        bytes: vec![Cell::new(0); len],
        words: Pool::new(lines + 6),
        lines: Pool::new(lines),
    };
    FILES.with_borrow_mut(|files| files.insert(file.as_raw_fd(), Rc::new(memory)));
    Ok(file.into())
}

pub(crate) fn sealed_len(file: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(FILES.with_borrow(|files| files[&file.as_raw_fd()].bytes.len() as u64))
}

#[derive(Debug)]
pub(crate) struct Segment(Rc<Memory>);

impl Segment {
    pub(crate) fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        assert_eq!((offset, len as u64), (0, sealed_len(file)?));
        Ok(Self(FILES.with_borrow(|files| Rc::clone(&files[&file.as_raw_fd()]))))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.bytes.len()
    }

    pub(crate) fn at(&self, offset: usize, len: usize) -> *mut u8 {
        self.0.bytes[offset..offset + len].as_ptr().cast_mut().cast()
    }

    pub(crate) unsafe fn word_unchecked(&self, offset: usize) -> &Word {
        self.word(offset)
    }

    pub(crate) fn word(&self, offset: usize) -> &Word {
        assert!(offset.is_multiple_of(WORD) && offset < self.len());
        self.0.words.at(offset)
    }

    pub(crate) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        for line in lines(offset, len) {
            self.0.lines.at(line).with(|_| ());
            if line >= offset {
                let bytes = self.word(line).read_plainly().to_ne_bytes();
                self.first_word(line).iter().zip(bytes).for_each(|(cell, byte)| cell.set(byte));
            }
        }
        // SAFETY: the range is inside the memory, and loom has just found no writer.
        unsafe { slice::from_raw_parts(self.at(offset, len), len) }
    }

    pub(crate) unsafe fn fill(&self, offset: usize, len: usize, write: impl FnOnce(&mut [u8])) {
        lines(offset, len).for_each(|line| self.0.lines.at(line).with_mut(|_| ()));
        // SAFETY: the range is inside the memory, and loom has just found no other access.
        write(unsafe { slice::from_raw_parts_mut(self.at(offset, len), len) });
        for line in lines(offset, len).filter(|&line| line >= offset) {
            let bytes = self.first_word(line).each_ref().map(Cell::get);
            self.word(line).write_plainly(u64::from_ne_bytes(bytes));
        }
    }

    pub(crate) unsafe fn discard(&self, _: std::ops::Range<usize>) -> Option<usize> {
        None
    }

    fn first_word(&self, line: usize) -> &[Cell<u8>; WORD] {
        self.0.bytes[line..].first_chunk().unwrap()
    }
}

/// The offsets of the lines that a range touches.
fn lines(offset: usize, len: usize) -> impl Iterator<Item = usize> {
    (offset / LINE * LINE..offset + len).step_by(LINE)
}
