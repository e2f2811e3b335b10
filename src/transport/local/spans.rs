//! How much of each outbound ring may be used: two pages for every peer, and a budget that is lent to the busy ones.
//!
//! A ring takes a *turn* whenever it comes to the end of its span, or a long message is offered. If other rings take
//! `n` turns in between, it shares the worker with about `n` peers, and may have that part of [`SHARED`]. So a lone
//! stream gets a whole ring within 20 turns, and an all-to-all gets nothing.

use std::time::Duration;

use super::{RING_BYTES, rings::Rings};
use crate::{protocol::PeerId, shm::ring::LapEnd};

const PAGE: usize = 4 << 10;
const LEAST: usize = 2 * PAGE;
/// What all spans may have beyond the least. Peers that are busy in turn can hold more than those that are at once.
const BUDGET: usize = 4 << 20;
const SHARED: usize = 2 << 20;
/// A lesser part is not worth its page faults, unless the sender would have to wait.
const WORTHWHILE: usize = 64 << 10;
/// Frames of one line keep within this span until they have gone round it so often, so that a light peer is cheap.
const LIGHT: (usize, u8) = (32 << 10, 6);
/// A ring is fit for a long message if it holds two, or this much.
const ROOMY: usize = 256 << 10;
/// A ring is idle while it carries less than an eighth of its span. After so long it loses that to a busy one, and
/// then to the system.
const IDLE_FOR_OTHERS: Duration = Duration::from_millis(20);
pub(super) const IDLE: Duration = Duration::from_secs(1);

/// The span that a message of `len` bytes should have, if it is to go through the ring.
pub(super) fn fit_for(len: usize) -> usize {
    (2 * len.min(ROOMY / 2)).next_power_of_two()
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    span: usize,
    /// Its last turn, and the mean count of turns from one to its next. That is zero before the first.
    turn: u64,
    gap: usize,
    wraps: u8,
    /// When it was last found busy, and its position then.
    busy: (Duration, u64),
    is_listed: bool,
    needs_trim: bool,
}

#[derive(Debug, Default)]
pub(super) struct Spans {
    /// By the peer's index. A span of zero is no ring.
    shares: Vec<Share>,
    rings: usize,
    /// The rings that have more than the least, or have yet to give it back.
    holders: Vec<PeerId>,
    lent: usize,
    turns: u64,
    /// The least span that the budget has refused since the last review.
    refused: Option<usize>,
}

impl Spans {
    pub(super) fn open(&mut self, rings: &mut Rings, peer: PeerId) {
        self.close(peer);
        self.shares.resize(self.shares.len().max(peer.index() + 1), Share::default());
        (self.shares[peer.index()].span, self.rings) = (LEAST, self.rings + 1);
        rings.link_mut(peer).into_iter().for_each(|link| link.lane.set_span(LEAST));
    }

    pub(super) fn close(&mut self, peer: PeerId) {
        let Some(share) = self.shares.get_mut(peer.index()).filter(|it| it.span != 0) else {
            return;
        };
        (self.lent, self.rings) = (self.lent + LEAST - std::mem::take(share).span, self.rings - 1);
        self.holders.retain(|holder| holder.index() != peer.index());
    }

    /// Whether a later review will have something to give back.
    pub(super) fn has_holders(&self) -> bool {
        !self.holders.is_empty()
    }

    /// Lets a frame go on beyond the end of its span, or else wrap. `expected` more rings are being opened.
    pub(super) fn end_lap(
        &mut self,
        rings: &mut Rings,
        (peer, end): (PeerId, LapEnd),
        expected: usize,
        now: impl Fn() -> Duration,
    ) {
        let part = self.take_turn(peer, expected);
        let Share { span, wraps, .. } = self.shares[peer.index()];
        let wanted = end.to_go_on.next_power_of_two().min(RING_BYTES);
        let is_light = end.is_one_line && (span..wanted).contains(&LIGHT.0) && wraps < LIGHT.1;
        if wanted <= part
            && (part >= WORTHWHILE || end.would_wait)
            && !is_light
            && self.grow(rings, peer, wanted, now())
        {
            return;
        }
        if end.least > span {
            // Over the budget if need be, since a frame is never split.
            self.resize(rings, peer, end.least.next_multiple_of(PAGE), now());
        }
        if end.to_go_on - end.least > span {
            // It has shrunk, and the page that it now leaves was kept.
            self.shares[peer.index()].needs_trim = true;
            self.resize(rings, peer, self.shares[peer.index()].span, now());
        }
        self.shares[peer.index()].wraps = wraps.saturating_add(1);
        rings.link_mut(peer).into_iter().for_each(|link| link.lane.outbound.let_wrap());
    }

