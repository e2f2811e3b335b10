//! Futures, and the driver that wakes them.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context as Task, Poll, Wake, Waker},
};

use nearwire::{Context, Error, SharedWorker};

use crate::{
    common::{Job, MIB, Rank, board, pattern},
    threads::share,
};

#[test]
fn a_dropped_or_forgotten_receive_never_writes_freed_memory() {
    // So large that the allocator unmaps it when it is freed.
    const LEN: usize = 40 * MIB;
    let receiver = |forget: bool| {
        move |rank: &mut Rank| {
            let (worker, peer) = share(rank);
            let mut future = Box::pin(worker.recv((peer, 1), vec![0; LEN]));
            board::wait("offered");
            (0..3).for_each(|_| _ = worker.progress());
            assert!(future.as_mut().poll(&mut Task::from_waker(Waker::noop())).is_pending());
            if forget {
                std::mem::forget(future);
            } else {
                drop(future);
            }
            let bystander = vec![0u8; LEN];
            board::announce("abandoned");
            worker.recv((peer, 2), vec![0; 8]).wait().unwrap();
            assert!(bystander.iter().all(|&byte| byte == 0));
        }
    };
    let sender = |rank: &mut Rank| {
        let peer = rank.greet(0);
        let sent = rank.start_send(peer, 1, pattern::new(1, LEN));
        board::announce("offered");
        board::wait("abandoned");
        rank.wait(sent).unwrap();
        rank.put(peer, 2, 8);
    };
    for forget in [false, true] {
        Job::case(forget).rank(receiver(forget)).rank(sender).run();
    }
}

#[test]
fn a_dropped_receive_wakes_the_one_behind_it_and_reports_what_it_has_cut() {
    let worker = Context::new().unwrap().worker().unwrap().into_shared().unwrap();
    let own = worker.with(|worker| worker.connect(&worker.address())).unwrap();
    let (short, mut behind) = (worker.recv(7, vec![0; 2]), pin!(worker.recv(7, vec![0; 8])));
    worker.send(own, 7, &b"ping"[..]).wait().unwrap();
    let woken = Arc::new(Woken::default());
    let waker = Waker::from(Arc::clone(&woken));
    assert!(behind.as_mut().poll(&mut Task::from_waker(&waker)).is_pending());
    drop(short);
    assert!(woken.0.load(Relaxed));
    let failed = worker.block_on(behind).unwrap().unwrap_err();
    assert!(
        matches!(failed.error, Error::Truncated { status, capacity: 2, .. } if status.len == 4)
    );
    assert_eq!(failed.buffer.unwrap(), b"pi\0\0\0\0\0\0");
}

#[test]
fn returned_messages_keep_their_order_before_a_long_queue_and_outlast_the_handle() {
    let mut worker = Context::new().unwrap().worker().unwrap();
    let own = worker.connect(&worker.address()).unwrap();
    (0..100).for_each(|tag| worker.send(own, tag, &[tag as u8]).unwrap());
    let drop_some = |shared: &SharedWorker| {
        let receive = || shared.recv(own, vec![0; 1]);
        let [first, second, third] = [(); 3].map(|()| receive());
        // This search makes an index.
        assert!(shared.with(|worker| worker.probe(99)).unwrap().is_some());
        drop((third, first));
        let first_again = receive();
        shared.with(|_| drop(second));
        drop(first_again);
    };
    worker.share(drop_some).unwrap();
    assert_eq!(worker.recv(99, &mut [0]).unwrap().tag, 99);
    for tag in 0..99 {
        let mut byte = [0];
        assert_eq!((worker.recv(own, &mut byte).unwrap().tag, byte), (tag, [tag as u8]));
    }
    assert!(worker.probe(own).unwrap().is_none());
}

