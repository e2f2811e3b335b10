//! How a test of messages sends, matches and waits.

use anyhow::Result;
use nearwire::{Endpoint, Envelope, Filter, Request, Worker};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
};

use super::{Call, Params, active::HEADER};

/// The tag of every measured message.
const TAG: u64 = 0x1337_a880;

/// `FLAGGED` is a constant, so that the test with no flags pays for none.
#[derive(Clone, Copy)]
pub struct Style<const FLAGGED: bool = true> {
    pub peer: Endpoint,
    pub flags: Options,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Options {
    /// Set if the messages are active ones.
    header: Option<&'static [u8]>,
    synchronous: bool,
    wildcard: bool,
    unexpected: bool,
    sleep: bool,
}

impl Style {
    pub fn of(peer: Endpoint, params: &Params) -> Self {
        let Params { ref flags, call, sleep, .. } = *params;
        let header = (call == Call::Active).then(|| &HEADER[..flags.header]);
        let synchronous = call == Call::SyncTag;
        // A blocking receive cannot be slept for, but its message can.
        let blocks = params.in_place || params.lists.is_some();
        let (wildcard, unexpected) = (flags.wildcard, flags.unexpected || (sleep && blocks));
        Self { peer, flags: Options { header, synchronous, wildcard, unexpected, sleep } }
    }
}

impl<const FLAGGED: bool> Style<FLAGGED> {
    pub fn plain(peer: Endpoint) -> Self {
        Self { peer, flags: Options::default() }
    }

    #[inline(always)]
    pub fn header(self) -> Option<&'static [u8]> {
        self.flags.header.filter(|_| FLAGGED)
    }

    #[inline(always)]
    pub fn envelope(self) -> Envelope {
        if FLAGGED && self.flags.synchronous {
            Envelope::new(TAG).synchronous()
        } else {
            TAG.into()
        }
    }

    /// Comes before each receive.
    #[inline(always)]
    pub fn filter(self, worker: &mut Worker) -> Result<Filter> {
        let Options { wildcard, unexpected, sleep, .. } = self.flags;
        let filter = if FLAGGED && wildcard { self.peer.into() } else { (self.peer, TAG).into() };
        // A lost peer ends the wait too, and then fails the receive.
        let has_come = |worker: &mut Worker| !matches!(worker.probe(filter), Ok(None));
        match (FLAGGED && unexpected, sleep) {
            (true, true) => sleep_until(worker, has_come)?,
            (true, false) => _ = worker.wait_until(None, has_come),
            (false, _) => {}
        }
        Ok(filter)
    }

    /// Comes before each [`Worker::wait`].
    #[inline(always)]
    pub fn sleep_for<B>(self, worker: &mut Worker, request: &Request<B>) -> Result<()> {
        if FLAGGED && self.flags.sleep {
            sleep_until(worker, |it| it.is_done(request))
        } else {
            Ok(())
        }
    }
}

/// `-E sleep`: waits as a host's event loop does.
///
/// Never spins: as in `ucx_perftest`, the first progress that finds nothing is followed by a sleep.
pub fn sleep_until(worker: &mut Worker, mut done: impl FnMut(&mut Worker) -> bool) -> Result<()> {
    while !done(worker) {
        if !worker.progress() && worker.arm()? {
            let descriptor = worker.event_fd()?;
            retry_on_intr(|| poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None))?;
        }
    }
    Ok(())
}
