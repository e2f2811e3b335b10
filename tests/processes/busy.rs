//! A local peer that is computing holds nobody up, and the thread that sees to that disturbs nobody.

use std::{
    fs,
    io::{BufRead, Read, Write},
    sync::{Arc, Mutex},
    thread::{self, ThreadId},
};

use nearwire::{Context, Envelope, Pack, Unpack};
use rustix::process::{WaitOptions, waitpid};

use crate::common::{Host, Job, KIB, MIB, board, busy, pattern, system};

#[test]
fn the_first_send_waits_for_neither_side() {
    busy::the_first_send_waits_for_neither_side(|case| Job::case(case));
}

#[test]
fn started_sends_arrive_while_their_sender_is_away() {
    const MESSAGES: &[(usize, u64)] = &[(KIB, 5000), (16 * KIB, 1), (256 * KIB, 8), (32 * MIB, 1)];
    for (movers, polls) in [("auto", false), ("ring", false), ("ring", true)] {
        let job = Job::case((movers, polls)).env("NEARWIRE_MOVERS", movers);
        busy::started_sends_arrive(job, MESSAGES, polls);
    }
}

#[test]
fn a_posted_receive_lets_its_sender_go_while_the_receiver_is_away() {
    for movers in ["auto", "ring"] {
        let job = Job::case(movers).env("NEARWIRE_MOVERS", movers);
        busy::a_posted_receive_lets_its_sender_go(job, 4 * MIB);
    }
}

#[test]
fn accesses_to_ordinary_memory_need_no_call_by_the_target() {
    for movers in ["auto", "ring"] {
        busy::accesses_need_no_call_by_the_target(Job::case(movers).env("NEARWIRE_MOVERS", movers));
    }
}

#[test]
fn an_owner_that_has_armed_its_worker_hears_of_what_the_service_has_done() {
    Job::new()
        .rank(|rank| {
            let (peer, host) = (rank.greet(1), Host::new(rank));
            let receive = rank.start_recv((peer, 1), vec![0; 8]);
            while rank.progress() || !rank.arm().unwrap() {}
            board::announce("armed");
            board::wait("sent");
            assert!(rank.is_done(&receive) && host.is_woken(None));
            assert!(rank.progress(), "it has not been told of any work");
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("armed");
            rank.send(peer, Envelope::new(1).synchronous(), &[0; 8]).unwrap();
            // This takes later visits, each of which empties the descriptor again.
            std::thread::sleep(10 * board::POLL);
            (0..1000).for_each(|tag| rank.put(peer, 2 + tag, 8));
            board::announce("sent");
            // Its end would wake the other too.
            board::wait("finished-0");
        })
        .run();
}

#[test]
fn the_service_runs_no_handler_and_no_packing() {
    struct Spy(Arc<Mutex<Vec<ThreadId>>>);
    impl Pack for Spy {
        fn packed_len(&self) -> usize {
            4 * MIB
        }

        fn pack(&mut self, _: usize, _: &mut [u8]) {
            self.0.lock().unwrap().push(thread::current().id());
        }
    }
    Job::new()
        .rank(|rank| {
            let (peer, threads) = (rank.greet(1), Arc::<Mutex<Vec<ThreadId>>>::default());
            let seen = Arc::clone(&threads);
            rank.set_handler(0, move |_| seen.lock().unwrap().push(thread::current().id()));
            board::announce("ready");
            // More than a new ring holds, so the service has had to take them.
            board::wait("sent");
            assert!(threads.lock().unwrap().is_empty());
            let send = rank.start_send_packed(peer, 1, Box::new(Spy(Arc::clone(&threads))));
            board::wait("waited");
            rank.wait(send).map_err(|failed| failed.error).unwrap();
            rank.serve_until("finished-1");
            let threads = threads.lock().unwrap();
            assert!(threads.len() > 1000 && threads.iter().all(|&it| it == thread::current().id()));
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("ready");
            (0..1000).for_each(|_| rank.send_active(peer, 0, &[], &[]).unwrap());
            board::announce("sent");
            let receive = rank.start_recv((peer, 1), vec![0; 4 * MIB]);
            rank.serve_for(100 * board::POLL);
            board::announce("waited");
            rank.wait(receive).unwrap();
        })
        .run();
}

