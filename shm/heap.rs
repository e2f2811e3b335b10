//! Buffers that peers can map.
//!
//! The heap is one sparse file, which each peer is given once, in the handshake. A buffer is then
//! just an offset. The owner maps the file in arenas that never move; a peer has one mapping, which
//! it stretches as far as the offsets that it is sent.
//!
//! Each arena has one home among the NUMA nodes, so a page that is used again need never move.
//!
//! The first page is never allocated. It is the directory through which peers find gates.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    slice,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::Ordering::Release},
};

use rustc_hash::FxHashMap;
use rustix::fs::{FallocateFlags, fallocate};

use super::{
    LINE,
    alias::Alias,
    free_list::FreeList,
    gate::{self, Gate, GateSite},
    segment::{self, Segment},
};
use crate::numa::{Home, Place, Placer};

/// The length of the file. Only pages in use take memory.
const CAPACITY: u64 = 4 << 40;
/// The least size of an arena. Each is also as large as all before it in its home, so there
/// are few.
const FIRST_ARENA: u64 = 16 << 20;
const ARENAS: usize = 128;
/// Arenas start at multiples of this, and have a gap between them so that free runs never merge.
const ARENA_ALIGN: u64 = 2 << 20;
/// A freed block of this size or more goes back to the system.
const RETURN_FROM: u64 = 32 << 20;
const PAGE: u64 = 4096;
const PUNCH: FallocateFlags = FallocateFlags::PUNCH_HOLE.union(FallocateFlags::KEEP_SIZE);

#[derive(Debug)]
struct Arena {
    offset: u64,
    segment: Segment,
    home: Home,
}

#[derive(Debug, Default)]
struct Gates {
    /// How many blocks the directory lists.
    blocks: u8,
    unused: Vec<(Gate, GateSite)>,
}

#[derive(Debug)]
pub(crate) struct Heap {
    file: OwnedFd,
    capacity: u64,
    /// Filled in order, under the lock, and read without it.
    arenas: [OnceLock<Arena>; ARENAS],
    free: Mutex<FxHashMap<Home, FreeList>>,
    gates: Mutex<Gates>,
    placer: Option<Arc<Placer>>,
}

impl Heap {
    pub(crate) fn new(placer: Option<Arc<Placer>>) -> io::Result<Self> {
        let capacity = CAPACITY.min(segment::largest_file()).max(PAGE);
        let file = segment::create_file("nearwire-heap", capacity)?;
        Ok(Self {
            file,
            capacity,
            arenas: std::array::from_fn(|_| OnceLock::new()),
            free: Mutex::default(),
            gates: Mutex::default(),
            placer,
        })
    }

    /// Where a buffer for messages between these two belongs.
    pub(crate) fn home(&self, sender: Place, receiver: Place) -> Home {
        self.placer.as_ref().map(|placer| placer.policy.home(sender, receiver)).unwrap_or_default()
    }

    pub(crate) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The offset in the file of these `len` bytes, if they lie in the heap.
    pub(crate) fn offset_of(&self, address: usize, len: usize) -> Option<u64> {
        self.arenas().find_map(|arena| {
            let within = address.checked_sub(arena.segment.at(0, 0).addr())?;
            (within.checked_add(len)? <= arena.segment.len()).then(|| arena.offset + within as u64)
        })
    }

    pub(crate) fn allocate_at(self: &Arc<Self>, len: usize, home: Home) -> io::Result<Block> {
        let (start, offset, size) = self.take(len, home)?;
        Ok(Block {
            heap: Arc::clone(self),
            start,
            len,
            offset,
            size,
            home,
            reusable: true,
            _alias: None,
        })
    }

    /// Takes `len` bytes and zeroes them, which is the first touch of any new pages. Returns their
    /// address, their offset, and how many were taken with padding.
    fn take(&self, len: usize, home: Home) -> io::Result<(NonNull<u8>, u64, u64)> {
        let (start, offset, size) =
            self.reserve(len, if len as u64 >= PAGE { PAGE } else { LINE as u64 }, home)?;
        // SAFETY: the bytes are mapped, and have just left the free list.
        unsafe { start.write_bytes(0, len) };
        Ok((start, offset, size))
    }

    /// The same, but they hold anything.
    fn reserve(&self, len: usize, align: u64, home: Home) -> io::Result<(NonNull<u8>, u64, u64)> {
        check_fits_in_memory(len)?;
        let size = (len as u64).max(1).next_multiple_of(align);
        let mut lists = lock(&self.free);
        let free = lists.entry(home).or_default();
        let offset = loop {
            match free.take(size, align) {
                Some(offset) => break offset,
                None => self.add_arena(size, home, free)?,
            }
        };
        drop(lists);

        let arena = self.arenas().filter(|arena| arena.offset <= offset).last();
        let start = arena.map(|arena| arena.segment.at((offset - arena.offset) as usize, len));
        Ok((start.and_then(NonNull::new).expect("every free run lies in an arena"), offset, size))
    }

