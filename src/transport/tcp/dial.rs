//! Calling a peer, for the first time or after a break, and deciding that it is lost.
//!
//! Each of its addresses is tried a moment after the one before, until one answers as the right worker. So an
//! address that leads nowhere, or to another machine, costs no timeout.

use std::{io, net::SocketAddr, time::Duration};

use itertools::Itertools;

use super::{
    News, Role, Tcp,
    handshake::{
        self, Call, Garbage, Message, Nonce, Party, Reader, Refusal, Ticket, Unread, session_key,
    },
    session::{Connection, Session, Standing},
    sockets::{Socket, silence_limit},
};
use crate::{
    address::Address,
    error::{Loss, explain},
    protocol::PeerId,
    transport::Roster,
};

/// The wait before the next address is tried, while none has connected, and once one has.
const STAGGER: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(250)];
/// The wait before an address is tried again doubles from the first to the second.
const PAUSE: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// The kernel's own pauses between tries get longer than this.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(4);
/// How long a peer that has hung up, and that we cannot call, has to call again before it counts as dead.
const GRACE: Duration = Duration::from_millis(700);
/// Once another machine has refused a first call, the addresses that are silent get this long.
const AFTER_REFUSAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Dial {
    /// One for each of the session's routes.
    attempts: Vec<Attempt>,
    /// After a break: whether the other end hung up, rather than fell silent.
    was_reset: Option<bool>,
    start: Duration,
    last_attempt: Option<Duration>,
    /// When there was first a sign that the peer has gone.
    refused: Option<Duration>,
}

#[derive(Debug, Default)]
struct Attempt {
    socket: Option<Socket>,
    reader: Reader,
    /// The callee's nonce and ours, once we have said `Hello`.
    nonces: Option<(Nonce, Nonce)>,
    /// When it began, or may begin.
    time: Duration,
    failures: u32,
    fault: Option<Fault>,
}

#[derive(Clone, Debug, derive_more::Display)]
enum Fault {
    /// The worker is not there.
    Absent(String),
    /// There is no way there from here.
    NoRoute(String),
    Passing(String),
}

impl Dial {
    pub(super) fn sockets(&self) -> impl Iterator<Item = Socket> {
        self.attempts.iter().filter_map(|attempt| attempt.socket)
    }

    pub(super) fn has_said_hello(&self) -> bool {
        self.attempts.iter().any(|attempt| attempt.nonces.is_some())
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ECONNREFUSED) => Self::Absent("refused".into()),
            Some(
                libc::ENETUNREACH
                | libc::EAFNOSUPPORT
                | libc::EADDRNOTAVAIL
                | libc::EMFILE
                | libc::EACCES
                | libc::EPERM,
            ) => Self::NoRoute(explain(&error)),
            _ => Self::Passing(error.to_string()),
        }
    }
}

impl Tcp {
    /// Calls the worker at `address`, unless that has been done. A `spare` call is left out if there are many.
    pub(crate) fn dial(&mut self, peer: PeerId, address: &Address, is_spare: bool) {
        if !(self.has_session(peer) || (is_spare && self.sessions.count >= self.most_spare)) {
            let standing =
                Standing::Calling(if is_spare { Call::Spare } else { Call::First }, address.secret);
            self.sessions.insert(Session::new(
                peer,
                Some(address.worker),
                standing,
                self.routes_to(address),
            ));
            self.sessions[peer].is_spare = is_spare;
            self.start_dial(peer, None);
        }
    }

    /// Calls a listener, whose owner is given `word`.
    pub(crate) fn dial_listener(&mut self, peer: PeerId, routes: Vec<SocketAddr>, word: u64) {
        self.sessions.insert(Session::new(
            peer,
            None,
            Standing::Calling(Call::Client(word), None),
            routes,
        ));
        self.start_dial(peer, None);
    }

    pub(super) fn routes_to(&self, address: &Address) -> Vec<SocketAddr> {
        let ips = self.interfaces.order(&address.ips, address.host == self.own.host);
        ips.into_iter().map(|ip| SocketAddr::new(ip, address.port)).collect()
    }

    pub(super) fn start_dial(&mut self, peer: PeerId, was_reset: Option<bool>) {
        let (session, start) = (&mut self.sessions[peer], self.sockets.now());
        let attempts = session.routes.iter().map(|_| Attempt::default()).collect();
        let refused = (session.routes.is_empty() && was_reset == Some(true)).then_some(start);
        let dial = Dial { attempts, was_reset, start, last_attempt: None, refused };
        session.connection = Connection::Dialling(Box::new(dial));
        if !self.dialling.contains(&peer) {
            self.dialling.push(peer);
        }
        self.run_dial(peer);
    }

