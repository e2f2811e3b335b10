//! A timeline in the JSON trace format of Chrome, which Perfetto opens.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashMap;
use serde_json::json;

use super::{
    Timeline,
    timeline::{Entry, Event},
};

impl Timeline {
    /// The text of a file for <https://ui.perfetto.dev>. It has a track for each rank, and an arrow for each frame or
    /// packet that has arrived.
    pub fn perfetto(&self) -> String {
        // Each has its time, rank and name, and the event whose arrow starts or ends in it.
        let (mut slices, mut unread) = (Vec::new(), FxHashMap::<_, VecDeque<_>>::default());
        for (id, Event { time, rank, entry, arrival }) in self.events.iter().enumerate() {
            let mut arrow = arrival.map(|_| ("s", id));
            match (entry, *arrival) {
                (Entry::Sends { .. }, Some((to, time))) => {
                    unread.entry((*rank, to, time)).or_default().push_back(id)
                }
                (Entry::Reads { from, .. }, _) => {
                    let send = unread.get_mut(&(*from, *rank, *time)).and_then(VecDeque::pop_front);
                    arrow = send.map(|id| ("f", id));
                }
                (_, Some((to, time))) => slices.push((
                    time,
                    to,
                    format!("a packet from rank {rank} arrives"),
                    Some(("f", id)),
                )),
                _ => {}
            }
            slices.push((*time, *rank, self.words(entry), arrow));
        }
        slices.sort_by_key(|slice| slice.0);

        let (mut records, mut free_from) = (Vec::new(), BTreeMap::new());
        for (time, rank, name, arrow) in slices {
            // An arrow belongs to the slice that holds its time, so no two of a rank's may share one.
            let free: &mut u128 = free_from.entry(rank).or_default();
            let nanos = time.as_nanos().max(*free);
            *free = nanos + 2;
            let (ts, tid) = (nanos as f64 / 1e3, rank + 1);
            records.push(
                json!({"ph": "X", "name": name, "pid": 1, "tid": tid, "ts": ts, "dur": 0.001}),
            );
            records.extend(arrow.map(|(phase, id)| {
                json!({"ph": phase, "cat": "frame", "name": "frame", "pid": 1, "tid": tid, "ts": ts, "id": id, "bp": "e"})
            }));
        }
        records.extend(free_from.keys().map(|rank| {
            json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": rank + 1, "args": {"name": format!("rank {rank}")}})
        }));
        json!({"displayTimeUnit": "ns", "traceEvents": records}).to_string()
    }
}
