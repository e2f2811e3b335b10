//! A thread's place in the machine, and the distance between two places.

use std::fmt;

/// The parts of the machine that a thread is confined to.
///
/// A field is `None` if it is unknown, or if the thread may run on several such parts. The numbers
/// mean the same in every process of a machine, whatever its cpuset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Place {
    /// The physical core, which hardware threads share.
    pub core: Option<u32>,
    /// The level 3 cache.
    pub l3: Option<u32>,
    /// The nearest NUMA node, by the kernel's number.
    pub node: Option<u32>,
    /// The processor package.
    pub socket: Option<u32>,
}

/// Where a peer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Site {
    /// In this machine, with a lane in shared memory.
    Local(Place),
    /// Its lane is a queue pair.
    Remote,
    /// Its lane is a TCP connection.
    Tcp,
}

/// The nearest thing that two places are known to share. As text, it says where two workers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
pub enum Distance {
    /// One physical core.
    #[strum(to_string = "on one core")]
    Core,
    /// A level 3 cache.
    #[strum(to_string = "within an L3 cache")]
    Cache,
    /// A NUMA node.
    #[strum(to_string = "within a NUMA node")]
    Node,
    /// A socket.
    #[strum(to_string = "within a socket")]
    Socket,
    /// Only the machine: they are on different sockets.
    #[strum(to_string = "across sockets")]
    Machine,
    /// One of them may run on any socket, or its place is unknown.
    #[strum(to_string = "unbound")]
    Unknown,
}

/// The parts that are known, as in `socket 1, node 3, L3 7, core 15`.
impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts =
            [("socket", self.socket), ("node", self.node), ("L3", self.l3), ("core", self.core)];
        let known = Vec::from_iter(
            parts.iter().filter_map(|(name, it)| Some(format!("{name} {}", (*it)?))),
        );
        f.pad(&if known.is_empty() { "no one socket".into() } else { known.join(", ") })
    }
}

impl Place {
    /// How far `other`, a place in the same machine, is from this one.
    pub fn distance(self, other: Self) -> Distance {
        let share = |part: fn(Self) -> Option<u32>| Some(part(self)? == part(other)?);
        match [share(|p| p.core), share(|p| p.l3), share(|p| p.node), share(|p| p.socket)] {
            [Some(true), ..] => Distance::Core,
            [_, Some(true), ..] => Distance::Cache,
            [_, _, Some(true), _] => Distance::Node,
            [.., Some(true)] => Distance::Socket,
            [.., Some(false)] => Distance::Machine,
            [.., None] => Distance::Unknown,
        }
    }
}
