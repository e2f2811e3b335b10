//! The registration cache on devices that work, where a stale page would carry a stale payload.
#![allow(unsafe_code)]

#[path = "../../rdma/cache/tests/replace.rs"]
#[allow(dead_code, reason = "the unit tests use more of it")]
mod replace;

use std::{fs::File, io, time::Duration};

use memmap2::MmapOptions;
use nearwire::{Endpoint, Mover, rdma::CacheStats};
use replace::{Pages, Way};
use rustix::process::{WaitOptions, waitpid};

use crate::{
    common::{
        Job, KIB, MIB, Rank, board,
        machine::{self, need_devices},
        pattern, skip, system,
    },
    rdma::{limit_memlock, pinned_bytes, remote},
};

const LEN: usize = 128 * KIB;

/// Remote ranks on one device, whose long messages are all read by it.
fn job<'a>() -> Job<'a> {
    let job = remote(Job::new()).env("NEARWIRE_DEVICES", &machine::devices()[0]);
    job.env("NEARWIRE_MOVERS", "rdma")
}

/// Whether this machine has a device and allows a cache. If not, the test is skipped.
fn need_cache() -> bool {
    if !need_devices(1) {
        return false;
    } else if machine::is_guest() || Job::is_child() {
        return true;
    }
    let cache = nearwire::Context::new().unwrap().cache_stats().unwrap();
    cache.unused.inspect(|why| skip(why)).is_none()
}

fn cache(rank: &Rank) -> CacheStats {
    rank.context.cache_stats().unwrap()
}

/// Rank 0 sends the pattern of `seed` from `bytes`, and rank 1 receives it there.
#[track_caller]
fn pass(rank: &mut Rank, peer: Endpoint, seed: u64, bytes: &mut [u8]) {
    if rank.index == 0 {
        pattern::fill(seed, bytes);
        rank.send(peer, seed, bytes).unwrap();
    } else {
        rank.recv((peer, seed), bytes).unwrap();
        pattern::check(seed, bytes);
        assert_eq!(rank.stats(peer).unwrap().fallbacks, 0);
    }
}

#[test]
fn a_thousand_sends_from_one_buffer_register_once_at_each_end_and_ask_for_no_keys() {
    if !need_cache() {
        return;
    }
    let role = |rank: &mut Rank| {
        let (peer, mut bytes) = (rank.greet(1 - rank.index), pattern::new(1, 9 * KIB));
        // They go a hundred at a time, because each wake-up costs the emulator dearly.
        for _ in 0..10 {
            if rank.index == 0 {
                let sent = rank.scope(|scope| {
                    (0..100).for_each(|_| drop(scope.start_send(peer, 1, &bytes)));
                    Ok(())
                });
                sent.unwrap();
            } else {
                for _ in 0..100 {
                    bytes.fill(0);
                    pass(rank, peer, 1, &mut bytes);
                }
            }
        }
        let (cache, stats) = (cache(rank), rank.stats(peer).unwrap());
        assert_eq!((cache.misses, stats.key_requests), (1, 0), "{cache:?}");
        assert_eq!(stats.moved(Mover::Rdma).messages, 1000 * rank.index as u64);
    };
    job().rank(role).rank(role).run();
}

#[test]
fn the_new_bytes_travel_whichever_way_the_old_pages_went() {
    if !need_cache() {
        return;
    }
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        for (seed, way) in (0..).step_by(2).zip(Way::ALL) {
            let (mut pages, before) = (way.allocate(LEN), cache(rank).entries);
            pass(rank, peer, seed, pages.bytes());
            assert_eq!(cache(rank).entries, before + 1, "{way:?}");
            way.replace(&mut pages);
            pass(rank, peer, seed + 1, pages.bytes());
        }
    };
    job().rank(role).rank(role).run();
}

#[test]
#[ignore = "it is slow in the guest"]
fn the_new_bytes_travel_after_changes_that_raise_no_event() {
    if !need_cache() {
        return;
    }
    let role = |rank: &mut Rank| {
        let (peer, mut pages) = (rank.greet(1 - rank.index), Pages::new(LEN));
        // Memory that has never been written is all the zero page.
        match rank.index {
            0 => rank.send(peer, 0, pages.bytes()).unwrap(),
            _ => _ = rank.recv((peer, 0), pages.bytes()).unwrap(),
        }
        pass(rank, peer, 1, pages.bytes());

        for protection in [libc::PROT_NONE, libc::PROT_READ | libc::PROT_WRITE] {
            let start = pages.bytes().as_mut_ptr().cast();
            // SAFETY: nothing uses the pages meanwhile.
            assert_eq!(unsafe { libc::mprotect(start, LEN, protection) }, 0);
        }
        pass(rank, peer, 2, pages.bytes());

        let (child, (_, writer)) = system::fork(io::pipe().unwrap(), |(mut reader, writer)| {
            drop(writer);
            io::copy(&mut reader, &mut io::sink()).unwrap();
            pattern::check(2, pages.bytes());
        });
        // The parent writes while the child lives, and would get copies of any pages that they share.
        pages.bytes().fill(0);
        pass(rank, peer, 3, pages.bytes());
        drop(writer);
        let status = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1;
        assert_eq!((status.exit_status(), cache(rank).misses), (Some(0), 1));

        let file = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC);
        let file = File::from(file.unwrap());
        // SAFETY: the file has its length whenever the bytes are used.
        let mut bytes = unsafe { MmapOptions::new().len(LEN).map_mut(&file) }.unwrap();
        for seed in 4..6 {
            [0, LEN].into_iter().for_each(|len| file.set_len(len as u64).unwrap());
            pass(rank, peer, seed, &mut bytes);
        }
        assert_eq!(rank.stats(peer).unwrap().key_requests, 2 * rank.index as u64);
    };
    job().rank(role).rank(role).run();
}

