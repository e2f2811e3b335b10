//! Access to a local peer's window with no help from it: through a mapping, or by CMA.
#![allow(unsafe_code)]

use std::sync::atomic;

use super::{Order, Remote, Rma, memory::perform, transmit::Transmit};
use crate::{
    engine::base::{Base, ROUND_BYTES},
    mover::Mover,
    protocol::{
        PeerId, Region,
        rma::{Access, Action, Bypass},
    },
    shm::{
        copy::Stores,
        gate::{Gate, Shut},
    },
    transport::{Chunk, Direction, MoveError, Transport},
};

impl Rma {
    /// Carries out an order with plain loads, stores and atomics, if nothing is in its way, and
    /// returns a fetch's old value. What this declines goes to the queue.
    #[inline(always)]
    pub(in crate::engine) fn access_directly(
        &mut self,
        base: &mut Base,
        to: &Remote,
        order: Order,
    ) -> Option<u64> {
        let Order { offset, action, buffer, signal } = order;
        let link = self.links.get_mut(to.peer.index())?;
        (link.clear && to.is_plain && to.check(order).is_ok()).then_some(())?;
        link.unflushed = true;
        let (heap, gate) = approach(&mut base.transport, to, Mover::Mapped, action).ok()??;
        let has_atomic = signal.is_some() || !action.is_copy();
        (!has_atomic || gate.claim_for_cpus()).then_some(())?;
        let signalled = signal.map_or(0, |(_, update)| update.width as usize);
        link.accessed[Mover::Mapped as usize] += (action.len() + signalled) as u64;

        let start = heap.wrapping_add(to.heap_offset);
        // SAFETY: the gate vouches for the layout, so this is a window's memory, which is never
        // reused. The order has been checked against it, and its buffer is on loan.
        let old = unsafe {
            let stores = Stores::for_message(action.len());
            let old = perform(start.add(offset), action, buffer.start(), stores);
            if let Some((offset, update)) = signal {
                perform(start.add(offset), Action::Signal(update), buffer.start(), stores);
            }
            old
        };
        (!action.reads() || gate.was_open(&to.seal)).then_some(())?;
        if has_atomic && gate.take_watch() {
            self.wake_owner(base, to.peer);
        }
        Some(old)
    }

    /// Orders the direct accesses so far before all later ones. True if that is all that a fence
    /// or a flush has to do.
    #[inline(always)]
    pub(super) fn settle_direct(&mut self, base: &Base, peer: PeerId) -> bool {
        // Pairs with the target's acquiring load. SeqCst, since a later get must not pass a put.
        atomic::fence(atomic::Ordering::SeqCst);
        let exchange = self.links.get(peer.index()).and_then(|link| link.exchange.as_ref());
        base.peers.loss(peer).is_none()
            && exchange.is_none_or(|exchange| exchange.origin.is_settled())
    }

    #[cold]
    fn wake_owner(&mut self, base: &mut Base, peer: PeerId) {
        self.exchange(peer).origin.wake();
        self.advance(base, peer);
    }
}

#[inline(always)]
fn approach(
    transport: &mut Transport,
    to: &Remote,
    mover: Mover,
    action: Action,
) -> Result<Option<(*mut u8, Gate)>, MoveError> {
    transport.approach(to.peer, mover, action.len(), direction(action))?;
    find_window(transport, to)
}

/// Maps as much of the peer's heap as holds the window and its gate, and returns the heap's start.
/// `None` if the key is stale or forged.
#[inline(always)]
pub(super) fn find_window(
    transport: &mut Transport,
    to: &Remote,
) -> Result<Option<(*mut u8, Gate)>, MoveError> {
    let heap = transport.peer_heap(to.peer, to.heap_end)?;
    // SAFETY: the directory and the key's gate lie before `heap_end`. The callers are done with the
    // gate before the mapping can move.
    Ok(unsafe { Gate::find(heap, to.layout.gate, &to.seal) }.map(|gate| (heap, gate)))
}

#[inline(always)]
fn direction(action: Action) -> Direction {
    if let Action::Get(_) = action { Direction::FromPeer } else { Direction::ToPeer }
}

impl Transmit<'_> {
    pub(super) fn direct_mover(&self, access: &Access<Remote>) -> Option<Mover> {
        let layout = &access.window.layout;
        let offered = [
            (Mover::Mapped, layout.heap_offset.is_some()),
            (Mover::Cma, layout.cma && access.action.is_copy()),
        ];
        let usable = |&(mover, offered): &_| offered && self.movers.contains(mover);
        offered.into_iter().find(usable).map(|(mover, _)| mover).filter(|_| self.is_near)
    }

    /// Does the next chunk of `access`.
    pub(super) fn bypass_directly(&mut self, access: &Access<Remote>, mover: Mover) -> Bypass {
        if self.moved >= ROUND_BYTES {
            return Bypass::Later;
        }
        match self.try_directly(access, mover) {
            Ok(bypass) => return bypass,
            Err(MoveError::Denied(error)) => self.denial = Some((mover, error)),
            // Later atomics and signals must not pass this one, so they follow it into the lane.
            Err(_) if mover == Mover::Mapped => {}
            Err(_) => return Bypass::Declined,
        }
        self.movers = self.movers.without(mover);
        let other = self.direct_mover(access);
        other.map_or(Bypass::Declined, |other| self.bypass_directly(access, other))
    }

    fn try_directly(&mut self, access: &Access<Remote>, mover: Mover) -> Result<Bypass, MoveError> {
        let (to, range) = (&access.window, access.next(ROUND_BYTES));
        let (len, offset) = (range.len(), access.next_spot().offset as usize);
        let action = match access.action {
            Action::Put(_) => Action::Put(len),
            Action::Get(_) => Action::Get(len),
            atomic => atomic,
        };
        let Some((heap, gate)) = approach(self.transport, to, mover, action)? else {
            return Ok(Bypass::Stale);
        };
        if !action.is_copy() && !gate.claim_for_cpus() {
            return Ok(Bypass::Declined);
        }
        let pass = match (to.layout.lent || mover == Mover::Cma).then(|| gate.enter(&to.seal)) {
            Some(Err(Shut::Crowded)) => {
                self.moved = ROUND_BYTES;
                return Ok(Bypass::Later);
            }
            Some(Ok(pass)) => Some(pass),
            Some(Err(Shut::Closed)) => return Ok(Bypass::Stale),
            None => None,
        };
        let ours = self.ends.requests.slice(access.op).start().wrapping_add(range.start);
        let stores = Stores::for_message(access.action.len());
        // SAFETY: the gate vouches for the layout, and the access has been checked against it. The
        // memory is never reused, or we hold a pass. The operation's buffer is on loan.
        let value = unsafe {
            if mover == Mover::Mapped {
                perform(heap.add(to.heap_offset + offset), action, ours, stores)
            } else {
                let address = Some(to.layout.address + offset as u64);
                let theirs = Region { address, ..Region::default() };
                let chunk = Chunk { mover, ours, theirs, offset: 0, len, stores };
                self.transport.cross(to.peer, chunk, direction(action)).map(|()| 0)?
            }
        };
        self.moved += len.max(1);
        self.accessed[mover as usize] += len as u64;
        self.must_wake |= !action.is_copy() && gate.take_watch();
        let wiped = pass.is_none() && action.reads() && !gate.was_open(&to.seal);
        Ok(if wiped { Bypass::Stale } else { Bypass::Done { len, value } })
    }
}
