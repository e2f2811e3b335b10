//! Operations in which every rank of a [`Group`] takes part.
//!
//! `moving` and `reducing` check the arguments and choose an algorithm: `short` ones take few steps,
//! `long` ones load every link evenly, and direct ones send each block straight to its rank. They
//! get their trees from `layout`, and their messages from a `call`, which also sees to failure.

mod blocks;
mod call;
mod failure;
mod group;
mod layout;
mod long;
mod moving;
mod pipeline;
mod reducing;
mod reduction;
mod short;
mod span;

pub use group::Group;
pub(crate) use group::NO_SUCH_RANK;
pub use reduction::{Number, Op, Reduction};
