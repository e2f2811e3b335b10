//! One-sided operations.
//!
//! An access goes from `access_directly` straight into mapped memory, or else from
//! `queue` into the protocol's queue. That gets its turns as part of the lane's backlog,
//! so a worker with no windows pays nothing for them.

mod attention;
mod borrow;
mod direct;
mod directory;
mod exposure;
mod feed;
mod hca;
mod lent;
mod memory;
mod order;
mod pins;
mod queue;
mod table;
mod transmit;

use std::sync::Arc;

pub(crate) use directory::{Directory, Record};
pub(crate) use exposure::{Exposer, Exposure};
pub(crate) use memory::WindowMemory;
pub(crate) use order::{Order, Remote};
pub(crate) use queue::{Failure, Queue};
pub(crate) use table::Staged;

use super::{
    base::Base,
    memory::Memory,
    requests::{RequestId, Role},
};
use crate::{
    config::Config,
    error::Loss,
    mover::{ByMover, Mover, Movers},
    protocol::{
        OpId, PeerId,
        rma::{Access, Buffers, Ending, Exchange, Frame, Spot, WindowId},
        wire::Violation,
    },
    rdma::registry::Registry,
};
use hca::Hca;
use table::Table;
use transmit::{Ends, Transmit};

#[derive(Debug, Default)]
pub(super) struct Rma {
    /// By peer, as far as the last that has had one-sided traffic.
    links: Vec<Link>,
    served: Option<directory::Served>,
    table: Arc<Table>,
    hca: Hca,
    movers: Movers,
    /// The launcher has put other ranks on this machine.
    has_neighbours: bool,
    /// See [`Exposer`].
    pub(super) lender: Option<Arc<Registry>>,
    feeds: Vec<feed::Feed>,
    /// The peers whose answers are being watched. `None` if no target is asked for what CMA can do.
    asked: Option<Vec<PeerId>>,
}

#[derive(Debug, Default)]
struct Link {
    /// A mapped window may be touched now, past the queue.
    clear: bool,
    /// There has been an access since the last flush.
    unflushed: bool,
    /// One-sided frames and messages take turns to be first in the lane, so that neither starves.
    goes_first: bool,
    /// Those that have not been denied.
    movers: Movers,
    exchange: Option<Box<Exchange<Remote>>>,
    /// By mover, the bytes of the peer's windows that we have accessed.
    accessed: ByMover<u64>,
    attention: attention::Attention,
}

/// Those that may reach windows.
fn movers(config: &Config) -> Movers {
    let local = if config.lanes.shm {
        config.movers
    } else {
        config.movers.without(Mover::Mapped).without(Mover::Cma)
    };
    if config.lanes.rdma { local } else { local.without(Mover::Rdma) }
}

impl Rma {
    pub(super) fn new(config: &Config) -> Self {
        let has_neighbours = config.local_ranks.is_some_and(|ranks| ranks > 1);
        Self { movers: movers(config), has_neighbours, ..Self::default() }
    }

    /// For a worker that has opened no window of its own.
    pub(super) fn serve_windows(&mut self, exposer: &Exposer) {
        self.table = Arc::clone(&exposer.table);
    }

    #[inline(always)]
    fn link(&mut self, peer: PeerId) -> &mut Link {
        if !self.has_link(peer) {
            self.add_links(peer);
        }
        &mut self.links[peer.index()]
    }

    #[cold]
    fn add_links(&mut self, last: PeerId) {
        let movers = self.movers;
        self.links.resize_with(last.index() + 1, || Link { movers, ..Link::default() });
    }

    /// For a change to the queue, after which only `advance` can tell whether it is clear.
    fn exchange(&mut self, peer: PeerId) -> &mut Exchange<Remote> {
        let link = self.link(peer);
        link.clear = false;
        link.exchange.get_or_insert_default()
    }

    pub(super) fn accessed(&self, peer: PeerId) -> ByMover<u64> {
        self.links.get(peer.index()).map(|link| link.accessed).unwrap_or_default()
    }

    /// Whether a card may end what the worker is about to sleep for, with no frame.
    pub(super) fn is_watching(&self) -> bool {
        self.table.is_watching()
    }

    /// Whether it has, which ends the watch.
    pub(super) fn take_change(&self) -> bool {
        self.table.take_change()
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.has_work() || self.table.is_in_use()
    }

    /// Whether any access may be waiting for the peer's worker to act.
    pub(super) fn awaits(&self, peer: PeerId) -> bool {
        let exchange = self.links.get(peer.index()).and_then(|link| link.exchange.as_ref());
        exchange.is_some_and(|exchange| !exchange.origin.is_settled())
    }

