//! A device's asynchronous events, which tell of faults that no completion does.
#![allow(unsafe_code)]

use std::{ffi::CStr, io, mem::MaybeUninit, os::fd::BorrowedFd, sync::OnceLock};

use ibverbs_sys as sys;

use super::handle::Handle;

#[derive(Debug, Default)]
pub(super) struct Events {
    /// The first that leaves the device, or a queue that all peers share, of no more use.
    fatal: OnceLock<&'static str>,
}

impl Events {
    pub(super) fn new(context: &Handle<sys::ibv_context>) -> io::Result<Self> {
        // SAFETY: the descriptor is open for as long as the context is.
        let descriptor = unsafe { BorrowedFd::borrow_raw((*context.raw()).async_fd) };
        rustix::io::ioctl_fionbio(descriptor, true)?;
        Ok(Self::default())
    }

    /// Reads all that have come, and names the fatal one if there has ever been one.
    pub(super) fn fatal(&self, context: &Handle<sys::ibv_context>) -> Option<&'static str> {
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        // SAFETY: the context is open. Each event is acknowledged at once, since destroying its object waits for that.
        // The library has a static string for every kind.
        unsafe {
            while sys::ibv_get_async_event(context.raw(), event.as_mut_ptr()) == 0 {
                let kind = (*event.as_ptr()).event_type;
                sys::ibv_ack_async_event(event.as_mut_ptr());
                if let sys::IBV_EVENT_DEVICE_FATAL
                | sys::IBV_EVENT_CQ_ERR
                | sys::IBV_EVENT_SRQ_ERR = kind
                {
                    let name = CStr::from_ptr(sys::ibv_event_type_str(kind));
                    self.fatal.get_or_init(|| name.to_str().unwrap_or_default());
                }
            }
        }
        self.fatal.get().copied()
    }
}
