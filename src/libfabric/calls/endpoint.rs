//! `fi_endpoint` and `fi_cm`.

use std::ffi::c_int;

use super::{atomics, messages, object::*, rma};
use crate::libfabric::{
    abi::*,
    info::{RECEIVE_FLAGS, SEND_FLAGS},
};

pub(super) fn set_ops(ep: &mut fid_ep) {
    (ep.ops, ep.cm) = (OPS, CM_OPS);
    (ep.msg, ep.tagged) = (messages::MSG_OPS, messages::TAGGED_OPS);
    (ep.rma, ep.atomic) = (rma::OPS, atomics::OPS);
}

/// `fi_control`, which only endpoints have.
pub(super) unsafe extern "C" fn control(fid: *mut fid, command: c_int, argument: Raw) -> c_int {
    // SAFETY: by contract.
    code(|| unsafe {
        if (*fid).fclass != FI_CLASS_EP as usize {
            return Err(Errno::NOT_OFFERED);
        }
        Object::of(fid).control_ep(|ep| match command as u32 {
            FI_ENABLE => ep.av.map(drop).ok_or(Errno::NO_AV),
            command @ (FI_GETOPSFLAG | FI_SETOPSFLAG) => {
                let flags = argument.cast::<u64>().as_mut().ok_or(Errno::INVALID)?;
                let (defaults, known) = match *flags & (FI_TRANSMIT | FI_RECV) {
                    FI_TRANSMIT => (&mut ep.send_flags, SEND_FLAGS),
                    FI_RECV => (&mut ep.receive_flags, RECEIVE_FLAGS),
                    _ => return Err(Errno::INVALID),
                };
                match *flags & !(FI_TRANSMIT | FI_RECV) {
                    _ if command == FI_GETOPSFLAG => *flags = *defaults,
                    new if new & !known == 0 => *defaults = new,
                    _ => return Err(Errno::BAD_FLAGS),
                }
                Ok(())
            }
            _ => Err(Errno::NOT_OFFERED),
        })
    })
}

fn check_option(level: c_int, name: c_int) -> Answer {
    let known = (level as u32, name as u32) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
    if known { Ok(()) } else { Err(Errno::NO_OPTION) }
}

const OPS: *mut fi_ops_ep = ops! {
    fi_ops_ep {}
    absent { tx_ctx, rx_ctx, rx_size_left, tx_size_left }
    fn cancel(fid: *mut fid, context: Raw) {
        Object::of(fid).on_ep(|ep, common| ep.cancel(common, context.expose_provenance()))
    }
    fn getopt(fid: *mut fid, level: c_int, name: c_int, value: Raw, len: *mut usize) {
        check_option(level, name)?;
        Object::of(fid).control_ep(|ep| copy_out(&ep.multi_recv.min_free.to_ne_bytes(), value, len))
    }
    fn setopt(fid: *mut fid, level: c_int, name: c_int, value: Source, len: usize) {
        check_option(level, name)?;
        let value = value.cast::<usize>().as_ref().filter(|_| len == size_of::<usize>());
        Object::of(fid).control_ep(|ep| {
            ep.multi_recv.min_free = *value.ok_or(Errno::INVALID)?;
            Ok(())
        })
    }
};

const CM_OPS: *mut fi_ops_cm = ops! {
    fi_ops_cm {}
    absent { setname, getpeer, connect, listen, accept, reject, shutdown, join }
    fn getname(fid: *mut fid, name: Raw, len: *mut usize) {
        Object::of(fid).control_ep(|ep| copy_out(&ep.worker.address().to_name(), name, len))
    }
};
