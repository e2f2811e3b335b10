//! What the one-sided protocol is given of the engine, for one peer and one round.

use std::io;

use super::{Remote, attention::LONGEST_ASKED, hca::Hca, table::Table};
use crate::{
    engine::{
        base::ROUND_BYTES,
        requests::{Requests, State},
    },
    mover::{ByMover, Mover, Movers},
    protocol::{
        Arrival, Host, Label, OpId, Outcome, PeerId,
        rma::{Access, Buffers, Bypass, Ending, Frame, Payload, Ways},
    },
    transport::Transport,
};

/// The operations on one peer's windows.
pub(super) struct Ends<'a> {
    pub(super) requests: &'a mut Requests,
    pub(super) peer: PeerId,
}

impl Buffers for Ends<'_> {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.requests.write(op, offset, bytes);
    }

    fn end(&mut self, op: OpId, ending: Ending) {
        let outcome = match ending {
            Ending::Done(data) => Outcome::Received(Arrival {
                source: self.peer,
                label: Label { data, ..Label::default() },
                len: self.requests.memory(op).len(),
            }),
            Ending::Failed(error) => return self.requests.end(op, State::Failed(error)),
            Ending::Cancelled => Outcome::Cancelled,
            Ending::Lost => Outcome::Lost(self.peer),
        };
        self.requests.finish(op, outcome);
    }
}

pub(super) struct Transmit<'a> {
    pub(super) transport: &'a mut Transport,
    pub(super) ends: Ends<'a>,
    pub(super) hca: &'a mut Hca,
    pub(super) table: &'a Table,
    pub(super) accessed: &'a mut ByMover<u64>,
    pub(super) is_near: bool,
    pub(super) is_attentive: bool,
    /// Those that may still be tried.
    pub(super) movers: Movers,
    /// Bytes written or copied in this round.
    pub(super) moved: usize,
    pub(super) denial: Option<(Mover, io::Error)>,
    pub(super) must_wake: bool,
}

impl Buffers for Transmit<'_> {
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.ends.write(op, offset, bytes);
    }

    fn end(&mut self, op: OpId, ending: Ending) {
        self.ends.end(op, ending);
    }
}

impl Ways<Remote> for Transmit<'_> {
    fn transmit(&mut self, frame: Frame, payload: Payload<'_>) -> bool {
        let bytes = match payload {
            Payload::Bytes(bytes) => bytes,
            Payload::Of(op, range) => self.ends.requests.bytes(op, range),
        };
        let head = frame.encode(bytes.len());
        // A wake-up is never put off, since its sender may make no further call.
        let may = self.moved < ROUND_BYTES || frame == Frame::Wake;
        let sent = may && self.transport.send(self.ends.peer, &head, bytes);
        if sent {
            self.moved += head.bytes().len() + bytes.len();
            self.accessed[Mover::Ring as usize] += match frame {
                Frame::Put(_) | Frame::ConfirmedPut(_) => bytes.len() as u64,
                Frame::Get(_, len) => len.into(),
                Frame::Atomic(_, update) | Frame::Fetch(_, update) => update.width as u64,
                _ => 0,
            };
        }
        sent
    }

    fn may_bypass(&self, access: &Access<Remote>) -> bool {
        self.direct_mover(access).is_some()
            || self.rail_keys(access).is_some()
            || self.is_for_card(access)
    }

    fn is_for_card(&self, access: &Access<Remote>) -> bool {
        self.loan(access).is_some()
    }

    fn prefers_lane(&self, access: &Access<Remote>) -> bool {
        self.is_attentive
            && access.action.len() <= LONGEST_ASKED
            && self.direct_mover(access) == Some(Mover::Cma)
    }

    fn bypass(&mut self, access: &Access<Remote>) -> Bypass {
        match (self.direct_mover(access), self.rail_keys(access)) {
            (Some(mover), _) => self.bypass_directly(access, mover),
            (None, Some(keys)) => self.bypass_by_hca(access, keys),
            (None, None) => {
                self.loan(access).map_or(Bypass::Declined, |loan| self.launch_atomic(access, loan))
            }
        }
    }

    fn read_back(&mut self) -> usize {
        self.read_back_on_each_rail()
    }
}
