//! Connecting to local peers over Unix sockets, and detecting their disconnection.

mod accept;
mod receive;
mod token;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use memmap2::MmapRaw;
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
        alarm,
        cma::Guard,
        handshake::{Greeting, Message},
        lane::CloseReason,
        link::{Attached, Link},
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
    /// We wait for `Welcome`.
    Dialled {
        socket: Socket,
    },
    /// We owe `Welcome`, or `Ready`, for which the kernel has had no room.
    Called {
        socket: Socket,
        greeting: Greeting,
    },
    Welcomed {
        socket: Socket,
        peer: Attached,
    },
    /// We have sent `Ready`, and wait for the listener's.
    Readied {
        link: Link,
        place: Place,
    },
    /// We wait for the dialler's.
    Accepted {
        socket: Socket,
        greeting: Greeting,
        inbound: Consumer,
    },
}

impl Local {
    /// Has a sleep end when `alarm` is readable.
    pub(crate) fn wake_on(&mut self, alarm: OwnedFd) -> io::Result<()> {
        self.alarms.push(self.poller.watch_urgent(alarm, Token::Alarm.pack())?);
        Ok(())
    }

    pub(super) fn give_up(&mut self, peer: PeerId, reason: CloseReason) {
        // The peer's side may be open already, and it takes an end with no reason for a crash.
        if let Some(Handshake::Readied { link, .. }) = self.handshakes.remove(&peer) {
            link.lane.leave(reason);
        }
        self.settled.insert(peer);
    }

    /// Deals with what the poller found.
    pub(super) fn handle(&mut self, ready: Vec<u64>) {
        for token in ready.into_iter().map(Token::unpack) {
            match token {
                Token::Listener => self.accept(),
                Token::Unidentified(number) => self.receive_hello(number),
                Token::Socket(peer) => self.receive(peer, false),
                Token::Exit(key) => self.on_exit(key),
                Token::Timer => self.do_chores(),
                Token::Alarm => {}
            }
        }
        if self.spare.is_none() {
            self.spare = self.doorbell.try_clone().ok();
        }
    }

    /// Tries again what the kernel had no room for.
    pub(super) fn retry_handshakes(&mut self) {
        let waiting = self.handshakes.iter().filter(|(_, step)| step.needs_retry());
        for peer in Vec::from_iter(waiting.map(|(&peer, _)| peer)) {
            self.handshakes.remove(&peer).into_iter().for_each(|step| self.advance(peer, step));
            // The limit on descriptors in flight is the user's, so the others would meet it too.
            if self
                .handshakes
                .get(&peer)
                .is_some_and(|it| it.needs_retry() && it.socket().is_some())
            {
                break;
            }
        }
    }

    /// Looks whether some of the peers in a handshake have died, and at others the next time.
    pub(super) fn check_handshakes(&mut self) {
        let (count, start) = (self.handshakes.len(), self.checked);
        let next =
            self.handshakes.iter().cycle().skip(start % count.max(1)).take(count.min(MOST_CHECKED));
        let dead = next.filter(|(_, step)| step.socket().is_some_and(Socket::has_lost_peer));
        self.checked = start.wrapping_add(MOST_CHECKED);
        Vec::from_iter(dead.map(|(&peer, _)| peer))
            .into_iter()
            .for_each(|peer| self.receive(peer, true));
    }

    /// Sends the message that `handshake` owes, if it can, and keeps what is left of it.
    pub(super) fn advance(&mut self, peer: PeerId, handshake: Handshake) {
        let next = match handshake {
            Handshake::Redial => self.connect(peer),
            Handshake::Called { socket, greeting } => {
                let welcome = Message::Welcome(self.greeting(peer));
                self.send_files(&welcome, &socket, greeting.place).map(|sent| match sent {
                    Some(inbound) => Handshake::Accepted { socket, greeting, inbound },
                    None => Handshake::Called { socket, greeting },
                })
            }
            Handshake::Welcomed { socket, peer: attached } => {
                match self.send_files(&Message::Ready, &socket, attached.greeting.place) {
                    Ok(Some(inbound)) => {
                        let place = attached.greeting.place;
                        Ok(Handshake::Readied {
                            link: attached.into_link(inbound, socket, self.machine.fences),
                            place,
                        })
                    }
                    unsent => unsent.map(|_| Handshake::Welcomed { socket, peer: attached }),
                }
            }
            waiting => Ok(waiting),
        };
        match next {
            Ok(handshake) => {
                self.plan_for_handshake(handshake.needs_retry());
                self.handshakes.insert(peer, handshake);
            }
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
        match socket.send(&Message::Hello(self.greeting(peer)), &[]) {
            Ok(true) => Ok(Handshake::Dialled { socket }),
            Ok(false) => Ok(Handshake::Redial),
            Err(error) => Err(self.refuse(&socket, &error)),
        }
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

    /// Sends `message` with a new ring for a `sender` to write to. Returns our end, or `None` if there was no room.
    fn send_files(
        &self,
        message: &Message,
        socket: &Socket,
        sender: Place,
    ) -> Result<Option<Consumer>, Loss> {
        let send = || -> io::Result<_> {
            let (ring, placer) = (ring::create(RING_BYTES)?, &self.machine.placer);
            // Attaching touches the first page, so the NUMA policy is set first, through a temporary
            // mapping.
            placer.place(&MmapRaw::map_raw(&ring)?, placer.policy.home(sender, self.place));
            let inbound = Consumer::attach_private(ring.as_fd())?;
            let mut files = vec![ring.as_fd(), self.doorbell.as_fd(), self.machine.heap.file()];
            files.extend(self.pidfd.as_ref().map(AsFd::as_fd));
            Ok(socket.send(message, &files)?.then_some(inbound))
        };
        send().map_err(|error| self.refuse(socket, &error))
    }

    fn greeting(&self, peer: PeerId) -> Greeting {
        let exposed = self.machine.config.movers.contains(Mover::Xpmem).then(xpmem::expose);
        let to = self.roster.address(peer).worker;
        let callee = self.roster.their_number(peer).filter(|_| self.roster.find(to) != Some(peer));
        Greeting {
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
        }
    }
}

const OUT_OF_TURN: &str = "a handshake message came out of turn";
/// Each check takes four system calls, and a whole node may be connecting at once.
const MOST_CHECKED: usize = 8;

impl Handshake {
    /// Whether it waits for room in the kernel, which no descriptor will announce.
    pub(super) fn needs_retry(&self) -> bool {
        matches!(self, Self::Redial | Self::Called { .. } | Self::Welcomed { .. })
    }

    fn socket(&self) -> Option<&Socket> {
        match self {
            Self::Redial => None,
            Self::Readied { link, .. } => Some(link.socket()),
            Self::Dialled { socket }
            | Self::Called { socket, .. }
            | Self::Welcomed { socket, .. }
            | Self::Accepted { socket, .. } => Some(socket),
        }
    }
}

/// A timer that the service thread hears too.
pub(super) fn timer(poller: &Poller) -> io::Result<Watched> {
    poller.watch_urgent(alarm::open_timer()?, Token::Timer.pack())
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
