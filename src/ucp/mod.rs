//! UCX's UCP API, through which programs that were built for UCX use nearwire unmodified.
//!
//! `libucp.so.0` is only a loader (`packaging/libucp.c`), which finds each function in [`table`]. Those translate
//! to the core. Matching, routing and flow control are the worker's.
//!
//! The type of each argument states what UCP's headers ask of the caller: a reference is a live handle, and
//! [`Fields`](abi::Fields) points at a struct whose mask is true. Buffers stay raw, and their users are `unsafe`.
//!
//! ```text
//! table  older  query  unsupported          every function by name, and those that only wrap or answer
//! tag  active  handler  stream  rma  flush  the operations
//! progress                                  from the core's requests to the client's
//! worker  request  endpoint  key  wake      the handles
//! context  config  mapping                  what needs no worker
//! data  generic  gpu                        buffers and datatypes
//! ```
#![allow(unsafe_code, non_camel_case_types)]

mod abi;
mod active;
mod config;
mod context;
mod data;
mod endpoint;
mod flush;
mod generic;
mod gpu;
mod handler;
mod key;
mod listener;
mod mapping;
mod older;
mod progress;
mod query;
mod request;
mod rma;
mod status;
mod stream;
mod table;
mod tag;
mod unsupported;
mod wake;
mod worker;

pub(crate) use context::current_context;
pub(crate) use gpu::is_on_gpu;
pub(crate) use progress::take_sign_of_work;
pub(crate) use table::find;
