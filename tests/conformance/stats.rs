//! The counters say what happened.

use nearwire::{Atomic, Envelope, Lane, Mover, WindowKey};

use crate::{
    common::{KIB, MIB, pattern},
    on_every_transport,
};

#[test]
fn the_lane_the_route_and_every_byte_are_accounted_for() {
    const LONG: usize = 2 * MIB;
    on_every_transport(2, |p| {
        let other = p.other();
        assert_eq!(p.stats(p.peers[p.index]).unwrap().lane, Lane::Own);
        if p.index == 0 {
            let key = p.recv_with(0, |_, key| WindowKey::from_bytes(key)).unwrap().unwrap();
            let remote = p.attach(&key).unwrap();
            // A cut link may interrupt a put.
            let rounds = if p.faulty { 0 } else { 2 };
            for _ in 0..rounds {
                p.worker.put(&remote, 8, &[1; 1000]).unwrap();
                p.worker.get(&remote, 8, &mut [0; 200]).unwrap();
                p.fetch(&remote, 0, Atomic::Add(1u32)).unwrap();
                p.flush(other).unwrap();
            }
            let stats = p.stats(other).unwrap();
            let accessed = Mover::ALL.iter().map(|&mover| stats.accessed(mover)).sum::<u64>();
            assert_eq!(accessed, rounds * 1204, "{stats:?}");
            p.send_active(other, 9, &[], &[]).unwrap();
            assert!(!p.has_error(other));
            p.wait_until(None, |worker| worker.has_error(other));
            assert!(p.check(other).is_err() && !p.has_error(other));
            p.put(other, 1, 1, LONG);
        } else {
            p.remove_handler(9);
            let window = p.window(4 * KIB).unwrap();
            p.send(other, 0, &window.key().to_bytes()).unwrap();
            p.get(other, LONG);
            p.wait_until(None, |worker| worker.stats(other).unwrap().unhandled == 1);
            let stats = p.stats(other).unwrap();
            let moved = Mover::ALL.iter().map(|&mover| stats.moved(mover).bytes).sum::<u64>();
            assert_eq!(moved, LONG as u64);
            let lane = [("rdma", Lane::Rdma), ("tcp", Lane::Tcp)]
                .into_iter()
                .find(|it| it.1 == stats.lane);
            assert!(p.setup.lanes.contains(lane.map_or("auto", |it| it.0)), "{}", stats.lane);
            // A detour has no choice of route.
            let classes = Vec::from_iter(stats.route.iter().map(|entry| entry.longest));
            assert!(classes == [LONG] || (p.faulty && p.setup.lanes == "rdma,tcp"), "{classes:?}");
            assert!(p.setup.mover().is_none_or(|mover| stats.route[0].mover == mover), "{stats:?}");
            assert_eq!(p.report().contains("reconnects"), p.setup.needs_rails());
        }
        p.meet(other);
    });
}

#[test]
fn the_end_of_a_flood_is_counted_as_throttled() {
    // More than a peer may be made to hold.
    const MESSAGES: u64 = 1000;
    on_every_transport(2, |p| {
        let other = p.other();
        if p.setup.eager_limit == "128" {
            return;
        }
        if p.index == 1 {
            p.get((other, 1), 0);
            (0..MESSAGES).for_each(|_| _ = p.get((other, 0), 4 * KIB));
            return p.meet(other);
        }
        let flood = Vec::from_iter((0..MESSAGES).map(|seed| {
            let envelope = Envelope::new(0).data(seed);
            p.start_send(other, envelope, pattern::new(seed, 4 * KIB))
        }));
        p.put(other, 1, 0, 0);
        flood.into_iter().for_each(|send| _ = p.wait(send).unwrap());
        let stats = p.stats(other).unwrap();
        // It waits once, and then has a loan for the rest.
        assert_eq!(stats.throttled, 1, "{stats:?}");
        p.meet(other);
    });
}
