//! Sends, receives and peeks, tagged or not.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem};

use super::{
    abi::*,
    completion::{Entry, Kind, immediate},
    endpoint::{Common, FiEndpoint, TAGGED, UNTAGGED},
    info::INJECT_SIZE,
};
use crate::{
    Claimed, Envelope, Error, Filter, Loss, Result, Status,
    engine::{Engine, Memory, Posted},
};

/// With these, a send is not complete until its peer has said that all of it has arrived.
const REMOTE_COMPLETION: u64 = FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;

/// One side of a message, as the caller gave it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Message {
    pub(super) bytes: *mut [u8],
    pub(super) address: fi_addr_t,
    /// With `FI_TAGGED` or `FI_MSG`.
    pub(super) flags: u64,
    pub(super) tag: u64,
    /// A send's immediate data, or the bits of the tag that a receive ignores.
    pub(super) extra: u64,
    pub(super) context: usize,
}

impl Message {
    #[inline(always)]
    fn entry(&self, direction: u64) -> Entry {
        let flags = self.flags & (FI_TAGGED | FI_MSG | FI_COMPLETION) | direction;
        let (buffer, len) = (self.bytes.expose_provenance(), self.bytes.len());
        Entry { context: self.context, flags, len, buffer, data: 0, tag: self.tag }
    }

    #[inline(always)]
    fn channel(&self) -> u32 {
        if self.flags & FI_TAGGED == 0 { UNTAGGED } else { TAGGED }
    }

    #[inline(always)]
    fn envelope(&self) -> Envelope {
        let data = immediate((self.flags & FI_REMOTE_CQ_DATA != 0).then_some(self.extra));
        Envelope::new(self.tag).context(self.channel()).data(data)
    }
}

/// The `FI_MULTI_RECV` buffers, and the plain receives that were posted behind them. Only the
/// oldest has a request, for what is left of it.
#[derive(Debug, Default)]
pub(super) struct MultiRecv {
    pub(super) buffers: VecDeque<(Entry, Filter)>,
    /// A buffer with less room is released.
    pub(super) min_free: usize,
    /// The oldest is released at the end of its request, which may have been matched already.
    pub(super) is_cancelled: bool,
}

impl FiEndpoint {
    /// A send that gets no entry, and whose bytes are free at once.
    ///
    /// # Safety
    /// The bytes are valid.
    #[inline(always)]
    pub(super) unsafe fn inject(&mut self, common: &mut Common, message: Message) -> Answer {
        if message.bytes.len() > INJECT_SIZE {
            return Err(Errno::TOO_LONG);
        }
        let to = self.peer(common, message.address)?;
        // SAFETY: the caller's promise. The bytes are injected or copied before this returns.
        let (label, memory) = (message.envelope().label, unsafe { Memory::new(message.bytes) });
        let sent = self.worker.send_or_copy(
            #[inline(always)]
            |engine| {
                let peer = engine.peer(to)?;
                if engine.inject(peer, label, memory) {
                    return Ok(None);
                }
                engine.inject_or_refuse(peer, label, memory)
            },
        );
        sent.map_err(|error| common.completions.report(&error))?;
        common.completions.count(self.binding(Kind::Send));
        Ok(())
    }

