//! Listeners and their clients.

use std::{fs, net::SocketAddr, time::Duration};

use nearwire::{Context, Endpoint, Error, Filter, Lane, Listener, Loss, WindowKey};

use crate::common::{Job, KIB, MIB, Rank, SECRET, board, hosts, pattern, system};

fn listen(rank: &mut Rank, host: &str) -> Listener {
    let listener = rank.listen(format!("{host}:0")).unwrap();
    board::write("port", listener.local_addr());
    listener
}

fn accept(rank: &mut Rank, listener: &Listener) -> Endpoint {
    let request = rank.incoming(listener).unwrap();
    rank.accept(request).unwrap()
}

fn connect(rank: &mut Rank) -> Endpoint {
    rank.connect_to(board::read::<SocketAddr>("port")).unwrap()
}

fn loss(rank: &mut Rank, peer: Endpoint) -> Loss {
    match rank.recv((peer, 999), &mut []) {
        Err(Error::Peer { cause, .. }) => cause,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_client_of_this_host_gets_shared_memory_and_any_other_tcp() {
    for host in ["localhost", "[::1]", hosts::IPS[0], "[fd09::1]"] {
        let is_near = !host.contains('9');
        let talk = move |rank: &mut Rank, peer| {
            for (tag, len) in [(1, 8), (2, 100 * KIB), (3, 5 * MIB)] {
                let send = rank.start_send(peer, tag, pattern::new(tag, len));
                rank.get(peer, tag, len);
                rank.wait(send).unwrap();
            }
            let lane = rank.stats(peer).unwrap().lane;
            assert!(
                if is_near { matches!(lane, Lane::Shm(_)) } else { lane == Lane::Tcp },
                "{lane}"
            );
        };
        let server = |rank: &mut Rank| {
            let listener = listen(rank, host);
            let client = accept(rank, &listener);
            drop(listener);
            talk(rank, client);
            assert_eq!(loss(rank, client), Loss::Closed);
        };
        let client = |rank: &mut Rank| {
            let server = connect(rank);
            talk(rank, server);
            rank.close(server).unwrap();
        };
        // The first and the third are on one host.
        let job = Job::case(host).across_hosts().rank(server);
        if is_near { job.process(|| ()) } else { job }.rank(client).run();
    }
}

#[test]
fn a_client_learns_that_it_is_rejected_or_that_nothing_listens() {
    let server = |rank: &mut Rank| {
        let listener = listen(rank, "127.0.0.1");
        let taken = rank.listen(listener.local_addr()).unwrap_err();
        assert!(taken.to_string().contains("in use"), "{taken}");
        let request = rank.incoming(&listener).unwrap();
        assert!(request.peer_addr().ip().is_loopback());
        request.reject();
        board::wait("rejected");
        drop(listener);
        board::announce("stopped");
        board::wait("finished-1");
    };
    let client = |rank: &mut Rank| {
        assert!(rank.connect_to("localhost").unwrap_err().to_string().contains("localhost:7000"));
        let server = connect(rank);
        assert_eq!(loss(rank, server), Loss::Rejected);
        board::announce("rejected");
        board::wait("stopped");
        let server = connect(rank);
        assert!(matches!(loss(rank, server), Loss::Unreachable(_)));
    };
    Job::new().rank(server).rank(client).run();
}

#[test]
fn any_worker_may_accept_and_one_client_may_connect_twice() {
    let server = |rank: &mut Rank| {
        let (listener, mut other) = (listen(rank, "127.0.0.1"), rank.context.worker().unwrap());
        let [first, second] = [(); 2].map(|()| accept(rank, &listener));
        let third = other.accept(rank.incoming(&listener).unwrap()).unwrap();
        for (tag, client) in [(0, first), (1, second)] {
            rank.put(client, tag, 8);
            rank.get(client, tag, 8);
        }
        other.send(third, 2, &pattern::new(2, 8)).unwrap();
        assert_eq!(other.recv(third, &mut [0; 8]).unwrap().tag, 2);
    };
    let client = |rank: &mut Rank| {
        let servers = [(); 3].map(|()| connect(rank));
        for _ in servers {
            let status = rank.recv(Filter::any(), &mut [0; 8]).unwrap();
            rank.put(status.source, status.tag, 8);
        }
    };
    Job::new().rank(server).rank(client).run();
}

#[test]
fn an_untrusted_client_reaches_only_the_window_whose_key_it_is_given() {
    let server = |rank: &mut Rank| {
        let listener = listen(rank, hosts::IPS[0]);
        let client = accept(rank, &listener);
        let [open, _private] = [b"for you!", b"not ours"].map(|text| {
            let window = rank.window(8).unwrap();
            window.write(0, text).unwrap();
            window
        });
        let key = open.client_key().to_bytes();
        let secret = &rank.address().to_bytes()[SECRET];
        assert!(!key.windows(16).any(|it| it == secret));
        rank.send(client, 1, &key).unwrap();
        assert_eq!(loss(rank, client), Loss::Closed);
    };
    let client = |rank: &mut Rank| {
        let server = connect(rank);
        let key = rank.recv_with(server, |_, key| WindowKey::from_bytes(key)).unwrap().unwrap();
        assert!(rank.attach(&key).unwrap_err().to_string().contains("attach_at"));
        let (window, mut text) = (rank.attach_at(server, &key).unwrap(), [0; 8]);
        rank.worker.get(&window, 0, &mut text).unwrap();
        assert_eq!(&text, b"for you!");
        assert!(rank.worker.get(&window, 4, &mut text).is_err());
    };
    Job::new().across_hosts().rank(server).rank(client).run();
}

#[test]
fn a_flood_from_an_untrusted_client_is_bounded_and_others_are_served() {
    for (len, count) in [(0, 200_000), (4000, 20_000), (MIB, 30_000)] {
        let server = |rank: &mut Rank| {
            let listener = listen(rank, hosts::IPS[0]);
            let (_flooder, before) = (accept(rank, &listener), system::resident_bytes());
            rank.serve_until("flooded");
            let grown = system::resident_bytes().saturating_sub(before);
            assert!(grown < 24 * MIB, "{grown}");
            let client = accept(rank, &listener);
            rank.get(client, 2, 8);
        };
        let flooder = move |rank: &mut Rank| {
            let (server, bytes): (_, &[u8]) = (connect(rank), vec![1; len].leak());
            let _sends = Vec::from_iter((0..count).map(|_| rank.start_send(server, 1, bytes)));
            rank.serve_for(Duration::from_millis(700));
            board::announce("flooded");
            let server = connect(rank);
            rank.put(server, 2, 8);
            board::wait("finished-0");
            system::exit();
        };
        Job::case(len).across_hosts().rank(server).rank(flooder).run();
    }
}

#[test]
fn untrusted_clients_that_stand_still_hold_little_memory_and_no_call_for_ever() {
    const CLIENTS: usize = 12;
    let server = |rank: &mut Rank| {
        let (listener, before) = (listen(rank, hosts::IPS[0]), system::resident_bytes());
        let clients = [(); CLIENTS].map(|()| accept(rank, &listener));
        clients.into_iter().for_each(|client| rank.get(client, 7, 0));
        board::wait("offered");
        rank.set_handler(1, |_| panic!("no payload has been sent"));
        let error = rank.recv_with(clients[0], |_, _| ()).unwrap_err();
        assert!(matches!(error, Error::Truncated { .. }), "{error}");
        rank.serve_for(Duration::from_millis(100));
        assert!(system::resident_bytes() < before + 100 * MIB);

        let send = rank.start_send(clients[1], 1, vec![0; MIB]);
        let receive = rank.recv(Filter::any(), &mut vec![0; 20 * MIB]);
        for error in [receive.unwrap_err(), rank.wait(send).unwrap_err().error] {
            assert!(error.to_string().contains("kept this worker waiting"), "{error}");
        }
    };
    let clients = |rank: &mut Rank| {
        let (servers, bytes): (_, &[u8]) =
            ([(); CLIENTS].map(|()| connect(rank)), vec![1; 20 * MIB].leak());
        servers.into_iter().for_each(|server| rank.put(server, 7, 0));
        let _offer = rank.start_send(servers[0], 1, bytes);
        let _offers = Vec::from_iter(
            servers[2..].iter().map(|&to| rank.start_send_active(to, 1, &[], &bytes[..16 * MIB])),
        );
        rank.progress();
        board::announce("offered");
        board::wait("finished-0");
        system::exit();
    };
    let job = Job::new().across_hosts().env_of(1, "NEARWIRE_SERVICE", "off");
    job.env_of(0, "NEARWIRE_TCP_TIMEOUT", "1s").rank(server).rank(clients).run();
}

#[test]
#[ignore = "it waits for 5 s"]
fn a_client_outlasts_an_outage_during_which_the_server_has_no_room_to_send() {
    let server = |rank: &mut Rank| {
        let listener = listen(rank, hosts::IPS[0]);
        let client = accept(rank, &listener);
        rank.get(client, 1, 8);
        hosts::partition();
        let sends =
            Vec::from_iter((0..40).map(|_| rank.start_send(client, 2, pattern::new(2, 60 * KIB))));
        rank.serve_for(Duration::from_secs(5));
        hosts::heal();
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    };
    let client = |rank: &mut Rank| {
        let server = connect(rank);
        rank.put(server, 1, 8);
        (0..40).for_each(|_| rank.get(server, 2, 60 * KIB));
    };
    Job::new().across_hosts().env("NEARWIRE_TCP_TIMEOUT", "12s").rank(server).rank(client).run();
}

/// Of every four clients, one closes, one aborts, one is closed, and one leaves a message that nobody receives.
fn churn(clients: usize, is_near: bool) {
    let size = || (system::resident_bytes(), fs::read_dir("/proc/self/fd").unwrap().count());
    let stays_flat = move |turn: &mut dyn FnMut(usize)| {
        (0..1000).for_each(&mut *turn);
        let before = size();
        (1000..clients).for_each(turn);
        let after = size();
        eprintln!(
            "bytes and descriptors: {before:?} after 1000 clients, {after:?} after {clients}"
        );
        assert!(after.0 < before.0 + 512 * KIB && after.1 <= before.1 + 8);
    };
    let server = |rank: &mut Rank| {
        let listener = listen(rank, hosts::IPS[0]);
        stays_flat(&mut |number| {
            let client = accept(rank, &listener);
            rank.get(client, 1, 8);
            rank.put(client, 1, 8);
            if number % 4 != 2 {
                loss(rank, client);
            }
            // One that has only failed is freed too.
            if number % 4 >= 2 {
                rank.close(client).unwrap();
            }
        });
    };
    let client = |rank: &mut Rank| {
        stays_flat(&mut |number| {
            let server = connect(rank);
            rank.put(server, 1, 8);
            rank.get(server, 1, 8);
            match number % 4 {
                1 => return rank.abort(server).unwrap(),
                2 => _ = loss(rank, server),
                3 => rank.put(server, 2, 100),
                _ => {}
            }
            rank.close(server).unwrap();
        });
    };
    let job = Job::case(is_near)
        .across_hosts()
        .deadline(Duration::from_secs(clients as u64 / 500 + 20))
        .rank(server);
    if is_near { job.process(|| ()) } else { job }.rank(client).run_then(|sizes| print!("{sizes}"));
}

#[test]
fn clients_that_come_and_go_leave_nothing_behind() {
    [false, true].into_iter().for_each(|is_near| churn(3000, is_near));
}

#[test]
#[ignore = "it takes a minute"]
fn a_hundred_thousand_clients_leave_nothing_behind() {
    [false, true].into_iter().for_each(|is_near| churn(100_000, is_near));
}

#[test]
fn a_listener_needs_tcp() {
    let role = || {
        let error = Context::new().unwrap().worker().unwrap().listen("127.0.0.1:0").unwrap_err();
        assert!(error.to_string().contains("NEARWIRE_LANES"), "{error}");
    };
    Job::new().env("NEARWIRE_LANES", "shm").process(role).run();
}
