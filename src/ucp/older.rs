//! The calls from before the `_nbx` forms, which Open MPI and MPICH still make. Each is one of those.
//!
//! Every function here passes on what UCP's headers ask of its own caller, which is all that the newer form asks.

use std::ptr;

use super::{
    abi::*,
    active::ucp_am_send_nbx,
    data::BYTES,
    endpoint::Endpoint,
    flush::{ucp_ep_close_nbx, ucp_ep_flush_nbx, ucp_worker_flush_nbx},
    handler::Handler,
    key::{RemoteKey, pack_address},
    progress::wait,
    request::{Request, ucp_request_free},
    rma::{ucp_atomic_op_nbx, ucp_get_nbx, ucp_put_nbx},
    status::Status,
    stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx},
    tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx},
    worker::Worker,
};

type Options = ucp_request_param_t;

impl Options {
    #[inline(always)]
    fn flagged(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    #[inline(always)]
    fn with_a_request(self) -> Self {
        Self { op_attr_mask: self.op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self }
    }

    #[inline(always)]
    fn in_request(self, request: Pointer) -> Self {
        Self { op_attr_mask: self.op_attr_mask | UCP_OP_ATTR_FIELD_REQUEST, request, ..self }
    }

    #[inline(always)]
    fn replying_to(self, reply_buffer: *mut u8) -> Self {
        Self {
            op_attr_mask: self.op_attr_mask | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
            reply_buffer,
            ..self
        }
    }
}

/// Defines each function as its body, in which `$param` stands for the options.
macro_rules! older {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty where $param:ident = $options:expr => $body:expr;)*) => {$(
        pub(super) unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            let options: Options = $options;
            // SAFETY: the options outlive the call, and the rest is the caller's promise.
            unsafe {
                let $param = Fields::new(&options);
                $body
            }
        }
    )*};
}

fn plain() -> Options {
    Options::of(BYTES, None)
}

fn word(size: usize) -> u64 {
    (size as u64) << UCP_DATATYPE_SHIFT
}

fn status_of(started: Pointer) -> Status {
    Status::in_pointer(started).unwrap_or(Status::IN_PROGRESS)
}

/// For an operation that only a flush will wait for.
///
/// # Safety
/// `started` has just been returned by a call.
unsafe fn forget(started: Pointer) -> Status {
    if Status::in_pointer(started).is_none() {
        // SAFETY: the caller's promise.
        ucp_request_free(unsafe { Request::at(started) });
    }
    status_of(started)
}

/// An operand of `size` bytes, at the start of a word.
fn operand(value: u64, size: usize) -> [u8; 8] {
    if size == 4 { bytemuck::cast([value as u32, 0]) } else { value.to_ne_bytes() }
}

fn posted(operation: u32) -> u32 {
    match operation {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => u32::MAX,
    }
}

