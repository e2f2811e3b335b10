//! A request on a shared worker, as a future.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use super::SharedWorker;
use crate::{
    api::{Failed, Request, Worker},
    engine::RequestId,
    error::Error,
    status::Status,
};

type Outcome<B> = Result<(Status, B), Failed<B>>;

/// An operation of a [`SharedWorker`], with its buffer. Await it, or [`wait`](Self::wait) for it.
///
/// It has started already, and goes on whether or not it is polled. Awaiting it needs someone to
/// make progress: a [driver](SharedWorker::drive), a thread that polls, or
/// [`block_on`](SharedWorker::block_on).
///
/// It is as safe to drop or forget as a [`Request`]: a send goes on, a receive is cancelled, and the
/// buffer is not freed while anything may touch it. A receive that is dropped once matched loses its
/// message, so in a `select!`, poll it by reference, or [`cancel`](Self::cancel) and then await it.
#[must_use = "await it, or wait for it, to learn how it ended"]
pub struct Pending<B>(Stage<B>);

enum Stage<B> {
    Started(SharedWorker, Request<B>),
    Ended(Outcome<B>),
    Taken,
}

// Its buffer's bytes are elsewhere, and it lends no pinned part.
impl<B> Unpin for Pending<B> {}

impl<B> Pending<B> {
    #[inline]
    pub(super) fn new(shared: &SharedWorker, worker: &mut Worker, request: Request<B>) -> Self {
        Self(if worker.is_done(&request) {
            Stage::Ended(worker.wait(request))
        } else {
            Stage::Started(shared.clone(), request)
        })
    }

    /// Blocks this thread until the operation is over, and makes progress meanwhile.
    #[inline]
    pub fn wait(self) -> Outcome<B> {
        match self.0 {
            Stage::Started(ref shared, _) => {
                let forked = |error| Err(Failed { error, buffer: None });
                shared.clone().block_on(self).unwrap_or_else(forked)
            }
            Stage::Ended(outcome) => outcome,
            Stage::Taken => taken(),
        }
    }

    /// As [`Worker::cancel`] does. It must still be awaited, or waited for.
    pub fn cancel(&self) {
        if let Stage::Started(shared, request) = &self.0 {
            shared.with(|worker| worker.cancel(request));
        }
    }
}

fn taken<B>() -> Outcome<B> {
    Err(Failed { error: Error::Misuse("the future has given its result already"), buffer: None })
}

impl<B> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (shared, request) = match std::mem::replace(&mut self.0, Stage::Taken) {
            Stage::Started(shared, request) => (shared, request),
            Stage::Ended(outcome) => return Poll::Ready(outcome),
            Stage::Taken => return Poll::Ready(taken()),
        };
        let waker = context.waker().clone();
        let mut locked = shared.lock();
        if locked.worker.is_done(&request) {
            return Poll::Ready(locked.worker.wait(request));
        }
        let id = request.id_in(&locked.worker).unwrap_or(RequestId::NONE);
        locked.worker.core.lock().requests().set_waker(id, waker);
        drop(locked);
        self.0 = Stage::Started(shared, request);
        Poll::Pending
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Stage::Started(_, request) => write!(f, "Pending({request:?})"),
            _ => f.write_str("Pending(over)"),
        }
    }
}
