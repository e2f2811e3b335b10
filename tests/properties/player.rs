//! Plays one rank's part of a program, and writes down what happens.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex},
    time::Duration,
};

use nearwire::{
    Envelope, Error, Failed, Filter, Request, Status,
    sim::{Rank, RankResult},
};

use crate::{
    buffers::{Watched, Yard, content, is_blank},
    model::{End, Fate, History, Message, Receive},
    program::{Op, Program, Space, Style, Want},
};

const MEETINGS: u32 = 2;
const MARKERS: u32 = 3;
/// A dropped receive is judged by its buffer alone, which an empty message leaves no trace in. So
/// those have this bit in their tags, and only a receive with no mask accepts them.
const EMPTY: u64 = 1 << 32;

/// What the ranks of one run share.
#[derive(Default)]
pub struct Table {
    pub history: RefCell<History>,
    pub yard: Arc<Mutex<Yard>>,
    /// The only rank whose loss may be reported.
    pub victim: Option<usize>,
    /// The victim drops its worker before this operation of the program.
    pub quits_at: Option<usize>,
}

#[derive(Clone, Copy)]
enum Purpose {
    Send { id: usize, cancelled: bool },
    Receive { at: usize, cancelled: bool },
}

pub struct Player<'a> {
    rank: &'a mut Rank,
    table: &'a Table,
    requests: Vec<(Purpose, Request<Watched>)>,
}

impl<'a> Player<'a> {
    pub fn new(rank: &'a mut Rank, table: &'a Table) -> Self {
        Self { rank, table, requests: Vec::new() }
    }

    /// Says whether the rank stayed to the end.
    pub fn play(mut self, program: &Program) -> RankResult<bool> {
        let (own, size) = (self.rank.index(), self.rank.size());
        for (at, (rank, op)) in program.iter().enumerate() {
            if self.table.victim == Some(own) && self.table.quits_at == Some(at) {
                return Ok(false);
            }
            match *op {
                Op::Meet { to, .. } if to % size == rank % size => continue,
                Op::Meet { to, space, receive, from_any, .. } if to % size == own => {
                    // A receive from anyone would outwait a dead sender.
                    let from_any = from_any && self.table.victim.is_none();
                    let source = (!from_any).then_some(rank % size);
                    let want = Want { source, context: MEETINGS, tag: at as u64, mask: u64::MAX };
                    let (receive_at, filter) = self.post(want);
                    self.receive_now(receive_at, filter, space, receive);
                }
                _ if rank % size == own => self.act(at, op),
                _ => continue,
            }
            while let Some(done) =
                self.requests.iter().position(|it| self.rank.worker.is_done(&it.1))
            {
                self.finish(done, End::Nothing);
            }
            self.rank.audit()?;
        }
        self.wind_up()?;
        Ok(true)
    }

    fn act(&mut self, at: usize, op: &Op) {
        match *op {
            Op::Progress => _ = self.rank.worker.progress(),
            Op::Work { nanos } => self.rank.work(Duration::from_nanos(nanos)),
            Op::Send { to, context, tag, space, synchronous } => {
                let tag = if space.len == 0 { tag | EMPTY } else { tag };
                let (id, envelope, buffer) = self.write(to, context, tag, space);
                let envelope = if synchronous { envelope.synchronous() } else { envelope };
                let to = self.rank.peer(to % self.rank.size());
                let request = self.rank.worker.start_send(to, envelope, buffer);
                self.requests.push((Purpose::Send { id, cancelled: false }, request));
            }
            Op::Receive(want, space) => {
                let (at, filter) = self.post(want);
                self.start_receive(at, filter, space);
            }
            Op::Probe(want) => {
                let (at, filter) = self.post(want);
                let found = self.rank.worker.probe(filter);
                let seen = self.unless_lost(found).flatten();
                self.end(at, seen.map_or(End::Nothing, |status| End::Saw(self.identify(status))));
            }
            Op::Claim(want, style) => {
                if let Some((at, filter, len)) = self.claim(want) {
                    self.receive_now(at, filter, Space { len, heap: false }, style);
                }
            }
            Op::Cancel(back) => {
                if let Some((purpose, request)) = self.requests.iter_mut().rev().nth(back) {
                    let (Purpose::Send { cancelled, .. } | Purpose::Receive { cancelled, .. }) =
                        purpose;
                    *cancelled = true;
                    self.rank.worker.cancel(request);
                }
            }
            Op::Drop(back) => self.drop_request(back),
            Op::Abandon(want, space) => {
                let (at, filter) = self.post(Want { mask: want.mask | EMPTY, ..want });
                let mut buffer = self.buffer(Space { len: space.len.max(1), ..space });
                buffer.receive = Some(at);
                let _ = self.rank.worker.scope(|scope| {
                    let _ = scope.start_recv(filter, &mut buffer);
                    scope.progress();
                    Err::<(), _>(Error::Cancelled)
                });
            }
            Op::Meet { to, space, send, .. } => {
                let (id, envelope, buffer) = self.write(to, MEETINGS, at as u64, space);
                let (to, worker) = (self.rank.peer(to % self.rank.size()), &mut self.rank.worker);
                let sent = match send {
                    Style::Plain => worker.send(to, envelope, &buffer),
                    Style::InPlace => worker
                        .send_with(to, envelope, space.len, |room| room.copy_from_slice(&buffer)),
                    Style::Scoped => worker.scope(|scope| {
                        let _ = scope.start_send(to, envelope.synchronous(), &buffer);
                        Ok(())
                    }),
                };
                if self.unless_lost(sent).is_some() {
                    self.seal(id, Fate::Sent);
                }
            }
        }
    }

