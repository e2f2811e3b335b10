//! Receiving active messages: running the client's handlers, and the data that they keep.

use std::{mem::transmute, ops::Range, ptr};

use rustc_hash::FxHashMap;

use super::{
    abi::*,
    active::{ANNOUNCES, BODIES, IS_STREAM, WANTS_REPLY},
    data::{Data, Side},
    endpoint::{EndpointId, NUMBERS},
    listener::MOST_FOR_STRANGERS,
    request::{Kind, NO_INFO},
    status::{Answer, Status, invalid, warn},
    worker::{Entered, Worker},
};
use crate::{
    engine::{ActiveEvent, Engine, InLane, Landed, Memory, Room},
    protocol::{Nack, Pattern, PeerId},
};

/// The most messages that are looked at before the first is handled.
const RUN: usize = 32;

type Function = unsafe extern "C" fn(
    Pointer,
    *const u8,
    usize,
    *const u8,
    usize,
    &ucp_am_recv_param_t,
) -> Status;
/// From before there were headers and rendezvous.
type OlderFunction = unsafe extern "C" fn(Pointer, *const u8, usize, Pointer, u32) -> Status;

#[derive(Clone, Copy)]
pub(super) struct Handler {
    pub(super) function: unsafe extern "C" fn(),
    pub(super) arg: Pointer,
    pub(super) flags: u32,
    pub(super) is_older: bool,
}

/// Bytes that stay where they are.
pub(super) struct Bytes {
    room: Box<dyn Room>,
    pub(super) range: Range<usize>,
}

impl Bytes {
    /// Even an empty copy has an address of its own.
    pub(super) fn copy_of(bytes: &[u8], alignment: usize) -> Self {
        let mut room: Vec<u8> = Vec::with_capacity(bytes.len() + alignment);
        let start = room.as_ptr().addr().wrapping_neg() % alignment;
        room.resize(start, 0);
        room.extend_from_slice(bytes);
        Self { room: Box::new(room), range: start..start + bytes.len() }
    }

    pub(super) fn get(&self) -> &[u8] {
        &self.room[self.range.clone()]
    }
}

impl From<Landed> for Bytes {
    fn from((room, len): Landed) -> Self {
        Self { room, range: 0..len }
    }
}

/// What the client may keep, and later names by its address.
enum Descriptor {
    Bytes(Bytes),
    /// The data that an announcement was for, and its length.
    Announced(Box<(Pattern, usize)>),
}

pub(super) struct Handlers {
    by_id: Vec<Option<Handler>>,
    descriptors: FxHashMap<usize, Descriptor>,
    alignment: usize,
    has_streams: bool,
}

impl Handlers {
    pub(super) fn new(alignment: usize, has_streams: bool) -> Self {
        Self { by_id: Vec::new(), descriptors: FxHashMap::default(), alignment, has_streams }
    }

    #[inline(always)]
    pub(super) fn any(&self) -> bool {
        self.has_streams || !self.by_id.is_empty()
    }

    /// Keeps `bytes` until the client releases the address that this returns.
    pub(super) fn lend(&mut self, bytes: Bytes) -> *const u8 {
        let start = bytes.get().as_ptr();
        self.descriptors.insert(start.addr(), Descriptor::Bytes(bytes));
        start
    }
}

