//! Simulated TCP sockets, for the same lane that drives the kernel's.
//!
//! Like the cards, they decide nothing. They give the scheduler [`Segment`]s, and it says when each arrives, and when
//! a connection breaks.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use super::Port;
use crate::{
    secret,
    transport::tcp::sockets::{Interest, Socket, Sockets},
};

/// Each rank's port is this far above its number.
const FIRST_PORT: usize = 10_000;

#[derive(Debug)]
pub(crate) struct Segment {
    pub(crate) from: usize,
    pub(crate) to: usize,
    /// The sender's socket.
    source: usize,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Syn,
    Bytes(Vec<u8>),
    Fin,
    Reset,
}

impl Segment {
    pub(crate) fn len(&self) -> usize {
        if let Body::Bytes(bytes) = &self.body { bytes.len() } else { 0 }
    }
}

#[derive(Debug, Default)]
struct End {
    rank: usize,
    far_rank: usize,
    /// The other end, once it is connected.
    far: Option<usize>,
    /// For a port, the connections that have yet to be accepted.
    backlog: VecDeque<usize>,
    unread: VecDeque<u8>,
    in_flight: usize,
    /// What a read gives once all has been read. Zero is the end of the stream.
    ending: Option<i32>,
    /// What it has sent and has not arrived, never will.
    is_reset: bool,
    is_closed: bool,
    wants_room: bool,
}

/// The sockets of all ranks. The first are their ports, and no number is used twice.
#[derive(Debug, Default)]
pub(crate) struct Ethernet {
    pub(crate) segments: Vec<Segment>,
    /// The ranks whose sockets may have become ready.
    pub(crate) stirred: Vec<usize>,
    ends: Vec<End>,
    /// By rank, the sockets that it holds.
    open: Vec<Vec<usize>>,
    /// What a connection holds each way, on the wire and unread.
    window: usize,
    /// Some rank has read or written since this was last asked.
    is_active: bool,
}

impl Ethernet {
    pub(crate) fn new(ranks: usize, window: usize) -> Self {
        let ends = (0..ranks).map(|rank| End { rank, ..End::default() }).collect();
        Self { ends, open: (0..ranks).map(|rank| vec![rank]).collect(), window, ..Self::default() }
    }

    pub(crate) fn place(rank: usize, host: usize) -> (IpAddr, u16) {
        (Ipv4Addr::from_bits((10 << 24) + host as u32 + 1).into(), (FIRST_PORT + rank) as u16)
    }

    pub(crate) fn has_ready(&self, rank: usize) -> bool {
        self.open.get(rank).is_some_and(|open| open.iter().any(|&end| self.is_ready(end)))
    }

    pub(super) fn was_active(&mut self) -> bool {
        std::mem::take(&mut self.is_active)
    }

    pub(crate) fn deliver(&mut self, segment: Segment) {
        let (len, Segment { from, to, source, body }) = (segment.len(), segment);
        self.ends[source].in_flight -= len;
        self.stirred.push(from);
        match (body, self.ends[source].far) {
            (Body::Syn, _) if self.ends[source].is_closed || self.ends[source].is_reset => {}
            (Body::Syn, _) if self.ends[to].is_closed => self.fail(source, libc::ECONNREFUSED),
            (Body::Syn, _) => {
                let end =
                    self.add(End { rank: to, far_rank: from, far: Some(source), ..End::default() });
                self.ends[source].far = Some(end);
                self.ends[to].backlog.push_back(end);
            }
            (_, None) => {}
            (Body::Reset, Some(far)) => self.fail(far, libc::ECONNRESET),
            _ if self.ends[source].is_reset => {}
            (Body::Bytes(_), Some(far)) if self.ends[far].is_closed || self.ends[far].is_reset => {
                self.send(far, Body::Reset);
            }
            (Body::Bytes(bytes), Some(far)) => self.ends[far].unread.extend(bytes),
            (Body::Fin, Some(far)) => _ = self.ends[far].ending.get_or_insert(0),
        }
        self.stirred.push(to);
    }

