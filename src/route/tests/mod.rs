mod cards;

use std::cell::Cell;

use super::*;
use crate::{config::Config, numa::Place, protocol::BufferKind};

const LEN: usize = 256 << 10;
const HELPED: Way = Way { mover: Mover::Mapped, helped: true };

/// One peer's messages of one class, in made-up time.
struct Traffic {
    route: Route,
    class: Class,
    clock: Cell<Duration>,
    /// Between one message and the next.
    gap: Duration,
}

impl Traffic {
    fn new(movers: Movers, kind: BufferKind) -> Self {
        let place = Place { l3: Some(0), ..Place::default() };
        let config = Config { movers, ..Config::default() };
        let planner = Planner::new(&config, Default::default(), place, Vec::new());
        let (route, class) = (planner.route(Site::Local(place)), Class::of(LEN, kind));
        Self { route, class, clock: Cell::default(), gap: Duration::ZERO }
    }

    /// Moves `count` messages, each in the `micros` that its way takes, and returns their ways.
    fn run(&mut self, count: usize, mut micros: impl FnMut(Way) -> u64) -> Vec<Way> {
        let clock = &self.clock;
        let mut one = || {
            clock.set(clock.get() + self.gap);
            let way = self.route.begin(self.class, || clock.get());
            clock.set(clock.get() + Duration::from_micros(micros(way)));
            self.route.end(self.class, way, LEN, || clock.get());
            way
        };
        (0..count).map(|_| one()).collect()
    }
}

fn share(ways: &[Way], way: Way) -> f64 {
    ways.iter().filter(|&&taken| taken == way).count() as f64 / ways.len() as f64
}

fn movers_of(ways: &[Way]) -> Movers {
    ways.iter().map(|way| way.mover).collect()
}

fn favouring(best: Way) -> impl Fn(Way) -> u64 {
    move |way| if way == best { 10 } else { 15 }
}

#[test]
fn measurement_overrules_the_first_choice_and_trials_stay_a_small_share() {
    for gap in [Duration::ZERO, Duration::from_millis(50)] {
        let mut traffic = Traffic { gap, ..Traffic::new(Movers::AUTO, BufferKind::Heap) };
        assert_eq!(traffic.run(2000, favouring(Way::RING))[0], HELPED);
        let ways = traffic.run(30_000, favouring(Way::RING));
        assert!((0.92..1.0).contains(&share(&ways, Way::RING)), "{}", share(&ways, Way::RING));
        assert_ne!(traffic.route.advise(Advice::default(), traffic.class), Advice::default());
    }
}

#[test]
fn a_leader_that_slows_down_is_replaced() {
    let mut traffic = Traffic::new(Movers::AUTO, BufferKind::Heap);
    traffic.run(5000, favouring(HELPED));
    let slowed = |way| if way == HELPED { 60 } else { 15 };
    traffic.run(600, slowed);
    assert!(share(&traffic.run(10_000, slowed), HELPED) < 0.05);
}

#[test]
fn occasional_stalls_do_not_unseat_the_best_way() {
    let (mut traffic, mut count) = (Traffic::new(Movers::AUTO, BufferKind::Heap), 0);
    let ways = traffic.run(30_000, |way| {
        count += 1;
        favouring(HELPED)(way) + if count % 211 == 0 { 3000 } else { 0 }
    });
    assert!(share(&ways, HELPED) > 0.9, "{}", share(&ways, HELPED));
}

#[test]
fn only_allowed_movers_are_tried_and_the_ring_is_the_last_resort() {
    let movers_used = |traffic: &mut Traffic| movers_of(&traffic.run(5000, |_| 10));
    let only = |mover| Movers::from_iter([mover]);
    let mut traffic = Traffic::new(only(Mover::Mapped), BufferKind::Private);
    assert_eq!(movers_used(&mut traffic), only(Mover::Ring));

    let mut traffic = Traffic::new(only(Mover::Cma), BufferKind::Heap);
    assert_eq!(movers_used(&mut traffic), only(Mover::Cma));
    traffic.route.forbid(Mover::Cma);
    assert_eq!(movers_used(&mut traffic), only(Mover::Ring));
}
