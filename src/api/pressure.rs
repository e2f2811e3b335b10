//! Sends that report back-pressure.
//!
//! The first message that does not fit is copied and queued. The engine then asks for room on its
//! behalf, and its end is the news that wakes a sender that has been turned away.
#![allow(unsafe_code)]

use super::{Envelope, Worker};
use crate::{
    engine::{Engine, Memory, Outbound, Refusal, RequestId},
    error::Result,
    status::Endpoint,
};

impl Worker {
    /// Sends a message without waiting, or gives [`Error::WouldBlock`](crate::Error::WouldBlock) and sends nothing. Either
    /// way `bytes` may be reused at once.
    ///
    /// Up to 8 KiB go straight into the peer's ring. When it is full, or the message is longer,
    /// the worker takes a copy, which leaves during later calls: see
    /// [`is_sending`](Self::is_sending). It holds one such copy for each peer, and refuses others
    /// until that has left. That wakes a sleeping worker, so a refused sender may sleep.
    #[inline]
    pub fn try_send(
        &mut self,
        to: Endpoint,
        envelope: impl Into<Envelope>,
        bytes: &[u8],
    ) -> Result<()> {
        let Envelope { label, synchronous } = envelope.into();
        // SAFETY: the bytes are injected or copied before this returns.
        let memory = unsafe { Memory::new(bytes) };
        self.send_or_copy(
            #[inline(always)]
            |engine| {
                let peer = engine.peer(to)?;
                if !synchronous && engine.inject(peer, label, memory) {
                    return Ok(None);
                }
                engine.send_one_copy(peer, move |engine| {
                    engine.send_copy(peer, label, synchronous, memory)
                })
            },
        )
    }

    /// The same for an [active message](Self::send_active). It runs no handler.
    #[inline]
    pub fn try_send_active(
        &mut self,
        to: Endpoint,
        id: u16,
        header: &[u8],
        payload: &[u8],
    ) -> Result<()> {
        // SAFETY: as in `try_send`.
        let payload = unsafe { Memory::new(payload) };
        self.send_or_copy(
            #[inline(always)]
            |engine| {
                let peer = engine.peer(to)?;
                let message = Outbound::request(peer, id, header, payload);
                if engine.inject_active(message) {
                    return Ok(None);
                }
                engine.send_one_copy(peer, move |engine| engine.queue_active(message, true))
            },
        )
    }

    /// `send` gives back a request that has ended at once, which may be in an error.
    #[inline(always)]
    pub(crate) fn send_or_copy(
        &mut self,
        send: impl FnOnce(&mut Engine) -> Result<Option<RequestId>, Refusal>,
    ) -> Result<()> {
        self.core.enter(send)?.map_or(Ok(()), |ended| self.core.lock().collect(ended).map(drop))
    }

    /// Whether any send has yet to end, be it of a dropped request or held by
    /// [`try_send`](Self::try_send). Dropping the worker would fail it.
    pub fn is_sending(&self) -> bool {
        self.core.read(Engine::is_sending)
    }
}
