//! Loads, stores and atomics on a window's bytes, which others may be touching at the same time.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, SeqCst},
        compiler_fence,
    },
};

use crate::{
    error::WindowError,
    protocol::rma::{Action, Operator, Update, Width},
    shm::{
        copy::{Stores, copy_racy, move_racy},
        racy,
    },
};

/// Whether `action` at `offset` suits a window of `len` bytes at `address`.
#[inline(always)]
pub(super) fn check(
    address: u64,
    len: u64,
    offset: u64,
    action: Action,
) -> Result<(), WindowError> {
    let size = action.len() as u64;
    if offset.checked_add(size).is_none_or(|end| end > len) {
        return Err(WindowError::OutOfBounds);
    }
    let aligned = action.is_copy() || (address + offset) & (size - 1) == 0;
    if aligned { Ok(()) } else { Err(WindowError::Misaligned) }
}

/// Does `action` at `at` in a window, with the start of `buffer`. Returns an atomic's old value.
///
/// # Safety
/// Both are valid for the action and do not overlap, and for an atomic `at` is aligned. For a 4-byte
/// atomic, no other thread is using this mapping of the word.
#[inline(always)]
pub(super) unsafe fn perform(at: *mut u8, action: Action, buffer: *mut u8, stores: Stores) -> u64 {
    let is_word = action.len() == 8 && at.cast::<u64>().is_aligned();
    // SAFETY: the caller's promise.
    unsafe {
        match action {
            // A general copy may store a byte twice, and undo the answer of a peer that polls it.
            // Relaxed, twice: a put or a get is ordered by a fence, a flush or a signal.
            Action::Put(_) if is_word => {
                AtomicU64::from_ptr(at.cast())
                    .store(buffer.cast::<u64>().read_unaligned(), Relaxed);
            }
            Action::Get(_) if is_word => {
                buffer.cast::<u64>().write_unaligned(AtomicU64::from_ptr(at.cast()).load(Relaxed));
            }
            Action::Put(len) => copy_racy(buffer, at, len, stores),
            Action::Get(len) => copy_racy(at, buffer, len, stores),
            Action::Atomic(change) | Action::Fetch(change) | Action::Signal(change) => {
                return update(at, change);
            }
        }
    }
    // The compiler must not merge this with the next access, as it may where nobody else is looking.
    compiler_fence(SeqCst);
    0
}

