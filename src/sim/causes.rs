//! Which events of a long run its report shows.

use std::time::Duration;

use super::{Timeline, timeline::Entry};

/// A run of up to this many events is shown whole.
const WHOLE: usize = 200;
/// Of a longer one: the last so many that could have led to the failure, and the last so many notes and faults, each
/// fault with some of its rank's next events.
const LAST: usize = 60;
const MARKED: usize = 20;
const AFTER_MARKED: usize = 3;

impl Timeline {
    /// Whether to show each event. With no `failed` rank, all have a part in the failure.
    pub(super) fn choose(&self, failed: Option<usize>, ranks: usize) -> Vec<bool> {
        let mut shown = vec![self.events.len() <= WHOLE; self.events.len()];
        self.past_of(failed, ranks).take(LAST).for_each(|at| shown[at] = true);
        let marked = |are_notes: bool| {
            let all =
                self.events.iter().enumerate().rev().filter(|(_, event)| event.entry.is_marked());
            all.filter(move |(_, event)| matches!(event.entry, Entry::Note(_)) == are_notes)
                .take(MARKED)
        };
        marked(true).for_each(|(at, _)| shown[at] = true);
        for (at, event) in marked(false) {
            let later = || self.events.iter().enumerate().skip(at);
            let own = later().filter(|(_, it)| it.rank == event.rank).take(1 + AFTER_MARKED);
            // A late message does its harm where it should have come, and where it does.
            let there = |from: Duration, to| {
                later().filter(move |(_, it)| it.rank == to && it.time >= from)
            };
            let (Entry::Sends { to, .. } | Entry::Transmits { to, .. }) = event.entry else {
                own.for_each(|(at, _)| shown[at] = true);
                continue;
            };
            let arrival =
                event.arrival.into_iter().flat_map(|(_, time)| there(time, to).take(AFTER_MARKED));
            own.chain(there(event.time, to).take(AFTER_MARKED))
                .chain(arrival)
                .for_each(|(at, _)| shown[at] = true);
        }
        shown
    }

    /// The places of the events that happened before the failure, in Lamport's sense, the last first.
    fn past_of(&self, failed: Option<usize>, ranks: usize) -> impl Iterator<Item = usize> {
        // Up to when each rank's events have had an effect.
        let mut until = Vec::from_iter(
            (0..ranks).map(|rank| failed.is_none_or(|it| it == rank).then_some(Duration::MAX)),
        );
        self.events.iter().enumerate().rev().filter_map(move |(at, event)| {
            let has_come = event.arrival.is_some_and(|(to, time)| Some(time) <= until[to]);
            (has_come || Some(event.time) <= until[event.rank]).then_some(())?;
            until[event.rank] = until[event.rank].max(Some(event.time));
            if let Entry::Loses { peer, .. } | Entry::Copies { peer, .. } = event.entry {
                until[peer] = until[peer].max(Some(event.time));
            }
            Some(at)
        })
    }
}
