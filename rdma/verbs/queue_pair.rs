//! RC and UD queue pairs: creation, state transitions and posting.
#![allow(unsafe_code)]

use std::{io, ptr, sync::Arc};

use ibverbs::{ibv_access_flags as Flags, ibv_qp_type};
use ibverbs_sys::{
    self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state as QpState, ibv_send_flags as Send,
    ibv_wr_opcode as Opcode,
};

use super::{
    device::{Device, Service, entry, required_op},
    extended,
    handle::{Handle, check},
};
use crate::rdma::{
    atomics::CardAtomic,
    nic::{QUEUE_PAIR_BYTES, SEND_QUEUE, Work},
    rail::Path,
};

/// The power of two by which 4.096 µs is multiplied for one try, and the retries. Both come to `RETRY_SPAN`. A software
/// device's deep queue needs long tries, and Soft-RoCE takes 7 to mean for ever.
const TRIES: (u8, u8) = (17, 7);
const SOFTWARE_TRIES: (u8, u8) = (18, 3);
/// For ever: a peer whose slots are all full is busy, and not dead.
const RNR_RETRIES: u8 = 7;
/// How long a sender waits for such a peer: about 1 ms, so that many do not congest it, or where a retry takes a CPU, 10 ms.
const RNR_TIMER: u8 = 13;
const SOFTWARE_RNR_TIMER: u8 = 20;
/// Verbs cannot be asked for `max_inline_data`, so these are tried in turn. The first fills four of
/// mlx5's WQE blocks.
const INLINE: [u32; 4] = [204, 128, 32, 0];
/// mlx5 makes each entry of a send queue long enough for every operation that is asked for. With these and the atomics it adds 52 bytes
/// to the inline ones, and with its default set 196.
const OPERATIONS: u32 = sys::IBV_QP_EX_WITH_SEND_WITH_IMM
    | sys::IBV_QP_EX_WITH_RDMA_WRITE
    | sys::IBV_QP_EX_WITH_RDMA_READ;
const ATOMICS: u32 =
    sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
const _: () = assert!(
    (SEND_QUEUE * (52 + INLINE[0] as usize).next_multiple_of(64)).next_power_of_two()
        <= QUEUE_PAIR_BYTES
);

/// What all of a worker's queue pairs on one port share.
#[derive(Clone, Debug)]
pub(super) struct PortShared {
    pub(super) completions: Arc<Handle<sys::ibv_cq>>,
    pub(super) device: Arc<Device>,
    pub(super) port: u8,
    pub(super) partition: u16,
    pub(super) software: bool,
    pub(super) service: Service,
}

#[derive(Debug)]
pub(super) struct Qp {
    pub(super) handle: Handle<sys::ibv_qp>,
    pub(super) shared: PortShared,
    inline: u32,
}

impl Qp {
    /// A reliable pair that receives into `srq`, which must outlive it.
    pub(super) fn reliable(
        shared: &PortShared,
        srq: Option<&Handle<sys::ibv_srq>>,
    ) -> io::Result<Self> {
        let make = |max_inline_data| {
            let cap = sys::ibv_qp_cap {
                max_send_wr: SEND_QUEUE as u32,
                max_send_sge: 1,
                max_inline_data,
                ..Default::default()
            };
            Self::new(
                shared,
                ibv_qp_type::IBV_QPT_RC,
                srq.map_or(ptr::null_mut(), Handle::raw),
                cap,
            )
        };
        let pair =
            INLINE[1..].iter().fold(make(INLINE[0]), |pair, &less| pair.or_else(|_| make(less)))?;
        let access = Flags::IBV_ACCESS_REMOTE_READ
            | Flags::IBV_ACCESS_REMOTE_WRITE
            | shared.device.atomic_access();
        let attributes = sys::ibv_qp_attr { qp_access_flags: access.0, ..Default::default() };
        pair.initialise(attributes, Mask::IBV_QP_ACCESS_FLAGS)?;
        Ok(pair)
    }