    /// Starts its tries and its deadline afresh.
    pub(super) fn hurry_dial(&mut self, peer: PeerId) {
        let now = self.sockets.now();
        let Some(dial) = self.dial_of(peer) else { return };
        dial.start = now;
        dial.attempts
            .iter_mut()
            .filter(|it| it.socket.is_none())
            .for_each(|it| (it.time, it.failures) = (now, 0));
        self.run_dial(peer);
    }

    pub(super) fn run_dials(&mut self) {
        let mut dialling = std::mem::take(&mut self.dialling);
        dialling.retain(|&peer| self.dial_of(peer).is_some());
        dialling.iter().for_each(|&peer| self.run_dial(peer));
        self.dialling = dialling;
    }

    pub(super) fn hear_attempt(&mut self, peer: PeerId, socket: Socket, roster: &mut Roster) {
        let Some(Connection::Dialling(dial)) =
            self.sessions.get_mut(peer).map(|it| &mut it.connection)
        else {
            return;
        };
        let Some(at) = dial.attempts.iter().position(|it| it.socket == Some(socket)) else {
            return;
        };
        let attempt = &mut dial.attempts[at];
        let outcome = match (attempt.reader.read(&mut *self.sockets, socket), attempt.nonces) {
            (Ok(None), _) => return,
            (Ok(Some(Message::Greeting { worker, nonce })), None) => {
                self.say_hello(peer, at, worker, nonce)
            }
            (Ok(Some(ref welcome @ Message::Welcome(ticket, ref party))), Some(nonces)) => {
                self.take_welcome((peer, at), welcome, (ticket, party), nonces, roster)
            }
            (Ok(Some(Message::Refusal(refusal, why))), Some(_)) => {
                return self.lose(peer, refusal_loss(refusal, &why));
            }
            // Whoever it is has not said so, and may have room soon.
            (Ok(Some(Message::Refusal(_, why))), None) => {
                Err(Fault::NoRoute(format!("on its side, {why}")))
            }
            (Ok(Some(_)), _) => Err(Fault::Absent(Garbage::Foreign.to_string())),
            (Err(Unread::Garbage(garbage)), _) => Err(Fault::Absent(garbage.to_string())),
            (Err(Unread::Ended(error)), _) => Err(error.into()),
        };
        outcome.unwrap_or_else(|fault| self.fail_attempt(peer, at, fault));
        self.run_dial(peer);
    }

    fn say_hello(
        &mut self,
        peer: PeerId,
        at: usize,
        worker: u64,
        challenge: Nonce,
    ) -> Result<(), Fault> {
        let session = &self.sessions[peer];
        if session.worker.is_some_and(|expected| expected != worker) {
            return Err(Fault::Absent("another worker answered".into()));
        }
        let (call, key) = match session.standing {
            Standing::Calling(Call::Spare, secret) if !session.is_spare => (Call::First, secret),
            Standing::Calling(call, secret) => (call, secret),
            Standing::Established(key, number) => (Call::Again(number), Some(key)),
        };
        let nonce = self.sockets.random()?;
        let hello = Message::Hello(call, self.party(peer, nonce)).proven(key, &challenge);
        let Some(dial) = self.dial_of(peer) else { return Ok(()) };
        let socket = dial.attempts[at].socket.take();
        let others = Vec::from_iter(dial.attempts.iter_mut().filter_map(|it| it.socket.take()));
        (dial.attempts[at].socket, dial.attempts[at].nonces) = (socket, Some((challenge, nonce)));
        others.into_iter().for_each(|other| self.close_socket(other, true));
        socket.into_iter().for_each(|socket| handshake::say(&mut *self.sockets, socket, &hello));
        Ok(())
    }

