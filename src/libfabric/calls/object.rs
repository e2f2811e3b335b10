//! What all entry points use: the objects that C holds, tables of functions, and argument checks.

use std::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
    mem::{self, MaybeUninit},
    ptr,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::engine::{Backoff, rma::Directory};
use crate::libfabric::{
    abi::*,
    domain::Domain,
    endpoint::{Common, FiEndpoint},
    lock::DomainLock,
};

/// The longest sleep. Another thread may fill a queue, or signal it, without waking a worker.
const MAX_SLEEP: Duration = Duration::from_millis(1);

/// A pointer to one of libfabric's `fi_ops_*` tables. It lists the fields that are ordinary
/// functions, then those that return `FI_ENOSYS`, and then defines the others in place. The body of
/// each of those is `unsafe` and gives an `Answer`, which becomes the return code.
///
/// The remaining fields are null, which libfabric allows only for those added since 1.5.
macro_rules! ops {
    (
        $table:ident { $($field:ident: $function:expr),* $(,)? }
        $(absent { $($absent:ident),* })?
        $($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*
    ) => {{
        $($(#[$doc])* unsafe extern "C" fn $name<R: Code>($($argument: $type),*) -> R {
            // SAFETY: by contract.
            code(#[inline(always)] || unsafe { $body })
        })*
        static OPS: $table = {
            // SAFETY: it holds a size and optional functions.
            let mut ops: $table = unsafe { std::mem::zeroed() };
            ops.size = size_of::<$table>();
            $(ops.$field = Some($function);)*
            $($(ops.$absent = Some(Absent::FUNCTION);)*)?
            $(ops.$name = Some($name);)*
            ops
        };
        (&raw const OPS).cast_mut()
    }};
}
pub(super) use ops;

/// A type of function pointer, with a function of that type that returns `FI_ENOSYS`.
pub(super) trait Absent {
    const FUNCTION: Self;
}

/// Implements [`Absent`] for up to this many arguments.
macro_rules! absent {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: Code, $first, $($rest),*> Absent for unsafe extern "C" fn($first, $($rest),*) -> R {
            const FUNCTION: Self = {
                extern "C" fn absent<R: Code, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    code::<R, ()>(|| Err(Errno::NOT_OFFERED))
                }
                absent
            };
        }
        absent!($($rest)*);
    };
}
absent!(A B C D E F G H);

/// The types of return codes, `int` and `ssize_t`.
pub(super) trait Code: TryFrom<isize> + Default {}
impl Code for c_int {}
impl Code for isize {}

/// What a call returns on success: zero, or a count.
pub(super) trait Success: Sized {
    fn count(self) -> isize {
        0
    }
}
impl Success for () {}
impl Success for usize {
    fn count(self) -> isize {
        self as isize
    }
}

/// Runs a call, and returns its count or its negated error number.
#[inline(always)]
pub(super) fn code<R: Code, T: Success>(call: impl FnOnce() -> Answer<T>) -> R {
    call().map_or_else(|Errno(number)| -number as isize, T::count).try_into().unwrap_or_default()
}

pub(super) type Ep = *mut fid_ep;
pub(super) type Raw = *mut c_void;
pub(super) type Raws = *mut *mut c_void;
pub(super) type Source = *const c_void;
pub(super) type List = *const iovec;

/// A domain behind its lock, and what needs no entry to it.
pub(super) struct LockedDomain {
    pub(super) domain: UnsafeCell<Domain>,
    pub(super) lock: DomainLock,
    /// MPI libraries may register memory for each transfer, so that holds up no data call.
    pub(super) regions: Arc<Directory>,
    /// The version of libfabric that the caller was written for, which fixes the sizes of its structs.
    pub(super) api_version: u32,
}

