//! The state under a shared worker's lock, and the guard that wakes sleepers when it unlocks.
//!
//! At most one thread or task sleeps on the worker's descriptor: the first of the blocked threads,
//! or else the driver. Any call may disarm the worker, so every unlock wakes that one. The other
//! threads park.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    task::{Wake, Waker},
};

use super::{lock::Guard, parker::Parker, slot::Slot};

#[derive(Default)]
pub(super) struct State {
    pub(super) worker: Slot,
    /// The engine's event count at the last unlock.
    pub(super) news: u64,
    /// Whoever is asleep on the descriptor.
    pub(super) armed: Option<Waker>,
    pub(super) sleepers: Vec<Sleeper>,
    /// Some thread calls `progress`, so a sleeper need not watch the descriptor.
    pub(super) polled: bool,
    pub(super) driver: DriverWaker,
}

/// A thread that has been blocked for long enough to sleep, though it may be awake just now.
pub(super) struct Sleeper {
    pub(super) parker: Arc<Parker>,
    /// It waits for a condition, which any change may make true. Other sleepers have a waker.
    pub(super) wakes_on_change: bool,
}

/// The driver task. It is woken once the worker has been dropped, so that it ends.
#[derive(Default)]
pub(super) struct DriverWaker(pub(super) Option<Waker>);

impl Drop for DriverWaker {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }
}

pub(super) struct Locked<'a> {
    /// Taken only by `drop`.
    state: Option<Guard<'a, State>>,
    /// Woken once the lock is free, since a waker may run any code.
    pub(super) wake: Option<Waker>,
    /// A condition may have come true with no event from the worker.
    pub(super) changed: bool,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(mut state: Guard<'a, State>) -> Self {
        Self { wake: state.value.armed.take(), state: Some(state), changed: false }
    }

    /// For a caller that may itself be the one that was asleep on the descriptor.
    pub(super) fn held_by(mut self, waker: &Waker) -> Self {
        self.wake.take_if(|armed| armed.will_wake(waker));
        self
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let Some(mut guard) = self.state.take() else { return };
        let state = &mut *guard.value;
        let (news, wakers) = state.worker.get().map_or_else(Default::default, |worker| {
            let mut engine = worker.core.lock();
            (engine.news(), engine.take_wakers())
        });
        if std::mem::replace(&mut state.news, news) != news || self.changed {
            let waiting = state.sleepers.iter().filter(|sleeper| sleeper.wakes_on_change);
            waiting.for_each(|sleeper| sleeper.parker.wake_by_ref());
        }
        drop(guard);
        self.wake.take().into_iter().chain(wakers).for_each(Waker::wake);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state.as_ref().expect("it is locked").value
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state.as_mut().expect("it is locked").value
    }
}
