//! Which rails would carry a message between two local ranks, and how fast.

use super::costs;
use crate::numa::{Distance, Hca, Place};

/// GB/s that devices move from one rank's memory to another's, however fast and many they are. It
/// is less when both ranks are on another socket, so that every byte crosses twice.
const NEAR: f64 = 22.0;
const FAR: f64 = 17.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Loopback {
    /// A bit for each of the worker's rails. Never zero.
    pub(super) rails: u16,
    /// The index of the fastest.
    pub(super) best: usize,
    /// Both ranks are on another socket than that one.
    pub(super) far: bool,
    /// The sum over the rails that beat shared memory each on its own. Slower ones do not add up,
    /// since they would take from the network what the CPUs can do as well.
    total: f64,
}

impl Loopback {
    /// `None` if there are no rails.
    pub(super) fn between(ours: Place, theirs: Place, rails: &[Hca]) -> Option<Self> {
        let is_far =
            |hca: &Hca| [ours, theirs].iter().all(|it| it.distance(hca.place) == Distance::Machine);
        let rate = |hca| costs::rail_rate(hca).min(if is_far(hca) { FAR } else { NEAR });
        let rates = || rails.iter().map(rate).enumerate();
        let best = rates().rev().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let bar = costs::shared_memory_rate(ours.distance(theirs));
        let chosen = rates().filter(|&(_, rate)| rate > bar || rate == best.1);
        let total: f64 = rates().map(|(_, rate)| rate).filter(|&rate| rate > bar).sum();
        Some(Self {
            rails: chosen.fold(0, |mask, (rail, _)| mask | 1 << rail),
            best: best.0,
            far: is_far(&rails[best.0]),
            total: total.max(best.1),
        })
    }

    /// One pair's rate, when each of the other local ranks may be using the rails too.
    pub(super) fn rate(self, local_ranks: usize) -> f64 {
        let share = self.total / (local_ranks.max(2) - 1) as f64;
        share.min(if self.far { FAR } else { NEAR })
    }
}
