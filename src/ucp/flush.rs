//! Fences, flushes, and closing an endpoint.

use std::ptr;

use super::{
    abi::*,
    endpoint::{Endpoint, EndpointId},
    progress::{Outbound, outcome},
    request::{Kind, NO_INFO, Request},
    status::{Answer, Status},
    worker::{Entered, State, Worker},
};
use crate::{
    Loss,
    engine::{Batch, Engine, Manner, Posted, RequestId},
    protocol::PeerId,
};

#[derive(Default)]
pub(super) struct Flushes {
    unfinished: Vec<(Flush, Request)>,
    /// How many requests of the core's a new flush might have to wait for.
    pub(super) awaitable: usize,
    /// By peer, the first failure of a request that the client had let go of. The next flush reports it.
    unseen: Vec<(PeerId, Status)>,
}

impl Flushes {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.unfinished.is_empty()
    }
}

#[derive(Default)]
struct Flush {
    /// `None` for the whole worker.
    endpoint: Option<EndpointId>,
    closes: bool,
    /// It begins once no active message is held back.
    has_begun: bool,
    /// The client's operations, which are over once their callbacks have run.
    earlier: Batch,
    /// The core's flushes.
    own: Vec<(PeerId, RequestId)>,
    failure: Option<Status>,
}

/// The ranks of a job end in no order, and one that has closed wanted no more.
fn has_closed(engine: &Engine, peer: PeerId) -> bool {
    matches!(engine.loss(peer), Some(Loss::Closed | Loss::Forgotten))
}

impl Flush {
    fn begin(&mut self, state: &mut State) -> Answer {
        let peer = self.endpoint.map(|it| it.peer);
        if peer.map_or(!state.outgoing.is_empty(), |peer| state.outgoing.holds_for(peer)) {
            return Ok(());
        }
        if self.is_connecting(state) {
            return Ok(());
        }
        self.has_begun = true;
        let has_earlier = state.flushes.awaitable != 0;
        state.run(|engine| {
            if has_earlier {
                let requests = engine.as_ref();
                let all = requests.watched().chain(requests.completions.iter().copied());
                let covers =
                    |it: Outbound| it.is_flushed && peer.is_none_or(|peer| peer == it.to.peer);
                let earlier = all.filter(|&(_, token)| Outbound::of(token).is_some_and(covers));
                earlier.for_each(|(id, _)| self.earlier.add(engine, id));
            }
            let others = if peer.is_none() { engine.unflushed() } else { Vec::new() };
            for peer in peer.into_iter().chain(others) {
                if let Posted::Pending(id) = engine.flush_accesses(peer) {
                    self.own.push((peer, id));
                }
            }
        })
    }

    /// A client by host and port flushes to learn whether the server has let it in.
    fn is_connecting(&self, state: &State) -> bool {
        let has_ends =
            |id: &EndpointId| state.endpoints.all.get(id).is_some_and(|it| it.ends.is_some());
        let id = self.endpoint.filter(|id| !self.closes && has_ends(id));
        id.is_some_and(|id| !state.worker.core.read(|engine| engine.has_answered(id.peer)))
    }

    /// Whether the core's flush that is to be collected next is still under way.
    fn is_held_up(&self, engine: &Engine) -> bool {
        self.own.last().is_some_and(|&(_, id)| engine.is_pending(id))
    }

    /// Its outcome, once it is over.
    fn advance(&mut self, state: &mut State) -> Option<Status> {
        if !self.has_begun
            && let Err(status) = self.begin(state)
        {
            return Some(status);
        }
        let entry = self.endpoint.and_then(|id| state.endpoints.all.get(&id));
        let minds_a_close = !self.closes && entry.is_some_and(|entry| entry.handles_errors);
        let mut engine = state.worker.core.lock();
        while !self.is_held_up(&engine)
            && let Some((peer, id)) = self.own.pop()
        {
            if has_closed(&engine, peer) && !minds_a_close {
                engine.requests().detach(id);
            } else if let (status, _) = outcome(&mut engine, id)
                && status != Status::OK
            {
                self.failure.get_or_insert(status);
            }
        }
        let is_over =
            self.has_begun && self.own.is_empty() && self.earlier.oldest(&*engine).is_none();
        is_over.then(|| {
            let covers = |it: &mut (PeerId, _)| self.endpoint.is_none_or(|to| to.peer == it.0);
            let unseen = state.flushes.unseen.extract_if(.., covers).last();
            self.failure.or(unseen.map(|it| it.1)).unwrap_or(Status::OK)
        })
    }
}

