//! Put lists: several copies into one window, and then a counter that vouches for them all.

use super::{Atomic, RemoteWindow};
use crate::{
    api::Worker,
    engine::rma::Order,
    error::{Error, Result, WindowError},
};

/// One pair of a [`PutList`]: bytes of the source, and their place in the window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PutEntry {
    /// The offset in the source.
    pub local: usize,
    /// The offset in the window.
    pub remote: usize,
    /// The number of bytes.
    pub len: usize,
}

/// Some bytes of one [`PutEntry`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PutPart {
    /// The entry's index in its list.
    pub entry: usize,
    /// The offset in the entry's local bytes.
    pub local: usize,
    /// The offset in the entry's remote bytes.
    pub remote: usize,
    /// The number of bytes.
    pub len: usize,
}

/// Pairs of local and remote bytes, and a counter: a 64-bit word of the same window.
///
/// The source is named in each call, so one list serves several buffers of the same shape, and
/// GPU threads too. A call that is out of bounds anywhere moves nothing.
///
/// ```
/// use nearwire::{Context, PutEntry, PutList};
///
/// let mut worker = Context::new()?.worker()?;
/// let window = worker.window(16)?;
/// let edges = [PutEntry { local: 0, remote: 8, len: 2 }, PutEntry { local: 6, remote: 10, len: 2 }];
/// let list = PutList::new(&worker.attach(&window.key())?, edges, 0)?;
/// worker.put_multi(&list, b"ha....lo", 1)?;
///
/// let mut halo = [0; 4];
/// window.read(8, &mut halo)?;
/// assert_eq!((window.load::<u64>(0)?, &halo), (1, b"halo"));
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PutList {
    pub(crate) window: RemoteWindow,
    pub(crate) plan: Plan,
}

/// A list apart from its window, whose length it has been checked against.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) entries: Box<[PutEntry]>,
    pub(crate) counter: usize,
    /// The least length of a source.
    reach: usize,
}

impl Plan {
    pub(crate) fn new(window: usize, entries: Box<[PutEntry]>, counter: usize) -> Result<Self> {
        let mut reach = 0;
        end_within(counter, 8, window)?;
        for entry in &entries {
            let end = end_within(entry.remote, entry.len, window)?;
            if entry.len != 0 && entry.remote < counter + 8 && counter < end {
                return Err(Error::Misuse("an entry covers the list's counter; move one of them"));
            }
            reach = entry.local.saturating_add(entry.len).max(reach);
        }
        Ok(Self { entries, counter, reach })
    }

    pub(crate) fn check_source(&self, len: usize) -> Result<()> {
        let why = "the source ends before an entry of the list does; pass all of it";
        if len < self.reach { Err(Error::Misuse(why)) } else { Ok(()) }
    }

    /// Where a part lies in the source and in the window.
    #[inline]
    fn locate(&self, part: &PutPart) -> Option<PutEntry> {
        let entry = self.entries.get(part.entry)?;
        end_within(part.local.max(part.remote), part.len, entry.len).ok()?;
        let (local, remote) = (entry.local + part.local, entry.remote + part.remote);
        Some(PutEntry { local, remote, len: part.len })
    }
}

#[inline]
fn end_within(offset: usize, len: usize, most: usize) -> Result<usize, WindowError> {
    offset.checked_add(len).filter(|&end| end <= most).ok_or(WindowError::OutOfBounds)
}

impl PutList {
    /// `counter` is an offset in the window. It must be aligned to 8, and lie in no entry.
    pub fn new(
        to: &RemoteWindow,
        entries: impl IntoIterator<Item = PutEntry>,
        counter: usize,
    ) -> Result<Self> {
        let plan = Plan::new(to.len(), entries.into_iter().collect(), counter)?;
        to.remote.check(Order::signal(counter, Atomic::Add(0u64).update()))?;
        Ok(Self { window: *to, plan })
    }

    /// Its entries, in the order given.
    pub fn entries(&self) -> &[PutEntry] {
        &self.plan.entries
    }
}

impl Worker {
    /// Puts part of one entry, and leaves the counter alone. Like [`put`](Self::put), it returns
    /// once `source` may be reused.
    #[inline]
    pub fn put_single(&mut self, list: &PutList, source: &[u8], part: PutPart) -> Result<()> {
        self.put_partial(list, source, &[part], 0)
    }

    /// Puts every entry, and then adds `add` to the counter, unless it is zero. Whoever sees the
    /// counter move sees the bytes of this call, and of this worker's earlier calls with the list.
    #[inline]
    pub fn put_multi(&mut self, list: &PutList, source: &[u8], add: u64) -> Result<()> {
        list.plan.check_source(source.len())?;
        self.put_pieces(list, source, list.entries().iter().copied(), add)
    }

    /// A [`put_multi`](Self::put_multi) of these parts only.
    #[inline]
    pub fn put_partial(
        &mut self,
        list: &PutList,
        source: &[u8],
        parts: &[PutPart],
        add: u64,
    ) -> Result<()> {
        list.plan.check_source(source.len())?;
        if parts.iter().any(|part| list.plan.locate(part).is_none()) {
            return Err(Error::Misuse(
                "a part lies outside its entry; check its index and offsets",
            ));
        }
        self.put_pieces(list, source, parts.iter().filter_map(|part| list.plan.locate(part)), add)
    }

    #[inline]
    fn put_pieces(
        &mut self,
        list: &PutList,
        source: &[u8],
        pieces: impl Iterator<Item = PutEntry> + Clone,
        add: u64,
    ) -> Result<()> {
        let mut to = list.window;
        if add != 0 && to.remote.layout.rails.is_some() {
            let len = pieces.clone().map(|piece| piece.len).fold(0, usize::saturating_add);
            to.remote = to.remote.before_signal(len);
        }
        self.scope(|scope| {
            for PutEntry { local, remote, len } in pieces {
                drop(scope.start_put(&to, remote, &source[local..][..len], None));
            }
            Ok(())
        })?;
        if add != 0 {
            self.access(&to, Order::signal(list.plan.counter, Atomic::Add(add).update()))?;
        }
        Ok(())
    }
}
