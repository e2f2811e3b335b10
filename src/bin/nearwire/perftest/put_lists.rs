//! The put list tests on host memory. Each call adds one to the peer's counter, which a ping-pong
//! waits for each time, and the target of a one-way test once.

use anyhow::Result;
use nearwire::{Endpoint, PutEntry, PutList, PutPart, Worker};

use super::{Call, Flow, Memory, Pair, Params, Role, one_sided::Exposed};

/// The counter is at the start of the window, two lines clear of the entries.
pub const COUNTER: usize = 0;
const FIRST_ENTRY: usize = 128;

/// A test's list, which is the same on both sides.
pub struct Shape {
    pub entries: Vec<PutEntry>,
    /// Each is a whole entry.
    pub parts: Vec<PutPart>,
    pub window_len: usize,
}

impl Shape {
    pub fn of(params: &Params) -> Self {
        let entry = |local, len| PutEntry { local, remote: FIRST_ENTRY + local, len };
        let entries: Vec<_> = match &params.lists {
            Some([sent, _]) => sent.iter().map(|part| entry(part.start, part.len())).collect(),
            None => vec![entry(0, params.size)],
        };
        let whole = |entry| PutPart { entry, len: entries[entry].len, ..PutPart::default() };
        let parts = (0..entries.len()).map(whole).collect();
        Self { entries, parts, window_len: FIRST_ENTRY + params.extent() }
    }
}

pub struct Listed<M> {
    params: Params,
    role: Role,
    peer: Endpoint,
    list: PutList,
    parts: Vec<PutPart>,
    source: M,
    exposed: Exposed,
    received: u64,
}

impl<M: Memory> Listed<M> {
    pub fn new(pair: &mut Pair, params: &Params) -> Result<Self> {
        let source = M::allocate(&pair.context, params.extent())?;
        let Shape { entries, parts, window_len } = Shape::of(params);
        let exposed = Exposed::new(&mut pair.worker, params.flags.buffers, window_len)?;
        exposed.window.write(FIRST_ENTRY, &source)?;
        let list = PutList::new(&exposed.exchange(pair)?, entries, COUNTER)?;
        let (params, role, peer) = (params.clone(), pair.role, pair.peer);
        Ok(Self { params, role, peer, list, parts, source, exposed, received: 0 })
    }

    #[inline(always)]
    fn await_all(&self, worker: &mut Worker) -> Result<()> {
        let window = &self.exposed.window;
        let source = (self.role != Role::Loopback).then_some(self.peer);
        worker.wait_signal(window, COUNTER, source, None, |count| count >= self.received)?;
        Ok(())
    }
}

impl<M: Memory> Flow for Listed<M> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        // A single put's one entry is the whole message, and its signal is a part of the test.
        Ok(match self.params.call {
            Call::PutMulti => worker.put_multi(&self.list, &self.source, 1),
            Call::PutPartial => worker.put_partial(&self.list, &self.source, &self.parts, 1),
            _ => (worker.put_single(&self.list, &self.source, self.parts[0]))
                .and_then(|()| worker.put_partial(&self.list, &self.source, &[], 1)),
        }?)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        self.received += 1;
        if self.params.is_ping_pong() { self.await_all(worker) } else { Ok(()) }
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        Ok(worker.flush(self.peer)?)
    }

    #[inline(always)]
    fn finish_recvs(&mut self, worker: &mut Worker) -> Result<()> {
        if self.params.is_ping_pong() { Ok(()) } else { self.await_all(worker) }
    }
}
