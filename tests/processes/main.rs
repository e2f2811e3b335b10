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
mod endpoints;
mod flood;
mod footprint;
mod futures;
mod garbled;
mod host;
mod namespaces;
mod poisson;
mod services;
mod settings;
mod sizes;
mod sleeping;
mod stats;
mod strangers;
mod tcp;
mod threads;
mod windows;
