//! What happens when a frame arrives.

use std::{collections::VecDeque, ops::Range};

use super::{
    Fetch, Frames, Host, Notice, Outcome, Protocol, Terms,
    active::ActiveLabel,
    credit::{Ledger, OVERHEAD},
    message::{Arrival, BufferKind, Class, EAGER_FLOOR, Label, OpId, PeerId, Ticket},
    posted::Receive,
    stored::{Body, Content, Offer},
    unexpected::Serial,
    wire::{Control, Header, SHORT_PAYLOAD, Violation},
};

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Consumed,
    /// It begins a message that no receive accepts, and the caller chose to leave it in the lane.
    Left(Arrival),
    /// It is for the [`Exchange`](super::rma::Exchange) with its sender.
    OneSided,
}

/// What has come from one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) eager_messages: u64,
    pub(crate) eager_bytes: u64,
    pub(crate) pulled_messages: u64,
    pub(crate) pulled_bytes: u64,
    /// Messages that arrived before their receive.
    pub(crate) unexpected: u64,
    /// The payload of those that are still waiting.
    pub(crate) held_bytes: u64,
}

/// Where the rest of an eager message goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Receive(Receive),
    Stored(Serial),
}

#[derive(Debug)]
pub(super) struct Assembly {
    pub(super) target: Target,
    pub(super) arrival: Arrival,
    class: Class,
    pub(super) filled: usize,
    receipt: Option<Ticket>,
}

#[derive(Debug)]
pub(super) struct Pull {
    pub(super) fetch: Fetch,
    pub(super) rest: Range<usize>,
}

#[derive(Debug, Default)]
pub(super) struct Inbox {
    pub(super) ledger: Ledger,
    pub(super) assembly: Option<Assembly>,
    /// In the order in which the sender serves them.
    pub(super) pulls: VecDeque<Pull>,
    pub(super) counts: Counts,
    /// How many of its offers are stored.
    pub(super) offers: usize,
    /// See [`Terms::is_trusted`].
    pub(super) is_stranger: bool,
}

impl Inbox {
    pub(super) fn new(terms: Terms) -> Self {
        Self {
            ledger: Ledger::new(terms.eager_budget),
            is_stranger: !terms.is_trusted,
            ..Self::default()
        }
    }

    /// Gives up the receives whose bytes are on their way.
    pub(super) fn take_ops(&mut self) -> impl Iterator<Item = OpId> + use<> {
        let assembling = match self.assembly.take() {
            Some(Assembly { target: Target::Receive(receive), .. }) => Some(receive.op),
            _ => None,
        };
        assembling
            .into_iter()
            .chain(std::mem::take(&mut self.pulls).into_iter().map(|pull| pull.fetch.op))
    }

    #[inline(always)]
    fn count_eager(&mut self, messages: usize, bytes: usize) {
        self.counts.eager_messages += messages as u64;
        self.counts.eager_bytes += bytes as u64;
    }

    /// Books eager messages that the sender's credit covers.
    #[inline(always)]
    fn book(&mut self, messages: usize, bytes: usize) {
        self.ledger.sender.left -= bytes + messages * OVERHEAD;
        self.count_eager(messages, bytes);
    }
}

impl Receive {
    /// Stores as much of `bytes` as the buffer holds.
    #[inline(always)]
    pub(super) fn fill(self, offset: usize, bytes: &[u8], host: &mut impl Host) {
        let room = self.capacity.saturating_sub(offset).min(bytes.len());
        if room != 0 {
            host.write(self.op, offset, &bytes[..room]);
        }
    }
}

impl Protocol {
    /// Takes up to `most` frames and bytes from the front of `source`'s lane, for as long as each is a
    /// [`plain`](Self::plain) message that a receive accepts. Says how many of each it has taken.
    ///
    /// It does what [`on_frame`](Self::on_frame) would, but finds the peer and returns its credit only once.
    #[inline(never)]
    pub(crate) fn deliver_run<L: Frames>(
        &mut self,
        source: PeerId,
        lane: impl FnOnce() -> L,
        most: (usize, usize),
        host: &mut impl Host,
    ) -> (usize, usize) {
        let (frames, bytes) = self.run(
            source,
            lane(),
            most,
            #[inline(always)]
            |protocol, message, payload| {
                host.deliver(protocol.posted.take_match(&message)?, message, payload);
                Some(protocol.has_posted())
            },
        );
        self.return_credit(source, frames, bytes, host);
        (frames, bytes)
    }

