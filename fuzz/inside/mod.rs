//! The bodies of the fuzz targets that need private code. The library mounts this folder only under
//! `cfg(fuzzing)`. Each function panics if its input breaks an invariant.

mod datagrams;
mod frames;
mod handshake;
mod input;
mod one_sided;
mod protocol;
mod ring;
mod tcp;

pub use datagrams::datagrams;
pub use frames::frames;
pub use handshake::handshake;
pub use input::Input;
pub use one_sided::one_sided;
pub use protocol::protocol;
pub use ring::ring;
pub use tcp::tcp;
