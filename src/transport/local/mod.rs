//! The transport between the processes of one machine.

mod bulk;
mod chores;
mod connect;
mod doubt;
mod knock;
mod listener;
pub(crate) mod pace;
mod rings;
mod spans;

use std::{
    collections::VecDeque,
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use chores::Chores;
use connect::Handshake;
use doubt::Doubt;
use knock::Knocks;
use listener::Listener;
use pace::Pace;
use rings::{Connection, Rings};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use spans::Spans;

use super::{Bulk, Event, Idleness, Lanes, Next, Node, Reactor, Roster};
use crate::{
    address::Address,
    config::Config,
    error::{Error, Result},
    numa::{Place, Placer, Topology},
    protocol::{PeerId, Terms, wire::Head},
    secret::{Secret, random},
    shm::{
        doorbell::Doorbell,
        fence::Fences,
        heap::Heap,
        lane::CloseReason,
        life_lock::LifeLock,
        poller::{self, Echo, Poller, Watched},
        ring::Corrupt,
        socket::Socket,
    },
};

/// Larger than an L2 cache, so that one core's lines have left it before the other wants them.
pub(crate) const RING_BYTES: usize = 1 << 20;
/// The budget covers a full ring, another that was stored to get at a frame behind it, and a batch of
/// credit. With less, a stream that once ran out would keep doing so.
pub(crate) const TERMS: Terms =
    Terms { frame_payload: 16 << 10, eager_budget: 3 << 20, loans: true, is_trusted: true };

/// What the workers of one context share.
#[derive(Debug)]
pub(crate) struct Machine {
    pub(crate) config: Config,
    pub(crate) heap: Arc<Heap>,
    pub(crate) topology: Arc<Topology>,
    placer: Arc<Placer>,

    pub(crate) fences: Fences,
    host: u64,
}

impl Machine {
    pub(crate) fn open(config: Config) -> Result<Self> {
        let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let halves = [&boot[..boot.len() / 2], &boot[boot.len() / 2..]].map(crc32fast::hash);
        let host = match config.lanes.shm {
            false => Address::NO_HOST,
            true => u64::from(halves[0]) << 32 | u64::from(halves[1] | 1) << 16,
        };
        let topology = Arc::new(Topology::discover()?);
        let placer = Arc::new(Placer::new(Arc::clone(&topology), config.placement, config.log)?);
        let heap =
            Heap::new(Some(Arc::clone(&placer))).map_err(Error::system("make the shared heap"))?;
        Ok(Self {
            config,
            heap: Arc::new(heap),
            placer,
            topology,
            fences: Fences::register(),
            host,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Local {
    pub(super) rings: Rings,
    spans: Spans,
    doubt: Doubt,
    chores: Chores,
    pace: Pace,
    knocks: Knocks,
    roster: Roster,
    place: Place,
    /// See [`Guard`](crate::shm::cma::Guard).
    guard: Box<u64>,
    doorbell: OwnedFd,
    pidfd: Option<OwnedFd>,
    /// Closed when descriptors run out, so that a connection can still be accepted and refused.
    spare: Option<OwnedFd>,
    poller: Poller,
    listeners: Vec<Listener>,
    unidentified: FxHashMap<u32, Socket>,
    next_unidentified: u32,
    handshakes: FxHashMap<PeerId, Handshake>,
    /// How many checks of them there have been.
    checked: usize,
    /// The peers whose handshake has succeeded or failed. There is never a second one.
    settled: FxHashSet<PeerId>,
    alarms: Vec<Watched>,
    /// The peers that have been reported lost, but that another lane may reach.
    elsewhere: FxHashSet<PeerId>,
    events: VecDeque<Event>,
    machine: Arc<Machine>,
    /// The last tick found so many descriptors ready that it may have left some.
    behind: bool,
    is_signalled: bool,
}

impl Local {
    pub(crate) fn new(machine: Arc<Machine>, service: Option<Echo>) -> Result<Self> {
        let make_doorbell = || -> io::Result<_> {
            let file = Doorbell::create()?;
            Ok((Doorbell::attach(file.as_fd())?, file))
        };
        let (doorbell, file) = make_doorbell().map_err(Error::system("make a doorbell"))?;
        let unlucky = Error::system("get random bytes");
        let secret = Secret(random().map_err(&unlucky)?);
        let own =
            Address { secret: Some(secret), ..Address::new(secret.worker_id(), machine.host) };
        let poller = Poller::new(service).map_err(Error::system("make an epoll descriptor"))?;
        let listeners = connect::listen(&own, &machine.config, &poller)?;
        Ok(Self {
            rings: Rings::new(doorbell, machine.fences),
            spans: Spans::default(),
            doubt: Doubt::default(),
            chores: Chores::new(connect::timer(&poller).map_err(Error::system("make a timer"))?),
            pace: Pace::new(),
            knocks: Knocks::default(),
            roster: Roster::new(own),
            place: machine.topology.here(),
            guard: Box::new(u64::from_ne_bytes(random().map_err(unlucky)?)),
            pidfd: pidfd_open(getpid(), PidfdFlags::empty()).ok(),
            spare: Some(file.try_clone().map_err(Error::system("reserve a descriptor"))?),
            machine,
            doorbell: file,
            poller,
            listeners,
            unidentified: FxHashMap::default(),
            next_unidentified: 0,
            handshakes: FxHashMap::default(),
            checked: 0,
            settled: FxHashSet::from_iter([PeerId::OWN]),
            alarms: Vec::new(),
            elsewhere: FxHashSet::default(),
            events: VecDeque::new(),
            behind: false,
            is_signalled: false,
        })
    }

    /// For a caller that is about to send a frame, by this lane or by a remote one.
    #[inline(always)]
    pub(super) fn sending_to(&mut self, peer: PeerId) -> Option<&mut Connection> {
        self.pace.note_send();
        self.rings.get_mut(peer)
    }

    /// Shortens a sleep whose end nothing might announce.
    fn longest_sleep(&self, longest: Duration) -> Duration {
        self.doubt.due().map_or(longest, |due| longest.min(due.saturating_sub(self.pace.now())))
    }

    /// Says whether a frame has been refused at the end of its ring's span, and should be tried again.
    fn end_lap(&mut self, peer: PeerId) -> bool {
        let Some(end) = self.rings.link_mut(peer).and_then(|it| it.lane.outbound.take_lap_end())
        else {
            return false;
        };
        self.spans.end_lap(&mut self.rings, (peer, end), self.handshakes.len(), || self.pace.now());
        self.plan_for_spans();
        true
    }
}

impl Node for Local {
    fn roster(&self) -> &Roster {
        &self.roster
    }

    fn roster_mut(&mut self) -> &mut Roster {
        &mut self.roster
    }

    fn is_elsewhere(&mut self, peer: PeerId) -> bool {
        self.elsewhere.remove(&peer)
    }

    fn release(&mut self, peer: PeerId) -> bool {
        self.forget(peer);
        self.settled.remove(&peer);
        self.elsewhere.remove(&peer);
        self.knocks.close(peer);
        true
    }

    fn leave_callers(&mut self, reason: CloseReason) {
        for peer in Vec::from_iter(self.handshakes.keys().copied()) {
            self.give_up(peer, reason);
        }
    }
}

impl Lanes for Local {
    fn dial(&mut self, peer: PeerId) {
        if !self.settled.contains(&peer) && !self.handshakes.contains_key(&peer) {
            self.advance(peer, Handshake::Redial);
        }
    }

    fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        self.give_up(peer, reason);
        self.rings.leave(peer, reason);
    }

    fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// The transport has tried the ring already.
    fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        self.end_lap(peer) && self.sending_to(peer).is_some_and(|it| it.send_with(head, len, write))
    }

    #[inline(always)]
    fn poll(&mut self) -> &[PeerId] {
        self.rings.poll()
    }

    fn peek(&mut self, peer: PeerId) -> Result<Option<&[u8]>, Corrupt> {
        self.rings.reader(peer).map_or(Ok(None), |reader| reader.peek(false))
    }

    #[inline(always)]
    fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        self.rings.link_mut(peer).map_or(&[], |link| link.lane.inbound.take(range))
    }

    fn prepare_sleep(&mut self, blocked: &[PeerId]) {
        let now = self.pace.now();
        if self.rings.prepare_sleep(blocked) {
            self.doubt.raise(now);
        }
        self.settle_doubt(now);
    }
}

impl Reactor for Local {
    fn now(&self) -> Duration {
        self.pace.now()
    }

    #[inline(always)]
    fn tick_due(&mut self) -> bool {
        self.pace.tick_due(!self.handshakes.is_empty())
    }

    #[inline(always)]
    fn sends_to_skip(&mut self) -> u8 {
        self.pace.sends_to_skip()
    }

    fn tick(&mut self) {
        let now = self.pace.now();
        if self.pace.review_due(now) {
            self.review(now);
        }
        self.settle_doubt(now);
        let ready = self.poller.wait(Duration::ZERO).unwrap_or_default();
        self.behind = ready.len() > poller::BATCH / 2;
        self.handle(ready);
    }

    #[inline(always)]
    fn pause(&mut self, idleness: &mut Idleness) -> Next {
        self.pace.pause(idleness)
    }

    fn sleep(&mut self, timeout: Duration, timer: Duration) {
        let longest = self.longest_sleep(timeout.min(timer));
        let mut ready = Some(Vec::new());
        self.rings.sleep(|| ready = self.poller.wait(longest));
        self.is_signalled = ready.is_none();
        self.handle(ready.unwrap_or_default());
    }

    fn take_signal(&mut self) -> bool {
        std::mem::take(&mut self.is_signalled)
    }

    fn arm(&mut self, longest: Duration) -> Option<Duration> {
        // An edge-triggered host would never hear of what was left.
        (!self.behind && self.rings.fall_asleep()).then(|| self.longest_sleep(longest))
    }

    fn knock(&mut self, awaits: &dyn Fn(PeerId) -> bool, last: bool) -> Duration {
        self.knock_if_due(awaits, last)
    }

    #[inline]
    fn set_backlogged(&mut self, peer: PeerId, backlogged: bool) {
        self.rings.set_backlogged(peer, backlogged);
    }

    fn poller(&self) -> Option<&Poller> {
        Some(&self.poller)
    }

    fn life_lock(&self) -> Option<LifeLock> {
        LifeLock::map(self.doorbell.as_fd()).ok()
    }
}
