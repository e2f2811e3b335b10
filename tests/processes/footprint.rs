//! Memory follows the peers that are really used.

use std::time::Duration;

use nearwire::{Address, Context, Endpoint, Mover, Worker};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::common::{Job, KIB, MIB, Rank, board, pattern, system};

/// One huge page of the allocator's would outweigh everything that is measured here.
fn resident_bytes() -> usize {
    rustix::thread::disable_transparent_huge_pages(true).unwrap();
    system::resident_bytes()
}

#[test]
fn a_busy_pair_maps_about_a_mebibyte_of_ring_each_way() {
    let side = |rank: &mut Rank| {
        let peer = rank.peer(1 - rank.index);
        for (turn, len) in
            [8, 4 * KIB, 64 * KIB, 8 * MIB].into_iter().flat_map(|n| [(0, n), (1, n)])
        {
            for tag in 0..(16 * MIB / len).min(5000) as u64 {
                if turn == rank.index { rank.put(peer, tag, len) } else { rank.get(peer, tag, len) }
            }
        }
        let mapped: usize = system::rings().into_iter().map(|ring| ring.len()).sum();
        board::announce(&format!("measured-{}", rank.index));
        board::wait(&format!("measured-{}", 1 - rank.index));
        assert!((1..=2 * (MIB + 64 * KIB)).contains(&mapped), "{mapped} bytes of rings");
    };
    Job::new().env("NEARWIRE_MOVERS", "ring").rank(side).rank(side).run();
}

/// Each peer sends just under 16 KiB, in messages of `len` bytes.
fn light_peers_are_cheap(len: usize) {
    const PEERS: usize = 64;
    let count = 16000 / len;
    Job::case(len)
        .rank(|hub| {
            let mut room = vec![1; len];
            let mut take_one_peer = || {
                (0..count).for_each(|_| assert_eq!(hub.recv(1, &mut room).unwrap().len, len));
            };
            // The first peer also brings in the library's code.
            take_one_peer();
            let before = resident_bytes();
            (0..PEERS).for_each(|_| take_one_peer());
            let each = resident_bytes().saturating_sub(before) / PEERS;
            board::announce("measured");
            assert!(each <= 64 * KIB, "each peer costs {each} bytes");
        })
        .rank(|rank| {
            let (hub, message) = (Rank::address_of(0), vec![2; len]);
            let light_peer = |_| {
                let mut worker = rank.context.worker().unwrap();
                let hub = worker.connect(&hub).unwrap();
                (0..count).for_each(|_| worker.send(hub, 1, &message).unwrap());
                worker
            };
            let _alive: Vec<_> = (0..=PEERS).map(light_peer).collect();
            board::wait("measured");
        })
        .run();
}

#[test]
fn a_peer_that_has_sent_under_16_kib_costs_at_most_64_kib() {
    [64, 1000, 16000].into_iter().for_each(light_peers_are_cheap);
}

#[test]
fn a_burst_of_tiny_messages_from_a_light_peer_costs_at_most_64_kib() {
    light_peers_are_cheap(8);
}

#[test]
fn a_peer_that_is_never_used_costs_under_1_kib_and_no_descriptor() {
    const PEERS: usize = 2000;
    Job::new()
        .rank(|rank| {
            let addresses: Vec<Address> =
                (0..PEERS).map(|peer| board::read(&format!("unused-{peer}"))).collect();
            let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
            let before = (resident_bytes(), descriptors());
            for address in &addresses {
                rank.connect(address).unwrap();
            }
            rank.progress();
            let each = resident_bytes().saturating_sub(before.0) / PEERS;
            assert!(each < KIB, "each peer costs {each} bytes");
            assert_eq!(descriptors(), before.1);
        })
        .rank(|rank| {
            for peer in 0..PEERS {
                board::write(&format!("unused-{peer}"), rank.context.worker().unwrap().address());
            }
        })
        .run();
}

#[test]
fn a_peer_that_has_gone_leaves_little_behind() {
    const PEERS: usize = 200;
    let sizes = || (3..20).map(|bits| 1 << bits);
    Job::new()
        .rank(|hub| {
            let mut room = vec![1; MIB];
            let mut outlive_one = || {
                let peer = hub.recv(0, &mut []).unwrap().source;
                for len in sizes() {
                    hub.recv(peer, &mut room).unwrap();
                    hub.send(peer, 1, &room[..len]).unwrap();
                }
                hub.recv(peer, &mut room).unwrap_err();
            };
            (0..PEERS / 4).for_each(|_| outlive_one());
            let before = resident_bytes();
            (0..PEERS).for_each(|_| outlive_one());
            let each = resident_bytes().saturating_sub(before) / PEERS;
            assert!(each <= 6 * KIB, "each peer leaves {each} bytes");
        })
        .rank(|rank| {
            let mut room = vec![2; MIB];
            for _ in 0..PEERS / 4 + PEERS {
                let mut worker = rank.context.worker().unwrap();
                let hub = worker.connect(&Rank::address_of(0)).unwrap();
                worker.send(hub, 0, &[]).unwrap();
                for len in sizes() {
                    worker.send(hub, 1, &room[..len]).unwrap();
                    worker.recv(hub, &mut room).unwrap();
                }
            }
        })
        .run();
}

