//! The registration cache: ordinary memory stays registered between messages.
//!
//! A registration names pages, not addresses, so it is stale once its addresses have other pages.
//! The kernel reports that by `userfaultfd`, the `monitor` thread writes each report in the `journal`,
//! and every use of a `table` applies the journal first.
//!
//! `madvise` is reported before it discards pages, and nothing says when it has finished. So only
//! pages that hold bytes of the caller's own operation are ever registered: no correct program is
//! discarding those. An entry is never widened to its neighbours.

mod journal;
mod mappings;
mod monitor;
mod process;
mod refusals;
mod table;
#[cfg(test)]
mod tests;
mod userfaultfd;

use std::{
    fs, io,
    ops::Range,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use mappings::Mapping;
use memmap2::MmapMut;
use monitor::Monitor;
use process::{Process, Tables};
use refusals::Refusals;
use rustix::param::page_size;
use table::{Entry, Table};
use userfaultfd::{Probe, Userfaultfd};

use super::registry::{Access, Pinned, Pinner, memlock_limit, name_limit};
use crate::{config::Config, log::Log};

/// One entry serves sends and receives. It pins for writing, because a page that is pinned only for
/// reading may be the zero page, or shared with a child, and the next write would replace it.
pub(super) const ACCESS: Access = Access::Buffer;
/// With no setting, the caches of a node hold at most one part in this many of its memory.
const MEMORY_SHARE: usize = 8;

/// One context's cache.
#[derive(Debug)]
pub(super) struct Cache {
    process: &'static Process,
    /// The key of its table.
    key: usize,
    bound: usize,
    refusals: Mutex<Refusals>,
    log: Log,
}

impl Cache {
    /// An error says why no cache would be safe, or that the settings want none.
    pub(super) fn new(config: &Config, pinner: &dyn Pinner) -> io::Result<Self> {
        let bound = wanted_bound(config)?;
        if bound.is_none() && gpus_may_share_memory(Path::new("/sys/module")) {
            return Err(io::Error::other(
                "NVIDIA's driver keeps GPUs out of ordinary memory that the cache watches; \
                 if no kernel uses pointers from malloc, give NEARWIRE_REGISTRATION_CACHE a size",
            ));
        }
        let process = Process::current()?;
        if process.monitor().is_none() {
            // Only a trial, so that a job that never uses the cache has no thread or descriptor for it.
            Userfaultfd::open()?;
        }
        let rails = try_registration(pinner)?;
        let bound = bound.unwrap_or_else(|| default_bound(config, rails));
        let key = process.update(|tables| tables.by_cache.insert(Table::default()));
        Ok(Self { process, key, bound, refusals: Mutex::default(), log: config.log })
    }

    /// The most bytes that it holds.
    pub(super) fn bound(&self) -> usize {
        self.bound
    }

    /// How many entries it holds now, and their bytes.
    pub(super) fn size(&self) -> (usize, usize) {
        let size = |table: &Table| (table.len(), table.bytes());
        self.update(|tables| size(&tables.by_cache[self.key])).unwrap_or_default()
    }

    /// A registration of the pages that these bytes have now, if one is cached.
    pub(super) fn find(&self, address: usize, len: usize) -> Option<Arc<Pinned>> {
        let (monitor, pages) = (self.process.monitor()?, pages_of(address, len));
        let entry = self.update(|tables| tables.by_cache[self.key].covering(&pages).cloned())??;
        let mut answers = entry.pieces.iter().map(|piece| monitor.probe(piece));
        let answer = answers.find(|&it| it != Probe::Watched).unwrap_or(Probe::Watched);
        let is_valid = self.update(|tables| {
            match answer {
                Probe::Watched => return tables.by_cache[self.key].touch(&entry),
                // `shmat` can replace a mapping with no event.
                Probe::Unwatched => tables.invalidate(&entry.pages),
                Probe::Closed => tables.invalidate(&(0..usize::MAX)),
                Probe::EventPending => {}
            }
            false
        });
        is_valid?.then_some(entry.pinned)
    }

    /// Registers the pages of these bytes by `pin`, and keeps them. `None` if they cannot be cached.
    pub(super) fn add(
        &self,
        address: usize,
        len: usize,
        pin: impl FnOnce(Range<usize>) -> Option<Arc<Pinned>>,
    ) -> Option<Arc<Pinned>> {
        let pages = pages_of(address, len);
        let has_room =
            |tables: &mut Tables| tables.by_cache[self.key].has_room(pages.len(), self.bound);
        // These are far cheaper than reading the mappings.
        if pages.len() > self.bound || !self.update(has_room)? || self.refusals().covers(&pages) {
            return None;
        }
        let mappings = mappings::overlapping(&pages).ok()?;
        if let Some(mapping) = mappings.iter().find(|it| !it.is_cacheable) {
            self.refusals().add(mapping.addresses.clone());
            return None;
        }
        let piece = |Mapping { addresses, .. }: &Mapping| {
            addresses.start.max(pages.start)..addresses.end.min(pages.end)
        };
        let pieces: Arc<[_]> = mappings.iter().map(piece).collect();
        // The listing is no snapshot, and may have a gap or a repeat if another thread was mapping.
        if pieces.iter().try_fold(pages.start, |at, it| (it.start == at).then_some(it.end))?
            != pages.end
        {
            return None;
        }

        let Some(monitor) = self.process.start_monitor(self.log) else {
            self.refusals().add(0..usize::MAX);
            return None;
        };
        self.update(|tables| {
            let mut parts = mappings.iter().zip(&*pieces);
            parts.all(|(mapping, piece)| self.watch(monitor, tables, &mapping.addresses, piece))
                && tables.by_cache[self.key].make_room(pages.len(), self.bound, &mut tables.removed)
        })?
        .then_some(())?;
        let before = monitor.journal.position();
        let pinned = pin(pages.clone())?;
        self.update(|tables| {
            // Another thread may have applied an event of these pages before they were in the table.
            let mut is_stale = false;
            monitor.journal.since(before, |range| is_stale |= overlap(&range, &pages));
            if !is_stale {
                let entry = Entry { pages, pieces, pinned: Arc::clone(&pinned) };
                tables.by_cache[self.key].insert(entry, self.bound, &mut tables.removed);
            }
        });
        Some(pinned)
    }

    /// Deregisters the entries whose memory has gone, so that the system gets their pages back.
    pub(super) fn sweep(&self) {
        if self.process.is_behind() {
            self.update(|_| ());
        }
    }

    /// Deregisters what no operation uses, in every cache of the process.
    pub(super) fn evict_idle(&self) {
        self.update(|Tables { by_cache, removed }| {
            by_cache.iter_mut().for_each(|(_, table)| table.evict_idle(removed));
        });
    }

    /// Watches all of the mapping that holds `piece`. Watching a part would split it, and `mremap`
    /// refuses to grow a range that spans several mappings.
    fn watch(
        &self,
        monitor: &Monitor,
        tables: &mut Tables,
        mapping: &Range<usize>,
        piece: &Range<usize>,
    ) -> bool {
        match monitor.probe(piece) {
            Probe::Watched => {}
            // An entry here has lost its mapping with no event, and would soon pass for watched.
            Probe::Unwatched => tables.invalidate(mapping),
            Probe::EventPending => return false,
            Probe::Closed => {
                tables.invalidate(&(0..usize::MAX));
                self.refusals().add(0..usize::MAX);
                return false;
            }
        }
        // Also if it is watched already, since that may be by the program's own userfaultfd.
        monitor.watch(mapping).inspect_err(|_| self.refusals().add(mapping.clone())).is_ok()
    }

    /// `None` in a forked child.
    fn update<R>(&self, change: impl FnOnce(&mut Tables) -> R) -> Option<R> {
        (!self.process.is_inherited()).then(|| self.process.update(change))
    }

    fn refusals(&self) -> MutexGuard<'_, Refusals> {
        self.refusals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        drop(self.update(|tables| tables.by_cache.remove(self.key)));
    }
}

