//! Streams. Their pieces are active messages, since a write must end without a read at the other end.

use std::{collections::VecDeque, ptr};

use super::{
    abi::*,
    active::IS_STREAM,
    data::{Data, Side, element_size},
    endpoint::{Endpoint, EndpointId},
    handler::Bytes,
    listener::MOST_FOR_STRANGERS,
    progress::Outbound,
    request::{Kind, NO_INFO, Request},
    status::Status,
    worker::{Entered, Worker},
};
use crate::{
    engine::{self, Memory, Posted},
    protocol::{INLINE, PeerId},
};

/// A piece's word tells it from the client's own messages to this id.
pub(super) const ID: u16 = u16::MAX;
/// A longer write is one message, which the receiver fetches whole.
const MOST_CUT: usize = 256 << 10;

const OVERHEAD: usize = 128;

/// Either bytes wait for a receive, or receives for bytes.
#[derive(Default)]
pub(super) struct Incoming {
    pieces: VecDeque<Bytes>,
    /// What all but the first of them take, with the overhead of each.
    piled: usize,
    receives: VecDeque<Receive>,
    /// It is among the worker's readable endpoints.
    is_listed: bool,
}

struct Receive {
    request: Request,
    memory: Memory,
    filled: usize,
    /// It may end once it has a multiple of this many bytes.
    unit: usize,
}

impl Receive {
    /// Takes what fits, and says how much. What would only begin an element is left, if the receive can end without it.
    fn fill(&mut self, bytes: &[u8]) -> usize {
        let end = self.memory.len().min(self.filled + bytes.len());
        let len = Some(end - end % self.unit).filter(|&whole| whole > self.filled).unwrap_or(end)
            - self.filled;
        self.memory.write(self.filled, &bytes[..len]);
        self.filled += len;
        len
    }

    fn may_end(&self) -> bool {
        self.filled == self.memory.len()
            || (self.filled != 0 && self.filled.is_multiple_of(self.unit))
    }
}

impl Incoming {
    pub(super) fn has_bytes(&self) -> bool {
        !self.pieces.is_empty()
    }

    fn pop(&mut self) -> Option<Bytes> {
        let next = self.pieces.get(1).map_or(0, |next| next.range.len() + OVERHEAD);
        self.piled = self.piled.saturating_sub(next);
        self.pieces.pop_front()
    }

    fn read(&mut self, receive: &mut Receive) {
        while let Some(piece) = self.pieces.front_mut() {
            piece.range.start += receive.fill(piece.get());
            if piece.range.is_empty() {
                self.pop();
            } else if receive.may_end() {
                break;
            }
            // The next piece may not hold the rest of an element.
            if receive.may_end() && (receive.unit != 1 || receive.filled == receive.memory.len()) {
                break;
            }
        }
    }
}

fn length(length: usize) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t { length, ..NO_INFO }
}

impl Entered<'_> {
    /// Takes a piece, which is `landed` or else `in_lane`. Says whether it has ended the last receive that was waiting.
    #[inline(never)]
    pub(super) fn feed_stream(
        &mut self,
        id: EndpointId,
        in_lane: &[u8],
        landed: Option<Bytes>,
    ) -> bool {
        let id = self.believed(id);
        if self.endpoints.was_made(id) && !self.endpoints.all.contains_key(&id) {
            return false;
        }
        let (bytes, stream) =
            (landed.as_ref().map_or(in_lane, Bytes::get), &mut self.endpoint(id).stream);
        let (mut used, mut ended) = (0, 0);
        while let Some(receive) = stream.receives.get_mut(ended).filter(|_| used < bytes.len()) {
            used += receive.fill(&bytes[used..]);
            ended += usize::from(receive.may_end());
        }
        if used < bytes.len() {
            stream.piled =
                if stream.pieces.is_empty() { 0 } else { stream.piled + bytes.len() + OVERHEAD };
            let rest = landed.map(|mut it| (it.range.start += used, it).1);
            stream.pieces.push_back(rest.unwrap_or_else(|| Bytes::copy_of(&in_lane[used..], 1)));
        }
        // The piece is dealt with first, since a callback may read, or close the endpoint.
        let ended = Vec::from_iter(stream.receives.drain(..ended));
        let (has_bytes, piled) = (stream.has_bytes(), stream.piled);
        let was_last = !ended.is_empty() && stream.receives.is_empty();
        if has_bytes && self.endpoints.was_made(id) {
            self.note_readable(id);
        }
        if has_bytes && piled > MOST_FOR_STRANGERS && self.worker.core.lock().is_untrusted(id.peer)
        {
            self.turn_out(id.peer);
        }
        ended.into_iter().for_each(|it| self.complete(it.request, Status::OK, length(it.filled)));
        was_last
    }

    pub(super) fn note_readable(&mut self, id: EndpointId) {
        if !std::mem::replace(&mut self.endpoint(id).stream.is_listed, true) {
            self.endpoints.readable.push_back(id);
        }
    }

    pub(super) fn end_stream_receives(&mut self, id: EndpointId, status: Status) {
        let receives =
            self.endpoints.all.get_mut(&id).map(|it| std::mem::take(&mut it.stream.receives));
        receives
            .into_iter()
            .flatten()
            .for_each(|it| self.complete(it.request, status, length(it.filled)));
    }

    /// What a call returns whose receive of `len` bytes has ended.
    pub(super) fn received_at_once(
        &mut self,
        request: Request,
        status: Status,
        len: usize,
        param: Param,
    ) -> Pointer {
        if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            self.complete(request, status, length(len));
            return request.handle();
        }
        if let Some(room) = param.recv_info().get() {
            // SAFETY: UCP's headers ask for room for it.
            unsafe { room.cast::<usize>().write(len) };
        }
        self.withdraw(request, status, length(len)).pointer()
    }
}

