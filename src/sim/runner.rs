//! One run, from making the ranks to unwinding what is left of them.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, PoisonError},
    thread,
    time::Duration,
};

use rustc_hash::FxHashMap;

use super::{
    Cause, Failure, Footprint, Rank, RankResult, Sim, Timeline,
    failure::Details,
    panics::{self, Panic, message_of},
    report,
    scheduler::{Life, Scheduler},
    timeline::Entry,
};
use crate::{
    Worker,
    error::explain,
    route::Profile,
    shm::{fence::Fences, fork::Origin, heap::Heap},
    transport::simulated::{Cue, Fiber, Medium, Pause, Port, is_stop},
};

/// How often the destructors of a stopped rank may wait, and fail, before it is hopeless.
const MOST_LAST_WAITS: usize = 10_000;
/// How many of those a rank gets in a row.
const TURN: usize = 100;

/// A run in which every rank returned, or was killed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run<R> {
    /// What each rank returned. `None` for one that was killed.
    pub results: Vec<Option<R>>,
    /// The virtual time that it took.
    pub elapsed: Duration,
    /// The steps of all ranks together.
    pub steps: u64,
    /// The most that each rank held of its RDMA cards.
    pub footprints: Vec<Footprint>,
    /// What happened.
    pub timeline: Timeline,
}

impl Sim {
    /// Runs `body` once on every rank.
    ///
    /// # Errors
    /// The run stops as soon as a rank panics or returns an error, at a deadlock, and at the step
    /// limit. The other ranks are then unwound.
    pub fn run<R>(&self, body: impl Fn(&mut Rank) -> RankResult<R>) -> Result<Run<R>, Failure> {
        let returned = RefCell::new(FxHashMap::default());
        let keep = |rank: &mut Rank| {
            body(rank).map(|result| drop(returned.borrow_mut().insert(rank.index(), result)))
        };
        let Run { results, elapsed, steps, footprints, timeline } = self.run_erased(&keep)?;
        let mut returned = returned.into_inner();
        let results =
            results.iter().zip(0..).map(|(ended, rank)| ended.and(returned.remove(&rank)));
        Ok(Run { results: results.collect(), elapsed, steps, footprints, timeline })
    }

    /// Not generic, so that it is compiled once, and not for each of a user's tests.
    fn run_erased(&self, body: &dyn Fn(&mut Rank) -> RankResult) -> Result<Run<()>, Failure> {
        if let Some(why) = self.why_invalid() {
            return Err(Failure::invalid(self, why));
        }
        if thread::panicking() {
            return Err(Failure::invalid(self, "this thread is unwinding from a panic"));
        }
        let refused =
            |error| Failure::invalid(self, format!("no memory for the ranks: {}", explain(&error)));
        let heap = Arc::new(Heap::new(None).map_err(refused)?);
        let profile = Profile::of(&self.config, None);
        let profile = Arc::new(profile.map_err(|error| Failure::invalid(self, error.to_string()))?);
        let ranks =
            (0..self.ranks).map(|rank| (self.layout.place(rank), self.address(rank, &profile)));
        let medium = Medium::new(ranks, self.lanes(), self.rails.len(), self.cards());
        let origin = Origin::here().map_err(refused)?;
        let fault = RefCell::new(None);

        let live = |port: Port| {
            let engine = self.engine(&port, (&heap, origin), &profile);
            let worker = Worker::new(engine, Fences::FULL, self.config.stats);
            live(worker, &port, &fault, body);
        };
        let fibers = (0..self.ranks).map(|rank| {
            let port = Port { medium: Arc::clone(&medium), rank };
            // SAFETY: the fibers are owned by this call, which drops them all.
            unsafe {
                Fiber::new(port.owner(), self.stack_size.next_multiple_of(64 << 10), || live(port))
            }
        });
        let fibers = fibers.collect::<Result<_, _>>().map_err(refused)?;
        let scheduler = Scheduler::new(self, &mut medium.lock());
        let mut stage =
            Stage { medium: &medium, scheduler, fibers, fault: &fault, unwinding: None, steps: 0 };
        let (cause, panic) = panics::capture(|| {
            let cause = stage.play(self.step_limit);
            stage.clear().or(cause)
        });
        stage.conclude(self, cause, panic)
    }
}

/// A rank's life. If it fails, it leaves its `fault`.
fn live(
    worker: Worker,
    port: &Port,
    fault: &RefCell<Option<Cause>>,
    body: &dyn Fn(&mut Rank) -> RankResult,
) {
    let failed = |message: String| Cause::Error { rank: port.rank, message };
    let mut rank = match Rank::new(worker, port.clone()) {
        Ok(rank) => rank,
        Err(error) => return drop(fault.replace(Some(failed(error.to_string())))),
    };
    let end = panic::catch_unwind(AssertUnwindSafe(|| body(&mut rank)));
    rank.leave_word();
    let cause = match end {
        Ok(Ok(())) => return,
        Err(payload) if is_stop(&*payload) => return,
        Ok(Err(error)) => failed(match error.downcast_ref() {
            // An endpoint's own number is not its rank.
            Some(crate::Error::Peer { endpoint, cause, .. }) if rank.peers().contains(endpoint) => {
                format!("rank {} {cause}", rank.index_of(*endpoint))
            }
            _ => error.to_string(),
        }),
        Err(payload) => Cause::Panic { rank: port.rank, message: message_of(&*payload) },
    };
    // The run ends here, so the worker is not to say goodbye, or wait for anyone.
    port.medium.lock().ranks[port.rank].gone = true;
    // Before the worker is dropped, since a wait in its destructor would unwind this stack.
    fault.replace(Some(cause));
}

