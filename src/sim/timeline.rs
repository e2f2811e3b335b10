//! The record of a run.

use std::{collections::VecDeque, fmt, hash::Hash, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{Sim, words::Names};
use crate::{
    mover::Mover,
    transport::simulated::{FrameSummary, rails::Change},
};

/// It displays with `{}` in the place of its frame.
#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub(super) enum Entry {
    #[display("-> {to}: {{}}{}", lateness(*late))]
    Sends { to: usize, summary: FrameSummary, late: Duration },
    #[display("<- {from}: {{}}")]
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
    #[display("-> {to} on rail {rail}: {{}}{}", lateness(*late))]
    Transmits { to: usize, rail: u8, summary: FrameSummary, late: Duration },
    #[display("-> {to} on rail {rail}: {{}}  ** lost **")]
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

impl Entry {
    /// Whether it is a fault, or something that the user has noted.
    pub(super) fn is_marked(&self) -> bool {
        match self {
            Self::Sends { late, .. } | Self::Transmits { late, .. } => !late.is_zero(),
            Self::Copies { fails, .. } => *fails,
            Self::Reads { .. } | Self::Writes { .. } | Self::Loses { .. } | Self::Returns => false,
            _ => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Event {
    pub(super) time: Duration,
    pub(super) rank: usize,
    pub(super) entry: Entry,
    /// To which rank what it has sent has come, and when. A ring's frame has come once it has been read.
    pub(super) arrival: Option<(usize, Duration)>,
}

/// What happened in a run, to be printed or [viewed](Self::perfetto). It has a line for each of the last 10,000 events,
/// or as many as [`Sim::keep_events`] says. A precision, as in `{:.20}`, prints only the last so many.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Timeline({} events, trace {:08x})", dropped + events.len(), self.trace())]
pub struct Timeline {
    pub(super) events: VecDeque<Event>,
    pub(super) dropped: usize,
    pub(super) names: Arc<Names>,
    /// So that a long run needs no more memory than a short one.
    kept: usize,
    /// The numbers of the events whose frames are still in each ring.
    unread: FxHashMap<(usize, usize), VecDeque<usize>>,
    digest: crc32fast::Hasher,
}

impl Timeline {
    pub(super) fn new(sim: &Sim) -> Self {
        Self { names: Arc::clone(&sim.names), kept: sim.kept_events, ..Self::default() }
    }

    /// A checksum of every event and its time, but not of notes or payloads.
    pub fn trace(&self) -> u32 {
        self.digest.clone().finalize()
    }

    pub(super) fn record(&mut self, time: Duration, rank: usize, entry: Entry) {
        match entry {
            Entry::Sends { to, .. } => {
                self.unread
                    .entry((rank, to))
                    .or_default()
                    .push_back(self.dropped + self.events.len());
            }
            Entry::Reads { from, .. } => {
                let number = self.unread.get_mut(&(from, rank)).and_then(VecDeque::pop_front);
                let send = number.and_then(|it| self.events.get_mut(it.checked_sub(self.dropped)?));
                send.into_iter().for_each(|send| send.arrival = Some((rank, time)));
            }
            _ => {}
        }
        self.record_sending(time, rank, entry, None);
    }

    /// The same, for what is known to arrive.
    pub(super) fn record_sending(
        &mut self,
        time: Duration,
        rank: usize,
        entry: Entry,
        arrival: Option<(usize, Duration)>,
    ) {
        if !matches!(entry, Entry::Note(_)) {
            (time, rank, &entry).hash(&mut self.digest);
        }
        self.events.push_back(Event { time, rank, entry, arrival });
        if self.events.len() > self.kept {
            self.events.pop_front();
            self.dropped += 1;
        }
    }

    pub(super) fn words(&self, entry: &Entry) -> String {
        match entry {
            Entry::Sends { summary, .. }
            | Entry::Reads { summary, .. }
            | Entry::Transmits { summary, .. }
            | Entry::Drops { summary, .. } => {
                entry.to_string().replacen("{}", &self.names.frame(summary), 1)
            }
            _ => entry.to_string(),
        }
    }

    /// Prints the events that `is_shown` accepts by their places, and counts the others.
    pub(super) fn print(
        &self,
        f: &mut fmt::Formatter<'_>,
        is_shown: impl Fn(usize) -> bool,
    ) -> fmt::Result {
        let (mut skipped, mut kind) = (self.dropped, "earlier");
        for (at, Event { time, rank, entry, .. }) in self.events.iter().enumerate() {
            if !is_shown(at) {
                skipped += 1;
                continue;
            } else if skipped != 0 {
                writeln!(f, "  ({skipped} {kind} event{})", if skipped == 1 { "" } else { "s" })?;
            }
            (skipped, kind) = (0, "other");
            let (micros, nanos) = (time.as_micros(), time.subsec_nanos() % 1000);
            writeln!(f, "{micros:>8}.{nanos:03} µs  rank {rank} {}", self.words(entry))?;
        }
        if skipped == 0 { Ok(()) } else { writeln!(f, "  ({skipped} {kind} events)") }
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.events.len().saturating_sub(f.precision().unwrap_or(usize::MAX));
        self.print(f, |at| at >= first)
    }
}
