//! The engine, which is its parts put together.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::AtomicBool},
    task::Waker,
};

use super::{
    active::Active,
    base::Base,
    buffer::Allocator,
    groups::Groups,
    queues::Queues,
    records::{Closing, Graveyard, Vigil},
    refusal::Refusal,
    rendezvous::Rendezvous,
    requests::Requests,
    rma::Rma,
    stalls::Lending,
    watch::Watch,
};
use crate::{
    address::Address,
    config::Config,
    error::{Error, Loss, Result},
    protocol::{Arrival, PeerId},
    route::Planner,
    shm::alarm::{Timer, Wakeup},
    status::{Endpoint, Status},
    transport::{Event, Transport, tcp},
};

#[derive(Debug)]
pub(crate) struct Engine {
    pub(super) base: Base,
    pub(super) rendezvous: Rendezvous,
    pub(super) active: Active,
    pub(super) rma: Rma,
    pub(super) lending: Lending,
    pub(super) queues: Queues,
    pub(crate) groups: Groups,
    pub(super) closings: Vec<Closing>,
    pub(super) graveyard: Graveyard,
    pub(super) vigil: Vigil,
    /// The tasks that wait for a listener's next client.
    pub(super) awaiting_clients: Vec<Waker>,
    pub(super) trusts_clients: bool,
    /// The message that has been found at the front of its lane, until a lane is next read.
    pub(super) found: Option<Arrival>,
    /// Counts the operations since the last poll that needed none. One is due when it is full.
    pub(super) unpolled: u8,
    /// A receive has ended at once since the last poll or probe.
    pub(super) keeps_up: bool,
    /// How many more sends need not ask whether a tick is due.
    pub(super) unattended_sends: u8,
    /// A tick or an event has been put off until the running handler has returned.
    pub(super) tick_owed: bool,
    /// The service has done work of which no poll has told the owner.
    pub(super) stood_in: bool,
    /// The losses that the service has left for the owner.
    pub(super) postponed: VecDeque<Event>,
    /// Counts the polls that have found nothing.
    pub(super) idle_polls: u8,
    pub(super) idle_since_tick: u16,
    /// How many polls may yet be mere glances.
    pub(super) glances_left: u8,
    pub(super) alarms: Alarms,
}

/// What ends a sleep besides the peers. Each descriptor is made when it is first needed.
#[derive(Debug, Default)]
pub(super) struct Alarms {
    pub(super) wakeup: Option<Arc<Wakeup>>,
    pub(super) timer: Option<Timer>,
    /// Tells the service whether to watch the owner.
    pub(super) watch: Option<Watch>,
    /// A signal or a waker is to end a blocking call, and one has come.
    pub(super) is_interruptible: bool,
    pub(super) is_interrupted: bool,
    /// The service has ended the owner's sleep. That is no interruption.
    pub(super) is_nudged: bool,
    /// [`Engine::news`] at the end of the last `arm`.
    pub(super) news: u64,
    /// The last `arm` let the owner sleep.
    pub(super) is_armed: bool,
    /// There has been news since the last arming.
    pub(super) lively: bool,
    /// How many more calls of `arm` skip the busy-poll.
    pub(super) skips: u32,
    /// How many were skipped after the last busy-poll that found nothing.
    pub(super) backoff: u32,
}

impl Engine {
    /// `warned` says whether any worker of the context has warned of a denied mover.
    pub(crate) fn new(
        transport: Transport,
        config: &Config,
        planner: Planner,
        warned: Arc<AtomicBool>,
        allocator: Allocator,
    ) -> Self {
        Self {
            base: Base::new(transport, config, planner, warned),
            rendezvous: Rendezvous::new(config),
            active: Active::default(),
            rma: Rma::new(config),
            lending: Lending::new(config.unexpected_limit),
            queues: Queues::default(),
            groups: Groups::new(allocator),
            closings: Vec::new(),
            graveyard: Graveyard::default(),
            vigil: Vigil::new(tcp::timeout(config)),
            awaiting_clients: Vec::new(),
            trusts_clients: config.trusts_clients,
            found: None,
            unpolled: 0,
            keeps_up: false,
            unattended_sends: 0,
            tick_owed: false,
            stood_in: false,
            postponed: VecDeque::new(),
            idle_polls: 0,
            idle_since_tick: 0,
            glances_left: 0,
            alarms: Alarms::default(),
        }
    }

