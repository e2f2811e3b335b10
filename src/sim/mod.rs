//! A deterministic simulator, for testing protocols that are built on nearwire.
//!
//! Each rank runs ordinary blocking code against an ordinary [`Worker`](crate::Worker), over the
//! same protocol and route code as on hardware. Time is virtual, and one [`Sim`] always gives one
//! trace.
//!
//! ```
//! use nearwire::{Filter, sim::Sim};
//!
//! let run = Sim::new(4).seed(1).run(|rank| {
//!     let next = rank.peer((rank.index() + 1) % rank.size());
//!     rank.worker.send(next, 7, b"hello")?;
//!     let status = rank.worker.recv(Filter::any(), &mut [0; 8])?;
//!     Ok(rank.index_of(status.source))
//! })?;
//! assert_eq!(run.results, [Some(3), Some(0), Some(1), Some(2)]);
//! # Ok::<(), nearwire::sim::Failure>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | try many schedules, and shrink a failure | [`Sim::explore`] |
//! | script a fault | [`Sim::fault`], [`Rank::die`] |
//! | join hosts by RDMA, and cut a link | [`Sim::rails`], [`Layout::ranks_per_host`], [`Fault::CutRail`] |
//! | draw faults, sizes and layouts with proptest | [`strategies`] |
//! | see a failure again | [`Sim::replay`] |
//!
//! # Ranks share a thread
//! They take turns inside the calls of their workers. So they share thread-locals, and may share a
//! `Cell` or `RefCell` of the test's. A rank must not wait for another in any other way, as with a
//! lock or a channel. The real clock and unseeded random numbers, those of a `HashMap` included,
//! spoil the replay. Stopped ranks are unwound, so `panic = "abort"` does not work.

mod causes;
mod costs;
mod equipment;
mod ethernet;
mod failure;
mod fault;
mod layout;
mod panics;
mod perfetto;
mod plan;
mod rail;
mod rank;
mod replay;
mod report;
mod runner;
mod scenario;
mod schedule;
mod scheduler;
mod shrink;
pub mod strategies;
#[cfg(test)]
mod tests;
mod timeline;
mod wires;
mod words;

pub use failure::{Cause, Failure};
pub use fault::Fault;
pub use layout::Layout;
/// The version whose `Strategy` the [`strategies`] implement.
pub use proptest;
pub use rail::Rail;
pub use rank::{Rank, RankResult};
pub use runner::Run;
pub use scenario::Sim;
pub use schedule::Schedule;
pub use timeline::Timeline;

pub use crate::transport::simulated::rails::Footprint;
