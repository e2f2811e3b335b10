//! A request on a shared worker, as a future.

use std::{
    fmt,
    pin::Pin,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll},
    time::Instant,
};

use super::{SharedWorker, linger};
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
/// It is safe to drop or forget: a send goes on, and the buffer is not freed while anything may touch it.
/// A dropped [`recv`](SharedWorker::recv) loses no message. One from [`start`](SharedWorker::start) is
/// dropped as its [`Request`] would be.
#[must_use = "await it, or wait for it, to learn how it ended"]
pub struct Pending<B>(Stage<B>);

enum Stage<B> {
    /// The request is dropped first.
    Started(Request<B>, Handle),
    Ended(Outcome<B>),
    Taken,
}

struct Handle {
    shared: SharedWorker,
    /// Its request is a receive that has yet to give up its message.
    may_return: bool,
    has_yielded: bool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.may_return {
            self.shared.collect_dropped();
        }
    }
}

// Its buffer's bytes are elsewhere, and it lends no pinned part.
impl<B> Unpin for Pending<B> {}

impl<B> Pending<B> {
    #[inline]
    pub(super) fn new(shared: &SharedWorker, worker: &mut Worker, request: Request<B>) -> Self {
        Self(if worker.is_done(&request) {
            Stage::Ended(worker.wait(request))
        } else {
            Stage::Started(
                request,
                Handle { shared: shared.clone(), may_return: false, has_yielded: false },
            )
        })
    }

    /// The message stays with the worker until this is polled, even if it has arrived already.
    pub(super) fn of_receive(shared: &SharedWorker, request: Request<B>) -> Self {
        Self(Stage::Started(
            request,
            Handle { shared: shared.clone(), may_return: true, has_yielded: false },
        ))
    }

    /// Blocks this thread until the operation is over, and makes progress meanwhile.
    #[inline]
    pub fn wait(self) -> Outcome<B> {
        match self.0 {
            Stage::Started(_, ref handle) => {
                let forked = |error| Err(Failed { error, buffer: None });
                handle.shared.clone().block_on(self).unwrap_or_else(forked)
            }
            Stage::Ended(outcome) => outcome,
            Stage::Taken => taken(),
        }
    }

    /// As [`Worker::cancel`] does. It must still be awaited, or waited for.
    pub fn cancel(&self) {
        if let Stage::Started(request, handle) = &self.0 {
            handle.shared.with(|worker| worker.cancel(request));
        }
    }
}

fn taken<B>() -> Outcome<B> {
    Err(Failed { error: Error::Misuse("the future has given its result already"), buffer: None })
}

impl<B> Future for Pending<B> {
    type Output = Outcome<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (request, mut handle) = match std::mem::replace(&mut self.0, Stage::Taken) {
            Stage::Started(request, handle) => (request, handle),
            Stage::Ended(outcome) => return Poll::Ready(outcome),
            Stage::Taken => return Poll::Ready(taken()),
        };
        let waker = context.waker().clone();
        let mut locked = handle.shared.lock();
        // Relaxed: the flag guards nothing.
        if !handle.has_yielded
            && !locked.worker.is_done(&request)
            && handle.shared.0.driven.load(Relaxed)
            && let Some(end) = linger::begin()
        {
            while !locked.worker.progress() && Instant::now() < end {
                drop(locked);
                locked = handle.shared.lock_last();
            }
            linger::end(locked.worker.is_done(&request));
        }
        if locked.worker.is_done(&request) {
            if handle.has_yielded {
                linger::note_wakeup();
            }
            handle.may_return = false;
            return Poll::Ready(locked.worker.wait(request));
        }
        let id = request.id_in(&locked.worker).unwrap_or(RequestId::NONE);
        locked.worker.core.lock().requests().set_waker(id, waker);
        drop(locked);
        handle.has_yielded = true;
        self.0 = Stage::Started(request, handle);
        Poll::Pending
    }
}

impl<B> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Stage::Started(request, _) => write!(f, "Pending({request:?})"),
            _ => f.write_str("Pending(over)"),
        }
    }
}
