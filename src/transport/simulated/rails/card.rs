//! One rank's rails, as the network sees them. Every call checks the rules of verbs.
#![allow(unsafe_code)]

use std::{cell::Cell, io, net::Ipv6Addr, sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    Body, Cards, Command, End, Entry, FIRST_LID, Limits, Packet, PairId,
    pins::Use,
    reliable::{FLUSHED, Pair, Peer, Request, is_answered, local},
};
use crate::{
    rdma::{
        atomics::{AtomicLoopback, CardAtomic},
        nic::{
            Arrived, Completion, LONGEST_DATAGRAM, LONGEST_FRAME, MOST_QUEUE_PAIRS, Nic, QueuePair,
            Rail, SEND_QUEUE, Span, Work, slots_for,
        },
        rail::{Gid, Path, RailAddress},
        registry::Registry,
    },
    transport::simulated::Port,
};

const POLL_BATCH: usize = 16;
/// The verbs layer reserves the top bits of `wr_id` for receives and datagrams.
const IDS: u64 = 1 << 62;

#[derive(Debug)]
pub(crate) struct Card {
    port: Port,
    rails: Vec<Rail>,
    registry: Arc<Registry>,
    /// The frames that have been polled and not released, by rail and slot.
    slots: FxHashMap<(u8, u32), Vec<u8>>,
    /// The time that has passed for this card alone, since its rank was stopped.
    overtime: Cell<Duration>,
}

impl Card {
    /// `speeds` has each rail's bytes a second.
    pub(crate) fn new(port: Port, speeds: impl Iterator<Item = f64>, software: bool) -> Self {
        let Limits { longest, requests, .. } = port.medium.lock().cards.limits;
        let describe = |(rail, (speed, address)): (usize, (f64, &RailAddress))| Rail {
            name: format!("sim{rail}:1"),
            address: address.clone(),
            longest,
            requests,
            queue_pairs: MOST_QUEUE_PAIRS,
            speed,
            software,
            has_atomics: true,
        };
        let addresses = &port.medium.addresses[port.rank].rails;
        let rails = speeds.zip(addresses).enumerate().map(describe).collect();
        let registry = Registry::new(port.clone());
        Self { port, rails, registry, slots: FxHashMap::default(), overtime: Cell::default() }
    }

    /// Each rail is a subnet of its own.
    pub(crate) fn address(rank: usize, host: usize, rail: u8) -> RailAddress {
        let address = Ipv6Addr::new(0xfd00, 0, 0, rail.into(), 0, 0, 0, host as u16 + 1);
        RailAddress {
            gids: vec![Gid { address, prefix: 64 }],
            lid: FIRST_LID,
            datagrams: rank as u32,
            mtu: 5,
            // They differ, so that the two ends have to agree.
            reads: if host.is_multiple_of(2) { 16 } else { 8 },
            farness: 0,
            global: false,
        }
    }

    /// Runs `call` on a rail's queues, and fails the run if it returns a breach.
    fn with<T>(
        &self,
        rail: u8,
        call: impl FnOnce(&mut Cards, End) -> Result<T, String>,
    ) -> io::Result<T> {
        let (rank, mut state) =
            (self.port.rank, self.port.enter().ok_or(io::ErrorKind::NotConnected)?);
        call(&mut state.cards, End { rank, rail }).map_err(|breach| {
            state.cards.breach(rank, breach);
            io::ErrorKind::InvalidInput.into()
        })
    }

    /// The far end of a path. `None` if there is no such card.
    fn far(&self, path: &Path) -> Option<End> {
        let (rank, rail) = (path.datagrams as usize, path.to.segments()[3]);
        let exists =
            rank < self.port.medium.addresses.len() && usize::from(rail) < self.rails.len();
        exists.then_some(End { rank, rail: rail as u8 })
    }
}

fn require(holds: bool, breach: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(breach.into()) }
}

fn pair(cards: &mut Cards, end: End, number: u32) -> Result<&mut Pair, String> {
    cards.queues(end).pairs.get_mut(&number).ok_or_else(|| "used a destroyed queue pair".into())
}

