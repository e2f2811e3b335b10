//! The two kinds of buffer, and whether a test's buffers fit in the machine.

use std::{fs, ops::DerefMut};

use anyhow::{Context as _, Result};
use indicatif::HumanBytes;
use nearwire::{Buffer, Context};
use stable_deref_trait::StableDeref;

use super::{foreign::cannot_run, params::Params};

/// Written into every new buffer. Untouched pages would all be one page of zeros, always in cache.
const FILLER: u8 = 0xa5;

pub trait Memory: DerefMut<Target = [u8]> + StableDeref + Send + Sized + 'static {
    fn allocate(context: &Context, size: usize) -> Result<Self>;
}

impl Memory for Buffer {
    fn allocate(context: &Context, size: usize) -> Result<Self> {
        let mut buffer = context.buffer(size)?;
        buffer.fill(FILLER);
        Ok(buffer)
    }
}

impl Memory for Vec<u8> {
    fn allocate(_: &Context, size: usize) -> Result<Self> {
        let mut buffer = Self::new();
        buffer.try_reserve_exact(size).with_context(|| format!("cannot allocate {size} bytes"))?;
        buffer.resize(size, FILLER);
        Ok(buffer)
    }
}

/// Linux grants more memory than it has and kills whoever touches it, so ask first.
pub fn check_room(params: &Params) -> Result<()> {
    // Both sides may be on this machine.
    let directions = if params.is_ping_pong() { 2 } else { 1 };
    let buffers = if params.flags.fresh { params.window } else { 1 };
    let count = (2 * directions * buffers * params.threads) as u64;
    let (size, room) = (params.extent() as u64, available().unwrap_or(u64::MAX));
    if size.checked_mul(count).is_some_and(|needed| needed <= room) {
        return Ok(());
    }
    cannot_run(format!(
        "{count} buffers of {} do not fit in the {} of memory available; lower -s{}",
        HumanBytes(size),
        HumanBytes(room),
        if params.flags.fresh { " or -O" } else { "" },
    ))
}

pub fn available() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let kib: u64 =
        meminfo.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse().ok()?;
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    Some((kib << 10).min(container.and_then(|limit| limit.trim().parse().ok()).unwrap_or(u64::MAX)))
}
