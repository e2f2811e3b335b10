//! What needs RDMA devices, two NUMA nodes or a system to change. `make test-guest` runs these in
//! an emulated machine, one at a time. Elsewhere, a test that lacks what it needs is skipped.

#[path = "../common/mod.rs"]
mod common;

#[cfg(feature = "rdma")]
mod busy;
#[cfg(feature = "rdma")]
mod cache;
#[cfg(feature = "rdma")]
mod cards;
#[cfg(all(feature = "placement", feature = "rdma"))]
mod detours;
mod experiments;
#[cfg(feature = "rdma")]
mod faults;
mod harness;
mod placement;
#[cfg(feature = "rdma")]
mod rdma;
mod routes;
mod xpmem;
#[cfg(feature = "cli")]
mod yama;
