//! Sleeping on a worker's descriptor.

use std::{
    ffi::c_int,
    io,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use rustix::event::{
    EventfdFlags, PollFd, PollFlags,
    epoll::{self, CreateFlags, EventData, EventFlags},
    eventfd, poll,
};

use super::{
    abi::*,
    status::{Answer, Status, invalid},
    worker::Worker,
};
use crate::Error;

/// The core's own descriptor is emptied by any call, so a second thread could take a wake-up from the sleeper.
/// The client sleeps on one that also has a bell, which only an arming silences.
pub(super) struct Wake {
    epoll: OwnedFd,
    bell: OwnedFd,
    /// It is in an epoll set of the client's.
    is_added: bool,
    /// SeqCst throughout: each store comes before its ring, and each swap after the bell has been silenced.
    is_signalled: AtomicBool,
}

impl Wake {
    pub(super) fn new(worker: &crate::Worker, params: Fields<ucp_worker_params_t>) -> Answer<Self> {
        let core = worker.event_fd()?;
        let open = || -> io::Result<Self> {
            let epoll = epoll::create(CreateFlags::CLOEXEC)?;
            let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            epoll::add(&epoll, core, EventData::new_u64(0), EventFlags::IN)?;
            epoll::add(&epoll, &bell, EventData::new_u64(0), EventFlags::IN)?;
            let theirs = params.event_fd().get().filter(|&it| it >= 0);
            if let Some(theirs) = theirs {
                let is_edge =
                    params.events().get().is_some_and(|events| events & UCP_WAKEUP_EDGE != 0);
                let flags = if is_edge { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
                let data = EventData::new_ptr(params.user_data().get().unwrap_or_default());
                // SAFETY: UCP's headers ask for an open descriptor.
                epoll::add(unsafe { BorrowedFd::borrow_raw(theirs) }, &epoll, data, flags)?;
            }
            Ok(Self { epoll, bell, is_added: theirs.is_some(), is_signalled: false.into() })
        };
        Ok(open().map_err(Error::system("make a worker's descriptor"))?)
    }

    pub(super) fn ring(&self) {
        // It fails only if the count is full.
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }
}

fn wake(worker: &Worker) -> Answer<&Wake> {
    worker
        .wake
        .as_ref()
        .ok_or_else(|| invalid("a worker can sleep only if its context has UCP_FEATURE_WAKEUP"))
}

/// Says whether the caller may sleep.
fn arm(worker: &Worker) -> Answer<bool> {
    let (wake, mut worker) = (wake(worker)?, worker.enter());
    let may_sleep = !worker.has_callbacks_due()
        && worker.run(|engine| engine.arm())?.map_err(Error::system("set a timer"))?
        && !worker.has_callbacks_due();
    if may_sleep {
        _ = rustix::io::read(&wake.bell, &mut [0; 8]);
    }
    if wake.is_signalled.swap(false, SeqCst) || !may_sleep {
        return Ok(false);
    }
    worker.leave_armed();
    Ok(true)
}

pub(super) extern "C" fn ucp_worker_get_efd(worker: &Worker, descriptor: Out<'_, c_int>) -> Status {
    Status::of(|| {
        let wake = Some(wake(worker)?).filter(|it| !it.is_added);
        descriptor.write(wake.ok_or(Status(UCS_ERR_UNSUPPORTED))?.epoll.as_raw_fd());
        Ok(())
    })
}

pub(super) extern "C" fn ucp_worker_arm(worker: &Worker) -> Status {
    Status::of(|| arm(worker)?.then_some(()).ok_or(Status(UCS_ERR_BUSY)))
}

pub(super) extern "C" fn ucp_worker_wait(worker: &Worker) -> Status {
    Status::of(|| {
        if arm(worker)? {
            // A signal ends the wait too, and the caller looks again.
            _ = poll(&mut [PollFd::new(&wake(worker)?.epoll, PollFlags::IN)], None);
        }
        Ok(())
    })
}

/// A peer's put raises no event, so the caller's loop has to go on.
pub(super) extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: Pointer) {
    std::hint::spin_loop();
}

pub(super) extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    Status::of(|| {
        let wake = wake(worker)?;
        wake.is_signalled.store(true, SeqCst);
        wake.ring();
        Ok(())
    })
}
