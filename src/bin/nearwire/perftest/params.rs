//! What the two sides of a test must agree on.

use std::ops::Range;

use clap::ValueEnum;

use self::{Call::*, Shape::*};
use super::{flags::Flags, fresh::Spot, launch::Launch};

/// Each test's name, what it calls and how, and its description.
pub const TESTS: [(&str, Call, Shape, &str); 21] = [
    ("tag_lat", Tag, PingPong, "tag match latency"),
    ("tag_bw", Tag, Windowed, "tag match bandwidth"),
    ("tag_sync_lat", SyncTag, PingPong, "tag sync match latency"),
    ("tag_sync_bw", SyncTag, Windowed, "tag sync match bandwidth"),
    ("ucp_put_lat", Put, PingPong, "put latency"),
    ("ucp_put_bw", Put, Windowed, "put bandwidth"),
    ("ucp_put_single_lat", PutSingle, PingPong, "put single latency"),
    ("ucp_put_single_bw", PutSingle, Windowed, "put single bandwidth"),
    ("ucp_put_multi_lat", PutMulti, PingPong, "put multi latency"),
    ("ucp_put_multi_bw", PutMulti, Windowed, "put multi bandwidth"),
    ("ucp_put_partial_lat", PutPartial, PingPong, "put partial latency"),
    ("ucp_put_partial_bw", PutPartial, Windowed, "put partial bandwidth"),
    ("ucp_get", Get, Fetching, "get latency / bandwidth / message rate"),
    ("ucp_add", Add, Serial, "atomic add bandwidth / message rate"),
    ("ucp_fadd", FetchAdd, Fetching, "atomic fetch-and-add latency / bandwidth / rate"),
    ("ucp_swap", Swap, Fetching, "atomic swap latency / bandwidth / rate"),
    ("ucp_cswap", CompareSwap, Fetching, "atomic compare-and-swap latency / bandwidth / rate"),
    ("stream_bw", Stream, Serial, "stream bandwidth"),
    ("stream_lat", Stream, PingPong, "stream latency"),
    ("ucp_am_lat", Active, PingPong, "am latency"),
    ("ucp_am_bw", Active, Windowed, "am bandwidth / message rate"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Receives in a one-way test, and sends first in a ping-pong.
    Server,
    Client,
    /// Both at once.
    Loopback,
}

/// The function of the library that a test times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Tag,
    SyncTag,
    Active,
    Stream,
    Put,
    Get,
    Add,
    FetchAdd,
    Swap,
    CompareSwap,
    PutSingle,
    PutMulti,
    PutPartial,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    PingPong,
    /// One way, with many in flight.
    Windowed,
    /// One way, and each waits for its answer.
    Fetching,
    /// One way, one at a time.
    Serial,
}

impl Call {
    pub fn is_atomic(self) -> bool {
        matches!(self, Add | FetchAdd | Swap | CompareSwap)
    }

    pub fn is_list(self) -> bool {
        matches!(self, PutSingle | PutMulti | PutPartial)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Buffers {
    /// The library's shared heap
    Heap,
    /// Ordinary memory
    Malloc,
}

/// One test: its flags, and what follows from them.
#[derive(Clone)]
pub struct Params {
    pub flags: Flags,
    /// The flags as text, for the server.
    pub words: String,
    pub call: Call,
    pub shape: Shape,
    pub description: &'static str,
    pub size: usize,
    /// The most sends, and the most receives, that are in flight. At least 1.
    pub window: usize,
    /// Set if either side's buffer is a list, or the test puts several entries.
    pub lists: Option<Lists>,
    /// Of the host.
    pub threads: usize,
    /// Set if it runs as a GPU kernel.
    pub launch: Option<Launch>,
    /// Wait in the kernel, and never spin.
    pub sleep: bool,
    /// Take the shared handle's lock for each iteration.
    pub locked: bool,
    /// Tags and streams: read each message where it arrived.
    pub in_place: bool,
    /// One from each batch file. This field and those after it are not sent to the server.
    pub names: Vec<String>,
    pub percentile: f64,
    pub corrupt: Option<Spot>,
}

/// Where a message's parts lie in the sender's buffer, and in the receiver's.
pub type Lists = [Vec<Range<usize>>; 2];

impl Params {
    pub fn is_ping_pong(&self) -> bool {
        self.shape == PingPong
    }

    /// The length of the longer buffer, with the gaps between its parts.
    pub fn extent(&self) -> usize {
        self.lists.iter().flatten().flatten().map(|part| part.end).fold(self.size, usize::max)
    }
}
