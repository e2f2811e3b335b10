//! Turns what a device's threads have queued into accesses, as part of a worker's progress.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, sync::Arc};

use super::{
    Remote, Rma,
    direct::find_window,
    queue::{Failure, Queue},
};
use crate::{
    engine::{
        base::{Base, ROUND_BYTES},
        requests::{RequestId, State},
    },
    error::WindowError,
    mover::Mover,
    protocol::PeerId,
};

/// Records that one round takes from one queue.
const ROUND_RECORDS: usize = 128;

#[derive(Debug)]
pub(super) struct Feed {
    queue: Arc<Queue>,
    peer: PeerId,
    /// `None` for a bare queue.
    window: Option<Remote>,
    /// The position of the next record.
    next: u64,
    /// Unfinished accesses, oldest first, each with its record's position.
    flights: VecDeque<(RequestId, u64)>,
    /// Something has failed, so nothing more is taken or released.
    halted: bool,
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.queue.fail(Failure::Closed);
    }
}

impl Feed {
    fn halt(&mut self, why: Failure) {
        self.halted = true;
        self.queue.fail(why);
    }
}

impl Rma {
    pub(in crate::engine) fn add_feed(
        &mut self,
        queue: Arc<Queue>,
        peer: PeerId,
        window: Option<Remote>,
    ) {
        let flights = VecDeque::new();
        self.feeds.push(Feed { queue, peer, window, next: 0, flights, halted: false });
    }

    /// Also says whether atomics may be done on them.
    pub(in crate::engine) fn mapped_bytes(
        &mut self,
        base: &mut Base,
        to: &Remote,
    ) -> Option<(*mut u8, bool)> {
        to.is_plain.then_some(())?;
        if to.peer == PeerId::OWN {
            return self.table.host_bytes(to).map(|(start, gate)| (start, gate.claim_for_cpus()));
        }
        let allowed = self.link(to.peer).movers.contains(Mover::Mapped);
        (allowed && base.transport.is_near(to.peer)).then_some(())?;
        let (heap, gate) = find_window(&mut base.transport, to).ok()??;
        Some((heap.wrapping_add(to.heap_offset), gate.claim_for_cpus()))
    }

    /// A put to `peer` may be missing. Once a flush has reported that, adds would pass again.
    #[cold]
    pub(super) fn interrupt_feeds(&mut self, base: &mut Base, peer: PeerId) {
        let mut feeds = mem::take(&mut self.feeds);
        for feed in feeds.iter_mut().filter(|feed| feed.peer == peer && feed.window.is_some()) {
            feed.halt(Failure::Interrupted);
            for &(id, _) in &feed.flights {
                if base.requests.pending(id).is_some() {
                    self.cancel(base, peer, id.op());
                }
            }
        }
        self.feeds = feeds;
    }

    /// Says whether anything happened.
    pub(in crate::engine) fn advance_feeds(&mut self, base: &mut Base) -> bool {
        let (mut feeds, mut busy) = (mem::take(&mut self.feeds), false);
        feeds.retain_mut(|feed| {
            // Read first, so that the records from before it are seen.
            let closed = feed.queue.failure().is_some();
            busy |= self.take_records(base, feed) | self.collect_flights(base, feed);
            if !feed.halted {
                feed.queue.release(feed.flights.front().map_or(feed.next, |&(_, oldest)| oldest));
            }
            if base.peers.loss(feed.peer).is_some() && feed.flights.is_empty() {
                feed.halt(Failure::Lost);
            }
            let over = feed.halted || (closed && !feed.queue.has_record(feed.next));
            !(over && feed.flights.is_empty())
        });
        self.feeds = feeds;
        busy
    }

    fn take_records(&mut self, base: &mut Base, feed: &mut Feed) -> bool {
        let Some(window) = feed.window else { return false };
        let (start, mut moved) = (feed.next, 0);
        for _ in 0..ROUND_RECORDS {
            let held = feed.halted || moved >= ROUND_BYTES;
            if held || !feed.queue.has_record(feed.next) {
                break;
            }
            // SAFETY: the feed keeps the queue, and these cells, until the accesses have ended.
            let Some((orders, cells)) = (unsafe { feed.queue.record(feed.next) }) else {
                feed.halt(Failure::Corrupt);
                break;
            };
            for order in orders.into_iter().flatten() {
                moved += order.len();
                if self.access_directly(base, &window, order).is_none() {
                    feed.flights.push_back((self.queue(base, &window, order), feed.next));
                }
            }
            feed.next += cells;
            self.collect_flights(base, feed);
        }
        feed.next != start
    }

    /// Says whether any had ended.
    fn collect_flights(&mut self, base: &mut Base, feed: &mut Feed) -> bool {
        let before = feed.flights.len();
        while let Some(&(id, _)) = feed.flights.front()
            && let Some((state, ..)) = base.requests.take(id)
        {
            match state {
                State::Done => {}
                State::Failed(WindowError::Stale) => feed.halt(Failure::Stale),
                State::Failed(WindowError::Interrupted) => feed.halt(Failure::Interrupted),
                State::Failed(_) => feed.halt(Failure::Corrupt),
                _ => feed.halt(Failure::Lost),
            }
            feed.flights.pop_front();
        }
        feed.flights.len() != before
    }
}
