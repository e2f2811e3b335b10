//! What matching should do, as plainly as it can be said: two lists, searched in order.

use super::*;

/// A message that has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Arrived {
    pub send: Op,
    pub source: PeerId,
    pub label: Label,
    /// The bytes that storing it takes.
    pub held: usize,
    /// By which its sender may withdraw it.
    pub ticket: Option<Ticket>,
}

/// How a receive is to end.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Gets(Op),
    Ends(Outcome),
}

/// One worker.
#[derive(Debug, Default)]
pub struct Model {
    pub posted: Vec<(Pattern, Op)>,
    pub unexpected: Vec<Arrived>,
    pub fates: Vec<(Op, Fate)>,
    lost: Vec<PeerId>,
}

fn accepts(pattern: &Pattern, message: &Arrived) -> bool {
    pattern.source.peer().is_none_or(|source| source == message.source)
        && pattern.context == message.label.context
        && (pattern.tag ^ message.label.tag) & pattern.mask == 0
}

fn take_first<T>(list: &mut Vec<T>, wanted: impl Fn(&T) -> bool) -> Option<T> {
    Some(list.remove(list.iter().position(wanted)?))
}

impl Model {
    pub fn arrive(&mut self, message: Arrived) {
        match take_first(&mut self.posted, |(pattern, _)| accepts(pattern, &message)) {
            Some((_, receive)) => self.fates.push((receive, Fate::Gets(message.send))),
            None => self.unexpected.push(message),
        }
    }

    pub fn post(&mut self, pattern: Pattern, receive: Op) {
        if let Some(message) = self.claim(pattern) {
            self.fates.push((receive, Fate::Gets(message.send)));
        } else if let Some(source) =
            pattern.source.peer().filter(|source| self.lost.contains(source))
        {
            self.fates.push((receive, Fate::Ends(Outcome::Lost(source))));
        } else {
            self.posted.push((pattern, receive));
        }
    }

    pub fn claim(&mut self, pattern: Pattern) -> Option<Arrived> {
        take_first(&mut self.unexpected, |message| accepts(&pattern, message))
    }

    pub fn cancel(&mut self, receive: Op) {
        if take_first(&mut self.posted, |&(_, op)| op == receive).is_some() {
            self.fates.push((receive, Fate::Ends(Outcome::Cancelled)));
        }
    }

    pub fn withdraw(&mut self, source: PeerId, ticket: Ticket) {
        self.unexpected.retain(|m| (m.source, m.ticket) != (source, Some(ticket)));
    }

    pub fn lose(&mut self, source: PeerId) {
        self.lost.push(source);
        while let Some((_, op)) = take_first(&mut self.posted, |(p, _)| p.source == source.into()) {
            self.fates.push((op, Fate::Ends(Outcome::Lost(source))));
        }
    }
}
