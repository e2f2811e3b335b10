//! Frames in words, with the names that the user has given to tags and handlers.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    protocol::{Channel, Label},
    transport::simulated::FrameSummary,
};

#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    pub(super) tags: BTreeMap<u64, String>,
    pub(super) handlers: BTreeMap<u16, String>,
}

impl Names {
    pub(super) fn tag(&self, tag: u64) -> String {
        self.tags.get(&tag).cloned().unwrap_or_else(|| format!("tag {tag}"))
    }

    pub(super) fn frame(&self, summary: &FrameSummary) -> String {
        match *summary {
            FrameSummary::Message { label, len, eager, start } => {
                format!(
                    "{}{}",
                    if eager { "" } else { "an offer of " },
                    self.message(label, len, start.bytes())
                )
            }
            FrameSummary::Bytes(len) => format!("{len} more bytes"),
            FrameSummary::Credit(bytes) => format!("credit for {bytes} bytes"),
            FrameSummary::Loan(bytes) => format!("a loan of credit for {bytes} bytes"),
            FrameSummary::Control(what) => what.into(),
        }
    }

    /// `start` is as much of it as is known.
    pub(super) fn message(
        &self,
        Label { context, tag, data }: Label,
        len: usize,
        start: &[u8],
    ) -> String {
        let bytes = format!("{len} byte{}", if len == 1 { "" } else { "s" });
        let shown = show(start, start.len() < len);
        match Channel::of(context) {
            Some(Channel::Stream) => format!("{bytes} of its stream{shown}"),
            Some(Channel::Collective) => format!("{bytes} of a collective"),
            Some(_) => {
                let id = context as u16;
                let name =
                    self.handlers.get(&id).cloned().unwrap_or_else(|| format!("handler {id}"));
                format!("{bytes} for {name}{shown}")
            }
            None => {
                let context =
                    if context == 0 { String::new() } else { format!(" in context {context}") };
                let data = if data == 0 { String::new() } else { format!(", data {data}") };
                format!("{}{context}{data}, {bytes}{shown}", self.tag(tag))
            }
        }
    }
}

/// As text if they are that, and otherwise in hexadecimal.
fn show(bytes: &[u8], is_cut: bool) -> String {
    let more = if is_cut { "…" } else { "" };
    if bytes.is_empty() {
        String::new()
    } else if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        format!(" \"{}{more}\"", bytes.escape_ascii())
    } else {
        format!(" [{:02x}{more}]", bytes.iter().format(" "))
    }
}
