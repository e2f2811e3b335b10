//! How a window is named to a peer.

use std::num::NonZeroU64;

use crate::{
    address::Address,
    codec::{as_hex, checksummed, take, verified},
    error::{Error, Result},
    rdma::registry::Keys,
    shm::gate::{GateSite, Seal},
};

const MAGIC: &[u8; 2] = b"nk";
const VERSION: u8 = 2;
/// No address space is larger.
pub(crate) const MAX_LEN: u64 = 1 << 57;
/// Stands for an absent offset.
const NONE: u64 = u64::MAX;
const LENT: u8 = 1;
const CMA: u8 = 2;
const RAILS: u8 = 4;

/// Lets its holder [`attach`](crate::Worker::attach) to a [`Window`](crate::Window). Pass it to a
/// peer by any means, as bytes or as text. It includes the owner's [`Address`], with its secret, unless it is a
/// [client's](crate::Window::client_key).
#[derive(Clone, PartialEq, Eq, derive_more::Debug)]
#[debug("WindowKey({} bytes of {owner:?})", layout.len)]
pub struct WindowKey {
    pub(crate) owner: Address,
    pub(crate) layout: Layout,
}

/// Where a window lies, and which ways to it the owner allows. One from a key may be forged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) id: NonZeroU64,
    pub(crate) len: u64,
    /// In the owner's address space.
    pub(crate) address: u64,
    pub(crate) gate: GateSite,
    /// Of its bytes, if peers may map them.
    pub(crate) heap_offset: Option<u64>,
    pub(crate) cma: bool,
    /// The memory is the caller's, and will be reused.
    pub(crate) lent: bool,
    /// If it is registered.
    pub(crate) rails: Option<RailKeys>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailKeys {
    pub(crate) window: Keys,
    /// Eight bytes that may be read for as long as the owner's worker lives.
    pub(crate) flush_word: Keys,
}

impl Layout {
    /// What the gate holds while the window is open. It has every field that a local peer relies
    /// on, so a key in which one has been altered opens nothing. The HCA checks the rails' keys.
    pub(crate) fn seal(&self) -> Seal {
        let len_and_flags = self.len | u64::from(self.flags()) << (MAX_LEN.ilog2() + 1);
        let layout = [len_and_flags, self.address, self.heap_offset.unwrap_or(NONE)];
        Seal { id: self.id, layout }
    }

    fn flags(&self) -> u8 {
        u8::from(self.lent) * LENT
            + u8::from(self.cma) * CMA
            + u8::from(self.rails.is_some()) * RAILS
    }

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let Self { id, len, address, gate, heap_offset, rails, .. } = self;
        let words = [id.get(), len, address, gate.offset(), heap_offset.unwrap_or(NONE)];
        let mut bytes = vec![self.flags(), gate.block()];
        bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
        if let Some(RailKeys { window, flush_word }) = rails {
            window.write(&mut bytes);
            flush_word.write(&mut bytes);
        }
        bytes
    }

    /// Takes a layout from the front of `bytes`.
    pub(crate) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let [flags, block] = take(bytes)?;
        let mut word = || take(bytes).map(u64::from_le_bytes);
        let layout = Self {
            id: NonZeroU64::new(word()?)?,
            len: word()?,
            address: word()?,
            gate: GateSite::new(block, word()?)?,
            heap_offset: Some(word()?).filter(|&offset| offset != NONE),
            cma: flags & CMA != 0,
            lent: flags & LENT != 0,
            rails: match flags & RAILS {
                0 => None,
                _ => Some(RailKeys { window: Keys::read(bytes)?, flush_word: Keys::read(bytes)? }),
            },
        };
        let places =
            [layout.len, layout.address, layout.gate.offset(), layout.heap_offset.unwrap_or(0)];
        let possible = places.iter().all(|&place| place <= MAX_LEN) && flags <= LENT + CMA + RAILS;
        possible.then_some(layout)
    }
}

fn encode(layout: Layout, owner: &[u8]) -> Vec<u8> {
    checksummed(&[MAGIC, &[VERSION], &layout.to_bytes(), owner])
}

/// Also returns the owner's address, which has a version of its own.
fn decode(bytes: &[u8]) -> Result<(Layout, &[u8])> {
    let bad = |why: &str| Error::Key(why.into());
    let body = verified(bytes, MAGIC).ok_or_else(|| {
        bad("it is cut short, garbled or no key at all; pass on all that `Window::key` gave")
    })?;
    let mut rest = body
        .strip_prefix(&[VERSION])
        .ok_or_else(|| bad("it is from another version of nearwire; use one for the whole job"))?;
    let layout = Layout::read(&mut rest)
        .ok_or_else(|| bad("it describes no possible window; pass on the key unchanged"))?;
    Ok((layout, rest))
}

impl WindowKey {
    /// The key as opaque bytes. Their number may differ between windows and releases.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(self.layout, &self.owner.to_bytes())
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (layout, owner) = decode(bytes)?;
        Ok(Self { owner: Address::from_bytes(owner)?, layout })
    }
}

as_hex!(WindowKey, Error::Key, "key");

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::damaged;

    const GOLDEN: &str = include_str!("../tests/golden/key-v2.txt");

    fn example() -> Layout {
        Layout {
            id: NonZeroU64::new(0x0102).unwrap(),
            len: 5 << 32,
            address: 0x7f00_a1a2_a3a4,
            gate: GateSite::new(3, 0xb1_b800).unwrap(),
            heap_offset: Some(0xc1_c000),
            cma: false,
            lent: true,
            rails: None,
        }
    }

    #[test]
    fn version_two_still_reads_and_writes_the_same_and_damage_is_noticed() {
        let keys = |address| Keys::read(&mut &[address, 0, 0, 0, 0, 0, 0, 0, 1, 9, 8, 7, 6][..]);
        let rails = Some(RailKeys { window: keys(0xd1).unwrap(), flush_word: keys(0xe1).unwrap() });
        let layouts =
            [example(), Layout { heap_offset: None, cma: true, lent: false, rails, ..example() }];
        let lines = layouts.map(|layout| hex::encode(encode(layout, b"owner")));
        assert_eq!(lines[..], GOLDEN.lines().collect::<Vec<_>>());
        for (layout, line) in layouts.into_iter().zip(lines) {
            let bytes = hex::decode(line).unwrap();
            assert_eq!(decode(&bytes).unwrap(), (layout, &b"owner"[..]));
            assert!(damaged(&bytes).all(|bytes| decode(&bytes).is_err()));
        }
    }

    #[test]
    fn version_one_and_an_impossible_layout_are_refused_with_the_reason() {
        let refusal = |bytes: &[u8]| decode(bytes).unwrap_err().to_string();
        for line in include_str!("../tests/golden/key-v1.txt").lines() {
            assert!(refusal(&hex::decode(line).unwrap()).contains("another version"));
        }
        let endless = encode(Layout { len: u64::MAX, ..example() }, b"");
        assert!(refusal(&endless).contains("no possible window"));
    }
}