/// The bound that the settings give, if they give one. An error says why they want no cache.
pub(crate) fn wanted_bound(config: &Config) -> io::Result<Option<usize>> {
    match config.registration_cache {
        Some(0) => Err(io::Error::other("NEARWIRE_REGISTRATION_CACHE is 0")),
        // That setting is for a process that must have only one thread.
        None if !config.service => Err(io::Error::other(
            "it needs a thread, and NEARWIRE_SERVICE is off; \
             give NEARWIRE_REGISTRATION_CACHE a size to have it all the same",
        )),
        bound => Ok(bound),
    }
}

/// Whether NVIDIA's HMM may be on, which refuses every mapping that a userfaultfd watches. Its module may be loaded later.
fn gpus_may_share_memory(modules: &Path) -> bool {
    let switch = fs::read_to_string(modules.join("nvidia_uvm/parameters/uvm_disable_hmm"));
    modules.join("nvidia").exists() && !switch.is_ok_and(|it| it.trim() == "Y")
}

/// Registers the middle of a mapping, and returns the number of rails. Fails if that splits it.
///
/// After `ibv_fork_init`, libibverbs keeps registered pages out of a forked child, which would lack
/// whatever malloc has put in them since. Older versions do that even while they report no need to.
fn try_registration(pinner: &dyn Pinner) -> io::Result<usize> {
    let memory = MmapMut::map_anon(3 * page_size())?;
    let start = memory.as_ptr().expose_provenance();
    let pinned = pinner.pin(start + page_size(), page_size(), ACCESS, 0).map_err(name_limit)?;
    match mappings::overlapping(&(start..start + memory.len()))?[..] {
        [.., ref last] if last.addresses.start <= start => Ok(pinned.keys.len()),
        _ => Err(io::Error::other(
            "ibv_fork_init is in effect, which this kernel does not need; \
             unset RDMAV_FORK_SAFE and IBV_FORK_SAFE",
        )),
    }
}

/// The rank's share of the node's memory, within half of the memlock limit.
fn default_bound(config: &Config, rails: usize) -> usize {
    let system = rustix::system::sysinfo();
    let memory = system.totalram as usize * system.mem_unit as usize;
    // SAFETY: the call only reads a number.
    #[allow(unsafe_code)]
    let cpus = || unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as usize;
    let share = memory / MEMORY_SHARE / config.local_ranks.unwrap_or_else(cpus);
    // Each device's registration counts against the limit.
    memlock_limit().map_or(share, |limit| share.min(limit as usize / 2 / rails.max(1)))
}

fn pages_of(address: usize, len: usize) -> Range<usize> {
    address - address % page_size()..(address + len).next_multiple_of(page_size())
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}
