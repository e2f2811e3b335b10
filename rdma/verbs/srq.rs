//! A rail's shared receive queue. All peers' frames arrive in its slots, so a peer needs none.
#![allow(unsafe_code)]

use std::{array, io, ptr, sync::Arc};

use ibverbs_sys as sys;

use super::{
    device::{Device, Slots, required_op},
    handle::{Handle, check},
};
use crate::rdma::nic::{FRAME_OFFSET, LONGEST_FRAME, SLAB, SLOT};

/// Set in the `wr_id` of a receive. The lower bits hold the slot.
pub(super) const FRAME_ID: u64 = 1 << 63;
/// Slots are reposted this many at a time, or if there are few, at once.
const BATCH: usize = 16;

#[derive(Debug)]
pub(super) struct Srq {
    pub(super) queue: Handle<sys::ibv_srq>,
    /// None until a peer is to send frames. All but the last have [`SLAB`] slots.
    slabs: Vec<Slots>,
    count: usize,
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
        Ok(Self {
            queue,
            slabs: Vec::new(),
            count: 0,
            released: Vec::new(),
            most,
            device: Arc::clone(device),
        })
    }

    pub(super) fn has_slots(&self) -> bool {
        self.count != 0
    }

    /// Makes that many slots, or as many as the limit on locked memory allows.
    pub(super) fn ensure_slots(&mut self, wanted: usize) -> io::Result<()> {
        while self.count < wanted.min(self.most) {
            let count = SLAB.min(self.most - self.count);
            match Slots::new(&self.device, count, SLOT) {
                Ok(slab) => {
                    self.released.extend(self.count as u32..(self.count + count) as u32);
                    self.count += count;
                    self.slabs.push(slab);
                }
                Err(_) if self.count != 0 => self.most = self.count,
                Err(error) if count < 4 => return Err(error),
                Err(_) => self.most = count / 2,
            }
        }
        self.post()
    }

    /// A slot's slab, and its place there.
    #[inline]
    fn locate(&self, slot: u32) -> (&Slots, u32) {
        (&self.slabs[slot as usize / SLAB], slot % SLAB as u32)
    }

    /// For a slot whose frame has arrived.
    #[inline]
    pub(super) fn frame(&self, slot: u32, len: u32) -> &[u8] {
        let (slab, slot) = self.locate(slot);
        // SAFETY: the device is done with the slot, and gets it back only through `&mut self`.
        unsafe { &*slab.bytes(slot, FRAME_OFFSET, len as usize) }
    }

    #[inline]
    pub(super) fn release(&mut self, slot: u32) {
        self.released.push(slot);
        if self.released.len() >= BATCH.min(self.count / 8) {
            // What could not be posted is tried again with the next slot.
            let _ = self.post();
        }
    }

    fn post(&mut self) -> io::Result<()> {
        let post = required_op(self.device.ops.post_srq_recv)?;
        while !self.released.is_empty() {
            let batch = &self.released[..self.released.len().min(BATCH)];
            let slot = |at: usize| batch[at.min(batch.len() - 1)];
            let mut entries: [_; BATCH] = array::from_fn(|at| {
                let (slab, slot) = self.locate(slot(at));
                slab.entry(slot, FRAME_OFFSET, LONGEST_FRAME)
            });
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
