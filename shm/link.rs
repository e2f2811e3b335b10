//! All that a worker holds of one local peer.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use super::{
    cma::Cma,
    doorbell::Doorbell,
    fence::Fences,
    handshake::Greeting,
    heap::HeapView,
    lane::{DoorbellHandle, Lane},
    poller::{Poller, Watched},
    ring::{Consumer, Producer},
    socket::Socket,
    xpmem,
};

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) lane: Lane<Socket>,
    pub(crate) heap: HeapView,
    pub(crate) cma: Cma,
    pub(crate) xpmem: xpmem::View,
    /// The peer's pidfd, where its kernel allows one. Its socket may outlive it in a forked child.
    process: Option<Watched>,
}

impl Link {
    /// Maps the peer's `files`, and has `poller` report `exit_token` when its process ends. Returns
    /// the function that completes the link. Until then the caller keeps the socket, to refuse on.
    pub(crate) fn attach(
        greeting: &Greeting,
        files: Vec<OwnedFd>,
        socket: &Socket,
        poller: &Poller,
        exit_token: u64,
    ) -> io::Result<impl FnOnce(Consumer, Socket, Fences) -> Self + use<>> {
        let cma = Cma::new(socket.peer_pid()?, greeting.guard);
        let mut files = files.into_iter();
        let mut next =
            || files.next().ok_or_else(|| io::Error::other("the greeting lacks a descriptor"));
        let outbound = Producer::attach_private(next()?.as_fd())?;
        let doorbell = Doorbell::attach(next()?.as_fd())?;
        let heap = HeapView::attach(next()?.as_fd())?;
        let process = next().ok().map(|pidfd| poller.watch(pidfd, exit_token)).transpose()?;
        let (lane, xpmem) = (greeting.lane as usize, xpmem::View::new(greeting.xpmem));
        Ok(move |inbound, alarm, fences| {
            let doorbell = DoorbellHandle { doorbell, lane, alarm };
            Self { lane: Lane { outbound, inbound, doorbell, fences }, heap, cma, xpmem, process }
        })
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.lane.doorbell.alarm
    }

    /// Removes the peer's socket and pidfd from epoll, once its disconnection has been handled.
    pub(crate) fn unwatch(&mut self) {
        self.socket().0.unwatch();
        self.process = None;
    }
}
