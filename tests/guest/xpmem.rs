//! The xpmem mover over the real kernel module, and cross-memory attach under Yama.
#![allow(unsafe_code)]

use std::{fs, ptr, slice};

use nearwire::{Endpoint, Error, Mover};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::common::{Job, KIB, MIB, Rank, board, machine, pattern, system};

fn job<'a>() -> Job<'a> {
    Job::new().without_service().env("NEARWIRE_MOVERS", "xpmem").env("NEARWIRE_EAGER_LIMIT", "128")
}

fn assert_moved(rank: &Rank, peer: Endpoint, bytes: usize) {
    let stats = rank.stats(peer).unwrap();
    assert_eq!(stats.moved(Mover::Xpmem).bytes, bytes as u64, "{stats:?}");
}

/// Fresh pages, in place of those at `at` unless that is null.
fn map(at: *mut u8, len: usize) -> &'static mut [u8] {
    let fixed = if at.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | fixed;
    // SAFETY: the tests replace only their own mappings, and unmap none.
    unsafe {
        let start = mmap_anonymous(at.cast(), len, ProtFlags::READ | ProtFlags::WRITE, flags);
        slice::from_raw_parts_mut(start.unwrap().cast(), len)
    }
}

/// The module's mappings are shared, and have no file.
fn attachments() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines()
        .filter(|line| line.contains("rw-s") && line.trim_end().ends_with("00:00 0"))
        .count()
}

#[test]
fn xpmem_reads_the_stack_constants_and_memory_that_was_mapped_again() {
    static CONSTANT: [u8; 9000] = [7; 9000];
    if !machine::need_xpmem() {
        return;
    }
    job()
        .rank(|rank| {
            let peer = rank.peer(1);
            rank.send(peer, 0, &CONSTANT).unwrap();
            let mut stack = [0; 9000];
            pattern::fill(1, &mut stack);
            rank.send(peer, 1, &stack).unwrap();
            let mut at = ptr::null_mut();
            for tag in 2..6 {
                let bytes = map(at, 300 * KIB);
                pattern::fill(tag, bytes);
                rank.send(peer, tag, bytes).unwrap();
                at = bytes.as_mut_ptr();
            }
        })
        .rank(|rank| {
            let peer = rank.peer(0);
            assert!(rank.recv_with(0, |_, bytes| bytes == CONSTANT).unwrap());
            rank.get(peer, 1, 9000);
            (2..6).for_each(|tag| rank.get(peer, tag, 300 * KIB));
            assert_moved(rank, peer, 18_000 + 1200 * KIB);
        })
        .run_then(|stderr| assert_eq!(stderr, ""));
}

#[test]
fn xpmem_attachments_are_bounded_and_end_with_the_worker() {
    const STRIDE: usize = 32 * MIB;
    const COUNT: usize = 50;
    if !machine::need_xpmem() {
        return;
    }
    job()
        .rank(|rank| {
            let peer = rank.peer(1);
            // One mapping of it all would be refused in a small guest.
            for tag in 0..COUNT as u64 {
                let room = map(ptr::null_mut(), STRIDE + 16 * KIB);
                // Each message straddles two windows.
                let start = room[5000..].as_ptr().align_offset(STRIDE);
                let bytes = &mut room[start..][..10_000];
                pattern::fill(tag, bytes);
                rank.send(peer, tag, bytes).unwrap();
            }
        })
        .process(|| {
            let mut rank = Rank::new(1);
            let peer = rank.peer(0);
            let mut most = 0;
            for tag in 0..COUNT as u64 {
                rank.get(peer, tag, 10_000);
                most = most.max(attachments());
            }
            assert_moved(&rank, peer, COUNT * 10_000);
            assert_eq!(most, 32);
            drop(rank);
            assert_eq!(attachments(), 0);
        })
        .run();
}

#[test]
fn an_xpmem_sender_helps_a_receiver_that_stands_still() {
    const LEN: usize = 12 * MIB;
    if !machine::need_xpmem() {
        return;
    }
    job()
        .rank(|rank| {
            let peer = rank.greet(1);
            let send = rank.start_send(peer, 1, pattern::new(1, LEN));
            board::wait("midway");
            (0..4).for_each(|_| _ = rank.progress());
            board::announce("helped");
            rank.wait(send).unwrap();
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.await_arrival(peer, 1);
            let receive = rank.start_recv(peer, vec![0; LEN]);
            rank.advance_midway(&receive);
            board::announce("midway");
            board::wait("helped");
            pattern::check(1, &rank.wait(receive).unwrap().1);
            assert_moved(rank, peer, LEN);
            assert_ne!(rank.stats(peer).unwrap().helped_bytes, 0);
        })
        .run();
}

