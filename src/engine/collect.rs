//! Learning how requests have ended.

use super::{
    memory::Memory,
    parts::{Engine, status_for},
    post::Posted,
    refusal::Refusal,
    requests::{RequestId, Requests, Role, State},
};
use crate::{
    error::{Error, Result},
    status::Status,
};

impl Engine {
    /// For what a caller attaches to its requests: tokens, wakers and buffers.
    #[inline(always)]
    pub(crate) fn requests(&mut self) -> &mut Requests {
        &mut self.base.requests
    }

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

    pub(crate) fn was_cancelled(&self, id: RequestId) -> bool {
        self.base.requests.get(id).is_some_and(|request| request.state == State::Cancelled)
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
        let status = status_for(self.id(), message);
        match state {
            State::Done | State::DoneKeeping => Ok(status),
            State::Truncated => Err(Error::Truncated { status, capacity }),
            State::Failed(error) => Err(error.into()),
            State::Lost => Err(self.lost(message.source)),
            State::Aborted => Err(self.groups.endings[&message.label.tag].error.clone()),
            State::Woken => Err(Error::Woken),
            State::Cancelled | State::Pending => Err(Error::Cancelled),
        }
    }

    /// Lets the operation go on, and frees its request when it ends. One that has ended is given back.
    pub(crate) fn detach_if_pending(&mut self, id: RequestId) -> Option<RequestId> {
        if !self.is_pending(id) {
            return Some(id);
        }
        self.base.requests.detach(id);
        None
    }

    /// Takes over the requests that their callers have dropped. A receive is cancelled.
    pub(super) fn adopt_dropped(&mut self) {
        if self.base.requests.deferred.is_occupied() {
            // Giving a message back may run an `unpack` that panics, so every buffer is made safe first.
            let requests = &mut self.base.requests;
            let dropped = requests.deferred.take_dropped().into_iter();
            let ids = Vec::from_iter(dropped.map(|(id, buffer)| (requests.keep(id, buffer), id).1));
            ids.into_iter().for_each(|id| self.adopt(id));
        }
    }

    fn adopt(&mut self, id: RequestId) {
        let role = self.base.requests.pending(id).map(|request| request.role);
        if role == Some(Role::Receive) {
            self.base.protocol.cancel_receive(id.op(), &mut self.base.requests);
        }
        if !self.give_back(id) {
            self.base.requests.detach(id);
        }
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.base.requests.all_pending().any(|(_, request)| request.role == Role::Send)
    }
}
