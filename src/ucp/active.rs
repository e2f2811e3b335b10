//! Sending active messages.
//!
//! One that goes by rendezvous is a short announcement, and then a tagged message in a context of its own. The
//! receiver posts the receive for that when its client has said where the data belongs. If the handler refuses it,
//! its status goes back first, as an empty message with the same tag.

use std::{collections::VecDeque, ptr, slice};

use rustc_hash::FxHashMap;

use super::{
    abi::*,
    data::{Data, Side},
    endpoint::{Endpoint, EndpointId, NUMBERS},
    progress::{Outbound, outcome},
    request::{Kind, NO_INFO, Request},
    status::{Answer, Status, invalid},
    worker::Entered,
};
use crate::{
    engine::{self, Engine, Memory, Posted, Refusal, RequestId},
    protocol::{INLINE, Label, Pattern, PeerId},
};

/// The matching context of the data that follows an announcement.
pub(super) const BODIES: u64 = 1;
const REFUSALS: u64 = 2;
pub(super) const MOST_HEADER: usize = INLINE;

// A message's word has its endpoint's number, and above that these.
pub(super) const WANTS_REPLY: u32 = NUMBERS;
/// The payload is the data's length and tag.
pub(super) const ANNOUNCES: u32 = NUMBERS << 1;
pub(super) const IS_STREAM: u32 = NUMBERS << 2;

/// All but a message's header.
#[derive(Clone, Copy)]
struct Message {
    to: EndpointId,
    id: u16,
    flags: u32,
    payload: Memory,
}

/// A client may take a message as news that its earlier puts have landed. So one that could pass them waits here.
struct Held {
    flush: RequestId,
    message: Message,
    header: Vec<u8>,
    request: Request,
}

#[derive(Default)]
pub(super) struct Outgoing {
    /// No queue is empty.
    held: FxHashMap<PeerId, VecDeque<Held>>,
    /// Refusals that have yet to leave, each with the data that is then dropped.
    refusals: Vec<(RequestId, Pattern)>,
    last_tag: u64,
}

impl Outgoing {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.refusals.is_empty()
    }

    #[inline(always)]
    pub(super) fn holds_for(&self, peer: PeerId) -> bool {
        !self.held.is_empty() && self.held.contains_key(&peer)
    }

    #[inline(always)]
    fn post(
        &mut self,
        engine: &mut Engine,
        message: Message,
        header: &[u8],
    ) -> Result<Posted, Refusal> {
        if message.flags & ANNOUNCES != 0 {
            return self.announce(engine, message, header);
        }
        let whole = message.outbound(header, message.payload);
        if engine.inject_active(whole) {
            return Ok(Posted::Done(whole.sent()));
        }
        engine.queue_active(whole, false).map(Posted::Pending)
    }

    #[inline(never)]
    fn announce(
        &mut self,
        engine: &mut Engine,
        message: Message,
        header: &[u8],
    ) -> Result<Posted, Refusal> {
        self.last_tag += 1;
        let words = [message.payload.len() as u64, self.last_tag];
        // SAFETY: the words are injected or copied before this returns.
        let announcement =
            message.outbound(header, unsafe { Memory::new(bytemuck::bytes_of(&words)) });
        if !engine.inject_active(announcement) {
            let id = engine.queue_active(announcement, true)?;
            engine.requests().detach(id);
        }
        let label = Label { context: BODIES, tag: self.last_tag, data: 0 };
        engine.send(message.to.peer, label, true, message.payload)
    }

    /// Receives announced data into nothing, so that its send ends with `status`.
    pub(super) fn drop_data(&mut self, engine: &mut Engine, body: Pattern, status: Status) {
        let label = Label { context: REFUSALS, tag: body.tag, data: status.0 as u64 };
        let refusal = body.source.peer().filter(|_| status != Status::OK);
        match refusal.map(|peer| engine.send(peer, label, false, Memory::EMPTY)) {
            Some(Ok(Posted::Pending(id))) => self.refusals.push((id, body)),
            _ => {
                if let Ok(Posted::Pending(id)) = engine.receive(body, Memory::EMPTY) {
                    engine.requests().detach(id);
                }
            }
        }
        engine.note_imposed();
    }

    fn drop_refused(&mut self, engine: &mut Engine) {
        for (id, body) in
            Vec::from_iter(self.refusals.extract_if(.., |it| !engine.is_pending(it.0)))
        {
            engine.requests().detach(id);
            self.drop_data(engine, body, Status::OK);
        }
    }
}

/// What the handler has said of announced data whose send has ended.
pub(super) fn verdict(engine: &mut Engine, peer: PeerId, tag: u64) -> Status {
    let pattern = Pattern { source: peer.into(), context: REFUSALS, tag, mask: u64::MAX };
    engine.probe(&pattern).map_or(Status::OK, |(serial, refusal)| {
        engine.discard(serial);
        Status(refusal.label.data as i8)
    })
}

impl Message {
    #[inline(always)]
    fn outbound(self, header: &[u8], payload: Memory) -> engine::Outbound<'_> {
        engine::Outbound::request(self.to.peer, self.id, header, payload)
            .with_word(self.flags | self.to.number)
    }

    #[inline(always)]
    fn inject(self, engine: &mut Engine, header: &[u8]) -> Option<()> {
        (!engine.is_accessing(self.to.peer)
            && engine.inject_active(self.outbound(header, self.payload)))
        .then_some(())
    }

    #[inline(always)]
    fn token(self) -> Outbound {
        let is_announced = self.flags & ANNOUNCES != 0;
        Outbound { to: self.to, is_flushed: !is_announced, is_announced }
    }
}

