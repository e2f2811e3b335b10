//! Which system call a round of polling makes, if any. Each costs as much as a round trip through shared memory.

use crate::protocol::PeerId;

/// More rounds than this between two ticks are a spin. Only then may a round skip the system call.
const SPIN: u32 = 256;
/// A peer that has had all the traffic for this many rounds is read without asking epoll first.
const ALONE: u32 = 64;
/// With no traffic for this many rounds, the worker is busy with shared memory, or with nothing.
const QUIET: u32 = 1 << 14;

#[derive(Debug, Default)]
pub(super) struct Attention {
    pub(super) round: u32,
    at_last_tick: u32,
    is_spinning: bool,
    /// The last peer to have had traffic, the round of that, and the round since which no other has.
    hot: Option<PeerId>,
    last_traffic: u32,
    since: u32,
}

pub(super) enum Look {
    AtAll,
    At(PeerId),
    Away,
}

impl Attention {
    pub(super) fn note_tick(&mut self) {
        self.is_spinning =
            self.round.wrapping_sub(std::mem::replace(&mut self.at_last_tick, self.round)) > SPIN;
    }

    /// The rounds that come before the sleep must leave every socket to epoll.
    pub(super) fn note_sleep(&mut self) {
        self.since = self.round;
    }

    pub(super) fn is_hot(&self, peer: PeerId) -> bool {
        self.is_spinning && self.hot == Some(peer)
    }

    #[inline]
    pub(super) fn note_traffic(&mut self, peer: PeerId) {
        self.last_traffic = self.round;
        if self.hot.replace(peer) != Some(peer) {
            self.since = self.round;
        }
    }

    #[inline]
    pub(super) fn next_round(&mut self) -> Look {
        self.round = self.round.wrapping_add(1);
        self.hot.take_if(|_| self.round.wrapping_sub(self.last_traffic) > QUIET);
        match self.hot {
            _ if !self.is_spinning => Look::AtAll,
            None if !self.round.is_multiple_of(64) => Look::Away,
            Some(peer)
                if self.round.wrapping_sub(self.since) > ALONE
                    && !self.round.is_multiple_of(16) =>
            {
                Look::At(peer)
            }
            _ => Look::AtAll,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_peer_is_read_directly_but_not_just_before_a_sleep() {
        let mut attention = Attention::default();
        let direct = |it: &mut Attention, rounds| {
            (0..rounds).filter(|_| matches!(it.next_round(), Look::At(_))).count()
        };
        attention.note_traffic(PeerId(1));
        assert_eq!(direct(&mut attention, 2 * SPIN), 0);
        attention.note_tick();
        assert_eq!(direct(&mut attention, 16), 15);
        attention.note_sleep();
        assert_eq!(direct(&mut attention, ALONE), 0);
    }
}
