//! Where threads run and where memory lies.
//!
//! CPUs and NUMA nodes carry the kernel's numbers, as in `taskset` and `numactl`.
//!
//! ```
//! use nearwire::numa::{self, Distance, Topology};
//!
//! numa::pin(&numa::allowed_cpus()[..1])?;
//! let here = Topology::discover()?.here();
//! assert_eq!(here.distance(here), Distance::Core);
//! # Ok::<(), nearwire::Error>(())
//! ```

mod affinity;
mod described;
mod hca;
mod memory;
mod place;
mod sysfs;
mod topology;

pub use affinity::{allowed_cpus, pin};
pub use hca::Hca;
pub use memory::Placement;
pub(crate) use memory::{Home, Placer};
pub(crate) use place::Site;
pub use place::{Distance, Place};
pub use topology::Topology;
