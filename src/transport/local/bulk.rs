//! A local peer's memory, for its windows and offers.

use std::io;

use super::{Local, spans};
use crate::{
    mover::Mover,
    protocol::PeerId,
    shm::{claim::ClaimWord, copy, link::Link},
    transport::{Bulk, Chunk, Direction, MoveError},
};

impl Bulk for Local {
    fn is_near(&self, peer: PeerId) -> bool {
        self.rings.link(peer).is_some()
    }

    #[inline(always)]
    fn peer_heap(&mut self, peer: PeerId, len: usize) -> Result<*mut u8, MoveError> {
        let link = self.rings.link_mut(peer).ok_or(MoveError::Failed)?;
        link.heap.reach(0, len).map_err(MoveError::Denied)
    }

    fn view(
        &mut self,
        peer: PeerId,
        offset: u64,
        len: usize,
        read: &dyn Fn(*const [u8]),
    ) -> Result<bool, MoveError> {
        let link = self.rings.link_mut(peer).ok_or(MoveError::Failed)?;
        let start = link.heap.reach(offset, len).map_err(MoveError::Denied)?;
        read(std::ptr::slice_from_raw_parts(start, len));
        Ok(link.lane.close_reason().is_none())
    }

    fn is_silent(&self, peer: PeerId) -> bool {
        self.rings.is_silent(peer)
    }

    fn forget(&mut self, peer: PeerId) {
        self.rings.forget(peer);
        self.spans.close(peer);
    }

    fn note_offer(&mut self, peer: PeerId, len: usize) {
        self.rings.warm_if_quiet(peer);
        if self.spans.offer(&mut self.rings, (peer, len), self.handshakes.len(), || self.pace.now())
        {
            self.plan_for_spans();
        }
    }

    fn is_cramped(&self, peer: PeerId, len: usize) -> bool {
        self.rings.link(peer).is_some_and(|link| link.lane.peer_span() < spans::fit_for(len))
    }

    fn heap_offset(&self, address: usize, len: usize) -> Option<u64> {
        self.machine.heap.offset_of(address, len)
    }

    unsafe fn copy(&mut self, peer: PeerId, chunk: Chunk, to: Direction) -> Result<(), MoveError> {
        // Its receipt follows.
        self.rings.warm_if_quiet(peer);
        let link = self.rings.link_mut(peer).ok_or(MoveError::Failed)?;
        let ours = chunk.ours.wrapping_add(chunk.offset);
        let copy = |theirs: *mut u8, ours: *mut u8, len| {
            let (from, to) = if to == Direction::ToPeer { (ours, theirs) } else { (theirs, ours) };
            // SAFETY: the caller vouches for our bytes, and theirs are mapped or attached. One side is lent
            // to a send, and the other is a chunk of a receive that is left to us, so they do not overlap.
            unsafe { copy::copy(from, to, len, chunk.stores) }
        };
        match chunk.mover {
            Mover::Mapped => {
                let theirs = link.heap.reach(within(chunk.theirs.heap_offset, chunk)?, chunk.len);
                copy(theirs.map_err(MoveError::Denied)?, ours, chunk.len);
            }
            Mover::Xpmem => attached(link, chunk, copy)?,
            // SAFETY: the caller's promise.
            _ => unsafe {
                match to {
                    Direction::FromPeer => {
                        let shows_life = || link.lane.doorbell.doorbell.shows_life();
                        link.cma.read(
                            within(chunk.theirs.address, chunk)?,
                            ours,
                            chunk.len,
                            shows_life,
                        )
                    }
                    Direction::ToPeer => {
                        link.cma.write(ours, within(chunk.theirs.address, chunk)?, chunk.len)
                    }
                }
            }
            .map_err(|error| classify(link, error))?,
        }
        // A sender that has left may have reused its buffer under the copy.
        let is_spoilt = to == Direction::FromPeer && link.lane.close_reason().is_some();
        if is_spoilt { Err(MoveError::Failed) } else { Ok(()) }
    }

    fn claim(&self, peer: PeerId, slot: u32, message: Direction) -> Option<ClaimWord<'_>> {
        let lane = &self.rings.link(peer)?.lane;
        Some(if message == Direction::FromPeer {
            lane.own_claim(slot)
        } else {
            lane.peer_claim(slot)
        })
    }

    fn notify(&mut self, peer: PeerId) {
        self.rings.link(peer).inspect(|link| link.lane.notify());
    }
}

/// Calls `copy` with their address, ours and a length, for each xpmem window that the chunk lies in.
fn attached(
    link: &mut Link,
    chunk: Chunk,
    copy: impl Fn(*mut u8, *mut u8, usize),
) -> Result<(), MoveError> {
    let (start, mut done) = (within(chunk.theirs.address, chunk)?, 0);
    while done < chunk.len {
        let reached = link.xpmem.reach(start.wrapping_add(done as u64), chunk.len - done);
        // A peer that has left may have unmapped its buffer, and touching that raises SIGBUS.
        if link.lane.close_reason().is_some() {
            return Err(MoveError::Failed);
        }
        let (theirs, len) = reached.map_err(|error| match error.raw_os_error() {
            // The segment has ended with its process.
            Some(libc::ENOENT) => MoveError::Failed,
            _ => MoveError::Denied(error),
        })?;
        copy(theirs, chunk.ours.wrapping_add(chunk.offset + done), len);
        done += len;
    }
    Ok(())
}

fn within(start: Option<u64>, chunk: Chunk) -> Result<u64, MoveError> {
    start.and_then(|start| start.checked_add(chunk.offset as u64)).ok_or(MoveError::Failed)
}

fn classify(link: &Link, error: io::Error) -> MoveError {
    match error.raw_os_error() {
        Some(libc::ESRCH | libc::EFAULT | libc::ENOMEM) => MoveError::Failed,
        // A peer that has left frees its guard, which then looks like another process's.
        _ if link.lane.close_reason().is_some() => MoveError::Failed,
        _ => MoveError::Denied(error),
    }
}