#[test]
fn a_packed_receive_holds_up_no_other_message_and_is_unpacked_by_its_owner_even_after_a_close() {
    struct Spy(ThreadId, usize);
    impl Unpack for Spy {
        fn capacity(&self) -> usize {
            KIB
        }

        fn unpack(&mut self, _: usize, bytes: &[u8]) {
            self.1 += if thread::current().id() == self.0 { bytes.len() } else { 0 };
        }
    }
    Job::new()
        .rank(|rank| {
            let packed = rank.start_recv_packed(2, Box::new(Spy(thread::current().id(), 0)));
            let plain = rank.start_recv(1, vec![0; MIB]);
            board::write("address", rank.address());
            board::wait("closed");
            thread::sleep(20 * board::POLL);
            pattern::check(1, &rank.wait(plain).unwrap().1);
            assert_eq!(rank.wait(packed).map_err(|failed| failed.error).unwrap().1.1, KIB);
        })
        .rank(|rank| {
            let mut worker = rank.context.worker().unwrap();
            let peer = worker.connect(&board::read("address")).unwrap();
            worker.send(peer, 1, &pattern::new(1, MIB)).unwrap();
            worker.send(peer, 2, &[0; KIB]).unwrap();
            // Its wait for an answer calls the service, which then finds the packed message first in the lane.
            let unanswered = worker.start_send(peer, Envelope::new(3).synchronous(), vec![0]);
            worker.wait_until(Some(20 * board::POLL), |it| it.is_done(&unanswered));
            drop(worker);
            let mut caller = rank.context.worker().unwrap();
            let peer = caller.connect(&board::read("address")).unwrap();
            caller.send(peer, 4, &[]).unwrap();
            board::announce("closed");
        })
        .run();
}

#[test]
fn a_dropped_receive_takes_no_message_while_its_owner_is_away() {
    Job::new()
        .rank(|rank| {
            let peer = rank.greet(1);
            drop(rank.start_recv((peer, 0), vec![0; 8]));
            board::announce("dropped");
            board::wait("sent");
            (0..1000).for_each(|tag| rank.get(peer, tag, 8));
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("dropped");
            (0..1000).for_each(|tag| rank.put(peer, tag, 8));
            board::announce("sent");
        })
        .run();
}

#[test]
fn a_piece_of_a_stream_that_is_half_read_in_its_lane_survives_the_service() {
    for half in [0, 3, 8] {
        Job::case(half)
            .rank(move |rank| {
                let peer = rank.greet(1);
                let mut stream = rank.stream(peer).unwrap();
                assert_eq!(stream.fill_buf().unwrap().len(), 8);
                stream.consume(half);
                board::announce("begun");
                board::wait("sent");
                let mut rest = Vec::new();
                stream.read_to_end(&mut rest).unwrap();
                assert_eq!(rest, pattern::new(1, 8000)[half..]);
            })
            .rank(|rank| {
                let (peer, bytes) = (rank.greet(0), pattern::new(1, 8000));
                let mut stream = rank.stream(peer).unwrap();
                stream.write_all(&bytes[..8]).unwrap();
                board::wait("begun");
                bytes[8..].chunks(8).for_each(|piece| stream.write_all(piece).unwrap());
                stream.finish().unwrap();
                board::announce("sent");
            })
            .run();
    }
}

#[test]
fn a_piece_that_the_service_has_stored_is_not_readable_once_it_has_been_read() {
    Job::new()
        .rank(|rank| {
            let peer = rank.greet(1);
            let mut stream = rank.stream(peer).unwrap();
            board::announce("ready");
            board::wait("written");
            assert_eq!(stream.fill_buf().unwrap().len(), 10);
            stream.consume(4);
            board::announce("begun");
            board::wait("sent");
            stream.consume(6);
            assert!(!stream.is_readable());
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("ready");
            rank.stream(peer).unwrap().write_all(&[0; 10]).unwrap();
            board::announce("written");
            board::wait("begun");
            (0..1000).for_each(|tag| rank.put(peer, tag, 8));
            board::announce("sent");
            board::wait("finished-0");
        })
        .run();
}

