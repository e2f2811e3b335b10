//! Sending active messages: as one message if they are short, and otherwise as a header and a body.
#![allow(unsafe_code)]

use super::Active;
use crate::{
    engine::{base::Base, deferred::Kept, memory::Memory, refusal::Refusal, requests::RequestId},
    protocol::{ActiveLabel, Arrival, Channel, INLINE, Label, Part, PeerId},
    shm::copy::copy_slice,
};

/// Charged for a waiting reply besides its bytes, so that empty ones are capped too.
const OVERHEAD: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Outbound<'a> {
    pub(in crate::engine) to: PeerId,
    pub(in crate::engine) channel: Channel,
    pub(in crate::engine) id: u16,
    pub(in crate::engine) word: u32,
    pub(in crate::engine) header: &'a [u8],
    pub(in crate::engine) payload: Memory,
}

impl<'a> Outbound<'a> {
    /// One that is not a handler's reply.
    #[inline(always)]
    pub(crate) fn request(to: PeerId, id: u16, header: &'a [u8], payload: Memory) -> Self {
        Self { to, channel: Channel::Request, id, word: 0, header, payload }
    }

    /// The receiving front end is handed `word` with the message.
    #[inline(always)]
    pub(crate) fn with_word(self, word: u32) -> Self {
        Self { word, ..self }
    }

    /// What its sender is told: the payload's length, and nothing of how it travelled.
    #[inline(always)]
    pub(crate) fn sent(self) -> Arrival {
        let label = Label { context: self.id.into(), ..Label::default() };
        Arrival { source: PeerId::OWN, label, len: self.payload.len() }
    }

    /// Writes the message straight into the lane, if it may go as one frame now.
    #[inline(always)]
    pub(in crate::engine) fn inject(self, base: &mut Base) -> bool {
        let Self { to, header, payload, .. } = self;
        let label = self.label(Part::Whole(header.len()));
        if header.is_empty() {
            return base.inject_line(to, label, payload) || base.inject(to, label, &payload);
        }
        let write = |room: &mut [u8]| {
            let (front, back) = room.split_at_mut(payload.len());
            payload.read(0, front);
            copy_slice(header, back);
        };
        self.is_short() && base.inject_with(to, label, header.len() + payload.len(), write)
    }

    #[inline(always)]
    fn is_short(self) -> bool {
        self.header.len().saturating_add(self.payload.len()) <= INLINE
    }

    #[inline(always)]
    fn label(self, part: Part) -> Label {
        ActiveLabel { channel: self.channel, id: self.id, part, word: self.word }.label()
    }
}

impl Active {
    /// Queues a message. The header is copied, and with `copy` the payload is too.
    pub(in crate::engine) fn queue(
        &mut self,
        base: &mut Base,
        message: Outbound<'_>,
        copy: bool,
    ) -> Result<RequestId, Refusal> {
        let Outbound { to, channel, id, word, header, payload } = message;
        let (part, synchronous) = match header.len() {
            0 => (Part::Whole(0), false),
            len if len > INLINE => return Err(Refusal::LongHeader),
            len if message.is_short() => {
                let label = message.label(Part::Whole(len));
                return base.queue_copy(to, label, false, (payload, header));
            }
            _ => {
                let label = ActiveLabel { channel, id, part: Part::Header, word };
                // A header that has to wait is not safe from this process's exit, so the payload's send
                // must not end before it.
                (Part::Body, !self.send_detached(base, to, label, header)? && to != PeerId::OWN)
            }
        };
        match copy {
            true => base.queue_copy(to, message.label(part), synchronous, (payload, &[])),
            false => base.queue_send(to, message.label(part), synchronous, payload),
        }
    }

    /// The payload is copied, unless `owner` keeps it.
    #[inline(always)]
    pub(in crate::engine) fn reply(
        &mut self,
        base: &mut Base,
        message: Outbound<'_>,
        owner: Option<Kept>,
    ) -> Result<(), Refusal> {
        let queued = (!message.inject(base)).then(|| self.queue(base, message, owner.is_none()));
        match (owner, queued) {
            (Some(owner), Some(Ok(request))) => base.requests.keep(request, owner),
            (Some(owner), _) => base.requests.deferred.free(owner),
            (None, _) => {}
        }
        if let Some(request) = queued.transpose()? {
            self.owe(base, message.to, request, message.header.len() + message.payload.len());
        }
        Ok(())
    }

    /// Sends a copy of `bytes`, for which nobody waits. Says whether they went at once.
    pub(super) fn send_detached(
        &mut self,
        base: &mut Base,
        to: PeerId,
        label: ActiveLabel,
        bytes: &[u8],
    ) -> Result<bool, Refusal> {
        // SAFETY: the bytes are injected or copied before this returns.
        let memory = unsafe { Memory::new(bytes) };
        if base.inject(to, label.label(), &memory) {
            return Ok(true);
        }
        let request = base.queue_copy(to, label.label(), false, (memory, &[]))?;
        match label.channel {
            Channel::Reply => self.owe(base, to, request, bytes.len()),
            _ => base.requests.detach(request),
        }
        Ok(false)
    }

    fn owe(&mut self, base: &mut Base, to: PeerId, reply: RequestId, len: usize) {
        base.requests.detach(reply);
        let backlog = self.backlogs.entry(to).or_default();
        backlog.owed_cost += len + OVERHEAD;
        backlog.owed.push_back((reply, len + OVERHEAD));
    }
}
