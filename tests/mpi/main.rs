//! Programs that know nothing of nearwire, over libucp and over the libfabric provider.
//!
//! `MPIRUN` is the full path of Open MPI's launcher, and `MPIEXEC` that of MPICH's. `make test` sets
//! them. UCX's headers and libraries are those that came with Open MPI.
#![cfg(all(feature = "capi", feature = "cli", feature = "libfabric", feature = "ucp"))]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../launchers/launch.rs"]
mod launch;

mod collectives;
mod exec;
mod hosts;
mod library;
mod provider;
mod tree;
mod ucp;
