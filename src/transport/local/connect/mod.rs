//! Connecting to local peers over Unix sockets, and detecting their disconnection.

mod accept;
mod receive;
mod token;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use memmap2::MmapRaw;
use rustix::{
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};
use token::Token;

use super::{
    Local, RING_BYTES,
    listener::{self, Listener},
};
use crate::{
    address::Address,
    config::Config,
    error::{Error, Loss, Result, explain},
    mover::Mover,
    numa::Place,
    protocol::PeerId,
    shm::{
        cma::Guard,
        handshake::{Greeting, Message},
        lane::CloseReason,
        link::Link,
        poller::{Poller, Watched},
        ring::{self, Consumer},
        socket::Socket,
        xpmem,
    },
    transport::Event,
};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "there are few, and not for long")]
pub(super) enum Handshake {
    /// `connect` or sending `Hello` would have blocked, and is to be retried.
    Redial,
    /// We wait for `Welcome`. The listener's process is watched, where its pid can be seen.
    Dialled { socket: Socket, inbound: Consumer, _process: Option<Watched> },
    /// We wait for `Ready`, once there has been room to send `Welcome` with the `unsent` ring.
    Accepted { link: Link, place: Place, unsent: Option<OwnedFd> },
}

impl Local {
    /// Has a sleep end when `alarm` is readable.
    pub(crate) fn wake_on(&mut self, alarm: OwnedFd) -> io::Result<()> {
        self.alarms.push(self.poller.watch_urgent(alarm, Token::Alarm.pack())?);
        Ok(())
    }

    pub(super) fn give_up(&mut self, peer: PeerId, reason: CloseReason) {
        // The peer's side may be open already, and it takes an end with no close reason for a
        // crash.
        if let Some(Handshake::Accepted { link, .. }) = self.handshakes.remove(&peer) {
            link.lane.leave(reason);
        }
        self.settled.insert(peer);
    }

    /// Deals with what the poller found, and retries what had to wait.
    pub(super) fn handle(&mut self, ready: Vec<u64>) {
        for token in ready.into_iter().map(Token::unpack) {
            match token {
                Token::Listener => self.accept(),
                Token::Unidentified(number) => self.receive_hello(number),
                Token::Socket(peer) => self.receive(peer, false),
                Token::Exit(peer) => self.receive(peer, true),
                Token::Alarm => {}
            }
        }
        for (peer, handshake) in
            self.handshakes.extract_if(|_, step| step.needs_retry()).collect::<Vec<_>>()
        {
            self.advance(peer, handshake);
        }
        if self.spare.is_none() {
            self.spare = self.doorbell.try_clone().ok();
        }
    }

    /// Sends the greeting that `handshake` owes, if it can, and keeps the handshake.
    pub(super) fn advance(&mut self, peer: PeerId, handshake: Handshake) {
        let next = match handshake {
            Handshake::Redial => self.connect(peer),
            Handshake::Accepted { link, place, unsent: Some(ring) } => self
                .send_greeting(Message::Welcome, peer, link.socket(), &ring)
                .map_err(|error| self.refuse(link.socket(), &error))
                .map(|sent| Handshake::Accepted { link, place, unsent: (!sent).then_some(ring) }),
            waiting => Ok(waiting),
        };
        match next {
            Ok(handshake) => _ = self.handshakes.insert(peer, handshake),
            Err(loss) => self.lose(peer, loss),
        }
    }

    fn connect(&mut self, peer: PeerId) -> Result<Handshake, Loss> {
        let address = self.roster.address(peer);
        let local = |error: io::Error| Loss::Refused(explain(&error).into());
        let mut elsewhere = |why: &str| {
            self.elsewhere.insert(peer);
            Err(Loss::Unreachable(why.into()))
        };
        if address.host == Address::NO_HOST || self.machine.host == Address::NO_HOST {
            return elsewhere("it is remote");
        }
        let socket = match listener::dial(address, self.machine.config.socket_dir.as_deref()) {
            Ok(Some(socket)) => {
                Socket(self.poller.watch_urgent(socket, Token::Socket(peer).pack()).map_err(local)?)
            }
            Ok(None) => return Ok(Handshake::Redial),
            Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => {
                return Err(local(error));
            }
            Err(_) if address.host != self.machine.host => return elsewhere("it is remote"),
            Err(_) => {
                let cure = "its worker has gone, or is in another network namespace; \
                            for containers, set NEARWIRE_SOCKET_DIR to a directory that they share";
                return elsewhere(cure);
            }
        };
        if let Err(error) = socket.peer_pid() {
            return elsewhere(&error.to_string());
        }
        let hello = || -> io::Result<_> {
            let process = match Pid::from_raw(socket.peer_pid()?)
                .map(|pid| pidfd_open(pid, PidfdFlags::empty()))
            {
                Some(Ok(pidfd)) => Some(self.poller.watch(pidfd, Token::Exit(peer).pack())?),
                Some(Err(Errno::SRCH)) => return Err(io::Error::other("its process has ended")),
                _ => None,
            };
            let (ring, inbound) = self.make_ring(Place::default())?;
            Ok(self
                .send_greeting(Message::Hello, peer, &socket, &ring)?
                .then_some((inbound, process)))
        };
        Ok(match hello().map_err(|error| self.refuse(&socket, &error))? {
            Some((inbound, _process)) => Handshake::Dialled { socket, inbound, _process },
            None => Handshake::Redial,
        })
    }

