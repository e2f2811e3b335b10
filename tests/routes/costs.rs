//! The routes that the starting costs give, with no profile.

use nearwire::{
    Config, Mover,
    numa::{Place, Topology},
    route::{Buffers, Forecast},
};

use crate::{
    EPYC, by_loopback,
    common::{KIB, MIB},
    forecast, sizes_from,
};

fn machines(cards: &str) -> impl Iterator<Item = (Topology, usize)> {
    ["numa:1 l3:16 core:4 pu:1", "numa:4 l3:2 core:3 pu:2", "numa:1 core:2 pu:1"].into_iter().map(
        move |socket| {
            let machine = Topology::synthetic(&format!("pack:2 {socket} {cards}")).unwrap();
            let per_socket = machine.cpus().len() / 2;
            (machine, per_socket)
        },
    )
}

#[test]
fn across_sockets_a_fast_card_on_either_takes_over_from_128_kib() {
    let both = "hca(socket=0) hca(socket=1)";
    for cards in ["hca(socket=0)", "hca(socket=1)", "hca(gbps=252)", "hca(gbps=800)", both] {
        for (machine, far) in machines(cards) {
            for cpus in [[0, far], [2 * far - 1, far - 1]] {
                let forecast = forecast(&Config::default(), &machine, cpus);
                for buffers in [Buffers::Heap, Buffers::Malloc] {
                    let sizes = by_loopback(&forecast, buffers);
                    assert_eq!(sizes, sizes_from(128 * KIB), "{machine}, {cards}, {buffers}");
                }
            }
        }
    }
}

#[test]
fn plain_buffers_that_no_cache_holds_must_be_longer_to_repay_their_registration() {
    for (bound, cached) in [("0", &[][..]), ("300k", &[128 * KIB, 256 * KIB])] {
        let config = Config::default().set("NEARWIRE_REGISTRATION_CACHE", bound).unwrap();
        let forecast = forecast(&config, &Topology::synthetic(EPYC).unwrap(), [0, 64]);
        assert_eq!(
            by_loopback(&forecast, Buffers::Malloc),
            [cached, &sizes_from(8 * MIB)].concat()
        );
        assert!(forecast.choice(MIB, Buffers::Malloc).why.contains("would be registered"));
    }
}

#[test]
fn where_loopback_would_lose_it_is_left_out_and_the_reason_is_given() {
    for (cards, setting, across, reason) in [
        ("hca(gbps=800) hca(socket=1 gbps=800)", ("LOG", ""), false, "within a socket"),
        ("hca(gbps=126) hca(gbps=126) hca(socket=1 gbps=126)", ("LOG", ""), true, "slower than"),
        ("hca(software gbps=400)", ("LOG", ""), true, "software"),
        ("hca() hca(socket=1)", ("LOCAL_RANKS", "4"), true, "4 local ranks"),
        ("hca()", ("LOOPBACK", "off"), true, "forbid"),
        ("hca()", ("LANES", "shm"), true, "forbid"),
        ("hca()", ("MOVERS", "ring,mapped"), true, "leaves out rdma"),
        ("", ("LOG", ""), true, "no HCA"),
    ] {
        let config = Config::default().set(&format!("NEARWIRE_{}", setting.0), setting.1).unwrap();
        for (machine, far) in machines(cards) {
            let within = [[0, 1], [0, far - 1], [far, 2 * far - 1]];
            for cpus in if across { vec![[0, far]] } else { within.into() } {
                let forecast = forecast(&config, &machine, cpus);
                for buffers in [Buffers::Heap, Buffers::Malloc] {
                    assert_eq!(by_loopback(&forecast, buffers), [0; 0], "{machine}, {cpus:?}");
                    let why = forecast.choice(1 << 20, buffers).why;
                    assert!(why.contains(reason), "{why}");
                }
            }
        }
    }
}

#[test]
fn an_unbound_rank_gets_no_loopback_but_one_bound_to_a_socket_does() {
    let machine = Topology::synthetic(EPYC).unwrap();
    let from = |cpus: std::ops::Range<usize>| {
        let (sender, receiver) = (machine.place_of(&Vec::from_iter(cpus)), machine.place_of(&[0]));
        Forecast::new(&Config::default(), &machine, receiver, Some(sender)).unwrap()
    };
    assert_eq!(by_loopback(&from(0..128), Buffers::Heap), [0; 0]);
    assert_eq!(by_loopback(&from(64..128), Buffers::Heap), sizes_from(128 * KIB));
}

#[test]
fn a_remote_peer_gets_every_listed_rail_nearest_first_and_a_slow_one_last() {
    let cards = "hca(socket=0 name=a) hca(socket=1 name=b) hca(socket=1 name=c gbps=25)";
    let (machine, far) = machines(cards).next().unwrap();
    let rails = |devices, len| {
        let config = Config::default().set("NEARWIRE_DEVICES", devices)?;
        let forecast = Forecast::new(&config, &machine, machine.place_of(&[far]), None)?;
        let choice = forecast.choice(len, Buffers::Heap);
        assert!(choice.remote && (choice.mover == Mover::Ring) == (len == 8));
        Ok::<String, nearwire::Error>(choice.rails.into_iter().map(|hca| hca.name).collect())
    };
    assert_eq!(rails("auto", 8).unwrap(), "b");
    assert_eq!(rails("auto", usize::MAX).unwrap(), "bac");
    assert_eq!(rails("A:1,c", 1 << 20).unwrap(), "ac");
    assert!(rails("a:2", 8).unwrap_err().to_string().contains("[a:1, b:1, c:1]"));

    let (bare, _) = machines("").next().unwrap();
    let by_tcp = Forecast::new(&Config::default(), &bare, Place::default(), None).unwrap();
    assert!(by_tcp.choice(1 << 20, Buffers::Heap).why.contains("TCP"));
    let config = Config::default().set("NEARWIRE_LANES", "shm,rdma").unwrap();
    let error = Forecast::new(&config, &bare, Place::default(), None).unwrap_err();
    assert!(error.to_string().contains("no RDMA port"), "{error}");
}
