//! The collectives of ranks on one host, through [boards](crate::shm::boards).
//!
//! A rank posts what it has for the others, and they read it there, or add it up. That takes no request, no matching
//! and no answer, and one turn on the CPU from each rank. Long blocks go in pieces, so that writers and readers copy
//! at once.

mod kinds;
mod steps;
mod unequal;

pub(super) use steps::{Local, MOST_RANKS, file_len};
