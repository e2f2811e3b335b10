//! InfiniBand and RoCE v2.
//!
//! A context uses every working port by itself. [`ports`] shows what it would find.

#[cfg(not(feature = "rdma"))]
#[path = "absent.rs"]
mod verbs;
#[cfg(feature = "rdma")]
mod verbs;

pub(crate) mod atomics;
pub(crate) mod cache;
pub(crate) mod lender;
pub(crate) mod nic;
pub(crate) mod rail;
pub(crate) mod registry;

use std::net::IpAddr;

pub use registry::memlock_limit;
pub(crate) use verbs::Devices;

use crate::{
    config::Config,
    error::{Error, Result},
};

/// One port of an RDMA device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// From 1 up.
    pub number: u8,
    /// `InfiniBand` or `RoCE v2`.
    pub kind: &'static str,
    /// The GIDs by which peers may reach it, the preferred one first.
    pub addresses: Vec<IpAddr>,
    /// The link's rate, in bytes a second.
    pub speed: f64,
    /// The longest packet, in bytes.
    pub mtu: usize,
    /// The kernel emulates it, as Soft-RoCE does.
    pub software: bool,
    /// Why it is not a rail, and what would make it one.
    pub unused: Option<String>,
}

/// A context's registration cache, which keeps ordinary memory registered between messages.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// The most bytes that it holds. Zero if there is no cache.
    pub bound: usize,
    /// Why there is none, so that ordinary memory is registered for each message.
    pub unused: Option<String>,
    /// The registrations that it holds now.
    pub entries: usize,
    /// Their bytes.
    pub bytes: usize,
    /// How often an operation has found its memory registered.
    pub hits: u64,
    /// How often ordinary memory has been registered, whether or not it was then kept.
    pub misses: u64,
}

/// Every RDMA port of this machine, and for each that a context with `config` would not use, why.
///
/// # Errors
/// [`Error::System`] if there is no device at all. It says why, and how to get one.
pub fn ports(config: &Config) -> Result<Vec<Port>> {
    verbs::survey(config).map_err(Error::system("use RDMA"))
}