impl Entered<'_> {
    #[inline(never)]
    fn hold(&mut self, message: Message, header: &[u8], request: Request) -> Result<(), Refusal> {
        let flush = self.worker.core.run(|engine| {
            let posted = engine.flush_accesses(message.to.peer);
            engine.request_for(posted)
        })?;
        let held = Held { flush, message, header: header.to_vec(), request };
        self.outgoing.held.entry(message.to.peer).or_default().push_back(held);
        Ok(())
    }

    /// Sends the messages whose puts have landed. One whose puts have failed, fails too.
    #[inline(never)]
    pub(super) fn release_held(&mut self) -> u32 {
        let (state, mut count) = (&mut **self, 0);
        _ = state.worker.core.run(|engine| state.outgoing.drop_refused(engine));
        while let Some((Held { message, header, request, .. }, status)) = self.next_released() {
            count += 1;
            let state = &mut **self;
            let post = |engine: &mut Engine| {
                let posted = state.outgoing.post(engine, message, &header)?;
                Ok(engine.request_for(posted))
            };
            match if status == Status::OK {
                state.worker.core.enter(post).map_err(Status::from)
            } else {
                Err(status)
            } {
                Ok(id) => self.watch(id, request, message.token()),
                Err(status) => self.complete(request, status, NO_INFO),
            }
        }
        count
    }

    fn next_released(&mut self) -> Option<(Held, Status)> {
        let state = &mut **self;
        let mut engine = state.worker.core.lock();
        let (&peer, queue) =
            state.outgoing.held.iter_mut().find(|(_, queue)| !engine.is_pending(queue[0].flush))?;
        let held = queue.pop_front()?;
        if queue.is_empty() {
            state.outgoing.held.remove(&peer);
        }
        let (status, _) = outcome(&mut engine, held.flush);
        Some((held, status))
    }

    /// For a forced close.
    pub(super) fn cancel_held(&mut self, endpoint: EndpointId) {
        let queue = self.outgoing.held.remove(&endpoint.peer).unwrap_or_default();
        let (cancelled, rest): (VecDeque<_>, VecDeque<_>) =
            queue.into_iter().partition(|it| it.message.to == endpoint);
        self.outgoing.held.extend((!rest.is_empty()).then_some((endpoint.peer, rest)));
        for Held { flush, request, .. } in cancelled {
            self.worker.core.lock().requests().detach(flush);
            self.complete(request, Status::CANCELLED, NO_INFO);
        }
    }
}

pub(super) unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: u32,
    header: *const u8,
    header_len: usize,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> Pointer {
    let Some(id) = u16::try_from(id).ok().filter(|_| header_len <= MOST_HEADER) else {
        return invalid("an active message needs an id below 65536, and a header of at most 8 KiB")
            .pointer();
    };
    // SAFETY: UCP's headers ask for such a header and buffer. The header is copied before this returns.
    let (header, plain) = unsafe {
        let header = if header_len == 0 { &[] } else { slice::from_raw_parts(header, header_len) };
        (header, Data::plain(buffer, count, param))
    };
    let flags = u32::from(param.has_flag(UCP_AM_SEND_FLAG_REPLY)) * WANTS_REPLY;
    // The first step of any send, which is all that most short messages take.
    if let Some(payload) = plain
        && !(param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) || param.has_flag(UCP_AM_SEND_FLAG_RNDV))
        && payload.len() <= INLINE
        && let Some(mut worker) = endpoint.worker().enter_alone()
        && worker.outgoing.is_empty()
        && let message = (Message { to: endpoint.id, id, flags, payload })
        && worker
            .worker
            .core
            .try_enter(
                #[inline(always)]
                |engine| message.inject(engine, header),
            )
            .is_some()
    {
        return ptr::null_mut();
    }
    // SAFETY: as above.
    Status::or_request(|| unsafe { send(endpoint, (id, flags), header, buffer, count, param) })
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe fn send(
    endpoint: &Endpoint,
    (id, flags): (u16, u32),
    header: &[u8],
    buffer: Pointer,
    count: usize,
    param: Param,
) -> Answer<Pointer> {
    // SAFETY: the caller's promise.
    let Data { memory: payload, pieces } =
        unsafe { Data::new(buffer, count, param, Side::Source) }?;
    let is_long = payload.len() > INLINE && !param.has_flag(UCP_AM_SEND_FLAG_EAGER);
    let announces = is_long || param.has_flag(UCP_AM_SEND_FLAG_RNDV);
    let flags = flags | (u32::from(announces) * ANNOUNCES);
    let (message, peer) = (Message { to: endpoint.id, id, flags, payload }, endpoint.id.peer);

    let mut worker = endpoint.worker().enter();
    let state = &mut *worker;
    let posted = state.worker.core.enter(
        #[inline(always)]
        |engine| {
            let must_wait = engine.is_accessing(peer) || state.outgoing.holds_for(peer);
            if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
                && (peer != PeerId::OWN || announces)
                && engine.loss(peer).is_none()
            {
                engine.dial(peer);
                engine.confirm_accesses(peer);
                let whole = message.outbound(header, payload);
                let is_sent = !must_wait && !announces && engine.inject_active(whole);
                return is_sent
                    .then_some(Some(Posted::Done(whole.sent())))
                    .ok_or(Refusal::WouldBlock);
            }
            if must_wait {
                Ok(None)
            } else {
                state.outgoing.post(engine, message, header).map(Some)
            }
        },
    )?;
    if let Some(posted) = posted {
        return Ok(worker.sent(posted, message.token(), pieces, param));
    }
    let request = worker.start(param, Kind::Send, pieces);
    worker
        .hold(message, header, request)
        .map_err(|why| worker.withdraw(request, why.into(), NO_INFO))?;
    Ok(request.handle())
}
