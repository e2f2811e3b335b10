//! Two ways to make a worker's epoll descriptor readable with no peer: another thread, and a timer.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{AcqRel, Acquire, Relaxed},
        },
    },
    task::Wake,
    time::Duration,
};

use rustix::{
    event::{EventfdFlags, eventfd},
    time::{
        Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
        timerfd_settime,
    },
};

use super::poller::Poller;

/// Ends a worker's sleep, or its next one, from any thread.
#[derive(Debug)]
pub(crate) struct Wakeup {
    pending: AtomicBool,
    /// Never read: its count would take centuries to fill.
    event: Option<OwnedFd>,
}

impl Wakeup {
    pub(crate) fn new(poller: Option<&Poller>) -> io::Result<Self> {
        let open = |poller: &Poller| -> io::Result<_> {
            let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            poller.interrupt_on(&event)?;
            Ok(event)
        };
        Ok(Self { pending: AtomicBool::new(false), event: poller.map(open).transpose()? })
    }

    /// Ends a sleep, but does not count as a wake-up.
    pub(crate) fn interrupt(&self) {
        // It fails only if the count is full.
        self.event.iter().for_each(|event| _ = rustix::io::write(event, &1u64.to_ne_bytes()));
    }

    pub(crate) fn is_pending(&self) -> bool {
        // Relaxed: it takes nothing.
        self.pending.load(Relaxed)
    }

    /// Whether there has been a wake-up since the last call. Call it after the last non-blocking
    /// poll, since that poll consumes the edge-triggered event.
    pub(crate) fn take(&self) -> bool {
        // Acquire: pairs with the swap in `wake_by_ref`. Relaxed: a `false` that is out of date is
        // followed by an interruption.
        self.pending.load(Relaxed) && self.pending.swap(false, Acquire)
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // AcqRel: pairs with the swap in `take`, and publishes whatever the wake-up is about.
        if !self.pending.swap(true, AcqRel) {
            self.interrupt();
        }
    }
}

#[derive(Debug)]
pub(crate) struct Timer {
    timer: OwnedFd,
    /// When it was last set to fire, by the caller's clock.
    due: Duration,
}

impl Timer {
    pub(crate) fn new(poller: &Poller) -> io::Result<Self> {
        let timer = open_timer()?;
        poller.interrupt_on(&timer)?;
        Ok(Self { timer, due: Duration::ZERO })
    }

    /// Makes sure that it fires within `time`. One that is set to fire sooner is left alone.
    pub(crate) fn fire_within(&mut self, now: Duration, time: Duration) -> io::Result<()> {
        let time = time.min(Duration::from_secs(3600));
        if now < self.due && self.due <= now + time {
            return Ok(());
        }
        set_timer(&self.timer, Some(time))?;
        self.due = now + time;
        Ok(())
    }
}

pub(crate) fn open_timer() -> io::Result<OwnedFd> {
    Ok(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?)
}

/// Has a timer become readable `after` so long and no sooner, or never.
pub(crate) fn set_timer(timer: impl AsFd, after: Option<Duration>) -> io::Result<()> {
    // Zero stops it.
    let after = after.map_or(Duration::ZERO, |time| time.max(Duration::from_nanos(1)));
    let it_value = Timespec::try_from(after).map_err(io::Error::other)?;
    let setting = Itimerspec { it_interval: Timespec::default(), it_value };
    Ok(timerfd_settime(timer, TimerfdTimerFlags::empty(), &setting).map(drop)?)
}
