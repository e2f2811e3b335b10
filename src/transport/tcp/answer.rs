//! Answering the connections that come to a port.
//!
//! Until a caller has proved itself, it holds one descriptor and part of one message, for a limited time. A port
//! that is full leaves new callers with the kernel, and drops the ones that have been slow.

use std::{collections::BTreeMap, io, net::SocketAddr, time::Duration};

use itertools::Itertools;

use super::{
    News, Role, Tcp,
    handshake::{self, Call, Message, Nonce, Party, Reader, Refusal, Ticket, session_key},
    listen::Listening,
    session::{Connection, Session, Standing},
    sockets::{Interest, Socket},
};
use crate::{error::explain, protocol::PeerId, secret::Secret, transport::Roster};

/// How long a caller has to say `Hello`, and how long while others wait for its place.
const PATIENCE: Duration = Duration::from_secs(10);
const CROWDED_PATIENCE: Duration = Duration::from_millis(250);
const GIVEN_UP: &str = "it has closed its endpoint, or given this worker up";

#[derive(Debug, Default)]
pub(super) struct Port {
    callers: BTreeMap<Socket, Caller>,
    /// It accepts nobody until a caller has gone, or until this time.
    paused_until: Option<Duration>,
    /// Unless it is the worker's own port.
    pub(super) listening: Option<Listening>,
}

#[derive(Debug)]
pub(super) struct Caller {
    pub(super) from: SocketAddr,
    reader: Reader,
    nonce: Nonce,
    since: Duration,
}

/// Why a caller gets no session.
enum Denial {
    /// It is a stranger, or will call again.
    Silent,
    Told(Refusal, &'static str),
}

impl Port {
    fn occupancy(&self) -> usize {
        self.callers.len() + self.listening.as_ref().map_or(0, |it| it.waiting.len())
    }
}

impl Tcp {
    pub(super) fn accept_callers(&mut self, port: Socket) {
        let now = self.sockets.now();
        // A flood must not keep the worker here.
        for _ in 0..self.most_callers {
            let Some(state) = self.ports.get(&port) else { return };
            let is_stopped = state.listening.as_ref().is_some_and(Listening::is_stopped);
            if is_stopped {
                return self.close_port(port);
            }
            if state.occupancy() >= self.most_callers {
                let oldest = state.callers.iter().map(|(&socket, it)| (it.since, socket)).min();
                match oldest.map(|(since, socket)| (since + CROWDED_PATIENCE, socket)) {
                    Some((end, socket)) if now >= end => self.drop_caller(port, socket),
                    end => return self.pause(port, end.map_or(Duration::MAX, |it| it.0)),
                }
            }
            let lack = || explain(&io::Error::from_raw_os_error(libc::EMFILE));
            let apology = Message::Refusal(Refusal::Full, lack()).encode();
            let accepted = self
                .sockets
                .random()
                .and_then(|nonce| Ok((self.sockets.accept(port, &apology)?, nonce)));
            match accepted {
                Ok(((socket, from), nonce)) => {
                    let greeting = Message::Greeting { worker: self.own.worker, nonce };
                    handshake::say(&mut *self.sockets, socket, &greeting.encode());
                    let caller = Caller { from, reader: Reader::default(), nonce, since: now };
                    self.ports.entry(port).or_default().callers.insert(socket, caller);
                    self.roles.insert(socket, Role::Caller(port));
                    self.wake_at(now + PATIENCE);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut self.has_warned, true) {
                        self.log.warn(format_args!("a TCP connection failed: {}", explain(&error)));
                    }
                    return self.pause(port, now + Duration::from_millis(1));
                }
            }
        }
        self.due = true;
    }

    pub(super) fn hear_caller(&mut self, port: Socket, socket: Socket, roster: &mut Roster) {
        let Some(state) = self.ports.get_mut(&port) else { return };
        let Some(caller) = state.callers.get_mut(&socket) else {
            // A client that waits for its answer has nothing to say.
            return self.drop_applicant(port, socket);
        };
        let hello = match caller.reader.read(&mut *self.sockets, socket) {
            Ok(None) => return,
            Ok(Some(hello)) => hello,
            Err(_) => return self.drop_caller(port, socket),
        };
        let (Message::Hello(call, theirs), from, challenge) = (&hello, caller.from, caller.nonce)
        else {
            return self.drop_caller(port, socket);
        };
        state.callers.remove(&socket);
        let proves = |key| hello.is_proven(key, &challenge);
        let outcome = match *call {
            Call::Client(word) if self.add_applicant(port, socket, (from, word), theirs) => return,
            Call::Client(_) => Err(Denial::Told(
                Refusal::Other,
                "that port is a worker's own, and not a listener's",
            )),
            Call::Again(peer) => self.admit_again(peer, theirs, proves),
            Call::First | Call::Spare => match self.own.secret.filter(|&it| proves(it)) {
                Some(secret) => {
                    let key = session_key(secret, &challenge, &theirs.nonce);
                    self.admit(*call, theirs, (from, key), roster).map(|peer| (peer, secret))
                }
                None => Err(Denial::Told(
                    Refusal::Other,
                    "it does not take the secret in its address; pass that on unchanged",
                )),
            },
        };
        match outcome {
            Ok((peer, key)) => self.welcome(peer, socket, theirs, Err((key, challenge))),
            Err(Denial::Silent) => self.close_socket(socket, true),
            Err(Denial::Told(refusal, why)) => self.refuse(socket, refusal, why),
        }
        self.resume(port);
    }

