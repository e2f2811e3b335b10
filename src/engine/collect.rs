//! Learning how requests have ended.

use std::task::Waker;

use super::{
    deferred::Kept,
    memory::Memory,
    parts::{Engine, status_for},
    post::Posted,
    refusal::Refusal,
    requests::{RequestId, Role, State, Token},
};
use crate::{
    error::{Error, Result},
    status::Status,
};

impl Engine {
    /// A request for the operation, for a front end that gives its caller one in every case.
    #[inline(always)]
    pub(crate) fn request_for(&mut self, posted: Posted) -> RequestId {
        match posted {
            Posted::Done(message) => self.base.requests.start_done(message),
            Posted::Pending(id) => id,
        }
    }

    #[inline(always)]
    pub(crate) fn is_pending(&self, id: RequestId) -> bool {
        self.base.requests.pending(id).is_some()
    }

    /// Whether the request has yet to be collected.
    #[inline(always)]
    pub(crate) fn holds(&self, id: RequestId) -> bool {
        self.base.requests.holds(id)
    }

    /// The memory that a request was posted with.
    #[inline(always)]
    pub(crate) fn memory(&self, id: RequestId) -> Option<Memory> {
        self.base.requests.get(id).map(|request| request.memory)
    }

    /// Frees a request if it has succeeded. [`collect`](Self::collect) also takes the rarer cases.
    #[inline(always)]
    pub(crate) fn take_done<R>(
        &mut self,
        id: RequestId,
        read: impl FnOnce(Status) -> R,
    ) -> Option<R> {
        let owner = self.id();
        self.base.requests.take_done(id, |message| read(status_for(owner, message)))
    }

    /// Frees a request that has ended.
    #[inline(never)]
    pub(crate) fn collect(&mut self, id: RequestId) -> Result<Status> {
        let (state, message, capacity) = self.base.requests.take(id).ok_or(Refusal::EndedScope)?;
        match state {
            State::Done | State::DoneKeeping => Ok(self.status(message)),
            State::Truncated => Err(Error::Truncated { status: self.status(message), capacity }),
            State::Failed(error) => Err(error.into()),
            State::Lost => Err(self.lost(message.source)),
            State::Cancelled | State::Pending => Err(Error::Cancelled),
        }
    }

    /// Has [`next_completion`](Self::next_completion) give `token` once the request has ended.
    #[inline(always)]
    pub(crate) fn watch(&mut self, id: RequestId, token: Token) {
        self.base.requests.watch(id, token);
    }

    /// The watched request that ended first. It is still to be collected, unless that has been done.
    #[inline(always)]
    pub(crate) fn next_completion(&mut self) -> Option<(RequestId, Token)> {
        self.base.requests.completions.pop_front()
    }

    /// The watched requests that have not ended.
    pub(crate) fn watched(&self) -> impl Iterator<Item = (RequestId, Token)> {
        let all = self.base.requests.all_pending();
        all.filter_map(|(id, request)| Some((id, request.token()?)))
    }

    /// Has [`take_wakers`](Self::take_wakers) give `waker` once the request has ended.
    pub(crate) fn set_waker(&mut self, id: RequestId, waker: Waker) {
        self.base.requests.set_waker(id, waker);
    }

    #[inline]
    pub(crate) fn take_wakers(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.base.requests.wakers)
    }

    /// Keeps `kept` until the request is freed, or [`take_kept`](Self::take_kept) asks for it.
    pub(crate) fn keep(&mut self, id: RequestId, kept: Kept) {
        self.base.requests.keep(id, kept);
    }

    pub(crate) fn take_kept(&mut self, id: RequestId) -> Option<Kept> {
        self.base.requests.take_kept(id)
    }

    /// Lets the operation go on, and frees its request when it ends.
    pub(crate) fn detach(&mut self, id: RequestId) {
        self.base.requests.detach(id);
    }

    /// The same, but a request that has ended already is given back, for its error.
    pub(crate) fn detach_if_pending(&mut self, id: RequestId) -> Option<RequestId> {
        if !self.is_pending(id) {
            return Some(id);
        }
        self.detach(id);
        None
    }

    /// Takes over a request that its caller has dropped. A receive is cancelled.
    pub(super) fn adopt(&mut self, id: RequestId, buffer: Kept) {
        self.keep(id, buffer);
        let role = self.base.requests.pending(id).map(|request| request.role);
        if role == Some(Role::Receive) {
            self.base.protocol.cancel_receive(id.op(), &mut self.base.requests);
        }
        self.detach(id);
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.base.requests.all_pending().any(|(_, request)| request.role == Role::Send)
    }
}
