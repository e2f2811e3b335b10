//! What a large job on a real fabric needs: a budget of queue pairs, atomics by the card, and the right GID.

use std::process::Command;

use nearwire::{Atomic, Config, Error, Mover, WindowKey, rdma};

use crate::{
    common::{
        Job, KIB, MIB, Rank, board,
        machine::{self, Links, need_devices},
        pattern,
    },
    rdma::{TIMEOUT, apart, queue_pairs, remote},
};

#[test]
#[ignore = "five ranks are slow in the guest"]
fn five_ranks_do_an_all_to_all_with_queue_pairs_for_two_peers() {
    const RANKS: usize = 5;
    if !need_devices(1) {
        return;
    }
    let role = |own: usize, rank: &mut Rank| {
        let peers = Vec::from_iter((1..RANKS).map(|step| rank.peer((own + step) % RANKS)));
        for (seed, len) in [(0, 8), (1, 100 * KIB), (2, 8)] {
            let start = |&peer| rank.start_send(peer, seed, pattern::new(seed, len));
            let sends = Vec::from_iter(peers.iter().map(start));
            peers.iter().for_each(|&peer| rank.get(peer, seed, len));
            sends.into_iter().for_each(|send| _ = rank.wait(send).unwrap());
        }
        // A software link has two.
        assert!(!machine::is_guest() || queue_pairs() <= 2 * 2, "{}", queue_pairs());
        board::announce(&format!("done {own}"));
        (0..RANKS).for_each(|other| rank.serve_until(&format!("done {other}")));
    };
    let job = remote(Job::new()).env("NEARWIRE_QUEUE_PAIRS", "2").without_service();
    let add = |job: Job<'static>, own| {
        let job = job.env_of(own, "NEARWIRE_DEVICES", machine::devices_of(own, RANKS));
        job.rank(move |rank| role(own, rank))
    };
    (0..RANKS).fold(job, add).run();
}

#[test]
fn atomics_go_by_the_card_beside_the_owners_and_while_it_makes_no_call() {
    const COUNT: u64 = 200;
    if !need_devices(1) {
        return;
    }
    apart(Job::new().without_service())
        .rank(|rank| {
            let (peer, window) = (rank.greet(1), rank.window(4096).unwrap());
            rank.send(peer, 1, &window.key().to_bytes()).unwrap();
            rank.serve_until("lent");
            for count in 0..COUNT {
                window.fetch(8, Atomic::Add(1u64)).unwrap();
                assert_eq!(window.fetch(12, Atomic::Swap(count as u32 + 1)).unwrap(), count as u32);
            }
            board::wait("done");
            assert_eq!(window.load::<u64>(8).unwrap(), (COUNT << 32) + 2 * COUNT);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            let key = rank.recv_with((peer, 1), |_, key| WindowKey::from_bytes(key)).unwrap();
            let window = rank.attach(&key.unwrap()).unwrap();
            while rank.stats(peer).unwrap().accessed(Mover::Rdma) == 0 {
                let unchanged = Atomic::CompareSwap { expected: 7u64, new: 9 };
                assert_eq!(rank.fetch(&window, 8, unchanged).unwrap(), 0);
            }
            board::announce("lent");
            (0..COUNT).for_each(|_| rank.atomic(&window, 8, Atomic::Add(1u64)).unwrap());
            rank.flush_all().unwrap();
            board::announce("done");
        })
        .run();
}