    /// The same for tagged messages that no receive accepts.
    #[inline(never)]
    pub(crate) fn store_run<L: Frames>(
        &mut self,
        source: PeerId,
        lane: impl FnOnce() -> L,
        most: (usize, usize),
    ) -> (usize, usize) {
        let (frames, bytes) = self.run(
            source,
            lane(),
            most,
            #[inline(always)]
            |protocol, message, payload| {
                (!message.label.is_active() && !protocol.posted.has_match(&message))
                    .then_some(())?;
                protocol.unexpected.push_plain(message, payload);
                Some(true)
            },
        );
        let counts = &mut self.peers[source.index()].inbox.counts;
        counts.unexpected += frames as u64;
        counts.held_bytes += bytes as u64;
        (frames, bytes)
    }

    /// `take` gives `None` to leave a message, and otherwise says whether to look at the next.
    #[inline(always)]
    fn run(
        &mut self,
        source: PeerId,
        mut lane: impl Frames,
        (most, most_bytes): (usize, usize),
        mut take: impl FnMut(&mut Self, Arrival, &[u8]) -> Option<bool>,
    ) -> (usize, usize) {
        let inbox = &self.peers[source.index()].inbox;
        // The bytes are counted in credit, which has to be checked anyway.
        let allowed = inbox.ledger.sender.left.min(most_bytes + OVERHEAD * most);
        let (mut frames, mut credit, mut goes_on) = (most, allowed, inbox.assembly.is_none());
        while goes_on
            && frames != 0
            && let Some((label, payload)) = lane.peek().and_then(Header::decode_plain)
            && let len @ ..=EAGER_FLOOR = payload.len()
            && let Some(rest) = credit.checked_sub(len + OVERHEAD)
            && let Some(more) = take(self, Arrival { source, label, len }, payload)
        {
            lane.pop();
            (frames, credit, goes_on) = (frames - 1, rest, more);
        }
        let frames = most - frames;
        let bytes = allowed - credit - frames * OVERHEAD;
        self.peers[source.index()].inbox.book(frames, bytes);
        (frames, bytes)
    }

    /// Takes one frame from `source`'s lane. A message that no receive accepts is stored, unless
    /// `leave` says to keep it in the lane for now.
    #[inline(never)]
    pub(crate) fn on_frame(
        &mut self,
        source: PeerId,
        frame: &[u8],
        leave: impl FnOnce(&Arrival) -> bool,
        host: &mut impl Host,
    ) -> Result<Verdict, Violation> {
        if super::rma::Frame::is_one_sided(frame) {
            return Ok(Verdict::OneSided);
        }
        let (header, payload) = Header::decode(frame)?;
        if let Header::Eager { label, len, .. } | Header::Offer { label, len, .. } = header
            && label.is_active()
        {
            ActiveLabel::of(&Arrival { source, label, len })
                .ok_or(Violation("an active message has an impossible label"))?;
        }
        match header {
            Header::Eager { label, len, kind, ack } => {
                let arrival = Arrival { source, label, len };
                self.check_eager(source, len, ack, payload)?;
                let receive = self.posted.take_match(&arrival);
                if receive.is_none() && leave(&arrival) {
                    return Ok(Verdict::Left(arrival));
                }
                self.on_eager(receive, arrival, kind, ack, payload, host);
            }
            Header::Offer { label, len, ticket, region } => {
                let arrival = Arrival { source, label, len };
                self.check_between_messages(source)?;
                let offer =
                    Offer { ticket, region, keys: (!payload.is_empty()).then(|| payload.into()) };
                match self.posted.take_match(&arrival) {
                    Some(receive) => self.accept_offer(receive, arrival, offer, host),
                    None if leave(&arrival) => return Ok(Verdict::Left(arrival)),
                    None => {
                        self.peers[source.index()].inbox.offers += 1;
                        self.store(arrival, Body::Offered(offer));
                    }
                }
            }
            Header::More => self.on_more(source, payload, host)?,
            Header::Data => self.on_data(source, payload, host)?,
            Header::Control(Control::Keys(ticket)) => {
                self.notices.push_back(Notice::Keys(source, ticket, payload.into()))
            }
            Header::Control(control) => self.on_control(source, control, host)?,
        }
        Ok(Verdict::Consumed)
    }