    fn take_welcome(
        &mut self,
        (peer, at): (PeerId, usize),
        welcome: &Message,
        (ticket, theirs): (Option<Ticket>, &Party),
        (challenge, nonce): (Nonce, Nonce),
        roster: &mut Roster,
    ) -> Result<(), Fault> {
        let session = &mut self.sessions[peer];
        let key = match (session.standing, ticket) {
            (Standing::Calling(Call::Client(_), _), Some(ticket)) => ticket.key,
            (Standing::Calling(_, Some(secret)), None) if welcome.is_proven(secret, &nonce) => {
                session_key(secret, &challenge, &nonce)
            }
            (Standing::Established(key, _), None) if welcome.is_proven(key, &nonce) => key,
            _ => return Err(Fault::Absent("what answered did not prove to be that worker".into())),
        };
        if !session.outbox.can_resume(theirs.received) {
            self.lose(
                peer,
                Loss::Refused("it lacks bytes that can no longer be sent again".into()),
            );
            return Ok(());
        }
        let was_established = session.is_established();
        session.routes[..=at].rotate_right(1);
        (session.standing, session.worker) =
            (Standing::Established(key, theirs.number), Some(theirs.address.worker));
        session.is_route_sure = session.routes[0].port() == theirs.address.port;
        if ticket.is_some() {
            // The listener may be stopped while its endpoints go on.
            session.routes.truncate(1);
            session.routes.push(SocketAddr::new(session.routes[0].ip(), theirs.address.port));
        } else if !was_established {
            // A short name has only some of them.
            let first = session.routes[0];
            self.sessions[peer].routes =
                [first].into_iter().chain(self.routes_to(&theirs.address)).unique().collect();
        }
        let Some(socket) = self.dial_of(peer).and_then(|dial| dial.attempts[at].socket) else {
            return Ok(());
        };
        self.bring_up(peer, socket, theirs);
        if was_established {
            self.report(News::Stirred(peer));
        } else {
            roster.complete(peer, &theirs.address);
            roster.note_number(peer, theirs.number);
            self.report(News::Opened(peer, ticket));
        }
        Ok(())
    }

    fn fail_attempt(&mut self, peer: PeerId, at: usize, fault: Fault) {
        let (now, session) = (self.sockets.now(), &mut self.sessions[peer]);
        let can_wait = session.is_spare && session.is_acknowledged();
        let Connection::Dialling(dial) = &mut session.connection else { return };
        let is_sign = match dial.was_reset {
            None => !self.interfaces.is_own(session.routes[at].ip()),
            // A firewall can refuse too, so a connection that only fell silent needs more than that.
            Some(was_reset) => at == 0 && (was_reset || (session.is_route_sure && !can_wait)),
        };
        if is_sign && matches!(fault, Fault::Absent(_)) {
            dial.refused.get_or_insert(now);
        }
        let Attempt { socket, failures, .. } = dial.attempts[at];
        let longest =
            if can_wait { silence_limit(self.timeout) } else { PAUSE[1].min(self.timeout / 8) };
        let time = now + longest.min(PAUSE[0] * (1 << failures.min(16)));
        dial.attempts[at] =
            Attempt { time, failures: failures + 1, fault: Some(fault), ..Attempt::default() };
        socket.into_iter().for_each(|socket| self.close_socket(socket, true));
    }

    fn run_dial(&mut self, peer: PeerId) {
        let now = self.sockets.now();
        let Some(count) = self.dial_of(peer).map(|dial| dial.attempts.len()) else { return };
        let mut is_connected = vec![false; count];
        for (at, is_connected) in is_connected.iter_mut().enumerate() {
            let attempt =
                self.dial_of(peer).map(|dial| (dial.attempts[at].socket, dial.attempts[at].time));
            let Some((Some(socket), start)) = attempt else { continue };
            *is_connected = self.sockets.is_connected(socket);
            match start + LONGEST_ATTEMPT {
                _ if *is_connected => {}
                end if now >= end => {
                    self.fail_attempt(peer, at, Fault::Passing("no answer".into()))
                }
                end => self.wake_at(end),
            }
        }
        self.start_attempts(peer, STAGGER[usize::from(is_connected.contains(&true))], now);
        match self.deadline(peer, &is_connected) {
            Some((deadline, is_dead)) if now >= deadline => self.give_up(peer, is_dead),
            Some((deadline, _)) => self.wake_at(deadline),
            None => {}
        }
    }