#[test]
#[ignore = "it is slow in the guest"]
fn a_child_has_the_bytes_that_its_parent_sent_though_verbs_is_told_to_protect_forks() {
    if !need_devices(1) {
        return;
    }
    let role = |rank: &mut Rank| {
        let (peer, mut pages) = (rank.greet(1 - rank.index), Pages::new(LEN));
        pass(rank, peer, 1, pages.bytes());
        let (child, ()) = system::fork((), |()| pattern::check(1, pages.bytes()));
        let status = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1;
        assert_eq!(status.exit_status(), Some(0), "{:?}", cache(rank));
    };
    job().env("RDMAV_FORK_SAFE", "1").rank(role).rank(role).run();
}

#[test]
#[ignore = "it is slow in the guest"]
fn the_local_buffer_of_puts_and_gets_is_registered_once_and_unpinned_when_it_is_freed() {
    if !need_cache() {
        return;
    }
    job()
        .rank(|rank| {
            let window = rank.window(LEN).unwrap();
            board::write("key", window.key());
            rank.greet(1);
            rank.serve_until("done");
        })
        .rank(|rank| {
            let (peer, mut pages) = (rank.greet(0), Pages::new(LEN));
            let window = rank.attach(&board::read("key")).unwrap();
            for seed in 0..3 {
                pattern::fill(seed, pages.bytes());
                rank.worker.put(&window, 0, pages.bytes()).and(rank.flush(peer)).unwrap();
                pages.bytes().fill(0);
                rank.worker.get(&window, 0, pages.bytes()).unwrap();
                pattern::check(seed, pages.bytes());
            }
            assert_eq!((cache(rank).misses, cache(rank).hits), (1, 5));

            let before = pinned_bytes();
            Way::Munmap.replace(&mut pages);
            while pinned_bytes() > before - LEN {
                rank.serve_for(Duration::from_millis(10));
            }
            board::announce("done");
        })
        .run();
}

#[test]
fn a_buffer_whose_keys_have_been_offered_is_not_evicted() {
    if !need_cache() {
        return;
    }
    job()
        .env("NEARWIRE_REGISTRATION_CACHE", "200k")
        .rank(|rank| {
            let peer = rank.greet(1);
            let first = rank.start_send(peer, 1, pattern::new(1, LEN));
            rank.put(peer, 2, LEN);
            rank.wait(first).unwrap();
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            [2, 1].into_iter().for_each(|tag| rank.get(peer, tag, LEN));
            let stats = rank.stats(peer).unwrap();
            assert_eq!((stats.key_requests, stats.fallbacks), (1, 0));
        })
        .run();
}

#[test]
#[ignore = "it is slow in the guest"]
fn under_a_memlock_limit_the_cache_makes_way_for_messages_and_for_queues() {
    if !need_cache() {
        return;
    }
    const LIMIT: usize = 2 * MIB;
    let role = |index: usize| {
        limit_memlock(LIMIT);
        let rank = &mut Rank::new(index);
        let (peer, mut second) = (rank.greet(1 - index), rank.context.worker().unwrap());
        // Each buffer is used once, until the limit has been passed and is nearly reached again.
        let mut seeds = 0..;
        let mut next = |rank: &mut Rank| {
            pass(rank, peer, seeds.next().unwrap(), Pages::new(LEN).bytes());
        };
        (0..LIMIT / LEN).for_each(|_| next(rank));
        assert!(
            cache(rank).entries < LIMIT / LEN && (index == 0 || cache(rank).bound == LIMIT / 2)
        );
        if index == 1 {
            let mut room = Pages::new(LEN);
            while rank.recv(peer, room.bytes()).unwrap().len != 0 {}
            return;
        }
        while pinned_bytes() + 2 * LEN <= LIMIT {
            next(rank);
        }
        // The second worker's first peer makes it register its slots. Only some of them would fit.
        let own = rank.worker.connect(&second.address()).unwrap();
        rank.send(own, 0, &[]).unwrap();
        second.recv(0, &mut []).unwrap();
        assert_eq!(cache(rank).entries, 0);
        rank.send(peer, 0, &[]).unwrap();
    };
    let job = job().env_of(0, "NEARWIRE_REGISTRATION_CACHE", "1g");
    job.process(|| role(0)).process(|| role(1)).run();
}