    /// # Safety
    /// The bytes stay valid and unchanged until the send completes, or the endpoint is closed.
    #[inline(always)]
    pub(super) unsafe fn send(&mut self, common: &mut Common, message: Message) -> Answer {
        let (entry, binding) = (message.entry(FI_SEND), self.binding(Kind::Send));
        if message.flags & REMOTE_COMPLETION != 0 {
            // SAFETY: the caller's promise.
            return unsafe { self.send_confirmed(common, message) };
        }
        if message.flags & FI_INJECT != 0 {
            // SAFETY: the caller's promise.
            unsafe { self.inject(common, message) }?;
            if !binding.selective || entry.flags & FI_COMPLETION != 0 {
                common.completions.push(binding, entry);
            }
            return Ok(());
        }
        let (to, envelope) = (self.peer(common, message.address)?, message.envelope());
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::new(message.bytes) };
        self.post(
            common,
            entry,
            Kind::Send,
            #[inline(always)]
            |engine| envelope.post(engine, to, memory),
        )
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_confirmed(&mut self, common: &mut Common, message: Message) -> Answer {
        let [is_copied, synchronous] =
            [FI_INJECT, FI_MATCH_COMPLETE].map(|it| message.flags & it != 0);
        if is_copied && message.bytes.len() > INJECT_SIZE {
            return Err(Errno::TOO_LONG);
        }
        let (to, label) = (self.peer(common, message.address)?, message.envelope().label);
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::new(message.bytes) };
        self.post(common, message.entry(FI_SEND), Kind::Send, |engine| {
            let sent =
                engine.send_confirmed(engine.peer(to)?, label, synchronous, memory, is_copied);
            sent.map(Posted::Pending)
        })
    }

    /// # Safety
    /// The bytes are left to the endpoint until the receive completes, or the endpoint is closed.
    #[inline(always)]
    pub(super) unsafe fn receive(&mut self, common: &mut Common, message: Message) -> Answer {
        if message.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV) != 0
            || (message.flags & FI_MSG != 0 && !self.multi_recv.buffers.is_empty())
        {
            // SAFETY: the caller's promise.
            return unsafe { self.receive_slow(common, message) };
        }
        let filter = self.filter(common, &message)?;
        // SAFETY: the caller's promise.
        unsafe { self.post_receive(common, filter, message.entry(FI_RECV)) }
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn receive_slow(&mut self, common: &mut Common, message: Message) -> Answer {
        let entry = message.entry(FI_RECV);
        let has = |flag| message.flags & flag != 0;
        if has(FI_MSG) {
            // Later receives queue behind an FI_MULTI_RECV buffer, so it must accept any source.
            let is_directed = self.directed && message.address != NO_ADDRESS;
            if has(FI_PEEK | FI_CLAIM | FI_DISCARD) || (has(FI_MULTI_RECV) && is_directed) {
                return Err(Errno::BAD_FLAGS);
            }
            let filter = self.filter(common, &message)?;
            let flags = entry.flags | message.flags & FI_MULTI_RECV;
            self.multi_recv.buffers.push_back((Entry { flags, ..entry }, filter));
            if self.multi_recv.buffers.len() == 1 {
                self.post_multi_recv(common);
            }
        } else if has(FI_PEEK) {
            let filter = self.filter(common, &message)?;
            self.peek(common, filter, entry, message.flags);
        } else if has(FI_CLAIM) {
            let claimed = self.claims.remove(&message.context).ok_or(Errno::INVALID)?;
            if has(FI_DISCARD) {
                let status = self.discard(claimed);
                self.complete(common, Kind::Receive, Entry { buffer: 0, ..entry }, Ok(status));
            } else {
                // SAFETY: the caller's promise.
                return unsafe { self.post_receive(common, claimed.into(), entry) };
            }
        } else {
            return Err(Errno::BAD_FLAGS);
        }
        Ok(())
    }

    #[inline(always)]
    fn filter(&mut self, common: &mut Common, message: &Message) -> Answer<Filter> {
        let filter = Filter::any().context(message.channel()).masked(message.tag, !message.extra);
        if self.directed && message.address != NO_ADDRESS {
            return Ok(filter.source(self.peer(common, message.address)?));
        }
        Ok(filter)
    }

    /// # Safety
    /// As for [`receive`](Self::receive), of the entry's buffer.
    #[inline(always)]
    unsafe fn post_receive(&mut self, common: &mut Common, filter: Filter, entry: Entry) -> Answer {
        // SAFETY: the caller's promise.
        let memory = unsafe { Memory::new(entry.bytes()) };
        self.post(
            common,
            entry,
            Kind::Receive,
            #[inline(always)]
            |engine: &mut Engine| {
                let posted = filter.post(engine, memory)?;
                // Completing an FI_MULTI_RECV receive posts the next, so leave that to `collect`.
                Ok(if entry.flags & FI_MULTI_RECV == 0 {
                    posted
                } else {
                    Posted::Pending(engine.request_for(posted))
                })
            },
        )
    }

    fn peek(&mut self, common: &mut Common, filter: Filter, entry: Entry, flags: u64) {
        let found = if flags & (FI_CLAIM | FI_DISCARD) == 0 {
            self.worker.probe(filter)
        } else {
            self.worker.claim(filter).map(|claimed| {
                let (status, claimed) = (claimed.as_ref()?.status(), claimed?);
                match flags & FI_DISCARD {
                    0 => _ = self.claims.insert(entry.context, claimed),
                    _ => _ = self.discard(claimed),
                }
                Some(status)
            })
        };
        let (entry, binding) = (Entry { buffer: 0, len: 0, ..entry }, self.binding(Kind::Receive));
        match found {
            Ok(Some(status)) => common.completions.push(binding, entry.with_status(status)),
            Ok(None) | Err(Error::Peer { cause: Loss::Closed, .. }) => {
                common.completions.refuse(binding, entry, Errno::NO_MESSAGE);
            }
            Err(error) => self.fail(common, binding, entry, &error),
        }
    }

    fn discard(&mut self, claimed: Claimed) -> Status {
        _ = self.worker.core.run(|engine| engine.discard(claimed.serial));
        claimed.status()
    }

    /// Posts the oldest `FI_MULTI_RECV` buffer, and the plain receives before it.
    fn post_multi_recv(&mut self, common: &mut Common) {
        while let Some(&(entry, filter)) = self.multi_recv.buffers.front() {
            // SAFETY: the promise of `receive`'s caller. The buffer has not been released.
            match unsafe { self.post_receive(common, filter, entry) } {
                Ok(()) if entry.flags & FI_MULTI_RECV != 0 => return,
                Ok(()) => {}
                Err(errno) => common.completions.refuse(self.binding(Kind::Receive), entry, errno),
            }
            self.multi_recv.buffers.pop_front();
        }
    }

    #[inline(never)]
    pub(super) fn complete_multi_recv(
        &mut self,
        common: &mut Common,
        entry: Entry,
        how: Result<Status>,
    ) {
        let (rest, _) = &mut self.multi_recv.buffers[0];
        let entry = Entry { buffer: rest.buffer, len: rest.len, ..entry };
        let used = how.as_ref().map_or(rest.len, |status| status.len);
        (rest.buffer, rest.len) = (rest.buffer + used, rest.len - used);
        // A buffer that is released always gets an entry.
        let flags = if mem::take(&mut self.multi_recv.is_cancelled)
            || rest.len < self.multi_recv.min_free.max(1)
        {
            self.multi_recv.buffers.pop_front();
            entry.flags | FI_COMPLETION
        } else {
            entry.flags & !FI_MULTI_RECV
        };
        self.complete(common, Kind::Receive, Entry { flags, ..entry }, how);
        self.post_multi_recv(common);
    }

    /// Cancels a receive that has no pending request.
    pub(super) fn cancel_queued(&mut self, common: &mut Common, context: usize) -> Answer {
        let at = self.multi_recv.buffers.iter().position(|(entry, _)| entry.context == context);
        if at == Some(0) {
            // Its request has ended, and has yet to be reported.
            self.multi_recv.is_cancelled = true;
            return Ok(());
        }
        let (entry, _) =
            at.and_then(|at| self.multi_recv.buffers.remove(at)).ok_or(Errno::NO_ENTRY)?;
        self.complete(common, Kind::Receive, entry, Err(Error::Cancelled));
        Ok(())
    }
}
