//! The library's `shm`: shipped files over stand-ins for memory, fences and the socket.

#[path = "../../../shm/boards.rs"]
pub(crate) mod boards;
#[path = "../../../shm/claim.rs"]
pub(crate) mod claim;
#[path = "../../../shm/copy.rs"]
pub(crate) mod copy;
#[path = "../../../shm/doorbell.rs"]
pub(crate) mod doorbell;
#[path = "../../../shm/lane.rs"]
pub(crate) mod lane;
#[path = "../../../shm/racy.rs"]
pub(crate) mod racy;
#[path = "../../../shm/ring/mod.rs"]
pub(crate) mod ring;

pub(crate) mod fence;
pub(crate) mod link;
pub(crate) mod segment;

pub(crate) const LINE: usize = 64;
pub(crate) const FIRST_MARK: usize = ring::FRAMES;