#[test]
fn the_heir_of_a_message_fails_if_its_sender_dies_and_may_be_left_to_a_dropped_worker() {
    let receiver = |waits: bool| {
        move |rank: &mut Rank| {
            let (worker, peer) = share(rank);
            worker.wait_until(None, |worker| worker.probe(1).unwrap().is_some());
            drop(worker.recv(1, vec![0; 40 * MIB]));
            let heir = worker.recv(1, vec![0; 40 * MIB]);
            // No more than a ring's worth can come before this one's next call.
            board::announce("offered");
            board::wait("death");
            if waits {
                assert!(
                    matches!(heir.wait().unwrap_err().error, Error::Peer { endpoint, .. } if endpoint == peer)
                );
            }
        }
    };
    let sender = |rank: &mut Rank| {
        let peer = rank.greet(0);
        let _send = rank.start_send(peer, 1, vec![1; 40 * MIB]);
        board::wait("offered");
        crate::common::system::die();
    };
    for waits in [true, false] {
        let job = Job::case(waits).without_service().env("NEARWIRE_MOVERS", "ring");
        job.rank(receiver(waits)).rank(sender).run();
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_worker_has_one_driver_which_ends_with_it() {
    let worker = Context::new().unwrap().worker().unwrap().into_shared().unwrap();
    let task = &mut Task::from_waker(Waker::noop());
    drop(worker.drive(|_| Poll::Pending));
    let mut driver = pin!(worker.drive(|_| Poll::Pending));
    let second = pin!(worker.drive(|_| Poll::Pending)).poll(task);
    assert!(matches!(second, Poll::Ready(Err(Error::Misuse(_)))));
    assert!(driver.as_mut().poll(task).is_pending());
    drop(worker);
    assert!(matches!(driver.poll(task), Poll::Ready(Ok(()))));
}

#[cfg(feature = "tokio")]
mod on_tokio {
    use std::time::{Duration, Instant};

    use rustix::time::ClockId;
    use tokio::{runtime::Builder, time::sleep};

    use super::*;
    use crate::common::{KIB, system};

    #[test]
    fn tasks_converse_and_the_driver_ends_with_the_worker() {
        let role = |threaded: bool| {
            move |rank: &mut Rank| {
                let (index, (worker, peer)) = (rank.index as u64, share(rank));
                let mut builder = if threaded {
                    Builder::new_multi_thread()
                } else {
                    Builder::new_current_thread()
                };
                let runtime = builder.enable_all().build().unwrap();
                let driver = runtime.spawn(worker.drive_on_tokio());
                let converse = |tag: u64| {
                    let worker = worker.clone();
                    runtime.spawn(async move {
                        for round in 0..60 {
                            let len = [8, 3000, 300 * KIB][round as usize % 3];
                            if round % 2 == index {
                                sleep(Duration::from_millis((round + tag) % 3)).await;
                                worker.send(peer, tag, pattern::new(round, len)).await.unwrap();
                            } else {
                                let (_, bytes) = worker.recv(tag, vec![0; len]).await.unwrap();
                                pattern::check(round, &bytes);
                            }
                        }
                    })
                };
                let tasks: Vec<_> = (0..8).map(converse).collect();
                tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
                drop(worker);
                runtime.block_on(driver).unwrap().unwrap();
            }
        };
        for threaded in [false, true] {
            Job::case(threaded).rank(role(threaded)).rank(role(threaded)).run();
        }
    }

    #[test]
    fn a_lively_exchange_lets_other_tasks_run() {
        let asker = |rank: &mut Rank| {
            let (worker, peer) = share(rank);
            Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::spawn(worker.drive_on_tokio());
                for _ in 0..200 {
                    let other = tokio::spawn(async {});
                    let mut trips = 0;
                    while !other.is_finished() {
                        worker.send(peer, 1, vec![0]).await.unwrap();
                        worker.recv(1, vec![0]).await.unwrap();
                        trips += 1;
                    }
                    // No machine makes so many in one turn.
                    assert!(trips < 2000, "{trips}");
                }
            });
        };
        let echo = |rank: &mut Rank| {
            let peer = rank.greet(0);
            while rank.recv(peer, &mut [0]).is_ok() && rank.send(peer, 1, &[0]).is_ok() {}
        };
        Job::new().rank(asker).rank(echo).run();
    }

    #[test]
    fn an_idle_driver_sleeps_and_still_sees_a_message_and_a_death() {
        let sleeper = |rank: &mut Rank| {
            let (worker, peer) = share(rank);
            Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::spawn(worker.drive_on_tokio());
                sleep(Duration::from_millis(5)).await;
                board::announce("armed");
                // This blocks the thread that runs the driver, and must then hand back to it.
                worker.recv((peer, 1), vec![0; 8]).wait().unwrap();
                let (start, used) = (Instant::now(), system::clock(ClockId::ProcessCPUTime));
                worker.recv((peer, 2), vec![0; 8]).await.unwrap();
                let used = system::clock(ClockId::ProcessCPUTime) - used;
                assert!(used < start.elapsed() / 100, "{used:?} of {:?}", start.elapsed());
                board::announce("measured");
                let failed = worker.recv(peer, vec![0; 8]).await.unwrap_err();
                assert!(matches!(failed.error, Error::Peer { .. }));
            });
        };
        let peer = |rank: &mut Rank| {
            let peer = rank.greet(0);
            board::wait("armed");
            for (tag, pause) in [(1, 20), (2, 600)] {
                std::thread::sleep(Duration::from_millis(pause));
                rank.put(peer, tag, 8);
            }
            board::wait("measured");
            system::die();
        };
        Job::new().rank(sleeper).rank(peer).run();
    }
}
