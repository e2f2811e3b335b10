//! The tasks that have been started, in the order in which they are to run.

use std::{collections::VecDeque, pin::Pin, time::Duration};

use super::request_id::RequestId;

/// What a task is told at the start of its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cue {
    /// Something may have changed.
    News,
    /// Some time has passed, or the engine is about to sleep. Only now is the clock worth reading.
    Idle,
    /// It is to end as soon as no peer can touch its memory.
    Cancel,
    /// The same, even if that costs an endpoint.
    Force,
}

#[derive(derive_more::Debug)]
pub(super) struct Task {
    pub(super) request: RequestId,
    /// It gives whether it has succeeded.
    #[debug(skip)]
    pub(super) body: Pin<Box<dyn Future<Output = bool> + Send>>,
    /// It calls the user's code, so it runs only where a handler could.
    pub(super) needs_owner: bool,
    pub(super) is_cancelled: bool,
}

/// One group's tasks. Only the first is under way.
#[derive(Debug)]
pub(super) struct Queue {
    pub(super) group: u64,
    pub(super) tasks: VecDeque<Task>,
    pub(super) cue: Cue,
    /// The engine's news before the last turn.
    pub(super) news: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    /// None is empty.
    pub(super) all: Vec<Queue>,
    /// When a task wants a turn, whatever the news. Each sleep takes it.
    pub(super) alarm: Option<Duration>,
    /// The group of the blocking call that is under way. What a handler starts on it must wait for that.
    pub(super) blocked: Option<u64>,
    /// A task has been queued since the last tick.
    pub(super) is_lively: bool,
}

impl Queue {
    fn give(&mut self, cue: Cue) {
        (self.cue, self.news) = (self.cue.max(cue), None);
    }
}

impl Queues {
    pub(super) fn note_idle(&mut self) {
        self.all.iter_mut().for_each(|queue| queue.give(Cue::Idle));
    }

    /// Gives the cue to the queue of this request. The tasks before it belong to the same group, and end with it.
    pub(super) fn cue(&mut self, id: RequestId, cue: Cue) {
        for queue in &mut self.all {
            if let Some(task) = queue.tasks.iter_mut().find(|task| task.request == id) {
                task.is_cancelled = true;
                queue.give(cue);
            }
        }
    }

    pub(super) fn need_owner(&self) -> bool {
        self.all.iter().any(|queue| queue.tasks.iter().any(|task| task.needs_owner))
    }
}
