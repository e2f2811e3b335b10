//! What can be made to go wrong.

use std::time::Duration;

use super::Sim;
use crate::transport::simulated::rails::Change;

/// Something that goes wrong in a run. All counts start at 0, and a fault whose moment never comes
/// does nothing.
///
/// A rank's *steps* are its start, and each time that it goes on after giving way: about one for
/// each call that sends or makes progress, each wake-up, and each chunk that it copies. A
/// *packet* is whatever crosses a rail: a datagram, a frame, a request to read, its bytes, or an
/// acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Display)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Fault {
    /// This frame of those from one rank to another is late, and holds up the ones behind it. Other
    /// ranks' frames overtake it. A short message is one frame, and so is the news of a rank's end.
    #[display("frame {frame} from rank {from} to rank {to} is {by:?} late")]
    Delay { from: usize, to: usize, frame: u64, by: Duration },
    /// The rank is held up before this step. `Duration::MAX` is for ever.
    #[display("rank {rank} stalls for {by:?} at its step {step}")]
    Stall { rank: usize, step: u64, by: Duration },
    /// The rank dies before this step, as by SIGKILL. What it has written still arrives.
    #[display("rank {rank} is killed at its step {step}")]
    Kill { rank: usize, step: u64 },
    /// The rank dies in this chunk of those that it copies. A helping sender leaves its claim held.
    #[display("rank {rank} is killed in its chunk {chunk}")]
    KillInCopy { rank: usize, chunk: u64 },
    /// The mover fails half way through this chunk of those that the rank copies.
    #[display("rank {rank}'s mover fails in its chunk {chunk}")]
    MoverFails { rank: usize, chunk: u64 },
    /// The mover is refused for this chunk, so the rank gives it up for that peer.
    #[display("rank {rank}'s mover is denied for its chunk {chunk}")]
    MoverDenied { rank: usize, chunk: u64 },
    /// Each ring holds only this many bytes, at least 256. Messages are cut into short frames.
    /// The queues of the rails shrink with them, so senders find their receivers not ready.
    #[display("rings hold {bytes} bytes")]
    TinyRings { bytes: usize },
    /// A peer may send only this many eager bytes ahead of their receives. Beyond that, even a short
    /// send waits for its receive, and no credit is lent.
    #[display("there is credit for {bytes} eager bytes")]
    FewCredits { bytes: usize },
    /// This packet of those from one rank to another is late. It holds up only its own queue pair,
    /// which after a second takes it for lost, though it still arrives if it is under two seconds
    /// late. A datagram holds up nothing, and comes however late.
    #[display("packet {packet} from rank {from} to rank {to} is {by:?} late")]
    LatePacket { from: usize, to: usize, packet: u64, by: Duration },
    /// This packet is lost. Unless it is a datagram, its card tries again after a second.
    #[display("packet {packet} from rank {from} to rank {to} is lost")]
    LostPacket { from: usize, to: usize, packet: u64 },
    /// The host's link on this rail goes down at this packet of those through it, either way.
    /// `Duration::MAX` is for ever. After about four seconds, queue pairs run out of retries.
    #[display("at its packet {packet}, rail {rail} of host {host} {}", Change::Cut(*lasting))]
    CutRail { host: usize, rail: usize, packet: u64, lasting: Duration },
    /// From this packet on, that link takes `factor` times as long. A factor of 1 cures it.
    #[display("at its packet {packet}, rail {rail} of host {host} {}", Change::Slow(*factor))]
    SlowRail { host: usize, rail: usize, packet: u64, factor: u32 },
    /// Each rank may register only this many bytes with its rails.
    #[display("a rank may register {bytes} bytes")]
    LowMemlock { bytes: usize },
    /// Rank `from` has software devices, like Soft-RoCE. If this packet is a request, it is lost, and
    /// its queue pair neither completes nor fails anything more until it is halted. So does any of
    /// the rank's queue pairs that sends while its own link is cut.
    #[display("rank {from}'s software queue pair sticks at packet {packet} to rank {to}")]
    StuckQueuePair { from: usize, to: usize, packet: u64 },
    /// The TCP connection is reset at both ends under this segment of those from one rank to another, and loses what
    /// was on its way. A segment is one write, or the start or end of a connection.
    #[display("the connection breaks under segment {segment} from rank {from} to rank {to}")]
    BrokenConnection { from: usize, to: usize, segment: u64 },
    /// The host's Ethernet goes down at this segment of those to or from other hosts. `Duration::MAX` is for ever.
    /// After a quarter of the timeout, its connections end, and are made again.
    #[display("at its segment {segment}, the Ethernet of host {host} {}", Change::Cut(*lasting))]
    CutEthernet { host: usize, segment: u64, lasting: Duration },
}

impl Fault {
    pub(super) const LEAST_RING: usize = 256;

    pub(super) fn gives_software_devices(self, rank: usize) -> bool {
        matches!(self, Self::StuckQueuePair { from, .. } if from == rank)
    }

    /// Why it cannot happen in `sim`.
    pub(super) fn why_invalid(self, sim: &Sim) -> Option<String> {
        let (ranks, hosts, rails) = (sim.ranks, sim.hosts(), sim.rails.len());
        let highest = match self {
            Self::Delay { from, to, .. }
            | Self::LatePacket { from, to, .. }
            | Self::StuckQueuePair { from, to, .. }
            | Self::BrokenConnection { from, to, .. }
            | Self::LostPacket { from, to, .. } => from.max(to),
            Self::CutEthernet { host, .. } => {
                return (host >= hosts)
                    .then(|| format!("{self:?} names no host; there are {hosts}"));
            }
            Self::CutRail { host, rail, .. } | Self::SlowRail { host, rail, .. } => {
                return (host >= hosts || rail >= rails).then(|| {
                    format!("{self:?} names no link; there are {hosts} hosts with {rails} rails")
                });
            }
            Self::Stall { rank, .. }
            | Self::Kill { rank, .. }
            | Self::KillInCopy { rank, .. }
            | Self::MoverFails { rank, .. }
            | Self::MoverDenied { rank, .. } => rank,
            Self::TinyRings { bytes: ..Self::LEAST_RING } => {
                let cure = "give it 256 bytes or more";
                return Some(format!("{self:?} has no room for a frame; {cure}"));
            }
            Self::TinyRings { .. } | Self::FewCredits { .. } | Self::LowMemlock { .. } => 0,
        };
        (highest >= ranks).then(|| format!("{self:?} names no rank; they are 0 to {}", ranks - 1))
    }
}
