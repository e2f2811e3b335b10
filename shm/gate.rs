//! What local peers consult before they touch a window: whether it is still there, whether its
//! owner wants to be woken, who may do its atomics, and the locks by which the owner knows that they have left.
//!
//! A gate lies in its owner's heap. It may serve one window after another, but is never anything
//! else, since a peer with an old key may look at it at any time.
//!
//! Safe code can forge a key, so a peer trusts nothing in it. Gates come in blocks, which the owner
//! lists in a directory at the start of its heap, where no buffer or window can lie. A peer checks
//! the key's gate against the directory, and the rest of the key against the gate.
#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    num::NonZeroU64,
    ptr::NonNull,
    sync::atomic::{
        AtomicU64,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        fence,
    },
};

use libc::pthread_mutex_t;

use super::LINE;

/// Names the window while it is open, and is zero otherwise.
const ID: usize = 0;
/// Set by an owner that is about to sleep.
const WATCHED: usize = 8;
/// The open window's [`Seal::layout`].
const LAYOUT: [usize; 3] = [16, 24, 32];
/// Who does the window's atomics. Whichever comes first decides, until the window closes.
const ATOMICS: usize = 40;
const UNDECIDED: u64 = 0;
/// Any CPU, with no lock.
const BY_CPUS: u64 = 1;
/// Only the owner, which has lent some words to a card.
const BY_OWNER: u64 = 2;
/// Two lines on, because cores fetch lines in pairs.
const LOCKS: usize = 2 * LINE;
/// How many peers may be inside at once.
const LOCK_COUNT: usize = 30;
const _: () = assert!(size_of::<pthread_mutex_t>() <= LINE);

/// The directory has a word for each block of gates: its offset in the heap, or zero if there is
/// no such block yet.
const DIRECTORY_ENTRIES: u8 = 32;

/// Where a gate lies, or where a key claims that one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GateSite {
    /// An index into the directory.
    block: u8,
    /// In the heap. It is a multiple of [`Gate::LEN`], as is each block's.
    offset: u64,
}

impl GateSite {
    /// `None` if no heap could have a gate there.
    pub(crate) fn new(block: u8, offset: u64) -> Option<Self> {
        let possible = block < DIRECTORY_ENTRIES && offset.is_multiple_of(Gate::LEN as u64);
        possible.then_some(Self { block, offset })
    }

    pub(crate) fn block(self) -> u8 {
        self.block
    }

    pub(crate) fn offset(self) -> u64 {
        self.offset
    }
}

/// The bytes in a block of gates. The first is a page, and each is twice as long as the last.
#[inline(always)]
pub(super) fn block_len(block: u8) -> u64 {
    (2 * Gate::LEN as u64) << block
}

/// What a gate holds while a window is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seal {
    /// No two windows of a heap ever have the same.
    pub(crate) id: NonZeroU64,
    /// All that a peer relies on when it touches the window.
    pub(crate) layout: [u64; 3],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate(NonNull<u8>);

// SAFETY: it is only atomics and process-shared mutexes.
unsafe impl Send for Gate {}
// SAFETY: as above.
unsafe impl Sync for Gate {}

/// Why a peer may not go in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shut {
    Closed,
    Crowded,
}

/// Keeps [`Gate::drain`] from returning.
#[derive(Debug)]
pub(crate) struct Pass(*mut pthread_mutex_t);

impl Gate {
    pub(crate) const LEN: usize = LOCKS + LOCK_COUNT * LINE;

    /// # Safety
    /// `start` is aligned to 8, and its [`LEN`](Self::LEN) bytes stay mapped while the gate or a
    /// pass is used.
    pub(super) unsafe fn at(start: NonNull<u8>) -> Self {
        Self(start)
    }