/// What every `fid_*` pointer that C holds points to.
#[repr(C)]
pub(super) struct Object {
    /// One of the `fid_*` structs, of which this is the longest. Each starts with a `fid`.
    public: MaybeUninit<fid_ep>,
    /// Null for a fabric or an event queue. A domain cannot be closed before its objects are.
    pub(super) home: *const LockedDomain,
    /// Its number in the domain.
    pub(super) index: usize,
    /// For a completion queue, the length of an entry.
    pub(super) stride: usize,
}

/// The functions that every object has.
const FID_OPS: *mut fi_ops = ops! {
    fi_ops { control: super::endpoint::control }
    absent { ops_open }
    fn close(fid: *mut fid) {
        let (object, class) = (Object::of(fid), (*fid).fclass as u32);
        if class == FI_CLASS_MR {
            object.home().regions.remove(object.index as u64);
        } else if !object.home.is_null() {
            object.control(|domain, index| domain.close(class, index))?;
        }
        if class == FI_CLASS_DOMAIN {
            // No other object is left to use it.
            drop(Box::from_raw(object.home.cast_mut()));
        }
        drop(Box::from_raw(fid.cast::<Object>()));
        Ok(())
    }
    /// A domain accepts an event queue, unless registrations are to be reported there.
    fn bind(fid: *mut fid, other: *mut fid, flags: u64) {
        let class = other.as_ref().map_or(FI_CLASS_UNSPEC, |other| other.fclass as u32);
        match ((*fid).fclass as u32, class, flags) {
            (FI_CLASS_DOMAIN, FI_CLASS_EQ, 0) | (FI_CLASS_EP, FI_CLASS_EQ, _) => Ok(()),
            (FI_CLASS_EP, FI_CLASS_AV | FI_CLASS_CQ | FI_CLASS_CNTR, _) => {
                let (object, other) = (Object::of(fid), Object::of(other));
                if other.home != object.home {
                    return Err(Errno(FI_EDOMAIN as c_int));
                }
                object.control_ep(|ep| ep.bind(class, other.index, flags))
            }
            (FI_CLASS_EP, ..) => Err(Errno::INVALID),
            _ => Err(Errno::NOT_OFFERED),
        }
    }
};

impl Object {
    pub(super) fn new(home: *const LockedDomain, index: usize) -> Self {
        Self { public: MaybeUninit::zeroed(), home, index, stride: 0 }
    }

    /// A new object of this one's domain, whose index `add` returns.
    pub(super) fn child(&self, add: impl FnOnce(&mut Domain) -> Answer<usize>) -> Answer<Self> {
        Ok(Self::new(self.home, self.control(|domain, _| add(domain))?))
    }

