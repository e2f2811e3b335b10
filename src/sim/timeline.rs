//! The record of a run.

use std::{collections::VecDeque, fmt, hash::Hash, time::Duration};

use crate::{
    mover::Mover,
    protocol::{Channel, Label},
    transport::simulated::{FrameSummary, rails::Change},
};

/// The most entries that are kept, so that a long run needs no more memory than a short one.
const KEPT: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub(super) enum Entry {
    #[display("-> {to}: {summary}{}", lateness(*late))]
    Sends { to: usize, summary: FrameSummary, late: Duration },
    #[display("<- {from}: {summary}")]
    Reads { from: usize, summary: FrameSummary },
    #[display(
        "{} {len} bytes {} rank {peer} by {mover}",
        if *fails { "** fails ** to copy" } else { "copies" },
        if *helping { "to" } else { "from" }
    )]
    Copies { peer: usize, mover: Mover, len: usize, helping: bool, fails: bool },
    #[display("learns that rank {peer} {}", if *closed { "has closed" } else { "is lost" })]
    Loses { peer: usize, closed: bool },
    #[display("** stalls for {_0:?} **")]
    Stalls(Duration),
    #[display("** dies **")]
    Dies,
    #[display("** fails **")]
    Fails,
    #[display("returns")]
    Returns,
    #[display("notes: {_0}")]
    Note(String),
    #[display("-> {to} on rail {rail}: {summary}{}", lateness(*late))]
    Transmits { to: usize, rail: u8, summary: FrameSummary, late: Duration },
    #[display("-> {to} on rail {rail}: {summary}  ** lost **")]
    Drops { to: usize, rail: u8, summary: FrameSummary },
    #[display("runs out of retries to rank {peer} on rail {rail}")]
    RetriesOut { peer: usize, rail: u8 },
    #[display("** its host's rail {rail} {change} **")]
    Rail { rail: u8, change: Change },
    #[display("-> {to} over TCP: {len} bytes")]
    Writes { to: usize, len: usize },
    #[display("** its TCP connection to rank {to} breaks **")]
    Breaks { to: usize },
    #[display("** its host's Ethernet {_0} **")]
    Cable(Change),
}

fn lateness(late: Duration) -> String {
    if late.is_zero() { String::new() } else { format!("  ** {late:?} late **") }
}

/// What happened in a run, to be printed. It has a line for each of the last 10,000 events, and a
/// precision, as in `{:.20}`, prints only the last so many.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Timeline({} events, trace {:08x})", dropped + entries.len(), self.trace())]
pub struct Timeline {
    entries: VecDeque<(Duration, usize, Entry)>,
    dropped: usize,
    digest: crc32fast::Hasher,
}

impl Timeline {
    /// A checksum of every event and its time, but not of notes or payloads.
    pub fn trace(&self) -> u32 {
        self.digest.clone().finalize()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn record(&mut self, time: Duration, rank: usize, entry: Entry) {
        if !matches!(entry, Entry::Note(_)) {
            (time, rank, &entry).hash(&mut self.digest);
        }
        if self.entries.len() == KEPT {
            self.entries.pop_front();
            self.dropped += 1;
        }
        self.entries.push_back((time, rank, entry));
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let skipped = self.entries.len().saturating_sub(f.precision().unwrap_or(KEPT));
        if self.dropped + skipped != 0 {
            writeln!(f, "  ({} earlier events)", self.dropped + skipped)?;
        }
        self.entries.iter().skip(skipped).try_for_each(|(time, rank, entry)| {
            let (micros, nanos) = (time.as_micros(), time.subsec_nanos() % 1000);
            writeln!(f, "{micros:>8}.{nanos:03} µs  rank {rank} {entry}")
        })
    }
}

impl fmt::Display for FrameSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Message { label: Label { context, tag, data }, len, eager } => {
                f.write_str(if eager { "" } else { "an offer of " })?;
                let number = context as u32;
                match Channel::of(context) {
                    Some(Channel::Stream) => return write!(f, "{len} bytes of its stream"),
                    Some(Channel::Collective) => return write!(f, "{len} bytes of a collective"),
                    Some(_) => return write!(f, "{len} bytes for handler {number}"),
                    None => write!(f, "tag {tag}")?,
                }
                if context != 0 {
                    write!(f, " in context {context}")?;
                }
                if data != 0 {
                    write!(f, ", data {data}")?;
                }
                write!(f, ", {len} bytes")
            }
            Self::Bytes(len) => write!(f, "{len} more bytes"),
            Self::Credit(bytes) => write!(f, "credit for {bytes} bytes"),
            Self::Loan(bytes) => write!(f, "a loan of credit for {bytes} bytes"),
            Self::Control(what) => f.write_str(what),
        }
    }
}