    /// Resets both ends of the segment's connection, as a firewall might.
    pub(crate) fn break_under(&mut self, segment: &Segment) {
        let ends = [Some(segment.source), self.ends[segment.source].far];
        ends.into_iter().flatten().for_each(|end| self.fail(end, libc::ECONNRESET));
    }

    /// Ends the connections between the ranks that `is_cut` says have been apart for too long.
    pub(crate) fn time_out(&mut self, is_cut: impl Fn(usize, usize) -> bool) {
        for end in self.open.concat() {
            if self.ends[end].far.is_some() && is_cut(self.ends[end].rank, self.ends[end].far_rank)
            {
                self.fail(end, libc::ETIMEDOUT);
            }
        }
    }

    /// Closes all that a rank holds, as the kernel does when a process ends.
    pub(crate) fn remove(&mut self, rank: usize) {
        for end in self.open.get(rank).cloned().unwrap_or_default() {
            self.close(end, false);
        }
    }

    fn close(&mut self, end: usize, reset: bool) {
        let state = &mut self.ends[end];
        let resets = reset || !std::mem::take(&mut state.unread).is_empty();
        let is_connected = state.far.is_some() && !state.is_reset;
        (state.is_closed, state.is_reset) = (true, state.is_reset || resets);
        self.open[state.rank].retain(|&other| other != end);
        std::mem::take(&mut state.backlog)
            .into_iter()
            .for_each(|waiting| self.close(waiting, true));
        if is_connected {
            self.send(end, if resets { Body::Reset } else { Body::Fin });
        }
    }

    fn fail(&mut self, end: usize, error: i32) {
        let state = &mut self.ends[end];
        state.ending.get_or_insert(error);
        state.is_reset = true;
        self.stirred.push(state.rank);
    }

    fn add(&mut self, end: End) -> usize {
        self.ends.push(end);
        self.ends.len() - 1
    }

    fn send(&mut self, source: usize, body: Body) {
        let segment =
            Segment { from: self.ends[source].rank, to: self.ends[source].far_rank, source, body };
        self.ends[source].in_flight += segment.len();
        self.segments.push(segment);
    }

    fn room(&self, end: usize) -> usize {
        let End { far, in_flight, .. } = self.ends[end];
        far.map_or(0, |far| self.window.saturating_sub(in_flight + self.ends[far].unread.len()))
    }

    fn is_ready(&self, end: usize) -> bool {
        let End { backlog, unread, ending, wants_room, .. } = &self.ends[end];
        !backlog.is_empty()
            || !unread.is_empty()
            || ending.is_some()
            || (*wants_room && self.room(end) != 0)
    }
}

/// One rank's sockets.
#[derive(Debug)]
pub(crate) struct Stack {
    port: Port,
    nonces: u64,
}

impl Stack {
    pub(crate) fn new(port: Port) -> Self {
        Self { port, nonces: 0 }
    }

    /// For a rank that has been stopped, every call fails.
    fn with<T>(&self, call: impl FnOnce(&mut Ethernet) -> io::Result<T>) -> io::Result<T> {
        call(
            &mut self.port.enter().ok_or(io::Error::from_raw_os_error(libc::ENETUNREACH))?.ethernet,
        )
    }

    fn address_of(&self, rank: usize) -> SocketAddr {
        let address = &self.port.medium.addresses[rank];
        SocketAddr::new(address.ips[0], address.port)
    }
}

impl Sockets for Stack {
    fn now(&self) -> Duration {
        self.port.medium.lock().now
    }

    fn random(&mut self) -> io::Result<[u8; secret::LEN]> {
        self.nonces += 1;
        Ok(((self.port.rank as u128) << 64 | u128::from(self.nonces)).to_le_bytes())
    }

    fn limit(&self) -> usize {
        1 << 16
    }