#[test]
#[ignore = "it waits for calls that are lost"]
fn of_two_shared_subnets_the_one_that_passes_packets_is_found_or_can_be_named() {
    let Some(links) = Links::take(6) else { return };
    for link in [0, 3] {
        links.add_second_subnet(link);
        links.drop_first_subnet(link);
    }
    apart(Job::new())
        .env_of(0, "NEARWIRE_DEVICES", "rxe0")
        .env_of(1, "NEARWIRE_DEVICES", "rxe3")
        .env("NEARWIRE_RDMA_TIMEOUT", "20s")
        .rank(|rank| {
            let peer = rank.greet(1);
            rank.put(peer, 1, 200 * KIB);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.get(peer, 1, 200 * KIB);
            let port = |name, value| {
                let config = Config::default().set(name, value).unwrap();
                rdma::ports(&config).unwrap().into_iter().find(|it| it.device == "rxe3").unwrap()
            };
            let first = |name, value| port(name, value).addresses[0].to_string();
            assert_eq!(first("NEARWIRE_ROCE_SUBNETS", "10.78.0.0/16, 10.77.0.0/16"), "10.78.0.4");
            assert_eq!(first("NEARWIRE_GID_INDEX", "2"), "10.78.0.4");
            let unused = port("NEARWIRE_ROCE_SUBNETS", "10.79.0.0/16").unused.unwrap();
            assert!(unused.contains("NEARWIRE_ROCE_SUBNETS"), "{unused}");
        })
        .run();
}

#[test]
#[ignore = "it waits out a timeout"]
fn a_port_that_goes_down_is_not_blamed_on_the_peer() {
    let Some(links) = Links::take(6) else { return };
    apart(Job::new())
        .env_of(0, "NEARWIRE_DEVICES", "rxe0")
        .env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT)
        .rank(|rank| {
            let peer = rank.greet(1);
            links.cut(0);
            let error @ Error::Peer { .. } = rank.recv((peer, 9), &mut []).unwrap_err() else {
                panic!("it ended another way");
            };
            let says = |part| error.to_string().contains(part);
            assert!(says("is not active") && says("this machine's ports"), "{error}");
            board::announce("failed");
        })
        .rank(|rank| {
            rank.greet(0);
            rank.serve_until("failed");
        })
        .run();
}

/// Two bonds of two links face each other, and `rxe_bond` is on one of them.
struct Bond;

impl Bond {
    fn shell(script: &str) {
        let run = || Command::new("sh").args(["-ec", script]).status().unwrap();
        assert!(Job::is_passing() || run().success());
    }

    fn new() -> Self {
        Self::shell(
            "modprobe bonding max_bonds=0; modprobe veth
            for n in 0 1; do ip link add name a$n type veth peer name b$n; done
            for end in a b; do
                ip link add bond_$end type bond mode 802.3ad miimon 100 lacp_rate fast
                for n in 0 1; do ip link set dev $end$n master bond_$end; done
                ip link set bond_$end up
            done
            ip address add 10.80.0.1/24 dev bond_a
            rdma link add rxe_bond type rxe netdev bond_a
            timeout 60 sh -c 'until grep -q 2 /sys/class/net/bond_a/bonding/ad_num_ports; do sleep 0.2; done'",
        );
        Self
    }
}

impl Drop for Bond {
    fn drop(&mut self) {
        Self::shell(
            "rdma link delete rxe_bond; for it in bond_a bond_b a0 a1; do ip link delete dev $it; done",
        );
    }
}

#[test]
#[ignore = "a bond takes some seconds to form"]
fn a_bond_gets_a_queue_pair_for_each_of_its_links() {
    let Some(_links) = Links::take(1) else { return };
    let _bond = Bond::new();
    remote(Job::new())
        .env("NEARWIRE_DEVICES", "rxe_bond")
        .rank(|rank| {
            let peer = rank.greet(1);
            (0..3).for_each(|tag| rank.put(peer, tag, MIB));
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            (0..3).for_each(|tag| rank.get(peer, tag, MIB));
            let rails = rank.stats(peer).unwrap().rails;
            assert!(rails.len() == 2 && rails.iter().all(|rail| rail.bytes != 0), "{rails:?}");
        })
        .run();
    #[cfg(feature = "cli")]
    {
        let mut check = Command::new(env!("CARGO_BIN_EXE_nearwire"));
        check.args(["check", "--time", "200"]).env("NEARWIRE_DEVICES", "rxe_bond");
        let output = check.output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("rdma, rxe_bond:1"), "{text}");
    }
}
