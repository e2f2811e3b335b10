//! Puts, gets and atomics.

use std::ptr;

use super::{
    abi::*,
    data::{Data, Side, element_size},
    endpoint::{Endpoint, EndpointId},
    gpu::{self, Owner},
    key::RemoteKey,
    progress::{Outbound, force},
    request::{Kind, NO_INFO, Request},
    status::{Answer, Status, invalid, unsupported},
    worker::Entered,
};
use crate::{
    Error, WindowError,
    engine::{
        Engine, Memory, Posted, RawSlice, RequestId,
        rma::{Order, Remote},
    },
    protocol::{
        PeerId,
        rma::{Operator, Update, Width},
    },
};

/// Memory that the core cannot touch is staged in pieces of this length.
const PIECE: usize = 1 << 20;

/// What is left to do when a part of an access has ended.
enum Part {
    /// An atomic's old value goes to this address.
    Fetch(usize, Width),
    /// The bytes of a piece. A get's then go to this offset in the client's memory.
    Piece(Vec<u8>, Option<(Memory, usize)>),
}

/// # Safety
/// There is room for a word at `to`.
#[inline(always)]
unsafe fn write_word(to: *mut u8, width: Width, value: u64) {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            Width::Four => to.cast::<u32>().write_unaligned(value as u32),
            Width::Eight => to.cast::<u64>().write_unaligned(value),
        }
    }
}

/// # Safety
/// There is a word at `from`.
#[inline(always)]
unsafe fn read_word(from: *const u8, width: Width) -> u64 {
    // SAFETY: the caller's promise.
    unsafe {
        match width {
            Width::Four => from.cast::<u32>().read_unaligned().into(),
            Width::Eight => from.cast::<u64>().read_unaligned(),
        }
    }
}

/// The offset of an address in a key's window. One before the window is far past its end.
#[inline(always)]
fn offset_in(key: &RemoteKey, address: u64) -> usize {
    address.wrapping_sub(key.remote.layout.address) as usize
}

/// A client may use one key with the endpoints to several workers of its owner's context.
#[inline(always)]
fn access(
    engine: &mut Engine,
    to: EndpointId,
    key: &RemoteKey,
    order: Order,
    param: Param,
) -> Answer<Posted> {
    let other;
    let remote = if key.remote.peer == to.peer {
        &key.remote
    } else {
        other = Remote::new(to.peer, key.remote.layout);
        &other
    };
    match engine.access(remote, order) {
        Posted::Pending(id) if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) => end_now(engine, id),
        posted => Ok(posted),
    }
}

#[cold]
fn end_now(engine: &mut Engine, id: RequestId) -> Answer<Posted> {
    force(engine, id);
    if engine.was_cancelled(id) {
        engine.requests().detach(id);
        return Err(Status::NO_RESOURCE);
    }
    Ok(Posted::Pending(id))
}

