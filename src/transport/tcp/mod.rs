//! The transport over TCP: a lane of frames to each peer, which outlasts its connections.
//!
//! `dial` and `answer` are the two sides of a `handshake`, and `listen` has the ports that users open. `lane`
//! moves frames through a `session`'s `outbox` and `inbox`. All I/O is behind [`Sockets`].

mod answer;
mod attention;
mod burst;
mod close;
mod descriptor;
mod dial;
pub(crate) mod handshake;
pub(crate) mod inbox;
mod interfaces;
mod lane;
mod listen;
mod outbox;
mod record;
mod session;
pub(crate) mod sockets;
mod system;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use answer::Port;
use attention::Attention;
use burst::Cork;
pub(crate) use burst::LEAST_BATCHED;
use handshake::{Nonce, Party, Ticket};
pub(crate) use interfaces::Interfaces;
pub(crate) use lane::LEAST_LENT;
pub(crate) use listen::{Applicant, ListenerId};
use rustc_hash::FxHashMap;
use session::{Connection, Session, Sessions};
use sockets::{Socket, Sockets};
pub(crate) use system::System;

use super::Roster;
use crate::{
    address::Address,
    config::Config,
    error::Loss,
    log::Log,
    protocol::{Mark, OpId, PeerId, Terms},
};

pub(crate) const TERMS: Terms = Terms {
    frame_payload: record::FRAME_PAYLOAD,
    eager_budget: 3 << 20,
    loans: true,
    is_trusted: true,
};
const TIMEOUT: Duration = Duration::from_secs(60);
/// A host that has taken a connection is there, so its worker is probably only busy.
const FIRST_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A session that has been idle for this long gives its buffers back.
const REVIEW: Duration = Duration::from_secs(1);

/// What has become of a session.
#[derive(Debug)]
pub(crate) enum News {
    /// The first handshake is over. There is a ticket if a listener has made it.
    Opened(PeerId, Option<Ticket>),
    /// It has a connection again, or its first records have come before it was announced.
    Stirred(PeerId),
    /// It gets no new frames, but may still hold some.
    Lost(PeerId, Loss),
    /// A listener has a client waiting.
    Called,
}

/// What a socket is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Port,
    /// It has come to this port, and has no session yet.
    Caller(Socket),
    Attempt(PeerId),
    Stream(PeerId),
}

#[derive(Debug)]
pub(crate) struct Tcp {
    sockets: Box<dyn Sockets>,
    roles: FxHashMap<Socket, Role>,
    ports: BTreeMap<Socket, Port>,
    sessions: Sessions,
    /// The sessions that may hold frames.
    ready: Vec<PeerId>,
    /// Those that may hold buffers.
    busy: Vec<PeerId>,
    /// Those that may be without a connection.
    dialling: Vec<PeerId>,
    /// Those of which we or the kernel may be holding frames back.
    bursting: Vec<PeerId>,
    /// Those that may hold sends.
    lenders: Vec<PeerId>,
    /// The sends of the sessions that have gone, and whether their bytes were acknowledged.
    returned: Vec<(PeerId, OpId, bool)>,
    /// Sessions that have gone since the last poll. A handler may be reading a frame of one.
    #[allow(clippy::vec_box, reason = "they are boxed already")]
    departed: Vec<Box<Session>>,
    cork: Option<Cork>,
    attention: Attention,
    /// Epoll may not report this one.
    muted: Option<PeerId>,
    news: VecDeque<News>,
    /// There is work for a tick.
    due: bool,
    timer: Duration,
    next_review: Duration,
    /// When the worker began to close.
    closing: Option<Duration>,
    own: Address,
    interfaces: Interfaces,
    /// The most callers without a session at one port, and the most sessions that may be spare.
    most_callers: usize,
    most_spare: usize,
    timeout: Duration,
    first_timeout: Duration,
    has_warned: bool,
    log: Log,
}

pub(crate) fn timeout(config: &Config) -> Duration {
    config.tcp_timeout.or(config.rdma_timeout).unwrap_or(TIMEOUT)
}

impl Tcp {
    /// For the worker at `own`, whose port is open at `ports`.
    pub(crate) fn new(
        sockets: Box<dyn Sockets>,
        ports: &[Socket],
        own: Address,
        interfaces: Interfaces,
        config: &Config,
    ) -> Self {
        let limit = sockets.limit();
        Self {
            sockets,
            roles: ports.iter().map(|&port| (port, Role::Port)).collect(),
            ports: ports.iter().map(|&port| (port, Port::default())).collect(),
            sessions: Sessions::default(),
            ready: Vec::new(),
            busy: Vec::new(),
            dialling: Vec::new(),
            bursting: Vec::new(),
            lenders: Vec::new(),
            returned: Vec::new(),
            departed: Vec::new(),
            cork: None,
            attention: Attention::default(),
            muted: None,
            news: VecDeque::new(),
            due: false,
            timer: Duration::MAX,
            next_review: Duration::MAX,
            closing: None,
            own,
            interfaces,
            most_callers: (limit / 8).clamp(4, 512),
            most_spare: (limit / 4).min(1024),
            timeout: timeout(config),
            first_timeout: config.tcp_timeout.or(config.rdma_timeout).unwrap_or(FIRST_TIMEOUT),
            has_warned: false,
            log: config.log,
        }
    }

