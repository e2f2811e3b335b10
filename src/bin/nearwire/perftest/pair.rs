//! One side's view of the two workers in a test.

use std::time::Duration;

use anyhow::Result;
use nearwire::{Address, Buffer, Context, Endpoint, Envelope, Filter, Worker};

use super::{
    Buffers, Call, Flow, Memory, Params, Role, Row,
    active::Active,
    fresh::Fresh,
    in_place::InPlace,
    loops::{CONTROL, Prepared, Repeat},
    meter::OnRow,
    one_sided::OneSided,
    put_lists::Listed,
    reused::{InFlight, Reused},
    scattered::Scattered,
    stream::Streamed,
    style::Style,
};

/// Warm-up stops after this long, even if `-w` is not reached.
const WARM_UP_TIME: Duration = Duration::from_millis(100);

pub struct Pair {
    pub context: Context,
    pub worker: Worker,
    pub peer: Endpoint,
    pub role: Role,
}

impl Pair {
    pub fn new(context: Context, mut worker: Worker, peer: &Address, role: Role) -> Result<Self> {
        let peer = worker.connect(peer)?;
        Ok(Self { context, worker, peer, role })
    }

    /// Runs a whole test. `warmed` is called between the warm-up and the measurement.
    pub fn run(&mut self, params: &Params, warmed: impl FnOnce(), on_row: OnRow) -> Result<Row> {
        let mut test = self.prepare(params)?;
        test.warm_up(params.flags.warm_up, WARM_UP_TIME)?;
        warmed();
        let row = test.measure(params.flags.iterations, on_row)?;
        test.flow.end(&mut test.pair.worker).and(Ok(row))
    }

    /// Allocates a test's buffers. The other side must prepare the same test at the same time.
    pub fn prepare<'a>(&'a mut self, params: &'a Params) -> Result<Prepared<'a>> {
        let flow = match (params.launch, params.flags.buffers) {
            #[cfg(feature = "cuda")]
            (Some(launch), _) => Box::new(super::gpu::Kernels::new(self, params, launch)?),
            (_, Buffers::Heap) => self.flow::<Buffer>(params)?,
            (_, Buffers::Malloc) => self.flow::<Vec<u8>>(params)?,
        };
        Ok(Prepared { pair: self, params, flow })
    }

    fn flow<M: Memory>(&mut self, params: &Params) -> Result<Box<dyn Repeat>> {
        Ok(match (params.call, &params.lists) {
            (call, _) if call.is_list() => Box::new(Listed::<M>::new(self, params)?),
            (_, Some(lists)) => Box::new(Scattered::<M>::new(self, params, lists)?),
            (Call::Tag | Call::SyncTag | Call::Active, _) => self.messages::<M>(params)?,
            (Call::Stream, _) => Box::new(Streamed::<M>::new(self, params)?),
            _ => Box::new(OneSided::<M>::new(self, params)?),
        })
    }

    /// Tagged or active.
    fn messages<M: Memory>(&mut self, params: &Params) -> Result<Box<dyn Repeat>> {
        // A side that only sends or only receives needs no memory for the other direction.
        let size_unless =
            |idle| if self.role == idle && !params.is_ping_pong() { 0 } else { params.size };
        let send_size = size_unless(Role::Server);
        let recv_size = if params.call == Call::Active { 0 } else { size_unless(Role::Client) };
        let one = |size| M::allocate(&self.context, size);
        let (window, style) = (params.window, Style::of(self.peer, params));
        if params.flags.fresh {
            let many = |size| (0..window).map(|_| one(size)).collect::<Result<_>>();
            let flow = Fresh::new(many(send_size)?, many(recv_size)?, params.corrupt, style);
            return self.with_receiver::<M, true>(params, flow, style);
        }
        let (buffers, plain) = ([one(send_size)?, one(recv_size)?], Style::plain(self.peer));
        if style.flags == plain.flags {
            let [sends, recvs] = buffers.map(|buffer| InFlight::new(buffer, window, plain));
            return self.with_receiver::<M, false>(params, Reused { sends, recvs }, plain);
        }
        let [sends, recvs] = buffers.map(|buffer| InFlight::new(buffer, window, style));
        self.with_receiver::<M, true>(params, Reused { sends, recvs }, style)
    }

    /// Replaces the receives of `flow`, if the test posts none.
    fn with_receiver<M: Memory, const FLAGGED: bool>(
        &mut self,
        params: &Params,
        flow: impl Flow + 'static,
        style: Style<FLAGGED>,
    ) -> Result<Box<dyn Repeat>> {
        Ok(match params.call {
            Call::Active if FLAGGED => Box::new(Active::new::<M>(self, params, flow)?),
            _ if params.in_place => {
                let checked = params.flags.fresh.then_some(0);
                Box::new(InPlace { sender: flow, style, size: params.size, checked })
            }
            _ => Box::new(flow),
        })
    }
}

/// Gives the peer some bytes, and gets those that it gives.
pub fn swap(worker: &mut Worker, peer: Endpoint, ours: Vec<u8>) -> Result<Vec<u8>> {
    let sent = worker.start_send(peer, Envelope::new(0).context(CONTROL), ours);
    let theirs =
        worker.recv_with(Filter::from(peer).context(CONTROL), |_, bytes| bytes.to_vec())?;
    worker.wait(sent)?;
    Ok(theirs)
}
