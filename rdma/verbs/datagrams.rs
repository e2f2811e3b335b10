//! A rail's UD queue pair, which carries the messages that connect the RC ones.
#![allow(unsafe_code)]

use std::{
    io,
    net::Ipv6Addr,
    ptr,
    time::{Duration, Instant},
};

use ibverbs::ibv_wc;
use ibverbs_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as QpState};
use rustc_hash::FxHashMap;

use super::{
    device::{Slots, required_op},
    handle::{Handle, check},
    queue_pair::{PortShared, Qp},
};
use crate::rdma::{nic::LONGEST_DATAGRAM, rail::Path};

/// Set in the `wr_id` of a datagram. The lower bits hold the restart count and the slot.
pub(super) const DATAGRAM_ID: u64 = 1 << 62;
/// A Q_Key with its top bit set would need privileges.
const QKEY: u32 = 0x6e77_0001;
/// A UD receive buffer starts with room for a GRH.
const GRH_LEN: usize = 40;
const MOST_HANDLES: usize = 1024;

/// Our GID's index, and the far port.
type Destination = (u8, Ipv6Addr, u16);

#[derive(Debug)]
pub(super) struct Datagrams {
    pub(super) pair: Qp,
    handles: FxHashMap<Destination, Handle<sys::ibv_ah>>,
    /// On RoCE, `ibv_create_ah` blocks for up to a second if the neighbour does not answer. Such a
    /// destination is not tried again until this time.
    unresolved: FxHashMap<Destination, Instant>,
    /// The first `sends` are for sending.
    slots: Slots,
    sends: u32,
    free: Vec<u32>,
    restarts: u16,
}

impl Datagrams {
    pub(super) fn new(shared: &PortShared, sends: u32, receives: u32) -> io::Result<Self> {
        let count = (sends + receives) as usize;
        let mut datagrams = Self {
            pair: Qp::unreliable(shared, sends, receives)?,
            handles: FxHashMap::default(),
            unresolved: FxHashMap::default(),
            slots: Slots::new(&shared.device, count, GRH_LEN + LONGEST_DATAGRAM)?,
            sends,
            free: Vec::new(),
            restarts: 0,
        };
        datagrams.start()?;
        Ok(datagrams)
    }

    /// False if there is no free slot. One that cannot be sent counts as lost.
    pub(super) fn send(&mut self, path: &Path, bytes: &[u8]) -> bool {
        let Some(&slot) = self.free.last() else { return false };
        let Some(handle) = self.handle(path) else { return true };
        let mut entry = self.slots.entry(slot, 0, bytes.len());
        let mut request = sys::ibv_send_wr {
            wr_id: self.id(slot),
            sg_list: &raw mut entry,
            num_sge: 1,
            opcode: sys::ibv_wr_opcode::IBV_WR_SEND,
            send_flags: sys::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        request.wr.ud.ah = handle;
        (request.wr.ud.remote_qpn, request.wr.ud.remote_qkey) = (path.datagrams, QKEY);
        // SAFETY: a free slot is ours alone. It and the handle are kept until the send is over.
        let posted = unsafe {
            (*self.slots.bytes(slot, 0, bytes.len())).copy_from_slice(bytes);
            self.pair.post_request(&mut request)
        };
        match posted {
            Ok(()) => _ = self.free.pop(),
            Err(_) => self.restart(),
        }
        true
    }

    /// Returns the datagram, if one has arrived.
    pub(super) fn complete(&mut self, done: &ibv_wc) -> Option<Box<[u8]>> {
        let slot = done.wr_id() as u32;
        if done.wr_id() != self.id(slot) {
            return None;
        }
        if !done.is_valid() {
            self.restart();
            return None;
        }
        if slot < self.sends {
            self.free.push(slot);
            return None;
        }
        let len = done.len().saturating_sub(GRH_LEN);
        // SAFETY: the device is done with the slot.
        let bytes = unsafe { &*self.slots.bytes(slot, GRH_LEN, len) }.into();
        if self.receive(slot).is_err() {
            self.restart();
        }
        Some(bytes)
    }

    fn id(&self, slot: u32) -> u64 {
        DATAGRAM_ID | u64::from(self.restarts) << 32 | u64::from(slot)
    }

    fn start(&mut self) -> io::Result<()> {
        let attributes = sys::ibv_qp_attr { qkey: QKEY, ..Default::default() };
        self.free = (0..self.sends).collect();
        self.pair.initialise(attributes, Mask::IBV_QP_QKEY)?;
        (self.sends..self.slots.count()).try_for_each(|slot| self.receive(slot))?;
        self.pair.modify(QpState::IBV_QPS_RTR, attributes, Mask(0))?;
        self.pair.modify(QpState::IBV_QPS_RTS, attributes, Mask::IBV_QP_SQ_PSN)
    }

    /// One failed send puts the queue pair in an error state. Peers know its number, so it is reset
    /// and not replaced.
    #[cold]
    fn restart(&mut self) {
        if self.pair.modify(QpState::IBV_QPS_RESET, sys::ibv_qp_attr::default(), Mask(0)).is_ok() {
            self.restarts = self.restarts.wrapping_add(1);
            self.handles.clear();
            // If this fails, so does the next send, which tries again.
            let _ = self.start();
        }
    }

    fn receive(&self, slot: u32) -> io::Result<()> {
        let mut entry = self.slots.entry(slot, 0, GRH_LEN + LONGEST_DATAGRAM);
        let (wr_id, next) = (self.id(slot), ptr::null_mut());
        let mut request = sys::ibv_recv_wr { wr_id, next, sg_list: &raw mut entry, num_sge: 1 };
        let post = required_op(self.pair.shared.device.ops.post_recv)?;
        // SAFETY: the slots outlive the pair, and this one is not read until it completes.
        check(unsafe { post(self.pair.handle.raw(), &raw mut request, &mut ptr::null_mut()) })
    }

    fn handle(&mut self, path: &Path) -> Option<*mut sys::ibv_ah> {
        let PortShared { device, port, service, .. } = &self.pair.shared;
        let vector = device.address_vector(*port, path, *service);
        // A handle holds on to its GID's entry even when the address has gone.
        if (vector.is_err() || self.handles.len() >= MOST_HANDLES)
            && self.free.len() == self.sends as usize
        {
            self.handles.clear();
        }
        let mut vector = vector.ok()?;
        let destination = (vector.grh.sgid_index, path.to, path.lid);
        if let Some(handle) = self.handles.get(&destination) {
            return Some(handle.raw());
        }
        let start = Instant::now();
        if self.unresolved.get(&destination).is_some_and(|&until| start < until) {
            return None;
        }
        // SAFETY: the handle is dropped before the device, which `slots` keeps.
        let made = unsafe {
            Handle::new(
                sys::ibv_create_ah(device.domain.raw(), &raw mut vector),
                sys::ibv_destroy_ah,
            )
        };
        let Ok(handle) = made else {
            // However many destinations fail, retrying them takes a fifth of the time at most.
            let pause = (start.elapsed() * 5).min(Duration::from_secs(10));
            let pause = pause * (self.unresolved.len() as u32 + 1);
            self.unresolved.insert(destination, start + pause);
            return None;
        };
        // The rail works, so the others may too.
        self.unresolved.clear();
        Some(self.handles.entry(destination).or_insert(handle).raw())
    }
}
