//! Simulated RDMA cards, for the same network code that drives real ones.
//!
//! They are strict: whatever is undefined or fatal on some real card is a *breach*, which fails the
//! run. Like the lanes, they decide nothing. They give the scheduler [`Command`]s, and it tells
//! them when each packet leaves, arrives or is lost.

mod card;
mod pins;
mod reliable;

use std::{collections::VecDeque, time::Duration};

pub(crate) use card::Card;
use pins::Pins;
use reliable::Pair;
use rustc_hash::FxHashMap;

use super::FrameSummary;
use crate::rdma::nic::{Fault, QUEUE_PAIR_BYTES, SLOT, Work};

/// Packets find their port by its GID, but must have its LID right too.
const FIRST_LID: u16 = 1;

/// One rank's end of one rail.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct End {
    pub(crate) rank: usize,
    pub(crate) rail: u8,
}

/// A queue pair. Its number is soon used again, as on a real card, but its serial never is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct PairId {
    end: End,
    number: u32,
    serial: u64,
}

/// One try at one request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attempt {
    /// The requester.
    pair: PairId,
    /// Each retransmission of its queue has a new number.
    round: u32,
    sequence: u32,
    work: Work,
}

#[derive(Debug)]
enum Body {
    Datagram,
    /// To the queue pair of this number, whichever that is by now.
    Request(Attempt, u32),
    Ack(Attempt, PairId),
    /// The request's remote key is wrong.
    Nak(Attempt),
}

/// A whole message. Its bytes are read as it leaves, which is as late as a card may.
#[derive(Debug)]
pub(crate) struct Packet {
    pub(crate) from: End,
    pub(crate) to: End,
    pub(crate) len: usize,
    lid: u16,
    body: Body,
    bytes: Vec<u8>,
}

impl Packet {
    /// Packets of one flow stay in order, and no others do.
    pub(crate) fn flow(&self) -> Option<(PairId, bool)> {
        match self.body {
            Body::Datagram => None,
            Body::Request(attempt, _) => Some((attempt.pair, true)),
            Body::Ack(attempt, _) | Body::Nak(attempt) => Some((attempt.pair, false)),
        }
    }

    /// What it holds, once it has been [loaded](Cards::load).
    pub(crate) fn summary(&self) -> FrameSummary {
        FrameSummary::Control(match self.body {
            Body::Datagram => "a datagram",
            Body::Request(attempt, _) => match attempt.work {
                Work::Frame(..) if self.len == 1 => "a goodbye",
                Work::Frame(..) => return FrameSummary::of(&self.bytes),
                Work::Probe => "a probe",
                Work::Read(..) => "a request to read",
                Work::Atomic(..) => "an atomic for the card",
                Work::Write(..) => return FrameSummary::Bytes(self.len),
            },
            Body::Ack(..) if self.len != 0 => return FrameSummary::Bytes(self.len),
            Body::Ack(..) => "an acknowledgement",
            Body::Nak(_) => "a refusal of a key",
        })
    }

    /// Whether it is of the kind that idle workers keep sending.
    pub(crate) fn is_background(&self) -> bool {
        match self.body {
            Body::Request(attempt, _) | Body::Ack(attempt, _) => {
                matches!(attempt.work, Work::Probe)
            }
            Body::Datagram | Body::Nak(_) => true,
        }
    }
}

/// What happens to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub(crate) enum Change {
    #[display("is cut{}", if *_0 == Duration::MAX { "".into() } else { format!(" for {_0:?}") })]
    Cut(Duration),
    #[display("is restored")]
    Restore,
    #[display("takes {_0} times as long")]
    Slow(u32),
}

/// A queue pair's wait before it sends its queue again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timer {
    pair: PairId,
    round: u32,
}

/// What the cards ask the scheduler to do.
#[derive(Debug)]
pub(crate) enum Command {
    Send(Packet),
    Timer(Duration, Timer),
    /// This rank has a completion.
    Notify(usize),
    /// A queue pair has been created, so a connection attempt will follow.
    NewQueuePair,
    /// A queue pair has run out of retries, on its way to this rank.
    RetriesExceeded(End, usize),
}

/// The sizes of a card's queues.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    /// For frames, on each rail.
    pub(crate) slots: u32,
    /// For datagrams, on each rail.
    pub(crate) datagrams: usize,
    /// See [`Rail`](crate::rdma::nic::Rail).
    pub(crate) requests: usize,
    pub(crate) longest: usize,
    /// The bytes that a rank may register.
    pub(crate) memlock: usize,
}

/// A completion, and what polling it gives back.
#[derive(Debug)]
enum Entry {
    Datagram(Box<[u8]>),
    DatagramSent,
    Frame { on: u32, slot: u32, bytes: Vec<u8>, number: u32 },
    Done { on: u32, id: u64, result: Result<(), Fault>, requests: usize },
}

