//! A rank's two buffers.

use std::ops::DerefMut;

use anyhow::{Result, ensure};
use indicatif::HumanBytes;
use nearwire::{Buffer, Job};

use super::{Test::*, Trial};
use crate::perftest::{
    Buffers,
    memory::{Memory, available},
};

const PAGE: usize = 4096;

pub(super) struct Arrays {
    buffers: [Box<dyn DerefMut<Target = [u8]>>; 2],
    rank: usize,
    ranks: usize,
}

impl Arrays {
    pub(super) fn new(job: &Job, buffers: Buffers, longest: Trial) -> Result<Self> {
        let (rank, ranks) = (job.rank(), job.size());
        // Linux grants more memory than it has, and kills whoever touches it.
        let local = (0..ranks).filter(|&other| job.host(other).ok() == job.host(rank).ok());
        let needed = local.flat_map(|other| lengths(longest, other, ranks)).map(|len| len as u64);
        let needed = HumanBytes(needed.fold(0, u64::saturating_add));
        let room = HumanBytes(available().unwrap_or(u64::MAX >> 1));
        ensure!(needed.0 <= room.0, "the buffers take {needed}, and {room} is available; lower -m");

        let [input, output] = lengths(longest, rank, ranks).map(|len| -> Result<_> {
            let buffer: Box<dyn DerefMut<Target = [u8]>> = match buffers {
                Buffers::Heap => Box::new(Buffer::allocate(job.context(), len + PAGE)?),
                Buffers::Malloc => Box::new(Vec::allocate(job.context(), len + PAGE)?),
            };
            Ok(buffer)
        });
        Ok(Self { buffers: [input?, output?], rank, ranks })
    }

    /// The input and the output. Each starts on a page, as OSU's do.
    pub(super) fn parts(&mut self, trial: Trial) -> [&mut [u8]; 2] {
        let ([input, output], lengths) = (&mut self.buffers, lengths(trial, self.rank, self.ranks));
        [(input, lengths[0]), (output, lengths[1])].map(|(buffer, len)| {
            let start = buffer.as_ptr().align_offset(PAGE);
            &mut buffer[start..start + len]
        })
    }
}

/// Of the input and the output. The root is rank 0.
fn lengths(Trial { test, size, .. }: Trial, rank: usize, ranks: usize) -> [usize; 2] {
    let (all, at_root) = (size.saturating_mul(ranks), |len| if rank == 0 { len } else { 0 });
    match test {
        Latency | Bw | Bibw | Barrier | Allreduce => [size, size],
        Bcast => [0, size],
        Scatter | Scatterv => [at_root(all), size],
        Gather | Gatherv => [size, at_root(all)],
        Allgather | Allgatherv => [size, all],
        Alltoall | Alltoallv => [all, all],
        Reduce => [size, at_root(size)],
        ReduceScatter => [size, share(size, rank, ranks) * size_of::<f32>()],
    }
}

/// The floats of a reduce-scatter of `size` bytes that go to `rank`.
pub(super) fn share(size: usize, rank: usize, ranks: usize) -> usize {
    let floats = size / size_of::<f32>();
    floats / ranks + usize::from(rank < floats % ranks)
}
