//! An open device: its attributes, its protection domain, and memory that is registered with it.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    io,
    net::Ipv6Addr,
    ptr, slice,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
};

use ibverbs::{GidEntry, ibv_access_flags as Flags};
use ibverbs_sys as sys;
use memmap2::{MmapOptions, MmapRaw};

use super::{
    events::Events,
    handle::{Handle, check},
};
use crate::rdma::{nic::Span, rail::Path, registry::Access};

pub(super) const NOT_ACTIVE: &str =
    "the port is not active; check its cable, and its interface or subnet manager";
const FULL_MEMBER: u16 = 0x8000;

/// How packets ask to go through the fabric.
#[derive(Clone, Copy, Debug)]
pub(super) struct Service {
    pub(super) traffic_class: u8,
    pub(super) level: u8,
    /// The one GID that may be used. The same address may stand at several indexes, for different VLANs.
    pub(super) gid_index: Option<u8>,
}

#[derive(Debug)]
pub(super) struct Device {
    pub(super) domain: Handle<sys::ibv_pd>,
    pub(super) context: Handle<sys::ibv_context>,
    pub(super) limits: sys::ibv_device_attr,
    /// The data path, which `verbs.h` reaches by inline functions.
    pub(super) ops: sys::ibv_context_ops,
    events: Events,
    /// The index of the GID that was last used.
    last_gid: AtomicU8,
}

