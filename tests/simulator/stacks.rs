//! Ordinary Rust on the ranks' stacks: panics, destructors, recursion and moves.

use std::{
    cell::{Cell, RefCell},
    hint::black_box,
    panic::{AssertUnwindSafe, catch_unwind},
    process::Command,
    rc::Rc,
    thread,
};

use nearwire::{
    Context, Filter, Worker,
    sim::{Cause, Fault, Rank, RankResult, Sim},
};

use crate::{assert_says, race};

/// Panics in a scope whose send can only be cancelled with the peer's consent.
fn panic_in_a_scope(rank: &mut Rank) -> RankResult {
    let (peer, bytes) = (rank.peer(0), vec![0; 100_000]);
    rank.worker.send(peer, 1, &[])?;
    Ok(rank.worker.scope(|scope| {
        let _ = scope.start_send(peer, 2, &bytes);
        panic!("the answer is {}", 42)
    })?)
}

#[test]
fn a_panic_is_reported_and_every_rank_is_unwound() {
    for seed in 0..50 {
        let held = Rc::new(());
        let failure = Sim::new(4).seed(seed).run(|rank| {
            let _held = Rc::clone(&held);
            match rank.index() {
                0 => loop {
                    rank.worker.recv(1, &mut [])?;
                },
                _ => panic_in_a_scope(rank),
            }
        });
        let failure = failure.unwrap_err();
        assert!(
            matches!(failure.cause(), Cause::Panic { message, .. } if message == "the answer is 42")
        );
        assert!(Rc::strong_count(&held) == 1 && !thread::panicking());
    }
}

#[test]
fn a_panic_is_the_cause_even_if_its_unwinding_gets_stuck() {
    let failure = Sim::new(2).run(|rank| {
        if rank.index() == 1 {
            return panic_in_a_scope(rank);
        }
        rank.worker.recv(1, &mut [])?;
        rank.work(std::time::Duration::MAX);
        Ok(())
    });
    assert_says(&failure.unwrap_err(), &["rank 1 panicked: the answer is 42"]);
}

#[test]
fn a_rank_may_catch_its_panic_and_go_on() {
    let run = Sim::new(2).run(|rank| {
        if rank.index() == 1 {
            assert!(catch_unwind(AssertUnwindSafe(|| panic_in_a_scope(rank))).is_err());
            rank.worker.send(rank.peer(0), 3, &[])?;
        } else {
            rank.worker.recv(3, &mut [])?;
            assert_eq!(rank.worker.probe(2)?, None);
        }
        Ok(())
    });
    run.unwrap();
}

#[test]
fn the_waits_of_a_stopped_ranks_destructors_fail() {
    struct Goodbye<'a>(&'a mut Worker, &'a Cell<usize>);
    impl Drop for Goodbye<'_> {
        fn drop(&mut self) {
            let failed = (0..3).filter(|_| self.0.recv(Filter::any(), &mut []).is_err()).count();
            self.1.set(self.1.get() + failed);
        }
    }
    let failed = Cell::new(0);
    let failure = Sim::new(3)
        .fault(Fault::Kill { rank: 1, step: 1 })
        .run(|rank| Ok(Goodbye(&mut rank.worker, &failed).0.recv(7, &mut [])?));
    assert_eq!((failure.unwrap_err().cause(), failed.get()), (&Cause::Deadlock, 9));
}

#[test]
fn a_destructor_that_never_gives_up_aborts_with_the_cure() {
    struct Stubborn<'a>(&'a mut Worker);
    impl Drop for Stubborn<'_> {
        fn drop(&mut self) {
            self.0.wait_until(None, |_| false);
        }
    }
    const CHILD: &str = "SIMULATOR_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        let _ = Sim::new(1).run(|rank| Ok(Stubborn(&mut rank.worker).0.recv(7, &mut [])?));
        return;
    }
    // Through a shell, so that it leaves no core file.
    let mut child = Command::new("sh");
    child.args(["-c", "ulimit -c 0; exec \"$0\" never_gives_up --nocapture"]);
    let output = child.arg(std::env::current_exe().unwrap()).env(CHILD, "1").output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stderr), &["a destructor keeps waiting"]);
    assert!(!output.status.success());
}

#[test]
fn a_killed_rank_that_catches_its_end_has_no_result() {
    let run = Sim::new(1).run(|rank| Ok(catch_unwind(AssertUnwindSafe(|| rank.die())).is_err()));
    assert_eq!(run.unwrap().results, [None]);
}

#[test]
fn a_worker_that_leaves_its_rank_is_an_error() {
    let context = Context::new().unwrap();
    let take = |rank: &mut Rank| std::mem::replace(&mut rank.worker, context.worker().unwrap());

    let failure = Sim::new(2).run(|rank| {
        let worker = take(rank);
        thread::spawn(|| drop(worker)).join().unwrap();
        Ok(())
    });
    assert_says(&failure.unwrap_err(), &["the worker of rank 0 was used or dropped outside"]);

    let passed = RefCell::new(None::<Worker>);
    let failure = Sim::new(2).run(|rank| {
        match passed.take() {
            Some(mut worker) => _ = worker.progress(),
            None => *passed.borrow_mut() = Some(take(rank)),
        }
        Ok(())
    });
    assert_says(&failure.unwrap_err(), &["do not move it out"]);

    let mut workers = Sim::new(2).run(|rank| Ok(take(rank))).unwrap().results;
    let mut worker = workers.remove(0).unwrap();
    let panic = catch_unwind(AssertUnwindSafe(|| worker.recv(7, &mut []))).unwrap_err();
    assert_says(panic.downcast_ref::<&str>().unwrap(), &["only inside its own rank"]);
}

#[test]
fn a_deep_stack_can_be_asked_for() {
    fn descend(rank: &mut Rank, depth: usize) -> RankResult<Vec<usize>> {
        let mut frame = [0_u8; 4096];
        let result = if depth == 0 { race(rank) } else { descend(rank, depth - 1) };
        black_box(&mut frame);
        result
    }
    Sim::new(2).stack_size(64 << 20).run(|rank| descend(rank, 2000)).unwrap();
}

#[test]
fn a_rank_may_run_a_simulation_of_its_own() {
    let run = Sim::new(2).run(|rank| Ok((Sim::new(3).run(race)?.results.remove(0), race(rank)?)));
    assert_eq!(run.unwrap().results[0], Some((Some(vec![1, 2]), vec![1])));
}