    fn lose(&mut self, peer: PeerId, loss: Loss) {
        self.give_up(peer, CloseReason::Failed);
        self.events.push_back(Event::Lost(peer, loss));
    }

    /// Logs a local failure, and sends it to the peer.
    fn refuse(&self, socket: &Socket, error: &io::Error) -> Loss {
        let why = explain(error);
        self.machine.config.log.warn(format_args!("a connection failed: {why}"));
        // The peer may no longer listen.
        let _ = socket.send(&Message::Refusal(why.clone()), &[]);
        Loss::Refused(why.into())
    }

    /// The place of a `sender` that we dial is not known until it answers.
    fn make_ring(&self, sender: Place) -> io::Result<(OwnedFd, Consumer)> {
        let file = ring::create(RING_BYTES)?;
        // Attaching touches the first page, so the NUMA policy is set first, through a temporary
        // mapping.
        self.place_ring(&MmapRaw::map_raw(&file)?, sender);
        let inbound = Consumer::attach_private(file.as_fd())?;
        Ok((file, inbound))
    }

    fn place_ring(&self, ring: &MmapRaw, sender: Place) {
        let placer = &self.machine.placer;
        placer.place(ring, placer.policy.home(sender, self.place));
    }

    fn send_greeting(
        &self,
        kind: fn(Greeting) -> Message,
        peer: PeerId,
        socket: &Socket,
        ring: &OwnedFd,
    ) -> io::Result<bool> {
        let exposed = self.machine.config.movers.contains(Mover::Xpmem).then(xpmem::expose);
        let to = self.roster.address(peer).worker;
        let callee = self.roster.their_number(peer).filter(|_| self.roster.find(to) != Some(peer));
        let greeting = Greeting {
            from: self.roster.own().worker,
            to,
            number: peer.0,
            lane: peer.index() as u32,
            callee: callee.unwrap_or(PeerId::OWN).0,
            // A failure is reported when a message first needs the mover.
            xpmem: exposed.and_then(Result::ok).unwrap_or(0),
            guard: Guard {
                address: (&raw const *self.guard).expose_provenance() as u64,
                value: *self.guard,
            },
            place: self.place,
        };
        let mut files = vec![ring.as_fd(), self.doorbell.as_fd(), self.machine.heap.file()];
        files.extend(self.pidfd.as_ref().map(AsFd::as_fd));
        socket.send(&kind(greeting), &files)
    }
}

const OUT_OF_TURN: &str = "a handshake message came out of turn";

impl Handshake {
    /// Whether it waits for room in the kernel, which no descriptor will announce.
    pub(super) fn needs_retry(&self) -> bool {
        matches!(self, Self::Redial | Self::Accepted { unsent: Some(_), .. })
    }
}

/// Listens on the abstract socket, and in the socket directory if there is one.
pub(super) fn listen(own: &Address, config: &Config, poller: &Poller) -> Result<Vec<Listener>> {
    let listen = |directory| Listener::bind(own, directory, poller, Token::Listener.pack());
    let mut listeners = vec![listen(None).map_err(Error::system("listen for peers"))?];
    if let Some(directory) = &config.socket_dir {
        listeners.push(listen(Some(directory)).map_err(|error| {
            let (directory, error) = (directory.display(), explain(&error));
            Error::Setting(format!("NEARWIRE_SOCKET_DIR: cannot listen in {directory}: {error}"))
        })?);
    }
    Ok(listeners)
}