older! {
    fn ucp_tag_send_nb(to: &Endpoint, buffer: Pointer, count: usize, datatype: u64, tag: u64, cb: Callback) -> Pointer
        where param = Options::of(datatype, cb) => ucp_tag_send_nbx(to, buffer, count, tag, param);
    fn ucp_tag_send_nbr(to: &Endpoint, buffer: Pointer, count: usize, datatype: u64, tag: u64, request: Pointer) -> Status
        where param = Options::of(datatype, None).in_request(request) => status_of(ucp_tag_send_nbx(to, buffer, count, tag, param));
    fn ucp_tag_send_sync_nb(to: &Endpoint, buffer: Pointer, count: usize, datatype: u64, tag: u64, cb: Callback) -> Pointer
        where param = Options::of(datatype, cb).with_a_request() => ucp_tag_send_sync_nbx(to, buffer, count, tag, param);
    fn ucp_tag_recv_nb(worker: &Worker, buffer: Pointer, count: usize, datatype: u64, tag: u64, mask: u64, cb: Callback) -> Pointer
        where param = Options::of(datatype, cb).with_a_request() => ucp_tag_recv_nbx(worker, buffer, count, tag, mask, param);
    fn ucp_tag_recv_nbr(worker: &Worker, buffer: Pointer, count: usize, datatype: u64, tag: u64, mask: u64, request: Pointer) -> Status
        where param = Options::of(datatype, None).in_request(request).with_a_request() =>
            Status::in_pointer(ucp_tag_recv_nbx(worker, buffer, count, tag, mask, param)).unwrap_or(Status::OK);
    fn ucp_tag_msg_recv_nb(worker: &Worker, buffer: Pointer, count: usize, datatype: u64, message: u64, cb: Callback) -> Pointer
        where param = Options::of(datatype, cb).with_a_request() => ucp_tag_msg_recv_nbx(worker, buffer, count, message, param);

    fn ucp_am_send_nb(to: &Endpoint, id: u16, buffer: Pointer, count: usize, datatype: u64, cb: Callback, flags: u32) -> Pointer
        where param = Options::of(datatype, cb).flagged(flags | UCP_AM_SEND_FLAG_EAGER) =>
            ucp_am_send_nbx(to, id.into(), ptr::null(), 0, buffer, count, param);
    fn ucp_stream_send_nb(to: &Endpoint, buffer: Pointer, count: usize, datatype: u64, cb: Callback, flags: u32) -> Pointer
        where param = Options::of(datatype, cb).flagged(flags) => ucp_stream_send_nbx(to, buffer, count, param);
    fn ucp_stream_recv_nb(from: &Endpoint, buffer: Pointer, count: usize, datatype: u64, cb: Callback, len: Out<'_, usize>, flags: u32) -> Pointer
        where param = Options::of(datatype, cb).flagged(flags) => ucp_stream_recv_nbx(from, buffer, count, len, param);

    fn ucp_put_nb(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>, cb: Callback) -> Pointer
        where param = Options::of(BYTES, cb) => ucp_put_nbx(to, buffer, len, address, key, param);
    fn ucp_get_nb(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>, cb: Callback) -> Pointer
        where param = Options::of(BYTES, cb) => ucp_get_nbx(to, buffer, len, address, key, param);
    fn ucp_put_nbi(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>) -> Status
        where param = plain() => forget(ucp_put_nbx(to, buffer, len, address, key, param));
    fn ucp_get_nbi(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>) -> Status
        where param = plain() => forget(ucp_get_nbx(to, buffer, len, address, key, param));
    fn ucp_put(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>) -> Status
        where param = plain() => wait(to.worker(), ucp_put_nbx(to, buffer, len, address, key, param));
    fn ucp_get(to: &Endpoint, buffer: Pointer, len: usize, address: u64, key: Option<&RemoteKey>) -> Status
        where param = plain() => wait(to.worker(), ucp_get_nbx(to, buffer, len, address, key, param));

    fn ucp_atomic_post(to: &Endpoint, operation: u32, value: u64, size: usize, address: u64, key: &RemoteKey) -> Status
        where param = Options::of(word(size), None) =>
            match forget(ucp_atomic_op_nbx(to, posted(operation), operand(value, size).as_ptr(), 1, address, key, param)) {
                Status::IN_PROGRESS => Status::OK,
                status => status,
            };
    // Its operations have the numbers of the newer form's.
    fn ucp_atomic_fetch_nb(to: &Endpoint, operation: u32, value: u64, old: *mut u8, size: usize, address: u64, key: &RemoteKey, cb: Callback) -> Pointer
        where param = Options::of(word(size), cb).replying_to(old) =>
            ucp_atomic_op_nbx(to, operation, operand(value, size).as_ptr(), 1, address, key, param);

    fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: u32, cb: Callback) -> Pointer
        where param = Options::of(BYTES, cb) => ucp_ep_flush_nbx(endpoint, param);
    fn ucp_worker_flush_nb(worker: &Worker, _flags: u32, cb: Callback) -> Pointer
        where param = Options::of(BYTES, cb) => ucp_worker_flush_nbx(worker, param);
    fn ucp_ep_flush(endpoint: &Endpoint) -> Status
        where param = plain() => wait(endpoint.worker(), ucp_ep_flush_nbx(endpoint, param));
    fn ucp_worker_flush(worker: &Worker) -> Status
        where param = plain() => wait(worker, ucp_worker_flush_nbx(worker, param));
    fn ucp_ep_close_nb(endpoint: *const Endpoint, mode: u32) -> Pointer
        where param = plain().flagged(if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 }) =>
            ucp_ep_close_nbx(endpoint, param);
    fn ucp_disconnect_nb(endpoint: *const Endpoint) -> Pointer
        where param = plain() => ucp_ep_close_nbx(endpoint, param);
    fn ucp_ep_destroy(endpoint: *const Endpoint) -> ()
        where param = plain() => _ = wait((*endpoint).worker(), ucp_ep_close_nbx(endpoint, param));
}

/// Defines the blocking atomics of one width.
macro_rules! blocking_atomics {
    ($word:ty: $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident) => {
        older! {
            fn $add(to: &Endpoint, value: $word, address: u64, key: &RemoteKey) -> Status
                where param = Options::of(word(size_of::<$word>()), None) =>
                    wait(to.worker(), ucp_atomic_op_nbx(to, UCP_ATOMIC_OP_ADD, (&raw const value).cast(), 1, address, key, param));
            fn $fetch_add(to: &Endpoint, value: $word, address: u64, key: &RemoteKey, old: *mut $word) -> Status
                where param = Options::of(word(size_of::<$word>()), None).replying_to(old.cast()) =>
                    wait(to.worker(), ucp_atomic_op_nbx(to, UCP_ATOMIC_OP_ADD, (&raw const value).cast(), 1, address, key, param));
            fn $swap(to: &Endpoint, value: $word, address: u64, key: &RemoteKey, old: *mut $word) -> Status
                where param = Options::of(word(size_of::<$word>()), None).replying_to(old.cast()) =>
                    wait(to.worker(), ucp_atomic_op_nbx(to, UCP_ATOMIC_OP_SWAP, (&raw const value).cast(), 1, address, key, param));
            fn $compare_swap(to: &Endpoint, expected: $word, new: $word, address: u64, key: &RemoteKey, old: *mut $word) -> Status
                where param = Options::of(word(size_of::<$word>()), None).replying_to(old.cast()) => {
                    old.write(new);
                    wait(to.worker(), ucp_atomic_op_nbx(to, UCP_ATOMIC_OP_CSWAP, (&raw const expected).cast(), 1, address, key, param))
                };
        }
    };
}

blocking_atomics!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
blocking_atomics!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);

pub(super) extern "C" fn ucp_worker_get_address(
    worker: &Worker,
    address: Out<'_, Pointer>,
    len: Out<'_, usize>,
) -> Status {
    let packed = pack_address(worker);
    address.write(packed.0);
    len.write(packed.1);
    Status::OK
}

pub(super) extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    function: Callback,
    arg: Pointer,
    flags: u32,
) -> Status {
    Status::of(|| {
        worker.enter().set_handler(
            id,
            function.map(|function| Handler { function, arg, flags, is_older: true }),
        )
    })
}
