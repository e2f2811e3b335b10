//! HCA loopback, as the starting costs and a profile choose it.

use std::fs;

use nearwire::{Mover, numa};

use crate::common::{Job, KIB, MIB, Rank, machine, pattern};

const FAVOURS_LOOPBACK: &str = "version = 1
[[curve]]
mover = 'rdma'
mbps = { 64k = 1000, 128k = 100000 }";

#[test]
fn a_software_device_knows_the_node_of_its_network_card() {
    if !(machine::need_guest() && machine::need_devices(2)) {
        return;
    }
    let hcas = numa::Topology::discover().unwrap().hcas();
    assert_eq!(hcas.len(), machine::devices().len());
    for (index, hca) in hcas.into_iter().enumerate() {
        assert_eq!((hca.name, hca.software), (format!("rxe{index}"), true));
        assert_eq!(hca.place.node, Some(index as u32 % 2));
    }
}

#[test]
fn only_a_profile_sends_long_messages_through_a_software_device_and_order_holds() {
    if !(machine::need_guest() && machine::need_devices(1)) {
        return;
    }
    const SIZES: [usize; 8] = [8, MIB, 4 * KIB, 128 * KIB, 64 * KIB, 0, 512 * KIB, 100];
    for (profile, by_card) in [(FAVOURS_LOOPBACK, 3), ("version = 1", 0)] {
        let start = |index: usize| {
            numa::pin(&[2 * index]).unwrap();
            fs::write(format!("profile-{index}"), profile).unwrap();
            let mut rank = Rank::new(index);
            let peer = rank.greet(1 - index);
            (rank, peer)
        };
        let sender = || {
            let (mut rank, peer) = start(0);
            let sends = Vec::from_iter((0..).zip(SIZES).map(|(tag, len)| {
                let mut buffer = rank.buffer(len).unwrap();
                buffer.copy_from_slice(&pattern::new(tag, len));
                rank.start_send(peer, tag, buffer)
            }));
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
            rank.greet(1);
        };
        let receiver = || {
            let (mut rank, peer) = start(1);
            let mut buffer = rank.buffer(MIB).unwrap();
            for (tag, len) in (0..).zip(SIZES) {
                let status = rank.recv(peer, &mut buffer).unwrap();
                assert_eq!((status.tag, status.len), (tag, len));
                pattern::check(tag, &buffer[..len]);
            }
            rank.greet(0);
            let stats = rank.stats(peer).unwrap();
            // Both greetings were eager too.
            assert_eq!((stats.eager.messages, stats.fallbacks), (6, 0));
            assert_eq!(stats.moved(Mover::Rdma).messages, by_card, "{stats:?}");
        };
        let job = Job::case(by_card).env("NEARWIRE_DEVICES", "rxe0");
        let job = job.env_of(0, "NEARWIRE_PROFILE", "profile-0");
        job.env_of(1, "NEARWIRE_PROFILE", "profile-1").process(sender).process(receiver).run();
    }
}
