//! MPI's collectives, for programs that run under `nearwire exec`.
//!
//! The preloaded `libucp.so.0` also has their names, so it gets each call before the MPI library. A call either runs
//! here, or is passed on to the library. Whichever it is, every rank must do the same, so the
//! choice rests only on what MPI requires the ranks to agree on, or on a vote.
//!
//! The arguments are taken as machine words, and valid as far as MPI requires. That is the promise which each
//! `unsafe fn` here calls "MPI's terms".
//!
//! ```text
//! table             every function by name, and passing a call on
//! calls  plan       from a call's arguments to a collective, and the rule for which ones we run
//! meeting           how a communicator's ranks set it up, in its first collective
//! communicator      what they then have: a group, and boards if they are all on one host
//! local             the collectives on boards
//! wait  process     keeping the library's requests moving; the worker, and the counts
//! buffer  types     the program's memory and datatypes
//! library  loaded   the MPI library's functions and constants
//! ```
#![allow(unsafe_code)]

mod buffer;
mod calls;
mod communicator;
mod library;
mod loaded;
mod local;
mod meeting;
mod plan;
mod process;
mod table;
mod types;
mod wait;
