//! How a failure aborts a group.
//!
//! A rank that aborts a call will never send what others wait for, and may stay alive. So it sends
//! each an abort notice, with the call's number and the cause. Earlier calls still complete.

use std::time::Duration;

use super::{
    Group, Result,
    call::{Call, label, pattern},
};
use crate::{
    Error, Loss,
    engine::{Cue, Ending, Engine, Memory, Posted, RequestId},
    protocol::Pattern,
};

pub(crate) const DISAGREEMENT: Error = Error::Misuse(
    "the ranks disagree about a collective; make the same calls in the same order on all, with the \
     same root, operation and lengths",
);
pub(crate) const ABORTED: Error = Error::Misuse(
    "a rank has given up a collective, by a panic, a cancellation or an error of its own; look at that first",
);

/// The tag of notices.
const NOTICE: u32 = u32::MAX;
/// How long a rank waits for links to open for its notices. The rest are sent in later calls.
const LINGER: Duration = Duration::from_millis(200);

/// A notice's data has the call's number in its upper half, then one of these, and then a rank.
const DIED: u32 = 0;
const CLOSED: u32 = 1;
const UNREACHABLE: u32 = 2;
const DISAGREED: u32 = 3;
const OTHER: u32 = 4;
/// Marks a wait notice, whose lower half is instead from the stamp of the call that is waiting.
const WAIT_NOTICE: u32 = 1 << 31;
const RANK_BITS: u32 = super::group::MOST_RANKS.ilog2();

impl Call<'_> {
    /// Receives the pending notices, and fails if a rank has aborted this call or an earlier one.
    #[inline]
    pub(super) fn receive_notices(&mut self) -> Result<()> {
        while let Some((serial, notice)) = self.engine.probe(&pattern(self.group.id, NOTICE)) {
            self.engine.discard(serial);
            self.handle_notice((notice.label.data >> 32) as u32, notice.label.data as u32);
        }
        match self.engine.groups.endings.get(&self.group.id) {
            Some(ending) if !is_before(self.number, ending.call) => {
                Err(ending.error.clone().into())
            }
            _ => Ok(()),
        }
    }

    /// Tells the next rank which call this one is waiting in. Ranks whose calls disagree may all be
    /// waiting, with no message between them to show it.
    #[cold]
    pub(super) fn send_wait_notice(&mut self) {
        let data = u64::from(self.number) << 32 | u64::from(self.stamp as u32 | WAIT_NOTICE);
        if let Some(next) = self.group.others().next() {
            self.send_notice(next, data);
        }
    }

    fn send_notice(&mut self, rank: usize, data: u64) -> Option<RequestId> {
        let (peer, label) = (self.group.peer(rank), label(self.group.id, NOTICE, data));
        self.engine.prepare_send();
        let posted = self.engine.send(peer, label, false, Memory::EMPTY);
        let Ok(Posted::Pending(notice)) = posted else { return None };
        self.engine.requests().detach(notice);
        Some(notice)
    }

    #[cold]
    fn handle_notice(&mut self, call: u32, word: u32) {
        let rank = (word % (1 << RANK_BITS)) as usize;
        let error = match word >> RANK_BITS {
            _ if word & WAIT_NOTICE != 0 => {
                if call != self.number || word == self.stamp as u32 | WAIT_NOTICE {
                    return;
                }
                DISAGREEMENT
            }
            DIED => self.loss(rank, Loss::Died),
            CLOSED => self.loss(rank, Loss::Closed),
            UNREACHABLE => {
                self.loss(rank, Loss::Unreachable("another rank of the group has lost it".into()))
            }
            DISAGREED => DISAGREEMENT,
            _ => ABORTED,
        };
        self.record_abort(call, error);
    }

    pub(super) fn loss(&self, rank: usize, cause: Loss) -> Error {
        match rank < self.group.size() {
            true => self.engine.lost_by(self.group.peer(rank), cause),
            false => DISAGREEMENT,
        }
    }

    /// Aborts the group, and returns the first cause that is known.
    pub(super) async fn fail(&mut self, error: Error) -> Error {
        // A peer that aborted and then exited is not the cause. Its notice names the real one.
        let error = self.receive_notices().err().map_or(error, |first| *first);
        let notices = self.send_abort_notices(error.clone());
        self.transfers.ids().for_each(|id| self.engine.cancel(id));
        while let Some(id) = self.transfers.oldest(&*self.engine) {
            if self.engine.cue == Cue::Force {
                self.engine.force(id);
            }
            match self.engine.is_pending(id) {
                true => self.engine.next().await,
                false => _ = self.engine.collect(id),
            }
        }
        let end = self.engine.now() + LINGER;
        while notices.iter().any(|&it| self.engine.is_pending(it)) && self.engine.now() < end {
            self.engine.set_alarm(end);
            self.engine.next().await;
        }
        discard_aborted(&mut self.engine);
        error
    }

    /// Posts an abort notice to every other rank, unless that has been done.
    fn send_abort_notices(&mut self, error: Error) -> Vec<RequestId> {
        let data = u64::from(self.number) << 32 | u64::from(self.group.encode(&error));
        if std::mem::replace(&mut self.record_abort(self.number, error).is_told, true) {
            return Vec::new();
        }
        self.group.others().filter_map(|rank| self.send_notice(rank, data)).collect()
    }

    /// Records that the group was aborted in `call`, unless an earlier abort is known.
    #[cold]
    fn record_abort(&mut self, call: u32, error: Error) -> &mut Ending {
        let new = || Ending { call, error: error.clone(), is_told: false };
        let ending = self.engine.groups.endings.entry(self.group.id).or_insert_with(new);
        if !ending.is_told && is_before(call, ending.call) {
            *ending = new();
        }
        ending
    }
}

/// Discards the unexpected messages of aborted groups, which would hold their senders' credit.
#[cold]
pub(super) fn discard_aborted(engine: &mut Engine) {
    let aborted = engine.groups.endings.iter().filter(|(_, ending)| ending.is_told);
    for group in Vec::from_iter(aborted.map(|(&group, _)| group)) {
        let any_tag = Pattern { mask: u64::MAX << 32, ..pattern(group, 0) };
        while let Some((serial, _)) = engine.probe(&any_tag) {
            engine.discard(serial);
        }
    }
}

impl Group {
    fn encode(&self, error: &Error) -> u32 {
        let (cause, endpoint) = match error {
            Error::Peer { endpoint, cause: Loss::Died, .. } => (DIED, Some(*endpoint)),
            Error::Peer { endpoint, cause: Loss::Closed, .. } => (CLOSED, Some(*endpoint)),
            Error::Peer { endpoint, .. } => (UNREACHABLE, Some(*endpoint)),
            _ if error.to_string() == DISAGREEMENT.to_string() => (DISAGREED, None),
            _ => (OTHER, None),
        };
        cause << RANK_BITS | endpoint.and_then(|it| self.rank_of(it)).unwrap_or(0) as u32
    }
}

/// Call numbers wrap, and ranks are never far apart.
fn is_before(call: u32, other: u32) -> bool {
    (call.wrapping_sub(other) as i32) < 0
}
