//! The structs and constants of UCX 1.22's headers. A test holds each against the installed ones.
#![allow(dead_code)]

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    ptr::NonNull,
};

use super::status::Status;

pub(super) type Pointer = *mut c_void;
/// Where a call leaves its result.
pub(super) type Out<'a, T> = &'a mut MaybeUninit<T>;
pub(super) type Name = [c_char; 32];
/// A callback, whose real type the call decides.
pub(super) type Callback = Option<unsafe extern "C" fn()>;
pub(super) type RequestHook = Option<unsafe extern "C" fn(Pointer)>;
pub(super) type Param = Fields<ucp_request_param_t>;

/// A caller's struct. Only the fields in its mask exist: the rest are uninitialised, or past the end of an older
/// client's struct.
#[repr(transparent)]
pub(super) struct Fields<T>(NonNull<T>);

impl<T> Clone for Fields<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Fields<T> {}

impl<T> Fields<T> {
    /// # Safety
    /// The struct outlives the result.
    pub(super) unsafe fn new(fields: &T) -> Self {
        Self(fields.into())
    }
}

/// One field of such a struct, unless the mask leaves it out.
#[derive(Clone, Copy)]
pub(super) struct Field<T>(Option<NonNull<T>>);

impl<T: Copy> Field<T> {
    #[inline(always)]
    pub(super) fn get(self) -> Option<T> {
        // SAFETY: the mask names it, so the caller has set it.
        self.0.map(|field| unsafe { field.read() })
    }

    /// For a query.
    pub(super) fn set(self, value: T) {
        // SAFETY: the mask names it, so the caller has room for it.
        self.0.into_iter().for_each(|field| unsafe { field.write(value) });
    }

    pub(super) fn is_present(self) -> bool {
        self.0.is_some()
    }
}

macro_rules! abi {
    (
        constants { $($constant:ident: $kind:ty = $value:expr,)* }
        plain { $($plain:ident { $($member:ident: $member_type:ty,)* })* }
        masked { $($name:ident ($mask:ident: $mask_type:ty) { $($field:ident: $type:ty = $flag:ident $bit:literal,)* })* }
    ) => {
        $(pub(super) const $constant: $kind = $value;)*
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(super) struct $plain { $(pub(super) $member: $member_type,)* }
        )*
        $(
            #[repr(C)]
            pub(super) struct $name { pub(super) $mask: $mask_type, $(pub(super) $field: $type,)* }

            impl Fields<$name> {
                #[inline(always)]
                pub(super) fn has(self, flags: $mask_type) -> bool {
                    // SAFETY: every such struct has its mask.
                    unsafe { (*self.0.as_ptr()).$mask & flags != 0 }
                }

                $(
                    #[inline(always)]
                    pub(super) fn $field(self) -> Field<$type> {
                        let offset = std::mem::offset_of!($name, $field);
                        // SAFETY: the struct reaches as far as each field in its mask.
                        Field(self.has(1 << $bit).then(|| unsafe { self.0.byte_add(offset).cast() }))
                    }
                )*
            }
        )*

        /// What must be true in C.
        #[cfg(test)]
        fn claims() -> Vec<String> {
            let field = |name, field, offset: usize, size: usize| {
                format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}")
            };
            vec![
                $(format!("{} == {}", stringify!($constant), $value),)*
                $(format!("sizeof({}) == {}", stringify!($plain), size_of::<$plain>()),)*
                $($(field(stringify!($plain), stringify!($member), std::mem::offset_of!($plain, $member), size_of::<$member_type>()),)*)*
                $($(field(stringify!($name), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),)*)*
                $($(format!("{} == 1 << {}", stringify!($flag), $bit),)*)*
            ]
        }
    };
}

