//! Collectives in the simulator. `tests/conformance` runs them on every transport too.

#[path = "../properties/cases.rs"]
mod cases;

mod costs;
mod exercise;
mod failures;
mod numbers;
mod results;
mod started;

use nearwire::sim::{Layout, Rail, Sim};

/// Hosts of `per_host` ranks, with sockets of two.
fn cluster(ranks: usize, per_host: u32) -> Sim {
    Sim::new(ranks).layout(Layout::new(2, 1, 1).ranks_per_host(per_host)).rails([Rail::gbps(100)])
}