struct Stage<'a> {
    medium: &'a Medium,
    scheduler: Scheduler,
    fibers: Vec<Fiber<'a>>,
    /// Where a rank leaves its panic or error.
    fault: &'a RefCell<Option<Cause>>,
    /// A rank that has paused in a destructor while it unwinds from a panic of its own.
    unwinding: Option<usize>,
    steps: u64,
}

impl Stage<'_> {
    fn play(&mut self, step_limit: u64) -> Option<Cause> {
        loop {
            let next = self.scheduler.next(&mut self.medium.lock());
            let Some((rank, cue)) = next else {
                let waits = |rank| matches!(self.scheduler.life(rank), Life::Paused(_));
                return (0..self.fibers.len()).any(waits).then_some(Cause::Deadlock);
            };
            if self.steps == step_limit {
                return Some(Cause::Livelock);
            }
            self.steps += 1;
            let pause = self.fibers[rank].resume(cue);
            self.unwinding = thread::panicking().then(|| self.unwinding.unwrap_or(rank));

            let mut state = self.medium.lock();
            self.scheduler.carry_out(rank, &mut state);
            if let Some(rank) = state.stray {
                let why = "was used or dropped outside its rank; do not move it out";
                return Some(Cause::Invalid(format!("the worker of rank {rank} {why}")));
            }
            if let Some((rank, message)) = state.cards.breach.take() {
                return Some(Cause::Breach { rank, message });
            }
            if let Some(cause) = self.fault.take() {
                self.scheduler.timeline.record(state.now, rank, Entry::Fails);
                return Some(cause);
            }
            self.scheduler.paused(rank, pause, &mut state);
        }
    }

    /// Unwinds the ranks that have not ended, the killed ones included. Returns a panic that was on
    /// its way out of a rank, since that is why the run went wrong.
    fn clear(&mut self) -> Option<Cause> {
        // All at once, so that none touches memory that another has freed.
        for rank in 0..self.fibers.len() {
            let mut state = self.medium.lock();
            state.ranks[rank].gone = true;
            state.cards.remove(rank);
        }
        // The others cannot be unwound while the thread counts as panicking.
        let mut panic = None;
        if let Some(rank) = self.unwinding {
            (0..MOST_LAST_WAITS).find(|_| self.fibers[rank].resume(Cue::Stop).is_none());
            panic = self.fault.take().filter(|cause| matches!(cause, Cause::Panic { .. }));
        }
        let mut left = Vec::from_iter(0..self.fibers.len());
        for _ in 0..MOST_LAST_WAITS / TURN {
            // Each is given time to end before the next begins, for the same reason.
            left.retain(|&rank| (0..TURN).all(|_| self.fibers[rank].resume(Cue::Stop).is_some()));
            if left.is_empty() {
                return panic;
            }
        }
        panics::print_first();
        // Its stack borrows from the caller, so it can be neither left nor freed.
        eprintln!(
            "nearwire: simulated rank {} was stopped, but a destructor keeps waiting on its worker; \
             make it give up on an error, or when `std::thread::panicking()`. Aborting",
            left[0]
        );
        std::process::abort()
    }

    fn conclude(
        mut self,
        sim: &Sim,
        mut cause: Option<Cause>,
        panic: Option<Panic>,
    ) -> Result<Run<()>, Failure> {
        let timeline = std::mem::replace(&mut self.scheduler.timeline, Timeline::new(sim));
        let plan = &self.scheduler.plan;
        if let Some(draw_log) = &sim.schedule.draw_log {
            draw_log.lock().unwrap_or_else(PoisonError::into_inner).extend(&plan.drawn);
        }
        if sim.pinned.is_some_and(|trace| trace != timeline.trace()) {
            cause = Some(Cause::Diverged(cause.map(Box::new)));
        }
        let Some(cause) = cause else {
            // A killed rank that catches its unwinding may yet return, which does not count.
            let returned = |rank| (self.scheduler.life(rank) == Life::Returned).then_some(());
            let (results, elapsed) =
                ((0..sim.ranks).map(returned).collect(), self.medium.lock().now);
            let footprints = (0..sim.ranks).map(|it| self.medium.lock().cards.peak(it)).collect();
            return Ok(Run { results, elapsed, steps: self.steps, footprints, timeline });
        };
        let faults = [&plan.struck[..], &plan.drawn].concat();
        let ranks = (0..sim.ranks).map(|rank| self.describe(rank, &cause)).collect();
        Err(Failure(Box::new(Details { cause, sim: sim.clone(), faults, ranks, timeline, panic })))
    }

    fn describe(&self, rank: usize, cause: &Cause) -> String {
        let failed = matches!(cause, Cause::Panic { rank: it, .. } | Cause::Error { rank: it, .. } if *it == rank);
        let state = match self.scheduler.life(rank) {
            _ if failed => "has failed",
            Life::Returned => "has returned",
            Life::Killed => "was killed",
            Life::Paused(_) if self.scheduler.is_stalled(rank) => "is stalled",
            Life::Paused(Pause::Sleep(_) | Pause::Doze(_)) => "is blocked",
            Life::Paused(Pause::Spin(_)) => "is polling",
            Life::Paused(_) => "is running",
        };
        let standing = self.medium.lock().ranks[rank].standing.take().unwrap_or_default();
        report::describe(rank, state, &standing, &self.scheduler)
    }
}
