//! Registered memory.
//!
//! A heap buffer or a registered slice owns its registration, which ends with it. The table here only
//! maps an address to its living owner, so it cannot go stale. Other memory is left to the cache.

use std::{
    collections::BTreeMap,
    fmt, io,
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::{
    CacheStats,
    cache::{self, Cache},
    lender::Lender,
    rail::MOST_RAILS,
};
use crate::{codec::take, config::Config};

/// The first IOVA given to a window. It is above the process's own addresses.
const FIRST_WINDOW: u64 = 1 << 48;
/// A shift is a multiple of this, so that a device can still use huge pages.
const HUGE_PAGE: u64 = 2 << 20;

/// What devices may do with registered bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Local and remote reads.
    Source,
    /// Local reads and writes.
    Target,
    /// Local reads and writes, and remote reads.
    Buffer,
    /// Local and remote reads and writes.
    Window,
    /// Local reads and writes, and remote atomics.
    Word,
}

/// Registers bytes with all the rails of a context.
pub(crate) trait Pinner: Send + Sync + fmt::Debug {
    /// The IOVA of the bytes is their address plus `shift`.
    fn pin(&self, address: usize, len: usize, access: Access, shift: u64) -> io::Result<Pinned>;
}

/// Registered bytes: ours with their lkey, or a peer's with their rkey.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "rdma"), allow(dead_code, reason = "only a device reads it"))]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

/// Bytes that stay registered until this is dropped.
#[derive(Debug)]
pub(crate) struct Pinned {
    /// By rail: the lkey and the rkey.
    pub(crate) keys: Vec<(u32, u32)>,
    pub(crate) shift: u64,
    pub(crate) _regions: Box<dyn fmt::Debug + Send + Sync>,
}

impl Pinned {
    pub(crate) fn span(&self, rail: u8, address: usize, len: usize) -> Span {
        let address = self.shift.wrapping_add(address as u64);
        Span { address, len: len as u32, key: self.keys[usize::from(rail)].0 }
    }

    /// What a peer needs to reach the bytes from `address` on.
    pub(crate) fn keys(&self, address: usize) -> Keys {
        let mut by_rail = [0; MOST_RAILS];
        by_rail.iter_mut().zip(&self.keys).for_each(|(key, (_, remote))| *key = *remote);
        let address = self.shift.wrapping_add(address as u64);
        Keys { address, by_rail, rails: self.keys.len() as u8 }
    }
}

/// A peer's registered bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Keys {
    pub(crate) address: u64,
    pub(crate) by_rail: [u32; MOST_RAILS],
    rails: u8,
}

impl Keys {
    /// `None` if there can be no such rail.
    pub(crate) fn on_rail(address: u64, rail: u8, key: u32) -> Option<Self> {
        let mut by_rail = [0; MOST_RAILS];
        *by_rail.get_mut(usize::from(rail))? = key;
        Some(Self { address, by_rail, rails: rail + 1 })
    }

    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.address.to_le_bytes());
        bytes.push(self.rails);
        bytes.extend(self.by_rail[..self.rails.into()].iter().flat_map(|key| key.to_le_bytes()));
    }

    /// Takes them from the front of `bytes`.
    pub(crate) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let (address, [rails]) = (u64::from_le_bytes(take(bytes)?), take(bytes)?);
        let mut by_rail = [0; MOST_RAILS];
        for key in by_rail.get_mut(..rails.into())? {
            *key = u32::from_le_bytes(take(bytes)?);
        }
        Some(Self { address, by_rail, rails })
    }
}

#[derive(Debug)]
struct Entry {
    start: usize,
    len: usize,
    access: Access,
    /// Its owner lends it for one call, so its registration may as well come from the cache.
    is_brief: bool,
    pinned: OnceLock<Arc<Pinned>>,
}

#[derive(Debug)]
pub(crate) struct Registry {
    pinner: Box<dyn Pinner>,
    /// By start. They do not overlap, since each has its bytes to itself.
    entries: RwLock<BTreeMap<usize, Arc<Entry>>>,
    /// Relaxed: it only hands out numbers.
    next_window: AtomicU64,
    /// Or why there is none.
    cache: Result<Cache, String>,
    lender: Mutex<Lender>,
    /// Relaxed, both: they only count, for [`CacheStats`].
    hits: AtomicU64,
    misses: AtomicU64,
}

impl Registry {
    /// For simulated devices. It has no cache, whose hits would depend on the real allocator.
    #[cfg_attr(not(feature = "sim"), allow(dead_code))]
    pub(crate) fn new(pinner: impl Pinner + 'static) -> Arc<Self> {
        Self::with(Box::new(pinner), Err("the devices are simulated".into()))
    }

