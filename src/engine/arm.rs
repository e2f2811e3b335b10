//! Sleeping in somebody else's wait, and being woken by another thread.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, RawFd},
    sync::Arc,
    time::Duration,
};

use super::{parts::Engine, poll::HANDLERS};
use crate::shm::alarm::{Timer, Wakeup};

/// About what it takes a sleeping peer to wake and answer.
const BUSY_POLL: Duration = Duration::from_micros(20);
const MOST_SKIPS: u32 = 63;

impl Engine {
    /// The epoll descriptor, if the node has one. It is open for as long as the engine lives.
    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        self.base.transport.poller().map(|poller| poller.as_fd().as_raw_fd())
    }

    pub(crate) fn wakeup(&mut self) -> io::Result<Arc<Wakeup>> {
        if let Some(wakeup) = &self.alarms.wakeup {
            return Ok(Arc::clone(wakeup));
        }
        let wakeup = Arc::new(Wakeup::new(self.base.transport.poller())?);
        Ok(Arc::clone(self.alarms.wakeup.insert(wakeup)))
    }

    /// Makes the descriptor readable at the next news. False if there has been any since the last call.
    pub(crate) fn arm(&mut self) -> io::Result<bool> {
        // The service thread wakes the owner with it.
        self.wakeup()?;
        self.alarms.is_armed = false;
        let longest = self.arm_transport();
        self.alarms.news = self.news();
        let (Some(longest), Some(poller)) = (longest, self.base.transport.poller()) else {
            return Ok(false);
        };
        if longest != Duration::MAX {
            let timer = match &mut self.alarms.timer {
                Some(timer) => timer,
                none => none.insert(Timer::new(poller)?),
            };
            timer.fire_within(self.base.transport.now(), longest)?;
        }
        self.alarms.is_armed = true;
        Ok(true)
    }

    fn arm_transport(&mut self) -> Option<Duration> {
        if self.news() != self.alarms.news || self.base.in_handler {
            self.alarms.lively = true;
            return None;
        }
        // The tick empties the descriptor, and the round takes back the last arming.
        if self.busy_poll()
            || self.tick()
            || self.round(HANDLERS)
            || self.lend_before_sleep(HANDLERS)
        {
            return None;
        }
        self.queues.note_idle();
        self.base.transport.prepare_sleep(self.base.protocol.backlogged());
        if self.round(HANDLERS) || self.is_woken() || self.news() != self.alarms.news {
            return None;
        }
        let longest = self.longest_sleep();
        self.base.transport.arm(longest)
    }

    /// Once one side of a conversation has slept, its answers come too late for the other to stay
    /// awake. So after news this polls for a moment, and backs off exponentially while that finds nothing.
    fn busy_poll(&mut self) -> bool {
        if !self.alarms.lively || self.base.transport.poller().is_none() {
            return false;
        }
        if self.alarms.skips == 0 {
            let end = self.base.transport.now() + BUSY_POLL;
            while self.base.transport.now() < end {
                if self.round(HANDLERS) {
                    self.alarms.backoff = 0;
                    return true;
                }
            }
            self.alarms.backoff = (2 * self.alarms.backoff + 1).min(MOST_SKIPS);
            self.alarms.skips = self.alarms.backoff + 1;
        }
        (self.alarms.skips, self.alarms.lively) = (self.alarms.skips - 1, false);
        false
    }
}
