//! What the library, its contexts, workers, endpoints and requests say of themselves.

use std::ffi::{CStr, c_char};

use super::{
    abi::*,
    active::MOST_HEADER,
    config::text,
    context::Context,
    endpoint::Endpoint,
    gpu,
    key::pack_address,
    listener::to_sockaddr,
    request::{HEADER, Request},
    status::{Status, invalid},
    worker::Worker,
};

const MOST_DESCRIPTION: usize = 64;

/// # Safety
/// `stream` is an open `FILE`.
pub(super) unsafe fn print(stream: Pointer, text: &str) {
    // SAFETY: the caller's promise.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream.cast()) };
}

/// Cuts `text` to fit, and ends it with a zero.
fn copy_text(text: &str, room: &mut [c_char]) {
    let bytes = text.bytes().take(room.len().saturating_sub(1)).chain([0]);
    room.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte as c_char);
}

pub(super) fn name_or(given: Field<*const c_char>, otherwise: &str) -> Name {
    // SAFETY: UCP's headers ask for a string.
    let given = given.get().and_then(|name| unsafe { text(name) });
    let mut name = Name::default();
    copy_text(given.as_deref().unwrap_or(otherwise), &mut name);
    name
}

/// That of the UCX whose API this is, since clients choose their calls by it.
pub(super) extern "C" fn ucp_get_version(
    major: Out<'_, u32>,
    minor: Out<'_, u32>,
    release: Out<'_, u32>,
) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

pub(super) extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

pub(super) extern "C" fn ucp_lib_query(attr: Fields<ucp_lib_attr_t>) -> Status {
    attr.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    Status::OK
}

pub(super) extern "C" fn ucp_context_query(
    context: &Context,
    attr: Fields<ucp_context_attr_t>,
) -> Status {
    let cuda = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
    attr.request_size().set(HEADER);
    attr.thread_mode().set(UCS_THREAD_MODE_MULTI);
    attr.memory_types().set(1 << UCS_MEMORY_TYPE_HOST | if gpu::is_loaded() { cuda } else { 0 });
    attr.name().set(context.name);
    attr.device_counter_size().set(size_of::<u64>());
    Status::OK
}

pub(super) extern "C" fn ucp_worker_query(
    worker: &Worker,
    attr: Fields<ucp_worker_attr_t>,
) -> Status {
    if attr.address().is_present() {
        let (address, len) = pack_address(worker);
        attr.address().set(address);
        attr.address_length().set(len);
    }
    attr.thread_mode().set(worker.thread_mode);
    attr.max_am_header().set(MOST_HEADER);
    attr.name().set(worker.name);
    attr.max_debug_string().set(MOST_DESCRIPTION);
    Status::OK
}

pub(super) unsafe extern "C" fn ucp_ep_query(
    endpoint: &Endpoint,
    attr: Fields<ucp_ep_attr_t>,
) -> Status {
    let mut worker = endpoint.worker().enter();
    match worker.endpoint(endpoint.id).ends {
        Some([near, far]) => {
            attr.local_sockaddr().set(to_sockaddr(near));
            attr.remote_sockaddr().set(to_sockaddr(far));
        }
        None if attr.local_sockaddr().is_present() || attr.remote_sockaddr().is_present() => {
            return Status(UCS_ERR_NOT_CONNECTED);
        }
        None => {}
    }
    if let Some(list) = attr.transports().get() {
        let device = worker.worker.core.read(|engine| match endpoint.id.peer {
            peer if engine.is_over_tcp(peer) => c"tcp",
            peer if engine.is_remote(peer) => c"rdma",
            _ => c"memory",
        });
        let names: [*const c_char; 2] = [c"nearwire", device].map(CStr::as_ptr);
        let count = list.num_entries.min(1);
        let fields = count as usize * names.len().min(list.entry_size / size_of::<Pointer>());
        // SAFETY: UCP's headers ask for room for that many entries of that size.
        (0..fields).for_each(|at| unsafe {
            list.entries.cast::<*const c_char>().add(at).write(names[at])
        });
        attr.transports().set(ucp_transports_t { num_entries: count, ..list });
    }
    let entry = worker.endpoint(endpoint.id);
    attr.name().set(entry.name);
    attr.user_data().set(entry.user_data);
    Status::OK
}

pub(super) extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    param: Fields<ucp_ep_evaluate_perf_param_t>,
    attr: Fields<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    let Some(len) = param.message_size().get() else {
        return invalid("ucp_ep_evaluate_perf needs a message's size");
    };
    let time = endpoint.worker().enter().worker.core.lock().expected_time(endpoint.id.peer, len);
    attr.estimated_time().set(time * 1e-9);
    Status::OK
}

pub(super) unsafe extern "C" fn ucp_request_query(
    request: Request,
    attr: Fields<ucp_request_attr_t>,
) -> Status {
    match (attr.debug_string().get(), attr.debug_string_size().get()) {
        (Some(room), Some(len)) => {
            // SAFETY: UCP's headers ask for that much room.
            copy_text("nearwire", unsafe { std::slice::from_raw_parts_mut(room, len) })
        }
        (Some(_), None) => return invalid("ucp_request_query needs the size of its string"),
        _ => {}
    }
    attr.status().set(request.status());
    attr.mem_type().set(UCS_MEMORY_TYPE_UNKNOWN);
    Status::OK
}

/// Open MPI reads the line of each resource, to choose whether to use the library.
pub(super) unsafe extern "C" fn ucp_context_print_info(_context: &Context, stream: Pointer) {
    let version = env!("CARGO_PKG_VERSION");
    let text = format!(
        "#\n# UCP context: nearwire {version}\n#\n#      resource 0  :  md 0  dev 0  flags -- nearwire/memory\n#\n"
    );
    // SAFETY: UCP's headers ask for an open stream.
    unsafe { print(stream, &text) }
}

pub(super) unsafe extern "C" fn ucp_worker_print_info(worker: &Worker, stream: Pointer) {
    let report = worker.enter().worker.report();
    // SAFETY: UCP's headers ask for an open stream.
    unsafe { print(stream, &String::from_iter(report.lines().map(|line| format!("# {line}\n")))) }
}

pub(super) unsafe extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: Pointer) {
    let worker = &endpoint.worker().enter().worker;
    let lane =
        worker.stats(worker.endpoint(endpoint.id.peer)).map(|stats| stats.lane).unwrap_or_default();
    // SAFETY: UCP's headers ask for an open stream.
    unsafe {
        print(stream, &format!("# UCP endpoint: nearwire, peer {}: {lane}\n", endpoint.id.peer.0))
    }
}

pub(super) unsafe extern "C" fn ucp_mem_print_info(
    _size: Pointer,
    _context: Pointer,
    stream: Pointer,
) {
    // SAFETY: UCP's headers ask for an open stream.
    unsafe { print(stream, "# UCP memory: allocated from nearwire's shared heap\n") }
}
