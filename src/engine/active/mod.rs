//! Active messages: which one is to be handled next, and where its bytes are.
//!
//! A short one is handled in its lane. One that is long, or has to wait its turn, is stored under the
//! sender's credit, and goes through a `queue`. Each poll gives them turns, which the caller works off.
//! One that comes before its handler is `kept` aside, and holds up no other id.

mod kept;
mod queue;
mod send;

use std::{any::Any, collections::VecDeque, ops::DerefMut};

use rustc_hash::{FxHashMap, FxHashSet};
pub(crate) use send::Outbound;
use stable_deref_trait::StableDeref;

use super::{
    base::{Base, ROUND_BYTES, ROUND_FRAMES},
    memory::Memory,
    requests::RequestId,
};
use crate::{
    protocol::{ActiveLabel, Arrival, Channel, Nack, Part, PeerId, Protocol, Serial, wire::Header},
    shm::ring::Consumer,
};
use queue::{Landing, Queue, Stored};

/// A peer's requests wait while this many bytes of replies to it do.
const MOST_OWED: usize = 3 << 20;
/// No long message of an untrusted client begins to land while all theirs have this many bytes landing.
const MOST_STRANGE: usize = 64 << 20;
/// After a message that came alone, this many more are assumed to. A look at the next line would delay
/// the answer to each.
const SINGLES: u8 = 15;
/// What a short message counts as in a turn.
const LEAST_SPENT: usize = ROUND_BYTES / ROUND_FRAMES;

/// Bytes that stay where they are while their owner moves.
pub(crate) trait Room: Any + Send + DerefMut<Target = [u8]> {}

impl<B: StableDeref<Target = [u8]> + DerefMut + Send + 'static> Room for B {}

/// The room in which a payload has landed, and its length.
pub(crate) type Landed = (Box<dyn Room>, usize);

/// The front end's room for a payload, and its bytes. With none, it stays where it is stored.
pub(crate) type Placed = Result<Option<(Box<dyn Room>, Memory)>, Nack>;

/// A message whose bytes are valid until it is answered. The header is at their end.
#[derive(Clone, Copy)]
pub(crate) struct InLane {
    pub(crate) source: PeerId,
    pub(crate) id: u16,
    pub(crate) word: u32,
    pub(crate) bytes: *const [u8],
    pub(crate) header_len: usize,
}

impl InLane {
    pub(crate) const NONE: Self =
        Self { source: PeerId::OWN, id: 0, word: 0, bytes: &[] as &[u8], header_len: 0 };
}

/// Something for the front end to do for a stored message.
pub(crate) enum ActiveEvent {
    Landed {
        source: PeerId,
        id: u16,
        word: u32,
        header: Vec<u8>,
        payload: Landed,
    },
    /// A long payload has to land somewhere, unless it `is_stored` already.
    NeedsRoom {
        source: PeerId,
        id: u16,
        header: Vec<u8>,
        len: usize,
        is_stored: bool,
    },
}

/// One peer's unfinished business.
#[derive(Default)]
struct Backlog {
    requests: Queue,
    replies: Queue,
    /// Our replies that have yet to leave, each with its cost.
    owed: VecDeque<(RequestId, usize)>,
    owed_cost: usize,
    is_stranger: bool,
}

#[derive(Default, derive_more::Debug)]
#[debug("Active {{ backlogs: {:?}, .. }}", backlogs.keys())]
pub(super) struct Active {
    /// Only the peers that have any.
    backlogs: FxHashMap<PeerId, Backlog>,
    /// The lanes and the queues that have a turn in this round. The last goes first.
    lanes: Vec<PeerId>,
    queues: Vec<(PeerId, Channel)>,
    /// What the current turn has had of [`ROUND_BYTES`].
    spent: usize,
    /// The last message from a lane was the first of its turn.
    was_first: bool,
    /// How many more messages are assumed to have come alone.
    singles: u8,
    /// By id: its handler has been set or removed, so its messages need not be kept. Empty once `closed`.
    is_decided: Vec<bool>,
    /// The ids that have a handler now.
    handled: FxHashSet<u16>,
    /// By id, the messages that wait for their handlers to be set, oldest first.
    kept: FxHashMap<u16, Vec<(PeerId, Stored)>>,
    strange_bytes: usize,
    /// How many messages have been stored.
    arrivals: u64,
    /// The worker is shutting down, so no handler runs again.
    closed: bool,
    /// The first NACK from each peer that the user has not been told of.
    pub(super) nacks: FxHashMap<PeerId, (u16, Nack)>,
    /// How many of each peer's messages we have refused.
    pub(super) refused: FxHashMap<PeerId, u64>,
    has_warned: bool,
}

