//! A lane whose rails have all failed goes on over TCP, and comes back when one works again.
//!
//! Its frames keep their numbers there, so the receiver merges the two ways as it does two rails. This side only
//! says when a detour is wanted. `remote` has both lanes, and takes it.

use std::time::Duration;

use super::{Network, TERMS, pairs::GOODBYE_LEN, peer::PeerStatus};
use crate::{error::Loss, numa::Site, protocol::PeerId, transport::Event};

/// How long a peer may be without a link first, and before its first link. Most come back sooner.
const PATIENCE: Duration = Duration::from_secs(1);
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Detour {
    #[default]
    None,
    Wanted,
    Taken,
}

#[derive(Debug, Default)]
pub(super) struct Fallback {
    pub(super) detour: Detour,
    /// Both workers have TCP.
    pub(super) is_possible: bool,
    /// It has a session there, whose own deadline then decides.
    pub(super) has_session: bool,
    /// Whether we have ever taken it, and whether the peer has.
    pub(super) was_taken: bool,
    pub(super) peer_has_taken: bool,
    /// Since when it has had no link.
    since: Option<Duration>,
    /// Why the rails would have failed it by now.
    verdict: Option<Loss>,
}

impl Fallback {
    /// The time without a link counts from now.
    pub(super) fn begin_patience(&mut self) {
        self.since = None;
    }
}

impl Network {
    pub(crate) fn detour(&self, peer: PeerId) -> Detour {
        self.peers.get(peer).map_or(Detour::None, |state| state.fallback.detour)
    }

    /// A peer whose detour has changed since it was last given.
    pub(crate) fn next_changed(&mut self) -> Option<PeerId> {
        self.changed.pop()
    }

    /// Notes whether the peer has a session over TCP. Without one, it is lost if the rails have given it up.
    pub(crate) fn note_session(&mut self, peer: PeerId, session: Result<(), &Loss>) {
        let fallback = &mut self.peers[peer].fallback;
        fallback.has_session = session.is_ok();
        match (session, fallback.verdict.clone()) {
            (Err(Loss::Unreachable(second)), Some(Loss::Unreachable(first))) => {
                self.lose(peer, Loss::Unreachable(format!("{first}. {second}").into()));
            }
            (Err(_), Some(loss)) => self.lose(peer, loss),
            _ => {}
        }
    }

    /// Why the peer's lane is not on a rail.
    pub(crate) fn why_stranded(&self, peer: PeerId) -> String {
        let verdict = self.peers[peer].fallback.verdict.as_ref();
        verdict.map_or_else(
            || format!("is reached by no rail: {}", self.describe_links(peer)),
            Loss::to_string,
        )
    }

    pub(crate) fn want_detour(&mut self, peer: PeerId) {
        let state = &mut self.peers[peer];
        if state.fallback.detour == Detour::None && state.is_active() {
            (state.fallback.detour, state.wants_all, self.due) = (Detour::Wanted, true, true);
            self.changed.push(peer);
            self.wake_at(self.last_tick);
        }
    }

    /// Begins the detour. Returns the number of the first frame to take it, and those that no rail has vouched for.
    pub(crate) fn take_detour(&mut self, peer: PeerId) -> (u32, Vec<Vec<u8>>) {
        let state = &mut self.peers[peer];
        (state.fallback.detour, state.fallback.was_taken, state.deadline) =
            (Detour::Taken, true, None);
        if std::mem::replace(&mut state.status, PeerStatus::Open) == PeerStatus::Connecting {
            self.report(Event::Opened(peer, TERMS, Site::Remote));
        }
        self.take_all_down(peer);
        let (first, mut frames) = self.take_unacknowledged(peer);
        // TCP has a goodbye of its own.
        frames.pop_if(|frame| frame.len() == GOODBYE_LEN as usize);
        self.peers[peer].outbound.skip(frames.len());
        (first, frames)
    }

    /// A frame has gone by the detour.
    pub(crate) fn note_detoured(&mut self, peer: PeerId) {
        self.peers[peer].outbound.skip(1);
    }

    /// A link has opened.
    pub(super) fn end_detour(&mut self, peer: PeerId) {
        let fallback = &mut self.peers[peer].fallback;
        (fallback.since, fallback.verdict) = (None, None);
        if std::mem::take(&mut fallback.detour) != Detour::None {
            self.changed.push(peer);
            self.due = true;
        }
    }

    /// For a peer that has no open link.
    pub(super) fn consider_detour(&mut self, peer: PeerId) {
        let (now, timeout, state) = (self.last_tick, self.timeout_for(peer), &mut self.peers[peer]);
        if state.fallback.is_possible && state.fallback.detour == Detour::None {
            let patience = if state.has_had_link() { PATIENCE } else { FIRST_PATIENCE };
            let due = *state.fallback.since.get_or_insert(now) + patience.min(timeout / 2);
            if now >= due { self.want_detour(peer) } else { self.wake_at(due) }
        }
    }

    /// The rails cannot serve the peer, so it is lost unless TCP can. `may_call` if it could still call by that.
    pub(super) fn strand(&mut self, peer: PeerId, loss: Loss, may_call: bool) {
        let state = &mut self.peers[peer];
        if !(state.fallback.has_session || (may_call && state.fallback.is_possible)) {
            let loss = state.fallback.verdict.take().unwrap_or(loss);
            return self.lose(peer, loss);
        }
        state.fallback.verdict.get_or_insert(loss);
        state.deadline.take_if(|_| !may_call);
        self.want_detour(peer);
    }
}