abi! {
    constants {
        UCP_API_MAJOR: u32 = 1,
        UCP_API_MINOR: u32 = 22,
        UCS_OK: i8 = 0,
        UCS_INPROGRESS: i8 = 1,
        UCS_ERR_NO_RESOURCE: i8 = -2,
        UCS_ERR_IO_ERROR: i8 = -3,
        UCS_ERR_NO_MEMORY: i8 = -4,
        UCS_ERR_INVALID_PARAM: i8 = -5,
        UCS_ERR_UNREACHABLE: i8 = -6,
        UCS_ERR_INVALID_ADDR: i8 = -7,
        UCS_ERR_MESSAGE_TRUNCATED: i8 = -9,
        UCS_ERR_BUSY: i8 = -15,
        UCS_ERR_CANCELED: i8 = -16,
        UCS_ERR_UNSUPPORTED: i8 = -22,
        UCS_ERR_REJECTED: i8 = -23,
        UCS_ERR_NOT_CONNECTED: i8 = -24,
        UCS_ERR_CONNECTION_RESET: i8 = -25,
        UCS_ERR_ENDPOINT_TIMEOUT: i8 = -80,
        UCS_THREAD_MODE_SINGLE: u32 = 0,
        UCS_THREAD_MODE_MULTI: u32 = 2,
        UCS_MEMORY_TYPE_HOST: u32 = 0,
        UCS_MEMORY_TYPE_CUDA: u32 = 1,
        UCS_MEMORY_TYPE_CUDA_MANAGED: u32 = 2,
        UCS_MEMORY_TYPE_UNKNOWN: u32 = 10,
        UCP_FEATURE_TAG: u64 = 1,
        UCP_FEATURE_WAKEUP: u64 = 1 << 4,
        UCP_FEATURE_STREAM: u64 = 1 << 5,
        UCP_WAKEUP_EDGE: u32 = 1 << 16,
        UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID: u32 = 1 << 2,
        UCP_EP_CLOSE_FLAG_FORCE: u32 = 1,
        UCP_EP_CLOSE_MODE_FORCE: u32 = 0,
        UCP_ERR_HANDLING_MODE_NONE: u32 = 0,
        UCP_DATATYPE_CONTIG: u64 = 0,
        UCP_DATATYPE_IOV: u64 = 2,
        UCP_DATATYPE_GENERIC: u64 = 7,
        UCP_DATATYPE_SHIFT: u64 = 3,
        UCP_DATATYPE_CLASS_MASK: u64 = 7,
        UCP_MEM_MAP_ALLOCATE: u32 = 1 << 1,
        UCP_MEM_MAP_FIXED: u32 = 1 << 2,
        UCP_MEMH_PACK_FLAG_EXPORT: u64 = 1,
        UCP_AM_FLAG_PERSISTENT_DATA: u32 = 1 << 1,
        UCP_AM_SEND_FLAG_REPLY: u32 = 1,
        UCP_AM_SEND_FLAG_EAGER: u32 = 1 << 1,
        UCP_AM_SEND_FLAG_RNDV: u32 = 1 << 2,
        UCP_CB_PARAM_FLAG_DATA: u32 = 1,
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP: u64 = 1,
        UCP_AM_RECV_ATTR_FLAG_DATA: u64 = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV: u64 = 1 << 17,
        UCP_STREAM_RECV_FLAG_WAITALL: u32 = 1,
        UCP_OP_ATTR_FIELD_REQUEST: u32 = 1,
        UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1,
        UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18,
        UCP_ATOMIC_OP_ADD: u32 = 0,
        UCP_ATOMIC_OP_SWAP: u32 = 1,
        UCP_ATOMIC_OP_CSWAP: u32 = 2,
        UCP_ATOMIC_OP_AND: u32 = 3,
        UCP_ATOMIC_OP_OR: u32 = 4,
        UCP_ATOMIC_OP_XOR: u32 = 5,
        UCP_ATOMIC_POST_OP_ADD: u32 = 0,
        UCP_ATOMIC_POST_OP_AND: u32 = 1,
        UCP_ATOMIC_POST_OP_OR: u32 = 2,
        UCP_ATOMIC_POST_OP_XOR: u32 = 3,
    }
    plain {
        ucp_tag_recv_info_t { sender_tag: u64, length: usize, }
        ucp_dt_iov_t { buffer: *mut u8, length: usize, }
        ucp_am_recv_param_t { recv_attr: u64, reply_ep: Pointer, }
        ucp_err_handler_t { cb: Option<unsafe extern "C" fn(Pointer, Pointer, Status)>, arg: Pointer, }
        ucp_listener_conn_handler_t { cb: Option<unsafe extern "C" fn(Pointer, Pointer)>, arg: Pointer, }
        ucs_sock_addr_t { addr: *const libc::sockaddr, addrlen: libc::socklen_t, }
        ucp_stream_poll_ep_t { ep: Pointer, user_data: Pointer, flags: u32, reserved: [u8; 16], }
        ucp_transport_entry_t { transport_name: *const c_char, device_name: *const c_char, }
        ucp_transports_t { entries: *mut ucp_transport_entry_t, num_entries: u32, entry_size: usize, }
        ucp_generic_dt_ops_t {
            start_pack: unsafe extern "C" fn(Pointer, Pointer, usize) -> Pointer,
            start_unpack: unsafe extern "C" fn(Pointer, Pointer, usize) -> Pointer,
            packed_size: unsafe extern "C" fn(Pointer) -> usize,
            pack: unsafe extern "C" fn(Pointer, usize, *mut u8, usize) -> usize,
            unpack: unsafe extern "C" fn(Pointer, usize, *const u8, usize) -> Status,
            finish: unsafe extern "C" fn(Pointer),
        }
    }
    masked {
        ucp_params_t (field_mask: u64) {
            features: u64 = UCP_PARAM_FIELD_FEATURES 0,
            request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE 1,
            request_init: RequestHook = UCP_PARAM_FIELD_REQUEST_INIT 2,
            request_cleanup: RequestHook = UCP_PARAM_FIELD_REQUEST_CLEANUP 3,
            tag_sender_mask: u64 = UCP_PARAM_FIELD_TAG_SENDER_MASK 4,
            mt_workers_shared: c_int = UCP_PARAM_FIELD_MT_WORKERS_SHARED 5,
            estimated_num_eps: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_EPS 6,
            estimated_num_ppn: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_PPN 7,
            name: *const c_char = UCP_PARAM_FIELD_NAME 8,
        }
        ucp_lib_attr_t (field_mask: u64) {
            max_thread_level: u32 = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL 0,
        }
        ucp_context_attr_t (field_mask: u64) {
            request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE 0,
            thread_mode: u32 = UCP_ATTR_FIELD_THREAD_MODE 1,
            memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES 2,
            name: Name = UCP_ATTR_FIELD_NAME 3,
            device_counter_size: usize = UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE 4,
        }
        ucp_worker_params_t (field_mask: u64) {
            thread_mode: u32 = UCP_WORKER_PARAM_FIELD_THREAD_MODE 0,
            cpu_mask: [u64; 16] = UCP_WORKER_PARAM_FIELD_CPU_MASK 1,
            events: u32 = UCP_WORKER_PARAM_FIELD_EVENTS 2,
            user_data: Pointer = UCP_WORKER_PARAM_FIELD_USER_DATA 3,
            event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD 4,
            flags: u64 = UCP_WORKER_PARAM_FIELD_FLAGS 5,
            name: *const c_char = UCP_WORKER_PARAM_FIELD_NAME 6,
            am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT 7,
            client_id: u64 = UCP_WORKER_PARAM_FIELD_CLIENT_ID 8,
        }
        ucp_listener_params_t (field_mask: u64) {
            sockaddr: ucs_sock_addr_t = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR 0,
            accept_handler: ucp_listener_conn_handler_t = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER 1,
            conn_handler: ucp_listener_conn_handler_t = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER 2,
        }
        ucp_listener_attr_t (field_mask: u64) {
            sockaddr: libc::sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR 0,
        }
        ucp_conn_request_attr_t (field_mask: u64) {
            client_address: libc::sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR 0,
            client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID 1,
        }
        ucp_worker_attr_t (field_mask: u64) {
            thread_mode: u32 = UCP_WORKER_ATTR_FIELD_THREAD_MODE 0,
            address_flags: u32 = UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS 2,
            address: Pointer = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER 3,
            name: Name = UCP_WORKER_ATTR_FIELD_NAME 4,
            max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING 5,
        }
        ucp_worker_address_attr_t (field_mask: u64) {
            worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID 0,
        }
        ucp_ep_params_t (field_mask: u64) {
            address: *const u8 = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS 0,
            err_mode: u32 = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE 1,
            err_handler: ucp_err_handler_t = UCP_EP_PARAM_FIELD_ERR_HANDLER 2,
            user_data: Pointer = UCP_EP_PARAM_FIELD_USER_DATA 3,
            flags: u32 = UCP_EP_PARAM_FIELD_FLAGS 5,
            sockaddr: ucs_sock_addr_t = UCP_EP_PARAM_FIELD_SOCK_ADDR 4,
            conn_request: Pointer = UCP_EP_PARAM_FIELD_CONN_REQUEST 6,
            name: *const c_char = UCP_EP_PARAM_FIELD_NAME 7,
        }
        ucp_ep_attr_t (field_mask: u64) {
            name: Name = UCP_EP_ATTR_FIELD_NAME 0,
            local_sockaddr: libc::sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR 1,
            remote_sockaddr: libc::sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR 2,
            transports: ucp_transports_t = UCP_EP_ATTR_FIELD_TRANSPORTS 3,
            user_data: Pointer = UCP_EP_ATTR_FIELD_USER_DATA 4,
        }
        ucp_ep_evaluate_perf_param_t (field_mask: u64) {
            message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE 0,
        }
        ucp_ep_evaluate_perf_attr_t (field_mask: u64) {
            estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME 0,
        }
        ucp_mem_map_params_t (field_mask: u64) {
            address: *mut u8 = UCP_MEM_MAP_PARAM_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH 1,
            flags: u32 = UCP_MEM_MAP_PARAM_FIELD_FLAGS 2,
            prot: u32 = UCP_MEM_MAP_PARAM_FIELD_PROT 3,
            memory_type: u32 = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE 4,
            exported_memh_buffer: Pointer = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER 5,
        }
        ucp_mem_attr_t (field_mask: u64) {
            address: *mut u8 = UCP_MEM_ATTR_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_ATTR_FIELD_LENGTH 1,
            mem_type: u32 = UCP_MEM_ATTR_FIELD_MEM_TYPE 2,
        }
        ucp_memh_pack_params_t (field_mask: u64) {
            flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS 0,
        }
        ucp_datatype_attr_t (field_mask: u64) {
            packed_size: usize = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE 0,
            buffer: Pointer = UCP_DATATYPE_ATTR_FIELD_BUFFER 1,
            count: usize = UCP_DATATYPE_ATTR_FIELD_COUNT 2,
        }
        ucp_request_param_t (op_attr_mask: u32) {
            flags: u32 = UCP_OP_ATTR_FIELD_FLAGS 4,
            request: Pointer = UCP_OP_ATTR_FIELD_REQUEST 0,
            cb: Callback = UCP_OP_ATTR_FIELD_CALLBACK 1,
            datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE 3,
            user_data: Pointer = UCP_OP_ATTR_FIELD_USER_DATA 2,
            reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER 5,
            memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE 6,
            recv_info: Pointer = UCP_OP_ATTR_FIELD_RECV_INFO 7,
        }
        ucp_request_attr_t (field_mask: u64) {
            debug_string: *mut c_char = UCP_REQUEST_ATTR_FIELD_INFO_STRING 0,
            debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE 1,
            status: Status = UCP_REQUEST_ATTR_FIELD_STATUS 2,
            mem_type: u32 = UCP_REQUEST_ATTR_FIELD_MEM_TYPE 3,
        }
        ucp_am_handler_param_t (field_mask: u64) {
            id: u32 = UCP_AM_HANDLER_PARAM_FIELD_ID 0,
            flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS 1,
            cb: Callback = UCP_AM_HANDLER_PARAM_FIELD_CB 2,
            arg: Pointer = UCP_AM_HANDLER_PARAM_FIELD_ARG 3,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path, process::Command};

    #[test]
    fn every_struct_and_constant_is_as_in_the_installed_headers() {
        let include = env::var_os("MPIRUN").map(|it| Path::new(&it).with_file_name("../include"));
        let Some(include) = include.filter(|it| it.join("ucp/api/device").exists()) else {
            // Debian's UCX is older than these structs.
            let is_debians = env::var("MPIRUN").is_ok_and(|it| it.ends_with(".openmpi"));
            let is_required = env::var_os("LAUNCHERS_REQUIRED").is_some() && !is_debians;
            assert!(!is_required, "UCX's headers are missing");
            return eprintln!(
                "SKIPPED: no headers of UCX 1.22 lie beside MPIRUN; `make test` installs them with micromamba"
            );
        };
        let claims =
            super::claims().into_iter().map(|it| format!("_Static_assert({it}, \"{it}\");\n"));
        let source = tempfile::NamedTempFile::with_suffix(".c").unwrap();
        fs::write(&source, "#include <ucp/api/ucp.h>\n".to_string() + &String::from_iter(claims))
            .unwrap();
        let compiled = Command::new("cc")
            .args(["-fsyntax-only", "-I"])
            .args([&include, source.path()])
            .output();
        let compiled = compiled.unwrap();
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    }
}
