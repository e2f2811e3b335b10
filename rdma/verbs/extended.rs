//! `ibv_create_qp_ex`, which `verbs.h` has only as an inline function.
#![allow(unsafe_code)]

use ibverbs_sys as sys;

use super::device::Device;

type CreateQp =
    unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_qp_init_attr_ex) -> *mut sys::ibv_qp;

/// The part of `verbs_context` that lies just before an extended context. It grows only at its front.
#[repr(C)]
struct Operations {
    create_qp_ex: Option<CreateQp>,
    _others: [usize; 5],
    /// Of all of `verbs_context`.
    size: usize,
}

/// Makes a queue pair that can post only these `operations`, and notes what it holds in `wanted`. `None` if the
/// provider has not.
///
/// # Safety
/// As for `ibv_create_qp`.
pub(super) unsafe fn create_qp(
    device: &Device,
    wanted: &mut sys::ibv_qp_init_attr,
    operations: u32,
) -> Option<*mut sys::ibv_qp> {
    let context = device.context.raw();
    let sys::ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. } = *wanted;
    let mut extended = sys::ibv_qp_init_attr_ex {
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        comp_mask: sys::IBV_QP_INIT_ATTR_PD | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: device.domain.raw(),
        send_ops_flags: operations.into(),
        ..Default::default()
    };
    // SAFETY: the context is open. Its mark says that `size` lies before it, and that says that the function does.
    let pair = unsafe {
        ((*context).abi_compat.addr() == usize::MAX).then_some(())?;
        let before = context.cast::<Operations>().wrapping_sub(1);
        ((*before).size >= size_of::<Operations>() + size_of::<sys::ibv_context>()).then_some(())?;
        (*before).create_qp_ex?(context, &raw mut extended)
    };
    (!pair.is_null()).then(|| {
        wanted.cap = extended.cap;
        pair
    })
}