impl Entered<'_> {
    fn add_part(
        &mut self,
        posted: Posted,
        part: Part,
        request: Request,
        to: EndpointId,
    ) -> RequestId {
        let mut engine = self.worker.core.lock();
        let id = engine.request_for(posted);
        engine.requests().keep(id, Box::new(part));
        drop(engine);
        request.header().parts.update(|parts| parts + 1);
        self.watch(id, request, Outbound::new(to, true));
        id
    }

    /// The first failure of a part is kept in the place of the tag.
    #[inline(never)]
    pub(super) fn complete_access(&mut self, id: RequestId, request: Request, peer: PeerId) {
        let mut engine = self.worker.core.lock();
        let part = engine.requests().take_kept(id).and_then(|kept| kept.downcast().ok());
        let outcome = engine.collect(id).map_err(Status::from);
        drop(engine);
        match (outcome, part.map(|part| *part)) {
            // SAFETY: the client has left its reply buffer to the request.
            (Ok(old), Some(Part::Fetch(to, width))) => unsafe {
                write_word(ptr::with_exposed_provenance_mut(to), width, old.data)
            },
            (Ok(_), Some(Part::Piece(bytes, Some((memory, offset))))) => {
                memory.write(offset, &bytes)
            }
            _ => {}
        }
        let header = request.header();
        let status =
            Status(header.info.get().sender_tag as i8).and(Status::of(|| outcome.map(drop)));
        header.info.set(ucp_tag_recv_info_t { sender_tag: status.0 as u64, length: 0 });
        header.parts.update(|parts| parts - 1);
        if header.parts.get() == 0 {
            self.note_unseen(request, peer, status);
            self.complete(request, status, NO_INFO);
        }
    }

    /// Each piece is waited for before the next is staged, so that there is no whole copy, and a fence covers all.
    #[inline(never)]
    fn copy_in_pieces(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        start: usize,
        data: Data,
        side: Side,
        param: Param,
    ) -> Answer<Pointer> {
        let (Data { memory, pieces }, remote) = (data, Remote::new(to.peer, key.remote.layout));
        if start.checked_add(memory.len()).is_none_or(|end| end as u64 > remote.layout.len) {
            return Err(Error::from(WindowError::OutOfBounds).into());
        } else if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return Err(Status::NO_RESOURCE);
        }
        self.run(|_| ())?;
        let request = self.start(param, Kind::Send, pieces);
        for offset in (0..memory.len()).step_by(PIECE) {
            let mut bytes = vec![0; PIECE.min(memory.len() - offset)];
            if side == Side::Source {
                memory.read(offset, &mut bytes);
            }
            // SAFETY: the part keeps the bytes, which do not move, until the access has ended.
            let piece = unsafe { RawSlice::new(&raw mut bytes[..]) };
            let order = if side == Side::Source {
                Order::put(start + offset, piece, None)
            } else {
                Order::get(start + offset, piece)
            };
            let mut engine = self.worker.core.lock();
            let posted = engine.access(&remote, order);
            let id = engine.request_for(posted);
            // In a handler nothing can be waited for, and the pieces add up.
            let is_last = offset + PIECE >= memory.len();
            if !is_last
                && engine.wait_without_handlers(|it| !it.is_pending(id)).is_ok()
                && engine.take_done(id, drop).is_some()
            {
                drop(engine);
                if side == Side::Target {
                    memory.write(offset, &bytes);
                }
                continue;
            }
            drop(engine);
            self.add_part(
                Posted::Pending(id),
                Part::Piece(bytes, (side == Side::Target).then_some((memory, offset))),
                request,
                to,
            );
        }
        Ok(request.handle())
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn copy(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    (address, key): (u64, Option<&RemoteKey>),
    param: Param,
    side: Side,
) -> Pointer {
    // SAFETY: the caller's promise.
    unsafe {
        Data::with(
            buffer,
            count,
            param,
            side,
            #[inline(always)]
            move |data| {
                Status::or_request(
                    #[inline(always)]
                    || copy_data(endpoint, data?, (address, key), param, side),
                )
            },
        )
    }
}

#[inline(always)]
fn copy_data(
    endpoint: &Endpoint,
    data: Data,
    (address, key): (u64, Option<&RemoteKey>),
    param: Param,
    side: Side,
) -> Answer<Pointer> {
    if data.memory.len() == 0 {
        return Ok(ptr::null_mut());
    }
    let key = key.ok_or_else(|| invalid("a put or a get needs a remote key"))?;
    let (mut worker, to, offset) =
        (endpoint.worker().enter(), endpoint.id, offset_in(key, address));
    let Some(&bytes) = data.memory.contiguous() else {
        return worker.copy_in_pieces(to, key, offset, data, side, param);
    };
    let order = if side == Side::Source {
        Order::put(offset, bytes, None)
    } else {
        Order::get(offset, bytes)
    };
    let posted = worker.run(
        #[inline(always)]
        |engine| access(engine, to, key, order, param),
    )??;
    Ok(worker.sent(posted, Outbound::new(to, true), data.pieces, param))
}

