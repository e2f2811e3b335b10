//! Another rank's memory, for its windows and offers. All ranks have one heap and one address space.

use std::{io, ptr};

use super::{Act, Cue, Pause, Simulated, rank_of};
use crate::{
    mover::Mover,
    protocol::PeerId,
    shm::{claim::ClaimWord, copy::move_racy, heap::HeapView, lane::CLAIM_SLOTS},
    transport::{Bulk, Chunk, Direction, MoveError},
};

impl Bulk for Simulated {
    fn is_silent(&self, peer: PeerId) -> bool {
        self.port.enter().is_none() || self.links.get(&peer).is_none_or(|link| link.silent)
    }

    fn forget(&mut self, peer: PeerId) {
        self.links.remove(&peer);
    }

    /// The heap is the same for all ranks, so an address will do for an offset.
    fn heap_offset(&self, address: usize, len: usize) -> Option<u64> {
        self.heap.offset_of(address, len).map(|_| address as u64)
    }

    fn notify(&mut self, peer: PeerId) {
        self.port.act(Act::Wake(rank_of(self.port.rank, peer)));
    }

    /// Every direct mover is a plain copy that takes time.
    unsafe fn copy(&mut self, peer: PeerId, chunk: Chunk, to: Direction) -> Result<(), MoveError> {
        self.idle_calls = 0;
        let Chunk { mover, ours, theirs, offset, len, .. } = chunk;
        let (port, helping) = (&self.port, to == Direction::ToPeer);
        let peer = rank_of(port.rank, peer);
        let cue = port.pause(Pause::Copy { peer, mover, len, helping });
        let (len, result) = match cue {
            Cue::Go => (len, Ok(())),
            Cue::FailCopy => (len / 2, Err(MoveError::Failed)),
            Cue::DenyCopy => return Err(MoveError::Denied(io::ErrorKind::PermissionDenied.into())),
            Cue::Stop => {
                port.unwind();
                return Err(MoveError::Failed);
            }
        };
        // Held over the copy, so that the peer cannot go meanwhile.
        let mut state = port.enter().ok_or(MoveError::Failed)?;
        assert!(
            !(helping && state.ranks[peer].closed),
            "a bug in nearwire: rank {peer} has freed a buffer in which its helper holds a chunk"
        );
        if state.ranks[peer].gone || (!helping && state.lane(peer, port.rank).left) {
            return Err(MoveError::Failed);
        }
        let start = if mover == Mover::Mapped { theirs.heap_offset } else { theirs.address };
        let theirs: *mut u8 =
            ptr::with_exposed_provenance_mut(start.ok_or(MoveError::Failed)? as usize + offset);
        let ours = ours.wrapping_add(offset);
        let (from, to) = if helping { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: the caller vouches for our buffer. The peer's address came in a frame from its
        // engine, and it is not gone: a sender lends its buffer until it is answered or leaves, and
        // a receiver until the claim is let go.
        unsafe { ptr::copy(from, to, len) };
        result
    }

    fn claim(&self, peer: PeerId, slot: u32, message: Direction) -> Option<ClaimWord<'_>> {
        let link = self.links.get(&peer)?;
        let claims =
            if message == Direction::FromPeer { &link.own_claims } else { &link.peer_claims };
        Some(ClaimWord(&claims[(slot % CLAIM_SLOTS) as usize]))
    }

    fn is_near(&self, peer: PeerId) -> bool {
        self.links.contains_key(&peer)
    }

    fn peer_heap(&mut self, _: PeerId, len: usize) -> Result<*mut u8, MoveError> {
        let view = match &mut self.heap_view {
            Some(view) => view,
            none => none.insert(HeapView::attach(self.heap.file()).map_err(MoveError::Denied)?),
        };
        view.reach(0, len).map_err(MoveError::Denied)
    }

    fn approach(
        &mut self,
        peer: PeerId,
        mover: Mover,
        len: usize,
        to: Direction,
    ) -> Result<(), MoveError> {
        self.idle_calls = 0;
        let (peer, helping) = (rank_of(self.port.rank, peer), to == Direction::ToPeer);
        match self.port.pause(Pause::Copy { peer, mover, len, helping }) {
            Cue::Stop => self.port.unwind(),
            // A killed rank is unwound, which closes its windows. A real one would not have.
            _ if self.port.enter().is_none_or(|state| state.ranks[peer].gone) => {}
            Cue::Go => return Ok(()),
            Cue::FailCopy => {}
            Cue::DenyCopy => return Err(MoveError::Denied(io::ErrorKind::PermissionDenied.into())),
        }
        Err(MoveError::Failed)
    }

    fn view(
        &mut self,
        peer: PeerId,
        offset: u64,
        len: usize,
        read: &dyn Fn(*const [u8]),
    ) -> Result<bool, MoveError> {
        self.is_near(peer).then_some(()).ok_or(MoveError::Failed)?;
        self.approach(peer, Mover::Mapped, len, Direction::FromPeer)?;
        let (own, peer) = (self.port.rank, rank_of(self.port.rank, peer));
        if self.port.enter().is_none_or(|mut state| state.lane(peer, own).left) {
            return Err(MoveError::Failed);
        }
        // An offer's offset is its address here.
        read(ptr::slice_from_raw_parts(ptr::with_exposed_provenance(offset as usize), len));
        Ok(true)
    }

    unsafe fn cross(&mut self, _: PeerId, chunk: Chunk, to: Direction) -> Result<(), MoveError> {
        let start = chunk.theirs.address.ok_or(MoveError::Failed)? as usize;
        let theirs: *mut u8 = ptr::with_exposed_provenance_mut(start + chunk.offset);
        let ours = chunk.ours.wrapping_add(chunk.offset);
        let (from, to) = if to == Direction::ToPeer { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: the caller vouches for both ends.
        unsafe { move_racy(from, to, chunk.len) };
        Ok(())
    }
}
