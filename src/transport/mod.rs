//! All of a worker's I/O: a lane of ordered frames to each peer, copies of bulk bytes, a clock, and
//! a way to sleep.
//!
//! `interface` has the traits, and `roster` numbers the peers. `local` and `simulated` are each a whole [`Node`].
//! `network` and `tcp` reach beyond that, `remote` chooses between them, and `joined` puts it all together.

#![allow(unsafe_code)]

mod interface;
mod joined;
pub(crate) mod local;
pub(crate) mod network;
pub(crate) mod remote;
mod roster;
#[cfg(feature = "sim")]
pub(crate) mod simulated;
pub(crate) mod tcp;

pub(crate) use interface::*;
pub(crate) use joined::{AnyNode, Transport};
pub(crate) use roster::Roster;
