//! What one worker knows before any traffic, and the ways that it expects to be fastest.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{
    Buffers, Profile, Route, Way, costs,
    loopback::Loopback,
    profile::{Curve, Subject},
};
use crate::{
    config::Config,
    mover::{Mover, Movers},
    numa::{Distance, Hca, Place, Site},
    protocol::{BufferKind, Class, EAGER_CEILING},
    rdma::rail::RailAddress,
};

/// A route names its rails in a mask of this many bits.
pub(super) const MOST_RAILS: usize = u16::BITS as usize;
/// Half of a shorter message is copied before the sender has read the request for help.
const HELP_FROM: usize = 16 << 10;
/// A rail that is this many times slower than another gets the lane last, however near it is.
const SLOW_RATIO: f64 = 4.0;

/// Makes one worker's routes. Clones share the count of local peers.
#[derive(Clone, Debug)]
pub(crate) struct Planner {
    movers: Movers,
    loopback: bool,
    profile: Arc<Profile>,
    pub(crate) place: Place,
    pub(super) rails: Arc<[Hca]>,
    /// The bytes that the registration cache holds. Peers are taken to have the same.
    cache: usize,
    /// The local ranks that the settings speak of.
    declared: usize,
    /// This worker, and the local peers that have had a route.
    met: Arc<AtomicUsize>,
}

impl Planner {
    /// For a worker at `place`, with `rails` in its own order. Only the first 16 count.
    pub(crate) fn new(
        config: &Config,
        profile: Arc<Profile>,
        place: Place,
        rails: Vec<Hca>,
    ) -> Self {
        Self {
            movers: config.movers,
            loopback: config.loopback,
            place,
            profile,
            rails: rails.into_iter().take(MOST_RAILS).collect(),
            cache: 0,
            declared: config.local_ranks.unwrap_or_default().max(2),
            met: Arc::new(AtomicUsize::new(1)),
        }
    }

    /// For a worker whose registration cache holds up to `bytes`.
    pub(crate) fn with_cache(self, bytes: usize) -> Self {
        Self { cache: bytes, ..self }
    }

    /// Whether a plain buffer of this class stays registered between messages.
    pub(super) fn is_cached(&self, class: Class) -> bool {
        // A buffer is seldom aligned, so one of just the cache's size would not fit.
        class.longest() < self.cache
    }

    /// For routes that are made from now on.
    pub(crate) fn expect_local_ranks(&mut self, ranks: usize) {
        self.declared = self.declared.max(ranks);
    }

    /// The indexes of the rails: hardware first, then those that are not slow, then the nearest, then the fastest.
    pub(crate) fn rails_by_nearness(&self) -> Vec<usize> {
        let rank = |hca: &Hca| match self.place.distance(hca.place) {
            Distance::Core | Distance::Cache | Distance::Node => 0,
            Distance::Socket => 1,
            Distance::Unknown => 2,
            Distance::Machine => 3,
        };
        let key = |hca: &Hca| (hca.software, self.is_slow(hca), rank(hca));
        let mut order = Vec::from_iter(0..self.rails.len());
        order.sort_by(|&a, &b| {
            let (a, b) = (&self.rails[a], &self.rails[b]);
            key(a).cmp(&key(b)).then(costs::rail_rate(b).total_cmp(&costs::rail_rate(a)))
        });
        order
    }

    /// Each rail's `farness`, as its address has it.
    pub(crate) fn farness(&self) -> Vec<u8> {
        let mut farness = vec![0; self.rails.len()];
        for (place, rail) in (0..).zip(self.rails_by_nearness()) {
            farness[rail] = place + RailAddress::SLOW * u8::from(self.is_slow(&self.rails[rail]));
        }
        farness
    }

    /// As a management card is beside the fabric's.
    fn is_slow(&self, hca: &Hca) -> bool {
        self.rails.iter().any(|other| costs::rail_rate(other) >= SLOW_RATIO * costs::rail_rate(hca))
    }

    /// The route from a newly connected peer.
    pub(crate) fn route(&self, site: Site) -> Route {
        if let Site::Local(_) = site {
            // Relaxed: only the worker's own thread counts, and the count guards nothing.
            self.met.fetch_add(1, Relaxed);
        }
        Route {
            planner: self.clone(),
            site,
            movers: self.movers,
            rails: self.rails(site),
            local_ranks: self.local_ranks(),
            tuners: Vec::new(),
        }
    }

    /// Says where a peer is.
    pub(crate) fn describe(&self, site: Site) -> String {
        match site {
            Site::Local(theirs) => self.place.distance(theirs).to_string(),
            Site::Remote => "over RDMA".into(),
            Site::Tcp => "over TCP".into(),
        }
    }

    /// The nanoseconds that a message of plain memory should take, to the nearest class.
    pub(crate) fn expected_time(&self, site: Site, len: usize) -> f64 {
        let class = Class::of(len.min(isize::MAX as usize), BufferKind::Private);
        let time = self.ways(site, self.movers, class)[0].1;
        time * (len as f64 / class.longest() as f64).max(0.5)
    }

