//! When and how an operation ends.

use std::time::Duration;

use nearwire::{Envelope, Error, Loss, Mover};

use crate::{
    common::{KIB, MIB, pattern},
    on_every_transport,
    player::{LARGE, SIZES},
};

#[test]
fn a_long_message_is_cut_reported_and_forgotten() {
    on_every_transport(2, |p| {
        let other = p.other();
        let cases = SIZES[1..].iter().flat_map(|&len| [(len, 0), (len, len / 2), (len, len - 1)]);
        for (n, (len, fits)) in (0..).zip(cases) {
            if p.index == 0 {
                p.put(other, 1, n, len);
                continue;
            }
            if n % 2 == 0 {
                p.await_arrival(1);
            }
            let mut room = p.room(len);
            let Err(Error::Truncated { status, capacity, .. }) = p.recv(1, &mut room[..fits])
            else {
                panic!("{len} bytes fitted in {fits}");
            };
            assert_eq!((status.len, status.data, capacity), (len, n, fits));
            pattern::check(n, &room[..fits]);
            assert!(room[fits..].iter().all(|&byte| byte == 0));
        }
    });
}

#[test]
fn a_synchronous_send_ends_only_after_its_match() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (n, len) in (0..).zip(SIZES) {
            if p.index == 0 {
                let send = p.start_send(
                    other,
                    Envelope::new(1).data(n).synchronous(),
                    pattern::new(n, len),
                );
                p.meet(other);
                p.meet(other);
                assert!(!p.is_done(&send));
                p.meet(other);
                assert_eq!(p.wait(send).unwrap().0.len, len);
            } else {
                p.await_arrival(1);
                (0..3).for_each(|_| p.meet(other));
                p.get(1, len);
            }
        }
    });
}

#[test]
fn a_cancelled_receive_leaves_its_buffer_and_its_message_alone() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            p.meet(other);
            return p.put(other, 1, 1, LARGE);
        }
        let receive = p.start_recv(1, vec![0; LARGE]);
        p.cancel(&receive);
        let failed = p.wait(receive).unwrap_err();
        assert!(matches!(failed.error, Error::Cancelled));
        drop(p.start_recv(1, vec![0; LARGE]));
        p.meet(other);
        p.get(1, LARGE);
        assert!(failed.buffer.unwrap().iter().all(|&byte| byte == 0));
    });
}

#[test]
fn a_cancelled_send_is_never_received() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 1 {
            p.meet(other);
            p.meet(other);
            return assert_eq!(p.get(1, 8).data, 9);
        }
        // One that still waits for the link, and then ones that the receiver holds.
        let mut sends = vec![p.start_send(other, 1, vec![1; LARGE])];
        p.cancel(&sends[0]);
        sends.push(p.start_send(other, 1, vec![2; LARGE]));
        sends.push(p.start_send(other, Envelope::new(1).synchronous(), vec![3; 8]));
        p.meet(other);
        for send in sends {
            p.cancel(&send);
            assert!(matches!(p.wait(send).unwrap_err().error, Error::Cancelled));
        }
        p.meet(other);
        p.put(other, 1, 9, 8);
    });
}

#[test]
fn cancelling_a_matched_message_loses_nothing() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            let send = p.start_send(other, 1, pattern::new(1, MIB));
            p.meet(other);
            p.cancel(&send);
            return drop(p.wait(send).unwrap());
        }
        p.await_arrival(1);
        let receive = p.start_recv(1, vec![0; MIB]);
        p.cancel(&receive);
        p.meet(other);
        pattern::check(1, &p.wait(receive).unwrap().1);
    });
}

#[test]
fn the_last_message_of_a_flood_can_come_first() {
    const COUNT: u64 = 700;
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            let sends: Vec<_> = (0..COUNT)
                .map(|n| p.start_send(other, Envelope::new(n).data(n), pattern::new(n, 8 * KIB)))
                .collect();
            return sends.into_iter().for_each(|send| drop(p.wait(send).unwrap()));
        }
        p.get(COUNT - 1, 8 * KIB);
        (0..COUNT - 1).for_each(|n| assert_eq!(p.get(other, 8 * KIB).tag, n));
        assert_eq!(p.stats(other).unwrap().unexpected_bytes, 0);
    });
}