impl Device {
    pub(super) fn open(name: &CStr) -> io::Result<Arc<Self>> {
        let mut count = 0;
        // SAFETY: the list has `count` devices, and an opened one outlives it.
        let context = unsafe {
            // Before Linux 5.12, a fork would otherwise take registered pages from the parent.
            if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
                sys::ibv_fork_init();
            }
            let list = sys::ibv_get_device_list(&raw mut count);
            if list.is_null() {
                return Err(io::Error::last_os_error());
            }
            let mut devices = slice::from_raw_parts(list, count as usize).iter();
            let context = match devices.find(|&&it| CStr::from_ptr((*it).name.as_ptr()) == name) {
                Some(&device) if (*device).transport_type == sys::IBV_TRANSPORT_IB => {
                    Handle::new(sys::ibv_open_device(device), sys::ibv_close_device)
                }
                _ => Err(io::Error::new(
                    io::ErrorKind::Unsupported,
                    "it is neither InfiniBand nor RoCE",
                )),
            };
            sys::ibv_free_device_list(list);
            context?
        };
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is open, and the domain is dropped before it.
        unsafe {
            check(sys::ibv_query_device(context.raw(), &raw mut limits))?;
            let domain = Handle::new(sys::ibv_alloc_pd(context.raw()), sys::ibv_dealloc_pd)?;
            let (ops, last_gid) = ((*context.raw()).ops, AtomicU8::new(0));
            let events = Events::new(&context)?;
            Ok(Arc::new(Self { domain, ops, context, limits, events, last_gid }))
        }
    }

    pub(super) fn port(&self, port: u8) -> io::Result<sys::ibv_port_attr> {
        let mut attributes = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills an older struct, which this one begins with.
        check(unsafe {
            sys::ibv_query_port(self.context.raw(), port, (&raw mut attributes).cast())
        })?;
        Ok(attributes)
    }

    pub(super) fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != sys::IBV_ATOMIC_NONE
    }

    /// A device without atomics refuses the flag.
    pub(super) fn atomic_access(&self) -> Flags {
        if self.has_atomics() { Flags::IBV_ACCESS_REMOTE_ATOMIC } else { Flags(0) }
    }

    /// The port's LID, which is zero on RoCE, or why it cannot be used now.
    pub(super) fn port_state(&self, port: u8) -> Result<u16, String> {
        let failed = |why| format!("its device has failed ({why}); see the kernel's log");
        if let Some(event) = self.events.fatal(&self.context) {
            return Err(failed(event.to_owned()));
        }
        let attributes = self.port(port).map_err(|error| failed(error.to_string()))?;
        match attributes.state {
            sys::ibv_port_state::IBV_PORT_ACTIVE if is_ethernet(&attributes) => Ok(0),
            sys::ibv_port_state::IBV_PORT_ACTIVE => Ok(attributes.lid),
            _ => Err(NOT_ACTIVE.into()),
        }
    }

    /// The port's entries that we can use. The table may have holes, and changes with the addresses.
    pub(super) fn gids(&self, port: u8) -> io::Result<Vec<GidEntry>> {
        let ports = (1..=self.limits.phys_port_cnt).filter_map(|port| self.port(port).ok());
        let room = ports.map(|port| port.gid_tbl_len as usize).sum();
        let mut table = vec![sys::ibv_gid_entry::default(); room];
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the table has `room` entries of `size` bytes.
        let count = unsafe {
            sys::_ibv_query_gid_table(self.context.raw(), table.as_mut_ptr(), room, 0, size)
        };
        check(count.min(0) as i32)?;
        Ok(table[..count as usize].iter().filter_map(|&entry| usable(entry, port)).collect())
    }

    /// One entry, which is far cheaper than the table.
    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let (mut entry, size) = (sys::ibv_gid_entry::default(), size_of::<sys::ibv_gid_entry>());
        let (context, index) = (self.context.raw(), index.into());
        // SAFETY: the context is open, and the entry has `size` bytes.
        check(unsafe {
            sys::_ibv_query_gid_ex(context, port.into(), index, &raw mut entry, 0, size)
        })
        .ok()?;
        usable(entry, port)
    }

    /// The index of the partition that is `wanted`. With no wish, the first of which the port is a full member, or
    /// else the first.
    pub(super) fn partition(&self, port: u8, count: u16, wanted: Option<u16>) -> Option<u16> {
        let key = |index: u16| {
            let mut key = 0;
            // SAFETY: the context is open.
            let code = unsafe {
                sys::ibv_query_pkey(self.context.raw(), port, index.into(), &raw mut key)
            };
            if code == 0 { u16::from_be(key) } else { 0 }
        };
        let find = |fits: &dyn Fn(u16) -> bool| (0..count).find(|&index| fits(key(index)));
        match wanted {
            Some(wanted) => {
                find(&|key| key == wanted | FULL_MEMBER).or_else(|| find(&|key| key == wanted))
            }
            None => find(&|key| key > FULL_MEMBER).or(Some(0)),
        }
    }

    /// Fails while the port is down. A GID that comes back may do so at another index.
    pub(super) fn address_vector(
        &self,
        port: u8,
        path: &Path,
        service: Service,
    ) -> io::Result<sys::ibv_ah_attr> {
        let is_ours = |entry: &GidEntry| {
            address_of(entry) == path.from
                && service.gid_index.is_none_or(|index| entry.gid_index == u32::from(index))
        };
        // Relaxed: it is only a guess.
        let entry = match self.gid(port, self.last_gid.load(Relaxed)).filter(is_ours) {
            None => self.gids(port)?.into_iter().find(is_ours),
            guessed => guessed,
        };
        let entry =
            entry.ok_or_else(|| io::Error::other("the port is down, or lost its address"))?;
        self.last_gid.store(entry.gid_index as u8, Relaxed);
        let mut vector = sys::ibv_ah_attr {
            dlid: path.lid,
            sl: service.level,
            port_num: port,
            ..Default::default()
        };
        if path.global {
            (vector.is_global, vector.grh.traffic_class) = (1, service.traffic_class);
            vector.grh.dgid = sys::ibv_gid { raw: path.to.octets() };
            (vector.grh.sgid_index, vector.grh.hop_limit) = (entry.gid_index as u8, 64);
        }
        Ok(vector)
    }

    /// This is safe because registering changes no byte. Posting a request is the `unsafe` step.
    pub(super) fn register(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: Access,
        shift: u64,
    ) -> io::Result<MemoryRegion> {
        // Relaxed ordering lets PCIe reorder the writes before a completion, and is much faster on
        // EPYC. A window's owner looks at its bytes with no completion. Old kernels ignore the flag.
        let relaxed = Flags::IBV_ACCESS_RELAXED_ORDERING;
        let (write, read) = (Flags::IBV_ACCESS_LOCAL_WRITE, Flags::IBV_ACCESS_REMOTE_READ);
        let flags = match access {
            Access::Source => read | relaxed,
            Access::Target => write | relaxed,
            Access::Buffer => read | write | relaxed,
            Access::Window => read | write | Flags::IBV_ACCESS_REMOTE_WRITE,
            Access::Word => write | self.atomic_access(),
        };
        let start = ptr::with_exposed_provenance_mut(address);
        let alias = shift.wrapping_add(address as u64);
        // SAFETY: the kernel checks the range, and the region keeps the domain.
        let region = unsafe {
            let region = sys::ibv_reg_mr_iova2(self.domain.raw(), start, len, alias, flags.0);
            Handle::new(region, sys::ibv_dereg_mr)?
        };
        Ok(MemoryRegion { region, _device: Arc::clone(self) })
    }
}

