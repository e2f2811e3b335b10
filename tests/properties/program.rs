//! Programs for several ranks. None can deadlock, whatever the schedule.

use nearwire::sim::strategies::sizes;
use proptest::{collection::vec, option, prelude::*, sample::select};

/// Ranks are drawn below this, and taken modulo the size of the job.
pub const MOST_RANKS: usize = 4;

/// The messages that a receive accepts, as plain data.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub source: Option<usize>,
    pub context: u32,
    pub tag: u64,
    pub mask: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub len: usize,
    pub heap: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Plain,
    InPlace,
    Scoped,
}

#[derive(Clone, Debug)]
pub enum Op {
    Progress,
    Work {
        nanos: u64,
    },
    Send {
        to: usize,
        context: u32,
        tag: u64,
        space: Space,
        synchronous: bool,
    },
    Receive(Want, Space),
    Probe(Want),
    /// Claims a message if there is one, and receives it at once.
    Claim(Want, Style),
    /// These two choose among the rank's requests, counting back from the newest.
    Cancel(usize),
    Drop(usize),
    /// Starts a receive in a scope that then fails.
    Abandon(Want, Space),
    /// Blocking calls on both ranks. All ranks meet these in the same order, and so get past them.
    Meet {
        to: usize,
        space: Space,
        send: Style,
        receive: Style,
        from_any: bool,
    },
}

/// Each rank does its own operations, in order.
pub type Program = Vec<(usize, Op)>;

pub fn programs(longest: usize) -> impl Strategy<Value = Program> {
    // Two ranks do most of it, so that their operations meet.
    let rank = || prop_oneof![3 => 0..2_usize, 1 => 0..MOST_RANKS];
    let context = || prop_oneof![7 => Just(0_u32), 1 => Just(1)];
    let style = || select(&[Style::Plain, Style::InPlace, Style::Scoped][..]);
    let space = || (sizes(longest), any::<bool>()).prop_map(|(len, heap)| Space { len, heap });
    // Most buffers hold most messages.
    let room =
        || prop_oneof![space(), any::<bool>().prop_map(move |heap| Space { len: longest, heap })];
    let want = || {
        (option::of(rank()), context(), 0..3_u64, select(&[0, 1, u64::MAX][..]))
            .prop_map(|(source, context, tag, mask)| Want { source, context, tag, mask })
    };
    let op = prop_oneof![
        3 => Just(Op::Progress),
        1 => (0..100_000_u64).prop_map(|nanos| Op::Work { nanos }),
        8 => (rank(), context(), 0..3_u64, space(), prop::bool::weighted(0.2)).prop_map(
            |(to, context, tag, space, synchronous)| Op::Send { to, context, tag, space, synchronous }
        ),
        5 => (want(), room()).prop_map(|(want, space)| Op::Receive(want, space)),
        1 => want().prop_map(Op::Probe),
        2 => (want(), style()).prop_map(|(want, style)| Op::Claim(want, style)),
        2 => (0..4_usize).prop_map(Op::Cancel),
        2 => (0..4_usize).prop_map(Op::Drop),
        1 => (want(), room()).prop_map(|(want, space)| Op::Abandon(want, space)),
        3 => (rank(), space(), style(), style(), any::<bool>()).prop_map(
            |(to, space, send, receive, from_any)| Op::Meet { to, space, send, receive, from_any }
        ),
    ];
    vec((rank(), op), 0..80)
}