pub(super) unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> Pointer {
    Status::or_request(|| {
        // SAFETY: UCP's headers ask for such a buffer.
        let Data { memory, pieces } = unsafe { Data::new(buffer, count, param, Side::Source) }?;
        let (mut worker, to) = (endpoint.worker().enter(), endpoint.id);
        let piece = |memory| {
            engine::Outbound::request(to.peer, ID, &[], memory).with_word(IS_STREAM | to.number)
        };
        let is_forced = param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && to.peer != PeerId::OWN;
        let posted = worker.worker.core.enter(|engine| {
            // A piece that fits a frame goes from the lane straight into a receive.
            let mut rest = memory;
            while let Some((first, later)) =
                rest.split_at(INLINE).filter(|_| !is_forced && memory.len() <= MOST_CUT)
                && engine.inject_active(piece(first))
            {
                rest = later;
            }
            if rest.len() == 0 || engine.inject_active(piece(rest)) {
                return Ok(Posted::Done(piece(memory).sent()));
            }
            engine.dial(to.peer);
            if is_forced && engine.loss(to.peer).is_none() {
                return Err(engine::Refusal::WouldBlock);
            }
            engine.queue_active(piece(rest), false).map(Posted::Pending)
        })?;
        Ok(worker.sent(posted, Outbound::new(to, true), pieces, param))
    })
}

pub(super) unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    len: Out<'_, usize>,
    param: Param,
) -> Pointer {
    Status::or_request(|| {
        // SAFETY: UCP's headers ask for such a buffer.
        let Data { memory, pieces } = unsafe { Data::new(buffer, count, param, Side::Target) }?;
        let unit = match param.has_flag(UCP_STREAM_RECV_FLAG_WAITALL) {
            true => memory.len(),
            false => element_size(param.datatype_or_bytes()).unwrap_or(1),
        };
        let (mut worker, id) = (endpoint.worker().enter(), endpoint.id);
        let request = worker.start(param, Kind::Length, pieces);
        let mut receive = Receive { request, memory, filled: 0, unit: unit.max(1) };
        let entry = worker.endpoint(id);
        let at_hand = || entry.stream.pieces.iter().map(|piece| piece.range.len()).sum::<usize>();
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && at_hand() < unit {
            return Err(worker.withdraw(request, Status::NO_RESOURCE, NO_INFO));
        }
        entry.stream.read(&mut receive);
        if let Some(status) = receive.may_end().then_some(Status::OK).or(entry.failure) {
            len.write(receive.filled);
            return Ok(worker.received_at_once(request, status, receive.filled, param));
        }
        entry.stream.receives.push_back(receive);
        // Only an open link can tell us that the peer has died.
        _ = worker.run(|engine| engine.dial(id.peer));
        Ok(request.handle())
    })
}

pub(super) extern "C" fn ucp_stream_recv_data_nb(
    endpoint: &Endpoint,
    len: Out<'_, usize>,
) -> Pointer {
    let mut worker = endpoint.worker().enter();
    let entry = worker.endpoint(endpoint.id);
    let Some(piece) = entry.stream.pop() else {
        return entry.failure.map_or(ptr::null_mut(), Status::pointer);
    };
    len.write(piece.range.len());
    worker.handlers.lend(piece).cast_mut().cast()
}

pub(super) extern "C" fn ucp_stream_data_release(endpoint: &Endpoint, data: Pointer) {
    endpoint.worker().enter().release(data.addr(), Status::OK);
}

pub(super) unsafe extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    found: *mut ucp_stream_poll_ep_t,
    most: usize,
    _flags: u32,
) -> isize {
    let (mut worker, mut count) = (worker.enter(), 0);
    while count < most
        && let Some(id) = worker.endpoints.readable.pop_front()
    {
        let Some(entry) = worker.endpoints.all.get_mut(&id) else { continue };
        entry.stream.is_listed = false;
        if entry.stream.has_bytes() {
            let ready = ucp_stream_poll_ep_t {
                ep: entry.handle(),
                user_data: entry.user_data,
                flags: 0,
                reserved: Default::default(),
            };
            // SAFETY: UCP's headers ask for room for `most`.
            unsafe { found.add(count).write(ready) };
            count += 1;
        }
    }
    count as isize
}
