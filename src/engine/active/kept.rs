//! Active messages that have come before their handlers. They stay stored under their senders' credit.

use rustc_hash::FxHashSet;

use super::Active;
use crate::{
    engine::base::Base,
    protocol::{Nack, Part, PeerId, Serial},
};

impl Active {
    #[inline(always)]
    pub(super) fn is_decided(&self, id: u16) -> bool {
        self.is_decided.get(usize::from(id)) == Some(&true)
    }

    pub(in crate::engine) fn has_handlers(&self) -> bool {
        !self.handled.is_empty()
    }

    /// The handler of `id` has been set, or removed. Either way its messages go to the front end from now on,
    /// and those that were kept get their places in the queues back.
    pub(in crate::engine) fn decide(&mut self, base: &mut Base, id: u16, has_handler: bool) {
        if self.closed {
            return;
        }
        self.is_decided.resize(self.is_decided.len().max(usize::from(id) + 1), false);
        self.is_decided[usize::from(id)] = true;
        _ = if has_handler { self.handled.insert(id) } else { self.handled.remove(&id) };

        let mut changed = FxHashSet::default();
        for (peer, stored) in self.kept.remove(&id).unwrap_or_default() {
            let channel = stored.label.channel;
            self.backlogs.entry(peer).or_default().queue(channel).stored.push_back(stored);
            changed.insert((peer, channel));
        }
        for (peer, channel) in changed {
            let queue = self.backlogs.entry(peer).or_default().queue(channel);
            queue.stored.make_contiguous().sort_by_key(|stored| stored.number);
            base.events += 1;
        }
    }

    /// Gives up the peer's messages that wait for their handlers to be set.
    pub(in crate::engine) fn take_kept(&mut self, peer: PeerId) -> Vec<Serial> {
        let mut serials = Vec::new();
        self.kept.retain(|_, messages| {
            serials.extend(
                messages.extract_if(.., |(from, _)| *from == peer).map(|(_, it)| it.serial),
            );
            !messages.is_empty()
        });
        serials
    }

    /// Tells each sender, once, that its messages will never be handled.
    pub(in crate::engine) fn refuse_kept(&mut self, base: &mut Base) {
        let mut kept = Vec::from_iter(self.kept.drain().flat_map(|(_, messages)| messages));
        kept.retain(|(_, stored)| stored.label.part != Part::Header);
        kept.sort_by_key(|(peer, stored)| (*peer, stored.number));
        kept.dedup_by_key(|(peer, _)| *peer);
        for (peer, stored) in kept {
            self.refuse(base, peer, stored.label.id, Nack::NoHandler);
        }
    }
}
