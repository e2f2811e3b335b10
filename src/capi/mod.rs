//! The C API, from which cbindgen writes `include/nearwire.h`.
//!
//! "The header's terms", in a `SAFETY` line, are those at the top of that file: a pointer is null
//! or valid for what the function says, and a handle is used by one thread at a time.
#![allow(unsafe_code, non_camel_case_types)]

mod active;
mod arguments;
mod collectives;
mod context;
mod describe;
mod error;
mod groups;
mod job;
mod listen;
mod memory;
mod reductions;
mod requests;
mod rma;
mod started;
mod tags;

mod wake;
mod windows;
mod worker;
