//! One point of an experiment, and the words for it in flags and files.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Mover, Result, config, numa::Placement, route::Buffers};

/// All that is fixed for one measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[display("CPUs {},{} {placement} {mover} {pattern} {data} {}", cpus[0], cpus[1], size_name(*size))]
#[non_exhaustive]
pub struct Case {
    /// The CPUs of the two ranks. In a stream, the first sends.
    pub cpus: [usize; 2],
    /// Where the rings lie, and buffers of the heap.
    pub placement: Placement,
    /// Who chooses the mover.
    pub mover: Routing,
    /// Where messages are sent from and received.
    pub buffers: Buffers,
    /// Who sends when.
    pub pattern: Pattern,
    /// Whether the ranks use the bytes.
    pub data: Data,
    /// A message's length, in bytes.
    pub size: usize,
}

/// Who chooses the mover.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Routing {
    /// The route does, as in a job.
    Auto,
    /// This one carries every message, however short.
    #[strum(transparent)]
    Forced(Mover),
}

/// Who sends when.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Pattern {
    /// One rank sends many messages at once, as in `osu_bw`.
    Stream,
    /// Both do, as in `osu_bibw`. The rate is that of both directions together.
    Exchange,
    /// One message at a time, there and back, as in `osu_latency`. The time is for one way.
    PingPong,
}

/// Whether the ranks use the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Data {
    /// Nobody writes or reads them, so they stay in the caches, as in most benchmarks.
    Hot,
    /// The sender writes each message and the receiver checks it, as a program would. That is timed.
    Fresh,
}

impl Case {
    /// A stream of hot messages from the heap, by the route. Change its fields for any other case.
    pub fn new(cpus: [usize; 2], size: usize) -> Self {
        Self {
            cpus,
            placement: Placement::default(),
            mover: Routing::Auto,
            buffers: Buffers::Heap,
            pattern: Pattern::Stream,
            data: Data::Hot,
            size,
        }
    }

    pub(super) fn is_possible(&self) -> bool {
        self.mover != Routing::Forced(Mover::Mapped) || self.buffers == Buffers::Heap
    }

    /// A cell of the heat map.
    pub(super) fn latency(cpus: [usize; 2]) -> Self {
        Self { pattern: Pattern::PingPong, ..Self::new(cpus, 8) }
    }
}

/// A number of bytes, in the largest unit that keeps it exact: `64 KiB`.
#[doc(hidden)]
pub fn size_name(bytes: usize) -> String {
    let units = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(3) };
    format!("{} {}", bytes >> (10 * units), ["B", "KiB", "MiB", "GiB"][units])
}

/// The one of `all` that `text` names. Only letters count, so `PingPong` is `ping-pong`.
fn named<T: fmt::Display + Copy>(text: &str, all: &[T]) -> Result<T> {
    let letters = |text: &str| text.trim().replace(['-', '_'], "").to_lowercase();
    all.iter().copied().find(|it| letters(&it.to_string()) == letters(text)).ok_or_else(|| {
        let valid = Vec::from_iter(all.iter().map(T::to_string)).join(", ");
        Error::Setting(format!("{text:?} is not one of {valid}"))
    })
}

impl Routing {
    /// Each mover, and then the route.
    pub fn all() -> Vec<Self> {
        Mover::ALL.iter().copied().map(Self::Forced).chain([Self::Auto]).collect()
    }
}

/// Each type is parsed by its function, and stored as the word that it displays.
macro_rules! stored_as_words {
    ($($type:ty: $parse:expr,)*) => {$(
        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                $parse(text)
            }
        }

        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

stored_as_words! {
    Pattern: |text| named(text, &[Self::Stream, Self::Exchange, Self::PingPong]),
    Data: |text| named(text, &[Self::Hot, Self::Fresh]),
    Buffers: |text| named(text, &[Self::Heap, Self::Malloc]),
    Mover: |text| named(text, Self::ALL),
    Routing: |text| named(text, &Self::all()),
    Placement: |text| {
        let valid = "valid placements: receiver, sender, interleaved, node:N";
        config::placement(str::trim(text).as_ref()).map_err(|fault| Error::Setting(format!("{fault} ({valid})")))
    },
}
