//! Which mover carries a large message, and why.
//!
//! A receiver starts each class of message on the way that is expected to be fastest, from the two
//! workers' places, the HCAs and any [`Profile`]. It then corrects that from the traffic itself. A
//! [`Forecast`] shows the starting point, for this machine or another.
//!
//! ```
//! use nearwire::{Config, Mover, numa::Topology, route::{Buffers, Forecast}};
//!
//! let machine = Topology::synthetic("pack:2 numa:1 core:64 pu:1 hca(socket=0 gbps=200)")?;
//! let (receiver, sender) = (machine.place_of(&[0]), machine.place_of(&[64]));
//! let forecast = Forecast::new(&Config::default(), &machine, receiver, Some(sender))?;
//! assert_eq!(forecast.choice(64 << 10, Buffers::Heap).mover, Mover::Mapped);
//! assert_eq!(forecast.choice(128 << 10, Buffers::Heap).mover, Mover::Rdma);
//! # Ok::<(), nearwire::Error>(())
//! ```

mod costs;
mod forecast;
mod loopback;
mod planner;
mod probe;
mod profile;
#[cfg(test)]
mod tests;
mod tuner;

use std::time::Duration;

pub use forecast::{Choice, Forecast};
pub(crate) use planner::Planner;
pub use profile::Profile;
use tuner::Tuner;

use crate::{
    mover::{Mover, Movers},
    numa::{Place, Site},
    protocol::{Advice, BufferKind, Class, EAGER_CEILING, EAGER_FLOOR},
};

/// Where a message is sent from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Buffers {
    /// A [`Buffer`](crate::Buffer) of the shared heap.
    Heap,
    /// Any other memory.
    Malloc,
}

impl Buffers {
    pub(crate) fn of(class: Class) -> Self {
        if class.kind == BufferKind::Heap { Self::Heap } else { Self::Malloc }
    }
}

/// A mover, and who drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{mover}{}", if *helped { " with the sender's help" } else { "" })]
pub(crate) struct Way {
    pub(crate) mover: Mover,
    /// The sender is invited to copy half.
    pub(crate) helped: bool,
}

impl Way {
    pub(crate) const RING: Self = Self { mover: Mover::Ring, helped: false };
    pub(crate) const RDMA: Self = Self { mover: Mover::Rdma, helped: false };
}

/// The ways from one peer. Like the protocol, it does no I/O and is told the time.
#[derive(Debug)]
pub(crate) struct Route {
    planner: Planner,
    site: Site,
    movers: Movers,
    rails: u16,
    /// How many local ranks the tuners were planned for.
    local_ranks: usize,
    tuners: Vec<(Class, Tuner)>,
}

impl Route {
    /// The rails that [`Mover::Rdma`] should use: bit `n` is the worker's rail `n`.
    pub(crate) fn rails(&self) -> u16 {
        self.rails
    }

    /// `None` for a remote peer.
    pub(crate) fn local_place(&self) -> Option<Place> {
        if let Site::Local(place) = self.site { Some(place) } else { None }
    }

    pub(crate) fn site(&self) -> Site {
        self.site
    }

    /// The way that leads for each class that has had a message.
    pub(crate) fn leaders(&self) -> impl Iterator<Item = (Class, Way)> {
        self.tuners.iter().map(|(class, tuner)| (*class, tuner.leader))
    }

    /// Stops using a mover that does not work with this peer, and starts measuring afresh.
    pub(crate) fn forbid(&mut self, mover: Mover) {
        self.movers = self.movers.without(mover);
        self.tuners.retain(|(_, tuner)| !tuner.considers(mover));
    }

    /// A message of `class` is about to be fetched. Returns the way for it.
    pub(crate) fn begin(&mut self, class: Class, now: impl Fn() -> Duration) -> Way {
        self.tuner(class).begin(true, now)
    }

    /// The way, with no trial, from a sender that has many peers to serve. It has little of its ring, and no time to
    /// help with a message of moderate length.
    pub(crate) fn past_ring(&self, class: Class) -> Option<Way> {
        let mover =
            planner::direct_mover(self.movers, class).filter(|_| class.longest() > EAGER_FLOOR)?;
        Some(Way { mover, helped: class.longest() > EAGER_CEILING })
    }

    /// The sender has begun to put a message of `class` in the lane, without asking.
    pub(crate) fn begin_eager(&mut self, class: Class, now: impl Fn() -> Duration) {
        self.tuner(class).begin(false, now);
    }

    fn tuner(&mut self, class: Class) -> &mut Tuner {
        let (local, ranks) = (self.local_place().is_some(), self.planner.local_ranks());
        if local && std::mem::replace(&mut self.local_ranks, ranks) != ranks {
            self.tuners.retain(|(_, tuner)| !tuner.considers(Mover::Rdma));
        }
        let at = self.tuners.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
            let mut ways = self.planner.ways(self.site, self.movers, class);
            ways.iter_mut().for_each(|(_, time)| *time /= class.longest() as f64);
            self.tuners.push((class, Tuner::new(ways, local)));
            self.tuners.len() - 1
        });
        &mut self.tuners[at].1
    }

    /// A message of `len` bytes has arrived by `way`. Returns the class's way, if that has changed.
    pub(crate) fn end(
        &mut self,
        class: Class,
        way: Way,
        len: usize,
        now: impl Fn() -> Duration,
    ) -> Option<Way> {
        self.tuners.iter_mut().find(|(known, _)| *known == class)?.1.end(way, len, now)
    }

    /// A message that is bound for the ring may as well be sent without asking first.
    pub(crate) fn advise(&self, advice: Advice, class: Class) -> Advice {
        let tuner = self.tuners.iter().find(|(known, _)| *known == class);
        let ring = |tuner: &Tuner| tuner.way() == Way::RING && !tuner.wants_probe();
        advice.with(class, tuner.is_some_and(|(_, tuner)| ring(tuner)))
    }
}
