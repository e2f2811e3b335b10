//! What the provider offers, and whether that meets a caller's hints.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    mem,
};

use super::{abi::*, av::Name};

pub(super) const NAME: &CStr = c"nearwire";
/// An endpoint gets its name when it is opened, so an offer has this wildcard for its source.
pub(super) const ANY_SOURCE: Name = [0; size_of::<Name>()];
/// What goes straight into a lane, in one frame.
pub(super) const INJECT_SIZE: usize = 8 << 10;
const LONGEST: usize = 1 << 56;
/// Stands for any number: queues grow as they need.
const MANY: usize = 1 << 20;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
const ACCESS_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const SENDING: u64 = MESSAGES | ONE_SIDED | FI_SEND | FI_READ | FI_WRITE;
const RECEIVING: u64 = (CAPS & !SENDING & !REACH) | MESSAGES | ONE_SIDED;
const CAPS: u64 =
    MESSAGES | ONE_SIDED | MESSAGE_SIDES | ACCESS_SIDES | REACH | FI_DIRECTED_RECV | FI_MULTI_RECV;
const ORDER: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;
/// What one-sided operations ask of the caller.
const REGISTRATION: i32 = (FI_MR_ALLOCATED | FI_MR_PROV_KEY) as i32;

pub(super) const SEND_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub(super) const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// An `fi_info` and its parts, with no pointer set.
pub(super) struct Info {
    pub(super) info: fi_info,
    pub(super) tx: fi_tx_attr,
    pub(super) rx: fi_rx_attr,
    pub(super) endpoint: fi_ep_attr,
    pub(super) domain: fi_domain_attr,
    pub(super) fabric: fi_fabric_attr,
}

impl Info {
    // SAFETY: these are C structs, in which zero stands for "unspecified".
    const UNSPECIFIED: Self = unsafe { mem::zeroed() };

    /// Copies hints, whose names and addresses still point to the caller's.
    ///
    /// # Safety
    /// `hints` is null, or valid with all that it points to.
    pub(super) unsafe fn from_hints(hints: *const fi_info) -> Self {
        let mut all = Self::UNSPECIFIED;
        // SAFETY: the caller's promise.
        unsafe {
            let Some(&info) = hints.as_ref() else {
                // With no hints, the caller accepts every mode.
                all.domain.mr_mode = REGISTRATION;
                return all;
            };
            all.info = info;
            all.tx = *info.tx_attr.as_ref().unwrap_or(&all.tx);
            all.rx = *info.rx_attr.as_ref().unwrap_or(&all.rx);
            all.endpoint = *info.ep_attr.as_ref().unwrap_or(&all.endpoint);
            all.domain = *info.domain_attr.as_ref().unwrap_or(&all.domain);
            all.fabric = *info.fabric_attr.as_ref().unwrap_or(&all.fabric);
        }
        all
    }

