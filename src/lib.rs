//! Messages between the processes of an HPC job.

mod config;
mod error;
mod log;
mod mover;
#[path = "../numa/mod.rs"]
pub mod numa;

pub use config::{Config, parse_size};
pub use error::{Error, Result};
pub use mover::Mover;
