//! A rail's shared receive queue. All peers' frames arrive in its slots, so a peer needs none.
#![allow(unsafe_code)]

use std::{array, io, ptr, sync::Arc};

use ibverbs_sys as sys;

use super::{
    device::{Device, Slots, required_op},
    handle::{Handle, check},
};
use crate::rdma::nic::{FRAME_OFFSET, LONGEST_FRAME, SLOT};

/// Set in the `wr_id` of a receive. The lower bits hold the slot.
pub(super) const FRAME_ID: u64 = 1 << 63;
/// Slots are reposted this many at a time, or if there are few, at once.
const BATCH: usize = 16;

#[derive(Debug)]
pub(super) struct Srq {
    pub(super) queue: Handle<sys::ibv_srq>,
    /// None until a peer is to send frames.
    slots: Option<Slots>,
    released: Vec<u32>,
    most: usize,
    device: Arc<Device>,
}

impl Srq {
    pub(super) fn new(device: &Arc<Device>, most: usize) -> io::Result<Self> {
        let most = most.min(device.limits.max_srq_wr as usize);
        let mut wanted = sys::ibv_srq_init_attr::default();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (most as u32, 1);
        // SAFETY: this value keeps the domain, and drops the queue first.
        let queue = unsafe {
            let queue = sys::ibv_create_srq(device.domain.raw(), &raw mut wanted);
            Handle::new(queue, sys::ibv_destroy_srq)?
        };
        Ok(Self { queue, slots: None, released: Vec::new(), most, device: Arc::clone(device) })
    }

    /// Makes the slots, or as many as the limit on locked memory allows.
    pub(super) fn ensure_slots(&mut self) -> io::Result<()> {
        let mut count = self.most;
        while self.slots.is_none() {
            match Slots::new(&self.device, count, SLOT) {
                Ok(slots) => {
                    self.released.extend(0..slots.count());
                    self.slots = Some(slots);
                }
                Err(error) if count < 4 => return Err(error),
                Err(_) => count /= 2,
            }
        }
        self.post()
    }

    /// For a slot whose frame has arrived.
    #[inline]
    pub(super) fn frame(&self, slot: u32, len: u32) -> &[u8] {
        // SAFETY: the device is done with the slot, and gets it back only through `&mut self`.
        self.slots
            .as_ref()
            .map_or(&[], |slots| unsafe { &*slots.bytes(slot, FRAME_OFFSET, len as usize) })
    }

    #[inline]
    pub(super) fn release(&mut self, slot: u32) {
        self.released.push(slot);
        let count = self.slots.as_ref().map_or(0, Slots::count) as usize;
        if self.released.len() >= BATCH.min(count / 8) {
            // What could not be posted is tried again with the next slot.
            let _ = self.post();
        }
    }

    fn post(&mut self) -> io::Result<()> {
        let (Some(slots), post) = (&self.slots, required_op(self.device.ops.post_srq_recv)?) else {
            return Ok(());
        };
        while !self.released.is_empty() {
            let batch = &self.released[..self.released.len().min(BATCH)];
            let slot = |at: usize| batch[at.min(batch.len() - 1)];
            let mut entries: [_; BATCH] =
                array::from_fn(|at| slots.entry(slot(at), FRAME_OFFSET, LONGEST_FRAME));
            let mut requests = [sys::ibv_recv_wr::default(); BATCH];
            let (first, entries, mut bad) =
                (requests.as_mut_ptr(), entries.as_mut_ptr(), ptr::null_mut());
            // SAFETY: both arrays are as long as any batch. The slots outlive the queue, and nothing
            // borrows those that have been released.
            let (result, posted) = unsafe {
                for at in 0..batch.len() {
                    let next =
                        if at + 1 < batch.len() { first.add(at + 1) } else { ptr::null_mut() };
                    let wr_id = FRAME_ID | u64::from(slot(at));
                    *first.add(at) =
                        sys::ibv_recv_wr { wr_id, next, sg_list: entries.add(at), num_sge: 1 };
                }
                let result = check(post(self.queue.raw(), first, &raw mut bad));
                let failed = result.is_err() && !bad.is_null();
                (result, if failed { bad.offset_from_unsigned(first) } else { batch.len() })
            };
            self.released.drain(..posted);
            result?;
        }
        Ok(())
    }
}