    /// Whether it needs more than its ticks: polls, timers, and a service that watches its owner.
    pub(crate) fn is_in_use(&self) -> bool {
        self.sessions.count != 0 || self.timer != Duration::MAX || !self.departed.is_empty()
    }

    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.due
    }

    pub(crate) fn longest_sleep(&self) -> Duration {
        match self.timer {
            _ if self.due => Duration::ZERO,
            Duration::MAX => Duration::MAX,
            timer => timer.saturating_sub(self.sockets.now()),
        }
    }

    pub(crate) fn next_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    pub(crate) fn has_session(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some()
    }

    pub(crate) fn is_up(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some_and(|session| session.socket().is_some())
    }

    /// Whether any record has come.
    pub(crate) fn has_heard(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some_and(|session| session.inbox.received != 0)
    }

    /// How much the peer has taken, if it holds a send of ours or `is_owed` more.
    pub(crate) fn outbound_mark(&self, peer: PeerId, is_owed: bool) -> Option<Mark> {
        let outbox = &self.sessions.get(peer)?.outbox;
        (is_owed || outbox.has_lenders()).then(|| (outbox.acked(), 0))
    }

    pub(crate) fn has_unannounced_frame(&self, peer: PeerId) -> bool {
        self.sessions.get(peer).is_some_and(|it| it.front.is_some() && !it.is_announced)
    }

    /// Our end of its connection, or of its first attempt at one.
    pub(crate) fn near_end(&self, peer: PeerId) -> Option<SocketAddr> {
        self.sockets.near_end(*self.sessions.get(peer)?.connection.sockets().first()?)
    }

    /// Whether it may be done without, once the peer has all its frames.
    pub(crate) fn set_spare(&mut self, peer: PeerId, is_spare: bool) {
        let Some(session) = self.sessions.get_mut(peer) else { return };
        if std::mem::replace(&mut session.is_spare, is_spare) != is_spare {
            self.hurry_dial(peer);
        }
    }

    /// Runs handshakes and timers, and reads what has come.
    pub(crate) fn tick(&mut self, roster: &mut Roster) {
        self.attention.note_tick();
        self.due = false;
        self.end_bursts();
        for (socket, role) in self.serve_streams() {
            // An earlier one may have closed it, and another have taken its number.
            match (self.roles.get(&socket) == Some(&role), role) {
                (true, Role::Port) => self.accept_callers(socket),
                (true, Role::Caller(port)) => self.hear_caller(port, socket, roster),
                (true, Role::Attempt(peer)) => self.hear_attempt(peer, socket, roster),
                _ => {}
            }
        }
        if self.timer != Duration::MAX && self.sockets.now() >= self.timer {
            self.timer = Duration::MAX;
            self.run_dials();
            self.run_port_timers();
            self.review_busy();
        }
        if self.closing.is_some() {
            self.discard_frames();
        }
    }

    pub(crate) fn arm(&mut self) {
        self.sockets.arm();
    }

    fn report(&mut self, news: News) {
        self.news.push_back(news);
        self.due = true;
    }

    fn wake_at(&mut self, time: Duration) {
        self.timer = self.timer.min(time);
    }

    fn close_socket(&mut self, socket: Socket, reset: bool) {
        self.roles.remove(&socket);
        self.sockets.close(socket, reset);
    }

    fn party(&self, peer: PeerId, nonce: Nonce) -> Party {
        let Session { epoch, inbox, .. } = &self.sessions[peer];
        let address = self.own.clone();
        Party {
            address,
            number: peer,
            epoch: *epoch,
            received: inbox.received,
            nonce,
            proof: Default::default(),
        }
    }

    /// Gives a session its next connection. The peer's `received` has been checked.
    fn bring_up(&mut self, peer: PeerId, socket: Socket, theirs: &Party) {
        self.roles.remove(&socket);
        self.hang_up(peer, true);
        self.roles.insert(socket, Role::Stream(peer));
        self.sockets.establish(socket, &|ip| self.interfaces.is_neighbour(ip));
        let session = &mut self.sessions[peer];
        if session.epoch != 0 {
            self.log.info(format_args!("TCP reaches peer {} again", peer.0));
        }
        session.epoch = session.epoch.max(theirs.epoch).saturating_add(1);
        (session.connection, session.is_blocked, session.is_coalescing) =
            (Connection::Up(socket), false, false);
        session.failure = None;
        _ = session.outbox.resume(theirs.received);
        session.write(&mut *self.sockets);
    }

    /// Closes a session's connection, or its attempts at one.
    fn hang_up(&mut self, peer: PeerId, reset: bool) {
        for socket in
            std::mem::replace(&mut self.sessions[peer].connection, Connection::Ended).sockets()
        {
            if self.roles.contains_key(&socket) {
                self.close_socket(socket, reset);
            }
        }
    }

    #[cold]
    fn lose(&mut self, peer: PeerId, loss: Loss) {
        self.hang_up(peer, true);
        self.report(News::Lost(peer, loss));
    }

    #[inline]
    fn note_use(&mut self, peer: PeerId) {
        let session = &mut self.sessions[peer];
        session.is_fresh = true;
        if !std::mem::replace(&mut session.is_busy, true) {
            self.busy.push(peer);
            self.next_review = self.next_review.min(self.sockets.now() + REVIEW);
            self.wake_at(self.next_review);
        }
    }

    /// Has the sessions that have gone idle acknowledge their last frames, and free their buffers.
    fn review_busy(&mut self) {
        let now = self.sockets.now();
        if now >= self.next_review {
            self.busy.retain(|&peer| {
                let Some(session) = self.sessions.get_mut(peer) else { return false };
                session.is_busy = std::mem::take(&mut session.is_fresh) || session.front.is_some();
                if !session.is_busy {
                    if session.owes_ack {
                        session.add_control(record::Kind::Ack, 0, self.attention.round);
                        session.write(&mut *self.sockets);
                    }
                    session.inbox.trim();
                    session.outbox.trim();
                }
                session.is_busy
            });
            self.next_review = if self.busy.is_empty() { Duration::MAX } else { now + REVIEW };
        }
        self.wake_at(self.next_review);
    }
}
