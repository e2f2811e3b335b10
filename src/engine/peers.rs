//! What is known of each peer, from its first use to its loss.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::requests::RequestId;
use crate::{
    error::Loss,
    mover::{ByMover, Mover},
    protocol::{Advice, PeerId},
    route::Route,
};

#[derive(Debug, Default)]
struct Peer {
    /// [`PeerId::NONE`] while the place is free.
    id: PeerId,
    dialled: bool,
    loss: Option<Loss>,
    /// Kept after a loss, for its counters.
    link: Option<Box<Link>>,
}

/// A peer whose lane has been opened.
#[derive(Debug)]
pub(super) struct Link {
    pub(super) route: Route,
    /// What the peer was last told.
    pub(super) advice: Advice,
    pub(super) counters: Counters,
}

/// What the engine itself counts.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counters {
    /// The messages that each direct mover finished, and the bytes that it moved.
    pub(crate) moved: ByMover<(u64, u64)>,
    pub(crate) helped_bytes: u64,
    pub(crate) fallbacks: u64,
    pub(crate) key_requests: u64,
    pub(crate) stalls: u64,
    stalled: bool,
}

impl Counters {
    /// `finished` says whether the mover did the whole message.
    pub(super) fn note_move(&mut self, mover: Mover, bytes: usize, finished: bool) {
        self.moved[mover as usize].0 += u64::from(finished);
        self.moved[mover as usize].1 += bytes as u64;
    }

    /// A lane that stays full is one stall, however often it is tried.
    pub(super) fn note_flush(&mut self, wrote: bool, full: bool) {
        self.stalls += u64::from(full && (wrote || !self.stalled));
        self.stalled = full;
    }
}

#[derive(Debug)]
pub(super) struct Peers {
    all: Vec<Peer>,
    pub(super) names: FxHashMap<PeerId, Arc<str>>,
    /// The last send to each peer that was copied because the lane had no room for it.
    pub(super) copied_sends: FxHashMap<PeerId, RequestId>,
    pub(super) losses: u32,
    /// A peer that has died, until a wait for any source has failed for it.
    unreported_death: Option<PeerId>,
    /// A death is unreported, and no peer that has been dialled is left.
    deserted: bool,
}

impl Default for Peers {
    fn default() -> Self {
        let (all, (names, copied_sends)) =
            (vec![Peer { dialled: true, ..Peer::default() }], Default::default());
        Self { all, names, copied_sends, losses: 0, unreported_death: None, deserted: false }
    }
}

impl Peers {
    pub(super) fn admit(&mut self, peer: PeerId) {
        let new = (self.all.len()..=peer.index())
            .map(|at| Peer { id: PeerId(at as u32), ..Peer::default() });
        self.all.extend(new);
        if self.all[peer.index()].id != peer {
            self.all[peer.index()] = Peer { id: peer, ..Peer::default() };
        }
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        self.all[peer.index()] =
            Peer { id: PeerId::NONE, dialled: true, loss: Some(Loss::Forgotten), link: None };
        self.names.remove(&peer);
        self.copied_sends.remove(&peer);
    }

    /// Whether it has not been forgotten.
    pub(super) fn knows(&self, peer: PeerId) -> bool {
        self.all[peer.index()].id == peer
    }

    /// Whichever has this place now.
    pub(super) fn at(&self, index: usize) -> PeerId {
        self.all[index].id
    }

    /// The worker itself comes first.
    pub(super) fn ids(&self) -> impl Iterator<Item = PeerId> + use<> {
        Vec::from_iter(self.all.iter().map(|peer| peer.id).filter(|&id| id != PeerId::NONE))
            .into_iter()
    }

    /// Whether either side has asked for a connection.
    #[inline(always)]
    pub(super) fn is_dialled(&self, peer: PeerId) -> bool {
        self.all[peer.index()].dialled
    }

    pub(super) fn set_dialled(&mut self, peer: PeerId) {
        self.all[peer.index()].dialled = true;
    }

    pub(super) fn open(&mut self, peer: PeerId, route: Route) {
        let link = Link { route, advice: Advice::default(), counters: Counters::default() };
        let state = &mut self.all[peer.index()];
        (state.dialled, state.link, self.deserted) = (true, Some(Box::new(link)), false);
    }

    pub(super) fn link(&self, peer: PeerId) -> Option<&Link> {
        self.all[peer.index()].link.as_deref().filter(|_| self.knows(peer))
    }

    pub(super) fn link_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.all[peer.index()].link.as_deref_mut()
    }

    #[inline]
    pub(super) fn loss(&self, peer: PeerId) -> Option<&Loss> {
        let state = &self.all[peer.index()];
        if state.id == peer { state.loss.as_ref() } else { Some(&Loss::Forgotten) }
    }

    /// A listener's `client` may come and go as it likes, so its death ends no wait for any source.
    pub(super) fn lose(&mut self, peer: PeerId, loss: Loss, is_client: bool) {
        self.losses = self.losses.wrapping_add(1);
        // A peer that was never reached says less than one that died.
        let says_less = self.unreported_death.is_some() && matches!(loss, Loss::Unreachable(_));
        if !matches!(loss, Loss::Closed | Loss::ClosedHere) && !says_less && !is_client {
            self.unreported_death = Some(peer);
        }
        let state = &mut self.all[peer.index()];
        (state.dialled, state.loss) = (true, Some(loss));
        self.deserted = self.unreported_death.is_some()
            && self.all[1..].iter().all(|other| other.loss.is_some() || !other.dialled);
    }

    #[inline(always)]
    pub(super) fn may_be_deserted(&self) -> bool {
        self.deserted
    }

    /// Whether every peer is lost. All must have been dialled.
    pub(super) fn confirm_deserted(&mut self) -> bool {
        self.deserted = self.all[1..].iter().all(|peer| peer.loss.is_some());
        self.deserted
    }

    /// The death for which a wait for any source fails, once.
    pub(super) fn report_death(&mut self) -> Option<PeerId> {
        self.deserted = false;
        self.unreported_death.take()
    }
}
