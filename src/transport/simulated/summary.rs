//! What a frame says, less its addresses and most of its payload.

use crate::protocol::{
    Label,
    rma::Frame,
    wire::{Control, Header},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FrameSummary {
    /// The start of a message. One that is not eager is only offered.
    Message {
        label: Label,
        len: usize,
        eager: bool,
        start: Start,
    },
    /// This many more bytes of a message.
    Bytes(usize),
    Credit(usize),
    Control(&'static str),
    Loan(usize),
}

/// A message's first bytes. They are no part of a trace, since a payload may differ from one process to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Start([u8; 12], u8);

impl Start {
    fn of(payload: &[u8]) -> Self {
        let mut start = Self::default();
        let len = payload.len().min(start.0.len());
        start.0[..len].copy_from_slice(&payload[..len]);
        Self(start.0, len as u8)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0[..self.1.into()]
    }
}

impl std::hash::Hash for Start {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl FrameSummary {
    pub(super) fn of(frame: &[u8]) -> Self {
        if Frame::is_one_sided(frame) {
            return Self::Control(
                Frame::decode(frame).map_or("garbage", |(frame, _)| frame.name()),
            );
        }
        let Ok((header, payload)) = Header::decode(frame) else { return Self::Control("garbage") };
        match header {
            Header::Eager { label, len, .. } => {
                Self::Message { label, len, eager: true, start: Start::of(payload) }
            }
            Header::Offer { label, len, .. } => {
                Self::Message { label, len, eager: false, start: Start::default() }
            }
            Header::More | Header::Data => Self::Bytes(payload.len()),
            Header::Control(Control::Credit(bytes)) => Self::Credit(bytes),
            Header::Control(Control::Loan(bytes)) => Self::Loan(bytes),
            Header::Control(Control::Starved(_)) => Self::Control("a request for credit"),
            Header::Control(Control::Pull { .. }) => Self::Control("a request for bytes"),
            Header::Control(Control::Help(_)) => Self::Control("an invitation to help"),
            Header::Control(Control::Expose { .. }) => Self::Control("a request for keys"),
            Header::Control(Control::Keys(_)) => Self::Control("keys"),
            Header::Control(Control::Done(_)) => Self::Control("a receipt"),
            Header::Control(Control::Withdraw(_)) => Self::Control("a cancellation"),
            Header::Control(Control::Withdrawn(_)) => Self::Control("consent to a cancellation"),
            Header::Control(Control::Advice(_)) => Self::Control("advice on the eager limit"),
        }
    }
}