/// The bytes of each ring that has any, from the largest down. With both ends in this process, each shows twice.
fn ring_bytes() -> Vec<usize> {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let resident = |after: &str| {
        let rss = after.split_once("Rss:").unwrap().1.split_whitespace().next().unwrap();
        rss.parse::<usize>().unwrap() * KIB
    };
    let mut rings = Vec::from_iter(maps.split("memfd:nearwire-ring").skip(1).map(resident));
    rings.sort_by(|a, b| b.cmp(a));
    rings
}

/// A worker, and others in its thread to which it sends.
struct Star {
    hub: Worker,
    spokes: Vec<(Worker, Endpoint)>,
}

impl Star {
    fn new(spokes: usize) -> Self {
        let context = Context::new().unwrap();
        let mut hub = context.worker().unwrap();
        let spoke = |_| {
            let worker = context.worker().unwrap();
            let endpoint = hub.connect(&worker.address()).unwrap();
            (worker, endpoint)
        };
        let mut star = Self { spokes: (0..spokes).map(spoke).collect(), hub };
        (0..spokes).for_each(|spoke| star.send(spoke, 8));
        star
    }

    fn send(&mut self, spoke: usize, len: usize) {
        let (worker, endpoint) = &mut self.spokes[spoke];
        let send = self.hub.start_send(*endpoint, 1, pattern::new(len as u64, len));
        let receive = worker.start_recv(1, vec![0; len]);
        while !(self.hub.is_done(&send) && worker.is_done(&receive)) {
            self.hub.progress();
            worker.progress();
        }
        self.hub.wait(send).unwrap();
        pattern::check(len as u64, &worker.wait(receive).unwrap().1);
    }
}

#[test]
fn a_worker_that_serves_many_in_turn_keeps_to_four_pages_of_each_ring() {
    if !system::may_use_cma() {
        return;
    }
    let role = || {
        let mut star = Star::new(64);
        for len in [8, 4 * KIB, 64 * KIB].into_iter().flat_map(|len| [len; 20]) {
            (0..64).for_each(|spoke| star.send(spoke, len));
        }
        assert!(ring_bytes()[0] <= 4 * rustix::param::page_size(), "{:?}", ring_bytes());
        let spoke = &mut star.spokes[0].0;
        let hub = spoke.connect(&star.hub.address()).unwrap();
        assert_eq!(spoke.stats(hub).unwrap().moved(Mover::Cma).messages, 20);
    };
    Job::new().process(role).run();
}

#[test]
fn whole_rings_go_to_the_pairs_that_are_busy_and_back_to_the_system() {
    let role = || {
        let mut star = Star::new(12);
        let whole = || ring_bytes().iter().filter(|&&bytes| bytes > MIB * 9 / 10).count() / 2;
        for busy in 0..12 {
            // The last has been idle for long enough to lose its ring.
            std::thread::sleep(Duration::from_millis(40));
            star.hub.progress();
            (0..600).for_each(|_| star.send(busy, 4 * KIB));
            // Pages are freed at the next review.
            std::thread::sleep(Duration::from_millis(25));
            star.hub.progress();
            assert!((1..=4).contains(&whole()), "{:?}", ring_bytes());
        }
        // Nobody makes a call, so this is the service thread's doing. The job has a deadline.
        while ring_bytes()[0] > 6 * rustix::param::page_size() {
            std::thread::sleep(Duration::from_millis(50));
        }
        (0..12).for_each(|spoke| star.send(spoke, 4 * KIB));
    };
    Job::new().process(role).run();
}

/// Also takes away the right to have more descriptors in flight than that.
fn limit_descriptors(most: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
    let mut held = capabilities(None).unwrap();
    held.effective.remove(CapabilitySet::SYS_RESOURCE | CapabilitySet::SYS_ADMIN);
    set_capabilities(None, held).unwrap();
}

#[test]
fn a_peer_takes_one_descriptor_and_calls_to_busy_peers_hold_up_no_other() {
    const EACH: usize = 100;
    let addresses = |kind: &'static str| (0..EACH).map(move |at| format!("{kind}-{at}"));
    let workers = |kind| {
        let context = Context::new().unwrap();
        let workers = Vec::from_iter((0..EACH).map(|_| context.worker().unwrap()));
        addresses(kind).zip(&workers).for_each(|(name, it)| board::write(&name, it.address()));
        workers
    };
    Job::new()
        .without_service()
        .process(|| {
            limit_descriptors(2 * EACH as u64 + 40);
            let mut rank = Rank::new(0);
            let sends = addresses("busy").chain(addresses("ready")).map(|name| {
                let peer = rank.connect(&board::read(&name)).unwrap();
                rank.start_send(peer, 1, vec![1])
            });
            let mut sends = Vec::from_iter(sends);
            sends.drain(EACH..).for_each(|send| drop(rank.wait(send).unwrap()));
            board::announce("sent");
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        })
        .process(|| {
            let workers = workers("busy");
            board::wait("sent");
            workers.into_iter().for_each(|mut it| _ = it.recv(1, &mut [0]).unwrap());
        })
        .process(|| {
            let mut workers = workers("ready");
            workers.iter_mut().for_each(|it| _ = it.recv(1, &mut [0]).unwrap());
            board::wait("finished-0");
        })
        .run();
}
