//! What a rank's code is given.

use std::{error::Error, fmt, time::Duration};

use super::costs;
use crate::{
    Endpoint, Group, Worker,
    protocol::PeerId,
    transport::simulated::{Act, Cue, Pause, Port, Simulated, rails::Change, rank_of},
};

/// What a rank's code returns. An error fails the run, so `?` works on almost anything.
pub type RankResult<T = ()> = Result<T, Box<dyn Error>>;

/// One rank of a running simulation.
#[derive(Debug)]
pub struct Rank {
    /// Its worker, which is dropped when the rank returns. It works only inside this rank.
    pub worker: Worker,
    peers: Vec<Endpoint>,
    pub(super) port: Port,
}

impl Rank {
    pub(super) fn new(mut worker: Worker, port: Port) -> crate::Result<Self> {
        let peers = port.medium.addresses.iter().map(|address| worker.connect(address));
        Ok(Self { peers: peers.collect::<Result<_, _>>()?, worker, port })
    }

    /// This rank's number, from 0.
    pub fn index(&self) -> usize {
        self.port.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// The endpoint of a rank, which may be this one.
    ///
    /// # Panics
    /// If there is no such rank.
    #[track_caller]
    pub fn peer(&self, index: usize) -> Endpoint {
        let last = self.size() - 1;
        assert!(index <= last, "there is no rank {index}; they are 0 to {last}");
        self.peers[index]
    }

    /// The endpoints of all ranks, in order.
    pub fn peers(&self) -> Vec<Endpoint> {
        self.peers.clone()
    }

    /// The group of all ranks, placed by the [`Layout`](super::Layout).
    pub fn world(&mut self) -> crate::Result<Group> {
        let places: Vec<_> = self.port.medium.lock().ranks.iter().map(|rank| rank.place).collect();
        Group::with_places(
            &mut self.worker,
            self.port.medium.addresses.iter().map(|it| (**it).clone()).zip(places),
        )
    }

    /// The rank behind an endpoint, such as the source of a message.
    ///
    /// # Panics
    /// If the endpoint is not one of [`peers`](Self::peers).
    #[track_caller]
    pub fn index_of(&self, endpoint: Endpoint) -> usize {
        let index = rank_of(self.index(), PeerId(endpoint.number));
        let known = self.peers.get(index) == Some(&endpoint);
        assert!(known, "{endpoint:?} is not one of rank {}'s peers", self.index());
        index
    }

    /// The virtual time since the run began.
    pub fn now(&self) -> Duration {
        self.port.medium.lock().now
    }

    /// Lets virtual time pass with no call to the worker, as a computation would. Meanwhile its service
    /// does what peers are waiting for, as the service thread would.
    pub fn work(&self, time: Duration) {
        let end = self.now().saturating_add(time);
        let is_knocked = self.port.medium.lock().ranks[self.index()].knocked;
        let is_needed = is_knocked || self.worker.core.read(|engine| engine.has_tasks());
        let mut next = if is_needed { costs::KNOCK } else { Duration::MAX };
        loop {
            if self.port.pause(Pause::Work(end.saturating_sub(self.now()).min(next))) == Cue::Stop {
                self.leave_word();
                return self.port.unwind();
            }
            if self.now() >= end {
                // What it has not got to yet is for the next work.
                self.port.medium.lock().ranks[self.index()].knocked &= time <= costs::KNOCK;
                return;
            }
            next = self.worker.core.stand_in(&|| self.now() >= end).unwrap_or(Duration::MAX);
        }
    }

    /// Ends this rank here, as SIGKILL would. The run goes on without it.
    pub fn die(&self) -> ! {
        self.port.pause(Pause::Die);
        loop {
            self.port.unwind();
        }
    }

    /// Takes this host's link on `rail` down, from now until it is restored.
    ///
    /// # Panics
    /// If there is no such rail, as do the next two.
    #[track_caller]
    pub fn cut_rail(&self, rail: usize) {
        self.change_rail(rail, Change::Cut(Duration::MAX));
    }

    /// Brings that link up again.
    #[track_caller]
    pub fn restore_rail(&self, rail: usize) {
        self.change_rail(rail, Change::Restore);
    }

    /// Makes that link take `factor` times as long as its rate says. Nothing tells the workers.
    #[track_caller]
    pub fn slow_rail(&self, rail: usize, factor: u32) {
        self.change_rail(rail, Change::Slow(factor));
    }

    /// Takes this host's Ethernet down, from now until it is restored.
    pub fn cut_ethernet(&self) {
        self.port.act(Act::Cable(Change::Cut(Duration::MAX)));
    }

    /// Brings it up again.
    pub fn restore_ethernet(&self) {
        self.port.act(Act::Cable(Change::Restore));
    }

    #[track_caller]
    fn change_rail(&self, rail: usize, change: Change) {
        let rails = self.port.medium.rails;
        assert!(rail < rails, "there is no rail {rail}; the simulation has {rails}");
        self.port.act(Act::Rail(rail as u8, change));
    }

    /// Adds a line to the timeline. It changes neither the run nor its trace.
    pub fn note(&self, text: impl fmt::Display) {
        self.port.act(Act::Note(text.to_string()));
    }

    /// Checks nearwire's own books against the frames that have passed: no eager credit has been
    /// made or lost, and no peer has made this rank hold more than its budget and its loans.
    pub fn audit(&self) -> RankResult {
        self.worker.core.read(|engine| {
            let (protocol, node) = engine.layers();
            let mut flows = node.downcast_ref().into_iter().flat_map(Simulated::flows);
            flows.try_for_each(|(peer, sent, read)| {
                protocol.audit(peer, sent, read).map_err(|fault| {
                    let rank = rank_of(self.index(), peer);
                    format!("the credit with rank {rank} does not add up: {fault}").into()
                })
            })
        })
    }

    pub(super) fn leave_word(&self) {
        self.port.leave_word(|| self.worker.core.read(|engine| engine.snapshot(None)));
    }
}
