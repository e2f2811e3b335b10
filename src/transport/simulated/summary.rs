//! What a frame says, less its payload and addresses, and so the same in every process.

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
    },
    /// This many more bytes of a message.
    Bytes(usize),
    Credit(usize),
    Control(&'static str),
    Loan(usize),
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
            Header::Eager { label, len, .. } => Self::Message { label, len, eager: true },
            Header::Offer { label, len, .. } => Self::Message { label, len, eager: false },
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
