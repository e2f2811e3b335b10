//! All of a worker's I/O: a lane of ordered frames to each peer, copies of bulk bytes, a clock, and
//! a way to sleep.
//!
//! `interface` has the traits. `local` and `simulated` are each a whole [`Node`], `network` is a
//! [`RemoteLanes`], and `joined` puts one node and any number of those together.

#![allow(unsafe_code)]

mod interface;
mod joined;
pub(crate) mod local;
pub(crate) mod network;
#[cfg(feature = "sim")]
pub(crate) mod simulated;

pub(crate) use interface::*;
pub(crate) use joined::{AnyNode, Transport};
