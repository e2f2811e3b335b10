//! The direct movers. All ranks share an address space, so each is a plain copy that takes time.
#![allow(unsafe_code)]

use std::{io, ptr};

use super::{Cue, Pause, Port};
use crate::{
    mover::Mover,
    transport::{Chunk, MoveError},
};

/// Copies a chunk from `peer`, or if `helping`, to it.
///
/// # Safety
/// As for [`Fabric::pull`](crate::transport::Fabric::pull), or if `helping`, for `push`.
pub(super) unsafe fn copy(
    port: &Port,
    peer: usize,
    chunk: Chunk,
    helping: bool,
) -> Result<(), MoveError> {
    let Chunk { mover, ours, theirs, offset, len, .. } = chunk;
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
        !(helping && state.stations[peer].closed),
        "a bug in nearwire: rank {peer} has freed a buffer in which its helper holds a chunk"
    );
    if state.stations[peer].gone || (!helping && state.lane(peer, port.rank).left) {
        return Err(MoveError::Failed);
    }
    let start = if mover == Mover::Mapped { theirs.heap_offset } else { theirs.address };
    let theirs: *mut u8 =
        ptr::with_exposed_provenance_mut(start.ok_or(MoveError::Failed)? as usize + offset);
    let ours = ours.wrapping_add(offset);
    let (from, to) = if helping { (ours, theirs) } else { (theirs, ours) };
    // SAFETY: the caller vouches for our buffer. The peer's address came in a frame from its engine,
    // and it is not gone: a sender lends its buffer until it is answered or leaves, and a receiver
    // until the claim is let go.
    unsafe { ptr::copy(from, to, len) };
    result
}
