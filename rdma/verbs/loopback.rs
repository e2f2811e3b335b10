//! A queue pair that is connected to itself, for one atomic at a time.
#![allow(unsafe_code)]

use std::{io, ptr, slice, sync::Arc, thread, time::Instant};

use ibverbs::ibv_wc;
use ibverbs_sys as sys;

use super::{
    device::{Slots, required_op},
    handle::Handle,
    port_queues::fault,
    queue_pair::{PortShared, Qp},
};
use crate::rdma::{
    atomics::{AtomicLoopback, CardAtomic},
    nic::{RETRY_SPAN, Span, Work},
    rail::{self, RailAddress},
};

/// The queue pair comes first, so that it is destroyed before the memory that it writes.
#[derive(Debug)]
pub(super) struct Loopback {
    pair: Qp,
    result: Slots,
}

impl Loopback {
    pub(super) fn new(port: &PortShared, address: &RailAddress) -> io::Result<Self> {
        let (context, own) = (port.device.context.raw(), slice::from_ref(address));
        // SAFETY: the context is open, and the queue pair drops this before the device.
        let completions = unsafe {
            let queue = sys::ibv_create_cq(context, 1, ptr::null_mut(), ptr::null_mut(), 0);
            Arc::new(Handle::new(queue, sys::ibv_destroy_cq)?)
        };
        let result = Slots::new(&port.device, 1, size_of::<u64>())?;
        let pair = Qp::reliable(&PortShared { completions, ..port.clone() }, None)?;
        let path = rail::pair(own, own, true).pop().ok_or(io::ErrorKind::HostUnreachable)?;
        pair.connect(&path, pair.number(), 0)?;
        Ok(Self { pair, result })
    }
}

impl AtomicLoopback for Loopback {
    fn apply(&mut self, word: Span, atomic: CardAtomic) -> io::Result<u64> {
        let PortShared { device, completions, software, .. } = &self.pair.shared;
        let (poll, mut done) = (required_op(device.ops.poll_cq)?, ibv_wc::default());
        let sys::ibv_sge { addr: address, length: len, lkey: key } = self.result.entry(0, 0, 8);
        let start = Instant::now();
        // SAFETY: the result outlives the queue pair, and is read only after the completion.
        unsafe {
            self.pair.post(0, true, Work::Atomic(Span { address, len, key }, word, atomic))?;
            while poll(completions.raw(), 1, &raw mut done) < 1 {
                // A software queue pair may stick, and needs a CPU.
                if start.elapsed() > 2 * RETRY_SPAN {
                    return Err(io::ErrorKind::TimedOut.into());
                } else if *software {
                    thread::yield_now();
                }
            }
            match done.error() {
                None => Ok(self.result.bytes(0, 0, 8).cast::<u64>().read_volatile()),
                Some((status, _)) => Err(io::Error::other(fault(status).to_string())),
            }
        }
    }
}