impl Backlog {
    /// Replies are not, or two peers that owe each other would both stop. An untrusted client's are: it trusts us.
    fn is_stalled(&self, channel: Channel) -> bool {
        (channel == Channel::Request || self.is_stranger) && self.owed_cost >= MOST_OWED
    }

    /// Whether a new message in this channel would be the next to be handled.
    fn is_clear(&self, channel: Channel) -> bool {
        let queue = if channel == Channel::Reply { &self.replies } else { &self.requests };
        queue.is_empty() && !self.is_stalled(channel)
    }

    fn queue(&mut self, channel: Channel) -> &mut Queue {
        if channel == Channel::Reply { &mut self.replies } else { &mut self.requests }
    }
}

impl Active {
    #[inline(always)]
    pub(super) fn has_backlog(&self) -> bool {
        !self.backlogs.is_empty()
    }

    #[inline(always)]
    pub(super) fn has_turns(&self) -> bool {
        !self.lanes.is_empty() || !self.queues.is_empty()
    }

    #[inline(always)]
    pub(super) fn clear_turns(&mut self) {
        self.lanes.clear();
        self.queues.clear();
        self.spent = 0;
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        self.is_decided.clear();
        self.clear_turns();
    }

    /// Gives the lane a turn, if the plain message at its front may be handled there.
    #[inline(always)]
    pub(super) fn add_lane_turn(&mut self, message: &Arrival) -> bool {
        let is_next = self.in_lane(message).is_some();
        if is_next {
            self.lanes.push(message.source);
        }
        is_next
    }

    pub(super) fn note_stored(&mut self, serial: Serial, message: Arrival) {
        // The protocol has refused any whose label is impossible.
        let Some(label) = ActiveLabel::of(&message) else { return };
        self.arrivals += 1;
        let stored = Stored { serial, label, len: message.len, number: self.arrivals };
        if self.is_decided(label.id) || matches!(label.part, Part::Refusal(_)) {
            let backlog = self.backlogs.entry(message.source).or_default();
            backlog.queue(label.channel).stored.push_back(stored);
        } else {
            self.kept.entry(label.id).or_default().push((message.source, stored));
        }
    }

    /// Forgets the replies that have left, and with `handlers`, gives each queue a turn. Says whether
    /// any reply had left.
    pub(super) fn advance(&mut self, base: &mut Base, handlers: bool) -> bool {
        let mut busy = false;
        self.strange_bytes = 0;
        self.backlogs.retain(|&peer, backlog| {
            backlog.is_stranger = base.protocol.is_stranger(peer);
            if backlog.is_stranger {
                self.strange_bytes +=
                    backlog.requests.landing_bytes + backlog.replies.landing_bytes;
            }
            while let Some(&(reply, cost)) = backlog.owed.front()
                && base.requests.pending(reply).is_none()
            {
                backlog.owed.pop_front();
                (busy, backlog.owed_cost) = (true, backlog.owed_cost - cost);
            }
            let mut is_needed = !backlog.owed.is_empty();
            for channel in [Channel::Request, Channel::Reply] {
                let queue = backlog.queue(channel);
                is_needed |= queue.awaits_body(base, peer) || !queue.is_empty();
                if handlers && !self.closed && !queue.is_empty() {
                    self.queues.push((peer, channel));
                }
            }
            is_needed
        });
        busy
    }

    #[inline(always)]
    pub(super) fn next_in_lane(&mut self, base: &mut Base) -> Option<InLane> {
        loop {
            let source = *self.lanes.last()?;
            let Some(message) = self.take_in_lane(base, source) else {
                self.end_lane_turn();
                continue;
            };
            self.was_first = self.spent == 0;
            let is_single = self.was_first && self.singles != 0;
            self.spent += message.bytes.len().max(LEAST_SPENT);
            if is_single {
                // The peer may have taken back the line for the answer since the poll asked for it.
                base.transport.warm(source);
                self.singles -= 1;
            }
            if is_single || self.spent >= ROUND_BYTES {
                self.end_lane_turn();
            }
            base.protocol.pass(source, message.bytes.len(), &mut base.requests);
            return Some(message);
        }
    }