    /// Tells this worker's endpoints and requests from those of the process's others.
    #[inline(always)]
    pub(crate) fn id(&self) -> u32 {
        self.base.id
    }

    pub(crate) fn address(&self) -> Address {
        self.base.transport.address().clone()
    }

    /// Tells the routes how many ranks share this machine, before any link is opened.
    pub(crate) fn expect_local_ranks(&mut self, ranks: usize) {
        self.base.planner.expect_local_ranks(ranks);
    }

    pub(crate) fn connect(&mut self, address: &Address) -> Result<Endpoint, Refusal> {
        let peer = self.base.transport.resolve(address).ok_or(Refusal::TooManyPeers)?;
        self.base.admit(peer);
        Ok(self.endpoint(peer))
    }

    /// One that has been forgotten is accepted, and counts as lost wherever it is used.
    #[inline(always)]
    pub(crate) fn peer(&self, endpoint: Endpoint) -> Result<PeerId, Refusal> {
        let peer = PeerId(endpoint.number);
        let ours = endpoint.owner == self.id() && self.base.protocol.has_place_for(peer);
        if ours { Ok(peer) } else { Err(Refusal::ForeignEndpoint) }
    }

    #[inline(always)]
    pub(crate) fn endpoint(&self, peer: PeerId) -> Endpoint {
        Endpoint { owner: self.id(), number: peer.0 }
    }

    /// What errors and reports call the peer.
    pub(crate) fn set_name(&mut self, peer: PeerId, name: Arc<str>) {
        if self.knows(peer) {
            self.base.peers.names.insert(peer, name);
        }
    }

    /// Whether the peer has not been forgotten.
    pub(crate) fn knows(&self, peer: PeerId) -> bool {
        self.base.peers.knows(peer)
    }

    #[inline]
    pub(crate) fn loss(&self, peer: PeerId) -> Option<&Loss> {
        self.base.peers.loss(peer)
    }

    /// How many peers have been lost.
    #[inline(always)]
    pub(crate) fn losses(&self) -> u32 {
        self.base.peers.losses
    }

    /// Whether the peer's lane has been opened, or never will be.
    pub(crate) fn has_answered(&self, peer: PeerId) -> bool {
        peer == PeerId::OWN || self.base.peers.link(peer).is_some() || self.loss(peer).is_some()
    }

    /// The peer's failure, if it is known to have failed.
    #[inline]
    pub(crate) fn check(&self, peer: PeerId) -> Result<()> {
        self.loss(peer).map_or(Ok(()), |_| Err(self.lost(peer)))
    }

    #[cold]
    pub(super) fn lost(&self, peer: PeerId) -> Error {
        self.lost_by(peer, self.loss(peer).cloned().unwrap_or(Loss::Closed))
    }

    pub(crate) fn lost_by(&self, peer: PeerId, cause: Loss) -> Error {
        let name = self.base.peers.names.get(&peer).cloned();
        Error::Peer { endpoint: self.endpoint(peer), name, cause }
    }

    /// A handler's message is at the front of a lane, so no wait could read past it.
    #[inline(always)]
    pub(crate) fn may_block(&self) -> Result<(), Refusal> {
        if self.base.in_handler { Err(Refusal::InHandler) } else { Ok(()) }
    }
}

impl AsRef<Requests> for Engine {
    #[inline(always)]
    fn as_ref(&self) -> &Requests {
        &self.base.requests
    }
}

#[inline(always)]
pub(crate) fn status_for(owner: u32, Arrival { source, label, len }: Arrival) -> Status {
    let source = Endpoint { owner, number: source.0 };
    Status { source, tag: label.tag, context: label.context as u32, data: label.data, len }
}
