//! A worker's whole transport: its node, and the kinds of lane that reach beyond that.
//!
//! A peer's lane is of exactly one kind. The node is asked first, and shared memory is called
//! directly, so that a frame between local peers costs nothing for the others. What is not listed
//! here is the node's alone, and is reached through `Deref`.

use std::{
    any::Any,
    ops::{Deref, DerefMut, Range},
    time::Duration,
};

use super::{interface::*, local::Local, network::Network};
use crate::{
    address::Address,
    mover::Mover,
    protocol::{PeerId, wire::Head},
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
    /// In order of preference.
    remotes: Vec<Box<dyn RemoteLanes>>,
    /// This round's lanes, unless they are all the real node's.
    ready: Vec<PeerId>,
    remotes_lead: bool,
}

impl Transport {
    pub(crate) fn new(node: AnyNode, remotes: Vec<Box<dyn RemoteLanes>>) -> Self {
        Self { node, remotes, ready: Vec::new(), remotes_lead: false }
    }

    pub(crate) fn address(&self) -> Address {
        let mut address = (**self).address();
        self.remotes.iter().for_each(|lanes| lanes.advertise(&mut address));
        address
    }

    /// The RDMA ports, which move bulk bytes as well as frames.
    pub(crate) fn rails(&self) -> Option<&Network> {
        self.remotes.iter().find_map(|lanes| (&**lanes as &dyn Any).downcast_ref())
    }

    pub(crate) fn rails_mut(&mut self) -> Option<&mut Network> {
        self.remotes.iter_mut().find_map(|lanes| (&mut **lanes as &mut dyn Any).downcast_mut())
    }

    pub(crate) fn has_remotes(&self) -> bool {
        !self.remotes.is_empty()
    }

    /// Whether the peer's lane is not the node's.
    #[inline]
    pub(crate) fn is_remote(&self, peer: PeerId) -> bool {
        self.remotes.iter().any(|lanes| lanes.carries(peer))
    }

    pub(crate) fn resolve(&mut self, address: &Address) -> PeerId {
        let peer = (**self).resolve(address);
        if !self.remotes.is_empty() && !(**self).address().is_beside(address) {
            self.remotes.iter_mut().for_each(|lanes| lanes.introduce(peer, address));
        }
        peer
    }

    pub(crate) fn dial(&mut self, peer: PeerId) {
        self.lanes_to(peer).dial(peer);
    }

    pub(crate) fn leave(&mut self, peer: PeerId, reason: CloseReason) {
        // First, so that a loopback peer has stopped reading before it hears that we have left.
        self.remotes.iter_mut().for_each(|lanes| lanes.leave(peer, reason));
        (**self).leave(peer, reason);
    }

    pub(crate) fn close_remotes(&mut self, reason: CloseReason) {
        self.remotes.iter_mut().for_each(|lanes| lanes.close(reason));
    }

    pub(crate) fn is_closing(&mut self) -> bool {
        self.remotes.iter_mut().any(|lanes| lanes.is_closing())
    }

    /// For a forked child, in which their memory is missing and their queues are the parent's.
    pub(crate) fn leak_remotes(&mut self) {
        std::mem::forget(std::mem::take(&mut self.remotes));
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
        {
            return connection.send(head, payload);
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
        write: impl FnMut(&mut [u8]),
    ) -> bool {
        if let AnyNode::Local(local) = &mut self.node
            && let Some(connection) = local.sending_to(peer)
        {
            return connection.send_with(head, len, write);
        }
        self.send_indirectly(peer, *head, len, write)
    }

    /// Starts a round of polling, and says how many lanes may hold frames.
    #[inline(always)]
    pub(crate) fn begin_round(&mut self) -> usize {
        match &mut self.node {
            AnyNode::Local(local) if self.remotes.is_empty() => local.poll().len(),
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
            AnyNode::Local(local) if self.remotes.is_empty() => local.rings.glance(),
            _ => None,
        }
    }

    /// Whether no sender would be held up if the lanes were left unread for now.
    #[inline]
    pub(crate) fn can_wait(&self) -> bool {
        matches!(&self.node, AnyNode::Local(it) if self.remotes.is_empty() && it.rings.can_wait())
    }

    #[inline]
    pub(crate) fn set_backlogged(&mut self, peer: PeerId, backlogged: bool) {
        on_node!(&mut self.node, node => node.set_backlogged(peer, backlogged));
    }

    /// One of the round's lanes.
    #[inline(always)]
    pub(crate) fn ready(&self, at: usize) -> PeerId {
        match &self.node {
            AnyNode::Local(local) if self.remotes.is_empty() => local.rings.ready()[at],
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
        peek_indirectly(&mut self.remotes, node, peer)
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
        self.lanes_to(peer).take(peer, 0..0);
    }

    /// The same, and lends part of it. See [`Lanes::take`].
    #[inline(always)]
    pub(crate) fn take(&mut self, peer: PeerId, range: Range<usize>) -> &[u8] {
        match self.remotes.iter_mut().find(|lanes| lanes.carries(peer)) {
            Some(lanes) => lanes.take(peer, range),
            None => on_node!(&mut self.node, node => node.take(peer, range)),
        }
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
            || self.remotes.iter().any(|lanes| lanes.is_due())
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
        (**self).next_event().or_else(|| self.remotes.iter_mut().find_map(|it| it.next_event()))
    }

    pub(crate) fn prepare_sleep(&mut self, blocked: &[PeerId]) {
        (**self).prepare_sleep(blocked);
        self.arm_remotes(blocked);
    }

    pub(crate) fn arm_remotes(&mut self, blocked: &[PeerId]) {
        self.remotes.iter_mut().for_each(|lanes| lanes.prepare_sleep(blocked));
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
        self.remotes.iter().map(|lanes| lanes.longest_sleep()).min().unwrap_or(Duration::MAX)
    }

    pub(crate) fn tick_remotes(&mut self) {
        for lanes in &mut self.remotes {
            lanes.tick(&mut |address| on_node!(&mut self.node, node => node.resolve(address)));
        }
    }

    #[inline(never)]
    fn lanes_to(&mut self, peer: PeerId) -> &mut dyn Lanes {
        match self.remotes.iter().position(|lanes| lanes.carries(peer)) {
            Some(at) => &mut *self.remotes[at],
            None => &mut **self,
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
        self.lanes_to(peer).send_with(peer, &head, len, &mut write)
    }

    #[inline(never)]
    fn poll_all(&mut self) -> usize {
        self.ready.clear();
        self.ready.extend(on_node!(&mut self.node, node => node.poll()));
        let local = self.ready.len();
        self.remotes.iter_mut().for_each(|lanes| self.ready.extend(lanes.poll()));
        // The first lane gets a receive from any source, so the kinds take turns.
        self.remotes_lead ^= true;
        self.ready.rotate_left(if self.remotes_lead { local } else { 0 });
        self.ready.len()
    }
}

#[inline(never)]
fn peek_indirectly<'a>(
    remotes: &'a mut [Box<dyn RemoteLanes>],
    node: Option<&'a mut Box<dyn Node>>,
    peer: PeerId,
) -> Result<Option<&'a [u8]>, Corrupt> {
    match remotes.iter_mut().find(|lanes| lanes.carries(peer)) {
        Some(lanes) => lanes.peek(peer),
        None => node.map_or(Ok(None), |node| node.peek(peer)),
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
