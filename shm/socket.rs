//! A connection to a local peer, which carries handshake messages and descriptors.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, Shutdown, recvmsg, sendmsg, shutdown,
    },
    process::{Pid, PidfdFlags, pidfd_open},
};

use super::{
    handshake::{MAX_LEN, Message},
    lane::Alarm,
    poller::Watched,
};

const MAX_FILES: usize = 4;

#[derive(Debug)]
pub(crate) enum Received {
    Nothing,
    /// With its descriptors, or the reason why they did not all arrive.
    Message(Message, io::Result<Vec<OwnedFd>>),
    Garbage(&'static str),
    End,
}

#[derive(Debug)]
pub(crate) struct Socket(pub(crate) Watched);

impl Socket {
    /// False if the kernel has no room just now, for the message or for its descriptors.
    pub(crate) fn send(&self, message: &Message, files: &[BorrowedFd<'_>]) -> io::Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(files));
        }
        let bytes = message.encode();
        match sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL) {
            // A peer that has gone is noticed by `receive`, which also gets its `Refusal`.
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
            Err(Errno::AGAIN | Errno::TOOMANYREFS) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    pub(crate) fn receive(&self) -> Received {
        let mut bytes = [0; MAX_LEN];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let got = loop {
            let into = &mut [IoSliceMut::new(&mut bytes)];
            match recvmsg(&self.0, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(got) if got.bytes != 0 => break got,
                Err(Errno::AGAIN) => return Received::Nothing,
                // A reset is reported once, ahead of messages that are still queued.
                Err(Errno::CONNRESET | Errno::INTR) => {}
                Ok(_) | Err(_) => return Received::End,
            }
        };
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                files.extend(rights);
            }
        }
        let files = if got.flags.contains(ReturnFlags::CTRUNC) {
            Err(Errno::MFILE.into())
        } else {
            Ok(files)
        };
        Message::decode(&bytes[..got.bytes])
            .map_or_else(Received::Garbage, |message| Received::Message(message, files))
    }

    /// The peer's pid in our namespace, or zero. An error unless it runs as our user.
    pub(crate) fn peer_pid(&self) -> io::Result<libc::pid_t> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (fd, out) = (self.0.as_fd().as_raw_fd(), (&raw mut peer).cast());
        // Not through rustix, whose pid type cannot be zero.
        // SAFETY: the kernel writes at most `len` bytes to `peer`.
        if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } != 0
        {
            return Err(io::Error::last_os_error());
        }
        let ours = rustix::process::geteuid().as_raw();
        if peer.uid != ours {
            let cure = format!(
                "the two sides run as users {ours} and {}; run a job as one user",
                peer.uid
            );
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, cure));
        }
        Ok(peer.pid)
    }

    /// Whether the peer's process can be seen to have ended. A forked child of it may still hold the socket.
    pub(crate) fn has_lost_peer(&self) -> bool {
        let pid = self.peer_pid().ok().and_then(Pid::from_raw);
        pid.is_some_and(|pid| match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(process) => {
                poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default()))
                    == Ok(1)
            }
            Err(error) => error == Errno::SRCH,
        })
    }

    /// Gives the peer EOF, even if a forked child of ours holds the socket open.
    pub(crate) fn finish(&self) {
        // It fails only if the peer has gone.
        let _ = shutdown(&self.0, Shutdown::Write);
    }
}

impl Alarm for Socket {
    fn wake(&self) {
        // With no room, earlier wake-ups are still waiting to be read.
        let _ = self.send(&Message::Wake, &[]);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if !self.0.is_inherited() {
            self.finish();
        }
    }
}
