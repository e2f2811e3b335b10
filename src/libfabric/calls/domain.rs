//! `fi_domain` and `fi_mr`.

use super::{atomics, av, endpoint, object::*, queues};
use crate::{
    engine::rma::WindowMemory,
    libfabric::{abi::*, info::Info},
};

type Parent = *mut fid_domain;

pub(super) const OPS: *mut fi_ops_domain = ops! {
    fi_ops_domain {}
    absent { scalable_ep, poll_open, stx_ctx, srx_ctx, query_collective }
    fn av_open(domain: Parent, attr: *mut fi_av_attr, out: *mut *mut fid_av, context: Raw) {
        let attr = attr.as_mut().ok_or(Errno::INVALID)?;
        if !attr.name.is_null() || attr.flags & !FI_SYMMETRIC != 0 {
            return Err(Errno::NOT_OFFERED);
        }
        if attr.type_ == FI_AV_UNSPEC {
            attr.type_ = FI_AV_TABLE;
        }
        let object = Object::of(domain).child(|it| Ok(it.common.avs.insert(Default::default())))?;
        object.publish((FI_CLASS_AV, out, context), |av| av.ops = av::OPS)
    }
    fn cq_open(domain: Parent, attr: *mut fi_cq_attr, out: *mut *mut fid_cq, context: Raw) {
        let object = queues::open_queue(Object::of(domain), attr.as_mut().ok_or(Errno::INVALID)?)?;
        object.publish((FI_CLASS_CQ, out, context), |queue| queue.ops = queues::QUEUE_OPS)
    }
    fn cntr_open(domain: Parent, attr: *mut fi_cntr_attr, out: *mut *mut fid_cntr, context: Raw) {
        let attr = attr.as_ref().ok_or(Errno::INVALID)?;
        let is_plain = attr.events == FI_CNTR_EVENTS_COMP && attr.flags == 0;
        if !is_plain || !queues::WAITS.contains(&attr.wait_obj) {
            return Err(Errno::NOT_OFFERED);
        }
        let object = Object::of(domain)
            .child(|it| Ok(it.common.completions.counters.insert(Default::default())))?;
        object.publish((FI_CLASS_CNTR, out, context), |counter| counter.ops = queues::COUNTER_OPS)
    }
    fn endpoint(domain: Parent, info: *mut fi_info, out: *mut Ep, context: Raw) {
        let object = Object::of(domain).child(|it| it.open_endpoint(&Info::from_hints(info)))?;
        object.publish((FI_CLASS_EP, out, context), endpoint::set_ops)
    }
    fn query_atomic(_domain: Parent, of: u32, op: u32, out: *mut fi_atomic_attr, family: u64) {
        atomics::width(family, of, op).map(|size| out.write(fi_atomic_attr { count: 1, size }))
    }
};

pub(super) const MR_OPS: *mut fi_ops_mr = ops! {
    fi_ops_mr {}
    fn reg(
        domain: *mut fid, start: Source, len: usize, access: u64, _offset: u64, _key: u64,
        flags: u64, out: *mut *mut fid_mr, context: Raw,
    ) {
        register(domain, bytes(start, len)?, [access, flags], out, context)
    }
    fn regv(
        domain: *mut fid, list: List, count: usize, access: u64, _offset: u64, _key: u64,
        flags: u64, out: *mut *mut fid_mr, context: Raw,
    ) {
        register(domain, listed(list, count)?, [access, flags], out, context)
    }
    fn regattr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) {
        let &fi_mr_attr { iov_count, access, context, .. } = attr.as_ref().ok_or(Errno::INVALID)?;
        // The list comes first. From libfabric 1.20 it is in a union, and so has another path.
        let list = attr.cast::<List>().read();
        register(domain, listed(list, iov_count)?, [access, flags], out, context)
    }
};

unsafe fn register(
    domain: *mut fid,
    bytes: *mut [u8],
    [access, flags]: [u64; 2],
    out: *mut *mut fid_mr,
    context: Raw,
) -> Answer {
    if flags != 0 {
        return Err(Errno::BAD_FLAGS);
    }
    // SAFETY: by contract, which also keeps the bytes valid until the region is closed.
    unsafe {
        let (home, rights) =
            (Object::of(domain).home(), access & (FI_REMOTE_READ | FI_REMOTE_WRITE));
        let key = home.regions.add(WindowMemory::new(bytes), rights);
        let object = Object::new(home, key as usize);
        object.publish((FI_CLASS_MR, out, context), |region| region.key = key)
    }
}
