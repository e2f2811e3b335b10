//! What happens when the user posts a receive, probes, or claims.

use std::ops::Range;

use super::{
    Fetch, Host, Notice, Outcome, Protocol,
    inbound::{Pull, Target},
    message::{Arrival, OpId, Pattern, PeerId, Region},
    posted::Receive,
    stored::{Body, Content, Offer, Returned},
    unexpected::Serial,
    wire::Control,
};

impl Protocol {
    /// Posts a receive for which [`probe`](Self::probe) has found nothing.
    #[inline(always)]
    pub(crate) fn post(&mut self, pattern: Pattern, receive: Receive, host: &mut impl Host) {
        match pattern.source.peer().filter(|&source| self.peers[source.index()].is_lost_as(source))
        {
            Some(source) => host.finish(receive.op, Outcome::Lost(source)),
            None => self.posted.push(pattern, receive),
        }
    }

    /// Whether any message is stored that [`take_recent`](Self::take_recent) does not reach.
    #[inline(always)]
    pub(crate) fn has_listed(&self) -> bool {
        self.unexpected.has_listed()
    }

    #[inline(always)]
    pub(crate) fn has_recent(&self) -> bool {
        !self.unexpected.recent.is_empty()
    }

    #[inline(always)]
    pub(crate) fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Cancels a receive, unless a message has matched it. Says whether it did.
    pub(crate) fn cancel_receive(&mut self, op: OpId, host: &mut impl Host) -> bool {
        self.unpost(op).then(|| host.finish(op, Outcome::Cancelled)).is_some()
    }

    /// The same, but the caller ends the receive.
    pub(crate) fn unpost(&mut self, op: OpId) -> bool {
        self.posted.remove(op)
    }

    /// The stored message that a receive with this pattern would get.
    #[inline(always)]
    pub(crate) fn probe(&mut self, pattern: &Pattern) -> Option<(Serial, Arrival)> {
        let serial = self.unexpected.find(pattern)?;
        Some((serial, self.stored(serial)?))
    }

    #[inline(always)]
    pub(crate) fn stored(&mut self, serial: Serial) -> Option<Arrival> {
        Some(self.unexpected.get(serial)?.arrival())
    }

    /// The peer's stored messages that no receive has matched or claimed.
    pub(crate) fn listed_from(&mut self, peer: PeerId) -> Vec<Serial> {
        let has_any = self.counts(peer).unexpected != 0;
        if has_any { self.unexpected.listed_from(peer) } else { Vec::new() }
    }

    /// The source of each stored message.
    pub(crate) fn sources(&self) -> impl Iterator<Item = PeerId> {
        self.unexpected.sources()
    }

    /// Whether all the bytes of a stored message are here.
    pub(crate) fn is_whole(&mut self, serial: Serial) -> bool {
        self.unexpected.get(serial).is_some_and(|slot| slot.content.is_whole())
    }

    /// Where the bytes of a stored offer are.
    pub(crate) fn offered_region(&mut self, serial: Serial) -> Option<Region> {
        self.unexpected.get(serial)?.content.region()
    }

    /// Matches a stored message with a receive that is yet to come, and will name it.
    pub(crate) fn claim(&mut self, serial: Serial) {
        self.unexpected.claim(serial);
    }

    #[inline(always)]
    pub(crate) fn oldest_recent(&self) -> Option<Arrival> {
        (!self.has_listed()).then(|| self.unexpected.recent.front())?.map(|(message, _)| message)
    }

    /// Receives the oldest stored message, if it is short and recent, and `read` is content with it and its bytes.
    #[inline(always)]
    pub(crate) fn take_recent(
        &mut self,
        host: &mut impl Host,
        read: impl FnOnce(&Arrival, &[u8]) -> bool,
    ) -> Option<Arrival> {
        let (message, bytes) = (!self.has_listed()).then(|| self.unexpected.recent.front())??;
        read(&message, bytes).then_some(())?;
        self.unexpected.recent.pop();
        self.release(message, host);
        Some(message)
    }

    /// The same for any stored message that is whole and wants no answer.
    #[inline(always)]
    pub(crate) fn take_plain(
        &mut self,
        serial: Serial,
        host: &mut impl Host,
        read: impl FnOnce(&Arrival, &[u8]) -> bool,
    ) -> Option<Arrival> {
        let slot = self.unexpected.get(serial)?;
        let message = slot.arrival();
        read(&message, slot.content.plain()?).then_some(())?;
        self.unexpected.remove(serial);
        self.release(message, host);
        Some(message)
    }