    /// The same, but a failure that no flush has reported does not count.
    pub(super) fn is_moving(&self, peer: PeerId) -> bool {
        let exchange = self.links.get(peer.index()).and_then(|link| link.exchange.as_ref());
        exchange.is_some_and(|exchange| exchange.origin.is_moving())
    }

    pub(super) fn release(&mut self, peer: PeerId) {
        if self.has_link(peer) {
            self.links[peer.index()] = Link { movers: self.movers, ..Link::default() };
        }
        self.asked.iter_mut().for_each(|asked| asked.retain(|&other| other != peer));
        self.hca.release(peer);
    }

    pub(super) fn has_link(&self, peer: PeerId) -> bool {
        peer.index() < self.links.len()
    }

    /// Whether the peer's one-sided frames are to go before its messages this time.
    pub(super) fn goes_first(&mut self, peer: PeerId) -> bool {
        self.links.get_mut(peer.index()).is_some_and(|link| {
            link.goes_first ^= true;
            link.goes_first
        })
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.has_transfers() || self.has_feeds()
    }

    #[inline(always)]
    pub(super) fn has_feeds(&self) -> bool {
        !self.feeds.is_empty()
    }

    /// Starts an access. Whatever is wrong with it is the operation's outcome.
    pub(super) fn queue(&mut self, base: &mut Base, to: &Remote, order: Order) -> RequestId {
        let peer = to.peer;
        let id = base.requests.start(Memory::Contiguous(order.buffer), Role::Access, peer);
        let (op, window) = (id.op(), WindowId(to.layout.id.get()));
        let ending = match to.check(order) {
            Err(error) => Some(Ending::Failed(error)),
            Ok(()) if base.peers.loss(peer).is_some() => return self.fail(base, peer, id),
            Ok(()) => (peer == PeerId::OWN).then(|| self.access_own(base, to, order)),
        };
        if let Some(ending) = ending {
            Ends { requests: &mut base.requests, peer }.end(op, ending);
        } else {
            self.link(peer).unflushed = true;
            self.count_access(peer);
            let to = if order.signal.is_some() { to.before_signal(order.len()) } else { *to };
            for (offset, action) in order.parts() {
                let access =
                    Access { op, window: to, spot: Spot { window, offset }, action, done: 0 };
                self.consider_borrowing(base, &access);
                self.exchange(peer).origin.push(access);
            }
            self.advance(base, peer);
        }
        id
    }

    /// Orders the accesses to `peer` so far before all later ones.
    #[inline]
    pub(super) fn fence(&mut self, base: &mut Base, peer: PeerId) {
        if !self.settle_direct(base, peer) && base.peers.loss(peer).is_none() {
            self.exchange(peer).origin.fence();
            self.advance(base, peer);
        }
    }

    /// Starts to wait for every access to `peer`. `None` if they have all taken effect already.
    #[inline]
    pub(super) fn flush(&mut self, base: &mut Base, peer: PeerId) -> Option<RequestId> {
        if let Some(link) = self.links.get_mut(peer.index()).filter(|_| base.peers.knows(peer)) {
            link.unflushed = false;
        }
        (!self.settle_direct(base, peer)).then(|| self.queue_flush(base, peer))
    }

    /// The peers that have been accessed since their last flush, or whose last flush is still under way.
    pub(super) fn unflushed(&self, base: &Base) -> Vec<PeerId> {
        let links = self.links.iter().enumerate().map(|(at, link)| (base.peers.at(at), link));
        links
            .filter(|&(peer, link)| link.unflushed || self.awaits(peer))
            .map(|(peer, _)| peer)
            .collect()
    }

    /// Starts what a flush would, unless that has been done. Any failure is left for a flush to report.
    pub(super) fn confirm(&mut self, base: &mut Base, peer: PeerId) {
        if self.awaits(peer) && base.peers.loss(peer).is_none() {
            self.exchange(peer).origin.confirm();
            self.advance(base, peer);
        }
    }

    pub(super) fn cancel(&mut self, base: &mut Base, peer: PeerId, op: OpId) {
        let ends = &mut Ends { requests: &mut base.requests, peer };
        self.exchange(peer).origin.cancel(op, ends);
        base.protocol.schedule(peer);
    }

