//! A put list, laid out for kernels.

use std::sync::Arc;

use super::{Gpu, GpuKey, GpuMemory, Pinned, Span, ipc::Imported};
use crate::{
    api::{Atomic, Plan, PutEntry, PutList, Worker},
    engine::rma::{Failure, Queue, Remote},
    error::{Error, Result, WindowError},
    protocol::PeerId,
    shm::fork::Origin,
    status::Endpoint,
};

/// The size of `nearwire::layout::State`.
const STATE: usize = 512;

/// A put list for the threads of one GPU, which take it as a `nearwire::List`.
///
/// What they cannot do themselves, the worker that made the list does in its progress. Dropping the
/// list makes their waits fail, and then waits for the GPU's kernels.
#[derive(Debug)]
pub struct GpuList {
    argument: [u64; 8],
    endpoint: Endpoint,
    window: Target,
    /// The state, and then the entries.
    _tables: GpuMemory,
    /// Before the queue, whose memory is then reused.
    _pinned: Pinned,
    queue: Arc<Queue>,
}

#[derive(Debug)]
enum Target {
    /// Threads copy and add.
    Gpu(Imported),
    /// Threads copy. The worker adds: a GPU's atomics on host memory need not be atomic for a CPU,
    /// and could not wake the owner.
    Mapped(Pinned, Remote),
    /// The worker does both.
    Queued(Remote),
}

impl GpuList {
    /// A list to a window in host memory, on any machine. It waits until the window's owner has
    /// answered, which it does inside any of its own calls.
    pub fn to_window(gpu: &Gpu, worker: &mut Worker, list: &PutList, source: Span) -> Result<Self> {
        let PutList { window, plan } = list;
        plan.check_source(source.len)?;
        // It opens the lane, which tells whether the owner is near, and finds a stale key out.
        worker.fetch(window, plan.counter, Atomic::Add(0u64))?;
        let mapped = worker.core.lock().mapped_bytes(&window.remote);
        let target = match mapped {
            Some((start, true)) => {
                let bytes = std::ptr::slice_from_raw_parts_mut(start, window.len());
                Target::Mapped(gpu.pin_shared(bytes)?, window.remote)
            }
            _ => Target::Queued(window.remote),
        };
        Self::new(gpu, worker, window.endpoint(), target, plan, source)
    }

    /// A list to GPU memory on this machine. The rest is as for [`PutList::new`].
    ///
    /// # Safety
    /// The key must be one that [`GpuMemory::key`] gave, unaltered, since nothing can check its
    /// address and length. Its memory must not be dropped before this list is.
    pub unsafe fn to_gpu(
        gpu: &Gpu,
        worker: &mut Worker,
        key: &GpuKey,
        entries: impl IntoIterator<Item = PutEntry>,
        counter: usize,
        source: Span,
    ) -> Result<Self> {
        let plan = Plan::new(key.len(), entries.into_iter().collect(), counter)?;
        plan.check_source(source.len)?;
        if !counter.is_multiple_of(8) {
            return Err(WindowError::Misaligned.into());
        }
        let endpoint = worker.connect(&key.owner)?;
        Self::new(gpu, worker, endpoint, Target::Gpu(gpu.import(key)?), &plan, source)
    }

    fn new(
        gpu: &Gpu,
        worker: &mut Worker,
        endpoint: Endpoint,
        window: Target,
        plan: &Plan,
        source: Span,
    ) -> Result<Self> {
        let words = |entry: &PutEntry| [entry.local, entry.remote, entry.len].map(|n| n as u64);
        let entries: Vec<_> = plan.entries.iter().map(words).collect();
        let tables = gpu.allocate(STATE + size_of_val(&entries[..]), 1)?;
        tables.write(STATE, bytemuck::cast_slice(&entries))?;

        let offset = plan.counter as u64;
        let (mapped, counter, remote) = match &window {
            Target::Gpu(imported) => (imported.address, imported.address + offset, None),
            Target::Mapped(pinned, remote) => (pinned.span().address, 0, Some(*remote)),
            Target::Queued(remote) => (0, 0, Some(*remote)),
        };
        let origin = Origin::here().map_err(Error::system("watch for forks"))?;
        let len = if remote.is_some() { Queue::LEN } else { Queue::BARE_LEN };
        let queue = Arc::new(Queue::new(worker.buffer(len)?, origin));
        let pinned = gpu.pin_shared(queue.bytes())?;
        gpu.adopt(&queue);
        worker.core.lock().add_feed(Arc::clone(&queue), PeerId(endpoint.number), remote);

        let (state, count) = (tables.span().address, entries.len() as u64);
        let (entries, shared) = (state + STATE as u64, pinned.span().address);
        let argument = [source.address, mapped, counter, offset, entries, count, state, shared];
        Ok(Self { argument, endpoint, window, _tables: tables, _pinned: pinned, queue })
    }

    /// The bytes of a kernel's `nearwire::List` parameter.
    pub fn argument(&self) -> &[u8] {
        bytemuck::bytes_of(&self.argument)
    }

    /// Whether threads copy into the window themselves, and not through the worker.
    pub fn is_mapped(&self) -> bool {
        !matches!(self.window, Target::Queued(_))
    }

    /// Makes progress, and then gives the reason why kernels get `Status::failed`, if they do.
    pub fn check(&self, worker: &mut Worker) -> Result<()> {
        worker.check(self.endpoint)?;
        Err(match self.queue.failure() {
            None => return Ok(()),
            Some(Failure::Stale) => WindowError::Stale.into(),
            Some(Failure::Interrupted) => WindowError::Interrupted.into(),
            Some(Failure::Closed) => Error::Misuse(
                "something of the GPU's was dropped under a kernel; wait until it is idle",
            ),
            Some(Failure::Corrupt | Failure::Lost) => {
                Error::Cuda("a list's queue is corrupt; look for a stray write in a kernel".into())
            }
        })
    }

    /// Waits until all that has been put by kernels that have ended has taken effect.
    pub fn flush(&self, worker: &mut Worker) -> Result<()> {
        worker.check(self.endpoint)?;
        let is_over = || self.queue.is_drained() || self.queue.failure().is_some();
        worker.wait_with(None, |_, _| is_over().then_some(()))?;
        worker.flush(self.endpoint)?;
        self.queue.failure().map_or(Ok(()), |_| self.check(worker))
    }
}

impl Drop for GpuList {
    fn drop(&mut self) {
        self.queue.fail(Failure::Closed);
    }
}