impl Entered<'_> {
    pub(super) fn set_handler(&mut self, id: u16, handler: Option<Handler>) -> Answer {
        let by_id = &mut self.handlers.by_id;
        by_id.resize(by_id.len().max(usize::from(id) + 1), None);
        by_id[usize::from(id)] = handler;
        self.run(|engine| engine.note_handler(id, handler.is_some()))
    }

    /// Works off the active messages that the last poll has found, and says how many there were.
    #[inline(never)]
    pub(super) fn run_handlers(&mut self) -> u32 {
        let mut count = 0;
        while let Some(Some(message)) = self.worker.core.enter_again(
            #[inline(always)]
            |it| it.next_active_in_lane(),
        ) {
            count += 1;
            let awaits_receive = self.handle_in_lane(&message);
            let mut engine = self.worker.core.lock();
            engine.end_active(message.source, message.id, Ok(()));
            if awaits_receive {
                engine.end_active_turn(message.source);
            }
            if !engine.has_active() {
                return count;
            }
            drop(engine);
            while let handled @ 1.. = self.handle_run() {
                count += handled as u32;
            }
        }
        count + self.run_queued()
    }

    /// Handles the short messages that follow in the same lane.
    #[inline(never)]
    fn handle_run(&mut self) -> usize {
        let mut run = [InLane::NONE; RUN];
        let count =
            self.worker.core.enter_again(|engine| engine.begin_active_run(&mut run)).unwrap_or(0);
        let mut handled = 0;
        while handled < count && (handled == 0 || self.worker.core.lock().may_go_on_in_run()) {
            self.handle_in_lane(&run[handled]);
            handled += 1;
        }
        self.worker.core.enter_again(|engine| engine.end_active_run(&run[..handled], Ok(())));
        handled
    }

    /// Says whether a stream's next receive is probably on its way. A piece that waits for that in the lane is copied
    /// once instead of twice.
    #[inline(always)]
    fn handle_in_lane(&mut self, &InLane { source, id, word, bytes, header_len }: &InLane) -> bool {
        // SAFETY: the core keeps the bytes until it is answered.
        let (payload, header) = unsafe { &*bytes }.split_at(bytes.len() - header_len);
        self.handle_message((source, id, word), header, payload, None)
    }

    #[inline(never)]
    fn run_queued(&mut self) -> u32 {
        let mut count = 0;
        while self.worker.core.lock().has_active()
            && let Ok(Some(event)) = self.run(Engine::next_queued_active)
        {
            count += 1;
            match event {
                ActiveEvent::Landed { source, id, word, header, payload } => {
                    self.handle_message((source, id, word), &header, &[], Some(payload.into()));
                    self.worker.core.enter_again(|engine| engine.end_active(source, id, Ok(())));
                }
                ActiveEvent::NeedsRoom { source, len, .. }
                    if len > MOST_FOR_STRANGERS && self.worker.core.lock().is_untrusted(source) =>
                {
                    self.worker.core.enter_again(|engine| engine.land_active(Err(Nack::NoRoom)));
                    self.turn_out(source);
                }
                ActiveEvent::NeedsRoom { len, is_stored, .. } => {
                    let room = (!is_stored).then(|| {
                        let mut room =
                            self.worker.landing_room(len).unwrap_or_else(|| Box::new(vec![0; len]));
                        // SAFETY: a room's bytes do not move, and the core keeps it until they have landed.
                        let memory = unsafe { Memory::new(&raw mut room[..len]) };
                        (room, memory)
                    });
                    self.worker.core.enter_again(|engine| engine.land_active(Ok(room)));
                }
            }
        }
        count
    }

    /// The payload is `landed`, or else `in_lane`.
    #[inline(always)]
    fn handle_message(
        &mut self,
        (peer, id, word): (PeerId, u16, u32),
        header: &[u8],
        in_lane: &[u8],
        landed: Option<Bytes>,
    ) -> bool {
        let from = EndpointId { peer, number: word % NUMBERS };
        if word & IS_STREAM != 0 {
            return self.feed_stream(from, in_lane, landed);
        }
        let handler = self.handlers.by_id.get(usize::from(id)).copied().flatten();
        let is_aligned = in_lane.as_ptr().addr() & (self.handlers.alignment - 1) == 0;
        match handler.filter(|it| it.flags & UCP_AM_FLAG_PERSISTENT_DATA == 0) {
            Some(handler) if word & ANNOUNCES == 0 && landed.is_none() && is_aligned => {
                self.call(handler, (from, word), header, in_lane, 0);
            }
            _ => self.handle_with_descriptor(handler, (from, id, word), header, in_lane, landed),
        }
        false
    }

    #[inline(never)]
    fn handle_with_descriptor(
        &mut self,
        handler: Option<Handler>,
        (from, id, word): (EndpointId, u16, u32),
        header: &[u8],
        in_lane: &[u8],
        landed: Option<Bytes>,
    ) {
        let (payload, alignment) =
            (landed.as_ref().map_or(in_lane, Bytes::get), self.handlers.alignment);
        let announced = bytemuck::try_pod_read_unaligned::<[u64; 2]>(payload)
            .ok()
            .filter(|_| word & ANNOUNCES != 0);
        let (start, len, flag) = if let Some([len, tag]) = announced {
            let body = Box::new((
                Pattern { source: from.peer.into(), context: BODIES, tag, mask: u64::MAX },
                len as usize,
            ));
            let start: *const u8 = ptr::from_ref(&*body).cast();
            self.handlers.descriptors.insert(start.addr(), Descriptor::Announced(body));
            (start, len as usize, UCP_AM_RECV_ATTR_FLAG_RNDV)
        } else {
            let (len, fits) =
                (payload.len(), !payload.is_empty() && payload.as_ptr().addr() % alignment == 0);
            let copy = (landed.is_none() || !fits).then(|| Bytes::copy_of(payload, alignment));
            let bytes = copy.or(landed).expect("there is one or the other");
            (self.handlers.lend(bytes), len, UCP_AM_RECV_ATTR_FLAG_DATA)
        };
        let status = match handler.filter(|it| !it.is_older || announced.is_none()) {
            Some(handler) => self.call(
                handler,
                (from, word),
                header,
                ptr::slice_from_raw_parts(start, len),
                flag,
            ),
            None => {
                warn(format_args!(
                    "an active message for id {id} is dropped: set its handler with ucp_worker_set_am_recv_handler"
                ));
                Status::OK
            }
        };
        if status != Status::IN_PROGRESS {
            self.release(start.addr(), status);
        }
    }

    #[inline(always)]
    fn call(
        &mut self,
        handler: Handler,
        (from, word): (EndpointId, u32),
        header: &[u8],
        data: *const [u8],
        flag: u64,
    ) -> Status {
        let param = match word & WANTS_REPLY {
            0 => ucp_am_recv_param_t { recv_attr: flag, reply_ep: ptr::null_mut() },
            _ => ucp_am_recv_param_t {
                recv_attr: flag | UCP_AM_RECV_ATTR_FIELD_REPLY_EP,
                reply_ep: self.endpoint(from).handle(),
            },
        };
        let Handler { function, arg, is_older, .. } = handler;
        // SAFETY: the call that was given the function has set `is_older`. Nothing of the worker's is borrowed.
        unsafe {
            if is_older {
                let flags = if flag == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
                transmute::<unsafe extern "C" fn(), OlderFunction>(function)(
                    arg,
                    data.cast(),
                    data.len(),
                    param.reply_ep,
                    flags,
                )
            } else {
                transmute::<unsafe extern "C" fn(), Function>(function)(
                    arg,
                    header.as_ptr(),
                    header.len(),
                    data.cast(),
                    data.len(),
                    &param,
                )
            }
        }
    }

    /// Frees a descriptor, unless the client has. The send of data that was only announced ends with `status`.
    pub(super) fn release(&mut self, address: usize, status: Status) {
        let state = &mut **self;
        if let Some(Descriptor::Announced(body)) = state.handlers.descriptors.remove(&address) {
            _ = state.worker.core.run(|engine| state.outgoing.drop_data(engine, body.0, status));
        }
    }
}