    /// Describes as many of the next messages of this lane's turn as are one line each, and leaves them in
    /// the ring. A stream then costs one look for its lane, and one for its credit, in each run.
    pub(super) fn peek_run(&mut self, base: &mut Base, run: &mut [InLane]) -> Option<usize> {
        let source = *self.lanes.last().filter(|_| self.spent != 0 && self.may_go_on())?;
        base.protocol.covers_lines(source, run.len()).then_some(())?;
        let (mut lines, mut count) = (base.transport.ring(source)?.lines(), 0);
        for place in run.iter_mut().take(ROUND_BYTES.saturating_sub(self.spent) / LEAST_SPENT) {
            let Some((label, bytes)) = lines.peek().and_then(Header::decode_plain) else { break };
            let message = self.in_lane(&Arrival { source, label, len: bytes.len() });
            let Some(message) = message else { break };
            *place = InLane { bytes, ..message };
            count += 1;
            lines.pop();
        }
        lines.rewind();
        Some(count)
    }

    /// Whether nothing has happened that could make the next message of a run wait.
    #[inline(always)]
    pub(super) fn may_go_on(&self) -> bool {
        self.backlogs.is_empty() && !self.closed
    }

    /// Takes the start of a run out of its ring.
    pub(super) fn pass_run(&mut self, base: &mut Base, source: PeerId, handled: &[InLane]) {
        base.transport.ring(source).into_iter().for_each(|ring| ring.lines().skip(handled.len()));
        let bytes = handled.iter().map(|message| message.bytes.len()).sum();
        base.protocol.pass_run(source, handled.len(), bytes, &mut base.requests);
        (self.spent, self.was_first) = (self.spent + handled.len() * LEAST_SPENT, false);
        if self.spent >= ROUND_BYTES {
            self.end_lane_turn();
        }
    }

    pub(super) fn end_turn_of(&mut self, source: PeerId) {
        if self.lanes.last() == Some(&source) {
            self.end_lane_turn();
        }
    }

    #[inline(always)]
    fn end_lane_turn(&mut self) {
        self.lanes.pop();
        self.spent = 0;
    }

    pub(super) fn next_queued(&mut self, base: &mut Base) -> Option<ActiveEvent> {
        loop {
            let (peer, channel) = *self.queues.last()?;
            if self.spent < ROUND_BYTES
                && let Some(event) = self.next_stored(base, peer, channel)
            {
                return Some(event);
            }
            self.queues.pop();
            self.spent = 0;
        }
    }

    /// Answers the [`ActiveEvent::NeedsRoom`] that `next_queued` has just given.
    pub(super) fn land(&mut self, base: &mut Base, room: Placed) {
        if let Some(&(peer, channel)) = self.queues.last()
            && let Some(backlog) = self.backlogs.get_mut(&peer)
        {
            let before = backlog.queue(channel).landing_bytes;
            backlog.queue(channel).land(base, peer, room);
            self.strange_bytes +=
                usize::from(backlog.is_stranger) * (backlog.queue(channel).landing_bytes - before);
        }
    }

    /// Tells the sender that its message has been dropped.
    #[cold]
    pub(super) fn refuse(&mut self, base: &mut Base, peer: PeerId, id: u16, nack: Nack) {
        // A panic has spoken for itself.
        if nack != Nack::Panicked && !std::mem::replace(&mut self.has_warned, true) {
            let (peer, why) = (peer.0, <&str>::from(nack));
            base.log.warn(format_args!(
                "an active message from peer {peer} for handler {id} was not handled: {why}"
            ));
        }
        *self.refused.entry(peer).or_default() += 1;
        let label = ActiveLabel { channel: Channel::Reply, id, part: Part::Refusal(nack), word: 0 };
        // An empty message needs no memory, so this cannot fail.
        _ = self.send_detached(base, peer, label, &[]);
    }

    pub(super) fn has_business(&self, peer: PeerId) -> bool {
        self.backlogs.contains_key(&peer)
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        self.nacks.remove(&peer);
        self.refused.remove(&peer);
    }

