//! The C entry points. Each checks and unpacks its arguments, and calls into its domain.
//!
//! # Safety
//! Every `unsafe` function here has one contract, which is libfabric's: pointers are valid for what
//! its manual says, an object is not used once closed, and under `FI_THREAD_DOMAIN` no two threads
//! make data calls in a domain at once. "By contract" in a `SAFETY` line means that.
#![allow(unsafe_code)]

mod atomics;
mod av;
mod domain;
mod endpoint;
mod fabric;
mod messages;
mod object;
mod queues;
mod rma;