    /// Drops a request, if what then becomes of it can be told.
    fn drop_request(&mut self, back: usize) {
        let Some(at) = self.requests.len().checked_sub(back + 1) else { return };
        match self.requests[at].0 {
            Purpose::Send { cancelled: true, .. } => return,
            // It goes on by itself.
            Purpose::Send { id, .. } if self.table.victim != Some(self.rank.index()) => {
                self.seal(id, Fate::Sent);
            }
            Purpose::Send { .. } => {}
            Purpose::Receive { at, .. } => {
                if self.table.history.borrow().receives[at].want.mask & EMPTY == 0 {
                    return;
                }
            }
        }
        drop(self.requests.remove(at));
    }

    /// Receives every message that is left, and waits for every operation.
    fn wind_up(&mut self) -> RankResult {
        // A marker comes after all that its sender has sent.
        self.barrier(0).into_iter().for_each(|met| _ = self.unless_lost(met));
        for (purpose, request) in &mut self.requests {
            if let Purpose::Receive { cancelled, .. } = purpose {
                *cancelled = true;
                self.rank.worker.cancel(request);
            }
        }
        // Those that were cancelled before have been collected, so these have starved.
        while let Some(done) = self.requests.iter().position(|it| self.rank.worker.is_done(&it.1)) {
            self.finish(done, End::Starved);
        }
        for context in 0..=MEETINGS {
            while let Some((at, filter, len)) =
                self.claim(Want { source: None, context, tag: 0, mask: 0 })
            {
                self.start_receive(at, filter, Space { len: len.max(1), heap: len % 2 == 0 });
            }
        }
        while !self.requests.is_empty() {
            self.finish(0, End::Nothing);
        }
        while self.table.yard.lock().unwrap().lent[self.rank.index()] != 0 {
            self.rank.worker.progress();
        }
        self.rank.audit()?;
        for peer in self.rank.peers() {
            assert_eq!(self.rank.worker.stats(peer)?.unexpected_bytes, 0);
        }
        // Nobody leaves while another needs it. Some have left by the time that this ends.
        self.barrier(1);
        Ok(())
    }

    fn barrier(&mut self, tag: u64) -> Vec<Result<(), Error>> {
        let (peers, worker) = (self.rank.peers(), &mut self.rank.worker);
        let mut requests = Vec::new();
        for peer in peers {
            requests.push(worker.start_recv(Filter::from((peer, tag)).context(MARKERS), vec![]));
            requests.push(worker.start_send(peer, Envelope::new(tag).context(MARKERS), vec![]));
        }
        requests.into_iter().map(|request| Ok(worker.wait(request).map(drop)?)).collect()
    }

    fn write(&self, to: usize, context: u32, tag: u64, space: Space) -> (usize, Envelope, Watched) {
        let (from, to, len) = (self.rank.index(), to % self.rank.size(), space.len);
        let messages = &mut self.table.history.borrow_mut().messages;
        let id = messages.len();
        messages.push(Message { from, to, context, tag, len, fate: Fate::Unknown });
        let mut buffer = self.buffer(space);
        buffer.copy_from_slice(content(id, len));
        (id, Envelope::new(tag).context(context).data(id as u64), buffer)
    }

    fn post(&self, mut want: Want) -> (usize, Filter) {
        want.source = want.source.map(|source| source % self.rank.size());
        if want.mask != 0 {
            want.mask |= EMPTY;
        }
        let receives = &mut self.table.history.borrow_mut().receives;
        receives.push(Receive { rank: self.rank.index(), want, end: End::Pending });
        let filter = Filter::any().context(want.context).masked(want.tag, want.mask);
        (receives.len() - 1, want.source.map_or(filter, |it| filter.source(self.rank.peer(it))))
    }

