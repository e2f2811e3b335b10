//! The put tests as kernels. The host launches one for each round, and serves it until it ends.
#![allow(unsafe_code)]

use anyhow::{Result, anyhow, bail, ensure};
use nearwire::{
    Endpoint, PutList, PutPart, Window, WindowKey, Worker,
    bytemuck::cast_slice,
    cuda::{self, Gpu, GpuKey, GpuList, GpuMemory, Kernel, Pinned, Span},
};

use super::{
    Call, Pair, Params, Role,
    launch::Launch,
    loops::{Repeat, Step},
    meter::Meter,
    pair::swap,
    put_lists::{COUNTER, Shape},
};

/// A kernel flushes and reports after about this many bytes, and after this many iterations at most.
const STRIDE_BYTES: u64 = 4 << 30;
const MOST_STRIDE: u64 = 1024;

/// Memory that kernels can use.
enum KernelMemory {
    Gpu(GpuMemory),
    Host(Pinned, Box<Window>),
}

impl KernelMemory {
    fn new(gpu: &Gpu, worker: &mut Worker, on_gpu: bool, len: usize) -> Result<Self> {
        if on_gpu {
            return Ok(Self::Gpu(gpu.memory(len)?));
        }
        let window = worker.window(len)?;
        Ok(Self::Host(gpu.pin(&window)?, Box::new(window)))
    }

    fn span(&self) -> Span {
        match self {
            Self::Gpu(memory) => memory.span(),
            Self::Host(pinned, _) => pinned.span(),
        }
    }

    fn word(&self, offset: usize) -> Result<u64> {
        let mut word = [0; 8];
        match self {
            Self::Gpu(memory) => memory.read(offset, &mut word)?,
            Self::Host(_, window) => return Ok(window.load(offset)?),
        }
        Ok(u64::from_ne_bytes(word))
    }

    fn key(&self, worker: &Worker) -> Result<Vec<u8>> {
        Ok(match self {
            Self::Gpu(memory) => memory.key(worker)?.to_bytes(),
            Self::Host(_, window) => window.key().to_bytes(),
        })
    }
}

/// What a side makes without its peer.
struct Own {
    gpu: Gpu,
    kernel: Kernel,
    source: KernelMemory,
    window: KernelMemory,
    parts: GpuMemory,
    done: (Pinned, Window),
}

impl Own {
    fn new(worker: &mut Worker, role: Role, launch: &Launch, shape: &Shape) -> Result<Self> {
        let gpu =
            Gpu::open(if role == Role::Server { launch.devices.1 } else { launch.devices.0 })?;
        let compiled = cuda::compile(include_str!("kernels.cu"), gpu.capability())?;
        let kernel =
            gpu.kernel(&compiled, &format!("perftest_{:?}", launch.level).to_lowercase())?;
        kernel.check_grid(launch.threads, launch.blocks)?;
        let source = KernelMemory::new(&gpu, worker, launch.source_on_gpu, shape.window_len)?;
        let window = KernelMemory::new(&gpu, worker, launch.window_on_gpu, shape.window_len)?;
        let words = |part: &PutPart| [part.entry, part.local, part.remote, part.len];
        let words: Vec<_> = shape.parts.iter().map(words).collect();
        let parts = gpu.memory(size_of_val(&words[..]))?;
        parts.write(0, cast_slice(&words))?;
        let done = worker.window(8)?;
        Ok(Self { kernel, source, window, parts, done: (gpu.pin(&done)?, done), gpu })
    }

    fn list(&self, worker: &mut Worker, key: &[u8], shape: Shape) -> Result<GpuList> {
        let (gpu, source) = (&self.gpu, self.source.span());
        if let KernelMemory::Gpu(_) = self.window {
            let key = GpuKey::from_bytes(key)?;
            // SAFETY: in `end`, each side drops its list before the other may drop its window.
            // After a failure, nothing is launched again.
            let list =
                unsafe { GpuList::to_gpu(gpu, worker, &key, shape.entries, COUNTER, source) };
            return list.map_err(|error| anyhow!("{error}, as -m cuda,host does"));
        }
        let window = worker.attach(&WindowKey::from_bytes(key)?)?;
        let list = PutList::new(&window, shape.entries, COUNTER)?;
        Ok(GpuList::to_window(gpu, worker, &list, source)?)
    }
}