    /// The receive to whose buffer [`on_frame`](Self::on_frame) would write this frame.
    pub(crate) fn filled_by(&mut self, source: PeerId, frame: &[u8]) -> Option<OpId> {
        let inbox = &self.peers[source.index()].inbox;
        match (Header::decode(frame).ok()?.0, inbox.assembly.as_ref().map(|it| it.target)) {
            (Header::Eager { label, len, .. }, _) => {
                self.posted.peek_match(&Arrival { source, label, len })
            }
            (Header::More, Some(Target::Receive(receive))) => Some(receive.op),
            (Header::Data, _) => inbox.pulls.front().map(|pull| pull.fetch.op),
            _ => None,
        }
    }

    /// Gives a [`plain`](Self::plain) message to the oldest receive, if that accepts it.
    #[inline(always)]
    pub(crate) fn deliver_in_order(
        &mut self,
        message: Arrival,
        payload: &[u8],
        host: &mut impl Host,
    ) -> bool {
        let Some(receive) = self.posted.front_match(&message) else { return false };
        self.posted.pop();
        host.deliver(receive, message, payload);
        self.pass(message.source, message.len, host);
        true
    }

    /// Books a [`plain`](Self::plain) message that is received straight from its lane.
    #[inline(always)]
    pub(crate) fn pass(&mut self, source: PeerId, len: usize, host: &mut impl Host) {
        self.pass_run(source, 1, len, host);
    }

    /// Whether `source` has the credit for so many messages of one line.
    #[inline]
    pub(crate) fn covers_lines(&self, source: PeerId, messages: usize) -> bool {
        messages * (SHORT_PAYLOAD + OVERHEAD) <= self.peers[source.index()].inbox.ledger.sender.left
    }

    /// [`pass`](Self::pass) for several messages that their credit [covers](Self::covers_lines).
    #[inline(always)]
    pub(crate) fn pass_run(
        &mut self,
        source: PeerId,
        messages: usize,
        bytes: usize,
        host: &mut impl Host,
    ) {
        self.peers[source.index()].inbox.book(messages, bytes);
        self.return_credit(source, messages, bytes, host);
    }

