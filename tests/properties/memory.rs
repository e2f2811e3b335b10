//! Memory is bounded while ranks run, and all freed however they end.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use nearwire::{
    Config,
    sim::{
        Cause, Fault, Sim,
        strategies::{kills, schedules, sims},
    },
};
use proptest::prelude::*;

use crate::{
    buffers::content,
    for_all,
    player::{Player, Table},
    program::{MOST_RANKS, programs},
};

thread_local! {
    /// A whole simulation runs on one thread, so this counts it and no other test.
    static LIVE: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE.set(LIVE.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.set(LIVE.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_flood_costs_its_receiver_only_the_budget_and_a_header_each() {
    const MESSAGES: usize = 300;
    /// For both workers' tables.
    const EACH: usize = 1000;
    for_all(30, (8_000..30_000_usize, 0..200_000_usize, schedules()), |(len, budget, schedule)| {
        let sim = Sim::new(2)
            .schedule(schedule)
            .fault(Fault::FewCredits { bytes: budget })
            .keep_events(0);
        let (message, before) = (content(0, len), LIVE.get());
        sim.config(Config::default().eager_limit(len)?).run(|rank| {
            let peer = rank.peer(1 - rank.index());
            if rank.index() == 0 {
                return Ok(rank.worker.scope(|scope| {
                    (0..MESSAGES).for_each(|tag| drop(scope.start_send(peer, tag as u64, message)));
                    Ok(())
                })?);
            }
            rank.worker.wait_until(None, |it| it.probe(MESSAGES as u64 - 1).unwrap().is_some());
            let grown = (LIVE.get() - before) as usize;
            assert!(grown <= budget + MESSAGES * EACH, "{grown} bytes are in use");
            for tag in (0..MESSAGES).rev() {
                rank.worker.recv_with(tag as u64, |_, bytes| assert!(bytes == message))?;
            }
            rank.audit()
        })?;
        Ok(())
    });
}

#[test]
fn ranks_that_are_killed_or_stopped_anywhere_free_all_their_memory() {
    // What is made once for the process is not a leak.
    content(0, 0);
    Sim::new(1).run(|_| Ok(())).unwrap();
    let stopped = Cell::new(0);
    let cases = (programs(70_000), kills(1), 1..300_u64, sims(2..=MOST_RANKS));
    for_all(300, cases, |(program, kill, steps, sim)| {
        // A schedule that is being shrunk keeps notes of its first run, but a leak recurs.
        let sim = sim.fault(kill).step_limit(steps);
        let run = || -> Result<isize, TestCaseError> {
            let before = LIVE.get();
            let table = Table { victim: Some(0), ..Table::default() };
            match sim.run(|rank| Player::new(rank, &table).play(&program)) {
                Err(failure) if *failure.cause() == Cause::Livelock => {
                    stopped.set(stopped.get() + 1)
                }
                other => drop(other?),
            }
            drop(table);
            Ok(LIVE.get() - before)
        };
        prop_assert!(run()? == 0 || run()? == 0, "memory has leaked");
        Ok(())
    });
    assert!(stopped.get() > 0);
}