    /// Fills in the `fid`, has `fill` do the rest of the `fid_*` struct, and hands that to C.
    pub(super) unsafe fn publish<F>(
        self,
        (class, out, context): (u32, *mut *mut F, Raw),
        fill: impl FnOnce(&mut F),
    ) -> Answer {
        const { assert!(size_of::<F>() <= size_of::<fid_ep>()) };
        let public = Box::into_raw(Box::new(self)).cast::<F>();
        // SAFETY: `F` holds a `fid`, pointers and numbers, and `out` is valid by contract.
        unsafe {
            public.cast::<fid>().write(fid { fclass: class as usize, context, ops: FID_OPS });
            fill(&mut *public);
            out.write(public);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) unsafe fn of<'a, F>(public: *const F) -> &'a Self {
        // SAFETY: C has no other `F` with our functions.
        unsafe { &*public.cast() }
    }

    #[inline(always)]
    pub(super) fn home(&self) -> &LockedDomain {
        // SAFETY: see the field.
        unsafe { &*self.home }
    }

    /// Runs a data call: one that starts or cancels a transfer, or reads its completion.
    #[inline(always)]
    pub(super) fn enter<R>(&self, call: impl FnOnce(&mut Domain, usize) -> R) -> R {
        let LockedDomain { domain, lock, .. } = self.home();
        let _guard = lock.for_data();
        // SAFETY: the lock or the contract keeps other threads out, and no call enters twice.
        call(unsafe { &mut *domain.get() }, self.index)
    }

    /// Runs any other call, which is thread safe at every threading level.
    pub(super) fn control<R>(&self, call: impl FnOnce(&mut Domain, usize) -> R) -> R {
        let LockedDomain { domain, lock, .. } = self.home();
        let _guard = lock.for_control();
        // SAFETY: the lock keeps other threads out, and no call enters twice.
        call(unsafe { &mut *domain.get() }, self.index)
    }

    /// The same, on this endpoint.
    pub(super) fn control_ep(&self, call: impl FnOnce(&mut FiEndpoint) -> Answer) -> Answer {
        self.control(|domain, ep| call(&mut domain.eps[ep]))
    }

    /// Makes progress until `look` gives a value, or the milliseconds pass. Negative means never.
    pub(super) fn wait<R>(
        &self,
        milliseconds: c_int,
        mut look: impl FnMut(&mut Domain, usize) -> Option<R>,
    ) -> Option<R> {
        let limit = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
        let (start, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let (busy, found) =
                self.enter(|domain, index| (domain.poll_all(), look(domain, index)));
            if found.is_some() || start.elapsed() >= limit {
                return found;
            }
            if busy {
                backoff.reset();
            } else if !backoff.pause()
                && let Some(descriptors) = self.enter(|domain, _| domain.arm())
            {
                let watch = |fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
                let mut all = Vec::from_iter(descriptors.into_iter().map(watch));
                // SAFETY: the list is valid. A descriptor that has been closed only ends the sleep.
                unsafe { libc::poll(all.as_mut_ptr(), all.len() as _, MAX_SLEEP.as_millis() as _) };
            }
        }
    }

    /// Runs a call on this endpoint. After `FI_EAGAIN` it makes progress, for the caller's retry.
    #[inline(always)]
    pub(super) fn on_ep(
        &self,
        call: impl FnOnce(&mut FiEndpoint, &mut Common) -> Answer,
    ) -> Answer {
        self.enter(
            #[inline(always)]
            |domain, ep| {
                let answer = call(&mut domain.eps[ep], &mut domain.common);
                if answer == Err(Errno::AGAIN) {
                    domain.poll_all();
                }
                answer
            },
        )
    }
}

/// C passes null for no bytes.
#[inline(always)]
pub(super) fn bytes(start: *const c_void, len: usize) -> Answer<*mut [u8]> {
    match start.cast_mut().cast::<u8>() {
        start if !start.is_null() => Ok(ptr::slice_from_raw_parts_mut(start, len)),
        _ if len == 0 => Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)),
        _ => Err(Errno::INVALID),
    }
}

/// The only item of a list, whose limit is one.
#[inline(always)]
pub(super) unsafe fn sole<T: Copy>(items: *const T, count: usize) -> Answer<T> {
    // SAFETY: by contract.
    unsafe { items.as_ref() }.filter(|_| count == 1).copied().ok_or(Errno::INVALID)
}

/// A list of at most one buffer.
#[inline(always)]
pub(super) unsafe fn listed(list: *const iovec, count: usize) -> Answer<*mut [u8]> {
    if count == 0 {
        return bytes(ptr::null(), 0);
    }
    // SAFETY: by contract.
    let iovec { iov_base, iov_len } = unsafe { sole(list, count) }?;
    bytes(iov_base, iov_len)
}

/// Copies as much of `value` as there is room for, and sets `len` to all of it.
pub(super) unsafe fn copy_out(value: &[u8], to: *mut c_void, len: *mut usize) -> Answer {
    // SAFETY: by contract.
    unsafe {
        let room = mem::replace(len.as_mut().ok_or(Errno::INVALID)?, value.len());
        let count = room.min(value.len());
        bytes(to, count)?.cast::<u8>().copy_from(value.as_ptr(), count);
        if count == value.len() { Ok(()) } else { Err(Errno::TOO_SMALL) }
    }
}
