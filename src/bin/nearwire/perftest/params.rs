//! What the two sides of a test must agree on.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Test {
    /// Ping-pong of tagged messages
    TagLat,
    /// A one-way stream of tagged messages
    TagBw,
}

impl Test {
    pub fn is_ping_pong(self) -> bool {
        self == Self::TagLat
    }

    pub fn default_window(self) -> usize {
        if self.is_ping_pong() { 1 } else { 32 }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::TagLat => "tag match latency",
            Self::TagBw => "tag match bandwidth",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Buffers {
    /// The library's shared heap
    Heap,
    /// Ordinary memory
    Malloc,
}

/// The shape of a test's traffic.
#[derive(Clone, Copy, Debug)]
pub struct Params {
    pub test: Test,
    pub size: usize,
    /// The most sends, and the most receives, that are in flight. At least 1.
    pub window: usize,
    pub buffers: Buffers,
    pub fresh: bool,
}

impl Params {
    /// How many buffers a side needs for its sends, and how many for its receives.
    pub fn buffer_count(&self) -> usize {
        if self.fresh { self.window } else { 1 }
    }
}

/// A test and how long to run it.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub params: Params,
    pub iterations: u64,
    pub warm_up: u64,
}
