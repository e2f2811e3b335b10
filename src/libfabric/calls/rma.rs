//! `fi_rma`. A remote address is an offset in its region.

use std::ptr::null_mut;

use super::object::*;
use crate::libfabric::{
    abi::*,
    completion::{Entry, immediate},
    info::{INJECT_SIZE, SEND_FLAGS},
    rma::{
        Access,
        Action::{self, Read, Write},
    },
};

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub(super) enum Flags {
    /// The endpoint's default flags.
    Usual,
    Given(u64),
    /// The call is an inject, which gets no entry.
    Quiet,
}

use Flags::{Given, Quiet, Usual};

/// The peer's address, the offset and the key.
pub(super) type Remote = [u64; 3];

/// Starts any access. An atomic's buffer is for the old value, and is empty unless it fetches that.
pub(super) unsafe fn start(
    endpoint: Ep,
    flags: Flags,
    action: Action,
    mut buffer: *mut [u8],
    [address, offset, key]: Remote,
    context: Raw,
) -> Answer {
    let kind = match action {
        Read => FI_RMA | FI_READ,
        Write(_) => FI_RMA | FI_WRITE,
        _ if buffer.is_empty() => FI_ATOMIC | FI_WRITE,
        _ => FI_ATOMIC | FI_READ,
    };
    // SAFETY: by contract. A copy stays with its access.
    unsafe {
        Object::of(endpoint).on_ep(|ep, common| {
            let (flags, quiet) = match flags {
                Usual => (ep.send_flags, false),
                Given(flags) => (flags, false),
                Quiet => (FI_INJECT, true),
            };
            let data = if kind == FI_RMA | FI_WRITE { FI_REMOTE_CQ_DATA } else { 0 };
            if flags & !(SEND_FLAGS | FI_MORE | data) != 0 {
                return Err(Errno::BAD_FLAGS);
            }
            let mut copy = None;
            if flags & FI_INJECT != 0 && matches!(action, Write(_)) {
                if buffer.len() > INJECT_SIZE {
                    return Err(Errno::TOO_LONG);
                }
                buffer = copy.insert((*buffer).to_vec()).as_mut_slice();
            }
            let entry = Entry {
                context: context.expose_provenance(),
                flags: kind | flags & FI_COMPLETION,
                len: buffer.len(),
                buffer: buffer.expose_provenance(),
                ..Entry::default()
            };
            let access = Access { key, offset: offset as usize, action, entry, _copy: copy, quiet };
            ep.access(common, address, access)
        })
    }
}

unsafe fn start_message(ep: Ep, flags: u64, action: Action, message: &fi_msg_rma) -> Answer {
    // SAFETY: by contract.
    unsafe {
        let buffer = listed(message.msg_iov, message.iov_count)?;
        let fi_rma_iov { addr, len, key } = sole(message.rma_iov, message.rma_iov_count)?;
        if buffer.len() > len {
            return Err(Errno::INVALID);
        }
        start(ep, Given(flags), action, buffer, [message.addr, addr, key], message.context)
    }
}

pub(super) const OPS: *mut fi_ops_rma = ops! {
    fi_ops_rma {}
    fn read(
        ep: Ep, at: Raw, len: usize, _desc: Raw, from: u64, offset: u64, key: u64, context: Raw,
    ) {
        start(ep, Usual, Read, bytes(at, len)?, [from, offset, key], context)
    }
    fn readv(
        ep: Ep, list: List, _desc: Raws, count: usize, from: u64, offset: u64, key: u64,
        context: Raw,
    ) {
        start(ep, Usual, Read, listed(list, count)?, [from, offset, key], context)
    }
    fn readmsg(ep: Ep, message: *const fi_msg_rma, flags: u64) {
        start_message(ep, flags, Read, &*message)
    }
    fn write(
        ep: Ep, at: Source, len: usize, _desc: Raw, to: u64, offset: u64, key: u64, context: Raw,
    ) {
        start(ep, Usual, Write(0), bytes(at, len)?, [to, offset, key], context)
    }
    fn writev(
        ep: Ep, list: List, _desc: Raws, count: usize, to: u64, offset: u64, key: u64, context: Raw,
    ) {
        start(ep, Usual, Write(0), listed(list, count)?, [to, offset, key], context)
    }
    fn writemsg(ep: Ep, message: *const fi_msg_rma, flags: u64) {
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then(|| (*message).data);
        start_message(ep, flags, Write(immediate(data)), &*message)
    }
    fn inject(ep: Ep, at: Source, len: usize, to: u64, offset: u64, key: u64) {
        start(ep, Quiet, Write(0), bytes(at, len)?, [to, offset, key], null_mut())
    }
    fn writedata(
        ep: Ep, at: Source, len: usize, _desc: Raw, data: u64, to: u64, offset: u64, key: u64,
        context: Raw,
    ) {
        start(ep, Usual, Write(immediate(Some(data))), bytes(at, len)?, [to, offset, key], context)
    }
    fn injectdata(ep: Ep, at: Source, len: usize, data: u64, to: u64, offset: u64, key: u64) {
        let action = Write(immediate(Some(data)));
        start(ep, Quiet, action, bytes(at, len)?, [to, offset, key], null_mut())
    }
};
