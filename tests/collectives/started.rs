//! Collectives that run while the caller does something else.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use nearwire::{Error, Op, sim::Sim};

use crate::cluster;

const LONG: usize = 100_000;

#[test]
fn a_collective_ends_while_every_rank_computes() {
    for sim in [Sim::new(5), cluster(5, 2)] {
        let run = sim.run(|rank| {
            let group = rank.world()?;
            let request =
                group.start_allreduce_in_place(&mut rank.worker, vec![1_u32; LONG], Op::Sum);
            assert!(!rank.worker.is_done(&request));
            rank.work(Duration::from_millis(200));
            assert!(rank.worker.is_done(&request));
            assert_eq!(rank.worker.wait(request)?.1, [5; LONG]);
            rank.audit()
        });
        run.unwrap();
    }
}

#[test]
fn a_closure_waits_for_its_owner_and_outlives_a_dropped_request() {
    let run = Sim::new(2).run(|rank| {
        let (group, calls) = (rank.world()?, Arc::new(AtomicUsize::new(0)));
        let counted = Arc::clone(&calls);
        let add = move |a: u32, b| (counted.fetch_add(1, Relaxed), a + b).1;
        drop(group.start_allreduce_in_place(&mut rank.worker, vec![1; LONG], add));
        let before = calls.load(Relaxed);
        rank.work(Duration::from_millis(50));
        assert_eq!(calls.load(Relaxed), before);
        group.barrier(&mut rank.worker)?;
        rank.worker.progress();
        assert_eq!((calls.load(Relaxed) > before, Arc::strong_count(&calls)), (true, 1));
        rank.audit()
    });
    run.unwrap();
}

#[test]
fn groups_run_at_once_and_each_in_its_own_order() {
    for seed in 0..10 {
        let run = cluster(4, 2).seed(seed).run(|rank| {
            let (world, own) = (rank.world()?, rank.index());
            // The ranks take the groups in different orders, so one at a time would hang.
            let mut requests = Vec::new();
            for context in (0..3).map(|nth| (nth + own) % 3) {
                let group = world.with_context(context as u32);
                for root in 0..4 {
                    let items = vec![own * 10 + context; [3, LONG][root % 2]];
                    requests.push((
                        root * 10 + context,
                        group.start_bcast(&mut rank.worker, root, items),
                    ));
                }
            }
            world.with_context(1).barrier(&mut rank.worker)?;
            for (expected, request) in requests.into_iter().rev() {
                assert!(rank.worker.wait(request)?.1.iter().all(|&item| item == expected));
            }
            rank.audit()
        });
        run.unwrap();
    }
}

#[test]
fn a_death_fails_each_request_that_would_wait_and_gives_its_buffers_back() {
    let run = Sim::new(3).run(|rank| {
        let group = rank.world()?;
        if rank.index() == 1 {
            rank.work(Duration::from_millis(5));
            rank.die();
        }
        let requests = [(); 2].map(|()| group.start_allreduce(&mut rank.worker, vec![1; LONG], vec![0; LONG], Op::Max));
        for request in requests {
            let failed = rank.worker.wait(request).unwrap_err();
            assert!(matches!(failed.error, Error::Peer { endpoint, .. } if group.rank_of(endpoint) == Some(1)));
            assert!(failed.buffer.is_some());
        }
        Ok(())
    });
    run.unwrap();
}

#[test]
fn a_rank_that_gives_up_keeps_no_other_waiting() {
    for way in ["cancel", "scope", "closure", "handler"] {
        let run = Sim::new(3).run(|rank| {
            let (world, mut items) = (rank.world()?, vec![1_u32; LONG]);
            let (group, own, worker) = (world.with_context(1), rank.index(), &mut rank.worker);
            match way {
                _ if own != 0 => {
                    if way == "handler" {
                        worker.send_active(group.endpoint(0)?, own as u16, &[], &[])?;
                    }
                    // Rank 0 cannot finish without them.
                    if way != "closure" {
                        world.barrier(worker)?;
                    }
                    let error = group.allreduce_in_place(worker, &mut items, u32::max).unwrap_err();
                    assert!(error.to_string().contains("has given up"), "{way}: {error}");
                }
                "cancel" => {
                    let request = group.start_allreduce_in_place(worker, items, u32::max);
                    worker.cancel(&request);
                    assert!(
                        worker.wait(request).is_err_and(|it| matches!(it.error, Error::Cancelled))
                    );
                }
                "scope" => {
                    let ended = worker.scope(|scope| {
                        _ = group.start_allreduce_in_place(scope, &mut items[..], u32::max);
                        Err::<(), _>(Error::WouldBlock)
                    });
                    assert!(matches!(ended, Err(Error::WouldBlock)));
                }
                "closure" => {
                    let request =
                        group.start_allreduce_in_place(worker, items, |_, _| panic!("planted"));
                    assert!(worker.wait(request).is_err());
                }
                _ => {
                    worker.set_handler(1, |_| panic!("planted"));
                    worker.set_handler(2, |_| {});
                    let call = || group.allreduce_in_place(worker, &mut items, u32::max);
                    assert!(catch_unwind(AssertUnwindSafe(call)).is_err());
                }
            }
            if own == 0 && way != "closure" {
                world.barrier(worker)?;
            }
            Ok(world.barrier(worker)?)
        });
        run.unwrap();
    }
}

#[test]
fn ranks_that_only_wait_for_each_other_are_told_that_they_disagree() {
    let run = Sim::new(2).run(|rank| {
        let (group, other) = (rank.world()?, 1 - rank.index());
        let request = group.start_bcast(&mut rank.worker, other, vec![0_u8]);
        assert!(rank.worker.wait(request).unwrap_err().to_string().contains("disagree"));
        Ok(())
    });
    run.unwrap();
}

#[test]
fn arguments_that_make_no_sense_give_the_buffers_back_and_the_group_goes_on() {
    let run = Sim::new(2).run(|rank| {
        let (group, worker) = (rank.world()?, &mut rank.worker);
        let request = group.start_allgather(worker, vec![1], vec![0; 3]);
        let failed = worker.wait(request).unwrap_err();
        assert!(failed.to_string().contains("times the number of ranks"));
        assert_eq!(failed.buffer, Some((vec![1], vec![0; 3])));
        Ok(group.barrier(worker)?)
    });
    run.unwrap();
}

#[test]
fn what_a_handler_starts_waits_for_the_blocking_call_of_its_group() {
    let run = Sim::new(2).run(|rank| {
        let (group, mut items) = (rank.world()?, vec![1_u32; LONG]);
        let (started, requests) = std::sync::mpsc::channel();
        let same = group.clone();
        rank.worker.set_handler(1, move |message| {
            _ = started.send(same.start_allreduce_in_place(
                message.worker(),
                vec![2_u32; LONG],
                Op::Sum,
            ));
        });
        if rank.index() == 1 {
            rank.worker.send_active(group.endpoint(0)?, 1, &[], &[])?;
            rank.work(Duration::from_millis(5));
        }
        group.allreduce_in_place(&mut rank.worker, &mut items, Op::Sum)?;
        let request = match rank.index() {
            0 => requests.try_recv()?,
            _ => group.start_allreduce_in_place(&mut rank.worker, vec![2_u32; LONG], Op::Sum),
        };
        assert_eq!((rank.worker.wait(request)?.1, items), (vec![4; LONG], vec![2; LONG]));
        rank.audit()
    });
    run.unwrap();
}
