mod cards;

use super::*;
use crate::{config::Config, numa::Place, protocol::BufferKind};

const LEN: usize = 256 << 10;
const HELPED: Way = Way { mover: Mover::Mapped, helped: true };

/// One peer's messages of one class, in made-up time, from a sender that follows advice.
struct Traffic {
    route: Route,
    len: usize,
    class: Class,
    advice: Advice,
    clock: Duration,
    /// Between one message and the next.
    gap: Duration,
    /// Beside a card, the shared-memory way that goes at 16 GB/s. The others go at 12.
    best: Way,
}

impl Traffic {
    fn on(route: Route, len: usize) -> Self {
        let (class, (advice, clock, gap)) = (Class::of(len, BufferKind::Heap), Default::default());
        Self { route, len, class, advice, clock, gap, best: HELPED }
    }

    fn new(movers: Movers, kind: BufferKind) -> Self {
        let place = Place { l3: Some(0), ..Place::default() };
        let config = Config { movers, ..Config::default() };
        let planner = Planner::new(&config, Default::default(), place, Vec::new());
        Self { class: Class::of(LEN, kind), ..Self::on(planner.route(Site::Local(place)), LEN) }
    }

    /// Moves `count` messages, each in the `nanos` that its way takes, and returns their ways.
    fn run(&mut self, count: usize, mut nanos: impl FnMut(Way) -> u64) -> Vec<Way> {
        let one = |_| {
            self.clock += self.gap;
            let way = if self.advice == Advice::default() {
                self.route.begin(self.class, || self.clock)
            } else {
                self.route.begin_eager(self.class, || self.clock);
                Way::RING
            };
            self.clock += Duration::from_nanos(nanos(way));
            self.route.end(self.class, way, self.len, || self.clock);
            self.advice = self.route.advise(self.advice, self.class);
            way
        };
        (0..count).map(one).collect()
    }

    /// The same, with the card at `rate` GB/s.
    fn run_at(&mut self, count: usize, rate: f64) -> Vec<Way> {
        let (len, best) = (self.len as f64, self.best);
        let by_cpu = |way| if way == best { 16.0 } else { 12.0 };
        self.run(count, |way| (len / if way == Way::RDMA { rate } else { by_cpu(way) }) as u64)
    }
}

fn share(ways: &[Way], way: Way) -> f64 {
    ways.iter().filter(|&&taken| taken == way).count() as f64 / ways.len() as f64
}

fn movers_of(ways: &[Way]) -> Movers {
    ways.iter().map(|way| way.mover).collect()
}

fn favouring(best: Way) -> impl Fn(Way) -> u64 {
    move |way| if way == best { 10_000 } else { 15_000 }
}

#[test]
fn measurement_overrules_the_first_choice_and_trials_stay_a_small_share() {
    for gap in [Duration::ZERO, Duration::from_millis(50)] {
        let mut traffic = Traffic { gap, ..Traffic::new(Movers::AUTO, BufferKind::Heap) };
        assert_eq!(traffic.run(2000, favouring(Way::RING))[0], HELPED);
        let ways = traffic.run(30_000, favouring(Way::RING));
        assert!((0.92..1.0).contains(&share(&ways, Way::RING)), "{}", share(&ways, Way::RING));
        assert_ne!(traffic.advice, Advice::default());
    }
}

#[test]
fn a_leader_that_slows_down_is_replaced() {
    let mut traffic = Traffic::new(Movers::AUTO, BufferKind::Heap);
    traffic.run(5000, favouring(HELPED));
    let slowed = |way| if way == HELPED { 60_000 } else { 15_000 };
    traffic.run(600, slowed);
    assert!(share(&traffic.run(10_000, slowed), HELPED) < 0.05);
}

#[test]
fn occasional_stalls_do_not_unseat_the_best_way() {
    let (mut traffic, mut count) = (Traffic::new(Movers::AUTO, BufferKind::Heap), 0);
    let ways = traffic.run(30_000, |way| {
        count += 1;
        favouring(HELPED)(way) + if count % 211 == 0 { 3_000_000 } else { 0 }
    });
    assert!(share(&ways, HELPED) > 0.9, "{}", share(&ways, HELPED));
}

#[test]
fn in_a_ping_pong_one_side_s_trial_does_not_set_off_the_other_s() {
    let side = || {
        let route = Traffic::new(Movers::AUTO, BufferKind::Private).route;
        Traffic { class: Class::of(16 << 10, BufferKind::Private), ..Traffic::on(route, 16 << 10) }
    };
    let (mut sides, mut ways) = ([side(), side()], Vec::new());
    // So that their epochs do not end together.
    sides[0].run(700, |_| 2000);
    let nanos = |way| if way == Way::RING { 1000 } else { 4000 };
    for turn in 0..400_000 {
        let way = sides[turn % 2].run(1, nanos)[0];
        sides[1 - turn % 2].gap = Duration::from_nanos(nanos(way));
        ways.push(way);
    }
    assert!(share(&ways, Way::RING) > 0.98, "{}", share(&ways, Way::RING));
}

#[test]
fn only_allowed_movers_are_tried_and_the_ring_is_the_last_resort() {
    let movers_used = |traffic: &mut Traffic| movers_of(&traffic.run(5000, |_| 10_000));
    let only = |mover| Movers::from_iter([mover]);
    let mut traffic = Traffic::new(only(Mover::Mapped), BufferKind::Private);
    assert_eq!(movers_used(&mut traffic), only(Mover::Ring));

    let mut traffic = Traffic::new(only(Mover::Cma), BufferKind::Heap);
    assert_eq!(movers_used(&mut traffic), only(Mover::Cma));
    traffic.route.forbid(Mover::Cma);
    assert_eq!(movers_used(&mut traffic), only(Mover::Ring));
}