    /// Makes the ring fit for a message of `len` bytes, if it may have that much. Says whether it has grown.
    pub(super) fn offer(
        &mut self,
        rings: &mut Rings,
        (peer, len): (PeerId, usize),
        expected: usize,
        now: impl Fn() -> Duration,
    ) -> bool {
        let wanted = fit_for(len).max(WORTHWHILE);
        let Some(span) = self.shares.get(peer.index()).map(|it| it.span).filter(|&it| it != 0)
        else {
            return false;
        };
        wanted <= self.take_turn(peer, expected)
            && span < wanted
            && self.grow(rings, peer, wanted, now())
    }

    /// Takes back what idle rings have, and frees the pages that are beyond their spans.
    pub(super) fn review(&mut self, rings: &mut Rings, now: Duration) {
        self.refused = None;
        for at in (0..self.holders.len()).rev() {
            let peer = self.holders[at];
            if self.shares[peer.index()].span != LEAST && self.idle_for(rings, peer, now) >= IDLE {
                self.resize(rings, peer, LEAST, now);
            }
            let share = &mut self.shares[peer.index()];
            share.needs_trim = share.needs_trim
                && rings.link_mut(peer).is_some_and(|link| !link.lane.outbound.trim());
            if share.span == LEAST && !share.needs_trim {
                share.is_listed = false;
                self.holders.swap_remove(at);
            }
        }
    }

    /// Returns the ring's part.
    fn take_turn(&mut self, peer: PeerId, expected: usize) -> usize {
        self.turns += 1;
        let (share, peers) = (&mut self.shares[peer.index()], self.rings + expected);
        let gap =
            ((self.turns - std::mem::replace(&mut share.turn, self.turns)) as usize).min(peers);
        share.gap = if share.gap == 0 { peers } else { (3 * share.gap + gap) / 4 };
        SHARED / share.gap
    }

    fn idle_for(&mut self, rings: &Rings, peer: PeerId, now: Duration) -> Duration {
        let share = &mut self.shares[peer.index()];
        let position = rings.link(peer).map_or(share.busy.1, |it| it.lane.outbound.position());
        if position - share.busy.1 >= share.span as u64 / 8 {
            share.busy = (now, position);
        }
        now.saturating_sub(share.busy.0)
    }

    /// Takes what the budget lacks from idle rings, and then from those with twice as much. So no two busy ones take
    /// from each other in turn.
    fn grow(&mut self, rings: &mut Rings, peer: PeerId, wanted: usize, now: Duration) -> bool {
        while self.lent + wanted > BUDGET + self.shares[peer.index()].span {
            let searched =
                if self.refused.is_none_or(|it| wanted < it) { self.holders.len() } else { 0 };
            let loss = |at: usize| {
                let other = self.holders[at];
                let span = self.shares[other.index()].span;
                let is_idle = self.idle_for(rings, other, now) >= IDLE_FOR_OTHERS;
                let left = if is_idle { LEAST } else { span.next_power_of_two() / 2 };
                (other != peer && span != LEAST && (is_idle || span >= 2 * wanted))
                    .then_some((is_idle, span, other.0, left))
            };
            let Some((.., other, left)) = (0..searched).filter_map(loss).max() else {
                self.refused = Some(self.refused.map_or(wanted, |it| it.min(wanted)));
                return false;
            };
            self.resize(rings, PeerId(other), left, now);
        }
        self.resize(rings, peer, wanted, now);
        true
    }

    fn resize(&mut self, rings: &mut Rings, peer: PeerId, span: usize, now: Duration) {
        let share = &mut self.shares[peer.index()];
        self.lent = self.lent + span - share.span;
        share.needs_trim |= span < std::mem::replace(&mut share.span, span);
        if !std::mem::replace(&mut share.is_listed, true) {
            self.holders.push(peer);
        }
        if let Some(link) = rings.link_mut(peer) {
            link.lane.set_span(span);
            share.busy = (now, link.lane.outbound.position());
        }
    }
}
