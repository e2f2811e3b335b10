//! The ports that users open, and the clients that wait at them for an answer.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
};

use rustix::net::{self, SendFlags, Shutdown};

use super::{
    News, Role, Tcp,
    answer::Port,
    descriptor::Descriptor,
    handshake::{Message, Party, Refusal, Ticket},
    session::{Session, Standing},
    sockets::Socket,
};
use crate::{protocol::PeerId, secret::Secret, transport::Roster};

/// Keeps a port open. Any thread may drop it.
#[derive(Debug)]
pub(crate) struct ListenerId {
    life: Option<Arc<()>>,
    port: Socket,
    descriptor: Arc<Descriptor>,
}

/// A client that waits for its answer, which any worker of the process may give. Dropping this rejects it.
#[derive(Debug)]
pub(crate) struct Applicant {
    connection: Option<Arc<Descriptor>>,
    party: Party,
    pub(crate) from: SocketAddr,
    pub(crate) word: u64,
}

#[derive(Debug)]
pub(super) struct Listening {
    life: Weak<()>,
    /// Oldest first. Their sockets are still watched, so that one that hangs up frees its place.
    pub(super) waiting: VecDeque<(Socket, Applicant)>,
}

impl Listening {
    pub(super) fn is_stopped(&self) -> bool {
        self.life.strong_count() == 0
    }
}

impl Drop for ListenerId {
    fn drop(&mut self) {
        // First, so that the worker that the shutdown wakes finds it gone.
        self.life = None;
        if !self.descriptor.is_inherited() {
            // It fails only if the worker has done it.
            _ = net::shutdown(&self.descriptor, Shutdown::Both);
        }
    }
}

impl Drop for Applicant {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().filter(|it| !it.is_inherited()) {
            // If it fails, the client has gone.
            _ = net::send(
                connection,
                &Message::Refusal(Refusal::Rejected, String::new()).encode(),
                SendFlags::NOSIGNAL,
            );
        }
    }
}

impl Tcp {
    pub(crate) fn listen(&mut self, places: &[SocketAddr]) -> io::Result<(ListenerId, SocketAddr)> {
        let (port, at) = self.sockets.listen(places)?;
        let (life, mut state) = (Arc::new(()), Port::default());
        state.listening = Some(Listening { life: Arc::downgrade(&life), waiting: VecDeque::new() });
        self.ports.insert(port, state);
        self.roles.insert(port, Role::Port);
        let descriptor = self.sockets.share(port).ok_or(io::ErrorKind::Unsupported)?;
        Ok((ListenerId { life: Some(life), port, descriptor }, at))
    }

    /// The client that has waited longest.
    pub(crate) fn next_applicant(&mut self, listener: &ListenerId) -> Option<Applicant> {
        let is_it =
            |it: &&mut Listening| listener.life.as_ref().map(Arc::as_ptr) == Some(it.life.as_ptr());
        let (socket, applicant) =
            self.listening(listener.port).filter(is_it)?.waiting.pop_front()?;
        self.forget_socket(socket);
        self.resume(listener.port);
        Some(applicant)
    }

    /// Gives the client a session as `peer`.
    pub(crate) fn accept(
        &mut self,
        mut applicant: Applicant,
        peer: PeerId,
        is_trusted: bool,
        roster: &mut Roster,
    ) -> io::Result<()> {
        let key = Secret(self.sockets.random()?);
        let socket =
            self.sockets.adopt(applicant.connection.clone().ok_or(io::ErrorKind::NotConnected)?)?;
        applicant.connection = None;
        let theirs = &applicant.party;
        roster.complete(peer, &theirs.address);
        roster.note_number(peer, theirs.number);
        // It has no routes, and so is never called, since it could name any machine.
        let standing = Standing::Established(key, theirs.number);
        self.sessions.insert(Session::new(peer, Some(theirs.address.worker), standing, Vec::new()));
        self.welcome(peer, socket, theirs, Ok(Ticket { key, is_trusted }));
        Ok(())
    }

    /// False if the port is not a listener's.
    pub(super) fn add_applicant(
        &mut self,
        port: Socket,
        socket: Socket,
        (from, word): (SocketAddr, u64),
        party: &Party,
    ) -> bool {
        let connection = self.sockets.share(socket);
        let Some(listening) =
            self.listening(port).filter(|_| (party.received, party.epoch) == (0, 0))
        else {
            return false;
        };
        listening
            .waiting
            .push_back((socket, Applicant { connection, party: party.clone(), from, word }));
        self.report(News::Called);
        true
    }

    /// For one that has hung up, or has spoken out of turn.
    pub(super) fn drop_applicant(&mut self, port: Socket, socket: Socket) {
        // The socket may have been ready only for what it has said already.
        if !matches!(self.sockets.read(socket, &mut [0]), Err(error) if error.kind() == io::ErrorKind::WouldBlock)
        {
            self.listening(port)
                .into_iter()
                .for_each(|it| it.waiting.retain(|(other, _)| *other != socket));
            self.close_socket(socket, true);
            self.resume(port);
        }
    }

    /// Stops watching a socket that an [`Applicant`] keeps open.
    pub(super) fn forget_socket(&mut self, socket: Socket) {
        self.roles.remove(&socket);
        self.sockets.forget(socket);
    }

    fn listening(&mut self, port: Socket) -> Option<&mut Listening> {
        self.ports.get_mut(&port)?.listening.as_mut()
    }
}
