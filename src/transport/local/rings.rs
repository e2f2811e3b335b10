//! The open pairs of rings, and which of them are worth looking at.
//!
//! A quiet lane costs nothing: its sender rings the doorbell. A lane that rings often is polled
//! instead, until it goes idle or the worker sleeps. Its sender may miss that change, so the lane is then *in doubt*
//! until a heavy fence, and the worker looks at it again now and then. `doubt` says when.

use crate::{
    protocol::{PeerId, wire::Head},
    shm::{
        copy::{copy_slice, copy_words},
        doorbell::{self, Doorbell},
        fence::Fences,
        lane::CloseReason,
        link::Link,
        ring::{Consumer, Corrupt},
    },
};

/// A lane that rings this often between two sleeps or reviews is polled.
const RINGS_TO_POLL: u32 = 8;
const MOST_POLLED: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Attention {
    /// Not in the ready list.
    Quiet,
    /// In the list, until it is found empty.
    Rung,
    /// Found empty, and about to leave the list.
    Drained,
    Polled,
}

#[derive(Debug)]
pub(crate) struct Connection {
    peer: PeerId,
    link: Link,
    attention: Attention,
    /// How often it has rung, and in which period.
    rings: (u32, u64),
    /// The inbound ring's position at the last review.
    reviewed: u64,
    is_in_doubt: bool,
    /// What the peer was last told of our backlog.
    backlogged: bool,
    /// We have left, and hold the link only until the peer lets go of our buffers.
    left: bool,
    /// The peer has left, or died.
    silent: bool,
}

impl Connection {
    /// Writes a frame of one line, if that takes no call.
    #[inline(always)]
    pub(crate) fn send_line(&mut self, head: &[u8], payload: &[u8]) -> bool {
        let lane = &mut self.link.lane;
        let sent = lane.outbound.push_line(head, payload);
        if sent {
            lane.notify();
        }
        sent
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, head: &Head, payload: &[u8]) -> bool {
        match *head {
            Head::Long(long) => self.link.lane.send(
                #[inline(always)]
                |ring| ring.push_aligned(&long, payload),
            ),
            Head::Short(_) => self.send_with(
                head,
                payload.len(),
                #[inline(always)]
                |room| copy_slice(payload, room),
            ),
        }
    }

    #[inline(always)]
    pub(crate) fn send_with(
        &mut self,
        head: &Head,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> bool {
        let head = head.bytes();
        self.link.lane.send(
            #[inline(always)]
            |ring| {
                ring.push_with(
                    head.len() + len,
                    #[inline(always)]
                    |frame| {
                        let (start, payload) = frame.split_at_mut(head.len());
                        write(payload);
                        copy_words(head, start);
                    },
                )
            },
        )
    }

    #[cold]
    fn give_room(&mut self) {
        // A corrupt mark stays where it is, for the next peek to find.
        _ = self.link.lane.look(|_| ());
    }
}

/// The reading end of a connection that we have not left.
pub(crate) struct Reader<'a> {
    connection: &'a mut Connection,
    stale: &'a mut bool,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub(crate) fn ring(self) -> &'a mut Consumer {
        if self.connection.link.lane.inbound.owes_room() {
            self.connection.give_room();
        }
        &mut self.connection.link.lane.inbound
    }

    /// With `to_answer`, it warms the way back as soon as it has a frame.
    #[inline(always)]
    pub(crate) fn peek(self, to_answer: bool) -> Result<Option<&'a [u8]>, Corrupt> {
        let Connection { link, attention, .. } = self.connection;
        let frame = link.lane.look(|outbound| {
            if to_answer {
                outbound.warm()
            }
        })?;
        if frame.is_none() && *attention == Attention::Rung {
            (*attention, *self.stale) = (Attention::Drained, true);
        }
        Ok(frame)
    }
}

#[derive(Debug)]
pub(crate) struct Rings {
    connections: Vec<Option<Box<Connection>>>,
    ready: Vec<PeerId>,
    /// Some lanes in `ready` no longer belong there.
    stale: bool,
    in_doubt: Vec<PeerId>,
    doorbell: Doorbell,
    fences: Fences,
    /// Counts sleeps and reviews.
    period: u64,
    /// The doorbell has been answered since `prepare_sleep`.
    answered: bool,
}

