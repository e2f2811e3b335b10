//! `fi_cq` and `fi_cntr`.

use std::{
    ffi::{CStr, c_char, c_int},
    mem, ptr,
};

use super::object::*;
use crate::libfabric::{
    abi::*,
    completion::{Entry, ErrorEntry, FAILURES, Queue, SUCCESSES},
};

/// The wait objects that are never handed to the caller.
pub(super) const WAITS: [fi_wait_obj; 3] = [FI_WAIT_NONE, FI_WAIT_UNSPEC, FI_WAIT_YIELD];

/// From this version on, an error entry ends with `src_addr`. Our headers may be older.
const HAS_ERROR_SOURCE: u32 = 1 << 16 | 20;

pub(super) fn open_queue(domain: &Object, attributes: &mut fi_cq_attr) -> Answer<Object> {
    if !WAITS.contains(&attributes.wait_obj) || attributes.flags & !FI_AFFINITY != 0 {
        return Err(Errno::NOT_OFFERED);
    }
    if attributes.format == FI_CQ_FORMAT_UNSPEC {
        attributes.format = FI_CQ_FORMAT_CONTEXT;
    }
    let stride = match attributes.format {
        FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
        FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
        FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
        FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
        _ => return Err(Errno::INVALID),
    };
    let mut object =
        domain.child(|it| Ok(it.common.completions.queues.insert(Queue::default())))?;
    object.stride = stride;
    Ok(object)
}

pub(super) const QUEUE_OPS: *mut fi_ops_cq = ops! {
    fi_ops_cq { strerror: strerror }
    fn read(queue: *mut fid_cq, out: Raw, most: usize) {
        let object = Object::of(queue);
        object.enter(#[inline(always)] |domain, queue| {
            domain.poll_for(queue);
            take(&mut domain.common.completions.queues[queue], out, most, object.stride)
        })
    }
    fn sread(queue: *mut fid_cq, out: Raw, most: usize, _threshold: Source, timeout: c_int) {
        let object = Object::of(queue);
        let taken = object.wait(timeout, |domain, queue| {
            let queue = &mut domain.common.completions.queues[queue];
            let over = !queue.is_empty() || mem::take(&mut queue.signalled);
            over.then(|| take(queue, out, most, object.stride))
        });
        taken.unwrap_or(Err(Errno::AGAIN))
    }
    fn readfrom(queue: *mut fid_cq, out: Raw, most: usize, sources: *mut fi_addr_t) {
        without_sources(read(queue, out, most), sources)
    }
    fn sreadfrom(
        queue: *mut fid_cq, out: Raw, most: usize, sources: *mut fi_addr_t, threshold: Source,
        timeout: c_int,
    ) {
        without_sources(sread(queue, out, most, threshold, timeout), sources)
    }
    /// The error data is our own message, as a C string.
    fn readerr(queue: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) {
        let object = Object::of(queue);
        object.enter(|domain, queue| {
            let queue = &mut domain.common.completions.queues[queue];
            let (_, failure) = queue.failures.pop_front().ok_or(Errno::AGAIN)?;
            let ErrorEntry { entry, errno, excess, text, source } = failure;
            queue.last_text = text;
            let text = queue.last_text.as_deref().unwrap_or_default();
            // SAFETY: by contract. The caller's struct may end after `err_data_size`.
            out.cast::<Entry>().write(entry);
            ((*out).olen, (*out).err, (*out).prov_errno) = (excess, errno.0, errno.0);
            let data = (*out).err_data.cast();
            match (*out).err_data_size {
                0 => (*out).err_data = text.as_ptr().cast_mut().cast(),
                room => (*out).err_data_size = copy_text(text.to_bytes(), data, room),
            }
            if object.home().api_version >= HAS_ERROR_SOURCE {
                (&raw mut (*out).err_data_size).add(1).cast::<fi_addr_t>().write(source);
            }
            Ok(1usize)
        })
    }
    fn signal(queue: *mut fid_cq) {
        Object::of(queue).control(|it, at| it.common.completions.queues[at].signalled = true);
        Ok(())
    }
};

/// Moves up to `most` entries to `out`, which has room for them at `stride`.
#[inline(always)]
unsafe fn take(queue: &mut Queue, out: Raw, most: usize, stride: usize) -> Answer<usize> {
    // SAFETY: the caller's promise, and each format is a prefix of an entry.
    queue.read(most, |at, entry| unsafe {
        let place = out.byte_add(at * stride);
        if stride == size_of::<Entry>() {
            place.cast::<Entry>().write(*entry);
        } else {
            place.copy_from(ptr::from_ref(entry).cast(), stride);
        }
    })
}

/// Passes on the return code of a read. Without `FI_SOURCE`, no entry has a source.
unsafe fn without_sources(taken: isize, sources: *mut fi_addr_t) -> Answer<usize> {
    // SAFETY: by contract.
    (0..taken).for_each(|at| unsafe { sources.offset(at).write(NO_ADDRESS) });
    usize::try_from(taken).map_err(|_| Errno(-taken as i32))
}

/// Copies as much as fits, with a terminator, and says how many bytes that was.
pub(super) unsafe fn copy_text(text: &[u8], to: *mut c_char, room: usize) -> usize {
    if to.is_null() || room == 0 {
        return 0;
    }
    let len = text.len().min(room - 1);
    // SAFETY: by contract.
    unsafe {
        to.copy_from(text.as_ptr().cast(), len);
        to.add(len).write(0);
    }
    len + 1
}

pub(super) unsafe extern "C" fn strerror<Q>(
    _: *mut Q,
    _number: c_int,
    data: Source,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    // SAFETY: by contract, the data is what `readerr` gave.
    unsafe {
        let text = if data.is_null() { c"no detail" } else { CStr::from_ptr(data.cast()) };
        if copy_text(text.to_bytes(), out, room) == 0 { text.as_ptr() } else { out }
    }
}

pub(super) const COUNTER_OPS: *mut fi_ops_cntr = ops! {
    fi_ops_cntr {
        read: read_count::<SUCCESSES>,
        readerr: read_count::<FAILURES>,
        add: change_count::<SUCCESSES, true>,
        set: change_count::<SUCCESSES, false>,
        adderr: change_count::<FAILURES, true>,
        seterr: change_count::<FAILURES, false>,
    }
    fn wait(counter: *mut fid_cntr, least: u64, timeout: c_int) {
        let object = Object::of(counter);
        let before = object.enter(|domain, at| domain.common.completions.counters[at][FAILURES]);
        let ended = object.wait(timeout, |domain, at| {
            let counts = domain.common.completions.counters[at];
            let failed = (counts[FAILURES] != before).then_some(Err(Errno::AVAILABLE));
            (counts[SUCCESSES].0 >= least).then_some(Ok(())).or(failed)
        });
        ended.unwrap_or(Err(Errno::TIMED_OUT))
    }
};

unsafe extern "C" fn read_count<const WHICH: usize>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: by contract.
    unsafe { Object::of(counter) }.enter(|domain, counter| {
        domain.poll_all();
        domain.common.completions.counters[counter][WHICH].0
    })
}

unsafe extern "C" fn change_count<const WHICH: usize, const ADD: bool>(
    counter: *mut fid_cntr,
    value: u64,
) -> c_int {
    // SAFETY: by contract.
    unsafe { Object::of(counter) }.enter(|domain, counter| {
        let count = &mut domain.common.completions.counters[counter][WHICH].0;
        *count = if ADD { count.wrapping_add(value) } else { value };
    });
    0
}
