//! Puts issued by GPU threads: the host's half. The kernels' half is [`HEADER`].
//!
//! This code is compiled, and tested on CPU threads against a stand-in for the driver. It has not
//! run on a GPU.
//!
//! The driver and NVRTC are loaded when they are first needed, and their absence is an
//! [`Error::Cuda`](crate::Error::Cuda). Everything lives in a device's primary context, so
//! addresses and lists also serve kernels that the CUDA runtime launches.
#![allow(unsafe_code)]

mod compile;
mod gpu;
mod ipc;
mod kernel;
mod list;
mod memory;
mod nvml;
mod pinned;

pub use compile::{Compiled, HEADER, compile};
pub use gpu::Gpu;
pub use ipc::GpuKey;
pub use kernel::Kernel;
pub use list::GpuList;
pub use memory::{GpuMemory, Span};
pub use pinned::Pinned;

#[cfg(doctest)]
#[doc = include_str!("../../docs/gpu.md")]
struct Manual;
