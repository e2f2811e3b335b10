//! What a runtime builds on: back-pressure, completions, wakers and futures.

use std::{collections::HashMap, future::poll_fn, pin::Pin, task::Poll, time::Duration};

use nearwire::{Error, Filter, Worker};

use crate::{
    common::{Host, KIB, pattern},
    on_every_transport,
    player::{LARGE, Player, SIZES},
};

#[test]
fn a_refused_sender_is_woken_and_loses_nothing() {
    // More than a peer may be made to hold.
    const MESSAGES: u64 = 900;
    on_every_transport(2, |player| {
        let other = player.other();
        let len = |tag: u64| if tag % 300 == 7 { 100 * KIB } else { 4 * KIB };
        if player.index == 1 {
            player.recv((other, u64::MAX), &mut []).unwrap();
            for tag in 0..MESSAGES {
                let mut room = vec![0; len(tag)];
                assert_eq!(player.recv(other, &mut room).unwrap().tag, tag);
                pattern::check(tag, &room);
            }
            return;
        }
        let mut refusals = 0;
        for tag in 0..MESSAGES {
            let bytes = pattern::new(tag, len(tag));
            player.wait_until(None, |worker| match worker.try_send(other, tag, &bytes) {
                Ok(()) => true,
                Err(Error::WouldBlock) => {
                    refusals += 1;
                    if refusals == 1 {
                        assert!(worker.is_sending());
                        drop(worker.start_send(other, u64::MAX, Vec::new()));
                    }
                    false
                }
                Err(error) => panic!("{error}"),
            });
        }
        player.wait_until(None, |worker| !worker.is_sending());
    });
}

#[test]
fn trying_to_send_to_a_lost_peer_fails() {
    on_every_transport(2, |player| {
        let other = player.other();
        player.meet(other);
        if player.index == 0 {
            let mut last = Ok(());
            player.wait_until(None, |worker| {
                while {
                    last = worker.try_send_active(other, 0, b"head", &[1; 4 * KIB]);
                    last.is_ok()
                } {}
                !matches!(last, Err(Error::WouldBlock))
            });
            assert!(matches!(last, Err(Error::Peer { .. })), "{last:?}");
        }
    });
}

#[test]
fn each_watched_request_is_reported_once_as_it_ends() {
    const REQUESTS: u64 = 300;
    on_every_transport(2, |player| {
        let other = player.other();
        let len = |tag: u64| if tag % 100 == 1 { LARGE } else { 16 };
        // In an order of its own, and only the odd ones.
        let order = (0..REQUESTS).map(|n| n * 7 % REQUESTS).filter(|tag| tag % 2 == 1);
        if player.index == 1 {
            return order.for_each(|tag| player.put(other, tag, tag, len(tag)));
        }
        let mut requests = HashMap::new();
        for tag in 0..REQUESTS {
            let request = player.start_recv(tag, vec![0; len(tag)]);
            player.watch(&request, tag);
            requests.insert(tag, request);
        }
        let next = |player: &mut Player, requests: &mut HashMap<_, _>| {
            let mut token = None;
            player.wait_until(None, |worker| {
                token = worker.next_done();
                token.is_some()
            });
            let request = requests.remove(&token.unwrap()).expect("it comes once");
            assert!(player.is_done(&request));
            (token.unwrap(), player.wait::<Vec<u8>>(request))
        };
        for _ in order {
            let (token, result) = next(player, &mut requests);
            pattern::check(token, &result.unwrap().1);
        }
        assert_eq!(player.next_done(), None);
        for tag in [10, 4] {
            player.cancel(&requests[&tag]);
        }
        for tag in [10, 4] {
            let (token, result) = next(player, &mut requests);
            assert!(token == tag && matches!(result.unwrap_err().error, Error::Cancelled));
        }
    });
}

#[test]
fn a_wake_up_before_the_sleep_is_not_lost() {
    on_every_transport(1, |player| {
        let waker = player.waker().unwrap();
        // Nothing else would ask the condition again, once the wait has begun to sleep.
        let mut asked = 0;
        player.wait_until(None, |_| {
            waker.wake_by_ref();
            asked += 1;
            asked == 20_000
        });
    });
}