#[inline(always)]
unsafe fn update(at: *mut u8, Update { operator, width, operand, expected }: Update) -> u64 {
    macro_rules! apply {
        ($atomic:ty) => {{
            // SAFETY: the promise of `perform`'s caller.
            let word = unsafe { <$atomic>::from_ptr(at.cast()) };
            // SeqCst: publishes earlier puts to `load` and to other atomics, and pairs with
            // `Gate::watch`.
            match operator {
                Operator::Add => word.fetch_add(operand as _, SeqCst),
                Operator::And => word.fetch_and(operand as _, SeqCst),
                // A read, which must work on read-only memory.
                Operator::Or if operand == 0 => word.load(SeqCst),
                Operator::Or => word.fetch_or(operand as _, SeqCst),
                Operator::Xor => word.fetch_xor(operand as _, SeqCst),
                Operator::Swap => word.swap(operand as _, SeqCst),
                Operator::CompareSwap => word
                    .compare_exchange(expected as _, operand as _, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            }
        }};
    }
    match width {
        Width::Four => apply!(AtomicU32).into(),
        Width::Eight => apply!(AtomicU64),
    }
}

/// A 4-byte atomic that may race with accesses of any width.
///
/// # Safety
/// The word is aligned, and valid for the update.
unsafe fn update_racy(at: *mut u32, update: Update) -> u32 {
    // SAFETY: the caller's promise. Both this and the swap are SeqCst, for the reasons in `update`.
    let mut old = unsafe { racy::load_u32(at) };
    loop {
        let is_read = match update.operator {
            Operator::Or => update.operand as u32 == 0,
            Operator::CompareSwap => old != update.expected as u32,
            _ => false,
        };
        if is_read {
            return old;
        }
        // SAFETY: the caller's promise.
        match unsafe { racy::compare_swap_u32(at, old, updated(old.into(), update) as u32) } {
            found if found == old => return old,
            found => old = found,
        }
    }
}

/// What an update makes of a word, before that is cut to its width.
pub(super) fn updated(old: u64, Update { operator, width, operand, expected }: Update) -> u64 {
    let expected = if width == Width::Four { (expected as u32).into() } else { expected };
    match operator {
        Operator::Add => old.wrapping_add(operand),
        Operator::And => old & operand,
        Operator::Or => old | operand,
        Operator::Xor => old ^ operand,
        Operator::CompareSwap if old != expected => old,
        Operator::Swap | Operator::CompareSwap => operand,
    }
}

/// A window's bytes, as its own process sees them. Any accesses through it may race: see [`racy`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct WindowMemory(*mut [u8]);

// SAFETY: `new` makes the caller vouch for the bytes, and no access to them is a data race.
unsafe impl Send for WindowMemory {}
// SAFETY: as above.
unsafe impl Sync for WindowMemory {}

impl WindowMemory {
    /// # Safety
    /// The bytes are valid for reads and writes for as long as any copy of this is used.
    pub(crate) unsafe fn new(bytes: *mut [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn bytes(self) -> *mut [u8] {
        self.0
    }

    pub(super) fn addresses(self) -> Range<usize> {
        self.0.addr()..self.0.addr() + self.0.len()
    }

    #[inline]
    pub(crate) fn write(self, offset: u64, bytes: &[u8]) -> Result<(), WindowError> {
        // SAFETY: a put only reads its buffer.
        unsafe { self.perform(offset, Action::Put(bytes.len()), bytes.as_ptr().cast_mut()) }
            .map(drop)
    }

    #[inline]
    pub(crate) fn read(self, offset: u64, buffer: &mut [u8]) -> Result<(), WindowError> {
        // SAFETY: the buffer is ours to write.
        unsafe { self.perform(offset, Action::Get(buffer.len()), buffer.as_mut_ptr()) }.map(drop)
    }

    #[inline]
    pub(crate) fn update(self, offset: u64, update: Update) -> Result<u64, WindowError> {
        // SAFETY: an atomic has no buffer.
        unsafe { self.perform(offset, Action::Fetch(update), ptr::null_mut()) }
    }

    #[inline]
    pub(crate) fn load(self, offset: u64, width: Width) -> Result<u64, WindowError> {
        let update = Update { operator: Operator::Or, width, operand: 0, expected: 0 };
        let at = self.locate(offset, Action::Fetch(update))?;
        // SAFETY: the word is inside and aligned. Acquire: pairs with a peer's atomic or fence.
        Ok(unsafe {
            match width {
                Width::Four => racy::load_u32(at.cast()).into(),
                Width::Eight => AtomicU64::from_ptr(at.cast()).load(Acquire),
            }
        })
    }

    /// # Safety
    /// `buffer` is valid for the action.
    #[inline(always)]
    pub(super) unsafe fn perform(
        self,
        offset: u64,
        action: Action,
        buffer: *mut u8,
    ) -> Result<u64, WindowError> {
        let at = self.locate(offset, action)?;
        // SAFETY: `at` has been checked, and the caller vouches for the buffer.
        unsafe {
            match action {
                // A worker may copy from one part of its own window to another.
                Action::Put(len) if at.addr().abs_diff(buffer.addr()) < len => {
                    move_racy(buffer, at, len);
                }
                Action::Get(len) if at.addr().abs_diff(buffer.addr()) < len => {
                    move_racy(at, buffer, len);
                }
                Action::Atomic(change) | Action::Fetch(change) | Action::Signal(change)
                    if change.width == Width::Four =>
                {
                    return Ok(update_racy(at.cast(), change).into());
                }
                _ => return Ok(perform(at, action, buffer, Stores::for_message(action.len()))),
            }
        }
        Ok(0)
    }

    #[inline(always)]
    pub(super) fn locate(self, offset: u64, action: Action) -> Result<*mut u8, WindowError> {
        check(self.0.addr() as u64, self.0.len() as u64, offset, action)?;
        Ok(self.0.cast::<u8>().wrapping_add(offset as usize))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    /// A plain copy gives these results too. Only `scripts/sanitize thread` can tell that it races.
    #[test]
    fn threads_may_copy_and_do_atomics_of_both_widths_at_once() {
        const ROUNDS: u64 = 2000;
        let mut words = vec![0u64; 2600];
        // SAFETY: the words outlive the threads, and are not used otherwise.
        let memory = unsafe { WindowMemory::new(bytemuck::cast_slice_mut(&mut words)) };
        let add = |width, operand| Update { operator: Operator::Add, width, operand, expected: 0 };
        let race = |byte: u8, update: Update| {
            for len in [1, 5, 8, 13, 40, 300, 5000, 20_000].into_iter().cycle().take(ROUNDS as _) {
                let mut bytes = vec![byte; len];
                memory.write(8, &bytes).unwrap();
                memory.update(0, update).unwrap();
                memory.read(0, &mut bytes).unwrap();
                assert!(bytes.iter().skip(8).all(|&byte| byte <= 2));
            }
        };
        thread::scope(|threads| {
            threads.spawn(|| race(1, add(Width::Four, 1)));
            race(2, add(Width::Eight, 1 << 32 | 1));
        });
        let halves = [0, 4].map(|offset| memory.load(offset, Width::Four).unwrap());
        assert_eq!(halves, [2 * ROUNDS, ROUNDS]);
    }
}
