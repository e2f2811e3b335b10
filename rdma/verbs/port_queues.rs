//! One worker's queues on one rail, which all share one completion queue.
#![allow(unsafe_code)]

use std::{ffi::CStr, io, os::fd::BorrowedFd, ptr, sync::Arc};

use ibverbs::{ibv_wc, ibv_wc_status as Status};
use ibverbs_sys as sys;
use rustc_hash::FxHashMap;

use super::{
    datagrams::{DATAGRAM_ID, Datagrams},
    device::{Device, Service, is_ethernet},
    handle::Handle,
    queue_pair::{PortShared, Qp},
    srq::{FRAME_ID, Srq},
    survey::OpenPort,
};
use crate::rdma::{
    nic::{
        Arrived, Completion, Fault, MOST_QUEUE_PAIRS, MOST_SLOTS, QUEUE_PAIR_BYTES, QueuePair,
        Rail, SLOT, slots_for,
    },
    rail::{RailAddress, most_gids},
    registry::memlock_limit,
};

const MOST_DATAGRAMS: usize = 256;
/// More outstanding reads than this add nothing.
const MOST_READS: i32 = 16;
const LEAST_QUEUE_PAIRS: usize = 8;
const POLL_BATCH: usize = 16;

/// The fields are in the order in which they must be destroyed.
#[derive(Debug)]
pub(super) struct PortQueues {
    pub(super) pairs: FxHashMap<u32, Qp>,
    /// Made with the first reliable pair, so that a job within one machine pays nothing for it.
    pub(super) srq: Option<Srq>,
    pub(super) datagrams: Datagrams,
    pub(super) shared: PortShared,
    channel: Handle<sys::ibv_comp_channel>,
    _device: Arc<Device>,
    polled: [ibv_wc; POLL_BATCH],
    rail: u8,
    slots: usize,
    /// A completion event has been requested, and has not been received yet.
    armed: bool,
}

impl PortQueues {
    /// Opens the queues of rail number `rail`, out of `rails` in all, on a card that `sharers` workers may use.
    pub(super) fn open(
        rail: u8,
        found: &OpenPort,
        rails: usize,
        sharers: usize,
        service: Service,
    ) -> io::Result<(Self, Rail)> {
        let OpenPort { device, port, attributes, gids, partition, .. } = found;
        // Most of a limit on locked memory is left for the user's buffers, and for other workers.
        let share = memlock_limit().map_or(usize::MAX, |limit| limit as usize / 8 / rails);
        let most_entries = (device.limits.max_cqe as usize).min(2 * MOST_SLOTS);
        let slots = (share / SLOT).min(most_entries / 2).clamp(4, MOST_SLOTS);
        let ud_receives = (slots / 8).clamp(2, MOST_DATAGRAMS);
        let entries = (slots * 8).max(256).min(most_entries) - 1;
        // A software link has two queue pairs. Half of the card's are left for other rails and other programs.
        let pairs =
            (2 * (share / QUEUE_PAIR_BYTES)).min(device.limits.max_qp as usize / 2 / sharers);
        let queue_pairs =
            (pairs / (1 + usize::from(port.software))).clamp(LEAST_QUEUE_PAIRS, MOST_QUEUE_PAIRS);

        // SAFETY: the context is open, and the fields are dropped in the right order.
        let (channel, completions) = unsafe {
            let context = device.context.raw();
            let channel =
                Handle::new(sys::ibv_create_comp_channel(context), sys::ibv_destroy_comp_channel)?;
            let queue =
                sys::ibv_create_cq(context, entries as i32, ptr::null_mut(), channel.raw(), 0);
            let queue = Handle::new(queue, sys::ibv_destroy_cq)?;
            (channel, Arc::new(queue))
        };
        let shared = PortShared {
            completions,
            device: Arc::clone(device),
            port: port.number,
            partition: *partition,
            software: port.software,
            service,
        };
        let datagrams = Datagrams::new(&shared, ud_receives as u32 / 2, ud_receives as u32)?;
        let reads = device.limits.max_qp_rd_atom.min(device.limits.max_qp_init_rd_atom);
        let address = RailAddress {
            gids: gids.iter().copied().take(most_gids(rails)).collect(),
            lid: if is_ethernet(attributes) { 0 } else { attributes.lid },
            datagrams: datagrams.pair.number(),
            mtu: attributes.active_mtu as u8,
            reads: reads.clamp(1, MOST_READS) as u8,
            farness: 0,
            // IBV_QPF_GRH_REQUIRED, as on a virtual function.
            global: attributes.flags & 1 != 0,
        };
        let description = Rail {
            name: format!("{}:{}", port.device, port.number),
            address,
            longest: attributes.max_msg_sz as usize,
            // A restart may leave a second set of the datagrams' completions.
            requests: entries - slots - 3 * ud_receives,
            queue_pairs,
            speed: port.speed,
            software: port.software,
            has_atomics: device.has_atomics(),
        };
        let queues = Self {
            pairs: FxHashMap::default(),
            srq: None,
            datagrams,
            shared,
            channel,
            _device: Arc::clone(device),
            polled: Default::default(),
            rail,
            slots,
            armed: false,
        };
        rustix::io::ioctl_fionbio(queues.alarm(), true)?;
        Ok((queues, description))
    }