    /// Takes the one-sided frame at the front of the peer's lane.
    #[inline(never)]
    pub(super) fn take_frame(&mut self, base: &mut Base, peer: PeerId) -> Result<(), Loss> {
        let asked = match self.served {
            Some(_) => base.transport.peek(peer, false)?.and_then(directory::asked_for),
            None => None,
        };
        let record = asked.and_then(|spot| self.record_at(base, spot));
        let Some(frame) = base.transport.peek(peer, false)? else { return Ok(()) };
        self.link(peer);
        if let Some(frame) = Frame::about_lease(frame) {
            base.transport.pop(peer);
            self.take_lease_frame(base, peer, frame);
            return Ok(());
        }
        let Self { links, table, .. } = self;
        let exchange = links[peer.index()].exchange.get_or_insert_default();
        let ends = &mut Ends { requests: &mut base.requests, peer };
        let (frame_payload, awaited) =
            (base.protocol.frame_payload(peer), exchange.origin.awaits_reply());
        match record {
            Some(mut record) => exchange.on_frame(frame, frame_payload, &mut record, ends),
            None => exchange.on_frame(frame, frame_payload, &mut &**table, ends),
        }
        .map_err(|Violation(what)| Loss::Corrupt(what))?;
        // Any other frame may be one of a run, which takes one turn for all.
        let is_awaited = exchange.owes_reply() || (awaited && !exchange.origin.awaits_reply());
        base.transport.pop(peer);
        if base.transport.is_remote(peer)
            && let Some(error) = self.table.refusal().take()
        {
            base.report_denial(peer, Mover::Rdma, &error);
        }
        if is_awaited {
            self.advance(base, peer);
        } else {
            base.protocol.schedule(peer);
        }
        Ok(())
    }

    /// Gives the peer's queue and replies a turn, and says whether anything came of it.
    #[inline(never)]
    pub(super) fn advance(&mut self, base: &mut Base, peer: PeerId) -> bool {
        let (frame_payload, finished) = (base.protocol.frame_payload(peer), base.requests.ended());
        let Some(link) = self.links.get_mut(peer.index()) else { return false };
        // The lane's opening brings the next turn.
        let Some(exchange) = link.exchange.as_mut().filter(|_| frame_payload != 0) else {
            return false;
        };
        let is_near = base.transport.is_near(peer);
        let mut transmit = Transmit {
            transport: &mut base.transport,
            ends: Ends { requests: &mut base.requests, peer },
            hca: &mut self.hca,
            table: &self.table,
            accessed: &mut link.accessed,
            is_near,
            is_attentive: self.asked.is_some() && link.attention.is_expected(),
            movers: link.movers,
            moved: 0,
            denial: None,
            must_wake: false,
        };
        let mut more = exchange.advance(frame_payload, &mut transmit);
        while std::mem::take(&mut transmit.must_wake) {
            exchange.origin.wake();
            more = exchange.advance(frame_payload, &mut transmit);
        }
        let Transmit { movers, moved, denial, .. } = transmit;

        link.movers = movers;
        link.clear = is_near && movers.contains(Mover::Mapped) && exchange.origin.is_clear();
        if more {
            base.protocol.schedule(peer);
            base.transport.set_backlogged(peer, true);
        }
        if let Some((mover, error)) = denial {
            base.report_denial(peer, mover, &error);
        }
        moved != 0 || base.requests.ended() != finished
    }

    pub(super) fn lose(&mut self, base: &mut Base, peer: PeerId) {
        if self.has_link(peer) {
            self.exchange(peer).lose(&mut Ends { requests: &mut base.requests, peer });
        }
    }

    #[inline(never)]
    fn queue_flush(&mut self, base: &mut Base, peer: PeerId) -> RequestId {
        let id = base.requests.start(Memory::EMPTY, Role::Access, peer);
        if base.peers.loss(peer).is_some() {
            return self.fail(base, peer, id);
        }
        self.exchange(peer).origin.flush(id.op());
        self.advance(base, peer);
        id
    }

    /// Fails a new operation on a lost peer, once the earlier puts can no longer land.
    #[cold]
    fn fail(&mut self, base: &mut Base, peer: PeerId, id: RequestId) -> RequestId {
        let mut ends = Ends { requests: &mut base.requests, peer };
        match base.peers.knows(peer) {
            true => self.exchange(peer).origin.fail(id.op(), &mut ends),
            false => ends.end(id.op(), Ending::Lost),
        }
        id
    }

    fn access_own(&mut self, base: &mut Base, to: &Remote, order: Order) -> Ending {
        base.events += 1;
        let spot = Spot { window: WindowId(to.layout.id.get()), offset: order.offset as u64 };
        if let Some(Record(bytes)) = self.record_at(base, spot) {
            Memory::Contiguous(order.buffer).write(0, &bytes);
            return Ending::Done(0);
        }
        self.table.perform(to, order).map_or_else(Ending::Failed, Ending::Done)
    }
}