    /// Receives a stored message by taking over its bytes, if they are all here.
    pub(crate) fn take_whole(&mut self, serial: Serial, host: &mut impl Host) -> Option<Vec<u8>> {
        self.is_whole(serial).then_some(())?;
        let (message, content) = self.unexpected.take(serial)?;
        let Body::Bytes(bytes, ack) = content.into_body() else { return None };
        self.release(message, host);
        self.acknowledge(message.source, ack, host);
        Some(bytes)
    }

    /// Has a message that was matched be matched again. Returns the posted receive that it goes to, if any.
    pub(crate) fn give_back(&mut self, message: Arrival, returned: Returned) -> Option<Receive> {
        let heir = self.posted.take_match(&message);
        if heir.is_none() {
            self.unexpected.push_returned(message, returned);
        }
        heir
    }

    /// Takes a stored message if it is one that was given back. Its sender has been dealt with already.
    pub(crate) fn take_returned(&mut self, serial: Serial) -> Option<Returned> {
        let returned = self.unexpected.get(serial)?.content.returned()?;
        self.unexpected.take(serial).map(|_| returned)
    }

    /// The eager message whose frames are going to this receive.
    pub(crate) fn assembling(&self, op: OpId) -> Option<Arrival> {
        let mut all = self.peers.iter().filter_map(|peer| peer.inbox.assembly.as_ref());
        all.find(|it| matches!(it.target, Target::Receive(to) if to.op == op)).map(|it| it.arrival)
    }

    /// Receives any other stored message. The receive is cancelled if there is no such message.
    pub(crate) fn receive_stored(
        &mut self,
        serial: Serial,
        receive: Receive,
        host: &mut impl Host,
    ) {
        let Some((arrival, content)) = self.unexpected.take(serial) else {
            return host.finish(receive.op, Outcome::Cancelled);
        };
        if let Content::Short(len, bytes) = content {
            self.release(arrival, host);
            return host.deliver(receive, arrival, &bytes[..len.into()]);
        }
        let (bytes, ack) = match content.into_body() {
            Body::Offered(offer) => {
                self.peers[arrival.source.index()].inbox.offers -= 1;
                return self.accept_offer(receive, arrival, offer, host);
            }
            Body::Bytes(bytes, ack) => (bytes, ack),
        };
        self.release(arrival, host);
        receive.fill(0, &bytes, host);
        if bytes.len() == arrival.len {
            self.acknowledge(arrival.source, ack, host);
            host.finish(receive.op, Outcome::Received(arrival));
        } else if let Some(assembly) = &mut self.peers[arrival.source.index()].inbox.assembly {
            assembly.target = Target::Receive(receive);
        } else {
            // The sender was lost in the middle. The receive fails, so that the gap is seen.
            host.finish(receive.op, Outcome::Lost(arrival.source));
        }
    }

    /// Ends a fetch whose bytes are all in its buffer.
    pub(crate) fn fetched(&mut self, fetch: Fetch, host: &mut impl Host) {
        self.send_control(fetch.arrival.source, Control::Done(fetch.ticket), host);
        host.finish(fetch.op, Outcome::Received(fetch.arrival));
    }

    /// The answer is a [`Notice::Keys`], unless the sender is lost.
    pub(crate) fn ask_for_keys(&mut self, fetch: &Fetch, host: &mut impl Host) {
        let Fetch { ticket, len, .. } = *fetch;
        self.send_control(fetch.arrival.source, Control::Expose { ticket, len }, host);
    }

    /// Has the missing `range` of a fetch sent through the lane.
    pub(crate) fn pull(&mut self, fetch: Fetch, range: Range<usize>, host: &mut impl Host) {
        let source = fetch.arrival.source;
        if self.peers[source.index()].lost {
            return host.finish(fetch.op, Outcome::Lost(source));
        }
        self.send_control(
            source,
            Control::Pull { ticket: fetch.ticket, range: range.clone() },
            host,
        );
        self.peers[source.index()].inbox.pulls.push_back(Pull { fetch, rest: range });
    }

    pub(super) fn accept_offer(
        &mut self,
        receive: Receive,
        arrival: Arrival,
        Offer { ticket, region, keys }: Offer,
        host: &mut impl Host,
    ) {
        let fetch = Fetch {
            op: receive.op,
            arrival,
            ticket,
            region,
            keys,
            len: arrival.len.min(receive.capacity),
        };
        if fetch.len == 0 {
            self.fetched(fetch, host);
        } else {
            self.notices.push_back(Notice::Fetch(fetch));
        }
    }

    /// Books the departure of an eager message from the store.
    #[inline(always)]
    pub(super) fn release(&mut self, Arrival { source, len, .. }: Arrival, host: &mut impl Host) {
        self.peers[source.index()].inbox.counts.held_bytes -= len as u64;
        if source != PeerId::OWN {
            self.return_credit(source, 1, len, host);
        }
    }
}
