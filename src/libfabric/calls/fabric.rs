//! What libfabric's core calls: the provider's entry, `fi_getinfo`, the fabric and its event queues.

use std::{
    ffi::{c_char, c_int},
    ptr,
    sync::Arc,
    thread,
    time::Duration,
};

use super::{domain, object::*, queues};
use crate::{
    Config,
    libfabric::{
        abi::*,
        domain::Domain,
        info::{ANY_SOURCE, Info, NAME},
        lock::DomainLock,
    },
};

/// The core passes over a provider that is older than what the caller asks for, and MPICH asks for
/// the core's own version. Within a major version, the ABI only grows.
const NEWEST_API: u32 = 2 << 16 | 0xffff;
/// For each struct of an `fi_info`. The core may know longer ones than our headers, and reads zeros.
const ROOM: usize = 1024;

/// The entry point, which libfabric calls once it has loaded the library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    let number = |text: &str| text.parse().unwrap_or(0u32);
    let version =
        number(env!("CARGO_PKG_VERSION_MAJOR")) << 16 | number(env!("CARGO_PKG_VERSION_MINOR"));
    // The core keeps it, and writes to it.
    Box::leak(Box::new(fi_provider {
        version,
        fi_version: NEWEST_API,
        context: fi_context { internal: [ptr::null_mut(); 4] },
        name: NAME.as_ptr(),
        getinfo: Some(get_info),
        fabric: Some(open),
        cleanup: None,
    }))
}

unsafe extern "C" fn get_info(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    let offer = if version < (1 << 16 | 5) {
        Err("version")
    } else if node.is_null() && service.is_null() {
        // SAFETY: by contract.
        unsafe { Info::for_hints(&Info::from_hints(hints)) }
    } else {
        Err("node or service")
    };
    match offer {
        // SAFETY: by contract.
        Ok(offer) => code(|| unsafe { export_info(offer, out) }),
        Err(hint) => {
            let log = Config::from_env().map(|config| config.log).unwrap_or_default();
            log.info(format_args!("the libfabric provider cannot meet a request's {hint}"));
            -Errno::NO_DATA.0
        }
    }
}

/// Copies an offer to where `fi_freeinfo` can free it.
unsafe fn export_info(mut offer: Info, out: *mut *mut fi_info) -> Answer {
    fn allocate<T>(value: T) -> Answer<*mut T> {
        const { assert!(size_of::<T>() <= ROOM) };
        // SAFETY: the memory is new, and large and aligned enough.
        unsafe {
            let place = ptr::NonNull::new(libc::calloc(1, ROOM)).ok_or(Errno::NO_MEMORY)?.cast();
            place.write(value);
            Ok(place.as_ptr())
        }
    }
    // SAFETY: the name is a C string, and `out` is valid by contract.
    unsafe {
        offer.domain.name = libc::strdup(NAME.as_ptr());
        offer.fabric.name = libc::strdup(NAME.as_ptr());
        out.write(allocate(fi_info {
            src_addr: allocate(ANY_SOURCE)?.cast(),
            src_addrlen: ANY_SOURCE.len(),
            tx_attr: allocate(offer.tx)?,
            rx_attr: allocate(offer.rx)?,
            ep_attr: allocate(offer.endpoint)?,
            domain_attr: allocate(offer.domain)?,
            fabric_attr: allocate(offer.fabric)?,
            ..offer.info
        })?);
    }
    Ok(())
}

unsafe extern "C" fn open(_: *mut fi_fabric_attr, out: *mut Fabric, context: Raw) -> c_int {
    let object = Object::new(ptr::null(), 0);
    // SAFETY: by contract.
    code(|| unsafe { object.publish((FI_CLASS_FABRIC, out, context), |fabric| fabric.ops = OPS) })
}

type Fabric = *mut fid_fabric;

const OPS: *mut fi_ops_fabric = ops! {
    fi_ops_fabric {}
    absent { passive_ep, wait_open, trywait }
    fn domain(fabric: Fabric, info: *mut fi_info, out: *mut *mut fid_domain, context: Raw) {
        let lock = DomainLock::new(Info::from_hints(info).domain.threading == FI_THREAD_DOMAIN);
        // The core has set it since `open`.
        let (regions, api_version) = (Arc::default(), (*fabric).api_version);
        let domain = Domain::open(Arc::clone(&regions))?.into();
        let home = LockedDomain { domain, lock, regions, api_version };
        let object = Object::new(Box::into_raw(Box::new(home)), 0);
        let fill = |it: &mut fid_domain| (it.ops, it.mr) = (domain::OPS, domain::MR_OPS);
        object.publish((FI_CLASS_DOMAIN, out, context), fill)
    }
    fn eq_open(_fabric: Fabric, attr: *mut fi_eq_attr, out: *mut *mut fid_eq, context: Raw) {
        let attr = attr.as_ref().ok_or(Errno::INVALID)?;
        if attr.flags & FI_WRITE != 0 || !queues::WAITS.contains(&attr.wait_obj) {
            return Err(Errno::NOT_OFFERED);
        }
        Object::new(ptr::null(), 0).publish((FI_CLASS_EQ, out, context), |eq| eq.ops = EQ_OPS)
    }
};

/// An event queue stays empty, since there are no connection events and no asynchronous calls.
#[allow(unused_unsafe)]
const EQ_OPS: *mut fi_ops_eq = ops! {
    fi_ops_eq { strerror: queues::strerror }
    absent { write }
    fn read(_eq: *mut fid_eq, _event: *mut u32, _out: Raw, _len: usize, _flags: u64) {
        Err::<usize, _>(Errno::AGAIN)
    }
    fn readerr(_eq: *mut fid_eq, _out: *mut fi_eq_err_entry, _flags: u64) {
        Err::<usize, _>(Errno::AGAIN)
    }
    fn sread(
        _eq: *mut fid_eq, _event: *mut u32, _out: Raw, _len: usize, timeout: c_int, _flags: u64,
    ) {
        thread::sleep(u64::try_from(timeout).map_or(Duration::MAX, Duration::from_millis));
        Err::<usize, _>(Errno::AGAIN)
    }
};