#[test]
fn both_sides_can_send_large_messages_at_once() {
    on_every_transport(2, |p| {
        let (other, index) = (p.other(), p.index as u64);
        let ours: Vec<_> = (0..40).map(|n| p.message(2 * n + index, 70 * KIB)).collect();
        let mut theirs: Vec<_> = (0..40).map(|_| p.room(70 * KIB)).collect();
        p.scope(|scope| {
            ours.iter().for_each(|bytes| drop(scope.start_send(other, 1, bytes)));
            theirs.iter_mut().for_each(|room| drop(scope.start_recv(other, room)));
            Ok(())
        })
        .unwrap();
        (0..).zip(&theirs).for_each(|(n, bytes)| pattern::check(2 * n + 1 - index, bytes));
    });
}

#[test]
fn messages_are_written_and_read_in_place_at_any_size() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (n, len) in (0..).zip(SIZES.into_iter().flat_map(|len| [len; 3])) {
            if p.index == 0 {
                let envelope = Envelope::new(1).data(n);
                let envelope = if n % 2 == 0 { envelope } else { envelope.synchronous() };
                p.send_with(other, envelope, len, |room| pattern::fill(n, room)).unwrap();
                continue;
            }
            let read = |status: nearwire::Status, bytes: &[u8]| {
                pattern::check(n, bytes);
                (status.data, status.len, bytes.len())
            };
            // From the lane, from the unexpected messages, and by a claim.
            if n % 3 != 0 {
                p.await_arrival(1);
            }
            let claimed = (n % 3 == 2).then(|| p.claim(1).unwrap().unwrap());
            let seen = match claimed {
                Some(claimed) => p.recv_with(claimed, read),
                None => p.recv_with(1, read),
            };
            assert_eq!(seen.unwrap(), (n, len, len));
        }
    });
}

#[test]
fn reading_in_place_does_not_pass_a_posted_receive() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            return (0..2).for_each(|n| p.put(other, 1, n, 8));
        }
        let posted = p.start_recv(1, vec![0; 8]);
        assert_eq!(p.recv_with(1, |status, _| status.data).unwrap(), 1);
        assert_eq!(p.wait(posted).unwrap().0.data, 0);
    });
}

#[test]
fn a_wait_with_a_timeout_gives_up_and_can_be_resumed() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            p.meet(other);
            return p.put(other, 1, 1, 8);
        }
        let receive = p.start_recv(1, vec![0; 8]);
        assert!(!p.wait_until(Some(Duration::from_millis(2)), |worker| worker.is_done(&receive)));
        p.meet(other);
        assert!(p.wait_until(None, |worker| worker.is_done(&receive)));
        pattern::check(1, &p.wait(receive).unwrap().1);
    });
}

#[test]
fn a_peer_that_leaves_fails_what_needs_it_and_nothing_that_it_had_sent() {
    on_every_transport(2, |p| {
        let other = p.other();
        p.meet(other);
        if p.index == 0 {
            let send = p.start_send(other, 1, vec![]);
            return drop(p.wait(send).unwrap());
        }
        let gone = |result: Result<_, Error>| {
            assert!(
                matches!(result, Err(Error::Peer { endpoint, cause: Loss::Closed | Loss::Died, .. }) if endpoint == other)
            );
        };
        gone(p.recv((other, 2), &mut []).map(drop));
        gone(p.send(other, 1, b"late"));
        gone(p.check(other));
        assert_eq!(p.recv((other, 1), &mut []).unwrap().tag, 1);
        gone(p.recv_with(other, |_, _| ()));
        gone(p.probe(other).map(drop));
    });
}

#[test]
fn a_frame_that_must_wrap_wakes_a_sleeping_receiver() {
    on_every_transport(2, |p| {
        let other = p.other();
        for (n, len) in (0..).zip([5000, 16 * KIB]) {
            if p.index == 0 {
                p.wait_until(Some(Duration::from_millis(20)), |_| false);
                p.put(other, 1, n, len);
            } else {
                p.get(1, len);
            }
        }
    });
}

/// Otherwise the other cases could pass by falling back to the ring.
#[test]
fn a_long_message_takes_the_mover_of_its_setup() {
    on_every_transport(2, |p| {
        let other = p.other();
        if p.index == 0 {
            return p.put(other, 1, 1, LARGE);
        }
        p.get(1, LARGE);
        let stats = p.stats(other).unwrap();
        // Yama may deny cma, which the tests of processes cover.
        if let Some(mover) = p.setup.mover().filter(|&mover| mover != Mover::Cma && !p.faulty) {
            assert_eq!(stats.moved(mover).bytes, LARGE as u64, "{stats:?}");
        }
    });
}
