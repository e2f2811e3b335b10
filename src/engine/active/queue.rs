//! One peer's stored messages in one channel. The next few land at once, and all are handled in order.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use super::{ActiveEvent, Placed, Room};
use crate::{
    engine::{
        base::Base,
        memory::Memory,
        requests::{RequestId, Role, State},
    },
    protocol::{ActiveLabel, INLINE, Nack, Part, PeerId, Receive, Serial},
};

/// No more messages begin to land while this many, or this many bytes, have not been handled.
const MOST_LANDING: usize = 32;
const MOST_BYTES: usize = 4 << 20;

/// A message that is held under the sender's credit, or is only an offer.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub(super) serial: Serial,
    pub(super) label: ActiveLabel,
    pub(super) len: usize,
    /// Its place in the order of arrival.
    pub(super) number: u64,
}

/// A message that has been given room.
pub(super) struct Landing {
    pub(super) label: ActiveLabel,
    pub(super) len: usize,
    /// A body's header.
    pub(super) header: Vec<u8>,
    pub(super) room: Result<Box<dyn Room>, Nack>,
    /// Its sender was lost before all of it had come.
    pub(super) is_lost: bool,
    receive: Option<RequestId>,
}

#[derive(Default)]
pub(super) struct Queue {
    /// In the order of their numbers.
    pub(super) stored: VecDeque<Stored>,
    /// The one that the front end is finding room for. It may meanwhile set a handler, and so add to `stored`.
    placing: Option<Stored>,
    /// The headers that wait for their bodies, with their numbers, the oldest last. There are several only
    /// when kept messages have come between a header and its body.
    headers: Vec<(u64, Landing)>,
    landing: VecDeque<Landing>,
    pub(super) landing_bytes: usize,
}

impl Queue {
    /// Whether no message waits for its handler.
    pub(super) fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.landing.is_empty() && self.placing.is_none()
    }

    /// Whether a header waits for its body. One whose sender is lost is dropped.
    pub(super) fn awaits_body(&mut self, base: &mut Base, peer: PeerId) -> bool {
        let is_hopeless = self.stored.is_empty() && base.peers.loss(peer).is_some();
        self.headers.retain_mut(|(_, header)| !(is_hopeless && header.is_over(base)));
        !self.headers.is_empty()
    }

    /// Begins to land what may, up to the first message that needs room from the front end.
    pub(super) fn begin_landing(
        &mut self,
        base: &mut Base,
        source: PeerId,
        is_crowded: bool,
    ) -> Option<ActiveEvent> {
        while self.landing.len() < MOST_LANDING
            && self.landing_bytes < MOST_BYTES
            && !(is_crowded && self.stored.front()?.len > MOST_BYTES / 4)
            && self.headers.iter_mut().all(|(_, header)| header.is_over(base))
        {
            let next = *self.placing.insert(self.stored.pop_front()?);
            let Stored { serial, label: ActiveLabel { id, .. }, len, .. } = next;
            let (header, is_lost) = self.header_for(next);
            let is_stored = base.protocol.is_whole(serial);
            if len > INLINE && !is_lost {
                return Some(ActiveEvent::NeedsRoom { source, id, header, len, is_stored });
            }
            let room = (!is_stored && !is_lost).then(|| {
                let mut room = vec![0; len];
                // SAFETY: the room's bytes do not move, and it leaves the queue only when the receive is
                // over. An engine ends its operations before it drops its queues.
                let memory = unsafe { Memory::new(&raw mut room[..]) };
                (Box::new(room) as Box<dyn Room>, memory)
            });
            self.land(base, source, Ok(room));
        }
        None
    }

    /// Starts to receive the message that is being placed. With no room, it is left in its own bytes, if those
    /// are all here, and otherwise the receive only lets the sender go.
    pub(super) fn land(&mut self, base: &mut Base, source: PeerId, room: Placed) {
        let Some(next @ Stored { serial, label, len, number }) = self.placing.take() else {
            return;
        };
        let (header, is_lost) = self.header_for(next);
        let (room, memory) = match room {
            Ok(Some((room, memory))) => (Ok(room), Some(memory)),
            Ok(None) => match base.protocol.take_whole(serial, &mut base.requests) {
                Some(bytes) => (Ok(Box::new(bytes) as Box<dyn Room>), None),
                None => (Err(Nack::NoRoom), Some(Memory::EMPTY)),
            },
            Err(nack) => (Err(nack), Some(Memory::EMPTY)),
        };
        let receive = memory.map(|memory| {
            let id = base.requests.start(memory, Role::Receive, source);
            let receive = Receive { op: id.op(), capacity: memory.len() };
            base.protocol.receive_stored(serial, receive, &mut base.requests);
            id
        });
        let landing = Landing { label, len, header, room, is_lost, receive };
        base.events += 1;
        self.headers.retain(|&(header, _)| header > number);
        if label.part == Part::Header {
            self.headers.push((number, landing));
        } else {
            self.landing_bytes += len;
            self.landing.push_back(landing);
        }
    }

    /// The oldest message, if it has landed.
    pub(super) fn pop(&mut self, base: &mut Base) -> Option<Landing> {
        self.landing.front_mut()?.is_over(base).then_some(())?;
        self.landing.pop_front().inspect(|landing| self.landing_bytes -= landing.len)
    }

    /// The header that belongs to this message, and whether it was lost.
    fn header_for(&self, message: Stored) -> (Vec<u8>, bool) {
        let before = self.headers.iter().find(|&&(number, _)| number < message.number);
        let header = before.map(|(_, it)| it).filter(|_| message.label.part == Part::Body);
        let bytes = header.and_then(|header| header.room.as_ref().ok());
        (bytes.map(|it| it.to_vec()).unwrap_or_default(), header.is_some_and(|it| it.is_lost))
    }
}

impl Landing {
    fn is_over(&mut self, base: &mut Base) -> bool {
        let Some(receive) = self.receive else { return true };
        let Some((state, ..)) = base.requests.take(receive) else { return false };
        self.is_lost |= !matches!(state, State::Done | State::Truncated);
        self.receive = None;
        true
    }
}
