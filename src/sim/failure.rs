//! A run that went wrong.

use std::fmt;

use super::{Fault, Sim, Timeline, panics::Panic};

/// How many faults a failure prints.
const SHOWN_FAULTS: usize = 12;

/// Why a run failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// A rank's code panicked.
    #[error("rank {rank} panicked: {message}")]
    Panic {
        /// Which one.
        rank: usize,
        /// The panic's message.
        message: String,
    },
    /// A rank's code returned an error.
    #[error("rank {rank} failed: {message}")]
    Error {
        /// Which one.
        rank: usize,
        /// The error's message.
        message: String,
    },
    /// Some ranks wait, and nothing is left that could wake them.
    #[error("deadlock: every rank that is left waits, and nothing is on its way")]
    Deadlock,
    /// The ranks were still running at the [step limit](Sim::step_limit).
    #[error("livelock: the ranks are still running at the step limit; raise it if they need more")]
    Livelock,
    /// nearwire itself broke a rule of RDMA verbs. Please report it, with the replay line.
    #[error("a bug in nearwire: rank {rank} {message}")]
    Breach {
        /// On which rank.
        rank: usize,
        /// What it did.
        message: String,
    },
    /// A [replay](Sim::replay) did not have the recorded trace. It holds that run's own failure.
    #[error(
        "this is not the recorded run: the ranks' code has changed, or is not \
         deterministic. `Sim::unpinned` allows that. This run {}",
        .0.as_ref().map_or("passed".into(), |cause| format!("ended with: {cause}"))
    )]
    Diverged(Option<Box<Cause>>),
    /// The simulation cannot work as it was set up. The text says why.
    #[error("cannot simulate: {0}")]
    Invalid(String),
}

/// A failed run. Both `{}` and `{:?}` print the cause, what each rank was waiting for, the events
/// that led to it, and the line that replays it.
#[derive(Clone, derive_more::Debug)]
#[debug("{}", self)]
pub struct Failure(pub(super) Box<Details>);

#[derive(Clone)]
pub(super) struct Details {
    pub(super) cause: Cause,
    pub(super) sim: Sim,
    /// The faults and departures whose moments came.
    pub(super) faults: Vec<Fault>,
    /// Where each rank stood.
    pub(super) ranks: String,
    pub(super) timeline: Timeline,
    /// The first, which need not have ended its rank.
    pub(super) panic: Option<Panic>,
}

impl Failure {
    pub(super) fn invalid(sim: &Sim, why: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            cause: Cause::Invalid(why.to_string()),
            sim: sim.clone(),
            faults: Vec::new(),
            ranks: String::new(),
            timeline: Timeline::default(),
            panic: None,
        }))
    }

    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }

    /// The faults that took effect, with the schedule's delays and stalls.
    pub fn faults(&self) -> &[Fault] {
        &self.0.faults
    }

    /// What led up to it.
    pub fn timeline(&self) -> &Timeline {
        &self.0.timeline
    }

    /// The line that [`Sim::replay`] takes.
    pub fn replay_line(&self) -> String {
        self.0.sim.line(self.0.timeline.trace())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, faults, ranks, timeline, panic, sim } = &*self.0;
        write!(f, "{cause}")?;
        if let Some(panic) = panic {
            if !matches!(cause, Cause::Panic { message, .. } if *message == panic.message) {
                write!(f, "\nbefore that, a rank panicked: {}", panic.message)?;
            }
            write!(f, "\n{panic}")?;
        }
        if matches!(cause, Cause::Invalid(_)) {
            return Ok(());
        }
        write!(f, "\n\nranks:\n{ranks}\nfaults:\n")?;
        for fault in faults.iter().take(SHOWN_FAULTS) {
            writeln!(f, "  {fault}")?;
        }
        match faults.len().saturating_sub(SHOWN_FAULTS) {
            0 if faults.is_empty() => writeln!(f, "  none")?,
            0 => {}
            more => writeln!(f, "  ({more} more; `Sim::shrink` finds the few that matter)")?,
        }
        let failed = match *cause {
            Cause::Panic { rank, .. } | Cause::Error { rank, .. } | Cause::Breach { rank, .. } => {
                Some(rank)
            }
            _ => None,
        };
        let shown = timeline.choose(failed, sim.ranks);
        if !shown.is_empty() {
            writeln!(f, "\ntimeline (-> writes to, <- reads from):")?;
            timeline.print(f, |at| shown[at])?;
        }
        if shown.contains(&false) {
            writeln!(
                f,
                "Those are the faults, and what led to the failure. `Failure::timeline` has the others."
            )?;
        }
        write!(f, "\nreplay with:\n  Sim::replay(\"{}\")\n", self.replay_line())
    }
}

impl std::error::Error for Failure {}
