//! Finding a failure, and the few faults that it needs.

use std::mem::discriminant;

use super::{Cause, Failure, Fault, Rank, RankResult, Schedule, Sim};

/// Faults can depend on each other, so one failure may shrink much further than another.
const MOST_SHRUNK: usize = 8;

impl Sim {
    /// Runs `body` in the plain order, and then with each seed below `seeds`. The first few failures
    /// are [shrunk](Self::shrink), and the one with the fewest faults is returned.
    pub fn explore<R>(
        &self,
        seeds: u64,
        body: impl Fn(&mut Rank) -> RankResult<R>,
    ) -> Result<(), Failure> {
        let schedules = [Schedule::default()].into_iter().chain((0..seeds).map(Schedule::seeded));
        let mut failures =
            schedules.filter_map(|it| self.clone().unpinned().schedule(it).shrink(&body).err());
        let Some(mut best) = failures.next() else { return Ok(()) };
        for _ in 1..MOST_SHRUNK {
            let Some(other) = (best.faults().len() > 1).then(|| failures.next()).flatten() else {
                break;
            };
            best = std::cmp::min_by_key(best, other, |failure| failure.faults().len());
        }
        Err(best)
    }

    /// Runs `body`. If that fails, it takes away faults, delays and stalls for as long as it still
    /// fails with the same kind of cause, and returns the last failure.
    pub fn shrink<R>(&self, body: impl Fn(&mut Rank) -> RankResult<R>) -> Result<(), Failure> {
        let Err(mut best) = self.run(&body) else { return Ok(()) };
        if matches!(best.cause(), Cause::Invalid(_) | Cause::Diverged(_)) {
            return Err(best);
        }
        let plain =
            Self { faults: Vec::new(), ..self.clone().unpinned().schedule(Schedule::default()) };
        let mut pruner = Pruner::new(best.faults().to_vec());
        // The first try has them all, so that even then the line names them instead of a seed.
        let mut trial = Some(best.faults().to_vec());
        while let Some(faults) = trial {
            match plain.clone().faults(faults).run(&body) {
                Err(failure) if discriminant(failure.cause()) == discriminant(best.cause()) => {
                    pruner.accept(failure.faults().to_vec());
                    best = failure;
                }
                _ => {}
            }
            trial = pruner.next();
        }
        Err(best)
    }
}

/// Proposes ever finer cuts from a list of faults, until no single one can go.
#[derive(Clone, Debug)]
pub(super) struct Pruner {
    /// The shortest list that is known to fail.
    pub(super) kept: Vec<Fault>,
    /// The last proposal left out `width` faults from `start`.
    start: usize,
    width: usize,
    /// This pass has made a cut, which may have made an earlier fault needless.
    progressed: bool,
    proposed: bool,
}

impl Pruner {
    pub(super) fn new(kept: Vec<Fault>) -> Self {
        Self { width: kept.len(), kept, start: 0, progressed: false, proposed: false }
    }

    /// The last proposal still fails, and these faults are all that it needs.
    pub(super) fn accept(&mut self, faults: Vec<Fault>) {
        self.progressed |= faults.len() < self.kept.len();
        self.kept = faults;
        self.proposed = false;
    }
}

impl Iterator for Pruner {
    type Item = Vec<Fault>;

    fn next(&mut self) -> Option<Vec<Fault>> {
        if std::mem::take(&mut self.proposed) {
            self.start += self.width;
        }
        if self.start >= self.kept.len() {
            let again = std::mem::take(&mut self.progressed);
            if self.kept.is_empty() || (self.width <= 1 && !again) {
                return None;
            }
            (self.start, self.width) = (0, self.width.min(self.kept.len()).div_ceil(2));
        }
        self.proposed = true;
        let end = self.kept.len().min(self.start + self.width);
        Some([&self.kept[..self.start], &self.kept[end..]].concat())
    }
}