    fn start_attempts(&mut self, peer: PeerId, stagger: Duration, now: Duration) {
        while let Some(dial) = self.dial_of(peer).filter(|dial| !dial.has_said_hello()) {
            let idle = dial.attempts.iter().enumerate().filter(|(_, it)| it.socket.is_none());
            let Some((at, attempt)) = idle.min_by_key(|(_, it)| it.time) else { return };
            let last = dial.last_attempt.filter(|_| dial.sockets().next().is_some());
            let due = last.map_or(attempt.time, |last| attempt.time.max(last + stagger));
            if now < due {
                return self.wake_at(due);
            }
            match self.sockets.connect(self.sessions[peer].routes[at]) {
                Ok(socket) => {
                    self.roles.insert(socket, Role::Attempt(peer));
                    self.wake_at(now + LONGEST_ATTEMPT);
                    let Some(dial) = self.dial_of(peer) else { return };
                    let attempt = &mut dial.attempts[at];
                    (attempt.socket, attempt.time, attempt.reader) =
                        (Some(socket), now, Reader::default());
                    dial.last_attempt = Some(now);
                }
                Err(error) => self.fail_attempt(peer, at, error.into()),
            }
        }
    }

    /// When to give the peer up, and whether it will then be known to have died.
    fn deadline(&self, peer: PeerId, is_connected: &[bool]) -> Option<(Duration, bool)> {
        let session = &self.sessions[peer];
        let Connection::Dialling(dial) = &session.connection else { return None };
        let all = |is_so: fn(&Fault) -> bool| {
            dial.attempts
                .iter()
                .all(|it| it.socket.is_none() && it.fault.as_ref().is_some_and(is_so))
        };
        let Some(was_reset) = dial.was_reset else {
            let deadline = match dial.refused {
                _ if all(|it| !matches!(it, Fault::Passing(_))) => dial.start,
                _ if is_connected.contains(&true) => dial.start + self.first_timeout,
                Some(time) => (time + AFTER_REFUSAL).min(dial.start + self.timeout),
                None => dial.start + self.timeout,
            };
            return Some((deadline, false));
        };
        // The kernel has waited for its part already, and perhaps for one more probe.
        let left = if was_reset {
            self.timeout
        } else {
            self.timeout - silence_limit(self.timeout) * 5 / 4
        };
        match dial.refused {
            // Its port is open, so it is only stopped.
            _ if is_connected.first() == Some(&true) => None,
            _ if is_connected.contains(&true) => Some((dial.start + self.first_timeout, false)),
            Some(time) if session.is_route_sure => Some((time, true)),
            Some(time) => Some((time + GRACE, true)),
            None if session.is_spare && session.is_acknowledged() => None,
            None => Some((dial.start + left, false)),
        }
    }

    #[cold]
    fn give_up(&mut self, peer: PeerId, is_dead: bool) {
        let session = &self.sessions[peer];
        let Connection::Dialling(dial) = &session.connection else { return };
        let tried = session.routes.iter().zip(&dial.attempts).map(|(route, attempt)| {
            format!(
                "{route} ({})",
                attempt.fault.as_ref().map_or("no answer".into(), Fault::to_string)
            )
        });
        let tried = Some(tried.format(", ").to_string()).filter(|it| !it.is_empty());
        let tried = tried.unwrap_or_else(|| "it has not called again".into());
        let is_hidden = session.routes.iter().all(|route| route.ip().is_loopback());
        let advice = match session.standing {
            Standing::Established(..) => {
                "Its host or the network is down; NEARWIRE_TCP_TIMEOUT sets how long to wait"
            }
            Standing::Calling(Call::Client(_), _) => {
                "Check the host and port, that the server listens, and any firewall"
            }
            _ if is_hidden => {
                "Its worker has gone, or listens only on loopback, as when its launcher shows one host; set its \
                 NEARWIRE_INTERFACES, or for containers, NEARWIRE_SOCKET_DIR"
            }
            _ => {
                "Its worker has gone, or a firewall is in the way; NEARWIRE_INTERFACES chooses where it listens"
            }
        };
        let why = format!("TCP does not get through: {tried}. {advice}");
        self.lose(peer, if is_dead { Loss::Died } else { Loss::Unreachable(why.into()) });
    }

    fn dial_of(&mut self, peer: PeerId) -> Option<&mut Dial> {
        match &mut self.sessions.get_mut(peer)?.connection {
            Connection::Dialling(dial) => Some(dial),
            _ => None,
        }
    }
}

fn refusal_loss(refusal: Refusal, why: &str) -> Loss {
    match refusal {
        Refusal::Rejected => Loss::Rejected,
        Refusal::Closing => Loss::Closed,
        Refusal::Full => Loss::Unreachable(format!("on its side, {why}").into()),
        Refusal::Other => Loss::Refused(why.into()),
    }
}
