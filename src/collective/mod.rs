//! Operations in which every rank of a [`Group`] takes part.
//!
//! `blocking` and `started` are the methods. Each makes a `Collective`, which is the arguments once they are checked.
//! `choice` picks an algorithm for it: `short` ones take few steps, `long` ones load every link evenly, and direct
//! ones send each block straight to its rank. They get their trees from `layout`, and their messages from a `call`,
//! which also sees to failure. All are tasks of the engine, so none of them blocks.

mod arguments;
mod blocking;
mod blocks;
mod call;
mod choice;
mod failure;
mod group;
mod layout;
mod long;
mod pipeline;
mod reduction;
mod run;
mod short;
mod span;
mod started;

pub(crate) use arguments::{Buffers, Collective, Kind};
pub(crate) use blocks::{Blocks, Counts};
pub(crate) use choice::perform;
pub(crate) use failure::{ABORTED, DISAGREEMENT};
pub use group::Group;
pub(crate) use group::{THREADS_IN_CORE, digest};
pub(crate) use reduction::{Combine, Kernel};
pub use reduction::{Number, Op, Reduction};
pub(crate) use span::{Source, Target};
pub(crate) use started::Start;
pub use started::Starter;

/// It fits in a register. A wide copy of a result that has just been stored would wait for the stores to the peers.
pub(crate) type Result<T, E = Box<crate::Error>> = std::result::Result<T, E>;
