//! Tests between separate processes, under real faults.

#[path = "../common/mod.rs"]
mod common;

mod abandoned;
mod busy;
mod closing;
mod collectives;
mod connecting;
mod death;
mod denied;
mod flood;
mod footprint;
mod futures;
mod garbled;
mod host;
mod namespaces;
mod poisson;
mod settings;
mod sizes;
mod sleeping;
mod stats;
mod threads;
mod windows;
