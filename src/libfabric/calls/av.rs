//! `fi_av`.

use std::{
    ffi::{c_char, c_int},
    slice,
};

use super::{object::*, queues::copy_text};
use crate::Address;
use crate::libfabric::{abi::*, av::Name, domain::Domain};

pub(super) const OPS: *mut fi_ops_av = ops! {
    fi_ops_av { straddr: straddr }
    absent { insertsvc, insertsym }
    /// Returns how many names were valid. Each list that is given has `count` items.
    fn insert(
        av: *mut fid_av, names: Source, count: usize, out: *mut fi_addr_t, flags: u64, errors: Raw,
    ) {
        if flags & !(FI_MORE | FI_SYNC_ERR) != 0 {
            return Err(Errno::BAD_FLAGS);
        }
        let wants_errors = flags & FI_SYNC_ERR != 0;
        if count != 0 && (names.is_null() || (wants_errors && errors.is_null())) {
            return Err(Errno::INVALID);
        }
        Object::of(av).control(|Domain { common, .. }, av| {
            let mut valid = 0;
            for at in 0..count {
                let index = Address::from_name(&*names.cast::<Name>().add(at))
                    .map(|address| common.avs[av].insert(address))
                    .map_err(|error| common.completions.report(&error));
                if !out.is_null() {
                    out.add(at).write(index.unwrap_or(NO_ADDRESS));
                }
                if wants_errors {
                    errors.cast::<c_int>().add(at).write(index.err().map_or(0, |errno| errno.0));
                }
                valid += usize::from(index.is_ok());
            }
            Ok(valid)
        })
    }
    fn remove(av: *mut fid_av, addresses: *mut fi_addr_t, count: usize, _flags: u64) {
        if addresses.is_null() {
            return Err(Errno::INVALID);
        }
        Object::of(av).control(|domain, av| {
            slice::from_raw_parts(addresses, count).iter().try_for_each(|&address| {
                let users = domain.eps.iter_mut().filter(|(_, ep)| ep.av == Some(av));
                // The index may come to name another peer.
                users.for_each(|(_, ep)| _ = ep.peers.get_mut(address as usize).map(Option::take));
                domain.common.avs[av].remove(address)
            })
        })
    }
    fn lookup(av: *mut fid_av, address: fi_addr_t, name: Raw, len: *mut usize) {
        let found = Object::of(av).control(|it, at| it.common.avs[at].get(address).map(Address::to_name));
        match copy_out(&found?, name, len) {
            // Here a name that is cut short is no error.
            Err(Errno::TOO_SMALL) => Ok(()),
            answer => answer,
        }
    }
};

unsafe extern "C" fn straddr(
    _: *mut fid_av,
    name: Source,
    text: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: by contract.
    unsafe {
        // Hosts log it, so it has no secret.
        let address = Address::from_name(&*name.cast())
            .map(|it| format!("{:016x}", it.worker))
            .unwrap_or_default();
        let whole = format!("nearwire://{address}");
        copy_text(whole.as_bytes(), text, len.replace(whole.len() + 1));
    }
    text
}