    pub(super) fn local_ranks(&self) -> usize {
        // Relaxed: as in `route`.
        self.met.load(Relaxed).max(self.declared)
    }

    pub(super) fn rails(&self, site: Site) -> u16 {
        match site {
            Site::Local(theirs) => self.loopback(theirs).map_or(0, |loopback| loopback.rails),
            Site::Remote => ((1u32 << self.rails.len()) - 1) as u16,
            Site::Tcp => 0,
        }
    }

    pub(super) fn loopback(&self, theirs: Place) -> Option<Loopback> {
        Loopback::between(self.place, theirs, &self.rails).filter(|_| self.loopback)
    }

    /// The ways worth trying, cheapest first, with the nanoseconds that the longest message of
    /// `class` should take. There is at least one.
    pub(super) fn ways(&self, site: Site, movers: Movers, class: Class) -> Vec<(Way, f64)> {
        let mut ways = match site {
            Site::Local(theirs) => self.local_ways(theirs, movers, class),
            Site::Remote => self.remote_ways(movers, class),
            Site::Tcp => vec![(Way::RING, costs::by_tcp(class))],
        };
        ways.sort_by(|a, b| a.1.total_cmp(&b.1));
        ways
    }

    fn local_ways(&self, theirs: Place, movers: Movers, class: Class) -> Vec<(Way, f64)> {
        let cost = |way| (way, self.cpu_time(theirs, way, movers, class));
        let mut ways = Vec::from_iter(cpu_ways(movers, class).map(cost));
        // A trial of loopback loads an HCA that others need, so it must be expected to win.
        let loopback = self.loopback(theirs).filter(|_| movers.contains(Mover::Rdma));
        if let Some(time) = loopback.map(|loopback| self.loopback_time(theirs, loopback, class))
            && ways.iter().all(|&(_, other)| time < other)
        {
            ways.push((Way::RDMA, time));
        }
        if ways.is_empty() {
            ways.push(cost(Way::RING));
        }
        ways
    }

    fn cpu_time(&self, theirs: Place, way: Way, movers: Movers, class: Class) -> f64 {
        let guess = |way| costs::by_cpu(way, class, self.place.distance(theirs));
        let Some((subject, curve)) = self.curve(theirs, way, class) else { return guess(way) };
        // A curve is of the best of the ways that it covers. The guesses still rank those.
        let covered = cpu_ways(movers, class)
            .filter(|other| subject.mover.is_none_or(|mover| mover == other.mover));
        curve.time(class.longest()) * guess(way) / covered.map(guess).fold(guess(way), f64::min)
    }

    pub(super) fn loopback_time(&self, theirs: Place, loopback: Loopback, class: Class) -> f64 {
        let rate = loopback.rate(self.local_ranks());
        match self.curve(theirs, Way::RDMA, class) {
            // A curve is of one pair that has the rails to itself.
            Some((_, curve)) => curve.time(class.longest()) * loopback.rate(2) / rate,
            None => costs::by_rdma(class, loopback.rails.count_ones(), rate, self.is_cached(class)),
        }
    }

    pub(super) fn curve(&self, theirs: Place, way: Way, class: Class) -> Option<&(Subject, Curve)> {
        self.profile.curve(Subject {
            mover: Some(way.mover),
            between: Some(self.place.distance(theirs)),
            buffers: Some(Buffers::of(class)),
            far: self.loopback(theirs).map(|loopback| loopback.far),
        })
    }

    fn remote_ways(&self, movers: Movers, class: Class) -> Vec<(Way, f64)> {
        let rails = &self.rails;
        let Some(&nearest) = self.rails_by_nearness().first() else {
            return vec![(Way::RING, 1.0)];
        };
        let rate = rails.iter().map(costs::rail_rate).sum();
        let rdma =
            (Way::RDMA, costs::by_rdma(class, rails.len() as u32, rate, self.is_cached(class)));
        let lane = (Way::RING, costs::by_lane(class, &rails[nearest]));
        // For a long message, a trial of the lane would idle the other rails.
        let tries_lane = movers.contains(Mover::Ring) && class.longest() <= EAGER_CEILING;
        match (movers.contains(Mover::Rdma), tries_lane) {
            (true, true) => vec![lane, rdma],
            (true, false) => vec![rdma],
            (false, _) => vec![lane],
        }
    }
}

/// Each of these is never slower than the next, so only the first is tried.
pub(super) fn direct_mover(movers: Movers, class: Class) -> Option<Mover> {
    [Mover::Mapped, Mover::Xpmem, Mover::Cma]
        .into_iter()
        .filter(|&mover| mover != Mover::Mapped || class.kind == BufferKind::Heap)
        .find(|&mover| movers.contains(mover))
}

fn cpu_ways(movers: Movers, class: Class) -> impl Iterator<Item = Way> {
    let alone = direct_mover(movers, class).map(|mover| Way { mover, helped: false });
    let helped =
        alone.filter(|_| class.longest() >= HELP_FROM).map(|way| Way { helped: true, ..way });
    [movers.contains(Mover::Ring).then_some(Way::RING), alone, helped].into_iter().flatten()
}
