//! Jobs in which one rank makes no call until the other has got what it wanted. They hang unless the
//! service thread stands in. The host's tests and the guest's run them over their own lanes.
#![allow(unsafe_code)]

use nearwire::{Atomic, WindowKey};

use super::{Job, KIB, Memory, board, pattern};

pub fn the_first_send_waits_for_neither_side(job: impl Fn(&str) -> Job<'static>) {
    job("receiver away")
        .rank(|rank| {
            board::wait("sent");
            let peer = rank.peer(1);
            rank.get(peer, 1, 8);
        })
        .rank(|rank| {
            let peer = rank.peer(0);
            rank.put(peer, 1, 8);
            board::announce("sent");
        })
        .run();
    job("sender away")
        .rank(|rank| {
            board::wait("started");
            assert_eq!(rank.recv(1, &mut [0; 8]).unwrap().len, 8);
            board::announce("received");
        })
        .rank(|rank| {
            let peer = rank.peer(0);
            let send = rank.start_send(peer, 1, vec![0; 8]);
            board::announce("started");
            board::wait("received");
            rank.wait(send).unwrap();
        })
        .run();
}

/// `count` sends of each length are started, and their receiver blocks, or with `polls` never does.
pub fn started_sends_arrive(job: Job<'static>, messages: &'static [(usize, u64)], polls: bool) {
    job.rank(move |rank| {
        let peer = rank.greet(1);
        for &(len, count) in messages {
            board::wait(&format!("started-{len}"));
            for tag in 0..count {
                let receive = rank.start_recv((peer, tag), vec![0; len]);
                while polls && !rank.is_done(&receive) {
                    rank.progress();
                }
                pattern::check(tag, &rank.wait(receive).unwrap().1);
            }
            board::announce(&format!("received-{len}"));
        }
    })
    .rank(move |rank| {
        let peer = rank.greet(0);
        for &(len, count) in messages {
            let start = |tag| rank.start_send(peer, tag, pattern::new(tag, len));
            let sends = Vec::from_iter((0..count).map(start));
            board::announce(&format!("started-{len}"));
            board::wait(&format!("received-{len}"));
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        }
    })
    .run();
}

pub fn a_posted_receive_lets_its_sender_go(job: Job<'static>, len: usize) {
    job.rank(move |rank| {
        let peer = rank.greet(1);
        let receive = rank.start_recv((peer, 1), vec![0; len]);
        board::announce("posted");
        board::wait("sent");
        pattern::check(1, &rank.wait(receive).unwrap().1);
    })
    .rank(move |rank| {
        let peer = rank.greet(0);
        board::wait("posted");
        rank.put(peer, 1, len);
        board::announce("sent");
    })
    .run();
}

/// The owner makes no call at all once it has exposed its ordinary memory, not even to connect.
pub fn accesses_need_no_call_by_the_target(job: Job<'static>) {
    job.rank(|rank| {
        let bytes = &raw mut ***Box::leak(Box::new(Memory::Malloc.zeroed(&rank.context, 64 * KIB)));
        // SAFETY: the bytes are leaked, and are reached only through the window.
        let window = unsafe { rank.expose(bytes) }.unwrap();
        board::write("key", window.key());
        board::wait("done");
        assert_eq!(window.load::<u64>(0).unwrap(), 25);
    })
    .rank(|rank| {
        let remote = rank.attach(&board::read::<WindowKey>("key")).unwrap();
        let mut bytes = pattern::new(3, 32 * KIB);
        rank.put_signal(&remote, 8, &bytes, (0, Atomic::Add(5))).unwrap();
        rank.flush_all().unwrap();
        for old in 5..25_u64 {
            assert_eq!(rank.fetch(&remote, 0, Atomic::Add(1_u64)).unwrap(), old);
        }
        bytes.fill(0);
        rank.worker.get(&remote, 8, &mut bytes).unwrap();
        pattern::check(3, &bytes);
        board::announce("done");
    })
    .run();
}

/// The receiver has no service thread, so its receive slots fill, and the rest is still with the sender at its exit.
pub fn sends_outlive_an_exit(job: Job<'static>, during_a_loan: bool) {
    const COUNT: u64 = 540;
    job.env_of(0, "NEARWIRE_SERVICE", "off")
        .rank(|rank| {
            let peer = rank.greet(1);
            board::announce("asleep");
            board::wait("exiting");
            if during_a_loan {
                rank.put(peer, COUNT, 8);
            }
            std::thread::sleep(300 * board::POLL);
            (0..COUNT).for_each(|tag| rank.get(peer, tag, 8));
        })
        .rank(move |rank| {
            let peer = rank.greet(0);
            board::wait("asleep");
            (0..COUNT).for_each(|tag| rank.put(peer, tag, 8));
            board::announce("exiting");
            if during_a_loan {
                rank.recv_with(COUNT, |_, _| super::system::exit()).unwrap();
            }
            super::system::exit();
        })
        .run();
}
