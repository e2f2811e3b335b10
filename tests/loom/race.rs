//! Runs two sides against each other.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Which side runs first. loom remembers only the last access to a word, so from one starting order
/// it misses some schedules in which both sides load a word that one then stores.
#[derive(Clone, Copy)]
pub(crate) struct Race {
    flipped: bool,
}

impl Race {
    pub(crate) fn run<A: 'static, B: 'static>(
        self,
        a: impl FnOnce() -> A + 'static,
        b: impl FnOnce() -> B + 'static,
    ) -> (A, B) {
        if self.flipped {
            let (b, a) = Self { flipped: false }.run(b, a);
            return (a, b);
        }
        let b = loom::thread::spawn(b);
        (a(), b.join().unwrap())
    }
}

/// Runs `model` in every schedule that interrupts a running thread at most `preemptions` times.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
pub(crate) fn explore(
    preemptions: Option<usize>,
    model: impl Fn(Race) + Copy + Send + Sync + 'static,
) {
    for flipped in [false, true] {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = builder.preemption_bound.or(preemptions);
        builder.max_branches = 10_000;
        builder.check(move || model(Race { flipped }));
    }
}

/// Shows that a model reaches the case that it is named for.
pub(crate) struct Reached(AtomicUsize);

impl Reached {
    pub(crate) const fn never() -> Self {
        Self(AtomicUsize::new(0))
    }

    pub(crate) fn note(&self, reached: bool) {
        // Relaxed: a model and its threads share one real thread.
        self.0.fetch_add(reached.into(), Relaxed);
    }

    #[track_caller]
    pub(crate) fn check(&self) {
        assert_ne!(self.0.load(Relaxed), 0, "no schedule reached the case");
    }
}