    /// It has a cache, if the settings want one and the machine can keep it from going stale.
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    pub(crate) fn caching(pinner: impl Pinner + 'static, config: &Config) -> Arc<Self> {
        let cache = Cache::new(config, &pinner).map_err(|why| why.to_string());
        if let Err(why) = &cache {
            config.log.info(format_args!("ordinary memory is registered for each message: {why}"));
        }
        Self::with(Box::new(pinner), cache)
    }

    fn with(pinner: Box<dyn Pinner>, cache: Result<Cache, String>) -> Arc<Self> {
        let (entries, lender) = Default::default();
        let next_window = FIRST_WINDOW.into();
        Arc::new(Self {
            pinner,
            entries,
            next_window,
            cache,
            lender,
            hits: 0.into(),
            misses: 0.into(),
        })
    }

    /// Registers bytes for as long as the result is held. An error names the limit, if that is why.
    pub(crate) fn pin(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> io::Result<Arc<Pinned>> {
        let shift = if matches!(access, Access::Window | Access::Word) {
            self.window_shift(address, len)
        } else {
            0
        };
        self.with_eviction(|| self.pinner.pin(address, len, access, shift)).map(Arc::new)
    }

    /// Whoever does an atomic on a word that could be lent holds this meanwhile.
    pub(crate) fn lender(&self) -> MutexGuard<'_, Lender> {
        self.lender.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a step that locks memory. If there is no room for it, the cache gives up what is idle,
    /// and it runs again. An error names the limit, if that is why.
    pub(crate) fn with_eviction<T>(
        &self,
        mut step: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        match (step(), &self.cache) {
            (Err(error), Ok(cache)) if error.kind() == io::ErrorKind::OutOfMemory => {
                cache.evict_idle();
                step()
            }
            (result, _) => result,
        }
        .map_err(name_limit)
    }

    /// Has the cache give up what is idle, if there is a limit on locked memory.
    #[cfg_attr(not(feature = "rdma"), allow(dead_code))]
    pub(crate) fn evict_if_limited(&self) {
        self.cache.iter().filter(|_| memlock_limit().is_some()).for_each(Cache::evict_idle);
    }

    /// The cache's registration of an operation's bytes, if it has one.
    pub(crate) fn find_cached(&self, address: usize, len: usize) -> Option<Arc<Pinned>> {
        let pinned = self.cache.as_ref().ok()?.find(address, len)?;
        self.hits.fetch_add(1, Relaxed);
        Some(pinned)
    }

    /// The same, and makes one if the cache can keep it.
    pub(crate) fn cached(&self, address: usize, len: usize) -> Option<Arc<Pinned>> {
        self.find_cached(address, len).or_else(|| {
            let pin =
                |pages: Range<usize>| self.pin_missed(pages.start, pages.len(), cache::ACCESS).ok();
            self.cache.as_ref().ok()?.add(address, len, pin)
        })
    }

    /// The same, or else a registration that lasts only for as long as the result is held.
    pub(crate) fn pin_ordinary(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> io::Result<Arc<Pinned>> {
        self.cached(address, len).map_or_else(|| self.pin_missed(address, len, access), Ok)
    }

    fn pin_missed(&self, address: usize, len: usize, access: Access) -> io::Result<Arc<Pinned>> {
        self.pin(address, len, access).inspect(|_| _ = self.misses.fetch_add(1, Relaxed))
    }

    /// Deregisters cached memory that has been freed. It costs a few loads if there is none.
    pub(crate) fn sweep(&self) {
        self.cache.iter().for_each(Cache::sweep);
    }

    /// The most bytes that the cache holds. Zero if there is none.
    pub(crate) fn cache_bound(&self) -> usize {
        self.cache.as_ref().map_or(0, Cache::bound)
    }

    pub(crate) fn cache_stats(&self) -> CacheStats {
        let (entries, bytes) = self.cache.as_ref().map_or((0, 0), Cache::size);
        CacheStats {
            bound: self.cache_bound(),
            unused: self.cache.as_ref().err().cloned(),
            entries,
            bytes,
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
        }
    }

    /// mlx5 reuses a freed rkey at once. So every window gets IOVAs that no other has had, and an
    /// access with a stale rkey still fails.
    fn window_shift(&self, address: usize, len: usize) -> u64 {
        let span = (len as u64).next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
        let first_page = address as u64 / HUGE_PAGE * HUGE_PAGE;
        self.next_window.fetch_add(span, Relaxed).wrapping_sub(first_page)
    }

    /// Adds a buffer to the table. It is registered with the devices on first use.
    pub(crate) fn register(self: &Arc<Self>, start: usize, len: usize) -> Registration {
        let (access, pinned) = (Access::Buffer, OnceLock::new());
        let entry = Arc::new(Entry { start, len, access, is_brief: false, pinned });
        self.entries.write().unwrap_or_else(PoisonError::into_inner).insert(start, entry);
        Registration { registry: Arc::clone(self), start }
    }

    /// The same for bytes that are only borrowed, unless some are in the table already.
    #[cfg_attr(not(feature = "ucp"), allow(dead_code))]
    pub(crate) fn register_borrowed(
        self: &Arc<Self>,
        bytes: *const [u8],
        access: Access,
    ) -> Option<Registration> {
        self.borrow(bytes, access, false)
    }

    /// The same for the bytes of one call. Their registration stays in the cache afterwards.
    pub(crate) fn register_for_call(
        self: &Arc<Self>,
        bytes: *const [u8],
        access: Access,
    ) -> Option<Registration> {
        self.borrow(bytes, access, true)
    }

    fn borrow(
        self: &Arc<Self>,
        bytes: *const [u8],
        access: Access,
        is_brief: bool,
    ) -> Option<Registration> {
        let (start, len) = (bytes.expose_provenance(), bytes.len());
        let mut entries = self.entries.write().unwrap_or_else(PoisonError::into_inner);
        let last = entries.range(..start + len).next_back();
        last.is_none_or(|(_, entry)| entry.start + entry.len <= start).then(|| {
            let entry = Entry { start, len, access, is_brief, pinned: OnceLock::new() };
            entries.insert(start, Arc::new(entry));
            Registration { registry: Arc::clone(self), start }
        })
    }

    pub(crate) fn is_registered(&self, address: usize, len: usize) -> bool {
        self.entry(address, len).is_some()
    }

    /// The registration of the buffer that holds these bytes, if it has been made.
    pub(crate) fn existing(&self, address: usize, len: usize) -> Option<Arc<Pinned>> {
        self.entry(address, len)?.pinned.get().cloned()
    }

    /// The same, and makes it if need be. `None` if no buffer in the table holds them.
    pub(crate) fn lasting(&self, address: usize, len: usize) -> Option<io::Result<Arc<Pinned>>> {
        let entry = self.entry(address, len)?;
        if let Some(pinned) = entry.pinned.get() {
            return Some(Ok(Arc::clone(pinned)));
        }
        let pinned = match entry.is_brief {
            true => self.pin_ordinary(entry.start, entry.len, entry.access),
            false => self.pin(entry.start, entry.len, entry.access),
        };
        Some(pinned.map(|pinned| Arc::clone(entry.pinned.get_or_init(|| pinned))))
    }

    /// The buffer's registration if that can be had, and otherwise one as for ordinary memory.
    pub(crate) fn cover(
        &self,
        address: usize,
        len: usize,
        access: Access,
    ) -> io::Result<Arc<Pinned>> {
        self.lasting(address, len)
            .and_then(Result::ok)
            .map_or_else(|| self.pin_ordinary(address, len, access), Ok)
    }

    fn entry(&self, address: usize, len: usize) -> Option<Arc<Entry>> {
        let entries = self.entries.read().unwrap_or_else(PoisonError::into_inner);
        let (_, entry) = entries.range(..=address).next_back()?;
        (address + len <= entry.start + entry.len).then(|| Arc::clone(entry))
    }
}

/// Keeps a buffer in the table. It must be dropped before the bytes are.
#[derive(Debug)]
pub(crate) struct Registration {
    registry: Arc<Registry>,
    start: usize,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut entries = self.registry.entries.write().unwrap_or_else(PoisonError::into_inner);
        let entry = entries.remove(&self.start);
        // Deregistering is slow, so it is done outside the lock.
        drop(entries);
        drop(entry);
    }
}

/// The bytes that this process may register with RDMA devices, if `ulimit -l` binds it.
pub fn memlock_limit() -> Option<u64> {
    // The kernel waives it for this capability, but not for one that is held only in a user namespace.
    let is_capable =
        || capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    let has_all_users = || {
        std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"))
    };
    getrlimit(Resource::Memlock).current.filter(|_| !(is_capable() && has_all_users()))
}

/// Verbs reports the limit on locked memory as a lack of memory, or if it is zero, of permission.
pub(crate) fn name_limit(error: io::Error) -> io::Error {
    match (error.raw_os_error(), memlock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!(
                "{error}: the memlock limit is {} KiB; raise `ulimit -l`, best to unlimited",
                limit >> 10
            ),
        ),
        _ => error,
    }
}
