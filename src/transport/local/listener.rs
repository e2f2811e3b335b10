//! The Unix sockets on which a worker listens for local peers.
//!
//! An abstract socket leaves nothing behind, but reaches only one network namespace. So a worker may
//! also listen in a directory. Its file there is removed when it closes, or, if it is killed, by the
//! next worker that uses the directory.

use std::{
    fs, io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use rustix::{
    io::Errno,
    net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::{
    address::Address,
    shm::poller::{Poller, Watched},
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Keeps machines that share a directory from sweeping away each other's sockets.
fn host_prefix(owner: &Address) -> String {
    format!("nearwire-{:08x}-", owner.host >> 32)
}

fn path(owner: &Address, directory: &Path) -> PathBuf {
    directory.join(format!("{}{:016x}", host_prefix(owner), owner.worker))
}

fn socket_address(owner: &Address, directory: Option<&Path>) -> io::Result<SocketAddrUnix> {
    let Some(directory) = directory else {
        let name = format!("nearwire-{:016x}", owner.worker);
        return Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?);
    };
    SocketAddrUnix::new(path(owner, directory))
        .map_err(|_| io::Error::other("its path is too long for a socket; use at most 72 bytes"))
}

/// Connects at once, or gives `None` if the listener has too many waiting.
pub(super) fn dial(owner: &Address, directory: Option<&Path>) -> io::Result<Option<OwnedFd>> {
    let socket = open(SocketType::SEQPACKET)?;
    match net::connect(&socket, &socket_address(owner, directory)?) {
        Ok(()) => Ok(Some(socket)),
        Err(Errno::AGAIN) => Ok(None),
        Err(Errno::NOENT) if directory.is_some() => dial(owner, None),
        Err(error) => Err(error.into()),
    }
}

#[derive(Debug)]
pub(super) struct Listener {
    socket: Watched,
    own: Address,
    directory: Option<PathBuf>,
}

impl Listener {
    pub(super) fn bind(
        own: &Address,
        directory: Option<&Path>,
        poller: &Poller,
        token: u64,
    ) -> io::Result<Self> {
        let address = socket_address(own, directory)?;
        if let Some(directory) = directory {
            fs::create_dir_all(directory)?;
            sweep(directory, own);
        }
        let socket = poller.watch_urgent(open(SocketType::SEQPACKET)?, token)?;
        net::bind(&socket, &address)?;
        let listener = Self { socket, own: own.clone(), directory: directory.map(Path::to_owned) };
        net::listen(&listener.socket, i32::MAX)?;
        Ok(listener)
    }

    pub(super) fn accept(&self) -> Result<OwnedFd, Errno> {
        net::accept_with(&self.socket, FLAGS)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.socket.is_inherited() {
            return;
        }
        // A forked child may hold the socket open, so turn callers away explicitly.
        let _ = net::shutdown(&self.socket, Shutdown::Both);
        while self.accept().is_ok() {}
        if let Some(directory) = &self.directory {
            let _ = fs::remove_file(path(&self.own, directory));
            sweep(directory, &self.own);
        }
    }
}

fn open(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?)
}

/// Removes the sockets of this machine's dead workers, as far as it can.
fn sweep(directory: &Path, own: &Address) {
    let (Ok(entries), Ok(probe)) = (fs::read_dir(directory), open(SocketType::DGRAM)) else {
        return;
    };
    let prefix = host_prefix(own);
    for entry in
        entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
    {
        // A live socket gives EPROTOTYPE instead, and its owner is not disturbed.
        if SocketAddrUnix::new(entry.path()).and_then(|to| net::connect(&probe, &to))
            == Err(Errno::CONNREFUSED)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
