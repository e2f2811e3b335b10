//! Senders that run ahead cannot fill the receiver's memory, or block each other's messages.

use std::{sync::Arc, time::Duration};

use nearwire::{Endpoint, Filter};

use crate::common::{Job, KIB, MIB, Rank, board, pattern, system};

/// What one peer's unmatched payloads may take.
const BUDGET: u64 = 3 * MIB as u64;
const LEN: usize = 8 * KIB;
/// 128 MiB from each sender.
const COUNT: u64 = 16 << 10;

fn assert_capped(rank: &mut Rank, senders: &[Endpoint], resident_before: usize) {
    for &sender in senders {
        let stats = rank.stats(sender).unwrap();
        assert!(stats.unexpected_bytes <= BUDGET, "{stats:?}");
    }
    // Besides the budget there is the ring.
    let grown = system::resident_bytes().saturating_sub(resident_before);
    assert!(grown < senders.len() * 12 * MIB, "the receiver grew by {grown} bytes");
}

#[test]
fn blocking_senders_wait_for_a_slow_receiver() {
    let flood = |rank: &mut Rank| {
        let receiver = rank.greet(0);
        (0..COUNT).for_each(|tag| rank.put(receiver, tag, LEN));
    };
    Job::new()
        .rank(|rank| {
            let before = system::resident_bytes();
            let senders = [rank.greet(1), rank.greet(2)];
            for tag in 0..COUNT {
                if tag % (COUNT / 4) == 0 {
                    rank.serve_for(Duration::from_millis(100));
                    assert_capped(rank, &senders, before);
                }
                senders.into_iter().for_each(|sender| rank.get(sender, tag, LEN));
            }
        })
        .rank(flood)
        .rank(flood)
        .run();
}

#[test]
fn the_last_message_of_a_flood_can_be_received_first_and_the_memory_is_given_back() {
    Job::new()
        .rank(|rank| {
            let before = system::resident_bytes();
            let sender = rank.greet(1);
            rank.get(sender, COUNT, LEN);
            assert_eq!(rank.stats(sender).unwrap().unexpected_bytes, COUNT * LEN as u64);
            // It lies above the flood in the allocator's heap, which therefore cannot shrink by itself.
            let _later = std::hint::black_box(vec![1_u8; 4 * LEN]);
            let mut bytes = [0; LEN];
            for tag in 0..COUNT {
                assert_eq!(rank.recv(Filter::any(), &mut bytes).unwrap().tag, tag);
                pattern::check(0, &bytes);
            }
            assert_eq!(rank.stats(sender).unwrap().unexpected_bytes, 0);
            rank.serve_for(Duration::from_millis(50));
            assert_capped(rank, &[sender], before);
        })
        .rank(|rank| {
            let receiver = rank.greet(0);
            let payload: Arc<[u8]> = pattern::new(0, LEN).into();
            let sends: Vec<_> =
                (0..COUNT).map(|tag| rank.start_send(receiver, tag, payload.clone())).collect();
            rank.put(receiver, COUNT, LEN);
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        })
        .run();
}

#[test]
fn two_ranks_that_both_send_short_messages_first_do_not_deadlock() {
    const COUNT: u64 = 150_000;
    let side = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        (0..COUNT).for_each(|n| rank.send(peer, 0, &n.to_le_bytes()).unwrap());
        for n in 0..COUNT {
            assert!(rank.recv_with(peer, |_, bytes| bytes == n.to_le_bytes()).unwrap());
        }
    };
    Job::new().rank(side).rank(side).run();
}

#[test]
fn two_ranks_that_flood_each_other_do_not_deadlock() {
    let side = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        let len = |tag| [8, LEN, 300 * KIB][tag as usize % 3];
        let sends: Vec<_> =
            (0..600).map(|tag| rank.start_send(peer, tag, pattern::new(tag, len(tag)))).collect();
        board::announce(&format!("flooded-{}", rank.index));
        board::wait(&format!("flooded-{}", 1 - rank.index));
        (0..600).rev().for_each(|tag| rank.get(peer, tag, len(tag)));
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    };
    Job::new().rank(side).rank(side).run();
}

#[test]
fn a_receiver_that_closes_first_sends_the_answers_that_its_ring_had_no_room_for() {
    const COUNT: u64 = 700;
    Job::new()
        .env("NEARWIRE_MOVERS", "mapped")
        .env("NEARWIRE_EAGER_LIMIT", "0")
        .rank(|rank| {
            let peer = rank.peer(1);
            let start = |tag| {
                let buffer = rank.context.buffer(8).unwrap();
                rank.start_send(peer, tag, buffer)
            };
            let sends: Vec<_> = (0..COUNT).map(start).collect();
            rank.serve_until("offered");
            board::announce("busy");
            board::wait("received");
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        })
        .rank(|rank| {
            let peer = rank.peer(0);
            rank.await_arrival(peer, COUNT - 1);
            board::announce("offered");
            board::wait("busy");
            (0..COUNT).for_each(|tag| assert_eq!(rank.recv(peer, &mut [0; 8]).unwrap().tag, tag));
            board::announce("received");
        })
        .run();
}

#[test]
#[ignore = "slow; run by `make test-full`"]
fn one_request_past_the_limit_is_refused_until_another_has_ended() {
    let role = |rank: &mut Rank| {
        let own = rank.peer(0);
        let first = rank.start_recv(1, Vec::new());
        (1..1 << 24).for_each(|_| std::mem::forget(rank.start_recv(2, Vec::new())));
        assert!(rank.recv(3, &mut []).unwrap_err().to_string().contains("16,777,216 requests"));
        rank.cancel(&first);
        rank.wait(first).unwrap_err();
        rank.send(own, 3, &[]).unwrap();
        rank.get(own, 3, 0);
    };
    Job::new().deadline(Duration::from_secs(120)).rank(role).run();
}

#[test]
fn progress_makes_room_for_a_sender_even_while_the_receives_keep_up() {
    let context = nearwire::Context::new().unwrap();
    let [mut sender, mut receiver] = [(); 2].map(|()| context.worker().unwrap());
    let to = sender.connect(&receiver.address()).unwrap();
    // Enough for the lane to be polled.
    for _ in 0..100 {
        let (send, receive) = (sender.start_send(to, 0, vec![0]), receiver.start_recv(0, vec![0]));
        while !(sender.is_done(&send) && receiver.is_done(&receive)) {
            sender.progress();
            receiver.progress();
        }
    }
    let sends = Vec::from_iter((0..600).map(|tag| sender.start_send(to, tag, vec![0])));
    assert!(sender.is_sending(), "a new ring holds fewer");
    receiver.recv(0, &mut [0]).unwrap();
    while receiver.progress() {}
    sender.progress();
    assert!(sends.iter().all(|send| sender.is_done(send)));
}
