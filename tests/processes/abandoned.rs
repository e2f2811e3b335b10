//! Requests that are dropped, forgotten or unwound past never touch memory that has been reused.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
};

use nearwire::{Endpoint, Error};

use crate::common::{Job, MIB, Rank, board, pattern};

const LEN: usize = 64 * MIB;

/// Rank 1 offers a large message, and then lets `abandon` get midway before it helps. `abandon`
/// returns the memory that a stray write would hit, zeroed.
fn leaves_alone<M: std::ops::Deref<Target = [u8]>>(abandon: impl Fn(&mut Rank, Endpoint) -> M) {
    for mover in crate::common::LOCAL_MOVERS {
        Job::case(mover)
            .without_service()
            .env("NEARWIRE_MOVERS", mover.name())
            .rank(|rank| {
                let peer = rank.greet(1);
                rank.await_arrival(peer, 1);
                let reused = abandon(rank, peer);
                rank.serve_until("send ended");
                assert!(reused.iter().all(|&byte| byte == 0), "reused memory was written");
            })
            .rank(|rank| {
                let peer = rank.greet(0);
                let mut message = rank.context.buffer(LEN).unwrap();
                message.fill(0xff);
                let send = rank.start_send(peer, 1, message);
                board::wait("midway");
                // The receiver may have taken the message or left; either way the send must end.
                let _ = rank.wait(send);
                board::announce("send ended");
            })
            .run();
    }
}

// An allocator hands a block that was just freed to the next request of its size.

#[test]
fn a_receive_dropped_midway_keeps_its_buffer_until_the_copy_ends() {
    leaves_alone(|rank, peer| {
        let receive = rank.start_recv(peer, vec![0; LEN]);
        rank.advance_midway(&receive);
        drop(receive);
        rank.progress();
        let reused = vec![0; LEN];
        board::announce("midway");
        reused
    });
}

#[test]
fn a_receive_forgotten_midway_never_frees_its_buffer() {
    leaves_alone(|rank, peer| {
        let room = rank.context.buffer(LEN).unwrap();
        let receive = rank.start_recv(peer, room);
        rank.advance_midway(&receive);
        mem::forget(receive);
        let reused = rank.context.buffer(LEN).unwrap();
        board::announce("midway");
        reused
    });
}

#[test]
fn a_worker_dropped_midway_shuts_out_the_helping_sender() {
    leaves_alone(|rank, peer| {
        let room = rank.context.buffer(LEN).unwrap();
        let receive = rank.start_recv(peer, room);
        rank.advance_midway(&receive);
        rank.worker = rank.context.worker().unwrap();
        drop(receive);
        let reused = rank.context.buffer(LEN).unwrap();
        board::announce("midway");
        reused
    });
}

#[test]
fn a_scope_that_unwinds_midway_is_done_with_its_borrows() {
    leaves_alone(|rank, peer| {
        let mut room = rank.context.buffer(LEN).unwrap();
        let unwound = catch_unwind(AssertUnwindSafe(|| {
            rank.scope(|scope| -> Result<(), Error> {
                mem::forget(scope.start_recv(peer, &mut room));
                scope.progress();
                board::announce("midway");
                resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        room.fill(0);
        room
    });
}

#[test]
fn unmatched_receives_that_are_dropped_or_unwound_leave_the_message_to_the_next() {
    Job::new()
        .rank(|rank| {
            let peer = rank.greet(1);
            drop(rank.start_recv(peer, vec![0; 100]));
            let mut room = [0; 100];
            let unwound = catch_unwind(AssertUnwindSafe(|| {
                rank.scope(|scope| -> Result<(), Error> {
                    mem::forget(scope.start_recv(peer, &mut room));
                    resume_unwind(Box::new(()))
                })
            }));
            assert!(unwound.is_err());
            board::announce("abandoned");
            rank.get(peer, 1, 100);
            assert_eq!(room, [0; 100]);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("abandoned");
            rank.put(peer, 1, 100);
        })
        .run();
}

#[test]
fn dropped_and_forgotten_sends_arrive_intact() {
    Job::new()
        .rank(|rank| {
            let peer = rank.greet(1);
            drop(rank.start_send(peer, 1, pattern::new(1, MIB)));
            mem::forget(rank.start_send(peer, 2, pattern::new(2, MIB)));
            rank.progress();
            let _reused = std::hint::black_box([vec![0xffu8; MIB], vec![0xff; MIB]]);
            board::announce("abandoned");
            rank.serve_until("finished-1");
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            board::wait("abandoned");
            rank.get(peer, 1, MIB);
            rank.get(peer, 2, MIB);
        })
        .run();
}
