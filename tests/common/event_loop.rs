//! A host program that sleeps on a worker's descriptor.

use std::{mem::MaybeUninit, os::fd::OwnedFd, time::Duration};

use nearwire::{Error, Request, Worker};
use rustix::event::{Timespec, epoll};

use super::board;

/// Edge-triggered, which forgives least. It never spins.
pub struct Host {
    epoll: OwnedFd,
    pub sleeps: usize,
}

impl Host {
    pub fn new(worker: &Worker) -> Self {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&epoll, worker.event_fd().unwrap(), epoll::EventData::new_u64(0), flags)
            .unwrap();
        Self { epoll, sleeps: 0 }
    }

    pub fn is_woken(&self, within: Option<Duration>) -> bool {
        let timeout = within.map(|time| Timespec::try_from(time).unwrap());
        let mut events = [MaybeUninit::uninit(); 1];
        !epoll::wait(&self.epoll, &mut events, timeout.as_ref()).unwrap().0.is_empty()
    }

    pub fn until(&mut self, worker: &mut Worker, mut done: impl FnMut(&mut Worker) -> bool) {
        while !done(worker) {
            if worker.arm().unwrap() {
                self.sleeps += 1;
                self.is_woken(None);
            }
            worker.progress();
        }
    }

    pub fn finish<B>(&mut self, worker: &mut Worker, request: Request<B>) -> Result<B, Error> {
        self.until(worker, |worker| worker.is_done(&request));
        Ok(worker.wait(request)?.1)
    }

    /// Has the worker armed by the time that another process hears of `event`, and is then woken.
    pub fn sleep_through(&self, worker: &mut Worker, event: &str) {
        // The timer of a knock wakes it too, but ever more seldom.
        let is_quiet = (0..8).any(|_| {
            while !worker.arm().unwrap() {}
            !self.is_woken(Some(Duration::from_millis(5)))
        });
        assert!(is_quiet, "woken before {event}");
        board::announce(event);
        assert!(self.is_woken(None));
    }
}
