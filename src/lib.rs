//! Messages between the processes of an HPC job.

mod error;
mod mover;

pub use error::{Error, Result};
pub use mover::Mover;