pub(super) unsafe extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Pointer {
    // SAFETY: UCP's headers ask for such a buffer.
    unsafe { copy(endpoint, buffer, count, (address, key), param, Side::Source) }
}

pub(super) unsafe extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    buffer: Pointer,
    count: usize,
    address: u64,
    key: Option<&RemoteKey>,
    param: Param,
) -> Pointer {
    // SAFETY: UCP's headers ask for such a buffer.
    unsafe { copy(endpoint, buffer, count, (address, key), param, Side::Target) }
}

/// For a compare-and-swap, `buffer` has the value to compare with, and the reply buffer the new one.
pub(super) unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    operation: u32,
    buffer: *const u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    param: Param,
) -> Pointer {
    Status::or_request(
        #[inline(always)]
        || {
            let width = match element_size(param.datatype_or_bytes()) {
                Some(4) if count == 1 => Width::Four,
                Some(8) if count == 1 => Width::Eight,
                _ => return Err(invalid("an atomic needs one contiguous item of 4 or 8 bytes")),
            };
            let reply = param.reply_buffer().get();
            let is_on_gpu = |address: *const u8| Owner::of(address).is_some();
            if key.is_gpu
                || (gpu::may_be_loaded()
                    && (is_on_gpu(buffer) || reply.is_some_and(|it| is_on_gpu(it))))
            {
                return Err(unsupported(
                    "an atomic on GPU memory",
                    "keep the word, the operand and the result on the host",
                ));
            }
            // SAFETY: UCP's headers ask for a word in each.
            let (given, new) =
                unsafe { (read_word(buffer, width), || reply.map(|it| read_word(it, width))) };
            let (operator, operand) = match operation {
                UCP_ATOMIC_OP_ADD => (Operator::Add, Some(given)),
                UCP_ATOMIC_OP_AND => (Operator::And, Some(given)),
                UCP_ATOMIC_OP_OR => (Operator::Or, Some(given)),
                UCP_ATOMIC_OP_XOR => (Operator::Xor, Some(given)),
                UCP_ATOMIC_OP_SWAP => (Operator::Swap, Some(given)),
                UCP_ATOMIC_OP_CSWAP => (Operator::CompareSwap, new()),
                _ => (Operator::Add, None),
            };
            let operand = operand.ok_or_else(|| {
                invalid("the atomic is unknown, or is a compare-and-swap with no reply buffer")
            })?;
            let expected = if operator == Operator::CompareSwap { given } else { 0 };
            let (update, offset) =
                (Update { operator, width, operand, expected }, offset_in(key, address));
            let order = if reply.is_some() {
                Order::fetch(offset, update)
            } else {
                Order::atomic(offset, update)
            };

            let (mut worker, to) = (endpoint.worker().enter(), endpoint.id);
            let (posted, old) = worker.run(
                #[inline(always)]
                |engine| {
                    let posted = access(engine, to, key, order, param)?;
                    Ok::<_, Status>((
                        posted,
                        match posted {
                            _ if reply.is_none() || param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => None,
                            Posted::Done(message) => Some(message.label.data),
                            Posted::Pending(id) => engine.take_done(id, |status| status.data),
                        },
                    ))
                },
            )??;
            Ok(match (reply, old) {
                (None, _) => {
                    worker.sent(posted, Outbound::new(to, true), Default::default(), param)
                }
                (Some(reply), Some(old)) => {
                    // SAFETY: as above.
                    unsafe { write_word(reply, width, old) };
                    ptr::null_mut()
                }
                (Some(reply), None) => {
                    let request = worker.start(param, Kind::Send, Default::default());
                    worker.add_part(
                        posted,
                        Part::Fetch(reply.expose_provenance(), width),
                        request,
                        to,
                    );
                    request.handle()
                }
            })
        },
    )
}