    /// Takes whole pages that hold `len` bytes, and that nothing will ever get again.
    pub(crate) fn allocate_for_good(self: &Arc<Self>, len: usize, home: Home) -> io::Result<Block> {
        let mut block = self.allocate_at(len.max(PAGE as usize), home)?;
        block.never_reuse();
        Ok(block)
    }

    /// Takes whole pages of zeros without touching them, and with an `address`, maps them there. They are
    /// never used again, until so much of the heap has gone that it could run out.
    ///
    /// # Safety
    /// Nothing uses the pages at `address`.
    pub(crate) unsafe fn allocate_untouched(
        self: &Arc<Self>,
        len: usize,
        home: Home,
        address: Option<usize>,
    ) -> io::Result<Block> {
        let (start, offset, size) = self.reserve(len, rustix::param::page_size() as u64, home)?;
        let (heap, reusable) = (Arc::clone(self), offset >= self.capacity / 4);
        let mut block = Block { heap, start, len, offset, size, home, reusable, _alias: None };
        fallocate(&self.file, PUNCH, offset, size)?;
        if let Some(address) = address {
            // SAFETY: the block's pages are mapped and shared, and the caller vouches for the address.
            let alias = unsafe { Alias::new(start.as_ptr(), len, Some(address)) }?;
            (block.start, block._alias) = (alias.start(), Some(alias));
        }
        Ok(block)
    }

    /// Takes a closed gate, which is valid for as long as the heap lives.
    pub(crate) fn take_gate(&self, home: Home) -> io::Result<(Gate, GateSite)> {
        let mut gates = lock(&self.gates);
        if gates.unused.is_empty() {
            self.add_gates(&mut gates, home)?;
        }
        Ok(gates.unused.pop().expect("a new block has gates"))
    }

    /// Takes back a gate that has been closed.
    pub(crate) fn return_gate(&self, gate: Gate, site: GateSite) {
        lock(&self.gates).unused.push((gate, site));
    }

    /// Adds a block of gates, which is never freed.
    fn add_gates(&self, gates: &mut Gates, home: Home) -> io::Result<()> {
        let (block, len) = (gates.blocks, gate::block_len(gates.blocks) as usize);
        let (start, offset, _) = self.take(len, home)?;
        for within in (0..len).step_by(Gate::LEN) {
            let site = GateSite::new(block, offset + within as u64);
            // SAFETY: the bytes are zero, aligned and part of the block, which no peer knows of yet.
            let gate = unsafe { Gate::at(start.add(within)) };
            // SAFETY: as above.
            unsafe { gate.initialise() };
            gates.unused.push((gate, site.expect("the heap fills up before the directory does")));
        }
        let first = self.arenas().next().expect("the block lies in an arena");
        // Release: pairs with the acquire of the entry in `Gate::find`.
        first.segment.word(usize::from(block) * 8).store(offset, Release);
        gates.blocks += 1;
        Ok(())
    }

    fn add_arena(&self, at_least: u64, home: Home, free: &mut FreeList) -> io::Result<()> {
        let end = self.arenas().last().map(|arena| arena.offset + arena.segment.len() as u64);
        let offset = end.map_or(0, |end| (end + 1).next_multiple_of(ARENA_ALIGN));
        let directory = if offset == 0 { PAGE } else { 0 };
        let at_least = at_least + directory;
        let before = self.arenas().filter(|it| it.home == home).map(|it| it.segment.len() as u64);
        let wanted = at_least.max(before.sum()).max(FIRST_ARENA).next_multiple_of(ARENA_ALIGN);
        let len = wanted.min(self.capacity.saturating_sub(offset));
        let slot = self.arenas.get(self.arenas().count()).filter(|_| len >= at_least);
        let Some(slot) = slot else {
            let cure = "the shared heap is full; free some buffers, or raise `ulimit -f`";
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, cure));
        };
        let segment = Segment::map(self.file(), offset, len as usize)?;
        if let Some(placer) = &self.placer {
            placer.place(segment.mapping(), home);
        }
        slot.get_or_init(|| Arena { offset, segment, home });
        free.give(offset + directory, len - directory);
        Ok(())
    }

    fn arenas(&self) -> impl Iterator<Item = &Arena> {
        self.arenas.iter().map_while(OnceLock::get)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The kernel does not count shared pages until they are touched, and then kills the process.
fn check_fits_in_memory(len: usize) -> io::Result<()> {
    if (len as u64) < RETURN_FROM {
        return Ok(());
    }
    let machine = rustix::system::sysinfo();
    let memory = (machine.totalram + machine.totalswap) as usize * machine.mem_unit as usize;
    if len > memory {
        let cause = format!("{len} bytes is more than this machine's memory of {memory} bytes");
        return Err(io::Error::new(io::ErrorKind::OutOfMemory, cause));
    }
    Ok(())
}

/// An allocation in the heap.
#[derive(Debug)]
pub(crate) struct Block {
    /// Keeps the arena mapped.
    heap: Arc<Heap>,
    start: NonNull<u8>,
    len: usize,
    offset: u64,
    size: u64,
    home: Home,
    reusable: bool,
    /// Where `start` points, unless that is into the arena.
    _alias: Option<Alias>,
}

// SAFETY: a block owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// For bytes that a peer may touch after the drop. Whole pages still go back to the system.
    pub(crate) fn never_reuse(&mut self) {
        self.reusable = false;
    }

    pub(crate) fn is_reusable(&self) -> bool {
        self.reusable
    }

    /// In the heap's file.
    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and ours. A peer touches them only while an operation
        // borrows them.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` makes the slice unique.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // The file is shared with the parent, which is still using these bytes.
        if self.heap.arenas().any(|arena| arena.segment.is_inherited()) {
            return;
        }
        if self.size >= if self.reusable { RETURN_FROM } else { PAGE } {
            // If this fails, the pages wait for the next allocation.
            let _ = fallocate(&self.heap.file, PUNCH, self.offset, self.size);
        }
        if self.reusable {
            lock(&self.heap.free).entry(self.home).or_default().give(self.offset, self.size);
        }
    }
}

