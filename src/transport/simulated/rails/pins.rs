//! Registered memory, and the only code by which a card touches any.
#![allow(unsafe_code)]

use std::{io, ops::Range, ptr};

use rustc_hash::FxHashMap;

use super::End;
use crate::{
    rdma::{
        atomics::CardAtomic,
        nic::{MOST_RAILS, Span},
        registry::{Access, Pinned, Pinner},
    },
    shm::copy::move_racy,
    transport::simulated::Port,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Use {
    OwnRead,
    OwnWrite,
    PeerRead,
    PeerWrite,
    PeerAtomic,
}

#[derive(Debug)]
struct MrEntry {
    rank: usize,
    /// The IOVAs: the addresses plus `shift`.
    bytes: Range<u64>,
    shift: u64,
    access: Access,
    /// The unfinished requests of its own rank that name it.
    holds: usize,
}

#[derive(Debug, Default)]
pub(super) struct Pins {
    regions: FxHashMap<u32, MrEntry>,
    made: u32,
    /// As on mlx5, the last number to be freed is the next to be used.
    freed: Vec<u32>,
    locked: FxHashMap<usize, usize>,
    /// By rank, the atomic whose word a card has read and not yet written. A CPU's change in between is lost.
    unwritten: FxHashMap<usize, (End, Span, u64)>,
}

/// Every rail has its own keys, and the local one is not the remote one.
fn key(region: u32, rail: u8, remote: bool) -> u32 {
    (region * MOST_RAILS as u32 + u32::from(rail)) * 2 + u32::from(remote)
}

fn region_of(key: u32) -> u32 {
    key / 2 / MOST_RAILS as u32
}

impl Pins {
    pub(super) fn locked(&self, rank: usize) -> usize {
        self.locked.get(&rank).copied().unwrap_or(0)
    }

    /// Where the span lies, if its key allows this use of it.
    pub(super) fn locate(&self, end: End, span: Span, to: Use) -> Option<*mut u8> {
        let region = self.regions.get(&region_of(span.key))?;
        let permitted = match to {
            Use::OwnRead => true,
            Use::OwnWrite => region.access != Access::Source,
            Use::PeerRead => !matches!(region.access, Access::Target | Access::Word),
            Use::PeerWrite => region.access == Access::Window,
            Use::PeerAtomic => region.access == Access::Word && span.address.is_multiple_of(8),
        };
        let remote = !matches!(to, Use::OwnRead | Use::OwnWrite);
        let allowed = permitted
            && region.rank == end.rank
            && span.key == key(region_of(span.key), end.rail, remote)
            && region.bytes.start <= span.address
            && span.address.saturating_add(span.len.into()) <= region.bytes.end;
        let address = span.address.wrapping_sub(region.shift) as usize;
        allowed.then(|| ptr::with_exposed_provenance_mut(address))
    }

    pub(super) fn read(&self, end: End, span: Span, to: Use) -> Option<Vec<u8>> {
        let start = self.locate(end, span, to)?;
        let mut bytes = vec![0; span.len as usize];
        // SAFETY: the bytes are registered, so their owner keeps them.
        unsafe { move_racy(start, bytes.as_mut_ptr(), bytes.len()) };
        Some(bytes)
    }

    pub(super) fn write(&self, end: End, span: Span, to: Use, bytes: &[u8]) -> bool {
        let start = self.locate(end, span, to).filter(|_| bytes.len() == span.len as usize);
        // SAFETY: as in `read`, and they are registered for writing.
        start.map(|start| unsafe { move_racy(bytes.as_ptr(), start, bytes.len()) }).is_some()
    }

    /// Returns the old value, unless the key is wrong.
    pub(super) fn begin_atomic(&mut self, end: End, word: Span, atomic: CardAtomic) -> Option<u64> {
        // Another card knows nothing of this one's.
        if self.unwritten.get(&end.rank).is_some_and(|&(other, ..)| other == end) {
            self.end_atomic(end.rank);
        }
        let old = u64::from_ne_bytes(self.read(end, word, Use::PeerAtomic)?.try_into().ok()?);
        self.end_atomic(end.rank);
        let new = match atomic {
            CardAtomic::Add(value) => Some(old.wrapping_add(value)),
            CardAtomic::CompareSwap { expected, new } => (old == expected).then_some(new),
        };
        self.unwritten.extend(new.map(|new| (end.rank, (end, word, new))));
        Some(old)
    }

    pub(super) fn end_atomic(&mut self, rank: usize) {
        if let Some((end, word, new)) = self.unwritten.remove(&rank) {
            self.write(end, word, Use::PeerAtomic, &new.to_ne_bytes());
        }
    }

    /// Counts a request that begins or ends.
    pub(super) fn hold(&mut self, span: Option<Span>, change: isize) {
        if let Some(region) = span.and_then(|span| self.regions.get_mut(&region_of(span.key))) {
            region.holds = region.holds.saturating_add_signed(change);
        }
    }
}

impl Pinner for Port {
    fn pin(&self, address: usize, len: usize, access: Access, shift: u64) -> io::Result<Pinned> {
        let (rank, cards) = (self.rank, &mut self.medium.lock().cards);
        if len == 0 {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let locked = cards.pins.locked.entry(rank).or_default();
        if *locked + len > cards.limits.memlock {
            let why = format!("the memlock limit is {} bytes", cards.limits.memlock);
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, why));
        }
        *locked += len;
        cards.note_footprint(rank);
        cards.pins.made += 1;
        let region = cards.pins.freed.pop().unwrap_or(cards.pins.made);
        let start = shift.wrapping_add(address as u64);
        let bytes = start..start + len as u64;
        cards.pins.regions.insert(region, MrEntry { rank, bytes, shift, access, holds: 0 });
        let rails = 0..cards.ranks[rank].rails.len() as u8;
        let keys = rails.map(|rail| (key(region, rail, false), key(region, rail, true))).collect();
        Ok(Pinned { keys, shift, _regions: Box::new(Registration { port: self.clone(), region }) })
    }
}

#[derive(Debug)]
struct Registration {
    port: Port,
    region: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let cards = &mut self.port.medium.lock().cards;
        cards.pins.end_atomic(self.port.rank);
        let Some(MrEntry { rank, bytes, holds, .. }) = cards.pins.regions.remove(&self.region)
        else {
            return;
        };
        cards.pins.freed.push(self.region);
        *cards.pins.locked.entry(rank).or_default() -= (bytes.end - bytes.start) as usize;
        if holds != 0 && !cards.ranks[rank].gone {
            cards.breach(rank, "deregistered memory that an unfinished request holds");
        }
    }
}
