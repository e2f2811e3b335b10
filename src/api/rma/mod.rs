//! One-sided operations: windows, their keys, and access to them.

mod access;
mod atomic;
mod list;
mod started;
mod window;

pub use access::RemoteWindow;
pub(crate) use access::put_order;
pub use atomic::{Atomic, Signal, Word};
pub(crate) use list::Plan;
pub use list::{PutEntry, PutList, PutPart};
pub use window::Window;
