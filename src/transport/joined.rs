//! A worker's whole transport: its node, and the lanes that reach beyond that.
//!
//! The node is asked first, and shared memory is called directly, so that a frame between local peers costs
//! nothing for the others. What is not listed here is the node's alone, and is reached through `Deref`.

use std::{
    net::SocketAddr,
    ops::{Deref, DerefMut, Range},
    time::Duration,
};

use super::{
    Roster,
    interface::*,
    local::Local,
    network::Network,
    remote::Remote,
    tcp::{Applicant, LEAST_BATCHED, LEAST_LENT, Tcp},
};
use crate::{
    address::Address,
    error::Loss,
    mover::Mover,
    protocol::{OpId, PeerId, wire::Head},
    shm::{
        lane::CloseReason,
        ring::{Consumer, Corrupt},
    },
};

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "the hot path is spared a pointer")]
#[repr(u8)]
pub(crate) enum AnyNode {
    Local(Local),
    Other(Box<dyn Node>),
}

/// Calls a method of the node, with no indirect call for the real one.
macro_rules! on_node {
    ($any:expr, $node:ident => $call:expr) => {
        match $any {
            AnyNode::Local($node) => $call,
            AnyNode::Other($node) => $call,
        }
    };
}

#[derive(Debug)]
pub(crate) struct Transport {
    node: AnyNode,
    /// Whether the remote lanes must be polled. It never changes during a round.
    has_remotes: bool,
    remote: Box<Remote>,
    /// This round's lanes, unless they are all the real node's.
    ready: Vec<PeerId>,
    remotes_lead: bool,
}

impl Transport {
    pub(crate) fn new(node: AnyNode, remote: Remote) -> Self {
        let (has_remotes, remote) = (remote.is_in_use(), Box::new(remote));
        Self { node, has_remotes, remote, ready: Vec::new(), remotes_lead: false }
    }

    pub(crate) fn address(&self) -> &Address {
        self.roster().own()
    }

    pub(crate) fn remote(&self) -> &Remote {
        &self.remote
    }

    /// The RDMA ports, which move bulk bytes as well as frames.
    pub(crate) fn rails(&self) -> Option<&Network> {
        self.remote.rails.as_ref()
    }

    pub(crate) fn rails_mut(&mut self) -> Option<&mut Network> {
        self.remote.rails.as_mut()
    }

    /// For listeners.
    pub(crate) fn tcp_mut(&mut self) -> Option<&mut Tcp> {
        self.remote.tcp.as_mut()
    }

    pub(crate) fn has_remotes(&self) -> bool {
        self.has_remotes
    }

    /// Whether the peer's lane is not the node's.
    #[inline]
    pub(crate) fn is_remote(&self, peer: PeerId) -> bool {
        self.remote.carries(peer)
    }

    /// The peer at `address`, which need not exist. It costs a table entry and nothing else.
    pub(crate) fn resolve(&mut self, address: &Address) -> Option<PeerId> {
        crate::usage::note();
        let roster = on_node!(&mut self.node, node => node.roster_mut());
        let peer = roster.resolve(address)?;
        if peer != PeerId::OWN
            && !roster.own().is_beside(address)
            && !self.remote.carries(peer)
            && !roster.has_ended(peer)
        {
            // If there is no lane, the dial says why.
            _ = self.remote.choose(peer, roster);
        }
        Some(peer)
    }

    /// Tells the rails of a local peer that they may serve by loopback.
    pub(crate) fn introduce_for_loopback(&mut self, peer: PeerId, address: &Address) {
        let roster = on_node!(&self.node, node => node.roster());
        if let Some(rails) = self.remote.rails.as_mut().filter(|_| roster.own().is_beside(address))
        {
            rails.introduce(peer, address, false, roster);
        }
    }

    pub(crate) fn dial(&mut self, peer: PeerId) {
        match self.is_remote(peer) {
            true => self.with_remote(|remote, roster| remote.dial(peer, roster)),
            false => (**self).dial(peer),
        }
    }

    /// Calls a listener at any of `routes`, whose owner is given `word`.
    pub(crate) fn dial_listener(&mut self, routes: Vec<SocketAddr>, word: u64) -> Option<PeerId> {
        let peer = self.add_stranger()?;
        self.with_remote(|remote, roster| remote.dial_listener(peer, routes, word, roster));
        Some(peer)
    }

    pub(crate) fn accept(&mut self, applicant: Applicant, is_trusted: bool) -> Option<PeerId> {
        let peer = self.add_stranger()?;
        self.with_remote(|remote, roster| remote.accept(applicant, peer, is_trusted, roster));
        Some(peer)
    }

