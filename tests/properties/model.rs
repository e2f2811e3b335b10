//! The reference model: a list of messages, from which receives take in the order posted.
//!
//! It is told which sender won each receive, since that is the schedule's to decide, and works out
//! all the rest.

use crate::program::Want;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Sent,
    Cancelled,
    /// One end died or quit, and the sender had not been told that it was sent.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub context: u32,
    pub tag: u64,
    pub len: usize,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Pending,
    Got(usize),
    /// A probe found this message.
    Saw(usize),
    /// It was cancelled or dropped while messages could still come, or its sender was lost.
    Nothing,
    /// It was cancelled after every message had arrived.
    Starved,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub rank: usize,
    pub want: Want,
    pub end: End,
}

/// Both lists are in the order in which the operations were started. A message's id is its place.
#[derive(Debug, Default)]
pub struct History {
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
}

fn accepts(want: Want, message: &Message) -> bool {
    want.source.is_none_or(|source| source == message.from)
        && want.context == message.context
        && want.tag & want.mask == message.tag & want.mask
}

impl History {
    /// Checks the receives of a rank that has lived to the end.
    pub fn check(&self, rank: usize) -> Result<(), String> {
        let all = self.messages.iter().enumerate();
        let mut waiting = Vec::from_iter(all.filter(|(_, message)| message.to == rank));
        for &Receive { want, end, .. } in self.receives.iter().filter(|it| it.rank == rank) {
            let mut due =
                waiting.iter().filter(|(_, it)| it.fate == Fate::Sent && accepts(want, it));
            let wrong = |what: String| Err(format!("rank {rank}: {want:?} ended {end:?}, {what}"));
            let id = match end {
                End::Pending => return wrong("so it never finished".into()),
                End::Nothing => continue,
                End::Starved => match due.next() {
                    Some(message) => return wrong(format!("though there was {message:?}")),
                    None => continue,
                },
                End::Got(id) | End::Saw(id) => id,
            };
            let Some(at) = waiting.iter().position(|&(other, _)| other == id) else {
                return wrong("which is another rank's, or was received before".into());
            };
            let message = waiting[at].1;
            if !accepts(want, message) || (message.fate == Fate::Cancelled && end == End::Got(id)) {
                return wrong(format!("which is {message:?}"));
            }
            if let Some(older) = due.find(|&&(other, it)| other < id && it.from == message.from) {
                return wrong(format!("which overtook {older:?}"));
            }
            if end == End::Got(id) {
                waiting.remove(at);
            }
        }
        match waiting.iter().find(|(_, message)| message.fate == Fate::Sent) {
            Some(message) => Err(format!("rank {rank} never got {message:?}")),
            None => Ok(()),
        }
    }
}