impl Entered<'_> {
    #[inline(always)]
    fn flush(&mut self, mut flush: Flush, param: Param) -> Pointer {
        if !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
            && let Some(status) = flush.advance(self)
        {
            self.end_flush(&flush);
            return status.pointer();
        }
        let request = self.start(param, Kind::Send, Default::default());
        self.flushes.unfinished.push((flush, request));
        request.handle()
    }

    fn end_flush(&mut self, flush: &Flush) {
        flush.endpoint.filter(|_| flush.closes).into_iter().for_each(|id| self.remove_endpoint(id));
    }

    /// Ends the flushes that are over, and says how many.
    #[inline(never)]
    pub(super) fn advance_flushes(&mut self) -> u32 {
        let (mut at, mut count) = (0, 0);
        // A callback may add to the list, or make progress itself.
        while at < self.flushes.unfinished.len() {
            if self.worker.core.read(|engine| self.flushes.unfinished[at].0.is_held_up(engine)) {
                at += 1;
                continue;
            }
            let mut flush = std::mem::take(&mut self.flushes.unfinished[at].0);
            let Some(status) = flush.advance(self) else {
                self.flushes.unfinished[at].0 = flush;
                at += 1;
                continue;
            };
            let (_, request) = self.flushes.unfinished.remove(at);
            self.end_flush(&flush);
            self.complete(request, status, NO_INFO);
            count += 1;
        }
        count
    }

    /// For an operation that is ending. The loss of its peer is reported anyway.
    pub(super) fn note_unseen(&mut self, request: Request, peer: PeerId, status: Status) {
        if status != Status::OK
            && status != Status::CANCELLED
            && request.is_released()
            && self.worker.core.lock().loss(peer).is_none()
            && self.flushes.unseen.iter().all(|it| it.0 != peer)
        {
            self.flushes.unseen.push((peer, status));
        }
    }

    /// Whether a flush has yet to begin, though nothing holds it back.
    pub(super) fn has_flush_due(&self) -> bool {
        self.outgoing.is_empty()
            && self
                .flushes
                .unfinished
                .iter()
                .any(|(flush, _)| !flush.has_begun && !flush.is_connecting(self))
    }

    /// Cancels what the endpoint has yet to send. What has begun to move can end only with the peer, which goes
    /// too unless another endpoint needs it.
    fn abort(&mut self, id: EndpointId) {
        self.cancel_held(id);
        let is_its = |(flush, _): &mut (Flush, _)| flush.endpoint == Some(id);
        for (flush, request) in Vec::from_iter(self.flushes.unfinished.extract_if(.., is_its)) {
            flush
                .own
                .into_iter()
                .for_each(|(_, own)| self.worker.core.lock().requests().detach(own));
            self.complete(request, Status::CANCELLED, NO_INFO);
        }
        let is_made = |other: &&EndpointId| self.endpoints.was_made(**other);
        let is_last = self
            .endpoints
            .all
            .keys()
            .filter(is_made)
            .all(|&other| other.peer != id.peer || other == id);
        _ = self.run(|engine| {
            let outbound = engine
                .requests()
                .watched()
                .filter_map(|(it, token)| Some((it, Outbound::of(token)?)));
            let its = Vec::from_iter(outbound.filter(|(_, outbound)| outbound.to == id));
            // The peer will ask for data that has been announced, and could not learn that it is gone.
            its.iter().filter(|(_, it)| !it.is_announced).for_each(|&(it, _)| engine.cancel(it));
            if is_last && its.iter().any(|&(it, _)| engine.is_pending(it)) {
                _ = engine.close_soon(id.peer, Manner::Abrupt);
            }
        });
        self.remove_endpoint(id);
    }
}

/// A tagged message or a stream's bytes would pass an access that is under way, so a worker that has those waits.
pub(super) extern "C" fn ucp_worker_fence(worker: &Worker) -> Status {
    let fence = |engine: &mut Engine| {
        for peer in engine.unflushed() {
            engine.fence(peer);
            if worker.sends_messages && engine.is_accessing(peer) {
                let posted = engine.flush_accesses(peer);
                let id = engine.request_for(posted);
                if engine.wait_without_handlers(|engine| !engine.is_pending(id)).is_err() {
                    engine.requests().detach(id);
                } else if let (status, _) = outcome(engine, id)
                    && status != Status::OK
                    && !has_closed(engine, peer)
                {
                    return Err(status);
                }
            }
        }
        Ok(())
    };
    Status::of(|| worker.enter().run(fence)?)
}

pub(super) extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> Pointer {
    worker.enter().flush(Flush::default(), param)
}

pub(super) extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: Param) -> Pointer {
    endpoint
        .worker()
        .enter()
        .flush(Flush { endpoint: Some(endpoint.id), ..Flush::default() }, param)
}

/// The handle is a pointer, because it is freed during the call.
pub(super) unsafe extern "C" fn ucp_ep_close_nbx(
    endpoint: *const Endpoint,
    param: Param,
) -> Pointer {
    // SAFETY: UCP's headers ask for an open endpoint.
    let (mut worker, id) = unsafe { ((*endpoint).worker().enter(), (*endpoint).id) };
    worker.endpoint(id).silence();
    if param.has_flag(UCP_EP_CLOSE_FLAG_FORCE) {
        worker.abort(id);
        return ptr::null_mut();
    }
    worker.flush(Flush { endpoint: Some(id), closes: true, ..Flush::default() }, param)
}
