//! The short form of a poll, for a caller that spins in a loop of its own while it waits for one message.

use super::parts::Engine;

/// More idle polls than this between two ticks are a spin. Only then may a poll leave the clock unread.
const SPIN: u16 = 32;
/// The most glances between two whole polls.
const GLANCES: u8 = 15;

impl Engine {
    /// [`poll`](Self::poll), for a caller that tries [`glance`](Self::glance) first.
    #[inline(always)]
    pub(crate) fn poll_after_glance(&mut self, has_handlers: bool) -> bool {
        let busy = self.poll(has_handlers);
        self.idle_since_tick = self.idle_since_tick.saturating_add(u16::from(!busy));
        let is_spinning = !busy && self.idle_since_tick > SPIN && !self.base.in_handler;
        self.glances_left = if is_spinning { GLANCES } else { 0 };
        if is_spinning {
            // The glances count as time spent idle.
            self.idle_polls |= GLANCES;
        }
        busy
    }

    /// The last whole poll, and the glances that may follow it.
    #[inline(always)]
    pub(crate) fn polls_stood_for(&self) -> u32 {
        u32::from(self.glances_left) + 1
    }

    /// Finds that nothing has happened, or gives one message to the oldest receive, and says which. After `None`
    /// nothing has changed, and a whole poll is due.
    #[inline(always)]
    pub(crate) fn glance(&mut self) -> Option<bool> {
        self.glances_left = self.glances_left.checked_sub(1)?;
        let (has_work, base) = (self.has_part_work() | self.has_tasks(), &mut self.base);
        let is_calm = base.requests.completions.is_empty()
            & base.protocol.backlogged().is_empty()
            & base.protocol.starved().is_empty();
        (is_calm & !(has_work | self.tick_owed | base.in_handler)).then_some(())?;
        let Some(peer) = base.transport.glance()? else { return Some(false) };

        let (message, payload) =
            base.protocol.plain(peer, base.transport.peek(peer, true).ok()??)?;
        base.protocol.deliver_in_order(message, payload, &mut base.requests).then_some(())?;
        base.transport.pop(peer);
        base.events += 1;
        // The next poll takes what follows in one run, and gives the other lanes their turn.
        (self.glances_left, self.found, self.keeps_up) = (0, None, false);
        self.flush_if_backlogged();
        Some(true)
    }
}
