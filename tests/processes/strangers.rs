//! Who a worker's port lets in, and what callers that do not belong there can cost.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::Duration,
};

use nearwire::Error;
use rustix::net::{self, AddressFamily, RecvFlags, SocketType, eth};

use crate::common::{Job, KIB, MIB, Rank, SECRET, board, hosts, system};

fn over_tcp<'a>() -> Job<'a> {
    Job::new().env("NEARWIRE_LANES", "tcp")
}

#[test]
fn a_caller_with_a_wrong_secret_is_refused_and_leaves_no_trace() {
    let owner = |rank: &mut Rank| {
        rank.serve_until("finished-1");
        assert!(rank.probe(nearwire::Filter::any()).unwrap().is_none());
        assert_eq!(hosts::connections(), []);
    };
    let caller = |rank: &mut Rank| {
        let peer = rank.connect(&Rank::forged_address_of(0)).unwrap();
        let error = rank.send(peer, 1, b"in").and_then(|()| rank.recv(peer, &mut [])).unwrap_err();
        assert!(error.to_string().contains("secret"), "{error}");
    };
    over_tcp().rank(owner).rank(caller).run();
}

#[test]
fn no_secret_crosses_the_wire_or_shows_in_a_log() {
    let role = |rank: &mut Rank| {
        let tap = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(eth::ALL)).unwrap();
        board::announce(&format!("tapped-{}", rank.index));
        board::wait(&format!("tapped-{}", 1 - rank.index));
        let peer = rank.greet(1 - rank.index);
        hosts::reset_connections();
        rank.send(peer, 1, b"in plain sight").unwrap();
        rank.recv(peer, &mut [0; 64]).unwrap();

        let (mut seen, mut packet) = (Vec::<u8>::new(), [0; 2048]);
        while let Ok((len, _)) = net::recv(&tap, &mut packet, RecvFlags::DONTWAIT) {
            seen.extend(&packet[..len]);
        }
        let was_seen = |bytes: &[u8]| seen.windows(bytes.len()).any(|it| it == bytes);
        assert!(was_seen(b"in plain sight"));
        assert!((0..2).all(|index| !was_seen(&Rank::address_of(index).to_bytes()[SECRET][..8])));
        let (address, stats) = (rank.address(), rank.stats(peer).unwrap());
        let secret = &address.to_string()[2 * SECRET.start..2 * SECRET.end];
        // In one write, since the ranks share the file.
        let line =
            format!("{:?} {:?} {address:?} {stats:?} secret={secret}\n", rank.context, rank.worker);
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        rank.greet(1 - rank.index);
    };
    let job = Job::new().across_hosts().env("NEARWIRE_LOG", "debug");
    job.rank(role).rank(role).run_then(|log| {
        assert_eq!(log.matches("secret=").count(), 2, "{log}");
        for secret in log.split("secret=").skip(1) {
            assert_eq!(log.matches(&secret[..16]).count(), 1, "{log}");
        }
    });
}

#[test]
fn garbage_and_silent_callers_cost_little_and_keep_no_peer_out() {
    const CALLERS: usize = 700;
    let owner = |rank: &mut Rank| {
        let (old, before) = (rank.greet(1), system::resident_bytes());
        board::write("port", hosts::ports()[0]);
        rank.get(old, 1, 100 * KIB);
        rank.greet(2);
        assert!(hosts::connections().len() <= 512 + 2);
        assert!(system::resident_bytes() < before + 4 * MIB);
        assert!(rank.probe(nearwire::Filter::any()).unwrap().is_none());
    };
    let old_peer = |rank: &mut Rank| {
        let owner = rank.greet(0);
        let port: SocketAddr = board::read("port");
        let words: [&[u8]; 6] = [
            b"GET / HTTP/1.1\r\n\r\n",
            b"nwT\x01\x02\xff\xff",
            b"nwT\x01\x02\x40\0half",
            b"nwT\x07",
            b"n",
            b"",
        ];
        let call = |at: usize| {
            let mut stream = TcpStream::connect(port).unwrap();
            _ = stream.write_all(if at < 60 { words[at % 6] } else { words[5] });
            stream
        };
        let mut callers = Vec::from_iter((0..CALLERS).map(call));
        // It is hung up on, with or without a reset.
        _ = callers[0].read_to_end(&mut Vec::new());
        rank.put(owner, 1, 100 * KIB);
        board::announce("crowded");
        board::wait("finished-0");
    };
    let new_peer = |rank: &mut Rank| {
        board::wait("crowded");
        rank.greet(0);
    };
    over_tcp().rank(owner).rank(old_peer).rank(new_peer).run();
}

#[test]
#[ignore = "it waits for 10 s"]
fn a_silent_caller_is_hung_up_on() {
    let caller = || {
        let mut stream = TcpStream::connect(board::read::<SocketAddr>("port")).unwrap();
        _ = stream.read_to_end(&mut Vec::new());
    };
    let owner = |_: &mut Rank| {
        board::write("port", hosts::ports()[0]);
        board::wait("finished-1");
    };
    over_tcp().rank(owner).process(caller).run();
}

#[test]
fn whatever_else_answers_at_a_peers_port_is_not_taken_for_it() {
    let caller = |rank: &mut Rank| {
        board::wait("listening");
        let peer = rank.connect(&board::read("address")).unwrap();
        let error = rank.send(peer, 1, b"private").and_then(|()| rank.recv(peer, &mut []));
        assert!(matches!(error, Err(Error::Peer { .. })), "{error:?}");
    };
    // It knows the worker's number, and sends back the caller's own words as a welcome.
    let impostor = || {
        let worker = nearwire::Context::new().unwrap().worker().unwrap();
        let (address, port) = (worker.address(), hosts::ports()[0]);
        drop(worker);
        let listener = TcpListener::bind(port).unwrap();
        board::write("address", &address);
        board::announce("listening");
        let (mut stream, mut hello) = (listener.accept().unwrap().0, [0; 1024]);
        drop(listener);
        stream
            .write_all(&[b"nwT\x01\x01\x18\0", &address.to_bytes()[3..11], &[7; 16]].concat())
            .unwrap();
        let len = stream.read(&mut hello).unwrap();
        let length = (len as u16 - 15).to_le_bytes();
        stream.write_all(&[b"nwT\x01\x06", &length[..], &hello[15..len]].concat()).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        assert_eq!(stream.read(&mut hello).unwrap_or(0), 0);
    };
    over_tcp().env("NEARWIRE_TCP_TIMEOUT", "1s").rank(caller).process(impostor).run();
}
