//! Which of all the possible orders a run takes.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::Fault;

/// The order of events in a run.
///
/// In the plain order, which is the default, nothing is ever late. Any other is the plain order with
/// some frames and packets [delayed](Fault::Delay), and some ranks [stalled](Fault::Stall). A seed draws such
/// departures, of up to a millisecond each, and shrinking takes them away again.
#[derive(Clone, Default)]
pub struct Schedule {
    pub(super) seed: Option<u64>,
    pub(super) departures: Vec<Fault>,
    /// Where a run records the delays that the seed has drawn, for shrinking.
    pub(super) draw_log: Option<Arc<Mutex<BTreeSet<Fault>>>>,
}

impl Schedule {
    /// The schedule that `seed` stands for.
    pub fn seeded(seed: u64) -> Self {
        Self { seed: Some(seed), ..Self::default() }
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.seed {
            Some(seed) => write!(f, "Schedule::seeded({seed})"),
            None => f.debug_tuple("Schedule").field(&self.departures).finish(),
        }
    }
}

/// A moment at which something may be late.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Moment {
    Frame { from: usize, to: usize, frame: u64 },
    Step { rank: usize, step: u64 },
    Packet { from: usize, to: usize, packet: u64 },
}

impl Moment {
    pub(super) fn late(self, by: Duration) -> Fault {
        match self {
            Self::Frame { from, to, frame } => Fault::Delay { from, to, frame, by },
            Self::Step { rank, step } => Fault::Stall { rank, step, by },
            Self::Packet { from, to, packet } => Fault::LatePacket { from, to, packet, by },
        }
    }

    /// How late `seed` makes it. That depends on nothing else, so a smaller program keeps most of
    /// its schedule. Replay lines hold seeds, so a change here needs a new version of them.
    pub(super) fn draw(self, seed: u64) -> Option<Duration> {
        let key = match self {
            Self::Frame { from, to, frame } => [0, from as u64, to as u64, frame],
            Self::Step { rank, step } => [1, rank as u64, 0, step],
            Self::Packet { from, to, packet } => [2, from as u64, to as u64, packet],
        };
        // Some bugs need one long delay and others many short ones, so each seed has its own
        // frequency and range of delays.
        let bias = mix(mix(seed) ^ key[0]);
        let (one_in, scales) = (2 << (bias % 5), 4 + (bias >> 8) % 11);
        let draw = key.into_iter().fold(bias, |hash, word| mix(hash ^ word));
        let least = 64 << ((draw >> 8) % scales);
        draw.is_multiple_of(one_in).then(|| Duration::from_nanos(least + (draw >> 32) % least))
    }
}

/// SplitMix64, written out so that no dependency's update can change what a seed means.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
