//! Addresses and remote keys. UCP hands both back with no length, so each starts with a mark and its own.

use std::{slice, sync::OnceLock};

use super::{
    abi::*,
    endpoint::Endpoint,
    mapping::Mapping,
    status::{Answer, Status, fail, invalid, unsupported},
    worker::Worker,
};
use crate::{
    Address,
    codec::{checksummed, verified},
    engine::rma::Remote,
    key::Layout,
    protocol::PeerId,
    shm::alias::Alias,
};

/// The last byte of each is its version. No address or key of UCX's is shorter than one of these.
const ADDRESS: &[u8; 4] = b"nwA1";
const KEY: &[u8; 4] = b"nwK1";
const PREFIX: usize = 6;

/// Returns bytes from `malloc`, and their number.
fn pack(mark: &[u8; 4], body: &[u8]) -> (Pointer, usize) {
    let bytes = [&mark[..], &(body.len() as u16).to_le_bytes(), body].concat();
    // SAFETY: the copy is to new memory of that length.
    unsafe {
        let room = libc::malloc(bytes.len());
        assert!(!room.is_null(), "there is no memory for an address");
        room.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        (room, bytes.len())
    }
}

/// # Safety
/// `packed` came from [`pack`], or from UCX.
unsafe fn unpack<'a>(mark: &[u8; 4], packed: *const u8, noun: &str) -> Answer<&'a [u8]> {
    // SAFETY: the caller's promise. Only our own mark vouches for a length.
    unsafe {
        if slice::from_raw_parts(packed, mark.len()) != mark {
            let cure = "start every process of the job with the same `nearwire exec`";
            let why = format!(
                "a peer's {noun} is not from this version of nearwire, and may be UCX's; {cure}"
            );
            return Err(fail(UCS_ERR_INVALID_ADDR, format_args!("{why}")));
        }
        let len = u16::from_le_bytes(packed.add(mark.len()).cast::<[u8; 2]>().read());
        Ok(slice::from_raw_parts(packed.add(PREFIX), len.into()))
    }
}

pub(super) fn pack_address(worker: &Worker) -> (Pointer, usize) {
    pack(ADDRESS, &worker.enter().worker.address().to_bytes())
}

/// # Safety
/// `packed` is a worker's address, of ours or of UCX's.
pub(super) unsafe fn read_address(packed: *const u8) -> Answer<Address> {
    // SAFETY: the caller's promise.
    Ok(Address::from_bytes(unsafe { unpack(ADDRESS, packed, "address") }?)?)
}

pub(super) unsafe extern "C" fn ucp_worker_release_address(_worker: Pointer, address: Pointer) {
    // SAFETY: it came from `pack`.
    unsafe { libc::free(address) }
}

pub(super) unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    attr: Fields<ucp_worker_address_attr_t>,
) -> Status {
    // SAFETY: UCP's headers ask for a worker's address.
    let address = unsafe { read_address(address) };
    Status::of(|| address.map(|address| attr.worker_uid().set(address.worker)))
}

pub(super) struct RemoteKey {
    pub(super) remote: Remote,
    pub(super) is_gpu: bool,
    worker: *const Worker,
    /// The client's own view of the memory, once it has asked for one.
    alias: OnceLock<Alias>,
}

pub(super) extern "C" fn ucp_rkey_pack(
    _context: Pointer,
    mapping: &Mapping,
    key: Out<'_, Pointer>,
    len: Out<'_, usize>,
) -> Status {
    let is_gpu = mapping.memory_type != UCS_MEMORY_TYPE_HOST;
    let packed = pack(KEY, &checksummed(&[&[is_gpu.into()], &mapping.window.layout.to_bytes()]));
    key.write(packed.0);
    len.write(packed.1);
    Status::OK
}

pub(super) extern "C" fn ucp_memh_pack(
    mapping: &Mapping,
    params: Fields<ucp_memh_pack_params_t>,
    key: Out<'_, Pointer>,
    len: Out<'_, usize>,
) -> Status {
    if params.flags().get().is_some_and(|flags| flags & UCP_MEMH_PACK_FLAG_EXPORT != 0) {
        return unsupported("exporting a memory handle", "pack a remote key");
    }
    ucp_rkey_pack(Pointer::default(), mapping, key, len)
}

/// It is `ucp_memh_buffer_release` too.
pub(super) unsafe extern "C" fn ucp_rkey_buffer_release(key: Pointer) {
    // SAFETY: it came from `pack`.
    unsafe { libc::free(key) }
}

pub(super) unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &Endpoint,
    packed: *const u8,
    key: Out<'_, Box<RemoteKey>>,
) -> Status {
    Status::of(|| {
        // SAFETY: UCP's headers ask for a packed key.
        let body = verified(unsafe { unpack(KEY, packed, "remote key") }?, &[])
            .and_then(<[u8]>::split_first);
        let fields =
            body.and_then(|(&is_gpu, mut rest)| Some((is_gpu != 0, Layout::read(&mut rest)?)));
        let (is_gpu, layout) = fields
            .ok_or_else(|| invalid("a remote key is garbled; pass on all that was packed"))?;
        let remote = Remote::new(endpoint.id.peer, layout);
        key.write(Box::new(RemoteKey {
            remote,
            is_gpu,
            worker: endpoint.worker(),
            alias: OnceLock::new(),
        }));
        Ok(())
    })
}

pub(super) extern "C" fn ucp_rkey_destroy(_key: Box<RemoteKey>) {}

/// Keys to different peers are never equal, since each names its own.
pub(super) extern "C" fn ucp_rkey_compare(
    _worker: Pointer,
    first: &RemoteKey,
    second: &RemoteKey,
    _params: Pointer,
    order: Out<'_, i32>,
) -> Status {
    let identity = |key: &RemoteKey| (key.remote.peer, key.remote.layout.id);
    order.write(identity(first).cmp(&identity(second)) as i32);
    Status::OK
}

impl RemoteKey {
    /// The core's own view of a peer's heap moves as it grows, so the client gets another.
    fn map(&self) -> Option<Alias> {
        let Remote { peer, layout, .. } = self.remote;
        layout.heap_offset?;
        // SAFETY: a key is destroyed before its endpoint's worker.
        let mut worker = unsafe { &*self.worker }.enter();
        let map = |engine: &mut crate::engine::Engine| {
            engine.dial(peer);
            engine.wait_without_handlers(|engine| engine.has_answered(peer)).ok()?;
            // SAFETY: the window lies in the view of the peer's heap.
            unsafe { Alias::new(engine.mapped_bytes(&self.remote)?.0, layout.len as usize, None) }
                .ok()
        };
        worker.run(map).ok()?
    }
}

pub(super) extern "C" fn ucp_rkey_ptr(
    key: &RemoteKey,
    address: u64,
    pointer: Out<'_, *mut u8>,
) -> Status {
    Status::of(|| {
        let Remote { peer, layout, .. } = key.remote;
        let offset = address.checked_sub(layout.address).filter(|&offset| offset < layout.len);
        let offset = offset.ok_or(Status(UCS_ERR_INVALID_ADDR))? as usize;
        let start = match peer {
            PeerId::OWN if !key.is_gpu => {
                Some(std::ptr::with_exposed_provenance_mut(layout.address as usize))
            }
            _ => {
                let map = || key.map().map(|alias| key.alias.get_or_init(|| alias));
                key.alias.get().or_else(map).map(|alias| alias.start().as_ptr())
            }
        };
        pointer.write(start.ok_or(Status(UCS_ERR_UNREACHABLE))?.wrapping_add(offset));
        Ok(())
    })
}