    pub(super) fn unreliable(shared: &PortShared, sends: u32, receives: u32) -> io::Result<Self> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: sends,
            max_recv_wr: receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        Self::new(shared, ibv_qp_type::IBV_QPT_UD, ptr::null_mut(), cap)
    }

    fn new(
        shared: &PortShared,
        qp_type: ibv_qp_type::Type,
        srq: *mut sys::ibv_srq,
        cap: sys::ibv_qp_cap,
    ) -> io::Result<Self> {
        let (send_cq, recv_cq) = (shared.completions.raw(), shared.completions.raw());
        let mut wanted =
            sys::ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, ..Default::default() };
        let operations = OPERATIONS | if shared.device.has_atomics() { ATOMICS } else { 0 };
        // SAFETY: the pair keeps the domain and the completion queue, and is dropped first.
        let handle = unsafe {
            let is_reliable = qp_type == ibv_qp_type::IBV_QPT_RC;
            let narrow =
                is_reliable.then(|| extended::create_qp(&shared.device, &mut wanted, operations));
            // Not every provider has that call.
            let pair = narrow
                .flatten()
                .unwrap_or_else(|| sys::ibv_create_qp(shared.device.domain.raw(), &raw mut wanted));
            Handle::new(pair, sys::ibv_destroy_qp)?
        };
        Ok(Self { handle, shared: shared.clone(), inline: wanted.cap.max_inline_data })
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number never changes.
        unsafe { (*self.handle.raw()).qp_num }
    }

    pub(super) fn initialise(
        &self,
        mut attributes: sys::ibv_qp_attr,
        more: Mask,
    ) -> io::Result<()> {
        (attributes.port_num, attributes.pkey_index) = (self.shared.port, self.shared.partition);
        let mask = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | more;
        self.modify(QpState::IBV_QPS_INIT, attributes, mask)
    }

    /// A real device refuses any attribute that the change of state does not call for.
    pub(super) fn modify(
        &self,
        state: QpState::Type,
        mut attributes: sys::ibv_qp_attr,
        mask: Mask,
    ) -> io::Result<()> {
        attributes.qp_state = state;
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair is alive.
        check(unsafe { sys::ibv_modify_qp(self.handle.raw(), &raw mut attributes, mask) })
    }

    pub(super) fn connect(&self, path: &Path, theirs: u32, psn: u32) -> io::Result<()> {
        let PortShared { device, port, software, service, .. } = &self.shared;
        let (timeout, retry_cnt) = if *software { SOFTWARE_TRIES } else { TRIES };
        let attributes = sys::ibv_qp_attr {
            ah_attr: device.address_vector(*port, path, *service)?,
            path_mtu: path.mtu.into(),
            dest_qp_num: theirs,
            rq_psn: psn & 0xff_ffff,
            sq_psn: psn & 0xff_ffff,
            max_dest_rd_atomic: path.reads,
            max_rd_atomic: path.reads,
            min_rnr_timer: if *software { SOFTWARE_RNR_TIMER } else { RNR_TIMER },
            timeout,
            retry_cnt,
            rnr_retry: RNR_RETRIES,
            ..Default::default()
        };
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY;
        self.modify(QpState::IBV_QPS_RTR, attributes, to_receive)?;
        self.modify(QpState::IBV_QPS_RTS, attributes, to_send)
    }

    pub(super) fn halt(&self) -> io::Result<()> {
        self.modify(QpState::IBV_QPS_ERR, sys::ibv_qp_attr::default(), Mask(0))
    }

    /// # Safety
    /// As for [`Nic::post`](crate::rdma::nic::Nic::post).
    #[inline]
    pub(super) unsafe fn post(&self, id: u64, signal: bool, work: Work) -> io::Result<()> {
        let mut request = sys::ibv_send_wr { wr_id: id, ..Default::default() };
        let (opcode, span) = match work {
            Work::Frame(bytes, number) => {
                request.__bindgen_anon_1.imm_data = number.to_be();
                (Opcode::IBV_WR_SEND_WITH_IMM, Some(bytes))
            }
            // The key of an empty write is not checked.
            Work::Probe => (Opcode::IBV_WR_RDMA_WRITE, None),
            Work::Read(ours, theirs) | Work::Write(ours, theirs) => {
                (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (theirs.address, theirs.key);
                let is_read = matches!(work, Work::Read(..));
                (
                    if is_read { Opcode::IBV_WR_RDMA_READ } else { Opcode::IBV_WR_RDMA_WRITE },
                    Some(ours),
                )
            }
            Work::Atomic(ours, theirs, atomic) => {
                let (opcode, compare_add, swap) = match atomic {
                    CardAtomic::Add(value) => (Opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, value, 0),
                    CardAtomic::CompareSwap { expected, new } => {
                        (Opcode::IBV_WR_ATOMIC_CMP_AND_SWP, expected, new)
                    }
                };
                (request.wr.atomic.remote_addr, request.wr.atomic.rkey) =
                    (theirs.address, theirs.key);
                (request.wr.atomic.compare_add, request.wr.atomic.swap) = (compare_add, swap);
                (opcode, Some(ours))
            }
        };
        request.opcode = opcode;
        // An entry of no bytes would mean 2 GiB to some devices, so a probe has none.
        let mut list = span.map(entry);
        if let Some(entry) = &mut list {
            if entry.length <= self.inline && matches!(work, Work::Frame(..) | Work::Write(..)) {
                request.send_flags |= Send::IBV_SEND_INLINE.0;
            }
            (request.sg_list, request.num_sge) = (entry, 1);
        }
        if signal {
            request.send_flags |= Send::IBV_SEND_SIGNALED.0;
        }
        // SAFETY: the caller's promise.
        unsafe { self.post_request(&mut request) }
    }

    /// # Safety
    /// What the request points to stays valid until it is over.
    #[inline]
    pub(super) unsafe fn post_request(&self, request: &mut sys::ibv_send_wr) -> io::Result<()> {
        let post = required_op(self.shared.device.ops.post_send)?;
        // SAFETY: the caller's promise.
        check(unsafe { post(self.handle.raw(), request, &mut ptr::null_mut()) })
    }
}
