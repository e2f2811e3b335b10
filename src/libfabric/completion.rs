//! Completion queues and counters. An operation reports its end to either, or both.

use std::{collections::VecDeque, ffi::CString, num::Wrapping, ptr};

use slab::Slab;

use super::abi::*;
use crate::{Error, Status, log::Log};

/// Marks immediate data that was really sent. Below it are the caller's 32 bits.
pub(super) const HAS_DATA: u64 = 1 << 32;

/// The worker's immediate data for the caller's.
#[inline(always)]
pub(super) fn immediate(data: Option<u64>) -> u64 {
    data.map_or(0, |data| HAS_DATA | data & (HAS_DATA - 1))
}

/// Laid out as `fi_cq_tagged_entry`, of which each other format is a prefix. Addresses are exposed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) context: usize,
    pub(super) flags: u64,
    pub(super) len: usize,
    pub(super) buffer: usize,
    pub(super) data: u64,
    pub(super) tag: u64,
}

const _: () = assert!(size_of::<Entry>() == size_of::<fi_cq_tagged_entry>());

impl Entry {
    #[inline(always)]
    pub(super) fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.buffer), self.len)
    }

    #[inline(always)]
    pub(super) fn with_status(self, Status { tag, data, len, .. }: Status) -> Self {
        let flags = self.flags | if data & HAS_DATA == 0 { 0 } else { FI_REMOTE_CQ_DATA };
        Self { flags, len, data: data & !HAS_DATA, tag, ..self }
    }
}

#[derive(Debug)]
pub(super) struct ErrorEntry {
    pub(super) entry: Entry,
    pub(super) errno: Errno,
    /// The bytes that did not fit.
    pub(super) excess: usize,
    pub(super) text: Option<CString>,
    /// The peer that it is about, if one is known.
    pub(super) source: fi_addr_t,
}

/// It grows, whatever size was asked for.
#[derive(Debug, Default)]
pub(super) struct Queue {
    pub(super) entries: VecDeque<Entry>,
    /// Each with the number of entries that were ever pushed before it.
    pub(super) failures: VecDeque<(u64, ErrorEntry)>,
    taken: u64,
    /// The `err_data` of the last error entry, which the caller may use until it reads the next.
    pub(super) last_text: Option<CString>,
    pub(super) signalled: bool,
}

impl Queue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.failures.is_empty()
    }

    /// Hands over up to `most` entries, stopping at a failure.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        most: usize,
        mut put: impl FnMut(usize, &Entry),
    ) -> Answer<usize> {
        let ready = match self.failures.front() {
            Some(&(place, _)) if place == self.taken => return Err(Errno::AVAILABLE),
            Some(&(place, _)) => (place - self.taken) as usize,
            None if self.entries.is_empty() => return Err(Errno::AGAIN),
            None => self.entries.len(),
        };
        let count = ready.min(most);
        for at in 0..count {
            self.entries.pop_front().inspect(|entry| put(at, entry));
        }
        self.taken += count as u64;
        Ok(count)
    }
}

pub(super) type Counter = [Wrapping<u64>; 2];
/// The two counts of a [`Counter`].
pub(super) const SUCCESSES: usize = 0;
pub(super) const FAILURES: usize = 1;

/// The kinds of operation that are counted apart.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Send,
    Receive,
    Read,
    Write,
}

impl Kind {
    #[inline(always)]
    pub(super) fn of_message(flags: u64) -> Self {
        if flags & FI_RECV == 0 { Self::Send } else { Self::Receive }
    }

    /// Each one's flag in `fi_ep_bind`.
    pub(super) const FLAGS: [u64; 4] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE];
}

/// The queue and counter that `fi_ep_bind` has set for one kind of operation.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Binding {
    pub(super) queue: Option<usize>,
    pub(super) counter: Option<usize>,
    /// A success gets an entry only with `FI_COMPLETION`.
    pub(super) selective: bool,
}

/// A domain's completion queues and counters.
#[derive(Debug, Default)]
pub(super) struct Completions {
    pub(super) queues: Slab<Queue>,
    pub(super) counters: Slab<Counter>,
    pub(super) log: Log,
    last_logged: String,
}

impl Completions {
    /// The entry's `FI_COMPLETION` says whether the caller asked for it.
    #[inline(always)]
    pub(super) fn succeed(&mut self, binding: Binding, entry: Entry) {
        self.count(binding);
        if !binding.selective || entry.flags & FI_COMPLETION != 0 {
            self.push(binding, entry);
        }
    }

    #[inline(always)]
    pub(super) fn count(&mut self, binding: Binding) {
        if let Some(counter) = binding.counter {
            self.counters[counter][SUCCESSES] += 1;
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, binding: Binding, entry: Entry) {
        if let Some(queue) = binding.queue {
            let flags = entry.flags & !FI_COMPLETION;
            self.queues[queue].entries.push_back(Entry { flags, ..entry });
        }
    }

    #[cold]
    pub(super) fn fail(
        &mut self,
        binding: Binding,
        mut entry: Entry,
        error: &Error,
        source: fi_addr_t,
    ) {
        let mut excess = 0;
        if let &Error::Truncated { status, capacity } = error {
            (entry, excess) = (entry.with_status(status), status.len - capacity);
            entry.len = capacity;
        }
        if let Some(counter) = binding.counter {
            self.counters[counter][FAILURES] += 1;
        }
        let (errno, text) = (self.report(error), CString::new(error.to_string()).ok());
        self.push_failure(binding, ErrorEntry { entry, errno, excess, text, source });
    }

    /// Queues an error entry that has only a number, and is not counted.
    pub(super) fn refuse(&mut self, binding: Binding, entry: Entry, errno: Errno) {
        self.push_failure(
            binding,
            ErrorEntry { entry, errno, excess: 0, text: None, source: NO_ADDRESS },
        );
    }

    fn push_failure(&mut self, binding: Binding, mut failure: ErrorEntry) {
        if let Some(queue) = binding.queue {
            let queue = &mut self.queues[queue];
            failure.entry.flags &= !FI_COMPLETION;
            queue.failures.push_back((queue.taken + queue.entries.len() as u64, failure));
        }
    }

    /// MPI libraries show only the number, so this logs the cause of an unexpected error.
    #[cold]
    pub(super) fn report(&mut self, error: &Error) -> Errno {
        if !matches!(error, Error::Truncated { .. } | Error::Cancelled | Error::WouldBlock) {
            let text = error.to_string();
            if text != self.last_logged {
                self.log.warn(format_args!("{text}"));
                self.last_logged = text;
            }
        }
        Errno::of(error)
    }
}