impl Rings {
    pub(super) fn new(doorbell: Doorbell, fences: Fences) -> Self {
        Self {
            connections: Vec::new(),
            ready: Vec::new(),
            stale: false,
            in_doubt: Vec::new(),
            doorbell,
            fences,
            period: 0,
            answered: false,
        }
    }

    pub(super) fn open(&mut self, peer: PeerId, link: Link) {
        self.connections.resize_with(self.connections.len().max(peer.index() + 1), || None);
        self.connections[peer.index()] = Some(Box::new(Connection {
            peer,
            link,
            // It may have rung before we knew it.
            attention: Attention::Rung,
            rings: (0, 0),
            reviewed: 0,
            is_in_doubt: false,
            backlogged: false,
            left: false,
            silent: false,
        }));
        // The last peer in its place may still be listed.
        self.ready.retain(|other| other.index() != peer.index());
        self.ready.push(peer);
    }

    pub(super) fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        if let Some(connection) = self.get_mut(peer) {
            connection.link.lane.leave(reason);
            connection.link.socket().finish();
            connection.left = true;
            self.stale = true;
        }
    }

    pub(super) fn note_silence(&mut self, peer: PeerId) {
        if let Some(connection) = self.get_mut(peer) {
            connection.link.unwatch();
            connection.silent = true;
        }
    }

    pub(super) fn is_silent(&self, peer: PeerId) -> bool {
        self.get(peer).is_none_or(|connection| connection.silent)
    }

    pub(super) fn forget(&mut self, peer: PeerId) {
        self.connections.get_mut(peer.index()).and_then(Option::take);
        self.stale = true;
    }

    /// For a frame that is soon to be sent. A peer that we poll is likely to poll us, and its lines are at hand.
    pub(super) fn warm_if_quiet(&self, peer: PeerId) {
        let quiet = self.get(peer).filter(|it| it.attention != Attention::Polled);
        quiet.inspect(|connection| connection.link.lane.warm_all());
    }

    pub(super) fn link(&self, peer: PeerId) -> Option<&Link> {
        self.get(peer).map(|connection| &connection.link)
    }

    #[inline(always)]
    pub(crate) fn link_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.get_mut(peer).map(|connection| &mut connection.link)
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> &[PeerId] {
        if self.stale || self.ready.len() > 1 || self.doorbell.has_rung() {
            self.update_ready();
        }
        &self.ready
    }

    #[inline(always)]
    pub(crate) fn reader(&mut self, peer: PeerId) -> Option<Reader<'_>> {
        let connection = self.connections.get_mut(peer.index())?.as_deref_mut()?;
        (!connection.left).then_some(Reader { connection, stale: &mut self.stale })
    }

    #[inline(always)]
    pub(crate) fn ready(&self) -> &[PeerId] {
        &self.ready
    }

    /// The first lane that may have a frame. `None` if the list of those worth a look is out of date.
    #[inline(always)]
    pub(crate) fn glance(&self) -> Option<Option<PeerId>> {
        let may_have_frame =
            |&peer: &PeerId| self.get(peer).is_none_or(|it| it.link.lane.inbound.may_have_frame());
        (!self.stale && !self.doorbell.has_rung())
            .then(|| self.ready.iter().copied().find(may_have_frame))
    }

    pub(crate) fn set_backlogged(&mut self, peer: PeerId, backlogged: bool) {
        if let Some(connection) = self.get_mut(peer).filter(|it| it.backlogged != backlogged) {
            connection.backlogged = backlogged;
            connection.link.lane.set_backlogged(backlogged);
        }
    }

    /// Whether only one peer is sending, and is not short of room.
    pub(crate) fn can_wait(&self) -> bool {
        let has_room = |peer| self.link(peer).is_some_and(|it| !it.lane.peer_is_backlogged());
        matches!(self.ready[..], [peer] if has_room(peer)) && !self.doorbell.has_rung()
    }

    /// Stops polling the lanes that have had no frame since the last call. Says whether that has raised a doubt.
    pub(super) fn stop_polling_idle(&mut self) -> bool {
        self.stop_polling(|connection| {
            let position = connection.link.lane.inbound.position();
            std::mem::replace(&mut connection.reviewed, position) == position
        })
    }

    /// Says whether it has raised a doubt of the wake-up.
    pub(super) fn prepare_sleep(&mut self, blocked: &[PeerId]) -> bool {
        self.answered = false;
        let asks = blocked.iter().filter_map(|&peer| self.link(peer));
        (asks.filter(|link| link.lane.ask_for_room()).count() != 0) | self.stop_polling(|_| true)
    }

    /// Has the next round look at the lanes in doubt.
    pub(super) fn look_again(&mut self) {
        for &peer in &self.in_doubt {
            let Some(connection) = self.connections[peer.index()].as_mut().filter(|it| !it.left)
            else {
                continue;
            };
            if connection.attention == Attention::Quiet {
                self.ready.push(connection.peer);
            }
            if connection.attention != Attention::Polled {
                connection.attention = Attention::Rung;
            }
        }
    }

    /// Ends every doubt, once there has been another round. False if the kernel has refused.
    pub(super) fn make_sure(&mut self) -> bool {
        let is_sure = self.fences.heavy();
        self.look_again();
        for peer in self.in_doubt.extract_if(.., |_| is_sure) {
            self.connections[peer.index()].iter_mut().for_each(|it| it.is_in_doubt = false);
        }
        is_sure
    }

    /// Runs `wait`, unless the doorbell has rung since `prepare_sleep`. Even a ring that has been
    /// answered counts: it may have used up a request for room, and brought too little.
    pub(super) fn sleep(&self, wait: impl FnOnce()) {
        if !self.answered {
            self.doorbell.sleep_unless_rung(wait);
        }
    }

    /// The same for a caller that waits by itself. True if it may; the next round ends the sleep.
    pub(super) fn fall_asleep(&self) -> bool {
        !self.answered && self.doorbell.fall_asleep()
    }

    /// Leaves the chosen lanes to the doorbell. Says whether there were any.
    fn stop_polling(&mut self, mut chosen: impl FnMut(&mut Connection) -> bool) -> bool {
        self.period += 1;
        let mut any = false;
        for &peer in &self.ready {
            if let Some(connection) = &mut self.connections[peer.index()]
                && connection.attention == Attention::Polled
                && chosen(connection)
            {
                connection.link.lane.set_polled(false);
                (connection.attention, any) = (Attention::Rung, true);
                if !std::mem::replace(&mut connection.is_in_doubt, true) {
                    self.in_doubt.push(peer);
                }
            }
        }
        any
    }

    #[inline(never)]
    fn update_ready(&mut self) {
        let Self { connections, ready, fences, period, .. } = self;
        if std::mem::take(&mut self.stale) {
            ready.retain(|peer| {
                let Some(connection) = &mut connections[peer.index()] else { return false };
                if connection.left || connection.attention == Attention::Drained {
                    connection.attention = Attention::Quiet;
                }
                connection.attention != Attention::Quiet
            });
        }
        if !ready.is_empty() {
            ready.rotate_left(1);
        }
        if !self.doorbell.has_rung() {
            return;
        }
        self.answered = true;
        self.doorbell.answer(|bit| {
            for number in (bit..connections.len()).step_by(doorbell::BITS) {
                let Some(connection) = connections[number].as_mut().filter(|c| !c.left) else {
                    continue;
                };
                if connection.attention == Attention::Quiet {
                    connection.attention = Attention::Rung;
                    ready.push(connection.peer);
                    connection.link.lane.warm_inbound();
                }
                let (rings, counted_in) = connection.rings;
                connection.rings =
                    (if counted_in == *period { rings.saturating_add(1) } else { 1 }, *period);
                if connection.rings.0 >= RINGS_TO_POLL
                    && ready.len() <= MOST_POLLED
                    && fences.has_heavy()
                {
                    connection.attention = Attention::Polled;
                    connection.link.lane.set_polled(true);
                }
            }
        });
    }

    #[inline(always)]
    fn get(&self, peer: PeerId) -> Option<&Connection> {
        self.connections.get(peer.index())?.as_deref()
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, peer: PeerId) -> Option<&mut Connection> {
        self.connections.get_mut(peer.index())?.as_deref_mut()
    }
}