#[test]
fn a_receiver_that_computes_slows_its_sender_whatever_it_has_posted() {
    Job::new()
        .env("NEARWIRE_UNEXPECTED_LIMIT", "1m")
        .rank(|rank| {
            let peer = rank.greet(1);
            let _stop = rank.start_recv(2, vec![0; 8]);
            board::announce("posted");
            board::wait("slowed");
            (0..1000).for_each(|_| rank.get(peer, 1, 8 * KIB));
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("posted");
            let start = |_| rank.start_send(peer, 1, pattern::new(1, 8 * KIB));
            let sends = Vec::from_iter((0..1000).map(start));
            assert!(!rank.wait_until(Some(300 * board::POLL), |it| it.is_done(&sends[999])));
            board::announce("slowed");
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        })
        .run();
}

#[test]
fn the_service_can_speak_while_the_owner_holds_the_lock_of_standard_error() {
    Job::new()
        .env("NEARWIRE_LOG", "info")
        .rank(|rank| {
            let _held = std::io::stderr().lock();
            board::announce("held");
            board::wait("sent");
            let peer = rank.peer(1);
            rank.get(peer, 1, 8);
        })
        .rank(|rank| {
            board::wait("held");
            let peer = rank.peer(0);
            rank.send(peer, 1, &pattern::new(1, 8)).unwrap();
            board::announce("sent");
        })
        .run();
}

#[test]
fn an_unpack_that_panics_on_a_message_that_was_given_back_closes_the_worker() {
    struct Panics;
    impl Unpack for Panics {
        fn capacity(&self) -> usize {
            8
        }

        fn unpack(&mut self, _: usize, _: &[u8]) {
            panic!("as planned");
        }
    }
    let mut worker = Context::new().unwrap().worker().unwrap();
    let own = worker.connect(&worker.address()).unwrap();
    worker.send(own, 7, &[0; 8]).unwrap();
    let shared = worker.into_shared().unwrap();
    let first = shared.recv(7, vec![0; 8]);
    let (_heir, other) =
        shared.with(|it| (it.start_recv_packed(7, Box::new(Panics)), it.start_recv(8, vec![0; 8])));
    let adopt = || shared.with(|it| (drop((first, other)), it.progress()));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(adopt)).is_err());
    // The other receive must not be left posted with a buffer that has been freed.
    assert!(shared.with(|it| it.send(own, 8, &[1; 8])).is_err());
}

/// The blocked signals of each service thread.
fn service_threads() -> Vec<u64> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let ours =
        tasks.filter(|it| fs::read_to_string(it.join("comm")).is_ok_and(|it| it == "nearwire\n"));
    let mask = |task: std::path::PathBuf| {
        system::proc_field(task.join("status").to_str().unwrap(), "SigBlk")
    };
    ours.map(|task| u64::from_str_radix(&mask(task), 16).unwrap()).collect()
}

#[test]
fn one_thread_serves_a_process_while_it_has_workers_and_takes_no_signal() {
    let await_threads = |count| while service_threads().len() != count {};
    Job::new()
        .process(move || {
            let workers = [(); 3].map(|()| Context::new().unwrap().worker().unwrap());
            await_threads(1);
            let signals =
                [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGCHLD, libc::SIGALRM];
            assert!(signals.iter().all(|signal| service_threads()[0] & 1 << (signal - 1) != 0));
            drop(workers);
            await_threads(0);
        })
        .run();
}

#[test]
fn a_child_that_is_forked_while_the_service_works_can_drop_its_worker_and_make_another() {
    Job::new()
        .rank(|rank| {
            let mut worker = rank.context.worker().unwrap();
            let bytes = &raw mut *Box::leak(Box::new([0_u64; 1]));
            // SAFETY: the bytes are leaked, and are reached only through the window.
            #[allow(unsafe_code)]
            let window =
                unsafe { worker.expose(std::ptr::slice_from_raw_parts_mut(bytes.cast(), 8)) }
                    .unwrap();
            board::write("key", window.key());
            while window.load::<u64>(0).unwrap() == 0 {}
            for _ in 0..20 {
                let child;
                (child, worker) = system::fork(worker, |inherited| {
                    drop(inherited);
                    drop(Context::new().unwrap().worker().unwrap());
                });
                let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
                assert_eq!(status.exit_status(), Some(0));
            }
            board::announce("forked");
            board::wait("finished-1");
        })
        .rank(|rank| {
            let remote = rank.attach(&board::read("key")).unwrap();
            while !board::has("forked") {
                rank.fetch(&remote, 0, nearwire::Atomic::Add(1_u64)).unwrap();
            }
        })
        .run();
}
