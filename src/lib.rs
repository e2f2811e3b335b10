//! Messages between the processes of an HPC job.
//!
//! A [`Context`] makes [`Worker`]s. A worker hands its [`Address`] to its peers by any means, and
//! then sends and receives tagged messages of any length. Short ones go through lock-free rings in
//! shared memory. Long ones go by whichever [`Mover`] is measured to be fastest.
//!
//! ```
//! use nearwire::{Context, Filter};
//!
//! let context = Context::new()?;
//! let mut server = context.worker()?;
//! let address = server.address();
//!
//! // The client could as well be an unrelated process.
//! let client = std::thread::spawn(move || {
//!     let mut worker = context.worker()?;
//!     let server = worker.connect(&address)?;
//!     worker.send(server, 7, b"ping")
//! });
//!
//! let mut buffer = [0; 64];
//! let status = server.recv(Filter::any(), &mut buffer)?;
//! assert_eq!((status.tag, &buffer[..status.len]), (7, &b"ping"[..]));
//! # client.join().unwrap()?;
//! # Ok::<(), nearwire::Error>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | connect the ranks that a launcher has started | [`Job`] |
//! | broadcast, reduce or wait at a barrier | [`Group`] |
//! | block until done | [`Worker::send`], [`Worker::recv`] |
//! | write or read in place | [`Worker::send_with`], [`Worker::recv_with`] |
//! | overlap, with borrowed buffers | [`Worker::scope`] |
//! | overlap, with owned buffers | [`Worker::start_send`], [`Worker::start_recv`], [`Worker::wait`] |
//! | look before receiving | [`Worker::probe`], [`Worker::claim`] |
//! | send lists of buffers, or numbers | [`Worker::send_vectored`], [`Worker::send_slice`] |
//! | send or receive what is not contiguous, without blocking | [`Worker::start_send_packed`], [`List`], [`Pack`] |
//! | read and write bytes, as with a socket | [`Worker::stream`] |
//! | run code at the receiver | [`Worker::set_handler`], [`Worker::send_active`] |
//! | read, write or update a peer's memory | [`Worker::window`], [`Worker::attach`], [`Worker::put`] |
//! | put several pieces, and then count | [`PutList`], [`Worker::put_multi`] |
//! | wait for several things, or with a timeout | [`Worker::wait_until`] |
//! | learn which of many requests have ended | [`Worker::watch`], [`Worker::next_done`] |
//! | be told of back-pressure | [`Worker::try_send`] |
//! | sleep in your own event loop | [`Worker::arm`], [`Worker::event_fd`], [`Worker::waker`] |
//! | share a worker between threads, or use futures | [`Worker::into_shared`] |
//! | see routes and counts | [`Worker::stats`], [`Worker::report`] |

// The layers under the front ends do not know which of those are built.
#![cfg_attr(
    not(all(
        feature = "capi",
        feature = "cuda",
        feature = "libfabric",
        feature = "sim",
        feature = "ucp"
    )),
    allow(dead_code, unused_imports)
)]

mod address;
mod ancestry;
mod api;
#[cfg(feature = "capi")]
mod capi;
mod codec;
mod collective;
mod config;
#[cfg(feature = "cuda")]
pub mod cuda;
mod engine;
mod error;
#[cfg(fuzzing)]
#[path = "../fuzz/inside/mod.rs"]
pub mod fuzzing;
mod job;
mod key;
#[cfg(feature = "libfabric")]
mod libfabric;
mod log;
mod mover;
#[cfg(feature = "ucp")]
mod mpi;
#[path = "../numa/mod.rs"]
pub mod numa;
#[cfg(feature = "placement")]
pub mod placement;
mod protocol;
#[path = "../rdma/mod.rs"]
pub mod rdma;
pub mod route;
mod secret;
#[path = "../shm/mod.rs"]
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod status;
mod transport;
#[cfg(feature = "ucp")]
mod ucp;
mod usage;

pub use address::Address;
pub use api::{ActiveMessage, List, Payload, Stream, Typed};
pub use api::{Atomic, RemoteWindow, Signal, Window, Word};
pub use api::{
    Buffer, Claimed, Context, Envelope, Failed, Filter, Registered, Request, Scope, Worker,
};
pub use api::{ConnectionRequest, Listener};
pub use api::{Lane, RouteEntry, Stats, Traffic};
pub use api::{Pending, SharedWorker};
pub use api::{PutEntry, PutList, PutPart};
/// Says which types are plain data, and casts their slices to bytes and back.
pub use bytemuck;
pub use collective::{Group, Number, Op, Reduction, Starter};
pub use config::{Config, parse_size};
pub use engine::{Pack, Unpack};
pub use error::{Error, Loss, Result, WindowError};
/// Has the floats of 16 bits, which reductions take: `f16` and `bf16`.
pub use half;
pub use job::Job;
pub use key::WindowKey;
pub use mover::Mover;
pub use shm::ring;
/// Marks a buffer whose bytes stay where they are when it moves, as a [`Request`]'s must.
pub use stable_deref_trait::StableDeref;
pub use status::{Endpoint, Status};
pub use transport::network::RailStats;

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[cfg(doctest)]
#[doc = include_str!("../docs/collectives.md")]
struct Collectives;

#[cfg(doctest)]
#[doc = include_str!("../docs/services.md")]
struct Services;
