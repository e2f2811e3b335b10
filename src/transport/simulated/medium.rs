//! The state that the ranks of one run share with their scheduler.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::AtomicU64},
    time::Duration,
};

use rustc_hash::FxHashMap;

use super::{
    FrameSummary,
    ethernet::Ethernet,
    fiber::{self, Cue, Owner, Pause},
    rails::{Cards, Change, Limits},
};
use crate::{
    address::Address,
    error::Loss,
    numa::Place,
    protocol::{PeerId, Snapshot, Terms},
    shm::lane::CLAIM_SLOTS,
};

/// What travels from one rank to another, in order.
#[derive(Debug)]
pub(crate) enum Parcel {
    /// Each side sends one, and the lane is open once the other's has come.
    Hello,
    Frame(Vec<u8>, FrameSummary),
    End(Loss),
}

/// Something that the running rank has done, for the scheduler to carry out or record.
#[derive(Debug)]
pub(crate) enum Act {
    Post(usize, Parcel),
    /// It has taken a frame from this rank's lane.
    Read(usize),
    /// It has learnt of this rank's end.
    Lose(usize, Loss),
    Wake(usize),
    /// It calls this rank's service.
    Knock(usize),
    /// It changes its host's link on this rail.
    Rail(u8, Change),
    /// The same for its host's Ethernet.
    Cable(Change),
    Note(String),
}

#[derive(Debug, Default)]
pub(crate) struct RankState {
    pub(crate) place: Place,
    /// Its worker or its process has ended. Nobody touches its memory from then on.
    pub(crate) gone: bool,
    /// It ended by dropping its worker, which waits for the claims of its helpers.
    pub(crate) closed: bool,
    /// Its service has been called since it last finished some work.
    pub(crate) knocked: bool,
    pub(crate) arrived: Vec<(usize, Parcel)>,
    pub(crate) standing: Option<Snapshot>,
}

pub(super) type Claims = Arc<[AtomicU64; CLAIM_SLOTS as usize]>;

/// One direction between two ranks.
#[derive(Debug)]
pub(super) struct RingState {
    /// The room that unread frames take.
    pub(super) used: usize,
    pub(super) wants_room: bool,
    pub(super) backlogged: bool,
    /// The sender has taken its offers back.
    pub(super) left: bool,
    pub(super) claims: Claims,
}

#[derive(Debug, Default)]
pub(crate) struct World {
    pub(crate) now: Duration,
    pub(crate) ranks: Vec<RankState>,
    pub(crate) acts: Vec<Act>,
    pub(crate) cards: Cards,
    pub(crate) ethernet: Ethernet,
    /// A rank whose worker was used from somewhere else.
    pub(crate) stray: Option<usize>,
    lanes: FxHashMap<(usize, usize), RingState>,
}

impl World {
    /// Whether the rank has used its cards or sockets since this was last asked.
    pub(super) fn was_active(&mut self, rank: usize) -> bool {
        self.cards.was_active(rank) | self.ethernet.was_active()
    }

    pub(super) fn lane(&mut self, from: usize, to: usize) -> &mut RingState {
        self.lanes.entry((from, to)).or_insert_with(|| RingState {
            used: 0,
            wants_room: false,
            backlogged: false,
            left: false,
            claims: Arc::new(std::array::from_fn(|_| AtomicU64::new(0))),
        })
    }
}

#[derive(Debug)]
pub(crate) struct Medium {
    pub(crate) addresses: Vec<Arc<Address>>,
    pub(crate) rails: usize,
    pub(super) ring_bytes: usize,
    pub(super) terms: Terms,
    /// One thread runs it all, but safe code can move a worker to another.
    state: Mutex<World>,
}

impl Medium {
    pub(crate) fn new(
        ranks: impl Iterator<Item = (Place, Address)>,
        (ring_bytes, terms): (usize, Terms),
        rails: usize,
        limits: Limits,
    ) -> Arc<Self> {
        let (places, addresses): (Vec<_>, Vec<_>) =
            ranks.map(|(place, it)| (place, Arc::new(it))).unzip();
        let states = places.into_iter().map(|place| RankState { place, ..RankState::default() });
        let state = Mutex::new(World {
            ranks: states.collect(),
            cards: Cards::new(addresses.len(), rails, limits),
            // A message of the handshake must fit.
            ethernet: Ethernet::new(addresses.len(), (ring_bytes / 4).max(2048)),
            ..World::default()
        });
        Arc::new(Self { addresses, rails, ring_bytes, terms, state })
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, World> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One rank's access to the medium.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub(crate) medium: Arc<Medium>,
    pub(crate) rank: usize,
}

impl Port {
    pub(crate) fn owner(&self) -> Owner {
        (Arc::as_ptr(&self.medium).addr(), self.rank)
    }

    /// `None` once the rank is gone, as it is from the first use outside its own stack.
    pub(crate) fn enter(&self) -> Option<MutexGuard<'_, World>> {
        let mut state = self.medium.lock();
        if !state.ranks[self.rank].gone && !fiber::is_running(self.owner()) {
            state.ranks[self.rank].gone = true;
            state.stray = Some(self.rank);
        }
        (!state.ranks[self.rank].gone).then_some(state)
    }

    pub(crate) fn act(&self, act: Act) {
        if let Some(mut state) = self.enter() {
            state.acts.push(act);
        }
    }

    pub(crate) fn pause(&self, pause: Pause) -> Cue {
        let cue = self.enter().map(drop).and_then(|()| fiber::suspend(self.owner(), pause));
        cue.unwrap_or(Cue::Stop)
    }

    /// Unwinds a rank that is gone. It returns only while some stack is being unwound, perhaps this
    /// one, since a second unwinding from a destructor would abort the process.
    pub(crate) fn unwind(&self) {
        if std::thread::panicking() {
            // The scheduler counts these, and so notices a destructor that waits for ever.
            fiber::suspend(self.owner(), Pause::Die);
        } else if fiber::is_running(self.owner()) {
            fiber::unwind();
        } else {
            panic!("a simulated worker works only inside its own rank; do not move it out");
        }
    }

    /// Records the rank's pending operations for a failure report. Only the first call counts.
    pub(crate) fn leave_word(&self, standing: impl FnOnce() -> Snapshot) {
        self.medium.lock().ranks[self.rank].standing.get_or_insert_with(standing);
    }
}

/// Every worker numbers itself first, and then the other ranks in order.
pub(crate) fn peer_of(own: usize, rank: usize) -> PeerId {
    if rank == own { PeerId::OWN } else { PeerId((rank + usize::from(rank < own)) as u32) }
}

pub(crate) fn rank_of(own: usize, peer: PeerId) -> usize {
    if peer == PeerId::OWN { own } else { peer.index() - usize::from(peer.index() <= own) }
}
