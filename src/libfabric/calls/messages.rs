//! `fi_msg` and `fi_tagged`.

use std::ptr::null_mut;

use super::object::*;
use crate::libfabric::{
    abi::*,
    info::{RECEIVE_FLAGS, SEND_FLAGS},
    messages::Message,
};

const DATA: u64 = FI_REMOTE_CQ_DATA;

#[derive(Clone, Copy)]
enum Verb {
    Inject,
    /// With these flags, or else the endpoint's.
    Send(Option<u64>),
    Receive(Option<u64>),
}

use Verb::{Inject, Receive, Send};

/// All eighteen calls are this one. `words` are the kind's flags, the tag, and [`Message::extra`].
#[inline(always)]
unsafe fn start(
    endpoint: *mut fid_ep,
    verb: Verb,
    bytes: Answer<*mut [u8]>,
    address: fi_addr_t,
    [kind, tag, extra]: [u64; 3],
    context: Raw,
) -> Answer {
    let context = context.expose_provenance();
    let message = |flags, known: u64| match flags & !known {
        0 => Ok(Message { bytes: bytes?, address, flags: flags | kind, tag, extra, context }),
        _ => Err(Errno::BAD_FLAGS),
    };
    // SAFETY: by contract.
    unsafe {
        Object::of(endpoint).on_ep(
            #[inline(always)]
            |ep, common| match verb {
                Inject => ep.inject(common, message(0, 0)?),
                Send(flags) => {
                    let known = SEND_FLAGS | DATA | FI_MORE;
                    ep.send(common, message(flags.unwrap_or(ep.send_flags), known)?)
                }
                Receive(flags) => {
                    // MPICH passes DATA here. Only untagged receives take FI_MULTI_RECV.
                    let known = RECEIVE_FLAGS | FI_PEEK | FI_CLAIM | FI_DISCARD | DATA | FI_MORE;
                    let usual = if kind == FI_MSG { RECEIVE_FLAGS } else { FI_COMPLETION };
                    let flags = flags.unwrap_or(ep.receive_flags & usual);
                    ep.receive(common, message(flags, known)?)
                }
            },
        )
    }
}

pub(super) const MSG_OPS: *mut fi_ops_msg = ops! {
    fi_ops_msg {}
    fn recv(ep: Ep, at: Raw, len: usize, _desc: Raw, from: u64, context: Raw) {
        start(ep, Receive(None), bytes(at, len), from, [FI_MSG, 0, 0], context)
    }
    fn recvv(ep: Ep, list: List, _desc: Raws, count: usize, from: u64, context: Raw) {
        start(ep, Receive(None), listed(list, count), from, [FI_MSG, 0, 0], context)
    }
    fn recvmsg(ep: Ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *message;
        start(ep, Receive(Some(flags)), listed(msg_iov, iov_count), addr, [FI_MSG, 0, 0], context)
    }
    fn send(ep: Ep, at: Source, len: usize, _desc: Raw, to: u64, context: Raw) {
        start(ep, Send(None), bytes(at, len), to, [FI_MSG, 0, 0], context)
    }
    fn sendv(ep: Ep, list: List, _desc: Raws, count: usize, to: u64, context: Raw) {
        start(ep, Send(None), listed(list, count), to, [FI_MSG, 0, 0], context)
    }
    fn sendmsg(ep: Ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
        start(ep, Send(Some(flags)), listed(msg_iov, iov_count), addr, [FI_MSG, 0, data], context)
    }
    fn inject(ep: Ep, at: Source, len: usize, to: u64) {
        start(ep, Inject, bytes(at, len), to, [FI_MSG, 0, 0], null_mut())
    }
    fn senddata(ep: Ep, at: Source, len: usize, _desc: Raw, data: u64, to: u64, context: Raw) {
        start(ep, Send(None), bytes(at, len), to, [FI_MSG | DATA, 0, data], context)
    }
    fn injectdata(ep: Ep, at: Source, len: usize, data: u64, to: u64) {
        start(ep, Inject, bytes(at, len), to, [FI_MSG | DATA, 0, data], null_mut())
    }
};

pub(super) const TAGGED_OPS: *mut fi_ops_tagged = ops! {
    fi_ops_tagged {}
    fn recv(
        ep: Ep, at: Raw, len: usize, _desc: Raw, from: u64, tag: u64, ignore: u64, context: Raw,
    ) {
        start(ep, Receive(None), bytes(at, len), from, [FI_TAGGED, tag, ignore], context)
    }
    fn recvv(
        ep: Ep, list: List, _desc: Raws, count: usize, from: u64, tag: u64, ignore: u64,
        context: Raw,
    ) {
        start(ep, Receive(None), listed(list, count), from, [FI_TAGGED, tag, ignore], context)
    }
    fn recvmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, ignore, context, .. } = *message;
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { iov_count } else { 0 };
        let words = [FI_TAGGED, tag, ignore];
        start(ep, Receive(Some(flags)), listed(msg_iov, count), addr, words, context)
    }
    fn send(ep: Ep, at: Source, len: usize, _desc: Raw, to: u64, tag: u64, context: Raw) {
        start(ep, Send(None), bytes(at, len), to, [FI_TAGGED, tag, 0], context)
    }
    fn sendv(ep: Ep, list: List, _desc: Raws, count: usize, to: u64, tag: u64, context: Raw) {
        start(ep, Send(None), listed(list, count), to, [FI_TAGGED, tag, 0], context)
    }
    fn sendmsg(ep: Ep, message: *const fi_msg_tagged, flags: u64) {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *message;
        let words = [FI_TAGGED, tag, data];
        start(ep, Send(Some(flags)), listed(msg_iov, iov_count), addr, words, context)
    }
    fn inject(ep: Ep, at: Source, len: usize, to: u64, tag: u64) {
        start(ep, Inject, bytes(at, len), to, [FI_TAGGED, tag, 0], null_mut())
    }
    fn senddata(
        ep: Ep, at: Source, len: usize, _desc: Raw, data: u64, to: u64, tag: u64, context: Raw,
    ) {
        start(ep, Send(None), bytes(at, len), to, [FI_TAGGED | DATA, tag, data], context)
    }
    fn injectdata(ep: Ep, at: Source, len: usize, data: u64, to: u64, tag: u64) {
        start(ep, Inject, bytes(at, len), to, [FI_TAGGED | DATA, tag, data], null_mut())
    }
};
