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
    poller::Poller,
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
}

/// A peer's files, mapped. It is a link once the peer has ours.
#[derive(Debug)]
pub(crate) struct Attached {
    outbound: Producer,
    doorbell: Doorbell,
    heap: HeapView,
    cma: Cma,
    pub(crate) greeting: Greeting,
}

impl Attached {
    /// Also has `poller` report `exit_token` if the peer's process ends and leaves its socket open in a forked child.
    /// That child then has the peer's pidfd too, so we need not keep it.
    pub(crate) fn new(
        greeting: Greeting,
        files: Vec<OwnedFd>,
        socket: &Socket,
        poller: &Poller,
        exit_token: u64,
    ) -> io::Result<Self> {
        let cma = Cma::new(socket.peer_pid()?, greeting.guard);
        let mut files = files.into_iter();
        let mut next =
            || files.next().ok_or_else(|| io::Error::other("the greeting lacks a descriptor"));
        let outbound = Producer::attach_private(next()?.as_fd())?;
        let doorbell = Doorbell::attach(next()?.as_fd())?;
        let heap = HeapView::attach(next()?.as_fd())?;
        // An old kernel has none.
        next().into_iter().try_for_each(|pidfd| poller.watch_once(pidfd, exit_token))?;
        Ok(Self { outbound, doorbell, heap, cma, greeting })
    }

    pub(crate) fn into_link(self, inbound: Consumer, alarm: Socket, fences: Fences) -> Link {
        let Self { outbound, doorbell, heap, cma, greeting } = self;
        let doorbell = DoorbellHandle { doorbell, lane: greeting.lane as usize, alarm };
        let xpmem = xpmem::View::new(greeting.xpmem);
        Link { lane: Lane { outbound, inbound, doorbell, fences }, heap, cma, xpmem }
    }
}

impl Link {
    pub(crate) fn socket(&self) -> &Socket {
        &self.lane.doorbell.alarm
    }

    /// Removes the peer's socket from epoll, once its disconnection has been handled.
    pub(crate) fn unwatch(&mut self) {
        self.socket().0.unwatch();
    }
}
