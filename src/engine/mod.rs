//! The core: post, poll, cancel, close and wait, on raw memory. Every front end translates to it.
//!
//! A front end holds a [`Core`], and enters it for each call. A message goes from `post` into a lane,
//! and comes out of it in `poll`, which hands it to the protocol. The core never runs a handler: it
//! hands active messages out, and the front end runs them with the core free.
//!
//! ```text
//! handle                        the owner's way in, and the hand-over to another thread
//! service stand_in              that thread, and what it does
//! post poll wait arm close ...  the calls, on `Engine`
//! tasks                         operations of many steps, which are made of those calls
//! rendezvous  active  rma       the parts; each owns its state, and knows no other
//! base                          what they all work with: requests, peers, protocol and transport
//! ```

mod active;
mod arm;
mod backoff;
mod base;
mod batch;
mod biased;
mod buffer;
mod close;
mod collect;
mod deferred;
mod dispatch;
mod endpoints;
mod flush;
mod glance;
mod groups;
mod handle;
mod in_place;
mod inspect;
mod lending;
mod listen;
mod memory;
mod one_sided;
mod parts;
mod peers;
mod poll;
mod post;
mod queues;
mod reclaim;
mod records;
mod refusal;
mod rendezvous;
mod request_id;
mod requests;
mod returned;
pub(crate) mod rma;
mod service;
mod stalls;
mod stand_in;
mod strangers;
mod tasks;
mod wait;
mod watch;

pub(crate) use active::{ActiveEvent, InLane, Landed, Outbound, Room};
pub(crate) use backoff::Backoff;
pub(crate) use batch::Batch;
pub(crate) use buffer::Allocator;
pub use buffer::Buffer;
pub(crate) use deferred::{Deferred, Kept};
pub(crate) use groups::Ending;
pub(crate) use handle::Core;
pub(crate) use in_place::{Found, InPlace};
pub(crate) use inspect::Account;
pub(crate) use memory::{Memory, RawSlice};
pub use memory::{Pack, Unpack};
pub(crate) use parts::{Engine, status_for};
pub(crate) use post::Posted;
pub(crate) use queues::Cue;
pub(crate) use records::Manner;
pub(crate) use refusal::Refusal;
pub(crate) use requests::{RequestId, Token};
pub(crate) use service::Registration;
pub(crate) use tasks::Turn;
pub(crate) use wait::Wait;
