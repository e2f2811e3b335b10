//! Requests that must all end before something else does, such as a scope or a collective.

use super::requests::{RequestId, Requests};

/// Oldest first. Some may have been collected since they were added.
#[derive(Debug, Default)]
pub(crate) struct Batch(std::collections::VecDeque<RequestId>);

impl Batch {
    #[inline]
    pub(crate) fn add(&mut self, engine: &impl AsRef<Requests>, id: RequestId) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|&id| engine.as_ref().holds(id));
            self.0.reserve(self.0.len() + 16);
        }
        self.0.push_back(id);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The oldest that has yet to be collected.
    #[inline]
    pub(crate) fn oldest(&mut self, engine: &impl AsRef<Requests>) -> Option<RequestId> {
        while !engine.as_ref().holds(*self.0.front()?) {
            self.0.pop_front();
        }
        self.0.front().copied()
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.0.iter().copied()
    }
}
