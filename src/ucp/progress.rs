//! From the core's requests to the client's: posting, and the loop that runs callbacks.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{
    abi::*,
    active::verdict,
    data::Pieces,
    endpoint::{EndpointId, NUMBERS},
    request::{Kind, NO_INFO, Request},
    status::{Answer, Status},
    worker::{Entered, Worker},
};
use crate::{
    Error,
    engine::{Engine, Posted, RequestId, Token},
    protocol::PeerId,
};

/// Relaxed throughout: it is a hint, and guards nothing.
static HAS_WORKED: AtomicBool = AtomicBool::new(false);

/// Whether a whole poll of any worker has found something to do since the last call.
pub(crate) fn take_sign_of_work() -> bool {
    let has_worked = HAS_WORKED.load(Relaxed);
    if has_worked {
        HAS_WORKED.store(false, Relaxed);
    }
    has_worked
}

/// What goes with a send or an access in its token. A receive's flags are zero.
#[derive(Clone, Copy)]
pub(super) struct Outbound {
    pub(super) to: EndpointId,
    /// It ends with no receive at the peer, so a flush waits for it.
    pub(super) is_flushed: bool,
    /// It is an active message's data, which the handler may refuse.
    pub(super) is_announced: bool,
}

impl Outbound {
    const ANNOUNCED: u32 = 1 << 30;
    const PRESENT: u32 = 1 << 31;

    #[inline(always)]
    pub(super) fn new(to: EndpointId, is_flushed: bool) -> Self {
        Self { to, is_flushed, is_announced: false }
    }

    #[inline(always)]
    fn flags(self) -> u64 {
        let word = Self::PRESENT | self.to.number | (u32::from(self.is_flushed) * NUMBERS);
        let word = word | (u32::from(self.is_announced) * Self::ANNOUNCED);
        u64::from(self.to.peer.0) << 32 | u64::from(word)
    }

    pub(super) fn of(token: Token) -> Option<Self> {
        let (peer, word) = (PeerId((token.flags >> 32) as u32), token.flags as u32);
        let to = EndpointId { peer, number: word % NUMBERS };
        let (is_flushed, is_announced) = (word & NUMBERS != 0, word & Self::ANNOUNCED != 0);
        (word & Self::PRESENT != 0).then_some(Self { to, is_flushed, is_announced })
    }
}

/// Frees a request of the core's that has ended.
#[inline(always)]
pub(super) fn outcome(engine: &mut Engine, id: RequestId) -> (Status, ucp_tag_recv_info_t) {
    let info = |it: crate::Status| ucp_tag_recv_info_t { sender_tag: it.tag, length: it.len };
    match engine.take_done(id, info) {
        Some(info) => (Status::OK, info),
        None => match engine.collect(id) {
            Ok(status) => (Status::OK, info(status)),
            Err(Error::Truncated { status, .. }) => {
                (Status(UCS_ERR_MESSAGE_TRUNCATED), info(status))
            }
            Err(error) => (error.into(), NO_INFO),
        },
    }
}

/// Ends an operation now, for a caller that wants no request: by a cancel, or if it has begun, by waiting for it.
#[cold]
pub(super) fn force(engine: &mut Engine, id: RequestId) {
    engine.cancel(id);
    // In a handler it stays pending, and the caller gets a request after all.
    _ = engine.wait_without_handlers(|engine| !engine.is_pending(id));
}

