//! A port for a server that is told its port on the command line.

use std::net::TcpListener;

/// One that nothing listens on, below those that the kernel may give to a worker meanwhile.
pub fn free_port() -> Option<u16> {
    let mut ports = (0..100).map(|_| fastrand::u16(10_000..32_768));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
}