#[test]
fn xpmem_serves_a_forked_child_and_its_parent_their_own_bytes() {
    const LEN: usize = 100 * KIB;
    if !machine::need_xpmem() {
        return;
    }
    job()
        .process(|| {
            let mut rank = Rank::new(0);
            let (peer, mut bytes) = (rank.peer(1), pattern::new(1, LEN));
            rank.send(peer, 1, &bytes).unwrap();
            rank.get(peer, 1, LEN);
            let (_, (mut rank, _)) = system::fork((rank, &mut bytes), |(inherited, bytes)| {
                drop(inherited);
                let mut rank = Rank::new(2);
                let peer = rank.peer(1);
                pattern::fill(3, bytes);
                rank.send(peer, 3, bytes).unwrap();
                board::wait("done");
            });
            // The pages that the receiver has attached are now copied on write.
            pattern::fill(2, &mut bytes);
            rank.send(peer, 2, &bytes).unwrap();
            rank.get(peer, 2, LEN);
            assert_moved(&rank, peer, 2 * LEN);
            board::wait("done");
        })
        .rank(|rank| {
            let parent = rank.peer(0);
            for tag in [1, 2] {
                rank.get(parent, tag, LEN);
                rank.put(parent, tag, LEN);
            }
            let child = rank.peer(2);
            rank.get(child, 3, LEN);
            assert_moved(rank, parent, 2 * LEN);
            assert_moved(rank, child, LEN);
            board::announce("done");
        })
        .run();
}

#[test]
fn an_xpmem_sender_that_has_left_and_freed_its_buffer_is_not_read() {
    if !machine::need_xpmem() {
        return;
    }
    job()
        .process(|| {
            let mut rank = Rank::new(0);
            let peer = rank.greet(1);
            let send = rank.start_send(peer, 1, pattern::new(1, 12 * MIB));
            board::wait("midway");
            drop((rank, send));
            board::announce("freed");
            board::wait("done");
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.await_arrival(peer, 1);
            let receive = rank.start_recv(peer, vec![0; 12 * MIB]);
            rank.advance_midway(&receive);
            board::announce("midway");
            board::wait("freed");
            assert!(matches!(rank.wait(receive).unwrap_err().error, Error::Peer { .. }));
            board::announce("done");
        })
        .run();
}

/// With the module, it is the sender that lacks xpmem.
#[test]
fn without_xpmem_messages_go_another_way_with_one_warning() {
    let obstacle = nearwire::Config::default().obstacle(Mover::Xpmem);
    assert_eq!(obstacle.is_none(), machine::has_xpmem(), "{obstacle:?}");
    job()
        .env_of(0, "NEARWIRE_MOVERS", "cma")
        .rank(|rank| {
            let peer = rank.peer(1);
            (0..3).for_each(|tag| rank.put(peer, tag, 8 * KIB));
        })
        .rank(|rank| {
            let peer = rank.peer(0);
            (0..3).for_each(|tag| rank.get(peer, tag, 8 * KIB));
            assert_moved(rank, peer, 0);
        })
        .run_then(|stderr| {
            assert_eq!(stderr.lines().count(), 1, "{stderr}");
            assert!(stderr.contains(obstacle.as_deref().unwrap_or("the peer has no xpmem")));
        });
}

#[test]
fn the_probe_of_cma_names_yama() {
    const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
    if !machine::need_guest() {
        return;
    }
    let probe_under = |scope: &'static str| {
        Job::case(scope).without_service().process(move || {
            let before = fs::read_to_string(SCOPE).unwrap();
            fs::write(SCOPE, scope).unwrap();
            let privileged = nearwire::Config::default().obstacle(Mover::Cma);
            rustix::thread::set_thread_res_uid(None, rustix::process::Uid::from_raw(1), None)
                .unwrap();
            let plain = nearwire::Config::default().obstacle(Mover::Cma);
            rustix::thread::set_thread_res_uid(None, rustix::process::Uid::ROOT, None).unwrap();
            fs::write(SCOPE, before).unwrap();
            assert_eq!(privileged, None);
            assert_eq!(plain.is_some_and(|why| why.contains("ptrace_scope")), scope != "0");
        })
    };
    probe_under("0").run();
    probe_under("1").run();
}