    /// Whether messages from `peer` are waiting for their handlers.
    pub(super) fn has_unhandled(&self, peer: PeerId) -> bool {
        let has_arrivals = |it: &Backlog| !(it.requests.is_empty() && it.replies.is_empty());
        !self.closed && self.backlogs.get(&peer).is_some_and(has_arrivals)
    }

    /// Whether the peer's requests wait until it has taken more of our replies.
    pub(super) fn holds_up(&self, peer: PeerId) -> bool {
        self.backlogs.get(&peer).is_some_and(|backlog| backlog.is_stalled(Channel::Request))
    }

    pub(super) fn owes_replies(&self, base: &Base) -> bool {
        let mut owed = self.backlogs.values().flat_map(|backlog| &backlog.owed);
        owed.any(|&(reply, _)| base.requests.pending(reply).is_some())
    }

    /// All but the bytes of a message that may be handled in its lane.
    #[inline(always)]
    fn in_lane(&self, message: &Arrival) -> Option<InLane> {
        let ActiveLabel { channel, id, part: Part::Whole(header_len), word } =
            ActiveLabel::of(message)?
        else {
            return None;
        };
        let is_first = self.backlogs.is_empty() || self.is_clear(message.source, channel);
        let message = InLane { source: message.source, id, word, header_len, ..InLane::NONE };
        (is_first && self.is_decided(id)).then_some(message)
    }

    #[cold]
    fn is_clear(&self, peer: PeerId, channel: Channel) -> bool {
        self.backlogs.get(&peer).is_none_or(|backlog| backlog.is_clear(channel))
    }

    #[inline(always)]
    fn take_in_lane(&mut self, base: &mut Base, source: PeerId) -> Option<InLane> {
        if let Some(mut lines) = base.transport.ring(source).map(Consumer::lines)
            && let Some(frame) = lines.peek()
        {
            let message = self.describe(&base.protocol, source, frame)?;
            lines.pop();
            return Some(message);
        }
        let Some(frame) = base.transport.peek(source, false).ok()? else {
            self.singles = if self.was_first { SINGLES } else { 0 };
            return None;
        };
        let (message, end) = (self.describe(&base.protocol, source, frame)?, frame.len());
        let bytes = base.transport.take(source, end - message.bytes.len()..end);
        Some(InLane { bytes, ..message })
    }

    #[inline(always)]
    fn describe(&self, protocol: &Protocol, source: PeerId, frame: &[u8]) -> Option<InLane> {
        let (message, bytes) = protocol.plain(source, frame)?;
        Some(InLane { bytes, ..self.in_lane(&message)? })
    }

    fn next_stored(
        &mut self,
        base: &mut Base,
        source: PeerId,
        channel: Channel,
    ) -> Option<ActiveEvent> {
        loop {
            let queue =
                self.backlogs.get_mut(&source).filter(|it| !it.is_stalled(channel))?.queue(channel);
            let is_crowded =
                self.strange_bytes >= MOST_STRANGE && base.protocol.is_stranger(source);
            if let needs_room @ Some(_) = queue.begin_landing(base, source, is_crowded) {
                return needs_room;
            }
            let Landing {
                label: ActiveLabel { id, part, word, .. },
                len,
                mut header,
                room,
                is_lost,
                ..
            } = queue.pop(base)?;
            base.events += 1;
            self.spent += len.max(LEAST_SPENT);
            match (room, part) {
                (Ok(room), _) if is_lost => base.requests.deferred.free(Box::new(room)),
                (Err(_), _) if is_lost => {}
                (Err(nack), _) => self.refuse(base, source, id, nack),
                (Ok(_), Part::Refusal(nack)) => _ = self.nacks.entry(source).or_insert((id, nack)),
                (Ok(room), Part::Whole(header_len @ 1..)) => {
                    let (payload, tail) = room.split_at(len - header_len);
                    header.extend_from_slice(tail);
                    let payload = (Box::new(payload.to_vec()) as Box<dyn Room>, payload.len());
                    return Some(ActiveEvent::Landed { source, id, word, header, payload });
                }
                (Ok(room), _) => {
                    return Some(ActiveEvent::Landed {
                        source,
                        id,
                        word,
                        header,
                        payload: (room, len),
                    });
                }
            }
        }
    }
}
