//! One side's view of the two workers in a test.

use anyhow::Result;
use nearwire::{Address, Context, Endpoint, Mover, Traffic, Worker};

use super::{
    fresh::{Fresh, Spot},
    loops::{Flow, Prepared},
    memory::Memory,
    params::{Buffers, Params},
    reused::Reused,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Receives in a one-way test, and sends first in a ping-pong.
    Server,
    Client,
    /// Both at once.
    Loopback,
}

pub struct Pair {
    context: Context,
    worker: Worker,
    peer: Endpoint,
    role: Role,
}

impl Pair {
    pub fn new(context: Context, mut worker: Worker, peer: &Address, role: Role) -> Result<Self> {
        let peer = worker.connect(peer)?;
        Ok(Self { context, worker, peer, role })
    }

    /// Allocates a test's buffers. The other side must prepare the same test.
    pub fn prepare(&mut self, params: &Params, corrupt: Option<Spot>) -> Result<Prepared<'_>> {
        match params.buffers {
            Buffers::Heap => self.prepare_in::<nearwire::Buffer>(params, corrupt),
            Buffers::Malloc => self.prepare_in::<Vec<u8>>(params, corrupt),
        }
    }

    fn prepare_in<M: Memory>(
        &mut self,
        params: &Params,
        corrupt: Option<Spot>,
    ) -> Result<Prepared<'_>> {
        // A side that only sends or only receives needs no memory for the other direction.
        let size_unless =
            |idle| if self.role == idle && !params.test.is_ping_pong() { 0 } else { params.size };
        let (send_size, recv_size) = (size_unless(Role::Server), size_unless(Role::Client));
        let one = |size| M::allocate(&self.context, size);
        Ok(if params.fresh {
            let many = |size| (0..params.window).map(|_| one(size)).collect::<Result<_>>();
            self.loops(params, Fresh::new(self.peer, many(send_size)?, many(recv_size)?, corrupt))
        } else {
            self.loops(
                params,
                Reused::new(self.peer, one(send_size)?, one(recv_size)?, params.window),
            )
        })
    }

    fn loops(&mut self, params: &Params, flow: impl Flow + 'static) -> Prepared<'_> {
        Prepared::new(&mut self.worker, self.peer, self.role, *params, flow)
    }

    /// What has arrived from the peer so far: eagerly, and by each mover.
    pub fn received(&self) -> Result<Vec<(&'static str, Traffic)>> {
        let stats = self.worker.stats(self.peer)?;
        let moved = Mover::ALL.iter().map(|&mover| (mover.name(), stats.moved(mover)));
        Ok([("eager", stats.eager)].into_iter().chain(moved).collect())
    }

    /// The same in words. It includes the warm-up and the barriers' messages.
    pub fn summary(&self) -> Result<String> {
        let stats = self.worker.stats(self.peer)?;
        let counts: Vec<_> = (self.received()?.iter())
            .map(|(name, traffic)| format!("{name} {} ({} B)", traffic.messages, traffic.bytes))
            .collect();
        Ok(format!(
            "messages received: {}; {} B copied by the sender, {} fallbacks, {} unexpected",
            counts.join(", "),
            stats.helped_bytes,
            stats.fallbacks,
            stats.unexpected,
        ))
    }
}
