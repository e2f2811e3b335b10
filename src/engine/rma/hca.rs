//! Puts, gets and atomics through the HCA, with no progress at the target.
//!
//! A registered buffer is used where it lies, and a long plain one is registered piece by piece.
//! A short one is staged, as is a long one under a low memlock limit; a staged put is over for its
//! caller at once.
#![allow(unsafe_code)]

use std::{ptr, slice, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Remote, Rma,
    borrow::{Borrowed, Loan},
    pins::{Pages, SLOT, Staging},
    transmit::{Ends, Transmit},
};
use crate::{
    engine::base::{Base, ROUND_BYTES},
    error::WindowError,
    key::RailKeys,
    mover::Mover,
    protocol::{
        OpId, PeerId,
        rma::{Access, Action, Buffers, Bypass, WindowId},
    },
    rdma::registry::{self, Keys, Pinned},
    transport::network::{Detour, Direction, Transfer, TransferError, TransferId},
};

/// Up to this length, copying a plain buffer costs less than registering it.
const MOST_STAGED: usize = 64 << 10;
/// The most that is registered at a time. A multiple of [`SLOT`].
const PIECE: usize = 4 << 20;
/// No more transfers with a peer begin while it has this many, or this many bytes.
const MOST_TRANSFERS: usize = 128;
const MOST_BYTES: usize = 4 * PIECE;

#[derive(Debug, Default)]
pub(super) struct Hca {
    flights: FxHashMap<TransferId, Flight>,
    loads: FxHashMap<PeerId, Load>,
    /// `Some(None)` if it could not be registered.
    staging: Option<Option<Staging>>,
    /// The peers that wait for a slot.
    starved: Vec<PeerId>,
}

/// The transfers with one peer.
#[derive(Debug, Default)]
struct Load {
    transfers: usize,
    bytes: usize,
    slots: usize,
    /// Each use of a stale key costs its link a reconnect, so it is used only once.
    stale: FxHashSet<WindowId>,
    /// The peer's, from the last put.
    flush_word: Option<Keys>,
    borrowed: Borrowed,
}

#[derive(Debug)]
struct Flight {
    peer: PeerId,
    direction: Direction,
    len: usize,
    /// `None` for a read back, and for an atomic, which has a key of its own.
    window: Option<WindowId>,
    /// The operation that waits for it, and where in its buffer the bytes belong.
    holder: Option<(OpId, usize)>,
    slot: Option<usize>,
    /// For a get or an atomic, its own part, which can take the lane if the rails cannot carry it.
    part: Option<Box<Access<Remote>>>,
}

impl Hca {
    pub(super) fn borrowed(&self, peer: PeerId) -> Option<&Borrowed> {
        self.loads.get(&peer).map(|load| &load.borrowed)
    }

    pub(super) fn borrowed_mut(&mut self, peer: PeerId) -> &mut Borrowed {
        &mut self.loads.entry(peer).or_default().borrowed
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        self.loads.remove(&peer);
        self.starved.retain(|&other| other != peer);
    }
}

