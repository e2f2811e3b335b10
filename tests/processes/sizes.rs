//! Every size arrives intact, by every mover, from and to both kinds of memory.

use std::{sync::Mutex, time::Duration};

use nearwire::{Endpoint, Mover};

use crate::common::{Job, KIB, MIB, Memory, Rank, pattern, skip, system};

const GIB: usize = 1 << 30;

/// Every power of two and its neighbours, which covers each threshold and chunk size, and the
/// sizes at which a header pushes a frame into one more cache line or page.
fn sizes() -> impl Iterator<Item = (u64, usize)> {
    let powers = (8..=23).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    (0..).zip((0..=130).chain(4040..4095).chain(powers).chain([16 * MIB + 1]))
}

/// Sends all sizes from rank 0 to rank 1, at shifting alignments, and lets rank 1 `inspect`.
fn sweep(job: Job, from: Memory, to: Memory, inspect: impl Fn(&mut Rank, Endpoint)) {
    const FENCE: [u8; 64] = [0xee; 64];
    job.rank(|rank| {
        let peer = rank.peer(1);
        let mut memory = from.zeroed(&rank.context, 17 * MIB);
        for (tag, len) in sizes() {
            let message = &mut memory[tag as usize % 5..][..len];
            pattern::fill(tag, message);
            rank.send(peer, tag, message).unwrap();
        }
    })
    .rank(|rank| {
        let peer = rank.peer(0);
        let mut memory = to.zeroed(&rank.context, 17 * MIB);
        for (tag, len) in sizes() {
            let room = &mut memory[tag as usize % 7..][..len + FENCE.len()];
            room[len..].copy_from_slice(&FENCE);
            let status = rank.recv(peer, room).unwrap();
            assert_eq!((status.tag, status.len), (tag, len));
            pattern::check(tag, &room[..len]);
            assert_eq!(room[len..], FENCE, "a message of {len} bytes wrote past its end");
        }
        inspect(rank, peer);
    })
    .run();
}

fn memories() -> impl Iterator<Item = (Memory, Memory)> {
    Memory::BOTH.into_iter().flat_map(|from| Memory::BOTH.map(|to| (from, to)))
}

/// With the limit fixed, the counters show exactly which way each size went.
fn sweep_by(mover: Mover) {
    for ((from, to), limit) in memories().flat_map(|pair| [(pair, 0), (pair, 8 * KIB)]) {
        let job = Job::case((from, to, limit))
            .env("NEARWIRE_MOVERS", mover.name())
            .env("NEARWIRE_EAGER_LIMIT", limit.to_string());
        sweep(job, from, to, |rank, peer| {
            let stats = rank.stats(peer).unwrap();
            let large: usize = sizes().map(|(_, len)| len).filter(|&len| len > limit).sum();
            let cannot_map = mover == Mover::Mapped && from == Memory::Malloc;
            let used = if cannot_map { Mover::Ring } else { mover };
            assert_eq!(stats.moved(used).bytes, large as u64, "{stats:?}");
        });
    }
}

#[test]
fn the_ring_moves_every_size() {
    sweep_by(Mover::Ring);
}

#[test]
fn mapping_moves_every_size_from_the_heap_and_leaves_the_rest_to_the_ring() {
    sweep_by(Mover::Mapped);
}

#[test]
fn cma_moves_every_size() {
    if system::may_use_cma() {
        sweep_by(Mover::Cma);
    }
}

#[test]
fn the_automatic_route_moves_every_size() {
    for (from, to) in memories() {
        sweep(Job::case((from, to)), from, to, |_, _| ());
    }
}

#[test]
fn the_highest_eager_limit_moves_every_size() {
    let job = Job::new().env("NEARWIRE_EAGER_LIMIT", "1m");
    sweep(job, Memory::Malloc, Memory::Malloc, |rank, peer| {
        assert!(rank.stats(peer).unwrap().eager.bytes > MIB as u64);
    });
}

fn huge(mover: Mover, lens: &[usize]) {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let available = system::proc_field("/proc/meminfo", "MemAvailable").parse::<usize>().unwrap();
    let needed = 2 * lens.iter().max().unwrap() + GIB / 2;
    if !Job::is_child() && available * KIB < needed {
        return skip(&format!("it needs {} MiB of free memory", needed / MIB));
    }
    let memory = if mover == Mover::Mapped { Memory::Heap } else { Memory::Malloc };
    for &len in lens {
        Job::case(len)
            .env("NEARWIRE_MOVERS", mover.name())
            .deadline(Duration::from_secs(300))
            .rank(|rank| {
                let (peer, mut message) = (rank.peer(1), memory.zeroed(&rank.context, len));
                pattern::fill(1, &mut message);
                rank.send(peer, 1, &message).unwrap();
            })
            .rank(|rank| {
                let (peer, mut message) = (rank.peer(0), memory.zeroed(&rank.context, len));
                assert_eq!(rank.recv(peer, &mut message).unwrap().len, len);
                pattern::check(1, &message);
                assert_eq!(rank.stats(peer).unwrap().moved(mover).bytes, len as u64);
            })
            .run();
    }
}

/// Just past what one system call moves, past an `i32`, and past a `u32`.
const HUGE: [usize; 3] = [2 * GIB - 4095, 2 * GIB, 4 * GIB + 1];

#[test]
fn cma_moves_more_than_one_system_call_can() {
    if system::may_use_cma() {
        huge(Mover::Cma, &HUGE[..1]);
    }
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn cma_moves_gigabytes() {
    if system::may_use_cma() {
        huge(Mover::Cma, &HUGE[1..]);
    }
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn mapping_moves_gigabytes() {
    huge(Mover::Mapped, &HUGE);
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn the_ring_moves_gigabytes() {
    huge(Mover::Ring, &HUGE);
}
