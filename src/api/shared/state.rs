//! The state under a shared worker's lock, and the guard that wakes sleepers when it unlocks.
//!
//! At most one thread or task sleeps on the worker's descriptor: the first of the blocked threads,
//! or else the driver. Any call may disarm the worker, so every unlock wakes that one. The other
//! threads park.

use std::{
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
    /// The driver task. It is woken once the worker has been dropped, so that it ends.
    pub(super) driver: WakeOnDrop<Option<Waker>>,
}

/// A thread that has been blocked for long enough to sleep, though it may be awake just now.
pub(super) struct Sleeper {
    pub(super) parker: Arc<Parker>,
    /// It waits for a condition, which any change may make true. Other sleepers have a waker.
    pub(super) wakes_on_change: bool,
}

#[derive(Default)]
pub(super) struct WakeOnDrop<W: Default + IntoIterator<Item = Waker>>(pub(super) W);

impl<W: Default + IntoIterator<Item = Waker>> Drop for WakeOnDrop<W> {
    #[inline]
    fn drop(&mut self) {
        std::mem::take(&mut self.0).into_iter().for_each(Waker::wake);
    }
}

/// The lock is the first field, so it is free before any waker runs. A waker may run any code.
#[derive(derive_more::Deref, derive_more::DerefMut)]
pub(super) struct Locked<'a> {
    #[deref(forward)]
    #[deref_mut(forward)]
    state: Guard<'a, State>,
    pub(super) wake: WakeOnDrop<Option<Waker>>,
    /// Those of the requests that have ended.
    ended: WakeOnDrop<Vec<Waker>>,
    /// A condition may have come true with no event from the worker.
    pub(super) changed: bool,
}

impl<'a> Locked<'a> {
    #[inline]
    pub(super) fn new(mut state: Guard<'a, State>) -> Self {
        Self {
            wake: WakeOnDrop(state.armed.take()),
            state,
            ended: WakeOnDrop::default(),
            changed: false,
        }
    }

    /// For a caller that may itself be the one that was asleep on the descriptor.
    pub(super) fn held_by(mut self, waker: &Waker) -> Self {
        self.wake.0.take_if(|armed| armed.will_wake(waker));
        self
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        let state = &mut *self.state;
        let (news, wakers) = state.worker.get().map_or_else(Default::default, |worker| {
            let mut engine = worker.core.lock();
            (engine.news(), std::mem::take(&mut engine.requests().wakers))
        });
        self.ended.0 = wakers;
        if std::mem::replace(&mut state.news, news) != news || self.changed {
            let waiting = state.sleepers.iter().filter(|sleeper| sleeper.wakes_on_change);
            waiting.for_each(|sleeper| sleeper.parker.wake_by_ref());
        }
    }
}