impl Transmit<'_> {
    pub(super) fn rail_keys(&self, access: &Access<Remote>) -> Option<RailKeys> {
        let usable = access.action.is_copy()
            && self.movers.contains(Mover::Rdma)
            && self.transport.rails().is_some_and(|it| {
                it.carries(self.ends.peer) && it.detour(self.ends.peer) != Detour::Taken
            });
        access.window.layout.rails.filter(|_| usable)
    }

    /// Starts the transfer of the next part of a put or get.
    pub(super) fn bypass_by_hca(&mut self, access: &Access<Remote>, keys: RailKeys) -> Bypass {
        let (peer, window) = (self.ends.peer, access.spot.window);
        let is_put = matches!(access.action, Action::Put(_));
        let load = self.hca.loads.entry(peer).or_default();
        if load.stale.contains(&window) {
            return Bypass::Stale;
        } else if load.transfers >= MOST_TRANSFERS || load.bytes >= MOST_BYTES {
            return Bypass::Wait;
        } else if self.moved >= ROUND_BYTES {
            return Bypass::Later;
        }
        load.flush_word = Some(keys.flush_word);

        let buffer = self.ends.requests.slice(access.op).start().wrapping_add(access.done);
        let (ours, pinned, len, slot) = match self.pin_piece(access, buffer, is_put) {
            Some(pinned) => (buffer, pinned, access.next(PIECE).len(), None),
            None => match self.take_slot() {
                Ok((slot, room, pinned)) => (room, pinned, access.next(SLOT).len(), Some(slot)),
                Err(bypass) => return bypass,
            },
        };
        let holds = !is_put || slot.is_none();
        if !holds {
            // SAFETY: the bytes are part of a put's buffer, and fit in the slot, which is ours.
            unsafe { ptr::copy_nonoverlapping(buffer, ours, len) };
        }
        let mut theirs = keys.window;
        theirs.address = theirs.address.wrapping_add(access.next_spot().offset);
        let direction = if is_put { Direction::Write } else { Direction::Read };
        let ours = ours.expose_provenance();
        let transfer = Transfer { direction, ours, pinned, theirs, len, rails: u16::MAX };
        let holder = holds.then_some((access.op, access.done));
        let part = (!is_put)
            .then(|| Box::new(Access { action: Action::Get(access.done + len), ..*access }));
        let flight = Flight { peer, direction, len, window: Some(window), holder, slot, part };
        // SAFETY: the slot is freed, and the holder ended, only when the transfer has.
        unsafe { self.launch(transfer, flight) };
        self.accessed[Mover::Rdma as usize] += len as u64;
        Bypass::Begun { len, holds }
    }

    pub(super) fn launch_atomic(&mut self, access: &Access<Remote>, loan: Loan) -> Bypass {
        let (slot, room, pinned) = match self.take_slot() {
            Ok(taken) => taken,
            Err(bypass) => return bypass,
        };
        let (direction, len, peer) =
            (Direction::Atomic(loan.atomic), access.action.len(), self.ends.peer);
        let (ours, theirs, rails) = (room.expose_provenance(), loan.theirs, 1 << loan.rail);
        let transfer = Transfer { direction, ours, pinned, theirs, len, rails };
        let (slot, part) = (Some(slot), Some(Box::new(*access)));
        let flight = Flight { peer, direction, len, window: None, holder: None, slot, part };
        // SAFETY: the slot is freed only when the transfer has ended.
        unsafe { self.launch(transfer, flight) };
        self.accessed[Mover::Rdma as usize] += len as u64;
        Bypass::Launched
    }

    /// An HCA acknowledges a write before it is in memory. Only what comes later through the same
    /// HCA is sure to find it there, so with several rails a read through each must vouch for it.
    pub(super) fn read_back_on_each_rail(&mut self) -> usize {
        let peer = self.ends.peer;
        let Some(network) = self.transport.rails() else { return 0 };
        let open = network.open_rails(peer);
        let theirs = self.hca.loads.get(&peer).and_then(|load| load.flush_word);
        let Some(theirs) = theirs.filter(|_| open.count_ones() > 1) else { return 0 };
        let find = |it: &mut Pages| (it.at(0).expose_provenance(), Arc::clone(&it.pinned));
        let Ok((ours, pinned)) = self.table.with_flush_word(network.registry(), find) else {
            return 0;
        };
        let (direction, len) = (Direction::Read, 8);
        for rails in (0..u16::BITS).map(|rail| 1 << rail).filter(|rail| open & rail != 0) {
            let transfer =
                Transfer { direction, ours, pinned: Arc::clone(&pinned), theirs, len, rails };
            let flight =
                Flight { peer, direction, len, window: None, holder: None, slot: None, part: None };
            // SAFETY: the flush word lives as long as the engine, and its bytes mean nothing.
            unsafe { self.launch(transfer, flight) };
        }
        open.count_ones() as usize
    }

    /// A registration that covers the next piece, if one is at hand or worth making.
    fn pin_piece(&self, access: &Access<Remote>, at: *mut u8, is_put: bool) -> Option<Arc<Pinned>> {
        let registry = self.transport.rails()?.registry();
        let (address, len) = (at.expose_provenance(), access.next(PIECE).len());
        // Within a piece, the try at its start has failed.
        (len > SLOT && access.done.is_multiple_of(PIECE)).then_some(())?;
        let rights = if is_put { registry::Access::Source } else { registry::Access::Target };
        let lasting = registry.lasting(address, len).and_then(Result::ok);
        lasting.or_else(|| {
            (len > MOST_STAGED).then(|| registry.pin_ordinary(address, len, rights).ok())?
        })
    }

    fn take_slot(&mut self) -> Result<(usize, *mut u8, Arc<Pinned>), Bypass> {
        let (peer, hca) = (self.ends.peer, &mut *self.hca);
        let registry = self.transport.rails().ok_or(Bypass::Declined)?.registry();
        let staging = hca.staging.get_or_insert_with(|| {
            Staging::new(registry).map_err(|why| self.denial = Some((Mover::Rdma, why))).ok()
        });
        let staging = staging.as_mut().ok_or(Bypass::Declined)?;
        (hca.loads[&peer].slots < staging.share).then_some(()).ok_or(Bypass::Wait)?;
        let Some(slot) = staging.free.pop() else {
            if !hca.starved.contains(&peer) {
                hca.starved.push(peer);
            }
            return Err(Bypass::Wait);
        };
        Ok((slot, staging.pages.at(slot), Arc::clone(&staging.pages.pinned)))
    }

    /// # Safety
    /// As for [`Network::start`](crate::transport::network::Network::start).
    unsafe fn launch(&mut self, transfer: Transfer, flight: Flight) {
        let network = self.transport.rails_mut().expect("a remote peer has a network");
        let load = self.hca.loads.entry(flight.peer).or_default();
        load.transfers += 1;
        load.bytes += flight.len;
        load.slots += usize::from(flight.slot.is_some());
        self.moved += flight.len.max(1);

        // SAFETY: the caller's promise.
        self.hca.flights.insert(unsafe { network.start(flight.peer, transfer) }, flight);
    }
}

