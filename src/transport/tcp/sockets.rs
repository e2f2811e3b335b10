//! The interface between the TCP lane and its sockets. The kernel's and the simulator's both stand behind it.

use std::{
    fmt::Debug,
    io::{self, IoSlice},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::descriptor::Descriptor;
use crate::secret;

/// A non-blocking socket. Its number is used again once it is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Socket(pub(crate) u32);

/// What makes a socket ready, besides its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interest {
    Nothing,
    Bytes,
    BytesOrRoom,
}

pub(crate) trait Sockets: Debug + Send {
    fn now(&self) -> Duration;
    fn random(&mut self) -> io::Result<[u8; secret::LEN]>;
    /// How many descriptors the process may have.
    fn limit(&self) -> usize;

    /// The next connection, and where it is from. If there is no descriptor for it, the caller is told
    /// `apology`, and this fails.
    fn accept(&mut self, listener: Socket, apology: &[u8]) -> io::Result<(Socket, SocketAddr)>;
    /// Starts to connect. A failure shows when the socket is read.
    fn connect(&mut self, to: SocketAddr) -> io::Result<Socket>;
    fn is_connected(&self, socket: Socket) -> bool;
    fn near_end(&self, socket: Socket) -> Option<SocketAddr>;
    /// The handshake is over, so from now on the socket calls the service only when it is [armed](Self::arm).
    fn establish(&mut self, socket: Socket, is_neighbour: &dyn Fn(IpAddr) -> bool);
    /// With `reset`, unsent bytes are dropped, and neither end lingers in `TIME_WAIT`.
    fn close(&mut self, socket: Socket, reset: bool);

    fn read(&mut self, socket: Socket, room: &mut [u8]) -> io::Result<usize>;
    fn write(&mut self, socket: Socket, pieces: &[IoSlice<'_>]) -> io::Result<usize>;
    /// Turns Nagle's algorithm on, or turns it off and sends what it has held back.
    fn coalesce(&mut self, _: Socket, _on: bool) {}
    /// Sends the acknowledgement that the kernel may be delaying.
    fn acknowledge_now(&mut self, _: Socket) {}
    /// Whether the peer's kernel has all that was written.
    fn is_delivered(&self, socket: Socket) -> bool;

    fn set_interest(&mut self, socket: Socket, interest: Interest);
    /// Some of the sockets that are ready, and whether there may be more.
    fn ready(&mut self) -> (Vec<Socket>, bool);
    /// Has the next socket that is ready call the service.
    fn arm(&mut self) {}

    // The rest is for listeners, whose sockets pass between threads.

    /// Listens at the first of `places` that works, and says where that is.
    fn listen(&mut self, _places: &[SocketAddr]) -> io::Result<(Socket, SocketAddr)> {
        Err(io::Error::other(
            "the simulator has no listeners; its ranks have each other's endpoints",
        ))
    }
    fn share(&self, _: Socket) -> Option<Arc<Descriptor>> {
        None
    }
    /// Gives up a socket that has been shared, and leaves it open.
    fn forget(&mut self, _: Socket) {}
    fn adopt(&mut self, _: Arc<Descriptor>) -> io::Result<Socket> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// How long the kernel lets a connection go unanswered, as part of the whole `timeout`. The rest is for making
/// it again, perhaps by another interface.
pub(crate) fn silence_limit(timeout: Duration) -> Duration {
    timeout / 4
}
