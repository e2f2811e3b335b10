//! What the lane keeps for one peer. It outlasts each connection.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::SocketAddr,
    ops::{Index, IndexMut, Range},
};

use super::{
    dial::Dial,
    handshake::Call,
    inbox::Inbox,
    outbox::{MOST_PIECES, Outbox},
    record::{Header, Kind},
    sockets::{Interest, Socket, Sockets},
};
use crate::{
    protocol::PeerId,
    secret::Secret,
    shm::{lane::CloseReason, ring::Corrupt},
};

/// A receiver acknowledges with each record that it sends, and by itself once this much is unacknowledged.
pub(super) const ACK_EVERY: usize = 256 << 10;
/// So many writes with no poll between them begin a burst, whose frames share packets.
const BURST: u8 = 3;

#[derive(Debug)]
pub(super) enum Connection {
    Dialling(Box<Dial>),
    Up(Socket),
    /// The peer is lost. Its last frames can still be read.
    Ended,
}

impl Connection {
    pub(super) fn sockets(&self) -> Vec<Socket> {
        match self {
            Self::Dialling(dial) => dial.sockets().collect(),
            Self::Up(socket) => vec![*socket],
            Self::Ended => Vec::new(),
        }
    }
}

/// How far a session has got.
#[derive(Clone, Copy, Debug)]
pub(super) enum Standing {
    /// We have yet to get through. The secret is the peer's, unless it is a listener.
    Calling(Call, Option<Secret>),
    /// The key is for later connections. The number is the peer's for us.
    Established(Secret, PeerId),
}

#[derive(Debug)]
pub(super) struct Session {
    pub(super) peer: PeerId,
    /// Who must answer. A listener's client does not know at first.
    pub(super) worker: Option<u64>,
    pub(super) standing: Standing,
    pub(super) connection: Connection,
    /// How many connections it has had.
    pub(super) epoch: u32,
    /// Where the peer may be called. The first is where it was last reached, or called from.
    pub(super) routes: Vec<SocketAddr>,
    /// The peer has answered at the first, and is gone if that refuses.
    pub(super) is_route_sure: bool,
    /// It is kept only in case the peer's rails fail, so it has no deadline.
    pub(super) is_spare: bool,
    /// It is an untrusted client, who is told nothing of our other interfaces.
    pub(super) is_stranger: bool,
    /// The engine knows the peer.
    pub(super) is_announced: bool,
    /// It is in `Tcp::ready`, and in `Tcp::busy`.
    pub(super) is_listed: bool,
    pub(super) is_busy: bool,
    /// It has been used since the last review of the busy ones.
    pub(super) is_fresh: bool,

    pub(super) inbox: Inbox,
    /// The frame at the front of that.
    pub(super) front: Option<(Header, Range<usize>)>,
    /// That frame's number in the RDMA lane.
    pub(super) number: u32,
    /// How much we have acknowledged, and whether a frame has come since.
    told: u64,
    pub(super) owes_ack: bool,
    is_hurried: bool,

    pub(super) outbox: Outbox,
    /// Where the last frame ends.
    pub(super) frames_end: u64,
    /// The kernel has no room, or the connection has failed.
    pub(super) is_blocked: bool,
    /// Why it has, if not by a reset. The kernel tells only the first call, and later reads see a plain end.
    pub(super) failure: Option<ErrorKind>,
    /// The writes since this round of polling.
    burst: (u8, u32),
    /// Nagle's algorithm is on.
    pub(super) is_coalescing: bool,
    /// It is in `Tcp::bursting`.
    pub(super) is_bursting: bool,
}

/// What has come to the front, other than a frame.
pub(super) enum Ending {
    Goodbye(CloseReason),
    Corrupt,
}

impl From<Corrupt> for Ending {
    fn from(_: Corrupt) -> Self {
        Self::Corrupt
    }
}

impl Session {
    pub(super) fn new(
        peer: PeerId,
        worker: Option<u64>,
        standing: Standing,
        routes: Vec<SocketAddr>,
    ) -> Self {
        Self {
            peer,
            worker,
            standing,
            connection: Connection::Ended,
            epoch: 0,
            routes,
            is_route_sure: false,
            is_spare: false,
            is_stranger: false,
            is_announced: false,
            is_listed: false,
            is_busy: false,
            is_fresh: false,
            inbox: Inbox::default(),
            front: None,
            number: 0,
            told: 0,
            owes_ack: false,
            is_hurried: false,
            outbox: Outbox::default(),
            frames_end: 0,
            is_blocked: false,
            failure: None,
            burst: (0, 0),
            is_coalescing: false,
            is_bursting: false,
        }
    }

    #[inline]
    pub(super) fn socket(&self) -> Option<Socket> {
        if let Connection::Up(socket) = self.connection { Some(socket) } else { None }
    }

    pub(super) fn is_established(&self) -> bool {
        matches!(self.standing, Standing::Established(..))
    }

    /// Whether the peer is known to have read every frame.
    pub(super) fn is_acknowledged(&self) -> bool {
        self.outbox.acked() >= self.frames_end && !self.outbox.is_abandoned
    }

    /// Whether it has, or its kernel has all that was sent.
    pub(super) fn is_delivered(&self, sockets: &dyn Sockets) -> bool {
        let is_in_kernel = |socket| self.outbox.is_written() && sockets.is_delivered(socket);
        (self.outbox.unacknowledged() == 0 && !self.outbox.is_abandoned)
            || self.socket().is_some_and(is_in_kernel)
    }

    #[inline]
    pub(super) fn is_ack_due(&self) -> bool {
        self.inbox.received - self.told >= ACK_EVERY as u64
    }