    /// The `fi_info` that satisfies `hints`, or the name of the hint that cannot be met.
    ///
    /// # Safety
    /// The hints' names and source address are null or valid.
    pub(super) unsafe fn for_hints(hints: &Self) -> Result<Self, &'static str> {
        let offer = Self::defaults_for(hints);
        // SAFETY: the caller's promise.
        let is_other =
            |name: *mut c_char| !name.is_null() && unsafe { CStr::from_ptr(name) } != NAME;
        let Self { info, tx, rx, endpoint, domain, fabric } = hints;
        let is_any_source = info.src_addr.is_null()
            // SAFETY: the caller's promise. It has a name's length.
            || (info.src_addrlen == ANY_SOURCE.len() && unsafe { *info.src_addr.cast::<Name>() } == ANY_SOURCE);
        macro_rules! exceeds {
            ($($part:ident: $($field:ident),*;)*) => {
                [$($((hints.$part.$field > offer.$part.$field, stringify!($field)),)*)*]
            };
        }
        let sizes = exceeds! {
            tx: inject_size, size, iov_limit, rma_iov_limit;
            rx: size, iov_limit;
            endpoint: max_msg_size, max_order_raw_size, max_order_war_size, max_order_waw_size,
                tx_ctx_cnt, rx_ctx_cnt, auth_key_size;
            domain: cq_data_size, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx, max_ep_srx_ctx,
                mr_iov_limit, auth_key_size;
        };
        let caps = info.caps | tx.caps | rx.caps | domain.caps;
        let others = [
            (caps & !(CAPS | FI_REMOTE_CQ_DATA) != 0, "caps"),
            (info.addr_format != FI_FORMAT_UNSPEC, "addr_format"),
            (!(is_any_source && info.dest_addr.is_null()), "src_addr or dest_addr"),
            (![FI_EP_UNSPEC, FI_EP_RDM].contains(&endpoint.type_), "endpoint type"),
            (endpoint.protocol != FI_PROTO_UNSPEC, "protocol"),
            ((tx.msg_order | rx.msg_order) & !ORDER != 0, "msg_order"),
            (tx.comp_order | rx.comp_order != 0, "comp_order"),
            (tx.op_flags & !SEND_FLAGS | rx.op_flags & !RECEIVE_FLAGS != 0, "op_flags"),
            (*data_progress(&mut domain.clone()) == FI_PROGRESS_AUTO, "data_progress"),
            (offer.domain.mr_mode & !domain.mr_mode != 0, "mr_mode"),
            (is_other(domain.name) || is_other(fabric.name), "name"),
        ];
        let unmet = sizes.into_iter().chain(others).find(|&(unmet, _)| unmet);
        unmet.map_or(Ok(offer), |(_, hint)| Err(hint))
    }

    fn defaults_for(hints: &Self) -> Self {
        let mut offer = Self::UNSPECIFIED;
        let Self { info, tx, rx, endpoint, domain, fabric } = &mut offer;
        let or = |hint, default| if hint == 0 { default } else { hint };
        let can_register = REGISTRATION & !hints.domain.mr_mode == 0;
        let all = if can_register { CAPS } else { CAPS & !(ONE_SIDED | ACCESS_SIDES) };
        info.caps = capabilities(if hints.info.caps == 0 { all } else { hints.info.caps });

        (tx.caps, rx.caps) = (info.caps & SENDING, info.caps & RECEIVING);
        (tx.op_flags, rx.op_flags) = (hints.tx.op_flags, hints.rx.op_flags);
        (tx.msg_order, rx.msg_order) = (ORDER, ORDER);
        (tx.size, rx.size, tx.inject_size) = (MANY, MANY, INJECT_SIZE);
        (tx.iov_limit, tx.rma_iov_limit, rx.iov_limit) = (1, 1, 1);

        (endpoint.type_, endpoint.max_msg_size) = (FI_EP_RDM, LONGEST);
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);
        // Only atomics are ordered, and none is longer.
        endpoint.max_order_raw_size = size_of::<u64>();
        endpoint.max_order_war_size = size_of::<u64>();
        endpoint.max_order_waw_size = size_of::<u64>();
        // Any mask works. This is how libfabric spells 64 fields of one bit.
        endpoint.mem_tag_format = match hints.endpoint.mem_tag_format {
            0 => 0xaaaa_aaaa_aaaa_aaaa,
            format => format,
        };

        (domain.domain, fabric.fabric) = (hints.domain.domain, hints.fabric.fabric);
        domain.threading = or(hints.domain.threading, FI_THREAD_SAFE);
        domain.control_progress = or(hints.domain.control_progress, FI_PROGRESS_AUTO);
        *data_progress(domain) = FI_PROGRESS_MANUAL;
        domain.resource_mgmt = FI_RM_ENABLED;
        domain.av_type = or(hints.domain.av_type, FI_AV_TABLE);
        domain.mr_mode = if info.caps & ONE_SIDED == 0 { 0 } else { REGISTRATION };
        (domain.mr_key_size, domain.cq_data_size) = (size_of::<u64>(), size_of::<u32>());
        (domain.cq_cnt, domain.cntr_cnt, domain.mr_cnt) = (MANY, MANY, MANY);
        (domain.ep_cnt, domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (256, 256, 256);
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx, domain.mr_iov_limit) = (1, 1, 1);
        (domain.caps, domain.max_err_data) = (REACH, 1024);
        offer
    }
}

/// The primary capabilities that were asked for, with both sides of each unless one was named.
fn capabilities(asked: u64) -> u64 {
    let mut caps = asked | REACH;
    if asked & (MESSAGES | ONE_SIDED) == 0 {
        caps |= MESSAGES;
    }
    for (kinds, sides) in [(MESSAGES, MESSAGE_SIDES), (ONE_SIDED, ACCESS_SIDES)] {
        if caps & kinds != 0 && caps & sides == 0 {
            caps |= sides;
        }
    }
    caps
}

/// From libfabric 2 the field is in a union, so only its place is the same for all headers.
fn data_progress(domain: &mut fi_domain_attr) -> &mut fi_progress {
    const PLACE: usize = mem::offset_of!(fi_domain_attr, resource_mgmt) - size_of::<fi_progress>();
    // SAFETY: it is the field before `resource_mgmt`.
    unsafe { &mut *(&raw mut *domain).byte_add(PLACE).cast() }
}