    /// With a ticket, or else with a proof by this key, and the nonce of our greeting.
    pub(super) fn welcome(
        &mut self,
        peer: PeerId,
        socket: Socket,
        theirs: &Party,
        proof: Result<Ticket, (Secret, Nonce)>,
    ) {
        let (ticket, (key, nonce)) = (proof.ok(), proof.err().unzip());
        let mut ours = self.party(peer, nonce.unwrap_or_default());
        self.sessions[peer].is_stranger |= ticket.is_some_and(|ticket| !ticket.is_trusted);
        if self.sessions[peer].is_stranger {
            (ours.address.ips, ours.address.rails) = Default::default();
        }
        let is_first = ours.epoch == 0;
        handshake::say(
            &mut *self.sockets,
            socket,
            &Message::Welcome(ticket, ours).proven(key, &theirs.nonce),
        );
        self.bring_up(peer, socket, theirs);
        self.report(if is_first { News::Opened(peer, ticket) } else { News::Stirred(peer) });
    }

    fn refuse(&mut self, socket: Socket, refusal: Refusal, why: &str) {
        handshake::say(&mut *self.sockets, socket, &Message::Refusal(refusal, why.into()).encode());
        self.close_socket(socket, false);
    }

    /// For a caller that has proved that it has our address.
    fn admit(
        &mut self,
        call: Call,
        theirs: &Party,
        (from, key): (SocketAddr, Secret),
        roster: &mut Roster,
    ) -> Result<PeerId, Denial> {
        // One whose `Welcome` was lost may have frames waiting.
        let has_session =
            roster.find(theirs.address.worker).is_some_and(|peer| self.has_session(peer));
        if (self.closing.is_some() && !has_session) || theirs.address.worker == self.own.worker {
            return Err(Denial::Told(Refusal::Closing, ""));
        }
        let peer = roster.answer(&theirs.address, theirs.number);
        let peer = peer.ok_or(Denial::Told(Refusal::Full, "it has too many peers"))?;
        match self.sessions.get(peer) {
            _ if roster.has_ended(peer) => return Err(Denial::Told(Refusal::Other, GIVEN_UP)),
            None if call == Call::Spare && self.sessions.count >= self.most_spare => {
                return Err(Denial::Told(Refusal::Full, "it keeps no more spare connections"));
            }
            None => self.sessions.insert(Session::new(
                peer,
                Some(theirs.address.worker),
                Standing::Calling(call, None),
                Vec::new(),
            )),
            // Our first `Welcome` may have been lost, but then nothing has come since.
            Some(session) if session.inbox.received != 0 || !self.goes_ahead(session, theirs) => {
                return Err(Denial::Silent);
            }
            Some(_) => {}
        }
        roster.complete(peer, &theirs.address);
        let back =
            (theirs.address.port != 0).then(|| SocketAddr::new(from.ip(), theirs.address.port));
        let routes = back.into_iter().chain(self.routes_to(&theirs.address)).unique().collect();
        let session = &mut self.sessions[peer];
        (session.standing, session.routes) = (Standing::Established(key, theirs.number), routes);
        Ok(peer)
    }

    fn admit_again(
        &self,
        peer: PeerId,
        theirs: &Party,
        proves: impl Fn(Secret) -> bool,
    ) -> Result<(PeerId, Secret), Denial> {
        let Some(session) = self.sessions.get(peer) else {
            return Err(Denial::Told(Refusal::Other, GIVEN_UP));
        };
        match session.standing {
            Standing::Established(key, _) if proves(key) && self.goes_ahead(session, theirs) => {
                Ok((peer, key))
            }
            _ => Err(Denial::Silent),
        }
    }

    /// Whether the caller's connection is to be the session's next. Of two that cross, the lower worker's is.
    fn goes_ahead(&self, session: &Session, theirs: &Party) -> bool {
        let has_precedence = match &session.connection {
            Connection::Up(_) => theirs.epoch >= session.epoch,
            Connection::Dialling(dial) => {
                !dial.has_said_hello() || theirs.address.worker < self.own.worker
            }
            Connection::Ended => false,
        };
        has_precedence && session.outbox.can_resume(theirs.received)
    }

    pub(super) fn run_port_timers(&mut self) {
        let now = self.sockets.now();
        for port in Vec::from_iter(self.ports.keys().copied()) {
            let ends = Vec::from_iter(
                self.ports[&port].callers.iter().map(|(&socket, it)| (socket, it.since + PATIENCE)),
            );
            for (socket, end) in ends {
                if now >= end { self.drop_caller(port, socket) } else { self.wake_at(end) }
            }
            match self.ports[&port].paused_until {
                Some(end) if now >= end => self.resume(port),
                end => self.wake_at(end.unwrap_or(Duration::MAX)),
            }
        }
    }

    pub(super) fn close_port(&mut self, port: Socket) {
        let Some(Port { callers, listening, .. }) = self.ports.remove(&port) else { return };
        callers.into_keys().for_each(|socket| self.close_socket(socket, true));
        listening
            .into_iter()
            .flat_map(|it| it.waiting)
            .for_each(|(socket, _)| self.forget_socket(socket));
        self.close_socket(port, false);
    }

    pub(super) fn resume(&mut self, port: Socket) {
        if self.ports.get_mut(&port).and_then(|state| state.paused_until.take()).is_some() {
            self.sockets.set_interest(port, Interest::Bytes);
            self.due = true;
        }
    }

    fn pause(&mut self, port: Socket, until: Duration) {
        self.ports.entry(port).or_default().paused_until = Some(until);
        self.sockets.set_interest(port, Interest::Nothing);
        self.wake_at(until);
    }

    fn drop_caller(&mut self, port: Socket, socket: Socket) {
        self.ports.entry(port).or_default().callers.remove(&socket);
        self.close_socket(socket, true);
        self.resume(port);
    }
}
