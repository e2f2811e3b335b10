//! A libfabric provider, through which unmodified MPI programs use nearwire.
//!
//! `calls` holds the C entry points. Each finds its [`domain`], and calls an [`endpoint`], which is
//! one worker. Matching and routing are the worker's.

mod abi;
mod av;
mod calls;
mod cas_loop;
mod completion;
mod domain;
mod endpoint;
mod info;
mod lock;
mod messages;
mod rma;