pub(super) extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    param: Fields<ucp_am_handler_param_t>,
) -> Status {
    Status::of(|| {
        let given = param.id().get().and_then(|id| u16::try_from(id).ok()).zip(param.cb().get());
        let (id, function) =
            given.ok_or_else(|| invalid("a handler needs a callback, and an id below 65536"))?;
        let (arg, flags) =
            (param.arg().get().unwrap_or_default(), param.flags().get().unwrap_or(0));
        worker.enter().set_handler(
            id,
            function.map(|function| Handler { function, arg, flags, is_older: false }),
        )
    })
}

pub(super) extern "C" fn ucp_am_data_release(worker: &Worker, data: Pointer) {
    worker.enter().release(data.addr(), Status::OK);
}

pub(super) unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    descriptor: Pointer,
    buffer: Pointer,
    count: usize,
    param: Param,
) -> Pointer {
    Status::or_request(|| {
        // SAFETY: UCP's headers ask for such a buffer.
        let (data, mut worker) =
            (unsafe { Data::new(buffer, count, param, Side::Target) }, worker.enter());
        let Data { memory, pieces } =
            data.inspect_err(|&status| worker.release(descriptor.addr(), status))?;
        let descriptor = worker.handlers.descriptors.remove(&descriptor.addr());
        let descriptor = descriptor.ok_or_else(|| {
            invalid("ucp_am_recv_data_nbx needs data that came with the flag RNDV or DATA, and has not been received")
        })?;
        let request = worker.start(param, Kind::Length, pieces);
        match descriptor {
            // It always gets a request, and ends later: MPICH copes with nothing else.
            Descriptor::Announced(body) => {
                let posted = worker.worker.core.enter(|engine| {
                    let posted = engine.receive(body.0, memory)?;
                    let id = engine.request_for(posted);
                    engine.requests().watch(id, request.token(0));
                    Ok(())
                });
                posted.map_err(|why| worker.withdraw(request, why.into(), NO_INFO))?;
                Ok(request.handle())
            }
            Descriptor::Bytes(bytes) => {
                let (bytes, fits) = (bytes.get(), bytes.range.len() <= memory.len());
                memory.write(0, &bytes[..bytes.len().min(memory.len())]);
                let status = if fits { Status::OK } else { Status(UCS_ERR_MESSAGE_TRUNCATED) };
                Ok(worker.received_at_once(request, status, bytes.len(), param))
            }
        }
    })
}