pub(super) fn is_ethernet(port: &sys::ibv_port_attr) -> bool {
    u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET
}

/// An address vector has eight bits for the index.
fn usable(entry: sys::ibv_gid_entry, port: u8) -> Option<GidEntry> {
    Some(GidEntry::from(entry)).filter(|entry| {
        entry.port_num == u32::from(port)
            && entry.gid_type != sys::IBV_GID_TYPE_ROCE_V1
            && entry.gid_index <= u8::MAX.into()
    })
}

pub(super) fn address_of(entry: &GidEntry) -> Ipv6Addr {
    (u128::from(entry.gid.subnet_prefix()) << 64 | u128::from(entry.gid.interface_id())).into()
}

#[derive(Debug)]
pub(super) struct MemoryRegion {
    region: Handle<sys::ibv_mr>,
    _device: Arc<Device>,
}

impl MemoryRegion {
    /// The local key and the remote key.
    #[inline]
    pub(super) fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and its keys never change.
        unsafe { ((*self.region.raw()).lkey, (*self.region.raw()).rkey) }
    }
}

/// Registered memory of our own, in equal parts.
#[derive(Debug)]
pub(super) struct Slots {
    region: MemoryRegion,
    memory: MmapRaw,
    size: usize,
}

impl Slots {
    pub(super) fn new(device: &Arc<Device>, count: usize, size: usize) -> io::Result<Self> {
        let memory = MmapRaw::from(MmapOptions::new().len(count * size).map_anon()?);
        let start = memory.as_mut_ptr().expose_provenance();
        Ok(Self { region: device.register(start, memory.len(), Access::Target, 0)?, memory, size })
    }

    pub(super) fn count(&self) -> u32 {
        (self.memory.len() / self.size) as u32
    }

    /// Part of a slot. Panics unless it lies within.
    #[inline]
    pub(super) fn bytes(&self, slot: u32, offset: usize, len: usize) -> *mut [u8] {
        let start = slot as usize * self.size;
        assert!(start < self.memory.len() && offset + len <= self.size);
        ptr::slice_from_raw_parts_mut(self.memory.as_mut_ptr().wrapping_add(start + offset), len)
    }

    #[inline]
    pub(super) fn entry(&self, slot: u32, offset: usize, len: usize) -> sys::ibv_sge {
        let address = self.bytes(slot, offset, len).addr() as u64;
        entry(Span { address, len: len as u32, key: self.region.keys().0 })
    }
}

#[inline]
pub(super) fn entry(span: Span) -> sys::ibv_sge {
    sys::ibv_sge { addr: span.address, length: span.len, lkey: span.key }
}

/// One of [`Device::ops`], all of which a provider with queue pairs has.
#[inline]
pub(super) fn required_op<F>(operation: Option<F>) -> io::Result<F> {
    operation.ok_or_else(|| io::ErrorKind::Unsupported.into())
}
