//! Routes on machines with HCAs.

use super::*;
use crate::{numa::Topology, protocol::EAGER_CEILING};

const FAR: usize = 64;
const FAST: &str = "hca(socket=0 gbps=200)";

fn planner(cards: &str, config: &Config) -> (Planner, impl Fn(usize) -> Site + use<>) {
    let machine = Topology::synthetic(&format!("pack:2 numa:2 l3:4 core:8 pu:1 {cards}")).unwrap();
    let planner = Planner::new(config, Default::default(), machine.place_of(&[0]), machine.hcas());
    (planner, move |cpu| Site::Local(machine.place_of(&[cpu])))
}

fn across_sockets() -> Route {
    let (planner, at) = planner(FAST, &Config::default());
    planner.route(at(FAR))
}

#[test]
fn up_to_32_kib_a_buffer_of_the_heap_starts_on_the_ring_at_any_distance() {
    let (planner, at) = planner("", &Config::default());
    for cpu in [1, 8, 32, FAR] {
        let first = |len| {
            planner.route(at(cpu)).begin(Class::of(len, BufferKind::Heap), || Duration::ZERO).mover
        };
        assert_eq!(
            [16 << 10, 32 << 10, 64 << 10].map(first),
            [Mover::Ring, Mover::Ring, Mover::Mapped]
        );
    }
}

/// How many messages go before the first of eight in a row that `are` so. A probe is only one.
fn lag(ways: &[Way], are: impl Fn(&Way) -> bool) -> usize {
    ways.windows(8).position(|run| run.iter().all(&are)).unwrap_or(ways.len())
}

#[test]
fn the_route_follows_a_card_that_slows_down_and_recovers_within_200_transfers() {
    for len in (17..=22).map(|power| 1 << power) {
        for (slow, best) in [(14.0, HELPED), (8.0, Way::RING), (2.0, HELPED), (0.6, Way::RING)] {
            let mut stream = Traffic { best, ..Traffic::on(across_sockets(), len) };
            assert_eq!(stream.run_at(300, 22.0)[0], Way::RDMA);
            // The spells vary, so that the change falls on every part of an epoch and a trial.
            for spell in (0..24).map(|turn| 2000 + 37 * turn) {
                let case = format!("{len} bytes, {slow} GB/s, spell {spell}");
                let ways = stream.run_at(spell, slow);
                assert!(lag(&ways, |&way| way != Way::RDMA) <= 200, "{case}");
                assert!(share(&ways[200..], Way::RDMA) < 0.2, "{case}");
                let ways = stream.run_at(spell, 22.0);
                assert!(lag(&ways, |&way| way == Way::RDMA) <= 200, "{case}");
                assert!(share(&ways[200..], Way::RDMA) > 0.75, "{case}");
            }
        }
    }
}

#[test]
fn watching_a_slow_card_costs_a_bounded_share_of_the_time() {
    for (slow, most) in [(8.0, 1.08), (1.6, 1.15), (0.01, 1.35)] {
        let mut stream = Traffic::on(across_sockets(), 1 << 20);
        stream.run_at(2000, slow);
        let before = stream.clock;
        stream.run_at(100_000, slow);
        let ratio = (stream.clock - before).as_nanos() as f64 / (1e5 * 1048576.0 / 16.0);
        assert!(ratio < most, "{ratio} at {slow} GB/s");
    }
}

#[test]
fn loopback_that_the_costs_rule_out_is_never_tried() {
    let (usual, full) = (Config::default(), Config { local_ranks: Some(128), ..Config::default() });
    let forbidden = Config { loopback: false, ..Config::default() };
    for (cards, config, cpu) in [
        ("hca(gbps=800) hca(gbps=800)", &usual, 32),
        ("hca(gbps=100) hca(gbps=100) hca(gbps=100)", &usual, FAR),
        ("hca(software)", &usual, FAR),
        (FAST, &usual, usize::MAX),
        (FAST, &full, FAR),
        (FAST, &forbidden, FAR),
    ] {
        let (planner, at) = planner(cards, config);
        let ways = Traffic::on(planner.route(at(cpu)), 4 << 20).run_at(5000, 100.0);
        assert_eq!(share(&ways, Way::RDMA), 0.0, "{cards} to CPU {cpu}");
    }
}

#[test]
fn loopback_ends_when_more_local_peers_connect() {
    let (planner, at) = planner(FAST, &Config::default());
    let mut stream = Traffic::on(planner.route(at(FAR)), 1 << 20);
    planner.route(Site::Remote);
    assert_eq!(stream.run_at(20, 22.0), [Way::RDMA; 20]);
    planner.route(at(1));
    assert_eq!(share(&stream.run_at(5000, 22.0), Way::RDMA), 0.0);
}

#[test]
fn loopback_can_be_forced_and_then_forbidden() {
    let (planner, at) = planner("hca(software)", &Config::default().movers([Mover::Rdma]));
    let mut stream = Traffic::on(planner.route(at(1)), 16 << 10);
    assert_eq!((share(&stream.run_at(5000, 0.1), Way::RDMA), stream.route.rails()), (1.0, 1));
    stream.route.forbid(Mover::Rdma);
    assert_eq!(share(&stream.run_at(5000, 0.1), Way::RING), 1.0);
}

#[test]
fn rails_are_ordered_by_nearness_and_only_fast_ones_carry_loopback() {
    let cards = "hca(software) hca(node=2) hca(node=1) hca(node=0 gbps=25) hca(node=0)";
    let (planner, at) = planner(cards, &Config::default());
    assert_eq!(planner.rails_by_nearness(), [4, 2, 1, 3, 0]);
    assert_eq!(planner.route(at(FAR)).rails(), 0b10110);
    assert_eq!(planner.route(Site::Remote).rails(), 0b11111);
    let (planner, _) = self::planner(&"hca()".repeat(20), &Config::default());
    assert_eq!(planner.route(Site::Remote).rails(), u16::MAX);
}

#[test]
fn a_remote_peer_has_the_lane_and_rdma_and_long_messages_keep_to_rdma() {
    let (planner, _) = planner(FAST, &Config::default());
    let movers = |stream: &mut Traffic| movers_of(&stream.run_at(20_000, 1.0));
    let mut short = Traffic::on(planner.route(Site::Remote), EAGER_CEILING);
    assert_eq!(movers(&mut short), Movers::from_iter([Mover::Ring, Mover::Rdma]));
    let mut long = Traffic::on(planner.route(Site::Remote), EAGER_CEILING + 1);
    assert_eq!(movers(&mut long), Movers::from_iter([Mover::Rdma]));
    long.route.forbid(Mover::Rdma);
    assert_eq!(movers(&mut long), Movers::from_iter([Mover::Ring]));
}

#[test]
fn xpmem_stands_in_for_cma_until_it_is_forbidden() {
    let (planner, at) = planner("", &Config::default().movers([Mover::Cma, Mover::Xpmem]));
    let (mut route, class) = (planner.route(at(1)), Class::of(LEN, BufferKind::Private));
    assert_eq!(route.begin(class, Duration::default), Way { mover: Mover::Xpmem, helped: true });
    route.forbid(Mover::Xpmem);
    assert_eq!(route.begin(class, Duration::default).mover, Mover::Cma);
}
