//! How a failure aborts a group.
//!
//! A rank that aborts a call will never send what others wait for, and may stay alive. So it sends
//! each an abort notice, with the call's number and the cause. Earlier calls still complete.

use std::time::Duration;

use super::{
    Group,
    call::{Call, label, pattern},
};
use crate::{
    Error, Loss, Result,
    api::Ending,
    engine::{Memory, Posted, RequestId},
    protocol::Pattern,
};

pub(super) const DISAGREEMENT: Error = Error::Misuse(
    "the ranks disagree about a collective; make the same calls in the same order on all, with the \
     same root, operation and lengths",
);
const ABORTED: Error = Error::Misuse(
    "a rank has given up a collective, by a panic or for an error of its own; look at that first",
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
        while let Some((serial, notice)) = self.probe(&pattern(self.group.id, NOTICE)) {
            self.worker.core.run(|engine| engine.discard(serial))?;
            self.handle_notice((notice.label.data >> 32) as u32, notice.label.data as u32);
        }
        match self.worker.collectives.endings.get(&self.group.id) {
            Some(ending) if !is_before(self.number, ending.call) => Err(ending.error.clone()),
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
        let posted = self.worker.core.enter(|engine| {
            engine.prepare_send();
            engine.send(peer, label, false, Memory::EMPTY)
        });
        let Ok(Posted::Pending(notice)) = posted else { return None };
        self.worker.core.lock().requests().detach(notice);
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
            true => self.worker.core.read(|engine| engine.lost_by(self.group.peer(rank), cause)),
            false => DISAGREEMENT,
        }
    }

    /// Aborts the group, and returns the first cause that is known.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) -> Error {
        // A peer that aborted and then exited is not the cause. Its notice names the real one.
        let error = self.receive_notices().err().unwrap_or(error);
        let notices = self.send_abort_notices(error.clone());
        self.cancel_all();
        self.is_finished = true;
        self.worker.wait_until(Some(LINGER), |worker| {
            notices.iter().all(|&notice| !worker.core.lock().is_pending(notice))
        });
        self.discard_aborted();
        error
    }

    /// For a call that is being unwound.
    #[cold]
    pub(super) fn abandon(&mut self) {
        self.send_abort_notices(ABORTED);
        self.cancel_all();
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
        let ending = self.worker.collectives.endings.entry(self.group.id).or_insert_with(new);
        if !ending.is_told && is_before(call, ending.call) {
            *ending = new();
        }
        ending
    }

    /// Discards the unexpected messages of aborted groups, which would hold their senders' credit.
    #[cold]
    pub(super) fn discard_aborted(&mut self) {
        let (core, collectives) = (&mut self.worker.core, &self.worker.collectives);
        for (&group, _) in collectives.endings.iter().filter(|(_, ending)| ending.is_told) {
            let any_tag = Pattern { mask: u64::MAX << 32, ..pattern(group, 0) };
            core.enter_again(|engine| {
                while let Some((serial, _)) = engine.probe(&any_tag) {
                    engine.discard(serial);
                }
            });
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
