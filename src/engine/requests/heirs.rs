//! Passing a message from the request that holds it to its heir. See `engine/returned.rs`.
//!
//! Nobody watches such requests, so their tokens are free: the word names a holder's heir, and the flags
//! are the message's place among the returned ones.

use super::{HAS_HEIR, HAS_PLACE, QUEUED, RETURNABLE, RequestId, Requests, Role, State};
use crate::{
    engine::memory::Memory,
    protocol::{Host, OpId, Outcome},
};

impl Requests {
    pub(in crate::engine) fn make_returnable(&mut self, id: RequestId, memory: Memory) {
        let Some(request) = self.get_mut(id) else { return };
        if request.flags & HAS_PLACE == 0 {
            // Receives match in the order posted, which is that of their stamps.
            request.token.flags = id.to_bits() >> 32;
            (request.memory, request.role) = (memory, Role::Receive);
        }
        request.flags |= RETURNABLE;
    }

    pub(in crate::engine) fn place_if_returnable(&self, id: RequestId) -> Option<u32> {
        self.get(id).filter(|it| it.flags & RETURNABLE != 0).map(|it| it.token.flags as u32)
    }

    /// Ends `heir` with the message of `holder`, as soon as that has ended.
    pub(in crate::engine) fn bequeath(&mut self, holder: OpId, heir: OpId, place: u32) {
        let heir_id = self.id_of(heir);
        let heir = &mut self.slots[heir.index()];
        if heir.flags & QUEUED == 0 {
            (heir.token.flags, heir.flags) = (place.into(), heir.flags | HAS_PLACE);
        }
        let request = &mut self.slots[holder.index()];
        (request.token.word, request.flags) = (heir_id.to_bits(), request.flags | HAS_HEIR);
        if request.state != State::Pending {
            self.pass_on(holder);
        }
    }

    /// Cancels `heir` if it is waiting for a holder, and returns that.
    pub(in crate::engine) fn disinherit(&mut self, heir: RequestId) -> Option<RequestId> {
        self.pending(heir).filter(|it| it.flags & HAS_PLACE != 0)?;
        let mut holders = self.all_pending().filter(|(_, it)| it.flags & HAS_HEIR != 0);
        let (holder, _) = holders.find(|(_, it)| it.token.word == heir.to_bits())?;
        drop(holders);
        self.slots[holder.op().index()].flags &= !HAS_HEIR;
        self.end(heir.op(), State::Cancelled);
        Some(holder)
    }

    pub(in crate::engine) fn pass_on_postponed(&mut self) {
        std::mem::take(&mut self.postponed).into_iter().for_each(|holder| self.pass_on(holder));
    }

    /// Ends the heir of a request that has ended, and frees that.
    #[cold]
    pub(super) fn pass_on(&mut self, holder: OpId) {
        let (id, request) = (self.id_of(holder), &self.slots[holder.index()]);
        let (state, message, held) = (request.state, request.message(), request.memory);
        let heir = RequestId::from_bits(request.token.word);
        if self.bars_packing && self.pending(heir).is_some_and(|it| it.memory.start().is_none()) {
            return self.postponed.push(holder);
        }
        match (state, self.get_mut(heir).filter(|it| it.state == State::Pending)) {
            // Only a worker that shuts down cancels a holder, and it ends the heir itself.
            (State::Cancelled, _) | (_, None) => {}
            (State::Lost, _) => self.finish(heir.op(), Outcome::Lost(message.source)),
            (_, Some(request)) => {
                // What did not fit the holder is gone, so the heir is told that it was cut there.
                if state == State::Truncated {
                    request.memory.shorten(held.len());
                }
                let len = message.len.min(request.memory.len());
                let bytes = held.contiguous().expect("a returnable receive is contiguous").bytes();
                self.write(heir.op(), 0, &bytes[..len]);
                self.finish(heir.op(), Outcome::Received(message));
            }
        }
        self.take(id);
    }
}