    fn claim(&mut self, want: Want) -> Option<(usize, Filter, usize)> {
        let (at, filter) = self.post(want);
        let found = self.rank.worker.claim(filter);
        let Some(claimed) = self.unless_lost(found).flatten() else {
            self.end(at, End::Nothing);
            return None;
        };
        let len = claimed.status().len;
        Some((at, claimed.into(), len))
    }

    fn start_receive(&mut self, at: usize, filter: Filter, space: Space) {
        let droppable = self.table.history.borrow().receives[at].want.mask & EMPTY != 0;
        let mut buffer = self.buffer(Space { len: space.len.max(droppable.into()), ..space });
        buffer.receive = Some(at);
        let request = self.rank.worker.start_recv(filter, buffer);
        self.requests.push((Purpose::Receive { at, cancelled: false }, request));
    }

    fn receive_now(&mut self, at: usize, filter: Filter, space: Space, style: Style) {
        let mut buffer = self.buffer(space);
        let worker = &mut self.rank.worker;
        let result = match style {
            Style::Plain => worker.recv(filter, &mut buffer),
            Style::InPlace => worker.recv_with(filter, |status, bytes| {
                buffer.copy_from_slice(bytes);
                status
            }),
            Style::Scoped => worker.scope(|scope| {
                let request = scope.start_recv(filter, &mut buffer);
                Ok(scope.wait(request)?.0)
            }),
        };
        self.received(at, result, &buffer);
    }

    /// Waits for a request. A receive that turns out cancelled has had the end `if_cancelled`.
    fn finish(&mut self, request: usize, if_cancelled: End) {
        let (purpose, request) = self.requests.remove(request);
        let (result, mut buffer) = match self.rank.worker.wait(request) {
            Ok((status, buffer)) => (Ok(status), buffer),
            Err(Failed { error, buffer, .. }) => (Err(error), buffer.unwrap()),
        };
        buffer.receive = None;
        match (purpose, result) {
            (Purpose::Send { id, cancelled: true }, Err(Error::Cancelled)) => {
                self.seal(id, Fate::Cancelled);
            }
            (Purpose::Send { id, .. }, result) => {
                if self.unless_lost(result).is_some() {
                    self.seal(id, Fate::Sent);
                }
            }
            (Purpose::Receive { at, cancelled: true }, Err(Error::Cancelled)) => {
                assert!(is_blank(&buffer), "a cancelled receive's buffer was written");
                self.end(at, if_cancelled);
            }
            (Purpose::Receive { at, .. }, result) => self.received(at, result, &buffer),
        }
    }

    fn received(&self, at: usize, result: Result<Status, Error>, buffer: &[u8]) {
        let (status, truncated) = match result {
            Err(Error::Truncated { status, .. }) => (Some(status), true),
            result => (self.unless_lost(result), false),
        };
        let Some(status) = status else { return self.end(at, End::Nothing) };
        assert_eq!(truncated, status.len > buffer.len());
        let id = self.identify(status);
        assert!(holds(buffer, id, status.len), "message {id} arrived damaged");
        self.end(at, End::Got(id));
    }

    fn identify(&self, status: Status) -> usize {
        let sent = self.table.history.borrow().messages[status.data as usize];
        assert_eq!(
            (self.rank.index_of(status.source), status.context, status.tag, status.len),
            (sent.from, sent.context, sent.tag, sent.len)
        );
        status.data as usize
    }

    /// Only the victim's loss may fail an operation.
    #[track_caller]
    fn unless_lost<T>(&self, result: Result<T, Error>) -> Option<T> {
        match result {
            Err(Error::Peer { endpoint, .. })
                if Some(self.rank.index_of(endpoint)) == self.table.victim =>
            {
                None
            }
            result => Some(result.unwrap()),
        }
    }

    fn buffer(&self, space: Space) -> Watched {
        Watched::new(&self.rank.worker, self.rank.index(), space, &self.table.yard)
    }

    fn seal(&self, id: usize, fate: Fate) {
        self.table.history.borrow_mut().messages[id].fate = fate;
    }

    fn end(&self, at: usize, end: End) {
        self.table.history.borrow_mut().receives[at].end = end;
    }
}

/// Whether `buffer` has as much of the message as fits, and nothing else.
pub fn holds(buffer: &[u8], id: usize, len: usize) -> bool {
    let (start, rest) = buffer.split_at(len.min(buffer.len()));
    start == content(id, start.len()) && is_blank(rest)
}