/// What one rank holds on one rail.
#[derive(Debug, Default)]
struct Queues {
    pairs: FxHashMap<u32, Pair>,
    completions: VecDeque<Entry>,
    /// Requests whose completions, or later ones, have not been polled.
    requests: usize,
    /// How many receive slots a real card would have.
    slots: usize,
    /// `None` until a queue pair is to receive frames.
    free_slots: Option<VecDeque<u32>>,
    /// Senders that got an RNR NAK. Real ones retry on a timer; these retry when a slot is posted.
    rnr_senders: Vec<Timer>,
    /// A slot will never come back. That matters only if the rank goes on.
    leaked: bool,
    datagrams_in: usize,
    datagrams_out: usize,
}

#[derive(Debug, Default)]
struct RankQueues {
    rails: Vec<Queues>,
    armed: bool,
    /// A completion has come since it was armed.
    rung: bool,
    /// It has posted or polled something since this was last asked.
    active: bool,
    gone: bool,
    /// How often its ports have been given new LIDs.
    renumberings: u16,
    /// Its atomics by loopback take effect, but then fail.
    has_lost_loopback: bool,
    /// The most queue pairs that it has had on one rail, and the most memory that it has had pinned.
    peak: Footprint,
}

/// What a rank holds of its cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// On its fullest rail.
    pub queue_pairs: usize,
    /// Registered memory, receive slots and queue pairs, as mlx5 would pin them.
    pub pinned_bytes: usize,
}

/// The cards of all ranks.
#[derive(Debug, Default)]
pub(crate) struct Cards {
    pub(crate) commands: Vec<Command>,
    /// The first misuse of a card, and by which rank.
    pub(crate) breach: Option<(usize, String)>,
    limits: Limits,
    ranks: Vec<RankQueues>,
    pins: Pins,
    serials: u64,
}

impl Cards {
    pub(crate) fn new(ranks: usize, rails: usize, limits: Limits) -> Self {
        let queues = |_| RankQueues {
            rails: (0..rails).map(|_| Queues::default()).collect(),
            ..RankQueues::default()
        };
        Self { limits, ranks: (0..ranks).map(queues).collect(), ..Self::default() }
    }

    /// The most that a rank has held.
    pub(crate) fn peak(&self, rank: usize) -> Footprint {
        self.ranks[rank].peak
    }

    /// Gives a rank's ports new LIDs, as a subnet manager may.
    #[cfg(test)]
    pub(crate) fn renumber(&mut self, rank: usize) {
        self.ranks[rank].renumberings += 1;
    }

    #[cfg(test)]
    pub(crate) fn break_loopback(&mut self, rank: usize) {
        self.ranks[rank].has_lost_loopback = true;
    }

    fn lid(&self, rank: usize) -> u16 {
        FIRST_LID + self.ranks[rank].renumberings
    }

    fn note_footprint(&mut self, rank: usize) {
        let RankQueues { rails, peak, .. } = &mut self.ranks[rank];
        let queues = rails.iter().map(|it| it.pairs.len() * QUEUE_PAIR_BYTES + it.slots * SLOT);
        peak.pinned_bytes = peak.pinned_bytes.max(self.pins.locked(rank) + queues.sum::<usize>());
        peak.queue_pairs = rails.iter().map(|it| it.pairs.len()).fold(peak.queue_pairs, usize::max);
    }

    /// Whether a completion event is pending, so that the rank must not sleep.
    pub(crate) fn has_rung(&self, rank: usize) -> bool {
        self.ranks[rank].rung
    }

    pub(super) fn was_active(&mut self, rank: usize) -> bool {
        std::mem::take(&mut self.ranks[rank].active)
    }

    /// Destroys all that a rank holds, as the kernel does when a process ends.
    pub(crate) fn remove(&mut self, rank: usize) {
        self.ranks[rank].gone = true;
        self.pins.end_atomic(rank);
        for rail in 0..self.ranks[rank].rails.len() as u8 {
            self.retry_rnr(End { rank, rail });
            *self.queues(End { rank, rail }) = Queues::default();
        }
    }

    /// A link has changed, so the senders that wait for slots try again.
    pub(crate) fn retry_all_rnr(&mut self) {
        for rank in 0..self.ranks.len() {
            (0..self.ranks[rank].rails.len() as u8)
                .for_each(|rail| self.retry_rnr(End { rank, rail }));
        }
    }

    fn queues(&mut self, end: End) -> &mut Queues {
        &mut self.ranks[end.rank].rails[usize::from(end.rail)]
    }

    fn complete(&mut self, end: End, entry: Entry) {
        self.queues(end).completions.push_back(entry);
        let queues = &mut self.ranks[end.rank];
        queues.rung |= std::mem::take(&mut queues.armed);
        self.commands.push(Command::Notify(end.rank));
    }

    fn breach(&mut self, rank: usize, what: impl Into<String>) {
        self.breach.get_or_insert_with(|| (rank, what.into()));
    }
}