    /// For a record that is added in this `round`.
    #[inline]
    pub(super) fn header(&mut self, kind: Kind, len: usize, round: u32) -> Header {
        if self.burst.1 != round {
            self.burst = (0, round);
        }
        Header { kind, len, ack: self.inbox.received as u32, hurries: self.burst.0 + 1 >= BURST }
    }

    /// A record with a new [`header`](Self::header) has been added.
    #[inline]
    pub(super) fn note_added(&mut self, kind: Kind) {
        (self.told, self.owes_ack) = (self.inbox.received, false);
        if kind == Kind::Frame {
            self.frames_end = self.outbox.end();
        }
    }

    pub(super) fn add_control(&mut self, kind: Kind, word: u32, round: u32) {
        let header =
            self.header(kind, if kind == Kind::Ack { 0 } else { size_of_val(&word) }, round);
        self.outbox.push(header, |body| body.copy_from_slice(&word.to_le_bytes()[..header.len]));
        self.note_added(kind);
    }

    #[inline]
    pub(super) fn count_write(&mut self) {
        self.burst.0 = BURST.min(self.burst.0 + 1);
    }

    pub(super) fn end_burst(&mut self) {
        (self.burst.0, self.is_bursting) = (0, false);
    }

    #[inline]
    pub(super) fn is_in_burst(&self, round: u32) -> bool {
        self.burst == (BURST, round)
    }

    /// Gives the kernel all that it will take.
    pub(super) fn write(&mut self, sockets: &mut dyn Sockets) {
        let Some(socket) = self.socket() else { return };
        while !self.outbox.is_written() {
            let mut pieces = [IoSlice::new(&[]); MOST_PIECES];
            let count =
                pieces.iter_mut().zip(self.outbox.unwritten()).map(|(at, it)| *at = it).count();
            let offered: usize = pieces[..count].iter().map(|piece| piece.len()).sum();
            // If the connection has failed, what the peer sent before that is still to be read.
            let len = sockets.write(socket, &pieces[..count]).unwrap_or_else(|error| {
                let plain =
                    [ErrorKind::WouldBlock, ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
                self.failure =
                    self.failure.or(Some(error.kind()).filter(|kind| !plain.contains(kind)));
                0
            });
            self.outbox.advance(len);
            if len < offered {
                break;
            }
        }
        if self.is_blocked == self.outbox.is_written() {
            self.is_blocked ^= true;
            sockets.set_interest(
                socket,
                if self.is_blocked { Interest::BytesOrRoom } else { Interest::Bytes },
            );
        }
    }

    /// Reads once. `Some` if that gave bytes, and says whether there may be more.
    #[inline]
    pub(super) fn read(
        &mut self,
        sockets: &mut dyn Sockets,
        socket: Socket,
    ) -> io::Result<Option<bool>> {
        let room = self.inbox.room();
        match sockets.read(socket, room) {
            Ok(0) => Err(self.failure.unwrap_or(ErrorKind::ConnectionReset).into()),
            Ok(len) => {
                let is_full = len == room.len();
                self.inbox.advance(len, is_full);
                Ok(Some(is_full))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Takes the records before the next frame, and makes that the front.
    #[inline]
    pub(super) fn find_front(&mut self, sockets: &mut dyn Sockets) -> Result<(), Ending> {
        while let Some((header, body)) = self.inbox.front()? {
            self.outbox.acknowledge(header.ack)?;
            self.is_hurried |= header.hurries;
            if header.kind == Kind::Frame {
                (self.front, self.owes_ack) = (Some((header, body)), true);
                return Ok(());
            }
            let word = self.inbox.get(body).try_into().map_or(0, u32::from_le_bytes);
            self.inbox.pop(header);
            match header.kind {
                Kind::Renumber => self.number = word,
                Kind::Goodbye => {
                    return Err(CloseReason::from_repr(word as usize)
                        .map_or(Ending::Corrupt, Ending::Goodbye));
                }
                Kind::Frame | Kind::Ack => {}
            }
        }
        if let Some(socket) = self.socket().filter(|_| std::mem::take(&mut self.is_hurried)) {
            sockets.acknowledge_now(socket);
        }
        Ok(())
    }
}

/// By peer. Indexing is for a peer that has one.
#[derive(Debug, Default)]
pub(super) struct Sessions {
    all: Vec<Option<Box<Session>>>,
    pub(super) count: usize,
}

impl Sessions {
    pub(super) fn insert(&mut self, session: Session) {
        let at = session.peer.index();
        self.all.resize_with(self.all.len().max(at + 1), || None);
        self.count += usize::from(self.all[at].replace(Box::new(session)).is_none());
    }

    pub(super) fn remove(&mut self, peer: PeerId) -> Option<Box<Session>> {
        self.all.get_mut(peer.index())?.take_if(|it| it.peer == peer).inspect(|_| self.count -= 1)
    }

    #[inline]
    pub(super) fn get(&self, peer: PeerId) -> Option<&Session> {
        self.all.get(peer.index())?.as_deref().filter(|it| it.peer == peer)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, peer: PeerId) -> Option<&mut Session> {
        self.all.get_mut(peer.index())?.as_deref_mut().filter(|it| it.peer == peer)
    }

    pub(super) fn peers(&self) -> Vec<PeerId> {
        self.all.iter().flatten().map(|session| session.peer).collect()
    }
}

impl Index<PeerId> for Sessions {
    type Output = Session;

    #[inline]
    fn index(&self, peer: PeerId) -> &Session {
        self.get(peer).expect("the peer has a session")
    }
}

impl IndexMut<PeerId> for Sessions {
    #[inline]
    fn index_mut(&mut self, peer: PeerId) -> &mut Session {
        self.get_mut(peer).expect("the peer has a session")
    }
}
