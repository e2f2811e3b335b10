//! The cap on the eager bytes that one peer can make a receiver hold.
//!
//! A sender never waits for credit. Without it, it sends an offer, which the receiver keeps as a
//! header alone; so a flood cannot deadlock a receiver that wants the last message first.

use super::wire::Violation;

/// Charged for each message besides its bytes, so that empty ones are capped too.
pub(super) const OVERHEAD: usize = 64;

/// The sender's account.
#[derive(Debug, Default)]
pub(super) struct Allowance {
    pub(super) budget: usize,
    pub(super) left: usize,
}

impl Allowance {
    pub(super) fn new(budget: usize) -> Self {
        Self { budget, left: budget }
    }

    #[inline]
    pub(super) fn covers(&self, len: usize) -> bool {
        len + OVERHEAD <= self.left
    }

    #[inline]
    pub(super) fn spend(&mut self, len: usize) {
        self.left -= len + OVERHEAD;
    }

    pub(super) fn refund(&mut self, bytes: usize) -> Result<(), Violation> {
        if bytes > self.budget - self.left {
            return Err(Violation("more credit was returned than was spent"));
        }
        self.left += bytes;
        Ok(())
    }
}

/// The receiver's account.
#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// What the sender would have left, had all our credits reached it.
    pub(super) sender: Allowance,
    /// Freed here, and not yet returned.
    pub(super) owed: usize,
    /// It is returned once there is this much.
    batch: usize,
}

impl Ledger {
    pub(super) fn new(budget: usize) -> Self {
        Self { sender: Allowance::new(budget), owed: 0, batch: budget / 8 }
    }

    /// Frees the charge of some messages. Returns the credit to send, once there is enough for a batch.
    #[inline]
    pub(super) fn free(&mut self, messages: usize, bytes: usize) -> Option<usize> {
        self.owed += bytes + messages * OVERHEAD;
        (self.owed >= self.batch).then(|| {
            self.sender.left += self.owed;
            std::mem::take(&mut self.owed)
        })
    }
}