    /// Whether what has been sent to the peer would reach it if we left now.
    pub(crate) fn is_delivered(&self, peer: PeerId) -> bool {
        self.remote.is_delivered(peer)
    }

    pub(crate) fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        self.roster_mut().end(peer);
        // First, so that a loopback peer has stopped reading before it hears that we have left.
        self.remote.leave(peer, reason);
        (**self).leave(peer, reason);
    }

    /// Frees the place of a peer that has been left. False if that is not possible yet.
    pub(crate) fn release(&mut self, peer: PeerId) -> bool {
        let is_free = self.remote.release(peer) && (**self).release(peer);
        if is_free {
            self.roster_mut().release(peer);
        }
        is_free
    }

    pub(crate) fn close_remotes(&mut self, reason: CloseReason) {
        self.remote.close(reason);
    }

    pub(crate) fn is_closing(&mut self) -> bool {
        self.remote.is_closing()
    }

    /// For a forked child, in which their memory is missing and their queues are the parent's.
    pub(crate) fn leak_remotes(&mut self) {
        std::mem::forget(std::mem::take(&mut self.remote));
    }

    /// A hint that a frame is about to be sent.
    #[inline(always)]
    pub(crate) fn warm(&mut self, peer: PeerId) {
        if let AnyNode::Local(local) = &mut self.node
            && let Some(link) = local.rings.link_mut(peer)
        {
            link.lane.outbound.warm();
        }
    }

    /// Writes a short frame, if that takes no call: the lane is a ring, and is known to have room.
    #[inline(always)]
    pub(crate) fn send_line(&mut self, peer: PeerId, head: &Head, payload: &[u8]) -> bool {
        let AnyNode::Local(local) = &mut self.node else { return false };
        local.sending_to(peer).is_some_and(
            #[inline(always)]
            |it| it.send_line(head.bytes(), payload),
        )
    }

    /// Writes a frame, unless the lane is full.
    #[inline(always)]
    pub(crate) fn send(&mut self, peer: PeerId, head: &Head, payload: &[u8]) -> bool {
        if let AnyNode::Local(local) = &mut self.node
            && let Some(connection) = local.sending_to(peer)
            && connection.send(head, payload)
        {
            return true;
        }
        self.send_indirectly(peer, *head, payload.len(), move |room| room.copy_from_slice(payload))
    }

    /// The same, with `write` making the payload in place. It is called only on success.
    #[inline(always)]
    pub(crate) fn send_with(
        &mut self,
        peer: PeerId,
        head: &Head,
        len: usize,
        mut write: impl FnMut(&mut [u8]),
    ) -> bool {
        if let AnyNode::Local(local) = &mut self.node
            && let Some(connection) = local.sending_to(peer)
            && connection.send_with(head, len, &mut write)
        {
            return true;
        }
        self.send_indirectly(peer, *head, len, write)
    }

    /// Like [`send`](Self::send), but the lane may use the payload where it lies.
    ///
    /// # Safety
    /// It stays valid and unchanged until its send's [`hold`](Self::hold) is over, or the peer has been left.
    #[inline(always)]
    pub(crate) unsafe fn lend(&mut self, peer: PeerId, head: &Head, payload: &[u8]) -> bool {
        if self.has_remotes && payload.len() >= LEAST_LENT && self.remote.is_over_tcp(peer) {
            // SAFETY: the caller's promise.
            return self.remote.send_by_tcp(peer, |tcp| unsafe { tcp.lend(peer, head, payload) });
        }
        self.send(peer, head, payload)
    }

    /// For a send of `len` bytes whose last frame has been written. If this says true, it is not over until
    /// [`next_returned`](Self::next_returned) gives it.
    #[inline(always)]
    pub(crate) fn hold(&mut self, peer: PeerId, op: OpId, len: usize) -> bool {
        self.has_remotes
            && len >= LEAST_BATCHED
            && self.tcp_mut().is_some_and(|tcp| tcp.hold(peer, op))
    }

    /// Whether a message of this length had better be queued than injected, so that it can share a packet.
    #[inline(always)]
    pub(crate) fn would_batch(&self, peer: PeerId, len: usize) -> bool {
        self.has_remotes
            && len >= LEAST_BATCHED
            && self.remote.is_over_tcp(peer)
            && self.remote.tcp.as_ref().is_some_and(|tcp| tcp.is_in_burst(peer))
    }

    /// With its peer, and whether it has succeeded.
    pub(crate) fn next_returned(&mut self) -> Option<(PeerId, OpId, bool)> {
        self.tcp_mut()?.next_returned()
    }

    /// How many bytes to write to the peer in a round. Each write to a socket ends with a short packet.
    #[inline(always)]
    pub(crate) fn most_in_round(&self, peer: PeerId, usual: usize) -> usize {
        if self.has_remotes && self.remote.is_over_tcp(peer) { 4 * usual } else { usual }
    }

    /// Lets the frames for one peer gather until [`uncork`](Self::uncork), so that they take one system call.
    #[inline(always)]
    pub(crate) fn cork(&mut self) {
        if self.has_remotes {
            self.tcp_mut().into_iter().for_each(Tcp::cork);
        }
    }

    #[inline(always)]
    pub(crate) fn uncork(&mut self, peer: PeerId) {
        if self.has_remotes {
            self.tcp_mut().into_iter().for_each(|tcp| tcp.uncork(peer));
        }
    }

    /// Starts a round of polling, and says how many lanes may hold frames.
    #[inline(always)]
    pub(crate) fn begin_round(&mut self) -> usize {
        match &mut self.node {
            AnyNode::Local(local) if !self.has_remotes => local.poll().len(),
            _ => self.poll_all(),
        }
    }

    /// The peer whose ring alone has been worth polling, as of the last round.
    #[inline(always)]
    pub(crate) fn only_busy_peer(&self) -> Option<PeerId> {
        let AnyNode::Local(local) = &self.node else { return None };
        if let &[peer] = local.rings.ready() { Some(peer) } else { None }
    }

    /// As [`Rings::glance`](super::local::rings::Rings::glance). `None` too if any lane is not a ring.
    #[inline(always)]
    pub(crate) fn glance(&self) -> Option<Option<PeerId>> {
        match &self.node {
            AnyNode::Local(local) if !self.has_remotes => local.rings.glance(),
            _ => None,
        }
    }

    /// Whether no sender would be held up if the lanes were left unread for now.
    #[inline]
    pub(crate) fn can_wait(&self) -> bool {
        matches!(&self.node, AnyNode::Local(it) if !self.has_remotes && it.rings.can_wait())
    }

    #[inline]
    pub(crate) fn set_backlogged(&mut self, peer: PeerId, backlogged: bool) {
        on_node!(&mut self.node, node => node.set_backlogged(peer, backlogged));
    }

    /// One of the round's lanes.
    #[inline(always)]
    pub(crate) fn ready(&self, at: usize) -> PeerId {
        match &self.node {
            AnyNode::Local(local) if !self.has_remotes => local.rings.ready()[at],
            _ => self.ready[at],
        }
    }

    /// The oldest frame from `peer`. With `to_answer`, it also warms the way back.
    #[inline(always)]
    pub(crate) fn peek(&mut self, peer: PeerId, to_answer: bool) -> Result<Option<&[u8]>, Corrupt> {
        let node = match &mut self.node {
            AnyNode::Local(local) => match local.rings.reader(peer) {
                Some(reader) => return reader.peek(to_answer),
                None => None,
            },
            AnyNode::Other(node) => Some(node),
        };
        peek_indirectly(&mut self.remote, node, peer)
    }

    /// The peer's inbound ring, if its lane has one that may be read.
    #[inline(always)]
    pub(crate) fn ring(&mut self, peer: PeerId) -> Option<&mut Consumer> {
        let AnyNode::Local(local) = &mut self.node else { return None };
        Some(local.rings.reader(peer)?.ring())
    }

    /// Removes the frame that `peek` found.
    #[inline(always)]
    pub(crate) fn pop(&mut self, peer: PeerId) {
        if let AnyNode::Local(local) = &mut self.node
            && let Some(link) = local.rings.link_mut(peer)
        {
            return link.lane.inbound.pop();
        }
        self.take_indirectly(peer, 0..0);
    }

    /// The same, and lends part of it. See [`Lanes::take`].
    #[inline(always)]
    pub(crate) fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        if self.has_remotes {
            return self.take_indirectly(peer, range);
        }
        on_node!(&mut self.node, node => node.take(peer, range))
    }

    /// [`Bulk::approach`], with no indirect call.
    #[inline(always)]
    pub(crate) fn approach(
        &mut self,
        peer: PeerId,
        mover: Mover,
        len: usize,
        to: Direction,
    ) -> Result<(), MoveError> {
        on_node!(&mut self.node, node => node.approach(peer, mover, len, to))
    }

    #[inline(always)]
    pub(crate) fn peer_heap(&mut self, peer: PeerId, len: usize) -> Result<*mut u8, MoveError> {
        on_node!(&mut self.node, node => node.peer_heap(peer, len))
    }

    #[inline(always)]
    pub(crate) fn tick_due(&mut self) -> bool {
        on_node!(&mut self.node, node => node.tick_due())
            || (self.has_remotes && self.remote.is_due())
    }

    #[inline(always)]
    pub(crate) fn tick_due_for_send(&mut self) -> (bool, u8) {
        on_node!(&mut self.node, node => (node.tick_due(), node.sends_to_skip()))
    }

    #[inline(always)]
    pub(crate) fn pause(&mut self, idleness: &mut Idleness) -> Next {
        on_node!(&mut self.node, node => node.pause(idleness))
    }

    pub(crate) fn tick(&mut self) {
        (**self).tick();
        self.tick_remotes();
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        loop {
            while let Some(peer) = self.remote.next_nearby() {
                (**self).dial(peer);
            }
            match (**self).next_event() {
                Some(Event::Opened(peer, ..)) if !self.remote.hand_over(peer) => {
                    return Some(Event::Lost(
                        peer,
                        Loss::Refused("it has called by two lanes at once".into()),
                    ));
                }
                Some(Event::Lost(peer, Loss::Unreachable(first)))
                    if (**self).is_elsewhere(peer) && !self.roster().has_ended(peer) =>
                {
                    if let Err(rest) =
                        self.with_remote(|remote, roster| remote.take_over(peer, roster))
                    {
                        return Some(Event::Lost(
                            peer,
                            Loss::Unreachable(format!("{first}. And {rest}").into()),
                        ));
                    }
                }
                event => return event.or_else(|| self.remote.next_event()),
            }
        }
    }

    pub(crate) fn prepare_sleep(&mut self, blocked: &[PeerId]) {
        (**self).prepare_sleep(blocked);
        self.remote.prepare_sleep(blocked, false);
    }

    /// Has their next news call the service.
    pub(crate) fn arm_remotes(&mut self, blocked: &[PeerId]) {
        self.remote.prepare_sleep(blocked, true);
    }

    pub(crate) fn sleep(&mut self, timeout: Duration) {
        let timer = self.next_timer();
        (**self).sleep(timeout, timer);
        self.tick_remotes();
    }

    pub(crate) fn arm(&mut self, longest: Duration) -> Option<Duration> {
        let longest = Some(longest.min(self.next_timer())).filter(|longest| !longest.is_zero())?;
        (**self).arm(longest)
    }

    pub(crate) fn next_timer(&self) -> Duration {
        self.remote.longest_sleep()
    }

    pub(crate) fn tick_remotes(&mut self) {
        self.with_remote(Remote::tick);
    }

    fn with_remote<R>(&mut self, call: impl FnOnce(&mut Remote, &mut Roster) -> R) -> R {
        let result = call(&mut self.remote, on_node!(&mut self.node, node => node.roster_mut()));
        self.has_remotes = self.remote.is_in_use();
        result
    }

    /// A peer whose address its handshake will tell.
    fn add_stranger(&mut self) -> Option<PeerId> {
        crate::usage::note();
        self.roster_mut().add(Address::new(0, Address::NO_HOST).into())
    }

    #[inline(never)]
    fn take_indirectly(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        if self.is_remote(peer) {
            self.remote.take(peer, range)
        } else {
            (**self).take(peer, range)
        }
    }

    #[inline(never)]
    fn send_indirectly(
        &mut self,
        peer: PeerId,
        head: Head,
        len: usize,
        mut write: impl FnMut(&mut [u8]),
    ) -> bool {
        match self.is_remote(peer) {
            true => self.remote.send_with(peer, &head, len, &mut write),
            false => (**self).send_with(peer, &head, len, &mut write),
        }
    }

    #[inline(never)]
    fn poll_all(&mut self) -> usize {
        self.ready.clear();
        self.ready.extend(on_node!(&mut self.node, node => node.poll()));
        let local = self.ready.len();
        if self.has_remotes {
            self.ready.extend(self.remote.poll());
        }
        // The first lane gets a receive from any source, so the kinds take turns.
        self.remotes_lead ^= true;
        self.ready.rotate_left(if self.remotes_lead { local } else { 0 });
        self.ready.len()
    }
}

#[inline(never)]
fn peek_indirectly<'a>(
    remote: &'a mut Remote,
    node: Option<&'a mut Box<dyn Node>>,
    peer: PeerId,
) -> Result<Option<&'a [u8]>, Corrupt> {
    match remote.carries(peer) {
        true => remote.peek(peer),
        false => node.map_or(Ok(None), |node| node.peek(peer)),
    }
}

impl Deref for Transport {
    type Target = dyn Node;

    #[inline(always)]
    fn deref(&self) -> &dyn Node {
        match &self.node {
            AnyNode::Local(local) => local,
            AnyNode::Other(node) => &**node,
        }
    }
}

impl DerefMut for Transport {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut dyn Node {
        match &mut self.node {
            AnyNode::Local(local) => local,
            AnyNode::Other(node) => &mut **node,
        }
    }
}