    /// For a peer: the gate at `site`, if there is one and it is open with exactly this seal.
    ///
    /// # Safety
    /// `heap` is the start of a heap. It stays mapped as far as the end of the directory, and of a
    /// gate at `site`, while the gate or a pass is used.
    #[inline(always)]
    pub(crate) unsafe fn find(heap: *mut u8, site: GateSite, seal: &Seal) -> Option<Self> {
        // SAFETY: the entry is in the directory, which is aligned and only accessed atomically.
        let entry = unsafe { AtomicU64::from_ptr(heap.cast::<u64>().add(site.block.into())) };
        // Acquire: pairs with the release in `Heap::add_gates`, so the block holds only gates.
        let start = entry.load(Acquire);
        (start != 0 && site.offset.wrapping_sub(start) < block_len(site.block)).then_some(())?;
        // SAFETY: the site is one of the block's gates, and the caller has mapped it.
        let gate = unsafe { Self::at(NonNull::new_unchecked(heap.add(site.offset as usize))) };
        // This is the reader of a seqlock, since the gate may pass to another window meanwhile.
        // Acquire: pairs with the release of the id in `open`, so no earlier layout is read.
        (gate.word(ID).load(Acquire) == seal.id.get()).then_some(())?;
        // Relaxed: if one of these is a later window's, then `was_open` fails.
        let matches = |n: usize| gate.word(LAYOUT[n]).load(Relaxed) == seal.layout[n];
        (matches(0) && matches(1) && matches(2) && gate.was_open(seal)).then_some(gate)
    }

    /// Makes the locks. They are robust, so the kernel frees those of a peer that dies inside.
    ///
    /// # Safety
    /// The bytes are zero, and nobody else knows of them yet.
    pub(super) unsafe fn initialise(self) {
        // SAFETY: the caller's promise.
        self.locks().for_each(|lock| _ = unsafe { initialise_robust(lock) });
    }

    /// For the owner, while the gate is closed.
    pub(crate) fn open(self, seal: &Seal) {
        // Relaxed, twice: the release of the id covers them.
        self.word(ATOMICS).store(UNDECIDED, Relaxed);
        self.word(WATCHED).store(0, Relaxed);
        for (offset, word) in LAYOUT.into_iter().zip(seal.layout) {
            // Release: pairs with the fence in `was_open`, so whoever reads this sees the last close.
            self.word(offset).store(word, Release);
        }
        // Release: pairs with the acquire of the id in `find`.
        self.word(ID).store(seal.id.get(), Release);
    }

    /// For the owner, who may then wipe the window.
    pub(crate) fn close(self) {
        self.word(ID).store(0, Relaxed);
        // Pairs with the fence in `was_open`. SeqCst, so that giving pages back cannot come first.
        fence(SeqCst);
    }

    /// For the owner, after `close`: returns once every peer with a pass has left or died.
    pub(crate) fn drain(self) {
        for lock in self.locks() {
            // SAFETY: the lock is initialised. Whoever takes it after us sees the gate closed.
            drop(Pass::new(lock, unsafe { libc::pthread_mutex_lock(lock) }));
        }
    }

    #[inline(always)]
    fn is_open(self, seal: &Seal) -> bool {
        // Relaxed: a peer that has heard of the closing is ordered after it by that news, and one
        // with a pass by the lock.
        self.word(ID).load(Relaxed) == seal.id.get()
    }

    /// True vouches for all that has been read from the window so far.
    #[inline(always)]
    pub(crate) fn was_open(self, seal: &Seal) -> bool {
        // Pairs with the fence in `close` and the releases in `open`, as the reader of a seqlock does.
        fence(Acquire);
        self.is_open(seal)
    }

    /// For a peer that is to touch memory which the owner will reuse. It never waits.
    pub(crate) fn enter(self, seal: &Seal) -> Result<Pass, Shut> {
        let check = || self.is_open(seal).then_some(()).ok_or(Shut::Closed);
        // First, so that a stream of stale accesses cannot keep the owner from a lock.
        check()?;
        // SAFETY: a gate's locks are initialised before anybody can find it.
        let take = |lock| Pass::new(lock, unsafe { libc::pthread_mutex_trylock(lock) });
        let pass = self.locks().find_map(take).ok_or(Shut::Crowded)?;
        check().map(|()| pass)
    }

    /// Whether any CPU may do the window's atomics. If so, no word of it is ever lent to a card.
    #[inline(always)]
    pub(crate) fn claim_for_cpus(self) -> bool {
        // Relaxed: as in `decide`.
        self.word(ATOMICS).load(Relaxed) == BY_CPUS || self.decide(BY_CPUS)
    }

    /// For the owner: whether words may be lent to a card. If so, all other atomics come to the owner.
    pub(crate) fn claim_for_owner(self) -> bool {
        self.decide(BY_OWNER)
    }

    #[cold]
    fn decide(self, way: u64) -> bool {
        // Relaxed: the word changes once, so all agree on it, and it guards nothing that came before.
        let found = self.word(ATOMICS).compare_exchange(UNDECIDED, way, Relaxed, Relaxed);
        found.err().is_none_or(|found| found == way)
    }