    /// A valid frame that holds a whole message, and needs neither an answer nor a notice.
    #[inline(always)]
    pub(crate) fn plain<'a>(&self, source: PeerId, frame: &'a [u8]) -> Option<(Arrival, &'a [u8])> {
        let (label, payload) = Header::decode_plain(frame)?;
        let len = payload.len();
        let valid = len <= EAGER_FLOOR && self.check_eager(source, len, None, payload).is_ok();
        valid.then_some((Arrival { source, label, len }, payload))
    }

    /// Takes a frame that was [`Left`](Verdict::Left), if it holds a whole message, for the caller
    /// to read where it lies.
    #[inline]
    pub(crate) fn accept_in_place<'a>(
        &mut self,
        source: PeerId,
        frame: &'a [u8],
        host: &mut impl Host,
    ) -> Result<Option<&'a [u8]>, Violation> {
        let (Header::Eager { len, kind, ack, .. }, payload) = Header::decode(frame)? else {
            return Ok(None);
        };
        if payload.len() != len {
            return Ok(None);
        }
        self.check_eager(source, len, ack, payload)?;
        self.charge(source, len, kind);
        self.matched(source, len, ack, host);
        self.streamed(source, len, Class::of(len, kind));
        Ok(Some(payload))
    }

    pub(crate) fn counts(&self, peer: PeerId) -> Counts {
        self.peers[peer.index()].inbox.counts
    }

    #[inline(always)]
    fn on_eager(
        &mut self,
        receive: Option<Receive>,
        arrival: Arrival,
        kind: BufferKind,
        mut ack: Option<Ticket>,
        payload: &[u8],
        host: &mut impl Host,
    ) {
        let Arrival { source, len, .. } = arrival;
        let receipt = ack.take_if(|ticket| ticket.wants_receipt());
        self.charge(source, len, kind);
        let target = match receive {
            Some(receive) => {
                receive.fill(0, payload, host);
                self.matched(source, len, ack, host);
                Target::Receive(receive)
            }
            None => {
                Target::Stored(self.store_eager(arrival, Vec::with_capacity(len), payload, ack))
            }
        };
        let assembly = Assembly {
            target,
            arrival,
            class: Class::of(len, kind),
            filled: payload.len(),
            receipt,
        };
        self.assemble(assembly, host);
    }

    fn on_more(
        &mut self,
        source: PeerId,
        payload: &[u8],
        host: &mut impl Host,
    ) -> Result<(), Violation> {
        let fits =
            |assembly: &mut Assembly| payload.len() <= assembly.arrival.len - assembly.filled;
        let assembly = self.peers[source.index()].inbox.assembly.take_if(fits);
        let mut assembly = assembly.ok_or(Violation("a frame goes past the end of its message"))?;
        match assembly.target {
            Target::Receive(receive) => receive.fill(assembly.filled, payload, host),
            Target::Stored(serial) => {
                if let Some(Content::Other(other)) =
                    self.unexpected.get(serial).map(|it| &mut it.content)
                    && let (_, Body::Bytes(bytes, _)) = &mut **other
                {
                    bytes.extend_from_slice(payload);
                }
            }
        }
        assembly.filled += payload.len();
        self.assemble(assembly, host);
        Ok(())
    }

    /// Ends an eager message, or waits for more of it.
    #[inline(always)]
    fn assemble(&mut self, assembly: Assembly, host: &mut impl Host) {
        let Assembly { target, arrival, class, filled, receipt } = assembly;
        if filled < arrival.len {
            self.peers[arrival.source.index()].inbox.assembly = Some(assembly);
            return;
        }
        if let Target::Receive(receive) = target {
            host.finish(receive.op, Outcome::Received(arrival));
        }
        self.acknowledge(arrival.source, receipt, host);
        self.streamed(arrival.source, arrival.len, class);
    }

    fn on_data(
        &mut self,
        source: PeerId,
        payload: &[u8],
        host: &mut impl Host,
    ) -> Result<(), Violation> {
        let inbox = &mut self.peers[source.index()].inbox;
        let pull = inbox.pulls.front_mut().filter(|pull| payload.len() <= pull.rest.len());
        let Pull { fetch, rest } =
            pull.ok_or(Violation("a frame brings bytes that were not asked for"))?;
        host.write(fetch.op, rest.start, payload);
        rest.start += payload.len();
        inbox.counts.pulled_bytes += payload.len() as u64;
        if rest.start == rest.end {
            host.finish(fetch.op, Outcome::Received(fetch.arrival));
            self.notices.push_back(Notice::Streamed(source, fetch.class(), fetch.len));
            let receipt = Some(fetch.ticket).filter(|ticket| ticket.wants_receipt());
            inbox.counts.pulled_messages += 1;
            inbox.pulls.pop_front();
            self.acknowledge(source, receipt, host);
        }
        Ok(())
    }

    pub(super) fn on_control(
        &mut self,
        peer: PeerId,
        control: Control,
        host: &mut impl Host,
    ) -> Result<(), Violation> {
        match control {
            Control::Done(ticket) => self.on_answer(peer, ticket, Outcome::Sent, host)?,
            Control::Withdrawn(ticket) => self.on_answer(peer, ticket, Outcome::Cancelled, host)?,
            Control::Pull { ticket, range } => self.on_pull(peer, ticket, range)?,
            Control::Help(invitation) => self.on_help(peer, invitation)?,
            Control::Expose { ticket, len } => self.on_expose(peer, ticket, len)?,
            // It has a payload, so it does not come this way.
            Control::Keys(_) => {}
            Control::Credit(bytes) => self.on_credit(peer, bytes)?,
            Control::Starved(len) => self.on_starved(peer, len)?,
            Control::Loan(bytes) => {
                self.on_credit(peer, bytes)?;
                self.loans_taken += 1;
            }
            Control::Advice(advice) => self.on_advice(peer, advice),
            Control::Withdraw(ticket) => {
                let serial = self.unexpected.find_send(peer, ticket);
                if let Some((message, content)) = serial.and_then(|it| self.unexpected.take(it)) {
                    match content.region() {
                        None => self.release(message, host),
                        Some(_) => self.peers[peer.index()].inbox.offers -= 1,
                    }
                    self.send_control(peer, Control::Withdrawn(ticket), host);
                }
            }
        }
        Ok(())
    }

    /// False if the message had to be kept, and there was no memory for it.
    pub(super) fn deliver_own(
        &mut self,
        label: Label,
        bytes: &[u8],
        ack: Option<Ticket>,
        host: &mut impl Host,
    ) -> bool {
        let arrival = Arrival { source: PeerId::OWN, label, len: bytes.len() };
        if let Some(receive) = self.posted.take_match(&arrival) {
            receive.fill(0, bytes, host);
            self.acknowledge(PeerId::OWN, ack, host);
            host.finish(receive.op, Outcome::Received(arrival));
        } else {
            let mut room = Vec::new();
            if room.try_reserve_exact(bytes.len()).is_err() {
                return false;
            }
            self.store_eager(arrival, room, bytes, ack);
        }
        self.peers[PeerId::OWN.index()].inbox.count_eager(1, bytes.len());
        true
    }

    #[inline]
    fn check_between_messages(&self, source: PeerId) -> Result<(), Violation> {
        match self.peers[source.index()].inbox.assembly {
            Some(_) => Err(Violation("a message began inside another")),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn check_eager(
        &self,
        source: PeerId,
        len: usize,
        ack: Option<Ticket>,
        payload: &[u8],
    ) -> Result<(), Violation> {
        if payload.len() > len || (payload.len() < len && ack.is_some_and(|it| !it.wants_receipt()))
        {
            return Err(Violation("an eager frame disagrees with its length"));
        }
        if !self.peers[source.index()].inbox.ledger.sender.covers(len) {
            return Err(Violation("an eager message was sent without credit"));
        }
        self.check_between_messages(source)
    }

    /// Books the start of an eager message.
    #[inline(always)]
    fn charge(&mut self, source: PeerId, len: usize, kind: BufferKind) {
        self.peers[source.index()].inbox.book(1, len);
        if len > EAGER_FLOOR {
            self.notices.push_back(Notice::Streaming(source, Class::of(len, kind)));
        }
    }

    #[inline(always)]
    fn streamed(&mut self, source: PeerId, len: usize, class: Class) {
        if len > EAGER_FLOOR {
            self.notices.push_back(Notice::Streamed(source, class, len));
        }
    }

    /// Tells the sender what it needs to know of an eager message that met its receive on arrival.
    #[inline(always)]
    fn matched(&mut self, source: PeerId, len: usize, ack: Option<Ticket>, host: &mut impl Host) {
        self.return_credit(source, 1, len, host);
        self.acknowledge(source, ack, host);
    }

    #[inline(always)]
    pub(super) fn return_credit(
        &mut self,
        to: PeerId,
        messages: usize,
        bytes: usize,
        host: &mut impl Host,
    ) {
        if let Some(credit) = self.peers[to.index()].inbox.ledger.free(messages, bytes) {
            self.send_control(to, Control::Credit(credit), host);
        }
    }

    #[inline(always)]
    pub(super) fn acknowledge(
        &mut self,
        source: PeerId,
        ticket: Option<Ticket>,
        host: &mut impl Host,
    ) {
        if let Some(ticket) = ticket {
            self.send_control(source, Control::Done(ticket), host);
        }
    }

    #[inline(never)]
    fn store_eager(
        &mut self,
        arrival: Arrival,
        mut room: Vec<u8>,
        first: &[u8],
        ticket: Option<Ticket>,
    ) -> Serial {
        room.extend_from_slice(first);
        self.peers[arrival.source.index()].inbox.counts.held_bytes += arrival.len as u64;
        self.store(arrival, Body::Bytes(room, ticket))
    }

    fn store(&mut self, message: Arrival, body: Body) -> Serial {
        let is_active = message.label.is_active();
        let serial = self.unexpected.push(message, is_active, Content::new(message.len, body));
        if is_active {
            self.notices.push_back(Notice::Active(serial, message));
        } else {
            self.peers[message.source.index()].inbox.counts.unexpected += 1;
        }
        serial
    }
}
