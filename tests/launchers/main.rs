//! Jobs under real launchers, and `nearwire run`.
//!
//! `MPIRUN` is the full path of Open MPI's launcher, and `MPIEXEC` that of MPICH's. `make test` sets
//! them. The ranks are this program, which then runs only [`rank::play`].
#![cfg(feature = "cli")]

mod bench;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod jobs;
mod launch;
mod rank;
mod run;
