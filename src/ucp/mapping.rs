//! Mapped memory. Each mapping is a window that every worker of its context serves.

use std::ptr;

use super::{
    abi::*,
    context::Context,
    gpu::{Allocation, Buffers, Owner},
    status::{Answer, Status, invalid, unsupported},
};
use crate::{
    Error,
    engine::rma::{Exposure, WindowMemory},
    protocol::EAGER_FLOOR,
    rdma::registry::{Access, Registration},
};

pub(super) struct Mapping {
    /// Messages from these bytes need no registration of their own.
    _registration: Option<Registration>,
    pub(super) window: Exposure,
    pub(super) memory_type: u32,
    /// Last, so that it outlives the window.
    _gpu_memory: Option<Allocation>,
}

impl Mapping {
    /// # Safety
    /// As UCP's headers ask: the bytes outlive the mapping, or a fixed address is free to be replaced.
    unsafe fn new(context: &Context, params: Fields<ucp_mem_map_params_t>) -> Answer<Self> {
        if params.exported_memh_buffer().get().is_some_and(|it| !it.is_null()) {
            return Err(unsupported(
                "importing a memory handle",
                "map the memory in its own process",
            ));
        }
        let len = params.length().get().ok_or_else(|| invalid("ucp_mem_map needs a length"))?;
        let (mut start, flags) =
            (params.address().get().unwrap_or_default(), params.flags().get().unwrap_or(0));
        let [allocates, is_fixed] =
            [UCP_MEM_MAP_ALLOCATE, UCP_MEM_MAP_FIXED].map(|flag| flags & flag != 0 && len != 0);
        if is_fixed
            && !(allocates
                && !start.is_null()
                && start.addr().is_multiple_of(rustix::param::page_size()))
        {
            return Err(invalid(
                "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE, and an address that starts a page",
            ));
        } else if start.is_null() && len != 0 && !allocates {
            return Err(invalid("ucp_mem_map needs an address, or UCP_MEM_MAP_ALLOCATE"));
        }
        let gpu_memory = match params.memory_type().get().unwrap_or(UCS_MEMORY_TYPE_UNKNOWN) {
            UCS_MEMORY_TYPE_HOST | UCS_MEMORY_TYPE_UNKNOWN => None,
            UCS_MEMORY_TYPE_CUDA if allocates && !is_fixed => Some(Allocation::new(len)?),
            UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED if !allocates => None,
            _ => return Err(unsupported("this type of memory", "use the host's, or CUDA's")),
        };
        start = gpu_memory.as_ref().map_or(start, |it| it.0);
        let (bytes, exposer) = (ptr::slice_from_raw_parts_mut(start, len), &context.exposer);
        let is_new = allocates && gpu_memory.is_none();
        let owner = (!is_new && len != 0).then(|| Owner::of(start)).flatten();
        // SAFETY: the caller's promise.
        let window = unsafe {
            match owner {
                Some(owner) => {
                    let buffers =
                        Buffers::new(owner, vec![ucp_dt_iov_t { buffer: start, length: len }])?;
                    exposer.expose_staged(bytes, Box::new(buffers))
                }
                None if is_new => exposer.open_untouched(len, is_fixed.then_some(start.addr())),
                None => exposer.expose(WindowMemory::new(bytes)),
            }
        };
        let window = window.map_err(Error::system("map memory"))?;
        let registry = exposer.registry().filter(|_| owner.is_none() && len > EAGER_FLOOR);
        Ok(Self {
            _registration: registry
                .and_then(|it| it.register_borrowed(window.bytes(), Access::Buffer)),
            window,
            memory_type: owner.map_or(UCS_MEMORY_TYPE_HOST, |owner| owner.memory_type),
            _gpu_memory: gpu_memory,
        })
    }
}

pub(super) unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: Fields<ucp_mem_map_params_t>,
    mapping: Out<'_, Box<Mapping>>,
) -> Status {
    // SAFETY: UCP's headers ask for that.
    let new = unsafe { Mapping::new(context, params) };
    Status::of(|| new.map(|new| _ = mapping.write(Box::new(new))))
}

/// Returns once no peer can touch the memory.
pub(super) extern "C" fn ucp_mem_unmap(
    _context: Pointer,
    _mapping: Option<Box<Mapping>>,
) -> Status {
    Status::OK
}

pub(super) extern "C" fn ucp_mem_query(mapping: &Mapping, attr: Fields<ucp_mem_attr_t>) -> Status {
    attr.address().set(mapping.window.bytes().cast());
    attr.length().set(mapping.window.bytes().len());
    attr.mem_type().set(mapping.memory_type);
    Status::OK
}

/// Advice may be ignored.
pub(super) extern "C" fn ucp_mem_advise(
    _context: Pointer,
    _mapping: Pointer,
    _params: Pointer,
) -> Status {
    Status::OK
}
