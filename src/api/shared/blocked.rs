//! A thread that blocks on a shared worker: it polls, and then sleeps. In neither pause does it hold
//! the lock.

use std::{
    os::fd::AsFd,
    sync::Arc,
    task::Waker,
    time::{Duration, Instant},
};

use super::{SharedWorker, parker::Parker, state::Sleeper};
use crate::engine::Backoff;

/// While another thread calls `progress`, a sleeper checks this often that it still does.
const POLLER_CHECK: Duration = Duration::from_millis(1);

pub(super) struct Blocked<'a> {
    shared: &'a SharedWorker,
    parker: Arc<Parker>,
    waker: Waker,
    wakes_on_change: bool,
    /// It is one of the `sleepers`.
    is_sleeper: bool,
}

impl<'a> Blocked<'a> {
    /// With `wakes_on_change` a thread is woken by every change, and any other only by its waker.
    pub(super) fn new(shared: &'a SharedWorker, wakes_on_change: bool) -> Self {
        let parker = Parker::new(&shared.0.event);
        let waker = Arc::clone(&parker).into();
        Self { shared, parker, waker, wakes_on_change, is_sleeper: false }
    }

    /// Calls `attempt` until it gives a value: whenever woken, and with `wakes_on_change`, after each poll too.
    pub(super) fn until<R>(
        mut self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&Waker) -> Option<R>,
    ) -> Option<R> {
        if let found @ Some(_) = attempt(&self.waker) {
            return found;
        }
        if self.shared.0.descriptor.is_none() {
            return self.simulate(timeout, attempt);
        }
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let busy = self.poll()?;
            let woken = self.parker.take();
            // A future may take long, or wait itself, and the other sleepers must not wait for that.
            if woken && !self.wakes_on_change {
                self.leave();
            }
            if (woken || self.wakes_on_change)
                && let found @ Some(_) = attempt(&self.waker)
            {
                return found;
            }

            let left = timeout.unwrap_or(Duration::MAX).checked_sub(start.elapsed())?;
            if woken || busy {
                backoff.reset();
            } else if !backoff.pause() {
                self.sleep(left);
            }
        }
    }

    /// Makes progress. True if there was work and this is the first sleeper; `None` after a fork.
    fn poll(&self) -> Option<bool> {
        let mut locked = self.shared.lock_last().held_by(&self.waker);
        let is_first = locked.sleepers.first().is_some_and(|first| self.is(first));
        let busy = locked.worker.progress();
        (!locked.worker.core.is_inherited()).then_some(busy && is_first)
    }

    fn sleep(&mut self, longest: Duration) {
        let mut locked = self.shared.lock_last().held_by(&self.waker);
        if !std::mem::replace(&mut self.is_sleeper, true) {
            // The caller checks once more, since changes made before now did not wake it.
            locked.sleepers.push(Sleeper {
                parker: Arc::clone(&self.parker),
                wakes_on_change: self.wakes_on_change,
            });
            locked.polled = false;
            return;
        }
        if !self.is(&locked.sleepers[0]) {
            drop(locked);
            return self.parker.park(longest);
        }
        let armed =
            if std::mem::take(&mut locked.polled) { None } else { locked.worker.arm().ok() };
        match (armed, &self.shared.0.descriptor) {
            (Some(true), Some(descriptor)) => {
                locked.armed = Some(self.waker.clone());
                drop(locked);
                self.parker.poll(descriptor.as_fd(), longest);
            }
            (Some(false), _) => locked.changed = true,
            // Another thread polls, or the worker cannot be armed.
            _ => {
                drop(locked);
                self.parker.park(longest.min(POLLER_CHECK));
            }
        }
    }

    /// A simulated rank has one thread, and the simulator must see it wait.
    fn simulate<R>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut(&Waker) -> Option<R>,
    ) -> Option<R> {
        let mut wait = self.shared.lock().worker.core.lock().begin_wait(timeout);
        loop {
            let mut locked = self.shared.lock();
            if !locked.worker.progress() && !self.parker.is_woken() {
                locked.worker.step(&mut wait, None).ok()?;
            }
            let late = locked.worker.core.lock().has_expired(&wait);
            drop(locked);
            let found = (self.parker.take() || self.wakes_on_change)
                .then(|| attempt(&self.waker))
                .flatten();
            if found.is_some() || late {
                return found;
            }
        }
    }

    fn is(&self, sleeper: &Sleeper) -> bool {
        Arc::ptr_eq(&sleeper.parker, &self.parker)
    }

    /// Stops being one of the `sleepers`, and if it was the first, wakes the next or the driver.
    fn leave(&mut self) {
        if !std::mem::take(&mut self.is_sleeper) {
            return;
        }
        let mut locked = self.shared.lock().held_by(&self.waker);
        let was_first = self.is(&locked.sleepers[0]);
        locked.sleepers.retain(|sleeper| !self.is(sleeper));
        if was_first {
            let next = locked.sleepers.first().map(|next| Arc::clone(&next.parker).into());
            locked.wake.0 = next.or_else(|| locked.driver.0.clone());
        }
    }
}

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}