fn check_post(cards: &mut Cards, end: End, number: u32, id: u64, work: Work) -> Result<(), String> {
    let (limits, is_read) = (cards.limits, is_answered);
    require(id < IDS, "gave a request an id with a reserved bit")?;
    if let Some(span) = local(work) {
        let longest = if matches!(work, Work::Frame(..)) { LONGEST_FRAME } else { limits.longest };
        require(span.len != 0, "posted a span of no bytes, which some cards take for 2 GiB")?;
        require(span.len as usize <= longest, "posted a message that is too long")?;
        let to = if is_read(work) { Use::OwnWrite } else { Use::OwnRead };
        let covered = cards.pins.locate(end, span, to).is_some();
        require(covered, "posted memory that its key does not cover")?;
    }
    require(cards.queues(end).requests < limits.requests, "may overflow a completion queue")?;
    let pair = pair(cards, end, number)?;
    require(pair.requests < SEND_QUEUE, "overflowed a send queue")?;
    require(pair.failed || pair.peer.is_some(), "posted to a queue pair that is not connected")?;
    let reads = || pair.queue.iter().filter(|request| is_read(request.work)).count();
    let agreed = !is_read(work) || pair.peer.is_none_or(|peer| reads() < usize::from(peer.reads));
    require(agreed, "has more reads outstanding than were agreed")
}

impl Nic for Card {
    fn rails(&self) -> &[Rail] {
        &self.rails
    }

    fn registry(&self) -> &Arc<Registry> {
        &self.registry
    }

    /// A stopped rank gets no completions, so its destructors need the network's timers to end.
    fn now(&self) -> Duration {
        let state = self.port.medium.lock();
        if state.ranks[self.port.rank].gone {
            self.overtime.update(|time| time + Duration::from_secs(1));
        }
        state.now.saturating_add(self.overtime.get())
    }

    fn port_state(&self, _: u8) -> Result<u16, String> {
        Ok(self.port.medium.lock().cards.lid(self.port.rank))
    }

    fn atomic_loopback(&self, rail: u8) -> io::Result<Box<dyn AtomicLoopback>> {
        Ok(Box::new(Loopback { port: self.port.clone(), rail }))
    }

    fn send_datagram(&mut self, path: &Path, bytes: &[u8]) -> bool {
        let send = |cards: &mut Cards, from| {
            require(bytes.len() <= LONGEST_DATAGRAM, "sent a datagram that is too long")?;
            let Some(to) = self.far(path) else { return Ok(true) };
            let room = cards.queues(from).datagrams_out < cards.limits.datagrams / 2;
            if room {
                cards.queues(from).datagrams_out += 1;
                let (len, body, bytes) = (bytes.len(), Body::Datagram, bytes.into());
                cards.commands.push(Command::Send(Packet {
                    from,
                    to,
                    len,
                    lid: path.lid,
                    body,
                    bytes,
                }));
            }
            Ok(room)
        };
        self.with(path.rail, send).unwrap_or(true)
    }

    fn create(&mut self, rail: u8, frames: bool) -> io::Result<QueuePair> {
        self.with(rail, |cards, end| {
            cards.serials += 1;
            cards.commands.push(Command::NewQueuePair);
            let (serial, slots, queues) = (cards.serials, cards.limits.slots, cards.queues(end));
            let number = (2..).find(|number| !queues.pairs.contains_key(number)).unwrap_or(0);
            queues.pairs.insert(number, Pair::new(PairId { end, number, serial }));
            if frames {
                queues.slots = queues.slots.max(slots_for(queues.pairs.len()));
            }
            if frames && queues.free_slots.is_none() {
                queues.free_slots = Some((0..slots).collect());
                cards.retry_rnr(end);
            }
            cards.note_footprint(end.rank);
            Ok(QueuePair { rail, number })
        })
    }

    fn connect(&mut self, ours: QueuePair, path: &Path, theirs: u32, first: u32) -> io::Result<()> {
        let far = self.far(path).ok_or(io::ErrorKind::HostUnreachable)?;
        self.with(ours.rail, |cards, end| {
            let most = self.rails[usize::from(ours.rail)].address.reads;
            require(path.rail == ours.rail, "connected a queue pair by another rail's path")?;
            require((1..=most).contains(&path.reads), "asked for more reads than the card has")?;
            let pair = pair(cards, end, ours.number)?;
            require(pair.peer.is_none() && !pair.failed, "connected a queue pair that is not new")?;
            pair.connect(
                Peer { end: far, lid: path.lid, number: theirs, reads: path.reads },
                first,
            );
            Ok(())
        })
    }

    fn halt(&mut self, ours: QueuePair) {
        let _ = self.with(ours.rail, |cards, end| {
            let id = pair(cards, end, ours.number)?.id;
            cards.fail(id, FLUSHED);
            Ok(())
        });
    }