    /// Readable from the first completion after [`arm`](Self::arm), until the next `arm`.
    pub(super) fn alarm(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    pub(super) fn port_state(&self) -> Result<u16, String> {
        self.shared.device.port_state(self.shared.port)
    }

    pub(super) fn create(&mut self, frames: bool) -> io::Result<u32> {
        let srq = match &mut self.srq {
            Some(srq) => srq,
            none => none.insert(Srq::new(&self.shared.device, self.slots)?),
        };
        if frames {
            srq.ensure_slots(slots_for(self.pairs.len() + 1))?;
        }
        let pair = Qp::reliable(&self.shared, Some(&srq.queue))?;
        let number = pair.number();
        self.pairs.insert(number, pair);
        Ok(number)
    }

    #[inline]
    pub(super) fn pair(&self, number: u32) -> io::Result<&Qp> {
        self.pairs.get(&number).ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub(super) fn arm(&mut self) {
        let (queue, mut which, mut context) =
            (self.shared.completions.raw(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel and its one queue are alive. Destroying the queue would wait for any
        // event that had not been acknowledged.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw(), &raw mut which, &raw mut context) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
                self.armed = false;
            }
            if let (false, Some(notify)) = (self.armed, self.shared.device.ops.req_notify_cq) {
                self.armed = notify(queue, 0) == 0;
            }
        }
    }

    #[inline]
    pub(super) fn poll(&mut self, into: &mut Vec<Completion>) -> bool {
        let Some(poll) = self.shared.device.ops.poll_cq else { return false };
        // SAFETY: the call fills at most the entries that it is given.
        let count = unsafe {
            poll(self.shared.completions.raw(), POLL_BATCH as i32, self.polled.as_mut_ptr())
        };
        for at in 0..count.max(0) as usize {
            let done = self.polled[at];
            into.extend(self.interpret(&done));
        }
        count > 0
    }

    /// The kind of request is read from `wr_id`, because a failed completion has no valid opcode.
    #[inline]
    fn interpret(&mut self, done: &ibv_wc) -> Option<Completion> {
        let (id, on) = (done.wr_id(), QueuePair { rail: self.rail, number: done.qp_num });
        if id & DATAGRAM_ID != 0 {
            let bytes = self.datagrams.complete(done)?;
            return Some(Completion::Datagram { rail: self.rail, bytes });
        }
        if id & FRAME_ID == 0 {
            let result = done.error().map_or(Ok(()), |(status, _)| Err(fault(status)));
            return Some(Completion::Done { on, id, result });
        }
        let Some(number) = done.imm_data().map(u32::from_be) else {
            self.srq.as_mut()?.release(id as u32);
            return None;
        };
        let frame = Arrived { rail: self.rail, slot: id as u32, len: done.len() as u32 };
        Some(Completion::Frame { on, frame, number })
    }
}

#[cold]
pub(super) fn fault(status: Status::Type) -> Fault {
    if let Status::IBV_WC_REM_ACCESS_ERR | Status::IBV_WC_LOC_PROT_ERR = status {
        return Fault::Access;
    }
    // SAFETY: the library has a static string for every status.
    Fault::Link(
        unsafe { CStr::from_ptr(sys::ibv_wc_status_str(status)) }.to_str().unwrap_or_default(),
    )
}
