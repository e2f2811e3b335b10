//! Tells `nearwire exec` that its program uses nearwire. Otherwise that warns the user.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::Once,
};

/// For a worker that has come to know a peer.
pub(crate) fn note() {
    static NOTED: Once = Once::new();
    // The watcher ends at the first word, so a failure mostly means that it knows.
    NOTED.call_once(|| _ = tell());
}

fn tell() -> Option<usize> {
    let watcher = SocketAddr::from_abstract_name(env::var("_NEARWIRE_WATCHER").ok()?).ok()?;
    let socket = UnixDatagram::unbound().ok()?;
    socket.set_nonblocking(true).ok()?;
    socket.send_to_addr(b"!", &watcher).ok()
}
