//! What can be made to go wrong.

use std::{fmt, time::Duration};

/// Something that goes wrong in a run. All counts start at 0, and a fault whose moment never comes
/// does nothing.
///
/// A rank's *steps* are its start, and each time that it goes on after giving way: about one for
/// each call that sends or makes progress, each wake-up, and each chunk that it copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Fault {
    /// This frame of those from one rank to another is late, and holds up the ones behind it. Other
    /// ranks' frames overtake it. A short message is one frame, and so is the news of a rank's end.
    Delay { from: usize, to: usize, frame: u64, by: Duration },
    /// The rank is held up before this step. `Duration::MAX` is for ever.
    Stall { rank: usize, step: u64, by: Duration },
    /// The rank dies before this step, as by SIGKILL. What it has written still arrives.
    Kill { rank: usize, step: u64 },
    /// The rank dies in this chunk of those that it copies. A helping sender leaves its claim held.
    KillInCopy { rank: usize, chunk: u64 },
    /// The mover fails half way through this chunk of those that the rank copies.
    MoverFails { rank: usize, chunk: u64 },
    /// The mover is refused for this chunk, so the rank gives it up for that peer.
    MoverDenied { rank: usize, chunk: u64 },
    /// Each ring holds only this many bytes, at least 256. Messages are cut into short frames.
    TinyRings { bytes: usize },
    /// A peer may send only this many eager bytes ahead of their receives. Beyond that, even a short
    /// send waits for its receive.
    FewCredits { bytes: usize },
}

impl Fault {
    pub(super) const LEAST_RING: usize = 256;

    /// Why it cannot happen among this many ranks.
    pub(super) fn objection(self, ranks: usize) -> Option<String> {
        let highest = match self {
            Self::Delay { from, to, .. } => from.max(to),
            Self::Stall { rank, .. }
            | Self::Kill { rank, .. }
            | Self::KillInCopy { rank, .. }
            | Self::MoverFails { rank, .. }
            | Self::MoverDenied { rank, .. } => rank,
            Self::TinyRings { bytes } if bytes < Self::LEAST_RING => {
                return Some(format!(
                    "{self:?} has no room for a frame; give it 256 bytes or more"
                ));
            }
            Self::TinyRings { .. } | Self::FewCredits { .. } => 0,
        };
        (highest >= ranks).then(|| format!("{self:?} names no rank; they are 0 to {}", ranks - 1))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Delay { from, to, frame, by } => {
                write!(f, "frame {frame} from rank {from} to rank {to} is {by:?} late")
            }
            Self::Stall { rank, step, by } => {
                write!(f, "rank {rank} stalls for {by:?} at its step {step}")
            }
            Self::Kill { rank, step } => write!(f, "rank {rank} is killed at its step {step}"),
            Self::KillInCopy { rank, chunk } => {
                write!(f, "rank {rank} is killed in its chunk {chunk}")
            }
            Self::MoverFails { rank, chunk } => {
                write!(f, "rank {rank}'s mover fails in its chunk {chunk}")
            }
            Self::MoverDenied { rank, chunk } => {
                write!(f, "rank {rank}'s mover is denied for its chunk {chunk}")
            }
            Self::TinyRings { bytes } => write!(f, "rings hold {bytes} bytes"),
            Self::FewCredits { bytes } => write!(f, "there is credit for {bytes} eager bytes"),
        }
    }
}
