//! Buffers that tell on whoever touches them after they were given back.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, DerefMut},
    sync::{Arc, LazyLock, Mutex},
};

use nearwire::Worker;

use crate::program::Space;

/// In a receive's buffer before it is used, and in every buffer afterwards. No message has it.
pub const BLANK: u8 = 0xff;
/// The most messages in a program.
const IDS: usize = 250;

/// The bytes of a message. The first is its id, and no shift or swap of parts goes unnoticed.
pub fn content(id: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let scrambled = |at: usize| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b9) >> 16) % 255;
        (0..5 << 20).map(|at| if at < IDS { at } else { scrambled(at) } as u8).collect()
    });
    assert!(id < IDS);
    &BYTES[id..id + len]
}

pub fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(4096).all(|part| part == &[BLANK; 4096][..part.len()])
}

type Bytes = Box<dyn DerefMut<Target = [u8]> + Send>;

#[derive(Default)]
pub struct Yard {
    /// Never freed during a run, so a late write is seen and does no harm.
    pub retired: Vec<Bytes>,
    /// What each receive's buffer held when the worker let go of it, if its request was dropped.
    pub left_in: Vec<(usize, Vec<u8>)>,
    /// By rank: how many are in use.
    pub lent: [usize; crate::program::MOST_RANKS],
}

pub struct Watched {
    bytes: Option<Bytes>,
    rank: usize,
    /// The receive that it serves, until somebody has looked at the result.
    pub receive: Option<usize>,
    yard: Arc<Mutex<Yard>>,
}

impl Watched {
    pub fn new(worker: &Worker, rank: usize, space: Space, yard: &Arc<Mutex<Yard>>) -> Self {
        let mut bytes: Bytes = match space.heap {
            true => Box::new(worker.buffer(space.len).unwrap()),
            false => Box::new(vec![0; space.len]),
        };
        bytes.fill(BLANK);
        yard.lock().unwrap().lent[rank] += 1;
        Self { bytes: Some(bytes), rank, receive: None, yard: Arc::clone(yard) }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        let (mut bytes, mut yard) = (self.bytes.take().unwrap(), self.yard.lock().unwrap());
        yard.left_in.extend(self.receive.map(|receive| (receive, bytes.to_vec())));
        // This also spoils the message for a receiver that reads it too late.
        bytes.fill(BLANK);
        yard.retired.push(bytes);
        yard.lent[self.rank] -= 1;
    }
}

impl Deref for Watched {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes.as_ref().unwrap()
    }
}

impl DerefMut for Watched {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.bytes.as_mut().unwrap()
    }
}

// SAFETY: the bytes are a `Vec`'s or a `Buffer`'s, and stay where they are until the drop.
unsafe impl stable_deref_trait::StableDeref for Watched {}
