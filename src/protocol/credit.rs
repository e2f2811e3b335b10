//! The cap on the eager bytes that one peer can make a receiver hold.
//!
//! Without credit a short message waits with its sender, and a longer one becomes an offer. A receiver that
//! needs what lies behind may lend credit, which is to return it early. See `loans`.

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
    /// Returned early. What is freed pays this off before any goes to the sender.
    pub(super) lent: usize,
    /// All that has been freed, except `owed`.
    settled: usize,
    /// The length for which the sender has asked for credit, until some is sent.
    pub(super) wanted: Option<usize>,
}

impl Ledger {
    pub(super) fn new(budget: usize) -> Self {
        Self { sender: Allowance::new(budget), batch: budget / 8, ..Self::default() }
    }

    /// Frees the charge of some messages. Returns the credit to send, once there is enough for a batch.
    #[inline]
    pub(super) fn free(&mut self, messages: usize, bytes: usize) -> Option<usize> {
        self.owed += bytes + messages * OVERHEAD;
        if self.owed < self.batch { None } else { self.settle() }
    }

    #[cold]
    fn settle(&mut self) -> Option<usize> {
        let freed = std::mem::take(&mut self.owed);
        let credit = freed.saturating_sub(self.lent);
        self.settled = self.settled.wrapping_add(freed);
        self.lent -= freed - credit;
        (credit != 0).then(|| self.grant(credit))
    }

    /// Changes whenever a message is freed.
    pub(super) fn freed(&self) -> usize {
        self.settled.wrapping_add(self.owed)
    }

    /// The charge of the messages that have not been freed, if nothing has been lent.
    pub(super) fn held(&self) -> usize {
        (self.sender.budget - self.sender.left).saturating_sub(self.owed)
    }

    /// How far the loans let the sender go beyond its budget.
    pub(super) fn debt(&self) -> usize {
        self.lent.saturating_sub(self.owed)
    }

    /// Fills the sender's allowance, or adds `most` to it. `None` if that is too little for what it wants.
    pub(super) fn lend(&mut self, most: usize) -> Option<usize> {
        let Allowance { budget, left } = self.sender;
        let loan = most.min(budget - left);
        (left + loan >= self.wanted? + OVERHEAD).then(|| {
            self.lent += loan;
            self.grant(loan)
        })
    }

    fn grant(&mut self, bytes: usize) -> usize {
        self.sender.left += bytes;
        self.wanted = None;
        bytes
    }
}
