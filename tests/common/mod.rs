//! Runs the parts of a test as separate processes. See [`Job`].
#![allow(dead_code, unused_imports, reason = "each test program uses its own share")]

pub mod board;
pub mod busy;
mod event_loop;
pub mod hosts;
mod job;
pub mod machine;
pub mod pattern;
mod rank;
pub mod system;

pub use event_loop::Host;
pub use job::{Job, skip};
pub use rank::{Memory, Rank, SECRET};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The movers that need no device and no kernel module.
pub const LOCAL_MOVERS: [nearwire::Mover; 3] =
    [nearwire::Mover::Ring, nearwire::Mover::Mapped, nearwire::Mover::Cma];