#[test]
fn a_host_that_sleeps_on_the_descriptor_misses_nothing() {
    on_every_transport(2, |player| {
        let other = player.other();
        // A simulated worker has no descriptor, and sleeps in its own wait.
        let mut host = player.event_fd().is_ok().then(|| Host::new(player));
        let mut until = |player: &mut Player, done: &dyn Fn(&Worker) -> bool| match &mut host {
            Some(host) => host.until(player, |worker| done(worker)),
            None => _ = player.wait_until(None, |worker| done(worker)),
        };
        // A burst is more than a new lane holds, so its sender sleeps until there is room.
        let rounds = SIZES.map(|len| (len, 1)).into_iter().chain([(4088, 300)]);
        for (tag, (len, burst)) in (0..).zip(rounds.flat_map(|round| [round; 2])) {
            let sends = tag % 2 == player.index as u64;
            let start = |_| match sends {
                true => player.start_send(other, tag, pattern::new(tag, len)),
                false => player.start_recv((other, tag), vec![0; len]),
            };
            for request in Vec::from_iter((0..burst).map(start)) {
                until(player, &|worker| worker.is_done(&request));
                pattern::check(tag, &player.wait(request).unwrap().1);
            }
        }
        if player.index == 0 {
            let last = player.start_recv(other, vec![0; 8]);
            until(player, &|worker| worker.is_done(&last));
            assert!(matches!(player.wait(last).unwrap_err().error, Error::Peer { .. }));
        }
    });
}

#[test]
fn futures_of_every_size_run_together() {
    on_every_transport(2, |player| {
        let other = player.other();
        player
            .share(|worker| {
                let cases = || (0..).zip(SIZES);
                let receives: Vec<_> =
                    cases().map(|(tag, len)| worker.recv(tag, vec![0; len])).collect();
                let all = async {
                    for (tag, len) in cases() {
                        worker.send(other, tag, pattern::new(tag, len)).await.unwrap();
                    }
                    for (tag, receive) in (0..).zip(receives) {
                        pattern::check(tag, &receive.await.unwrap().1);
                    }
                };
                worker.block_on(all).unwrap();
            })
            .unwrap();
    });
}

#[test]
fn a_dropped_future_sends_on_or_gives_its_message_up() {
    on_every_transport(2, |player| {
        let (other, index) = (player.other(), player.index);
        player
            .share(|worker| {
                if index == 0 {
                    worker.recv((other, 0), Vec::new()).wait().unwrap();
                    drop(worker.send(other, 1, pattern::new(1, LARGE)));
                    assert!(worker.wait_until(None, |worker| !worker.is_sending()));
                    return;
                }
                let mut dropped = worker.recv(1, vec![0; LARGE]);
                let poll_once =
                    poll_fn(|context| Poll::Ready(Pin::new(&mut dropped).poll(context)));
                assert!(worker.block_on(poll_once).unwrap().is_pending());
                drop(dropped);
                let cancelled = worker.recv(1, vec![0; LARGE]);
                cancelled.cancel();
                assert!(matches!(cancelled.wait().unwrap_err().error, Error::Cancelled));
                assert!(!worker.wait_until(Some(Duration::from_millis(1)), |_| false));
                worker.send(other, 0, Vec::new()).wait().unwrap();
                pattern::check(1, &worker.recv(1, vec![0; LARGE]).wait().unwrap().1);
            })
            .unwrap();
    });
}

/// Each future is dropped after a few rounds, as if it had lost a `select!`: before its message, in the
/// middle of it, or after.
#[test]
fn receives_that_are_dropped_at_any_moment_lose_no_message_and_keep_the_order() {
    const LENS: [usize; 6] = [8, LARGE, 0, 20_000, 3000, 8];
    let len = |number: u64| LENS[number as usize % LENS.len()];
    on_every_transport(2, |player| {
        let other = player.other();
        if player.index == 0 {
            let start = |n| player.start_send(other, n, pattern::new(n, len(n)));
            let sends = Vec::from_iter((0..24).map(start));
            return sends.into_iter().for_each(|send| drop(player.wait(send).unwrap()));
        }
        let receive_all = |worker: &nearwire::SharedWorker| {
            for number in 0..24 {
                for rounds in 0..number % 5 {
                    let dropped = [(); 3].map(|()| worker.recv(Filter::any(), vec![0; LARGE]));
                    (0..rounds).for_each(|_| _ = worker.progress());
                    // In either order, and so while a later one is posted, or an earlier.
                    let mut dropped = Vec::from(dropped);
                    if rounds % 2 == 1 {
                        dropped.reverse();
                    }
                }
                let (status, bytes) = match number % 3 {
                    0 => worker.recv(other, vec![0; LARGE]).wait().unwrap(),
                    1 => worker.start(|it| it.start_recv(number, vec![0; LARGE])).wait().unwrap(),
                    _ => worker.with(|it| it.recv_with(other, |of, it| (of, it.into()))).unwrap(),
                };
                assert_eq!((status.tag, status.len), (number, len(number)));
                pattern::check(number, &bytes[..status.len]);
            }
        };
        player.share(receive_all).unwrap();
    });
}

#[test]
fn a_future_fails_when_its_peer_goes() {
    on_every_transport(2, |player| {
        let other = player.other();
        player.meet(other);
        if player.index == 0 {
            player
                .share(|worker| {
                    let failed = worker.recv(other, vec![0; 8]).wait().unwrap_err();
                    assert!(matches!(failed.error, Error::Peer { .. }) && failed.buffer.is_some());
                })
                .unwrap();
        }
    });
}
