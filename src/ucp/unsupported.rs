//! The functions that we lack. Each ignores its arguments, and says so once.

use super::{
    abi::Pointer,
    status::{Status, unsupported},
};

macro_rules! lacking {
    ($($name:ident -> $type:ty: $instead:expr;)*) => {$(
        pub(super) extern "C" fn $name() -> $type {
            Refusal::refusal(unsupported(stringify!($name), $instead))
        }
    )*};
}

/// What a function returns instead of doing its work.
trait Refusal {
    fn refusal(status: Status) -> Self;
}

impl Refusal for Status {
    fn refusal(status: Status) -> Self {
        status
    }
}

impl Refusal for () {
    fn refusal(_: Status) {}
}

impl Refusal for u64 {
    fn refusal(_: Status) -> Self {
        0
    }
}

const NO_KERNELS: &str = "make the calls from the host";

lacking! {
    ucp_device_local_mem_list_create -> Status: NO_KERNELS;
    ucp_device_remote_mem_list_create -> Status: NO_KERNELS;
    ucp_device_get_mem_list_length -> u64: NO_KERNELS;
    ucp_device_mem_list_release -> (): NO_KERNELS;
    ucp_device_counter_init -> Status: NO_KERNELS;
    ucp_device_counter_read -> u64: NO_KERNELS;
}

/// UCX's own always returns null too.
pub(super) extern "C" fn ucp_request_alloc() -> Pointer {
    std::ptr::null_mut()
}