impl Rma {
    #[inline(always)]
    pub(in crate::engine) fn has_transfers(&self) -> bool {
        !self.hca.flights.is_empty()
    }

    /// Whether puts that are over for their callers have yet to arrive.
    pub(in crate::engine) fn has_staged_puts(&self) -> bool {
        self.hca.flights.values().any(|it| it.direction == Direction::Write && it.holder.is_none())
    }

    /// Takes the outcome of a transfer that is no message's.
    pub(in crate::engine) fn end_transfer(
        &mut self,
        base: &mut Base,
        id: TransferId,
        result: Result<(), TransferError>,
    ) {
        let hca = &mut self.hca;
        let Some(flight) = hca.flights.remove(&id) else { return };
        let Flight { peer, direction, len, window, holder, slot, part } = flight;
        let load = hca.loads.entry(peer).or_default();
        load.transfers -= 1;
        load.bytes -= len;
        load.slots -= usize::from(slot.is_some());
        let outcome = result.map_err(|error| match error {
            TransferError::Refused => {
                load.stale.extend(window);
                WindowError::Stale
            }
            _ => WindowError::Interrupted,
        });

        let ends = &mut Ends { requests: &mut base.requests, peer };
        let mut old = 0;
        if let (Some(slot), Some(Some(staging))) = (slot, &mut hca.staging) {
            // SAFETY: the transfer has ended, and the slot has `len` bytes.
            let bytes = unsafe { slice::from_raw_parts(staging.pages.at(slot), len) };
            old = bytes.first_chunk().map_or(0, |&word| u64::from_ne_bytes(word));
            if let (Some((op, offset)), Ok(())) = (holder, outcome) {
                ends.write(op, offset, bytes);
            }
            staging.free.push(slot);
            hca.starved.drain(..).for_each(|starved| base.protocol.schedule(starved));
        }
        if let (Direction::Atomic(_), Some(access)) = (direction, &part) {
            // Only the owner can say why a key was refused.
            let is_undone =
                matches!(result, Err(TransferError::Refused | TransferError::Withdrawn));
            if result == Err(TransferError::Refused) {
                hca.borrowed_mut(peer).forget(access.spot);
            }
            let is_repeated = is_undone && base.peers.loss(peer).is_none();
            let outcome = (!is_repeated).then(|| outcome.map(|()| old));
            self.exchange(peer).origin.on_atomic((id.0, **access), outcome, ends);
            return base.protocol.schedule(peer);
        }
        if let Some(part) = part.filter(|_| {
            result == Err(TransferError::Unreachable)
                && !base.transport.roster().has_ended(peer)
                && base.transport.remote().is_over_tcp(peer)
        }) {
            self.exchange(peer).origin.repeat(*part);
            return base.protocol.schedule(peer);
        }
        let ends = &mut Ends { requests: &mut base.requests, peer };
        let (holder, was_put) = (holder.map(|(op, _)| op), direction == Direction::Write);
        self.exchange(peer).origin.on_transfer(holder, was_put, outcome, ends);
        if was_put && outcome == Err(WindowError::Interrupted) {
            self.interrupt_feeds(base, peer);
        }
        base.protocol.schedule(peer);
    }
}