    fn accept(&mut self, listener: Socket, _: &[u8]) -> io::Result<(Socket, SocketAddr)> {
        let (end, from) = self.with(|ethernet| {
            let end = ethernet.ends[listener.0 as usize]
                .backlog
                .pop_front()
                .ok_or(io::ErrorKind::WouldBlock)?;
            ethernet.open[self.port.rank].push(end);
            Ok((end, ethernet.ends[end].far_rank))
        })?;
        Ok((Socket(end as u32), self.address_of(from)))
    }

    fn connect(&mut self, to: SocketAddr) -> io::Result<Socket> {
        let is_there =
            |&rank: &usize| rank < self.port.medium.addresses.len() && self.address_of(rank) == to;
        let far_rank = usize::from(to.port()).checked_sub(FIRST_PORT).filter(is_there);
        let far_rank = far_rank.ok_or(io::Error::from_raw_os_error(libc::ENETUNREACH))?;
        self.with(|ethernet| {
            let end = ethernet.add(End { rank: self.port.rank, far_rank, ..End::default() });
            ethernet.open[self.port.rank].push(end);
            ethernet.send(end, Body::Syn);
            Ok(Socket(end as u32))
        })
    }

    fn is_connected(&self, socket: Socket) -> bool {
        self.port.enter().is_some_and(|state| state.ethernet.ends[socket.0 as usize].far.is_some())
    }

    fn near_end(&self, _: Socket) -> Option<SocketAddr> {
        Some(self.address_of(self.port.rank))
    }

    fn establish(&mut self, _: Socket, _: &dyn Fn(IpAddr) -> bool) {}

    fn close(&mut self, socket: Socket, reset: bool) {
        if let Some(mut state) = self.port.enter() {
            state.ethernet.close(socket.0 as usize, reset);
        }
    }

    fn read(&mut self, socket: Socket, room: &mut [u8]) -> io::Result<usize> {
        self.with(|ethernet| {
            let end = &mut ethernet.ends[socket.0 as usize];
            match (io::Read::read(&mut end.unread, room)?, end.ending) {
                (0, None) => Err(io::ErrorKind::WouldBlock.into()),
                (0, Some(error @ 1..)) => Err(io::Error::from_raw_os_error(error)),
                (len, _) => {
                    ethernet.stirred.push(end.far_rank);
                    ethernet.is_active = true;
                    Ok(len)
                }
            }
        })
    }

    fn write(&mut self, socket: Socket, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        self.with(|ethernet| {
            let (end, mut bytes) = (socket.0 as usize, Vec::new());
            let room = if ethernet.ends[end].is_reset { 0 } else { ethernet.room(end) };
            pieces
                .iter()
                .for_each(|it| bytes.extend_from_slice(&it[..it.len().min(room - bytes.len())]));
            let len = bytes.len();
            if len != 0 {
                ethernet.send(end, Body::Bytes(bytes));
                ethernet.is_active = true;
            }
            Ok(len)
        })
    }

    fn is_delivered(&self, socket: Socket) -> bool {
        let is_delivered = |end: &End| end.in_flight == 0 && !end.is_reset;
        self.port.enter().is_none_or(|state| is_delivered(&state.ethernet.ends[socket.0 as usize]))
    }

    fn set_interest(&mut self, socket: Socket, interest: Interest) {
        if let Some(mut state) = self.port.enter() {
            state.ethernet.ends[socket.0 as usize].wants_room = interest == Interest::BytesOrRoom;
        }
    }

    fn ready(&mut self) -> (Vec<Socket>, bool) {
        let ready = self.with(|it| {
            Ok(it.open[self.port.rank]
                .iter()
                .filter(|&&end| it.is_ready(end))
                .map(|&end| Socket(end as u32))
                .collect())
        });
        (ready.unwrap_or_default(), false)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // The node has gone first, so the rank cannot enter.
        self.port.medium.lock().ethernet.remove(self.port.rank);
    }
}
