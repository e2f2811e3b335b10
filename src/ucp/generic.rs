//! Generic datatypes, which the client packs with its own callbacks.

use std::ptr;

use super::{
    abi::*,
    status::{Status, fail},
};
use crate::engine::{Pack, Unpack};

/// The first room that is offered for an element which straddles the end of a piece.
const FIRST_SPILL: usize = 256;

/// Its address has room for the class in its lowest bits.
#[derive(Clone, Copy)]
#[repr(align(8))]
struct Datatype {
    ops: ucp_generic_dt_ops_t,
    context: Pointer,
}

fn datatype_at(datatype: u64) -> *mut Datatype {
    ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
}

/// One operation's use of a datatype.
pub(super) struct Generic {
    /// A copy, since the client may destroy the datatype before the operation ends.
    ops: ucp_generic_dt_ops_t,
    state: Pointer,
    len: usize,
    /// The bytes just before `packed` that no piece has had room for.
    spill: Vec<u8>,
    /// How far the client has packed.
    packed: usize,
    pub(super) status: Status,
}

impl Generic {
    /// # Safety
    /// The datatype is a generic one that exists, and the buffer and count suit it.
    pub(super) unsafe fn start(
        datatype: u64,
        buffer: Pointer,
        count: usize,
        is_source: bool,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let Datatype { ops, context } = *datatype_at(datatype);
            let state =
                (if is_source { ops.start_pack } else { ops.start_unpack })(context, buffer, count);
            Self {
                ops,
                state,
                len: (ops.packed_size)(state),
                spill: Vec::new(),
                packed: 0,
                status: Status::OK,
            }
        }
    }

    /// Has the client pack its next bytes, and says how many it did.
    fn pack_next(&mut self, room: &mut [u8]) -> usize {
        // SAFETY: the state is live, and the room is ours.
        let len =
            unsafe { (self.ops.pack)(self.state, self.packed, room.as_mut_ptr(), room.len()) };
        self.packed += len.min(room.len());
        len.min(room.len())
    }

    /// False if the client packs nothing, however much room it has.
    fn fill_spill(&mut self) -> bool {
        let (rest, mut room) = (self.len - self.packed, Vec::new());
        while room.len() < rest {
            room.resize((4 * room.len()).max(FIRST_SPILL).min(rest), 0);
            if let len @ 1.. = self.pack_next(&mut room) {
                room.truncate(len);
                self.spill = room;
                return true;
            }
        }
        false
    }
}

impl Pack for Generic {
    fn packed_len(&self) -> usize {
        self.len
    }

    /// The core wants each piece full, while a client may stop at the end of an element.
    fn pack(&mut self, offset: usize, mut room: &mut [u8]) {
        if offset != self.packed - self.spill.len() {
            (self.packed, self.spill) = (offset, Vec::new());
        }
        while !room.is_empty() {
            let mut len = self.spill.len().min(room.len());
            room[..len].copy_from_slice(self.spill.drain(..len).as_slice());
            if len == 0 {
                len = self.pack_next(room);
            }
            if len == 0 && !self.fill_spill() {
                self.status =
                    fail(UCS_ERR_IO_ERROR, "a datatype has packed less than its `packed_size`");
                return room.fill(0);
            }
            room = &mut room[len..];
        }
    }
}

impl Unpack for Generic {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        if self.status == Status::OK && !bytes.is_empty() {
            // SAFETY: the state is live, and the bytes are only read.
            self.status =
                unsafe { (self.ops.unpack)(self.state, offset, bytes.as_ptr(), bytes.len()) };
        }
    }
}

impl Drop for Generic {
    fn drop(&mut self) {
        // SAFETY: the state is live, and is not used again.
        unsafe { (self.ops.finish)(self.state) }
    }
}

pub(super) extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: Pointer,
    datatype: Out<'_, u64>,
) -> Status {
    let address = Box::into_raw(Box::new(Datatype { ops: *ops, context })).expose_provenance();
    datatype.write(address as u64 | UCP_DATATYPE_GENERIC);
    Status::OK
}

pub(super) unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: it came from `ucp_dt_create_generic`.
        drop(unsafe { Box::from_raw(datatype_at(datatype)) });
    }
}