    /// For the owner: asks to be told of the next atomic. Look at the word again before sleeping.
    pub(crate) fn watch(self) {
        self.word(WATCHED).store(1, SeqCst);
        // Pairs with the peer's SeqCst atomic and its load in `take_watch`: one sees the other.
        fence(SeqCst);
    }

    /// For a peer that has just done an atomic. True if it must wake the owner.
    #[inline(always)]
    pub(crate) fn take_watch(self) -> bool {
        // SeqCst: pairs with `watch`. The swap only picks one of several peers.
        self.word(WATCHED).load(SeqCst) != 0 && self.word(WATCHED).swap(0, SeqCst) != 0
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: by `at`, the word is aligned and mapped.
        unsafe { AtomicU64::from_ptr(self.0.as_ptr().add(offset).cast()) }
    }

    fn locks(self) -> impl Iterator<Item = *mut pthread_mutex_t> {
        (0..LOCK_COUNT).map(move |n| self.0.as_ptr().wrapping_add(LOCKS + n * LINE).cast())
    }
}

/// Makes a lock that processes share, and that the kernel marks when its holder ends. False if it could not.
///
/// # Safety
/// Nobody else uses it yet.
pub(super) unsafe fn initialise_robust(lock: *mut pthread_mutex_t) -> bool {
    let mut attributes = MaybeUninit::uninit();
    let attributes = attributes.as_mut_ptr();
    // SAFETY: the attributes are initialised first, and the lock is ours alone.
    unsafe {
        libc::pthread_mutexattr_init(attributes);
        libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
        libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
        let status = libc::pthread_mutex_init(lock, attributes);
        libc::pthread_mutexattr_destroy(attributes);
        status == 0
    }
}

impl Pass {
    /// `status` is what came of locking.
    fn new(lock: *mut pthread_mutex_t, status: i32) -> Option<Self> {
        if status == libc::EOWNERDEAD {
            // SAFETY: we hold the lock, and it guards no state that a death could have torn.
            unsafe { libc::pthread_mutex_consistent(lock) };
        }
        matches!(status, 0 | libc::EOWNERDEAD).then(|| Self(lock))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        // SAFETY: this thread holds the lock, since a pass is not `Send`.
        unsafe { libc::pthread_mutex_unlock(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread, time::Duration};

    use super::*;

    fn seal(id: u64) -> Seal {
        Seal { id: id.try_into().unwrap(), layout: [0; 3] }
    }

    fn with_open_gate(test: impl FnOnce(Gate)) {
        let mut words = vec![0u64; Gate::LEN / 8];
        // SAFETY: the words are zero, ours, and outlive the test.
        let gate = unsafe { Gate::at(NonNull::from(&mut words[..]).cast()) };
        // SAFETY: as above.
        unsafe { gate.initialise() };
        gate.open(&seal(7));
        test(gate);
    }

    #[test]
    fn draining_waits_for_a_peer_inside_and_then_admits_nobody() {
        with_open_gate(|gate| {
            let pass = gate.enter(&seal(7)).unwrap();
            let (drained, hear) = mpsc::channel();
            let owner = thread::spawn(move || {
                gate.close();
                gate.drain();
                drained.send(()).unwrap();
            });
            assert!(hear.recv_timeout(Duration::from_millis(30)).is_err());
            drop(pass);
            owner.join().unwrap();
            assert_eq!(gate.enter(&seal(7)).unwrap_err(), Shut::Closed);
        });
    }

    #[test]
    fn peers_that_die_inside_hold_nothing_up() {
        with_open_gate(|gate| {
            let die_inside = move || {
                (0..LOCK_COUNT).for_each(|_| std::mem::forget(gate.enter(&seal(7)).unwrap()));
                assert_eq!(gate.enter(&seal(7)).unwrap_err(), Shut::Crowded);
            };
            thread::spawn(die_inside).join().unwrap();
            gate.close();
            gate.drain();
            gate.open(&seal(9));
            assert_eq!(gate.enter(&seal(7)).unwrap_err(), Shut::Closed);
            let passes: Result<Vec<_>, _> = (0..LOCK_COUNT).map(|_| gate.enter(&seal(9))).collect();
            assert!(passes.is_ok());
        });
    }
}
