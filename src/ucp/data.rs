//! An operation's buffer, count and datatype, as the core's [`Memory`].

use std::{
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    slice,
};

use super::{
    abi::*,
    generic::Generic,
    gpu::{self, Buffers, Owner, Staging},
    status::{Answer, Status, invalid, unsupported},
};
use crate::{
    List,
    engine::{Memory, Pack, Unpack},
};

pub(super) const BYTES: u64 = 1 << UCP_DATATYPE_SHIFT;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Source,
    Target,
}

pub(super) struct Data {
    pub(super) memory: Memory,
    pub(super) pieces: Pieces,
}

/// What packs memory that is not contiguous on the host, if anything. The core points into it, so it is not a `Box`.
#[derive(Default)]
pub(super) struct Pieces(Option<NonNull<Packer>>);

enum Packer {
    List(List<Vec<Part>>),
    Generic(Generic),
    Gpu(Staging),
}

struct Part(ucp_dt_iov_t);

impl Deref for Part {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the promise of `Data::new`'s caller. No part is empty, and so none is null.
        unsafe { slice::from_raw_parts(self.0.buffer, self.0.length) }
    }
}

impl DerefMut for Part {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`. Only a target is written.
        unsafe { slice::from_raw_parts_mut(self.0.buffer, self.0.length) }
    }
}

impl Param {
    #[inline(always)]
    pub(super) fn datatype_or_bytes(self) -> u64 {
        self.datatype().get().unwrap_or(BYTES)
    }

    /// Whether the call has this flag of its own.
    #[inline(always)]
    pub(super) fn has_flag(self, flag: u32) -> bool {
        self.flags().get().is_some_and(|flags| flags & flag != 0)
    }
}

/// The size of a contiguous datatype's element.
#[inline(always)]
pub(super) fn element_size(datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

impl Data {
    /// # Safety
    /// The buffer holds `count` of the datatype, and is left to the operation until that ends.
    #[inline(always)]
    pub(super) unsafe fn new(
        buffer: Pointer,
        count: usize,
        param: Param,
        side: Side,
    ) -> Answer<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            match Self::plain(buffer, count, param) {
                Some(memory) => Ok(memory.into()),
                None => Self::any(buffer, count, param, side),
            }
        }
    }

    /// The same for the calls that are made most. `call` is compiled apart for plain memory, which then stays in
    /// registers. A copy of it on the stack would have to wait for the last message's stores to reach the ring.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub(super) unsafe fn with(
        buffer: Pointer,
        count: usize,
        param: Param,
        side: Side,
        call: impl FnOnce(Answer<Self>) -> Pointer,
    ) -> Pointer {
        #[inline(never)]
        fn apart(call: impl FnOnce() -> Pointer) -> Pointer {
            call()
        }
        // SAFETY: the caller's promise.
        unsafe {
            match Self::plain(buffer, count, param) {
                Some(memory) => call(Ok(memory.into())),
                None => apart(move || call(Self::any(buffer, count, param, side))),
            }
        }
    }

    /// The same, if it is plain at a glance that the bytes are contiguous and on the host.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(always)]
    pub(super) unsafe fn plain(buffer: Pointer, count: usize, param: Param) -> Option<Memory> {
        let len = element_size(param.datatype_or_bytes())?.checked_mul(count)?;
        // SAFETY: the caller's promise.
        (!gpu::may_be_loaded())
            .then(|| unsafe { Memory::new(ptr::slice_from_raw_parts(buffer.cast(), len)) })
    }

    /// # Safety
    /// As for [`new`](Self::new).
    #[inline(never)]
    unsafe fn any(buffer: Pointer, count: usize, param: Param, side: Side) -> Answer<Self> {
        let datatype = param.datatype_or_bytes();
        let whole;
        let parts = match (datatype & UCP_DATATYPE_CLASS_MASK, element_size(datatype)) {
            (_, Some(size)) => {
                let length = size
                    .checked_mul(count)
                    .ok_or_else(|| invalid("a buffer's count is too great"))?;
                whole = [ucp_dt_iov_t { buffer: buffer.cast(), length }];
                &whole[..]
            }
            (UCP_DATATYPE_IOV, _) if count == 0 => &[],
            // SAFETY: the caller's promise.
            (UCP_DATATYPE_IOV, _) => unsafe { slice::from_raw_parts(buffer.cast(), count) },
            (UCP_DATATYPE_GENERIC, _) => {
                // SAFETY: the caller's promise.
                let generic =
                    unsafe { Generic::start(datatype, buffer, count, side == Side::Source) };
                return Ok(Self::packed(Packer::Generic(generic), side));
            }
            _ => {
                return Err(unsupported(
                    "a strided or SGL datatype",
                    "use an IOV or a generic one",
                ));
            }
        };
        let mut filled = parts.iter().copied().filter(|part| part.length != 0);
        let may_be_gpu =
            gpu::may_be_loaded() && param.memory_type().get() != Some(UCS_MEMORY_TYPE_HOST);
        if let Some(owner) =
            may_be_gpu.then(|| filled.clone().find_map(|part| Owner::of(part.buffer))).flatten()
        {
            // SAFETY: the caller's promise.
            let buffers = unsafe { Buffers::new(owner, filled.collect()) }?;
            return Ok(Self::packed(Packer::Gpu(Staging::new(buffers)), side));
        }
        if filled.clone().nth(1).is_some() {
            return Ok(Self::packed(Packer::List(List::new(filled.map(Part).collect())), side));
        }
        // SAFETY: the caller's promise.
        let only = filled
            .next()
            .map(|it| unsafe { Memory::new(ptr::slice_from_raw_parts(it.buffer, it.length)) });
        Ok(only.unwrap_or(Memory::EMPTY).into())
    }

    fn packed(packer: Packer, side: Side) -> Self {
        fn memory<P: Pack + Unpack>(packer: &mut P, side: Side) -> Memory {
            // SAFETY: the pieces go with the memory, and are kept until its operation has ended.
            unsafe {
                if side == Side::Source { Memory::packed(packer) } else { Memory::unpacked(packer) }
            }
        }
        let mut packer = NonNull::from(Box::leak(Box::new(packer)));
        // SAFETY: it has just been allocated.
        let memory = match unsafe { packer.as_mut() } {
            Packer::List(list) => memory(list, side),
            Packer::Generic(generic) => memory(generic, side),
            Packer::Gpu(staging) => memory(staging, side),
        };
        Self { memory, pieces: Pieces(Some(packer)) }
    }
}

impl From<Memory> for Data {
    #[inline(always)]
    fn from(memory: Memory) -> Self {
        Self { memory, pieces: Pieces(None) }
    }
}

impl Pieces {
    /// For an operation that has ended. Says how the packing has gone.
    #[inline(always)]
    pub(super) fn finish(mut self) -> Status {
        self.0.take().map_or(Status::OK, finish)
    }
}

#[inline(never)]
fn finish(packer: NonNull<Packer>) -> Status {
    // SAFETY: it came from a `Box`, and the core is done with it.
    match &mut *unsafe { Box::from_raw(packer.as_ptr()) } {
        Packer::List(_) => Status::OK,
        Packer::Generic(generic) => generic.status,
        Packer::Gpu(staging) => staging.finish(),
    }
}

impl Drop for Pieces {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.take().map(finish);
    }
}

pub(super) unsafe extern "C" fn ucp_dt_query(
    datatype: u64,
    attr: Fields<ucp_datatype_attr_t>,
) -> Status {
    Status::of(|| {
        let (buffer, count) = (attr.buffer().get(), attr.count().get().unwrap_or(1));
        let size = match (element_size(datatype), buffer) {
            _ if !attr.packed_size().is_present() => 0,
            (Some(size), _) => size * count,
            (None, Some(buffer)) => {
                let param = ucp_request_param_t::of(datatype, None);
                // SAFETY: UCP's headers ask for a buffer of `count` items.
                unsafe { Data::new(buffer, count, Fields::new(&param), Side::Source) }?.memory.len()
            }
            (None, None) => return Err(invalid("ucp_dt_query needs a buffer for this datatype")),
        };
        attr.packed_size().set(size);
        Ok(())
    })
}

impl ucp_request_param_t {
    /// For a call from before there were such parameters. Its callback ignores the argument that it lacks.
    #[inline(always)]
    pub(super) fn of(datatype: u64, cb: Callback) -> Self {
        Self {
            op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE
                | UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_FLAGS,
            flags: 0,
            request: ptr::null_mut(),
            cb,
            datatype,
            user_data: ptr::null_mut(),
            reply_buffer: ptr::null_mut(),
            memory_type: UCS_MEMORY_TYPE_UNKNOWN,
            recv_info: ptr::null_mut(),
        }
    }
}
