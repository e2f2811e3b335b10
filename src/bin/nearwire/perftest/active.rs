//! `ucp_am_lat` and `ucp_am_bw`. As in `ucx_perftest`, the handler only counts, and the loop sends.

use std::{
    hint::black_box,
    sync::{
        Arc, LazyLock, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use anyhow::{Result, anyhow, ensure};
use nearwire::{ActiveMessage, Endpoint, Worker};

use super::{Flow, Memory, Pair, Params, fresh, style::sleep_until};

pub const ID: u16 = 1;
/// The longest header. Each test sends the start of it.
pub static HEADER: LazyLock<[u8; 8 << 10]> = LazyLock::new(|| std::array::from_fn(|at| at as u8));
/// A longer payload lands in a buffer of the test's.
const PLACED: usize = 8 << 10;

pub struct Active<F> {
    /// Only sends.
    sender: F,
    peer: Endpoint,
    sleep: bool,
    window: u64,
    expected: u64,
    counters: Arc<Counters>,
}

/// Written by the handler, read by the loop. Both run on one thread, so every access is relaxed.
#[derive(Default)]
struct Counters {
    handled: AtomicU64,
    fault: OnceLock<String>,
}

impl<F> Active<F> {
    pub fn new<M: Memory>(pair: &mut Pair, params: &Params, sender: F) -> Result<Self> {
        let Params { size, sleep, window, .. } = *params;
        let (header, fresh) = (&HEADER[..params.flags.header], params.flags.fresh);
        let counters = Arc::<Counters>::default();
        let spare = Arc::<Mutex<Vec<M>>>::default();

        let (context, pool) = (pair.context.clone(), Arc::clone(&spare));
        // `-y`. A large payload has been copied to the test's memory already.
        let mut copy = (params.flags.copy && size <= PLACED)
            .then(|| M::allocate(&context, size))
            .transpose()?;
        let place = move |_, _: &[u8], len| {
            pool.lock().ok()?.pop().or_else(|| M::allocate(&context, len).ok())
        };
        let (shared, mut checked) = (Arc::clone(&counters), 0);
        let handler = move |message: &mut ActiveMessage<'_>| {
            if fresh && let Err(fault) = check(message, header, &mut checked, size) {
                _ = shared.fault.set(fault.to_string());
            }
            if let Some(copy) = copy.as_mut().filter(|copy| copy.len() == message.payload().len()) {
                black_box(copy).copy_from_slice(message.payload());
            } else if size > PLACED
                && let Ok(mut spare) = spare.lock()
            {
                spare.extend(message.keep().into_buffer::<M>());
            }
            shared.handled.store(shared.handled.load(Relaxed) + 1, Relaxed);
        };
        pair.worker.set_placing_handler(ID, place, handler);
        Ok(Self { sender, peer: pair.peer, sleep, window: window as u64, expected: 0, counters })
    }

    #[inline(always)]
    fn await_handled(&mut self, worker: &mut Worker, count: u64) -> Result<()> {
        let is_done = || self.counters.handled.load(Relaxed) >= count;
        if is_done() && self.counters.fault.get().is_none() {
            return Ok(());
        }
        let over = |worker: &mut Worker| is_done() || worker.has_error(self.peer);
        if self.sleep {
            sleep_until(worker, over)?;
        } else {
            worker.wait_until(None, over);
        }
        match self.counters.fault.get() {
            Some(fault) => Err(anyhow!("{fault}")),
            None if is_done() => Ok(()),
            None => Ok(worker.check(self.peer)?),
        }
    }
}

fn check(message: &ActiveMessage<'_>, header: &[u8], checked: &mut u64, size: usize) -> Result<()> {
    ensure!(message.header() == header, "message {checked} has the wrong header");
    fresh::check(checked, message.payload(), size)
}

impl<F: Flow> Flow for Active<F> {
    #[inline(always)]
    fn send(&mut self, worker: &mut Worker) -> Result<()> {
        self.sender.send(worker)
    }

    #[inline(always)]
    fn recv(&mut self, worker: &mut Worker) -> Result<()> {
        self.expected += 1;
        self.await_handled(worker, self.expected.saturating_sub(self.window))
    }

    fn finish_sends(&mut self, worker: &mut Worker) -> Result<()> {
        self.sender.finish_sends(worker)
    }

    #[inline(always)]
    fn finish_recvs(&mut self, worker: &mut Worker) -> Result<()> {
        self.await_handled(worker, self.expected)
    }
}
