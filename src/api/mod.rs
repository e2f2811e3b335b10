//! The safe API. It keeps each buffer alive for as long as the core may touch it, and runs handlers.
//!
//! A blocking call borrows its buffer and outlasts its operation. A [`Request`] owns its buffer, and
//! hands it to the worker if it is dropped early. A [`Scope`] does not end before its operations.

mod active;
mod aliased;
mod blocking;
mod context;
mod envelope;
mod lanes;
mod listen;
mod packed;
mod placed;
mod pressure;
mod probe;
mod registered;
mod report;
mod request;
mod rma;
mod scope;
mod shared;
mod sleep;
mod stats;
mod stream;
mod typed;
mod wait;
mod worker;

pub use crate::engine::Buffer;
pub use active::{ActiveMessage, Payload};
pub(crate) use active::{Handler, Place};
pub(crate) use aliased::Aliased;
pub use context::Context;
pub use envelope::{Claimed, Envelope, Filter};
pub use listen::{ConnectionRequest, Listener};
pub use packed::List;
pub use registered::Registered;
pub use request::{Failed, Request};
pub use rma::{Atomic, PutEntry, PutList, PutPart, RemoteWindow, Signal, Window, Word};
pub(crate) use rma::{Plan, put_order};
pub use scope::Scope;
pub use shared::{Pending, SharedWorker};
pub use stats::{Lane, RouteEntry, Stats, Traffic};
pub use stream::Stream;
pub use typed::Typed;
pub use worker::Worker;