/// Fails on both sides if it has on either, so that both can say why.
fn agree<T>(worker: &mut Worker, peer: Endpoint, ours: Result<T>) -> Result<T> {
    let message = ours.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
    let theirs = swap(worker, peer, message.into_bytes());
    let (ours, theirs) = (ours?, theirs?);
    ensure!(theirs.is_empty(), "on the other side: {}", String::from_utf8_lossy(&theirs));
    Ok(ours)
}

pub struct Kernels {
    /// First, since its drop ends the kernel's waits, and the others' drops wait for the kernel.
    list: Option<GpuList>,
    own: Own,
    launch: Launch,
    peer: Endpoint,
    call: u64,
    stride: u64,
    /// What our counter must hold between rounds.
    counted: u64,
}

impl Kernels {
    pub fn new(pair: &mut Pair, params: &Params, launch: Launch) -> Result<Self> {
        let Pair { ref mut worker, peer, role, .. } = *pair;
        let shape = Shape::of(params);
        let own = Own::new(worker, role, &launch, &shape)
            .and_then(|own| Ok((own.window.key(worker)?, own)));
        let (key, own) = agree(worker, peer, own)?;
        let key = swap(worker, peer, key)?;
        let list = own.list(worker, &key, shape);
        let list = Some(agree(worker, peer, list)?);
        let call = match params.call {
            Call::Put if !params.is_ping_pong() => 0,
            Call::PutMulti => 2,
            Call::PutPartial => 3,
            _ => 1,
        };
        let stride = (STRIDE_BYTES / launch.groups() / params.size as u64).clamp(1, MOST_STRIDE);
        Ok(Self { list, own, launch, peer, call, stride, counted: 0 })
    }

    fn run(&self, step: u64, worker: &mut Worker, meter: &mut Meter) -> Result<()> {
        let Self { list: Some(list), own, launch, .. } = self else { bail!("the test has ended") };
        let (iterations, (pinned, done)) = (meter.iterations, &own.done);
        done.write(0, &[0; 8])?;
        // As `Run` in kernels.cu.
        let run = [
            self.call,
            step,
            iterations,
            self.stride,
            launch.groups(),
            own.parts.span().address,
            own.window.span().address + COUNTER as u64,
            self.counted,
            pinned.span().address,
        ];
        let arguments = [list.argument(), cast_slice(&run)];
        // SAFETY: the arguments match, and dropping any of the memory waits for the kernel.
        let start = || Ok(unsafe { own.kernel.launch(launch.threads, launch.blocks, &arguments) }?);
        meter.follow(start, || {
            // A call into the driver takes as long as many rounds of progress.
            (0..32).try_for_each(|_| list.check(worker))?;
            Ok(if own.gpu.is_idle()? { None } else { Some(done.load(0)?) })
        })?;
        Ok(list.flush(worker)?)
    }
}

impl Repeat for Kernels {
    fn repeat(&mut self, step: Step, worker: &mut Worker, meter: &mut Meter) -> Result<()> {
        match step {
            Step::Send | Step::SendAndRecv => self.run(0, worker, meter)?,
            Step::Ping => self.run(1, worker, meter)?,
            Step::Pong => self.run(2, worker, meter)?,
            // A kernel that only waited would take turns on the GPU from the one that works.
            Step::Recv => {}
        }
        if !matches!(step, Step::Send) {
            self.counted += meter.iterations * self.launch.groups();
        }
        // The sender has flushed when it says this.
        if matches!(step, Step::Send | Step::Recv) {
            swap(worker, self.peer, Vec::new())?;
        }
        Ok(())
    }

    fn end(&mut self, worker: &mut Worker) -> Result<()> {
        self.list = None;
        let (expected, found) = (self.counted, self.own.window.word(COUNTER)?);
        let wrong = || anyhow!("{expected} puts have left the counter at {found}");
        agree(worker, self.peer, (found == expected).then_some(()).ok_or_else(wrong))
    }
}
