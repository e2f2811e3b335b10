//! A look inside, for reports of what a worker waits for, and audits of its credit.

use super::{Arrival, Pattern, Peer, PeerId, Protocol, credit::OVERHEAD, wire::Control};

/// What a worker has left unfinished.
#[derive(Debug, Default)]
pub(crate) struct Snapshot {
    /// Receives that nothing has matched.
    pub(crate) wanted: Vec<Pattern>,
    /// Receives whose bytes are on their way.
    pub(crate) receiving: usize,
    pub(crate) sends: Vec<(PeerId, Arrival)>,
    pub(crate) unmatched: Vec<Arrival>,
}

/// The eager budget that has passed through a lane, as an onlooker counts it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    pub(crate) charged: usize,
    pub(crate) credit: usize,
}

impl Flow {
    pub(crate) fn add_message(&mut self, len: usize) {
        self.charged += len + OVERHEAD;
    }
}

impl Protocol {
    /// Whether anything of ours is waiting for the peer's worker to act.
    pub(crate) fn awaits(&self, peer: PeerId) -> bool {
        self.peers.get(peer.index()).is_some_and(|Peer { inbox, outbox, .. }| {
            outbox.awaits_peer() || !inbox.pulls.is_empty() || inbox.assembly.is_some()
        })
    }

    /// What the posted receives accept, oldest first.
    pub(crate) fn wanted(&self) -> Vec<Pattern> {
        self.posted.all(|_| true).into_iter().map(|(pattern, _)| pattern).collect()
    }

    /// The messages that no receive has matched or claimed, oldest first.
    pub(crate) fn unmatched(&self) -> Vec<Arrival> {
        self.unexpected.unmatched().collect()
    }

    /// Holds our accounts with `peer` against the frames that we have really sent and read.
    pub(crate) fn audit(&self, peer: PeerId, sent: Flow, read: Flow) -> Result<(), String> {
        let state = &self.peers[peer.index()];
        if state.lost {
            return Ok(());
        }
        let (budget, left) = (state.outbox.allowance.budget, state.outbox.allowance.left);
        if left + sent.charged != budget + read.credit {
            let (spent, back) = (sent.charged, read.credit);
            return Err(format!("{left} of {budget} is left, with {spent} spent and {back} back"));
        }

        let mut held = Flow::default();
        let stored = self.unexpected.eager().filter(|message| message.source == peer);
        stored.for_each(|message| held.add_message(message.len));
        let queued = state.outbox.control.iter().map(|control| match control {
            Control::Credit(bytes) | Control::Loan(bytes) => *bytes,
            _ => 0,
        });
        let (held, owed) = (held.charged, state.inbox.ledger.owed + queued.sum::<usize>());
        let lent = state.inbox.ledger.lent;
        if held + owed + sent.credit != read.charged + lent || held > budget + lent {
            let (charged, back) = (read.charged, sent.credit);
            return Err(format!(
                "of {charged} charged, {held} is held, {owed} owed and {back} returned; \
                 the budget is {budget}, and {lent} is lent"
            ));
        }
        Ok(())
    }
}