impl Entered<'_> {
    /// What the call that has posted a send returns. No callback runs before the client has its request.
    #[inline(always)]
    pub(super) fn sent(
        &mut self,
        posted: Posted,
        outbound: Outbound,
        pieces: Pieces,
        param: Param,
    ) -> Pointer {
        if matches!(posted, Posted::Done(_)) && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            return pieces.finish().pointer();
        }
        self.send_may_go_on(posted, outbound, pieces, param)
    }

    #[inline(never)]
    fn send_may_go_on(
        &mut self,
        posted: Posted,
        outbound: Outbound,
        pieces: Pieces,
        param: Param,
    ) -> Pointer {
        let mut engine = self.worker.core.lock();
        let id = engine.request_for(posted);
        let is_over = !engine.is_pending(id) && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        let status = is_over.then(|| outcome(&mut engine, id).0);
        drop(engine);
        if let Some(status) = status {
            return status.and(pieces.finish()).pointer();
        }
        let request = self.start(param, Kind::Send, pieces);
        self.watch(id, request, outbound);
        request.handle()
    }

    #[inline]
    pub(super) fn watch(&mut self, id: RequestId, request: Request, outbound: Outbound) {
        self.flushes.awaitable += usize::from(outbound.is_flushed);
        self.worker.core.lock().requests().watch(id, request.token(outbound.flags()));
    }

    /// Does one round of work, and says how many events there were.
    #[inline(always)]
    pub(super) fn progress(&mut self) -> u32 {
        let has_handlers = self.handlers.any();
        let poll = |engine: &mut Engine| {
            let busy = engine.poll_after_glance(has_handlers);
            (busy, engine.has_active(), engine.requests().completions.len(), engine.losses())
        };
        let Ok((busy, has_active, ended, losses)) = self.worker.core.run(poll) else { return 0 };
        let mut events = u32::from(busy);
        if has_active {
            events += self.run_handlers();
        }
        // Those that callbacks add wait for the next round.
        for _ in 0..ended {
            events += u32::from(self.complete_next());
        }
        if !self.outgoing.is_empty() {
            events += self.release_held();
        }
        if !self.flushes.is_empty() {
            events += self.advance_flushes();
        }
        if !self.listeners.is_empty() {
            events += self.run_listeners();
        }
        if losses != self.endpoints.losses {
            events += self.report_losses();
        }
        events
    }

    /// Whether `progress` has something to tell the client, which the core does not count as news.
    pub(super) fn has_callbacks_due(&mut self) -> bool {
        let (losses, has_flush) = (self.endpoints.losses, self.has_flush_due());
        let mut engine = self.worker.core.lock();
        has_flush || !engine.requests().completions.is_empty() || engine.losses() != losses
    }

    #[inline(always)]
    fn complete_next(&mut self) -> bool {
        let mut engine = self.worker.core.lock();
        let Some((id, token)) = engine.requests().completions.pop_front() else { return false };
        // SAFETY: only `watch` and `receive` give the core tokens, and each request ends once.
        let request = unsafe { Request::of(token) };
        let info = |it: crate::Status| ucp_tag_recv_info_t { sender_tag: it.tag, length: it.len };
        let received = if token.flags == 0 { engine.take_done(id, info) } else { None };
        drop(engine);
        match received {
            Some(info) => self.complete(request, Status::OK, info),
            None => self.complete_any(id, request, token),
        }
        true
    }

    #[inline(never)]
    fn complete_any(&mut self, id: RequestId, request: Request, token: Token) {
        let outbound = Outbound::of(token);
        self.flushes.awaitable -= usize::from(outbound.is_some_and(|it| it.is_flushed));
        if let Some(Outbound { to, .. }) = outbound.filter(|_| request.header().parts.get() != 0) {
            return self.complete_access(id, request, to.peer);
        }
        let (mut status, info) = outcome(&mut self.worker.core.lock(), id);
        if let Some(Outbound { to, is_flushed: true, .. }) = outbound {
            self.note_unseen(request, to.peer, status);
        }
        if let Some(Outbound { to, is_announced: true, .. }) = outbound {
            let verdict = self.run(|engine| verdict(engine, to.peer, info.sender_tag));
            status = status.and(verdict.unwrap_or(Status::OK));
        }
        self.complete(request, status, info);
    }
}

pub(super) extern "C" fn ucp_worker_progress(worker: &Worker) -> u32 {
    if let Some(mut worker) = worker.enter_alone()
        && worker.flushes.is_empty() & worker.outgoing.is_empty()
        && let Some(has_delivered) = worker.worker.core.try_enter(
            #[inline(always)]
            |engine| engine.glance(),
        )
    {
        return u32::from(has_delivered && worker.complete_next());
    }
    progress(worker)
}

#[inline(never)]
fn progress(worker: &Worker) -> u32 {
    // A thread that only polls leaves the work to the one that is inside, which may need this core.
    let (events, yields) = worker.try_enter().map_or((0, true), |mut worker| {
        let events = worker.progress();
        let polls = worker.worker.core.lock().polls_stood_for();
        (events, worker.backoff.is_yield_due(events != 0, polls))
    });
    // The load keeps the line shared between threads that each have a worker.
    if events != 0 && !HAS_WORKED.load(Relaxed) {
        HAS_WORKED.store(true, Relaxed);
    }
    if yields {
        std::thread::yield_now();
    }
    events
}

/// Makes progress until what a call has returned is over, for the calls that block.
///
/// # Safety
/// `started` has just been returned by a call on this worker.
pub(super) unsafe fn wait(worker: &Worker, started: Pointer) -> Status {
    Status::in_pointer(started).unwrap_or_else(|| {
        // SAFETY: the caller's promise.
        let request = unsafe { Request::at(started) };
        let may_block: Answer = worker.enter().worker.core.lock().may_block().map_err(Status::from);
        while may_block.is_ok() && request.status() == Status::IN_PROGRESS {
            ucp_worker_progress(worker);
        }
        let status = may_block.err().unwrap_or(request.status());
        super::request::ucp_request_free(request);
        status
    })
}