    /// As on mlx5, its completions vanish, and so do the slots of the frames among them.
    fn destroy(&mut self, ours: QueuePair) {
        self.halt(ours);
        let _ = self.with(ours.rail, |cards, end| {
            let queues = cards.queues(end);
            queues.requests -= queues.pairs.remove(&ours.number).map_or(0, |pair| pair.requests);
            queues.completions.retain(|entry| match *entry {
                Entry::Frame { on, .. } if on == ours.number => {
                    queues.leaked = true;
                    false
                }
                Entry::Done { on, .. } => on != ours.number,
                _ => true,
            });
            Ok(())
        });
    }

    unsafe fn post(&mut self, on: QueuePair, id: u64, signal: bool, work: Work) -> io::Result<()> {
        self.with(on.rail, |cards, end| {
            check_post(cards, end, on.number, id, work)?;
            cards.ranks[end.rank].active = true;
            cards.pins.hold(local(work), 1);
            cards.queues(end).requests += 1;
            let pair = pair(cards, end, on.number)?;
            pair.requests += 1;
            pair.queue.push_back(Request { id, signal, work });
            match (pair.failed, pair.id, pair.packet(pair.queue.len() - 1)) {
                (true, id, _) => cards.fail(id, FLUSHED),
                (false, _, packet) => cards.commands.extend(packet.map(Command::Send)),
            }
            Ok(())
        })
    }

    fn poll(&mut self, rail: u8, into: &mut Vec<Completion>) -> bool {
        let Some(mut state) = self.port.enter() else { return false };
        let (rank, cards) = (self.port.rank, &mut state.cards);
        let queues = cards.queues(End { rank, rail });
        let (count, leaked) = (queues.completions.len().min(POLL_BATCH), queues.leaked);
        for entry in queues.completions.drain(..count) {
            match entry {
                Entry::DatagramSent => queues.datagrams_out -= 1,
                Entry::Datagram(bytes) => {
                    queues.datagrams_in -= 1;
                    into.push(Completion::Datagram { rail, bytes });
                }
                Entry::Frame { on, slot, bytes, number } => {
                    let (on, len) = (QueuePair { rail, number: on }, bytes.len() as u32);
                    self.slots.insert((rail, slot), bytes);
                    into.push(Completion::Frame { on, frame: Arrived { rail, slot, len }, number });
                }
                Entry::Done { on, id, result, requests } => {
                    queues.requests -= requests;
                    queues.pairs.entry(on).and_modify(|pair| pair.requests -= requests);
                    into.push(Completion::Done { on: QueuePair { rail, number: on }, id, result });
                }
            }
        }
        if leaked {
            cards.breach(rank, "lost a slot by destroying a queue pair whose frame was not polled");
        }
        cards.ranks[rank].active |= count != 0;
        count != 0
    }

    fn frame(&self, Arrived { rail, slot, len }: Arrived) -> &[u8] {
        let frame = self.slots.get(&(rail, slot)).and_then(|bytes| bytes.get(..len as usize));
        frame.unwrap_or_else(|| {
            let _ = self.with(rail, |_, _| require(false, "read a slot that it does not hold"));
            &[]
        })
    }

    fn release(&mut self, Arrived { rail, slot, .. }: Arrived) {
        let held = self.slots.remove(&(rail, slot)).is_some();
        let _ = self.with(rail, |cards, end| {
            require(held, "released a slot that it does not hold")?;
            cards.queues(end).free_slots.get_or_insert_default().push_back(slot);
            cards.ranks[end.rank].active = true;
            cards.retry_rnr(end);
            Ok(())
        });
    }

    fn arm(&mut self) {
        if let Some(mut state) = self.port.enter() {
            let queues = &mut state.cards.ranks[self.port.rank];
            (queues.armed, queues.rung) = (true, false);
        }
    }
}

/// It takes no time.
#[derive(Debug)]
struct Loopback {
    port: Port,
    rail: u8,
}

impl AtomicLoopback for Loopback {
    fn apply(&mut self, word: Span, atomic: CardAtomic) -> io::Result<u64> {
        let (rank, cards) = (self.port.rank, &mut self.port.medium.lock().cards);
        let old = cards.pins.begin_atomic(End { rank, rail: self.rail }, word, atomic);
        cards.pins.end_atomic(rank);
        old.filter(|_| !cards.ranks[rank].has_lost_loopback)
            .ok_or_else(|| io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        self.port.medium.lock().cards.remove(self.port.rank);
    }
}
