//! A look inside, for the simulator's reports and audits.

use super::{
    Arrival, Pattern, PeerId, Protocol, credit::OVERHEAD, unexpected::Body, wire::Control,
};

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
    /// What the posted receives accept, oldest first.
    pub(crate) fn wanted(&self) -> Vec<Pattern> {
        self.posted.all(|_| true).into_iter().map(|(pattern, _)| pattern).collect()
    }

    /// The messages that no receive has matched or claimed, oldest first.
    pub(crate) fn unmatched(&self) -> Vec<Arrival> {
        self.unexpected.queue.values().map(|message| message.arrival).collect()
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
        for message in self.unexpected.queue.values().chain(self.unexpected.claimed.values()) {
            if message.arrival.source == peer && matches!(message.body, Body::Bytes(..)) {
                held.add_message(message.arrival.len);
            }
        }
        let queued = state.outbox.control.iter().map(|control| match control {
            Control::Credit(bytes) => *bytes,
            _ => 0,
        });
        let (held, owed) = (held.charged, state.inbox.ledger.owed + queued.sum::<usize>());
        if held + owed + sent.credit != read.charged || held > budget {
            let (charged, back) = (read.charged, sent.credit);
            return Err(format!(
                "of {charged} charged, {held} is held, {owed} owed and {back} returned; \
                 the budget is {budget}"
            ));
        }
        Ok(())
    }
}