/// A peer's heap, as we see it.
#[derive(Debug)]
pub(crate) struct HeapView(Segment);

impl HeapView {
    pub(crate) fn attach(file: BorrowedFd<'_>) -> io::Result<Self> {
        Segment::map(file, 0, PAGE as usize).map(Self)
    }

    /// The address of `len` bytes at `offset`, which is good until the next call.
    #[inline]
    pub(crate) fn reach(&mut self, offset: u64, len: usize) -> io::Result<*mut u8> {
        let end = (offset as usize).saturating_add(len);
        if end > self.0.len() {
            self.0.grow(end)?;
        }
        Ok(self.0.at(offset as usize, len))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_sees_blocks_of_every_arena() {
        let heap = Arc::new(Heap::new(None).unwrap());
        let mut view = HeapView::attach(heap.file()).unwrap();
        let mut blocks = Vec::new();
        for len in [1, 5000, 15 << 20, 3 << 20, 40 << 20] {
            let mut block = heap.allocate_at(len, Home::FirstTouch).unwrap();
            block.bytes_mut()[len - 1] = 7;
            let offset = heap.offset_of(block.bytes().as_ptr().addr(), len).unwrap();
            // SAFETY: `reach` has just mapped these bytes.
            assert_eq!(unsafe { *view.reach(offset, len).unwrap().add(len - 1) }, 7);
            blocks.push(block);
        }
        assert_eq!(heap.arenas().count(), 3);
        assert_eq!(heap.offset_of([0u8; 8].as_ptr().addr(), 8), None);
        assert!(view.reach(CAPACITY - 1, 2).is_err() && view.reach(u64::MAX, 2).is_err());
    }

    #[test]
    fn reused_memory_is_zero_and_large_blocks_go_back_to_the_system() {
        let heap = Arc::new(Heap::new(None).unwrap());
        let used = || rustix::fs::fstat(heap.file()).unwrap().st_blocks * 512;
        heap.allocate_at(100, Home::FirstTouch).unwrap().bytes_mut().fill(9);
        assert_eq!(heap.allocate_at(100, Home::FirstTouch).unwrap().bytes(), [0; 100]);
        let large = heap.allocate_at(RETURN_FROM as usize, Home::FirstTouch).unwrap();
        assert!(used() >= RETURN_FROM as i64);
        drop(large);
        assert!(used() <= 4 << 20);
    }

    #[test]
    fn a_peer_finds_each_open_gate_and_no_closed_one() {
        let heap = Arc::new(Heap::new(None).unwrap());
        let buffer = heap.allocate_at(PAGE as usize, Home::FirstTouch).unwrap();
        assert_eq!(buffer.offset, PAGE, "the directory comes first");
        let mut view = HeapView::attach(heap.file()).unwrap();
        let start = view.reach(0, FIRST_ARENA as usize).unwrap();
        for id in 1..100 {
            let (gate, site) = heap.take_gate(Home::FirstTouch).unwrap();
            let seal = gate::Seal { id: id.try_into().unwrap(), layout: [id; 3] };
            // SAFETY: the view maps the first arena, which holds all these gates.
            let is_found = || unsafe { Gate::find(start, site, &seal) }.is_some();
            gate.open(&seal);
            assert!(is_found());
            gate.close();
            assert!(!is_found());
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        let error = Arc::new(Heap::new(None).unwrap())
            .allocate_at(usize::MAX, Home::FirstTouch)
            .unwrap_err();
        assert!(error.to_string().contains("more than this machine's memory"));
    }
}
