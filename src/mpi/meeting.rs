//! How the ranks set up a communicator. They do so in its first collective, so making one costs nothing.

use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    ptr::NonNull,
    sync::{
        OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    communicator::Communicator,
    library::{Handle, Library, Outcome, Word, ask, check},
    local::{self, Local},
    process::{self, PROCESS, fail},
};
use crate::{
    Group,
    collective::{Kernel, THREADS_IN_CORE},
    job::rank_info,
    shm::segment::{Segment, create_file},
};

/// So many communicators of a process may have boards at once.
const MOST_BOARDS: usize = 256;
/// So many that have been freed are kept for the next of the same ranks.
const MOST_SPARES: usize = 8;

/// Counts the communicators that have been freed. Relaxed throughout: whoever uses a handle again is ordered after
/// its freeing by the MPI library.
static RETIRED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The communicators that the thread is in the middle of freeing.
    static FREEING: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
}

/// What is to run the collectives of `comm`. It lives as long as that does.
///
/// # Safety
/// MPI's terms, and every rank of the communicator calls it.
#[inline(always)]
pub(super) unsafe fn find(mpi: &Library, comm: Handle) -> Outcome<Option<NonNull<Communicator>>> {
    thread_local! {
        /// The thread's last answer. Taking the lock would wait until the last call's stores had reached their readers.
        static LAST: Cell<Option<(Handle, u64, NonNull<Communicator>)>> = const { Cell::new(None) };
    }
    let retired = RETIRED.load(Relaxed);
    if let Some((_, _, last)) = LAST.get().filter(|last| (last.0, last.1) == (comm, retired)) {
        return Ok(Some(last));
    }
    let known = PROCESS.lock().communicators.get(&comm).map(|it| it.as_deref().map(NonNull::from));
    if known.is_none() && FREEING.with_borrow(|freeing| freeing.contains(&comm)) {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let found = known.map_or_else(|| unsafe { Meeting { mpi, comm }.hold() }, Ok)?;
    LAST.set(found.map(|it| (comm, retired, it)));
    Ok(found)
}

/// Has the library `free` a communicator. The program's hooks may run collectives on it meanwhile, before or after ours
/// as it differs from rank to rank. So all those are passed on, and none sets it up again.
pub(super) fn while_freeing(comm: Option<Handle>, free: impl FnOnce() -> c_int) -> c_int {
    let Some(comm) = comm else { return free() };
    retire(comm);
    FREEING.with_borrow_mut(|freeing| freeing.push(comm));
    let code = free();
    FREEING.with_borrow_mut(Vec::pop);
    code
}

/// For once the MPI library has been finalised.
pub(super) fn retire_all(names: &[&str]) {
    RETIRED.fetch_add(1, Relaxed);
    process::finish(names);
}

/// Whoever makes one promises MPI's terms, and that every rank of the communicator makes one too.
#[derive(Clone, Copy)]
struct Meeting<'a> {
    mpi: &'a Library,
    comm: Handle,
}

impl Meeting<'_> {
    /// # Safety
    /// The promise above, on which the other methods rest.
    #[cold]
    unsafe fn hold(self) -> Outcome<Option<NonNull<Communicator>>> {
        static KEY: OnceLock<Outcome<c_int>> = OnceLock::new();
        let Self { mpi, comm } = self;
        // SAFETY: the promise. A program that has only sessions has no world, and is never initialised.
        unsafe {
            let is_running =
                ask(|it| (mpi.Initialized)(it))? != 0 && ask(|it| (mpi.Finalized)(it))? == 0;
            if !is_running || !mpi.is_some(comm) {
                return Ok(None);
            }
            let make_key = || ask(|key| (mpi.Comm_create_keyval)(copy_nothing, on_free, key, 0));
            check((mpi.Comm_set_attr)(comm, (*KEY.get_or_init(make_key))?, 0))?;
        }
        let communicator = self.world_ranks()?.map_or(Ok(None), |ranks| self.agree(ranks))?;
        Ok(PROCESS
            .lock()
            .communicators
            .entry(comm)
            .or_insert(communicator)
            .as_deref()
            .map(NonNull::from))
    }

    /// `None` unless there are several, all of this world. The ranks of another may not be under `nearwire exec`.
    fn world_ranks(self) -> Outcome<Option<Vec<c_int>>> {
        let Self { mpi, comm } = self;
        // SAFETY: the promise, and both lists have an entry for each rank.
        unsafe {
            let size = ask(|it| (mpi.Comm_size)(comm, it))?;
            if size == 1 || ask(|it| (mpi.Comm_test_inter)(comm, it))? != 0 {
                return Ok(None);
            }
            let mut own = ask(|it| (mpi.Comm_group)(comm, it))?;
            let mut world = ask(|it| (mpi.Comm_group)(mpi.world, it))?;
            let (ranks, mut translated) = (Vec::from_iter(0..size), vec![0; size as usize]);
            check((mpi.Group_translate_ranks)(
                own,
                size,
                ranks.as_ptr(),
                world,
                translated.as_mut_ptr(),
            ))?;
            check((mpi.Group_free)(&raw mut own)).and(check((mpi.Group_free)(&raw mut world)))?;
            Ok(translated.iter().all(|&rank| rank >= 0).then_some(translated))
        }
    }

    /// `None` if the library is to run the collectives.
    fn agree(self, ranks: Vec<c_int>) -> Outcome<Option<Box<Communicator>>> {
        // SAFETY: the promise.
        let is_first = ask(|it| unsafe { (self.mpi.Comm_rank)(self.comm, it) })? == 0;
        let mut process = PROCESS.lock();
        let spare = process
            .spares
            .iter()
            .rposition(|it| it.ranks == ranks)
            .map(|at| process.spares.remove(at));
        let (kept, is_full) =
            (spare.as_ref().map_or(0, |it| it.serial), process.boards >= MOST_BOARDS);
        let ballot = process.member().map_or([1; 8], |member| {
            // Communicators of the same ranks have the same first one, whose count tells them apart.
            member.serial = member.serial % c_int::MAX + 1;
            let serial = if is_first { member.serial } else { 0 };
            let has_strangers = ranks.iter().any(|rank| !member.known.contains_key(rank));
            let is_crowded =
                member.unbound_cpus.is_some_and(|cpus| ranks.len() > THREADS_IN_CORE * cpus);
            [
                0,
                kept,
                -kept,
                serial,
                has_strangers.into(),
                member.card.len() as c_int,
                is_crowded.into(),
                is_full.into(),
            ]
        });
        drop(process);
        let votes = self.highest(ballot);
        if matches!(votes, Ok([0, highest, lowest, ..]) if highest != 0 && highest == -lowest) {
            return Ok(spare);
        }
        spare.into_iter().for_each(|spare| PROCESS.lock().discard(spare));
        let [0, _, _, serial, has_strangers, longest_card, is_crowded, is_full] = votes? else {
            return Ok(None);
        };

        let cards = if has_strangers != 0 {
            self.exchange_cards(ranks.len(), longest_card as usize)?
        } else {
            Vec::new()
        };
        let group = join(&ranks, &cards)
            .map_err(|why| fail(self.mpi, self.comm, why))?
            .with_context(serial as u32);
        let mut local = None;
        if !group.spans_hosts() {
            // Without boards, the library's collectives within a host are the faster.
            let is_possible = is_full == 0 && ranks.len() <= local::MOST_RANKS;
            let Some(segment) = is_possible.then(|| self.share(&group)).transpose()?.flatten()
            else {
                return Ok(None);
            };
            let mut process = PROCESS.lock();
            let may_use_cma = process.member().is_some_and(|member| member.may_use_cma);
            local = Some(
                Local::new(segment, &group, group.is_crowded || is_crowded != 0, may_use_cma)
                    .into(),
            );
            process.boards += 1;
        }
        Ok(Some(Box::new(Communicator {
            serial,
            ranks,
            group,
            local,
            failure: Default::default(),
            last_kernel: Cell::new(([Handle::NEVER; 2], Kernel::NONE)),
            runs: Default::default(),
        })))
    }

    /// The highest of each of the ranks' numbers.
    fn highest<const N: usize>(self, own: [c_int; N]) -> Outcome<[c_int; N]> {
        let (Self { mpi, comm }, mut all) = (self, [0; N]);
        // SAFETY: the promise, and both have as many.
        check(unsafe {
            (mpi.Allreduce)(own.as_ptr(), all.as_mut_ptr(), N as c_int, mpi.int, mpi.max, comm)
        })?;
        Ok(all)
    }

    fn exchange_cards(self, ranks: usize, longest: usize) -> Outcome<Vec<Vec<u8>>> {
        let Self { mpi, comm } = self;
        let card = PROCESS.lock().member().map(|member| member.card.clone()).unwrap_or_default();
        let mut own = [&(card.len() as u32).to_le_bytes(), &card[..]].concat();
        own.resize(4 + longest, 0);
        let (mut all, len) = (vec![0; ranks * own.len()], own.len() as c_int);
        // SAFETY: the promise, and there is room for each rank's.
        check(unsafe {
            (mpi.Allgather)(own.as_ptr(), len, mpi.byte, all.as_mut_ptr(), len, mpi.byte, comm)
        })?;
        let cards = all.chunks(own.len()).filter_map(<[u8]>::split_first_chunk);
        Ok(cards.map(|(len, card)| card[..u32::from_le_bytes(*len) as usize].to_vec()).collect())
    }

    /// Memory for the boards, which the first rank makes, and the others open as its own. `None` unless all can.
    fn share(self, group: &Group) -> Outcome<Option<Segment>> {
        let len = local::file_len(group.size());
        let made = (group.rank() == 0)
            .then(|| create_file("nearwire-boards", len as u64).map(File::from).ok())
            .flatten();
        let name = |file: &File| {
            Some([std::process::id() as c_int, file.as_raw_fd(), identity(&file.metadata().ok()?)])
        };
        let [process, descriptor, theirs] =
            self.highest(made.as_ref().and_then(name).unwrap_or([0; 3]))?;
        let map = || -> io::Result<Segment> {
            let path = format!("/proc/{process}/fd/{descriptor}");
            // In a container, the number may be another process's.
            (identity(&fs::metadata(&path)?) == theirs)
                .then_some(())
                .ok_or(io::ErrorKind::NotFound)?;
            Segment::map(File::options().read(true).write(true).open(path)?.as_fd(), 0, len)
        };
        let segment = map().ok();
        let [is_missing] = self.highest([segment.is_none().into()])?;
        Ok(segment.filter(|_| is_missing == 0))
    }
}

fn identity(file: &fs::Metadata) -> c_int {
    crate::collective::digest([file.dev(), file.ino(), file.ctime_nsec() as u64]) as c_int
        & c_int::MAX
}

/// The group of these ranks of the world. There are `cards` unless they have all met before.
fn join(ranks: &[c_int], cards: &[Vec<u8>]) -> Result<Group, String> {
    let mut process = PROCESS.lock();
    let member = process.member().expect("it has voted as one");
    for (&rank, card) in ranks.iter().zip(cards) {
        let (place, address) = rank_info::decode(card)?;
        let endpoint = member.worker.connect(&address).map_err(|it| it.to_string())?;
        _ = member.worker.set_name(endpoint, &format!("rank {rank}"));
        member.known.insert(rank, (address, place));
    }
    let members = ranks.iter().map(|rank| member.known[rank].clone());
    Group::with_places(&mut member.worker, members).map_err(|it| it.to_string())
}

/// A duplicate is set up by itself.
unsafe extern "C" fn copy_nothing(
    _: Word,
    _: c_int,
    _: Word,
    _: Word,
    _: Word,
    is_copied: *mut c_int,
) -> c_int {
    // SAFETY: the library gives room for the answer.
    unsafe { is_copied.write(0) };
    0
}

/// The library calls this as it frees the communicator, also for a caller that we do not stand in front of.
extern "C" fn on_free(comm: Word, _: c_int, _: Word, _: Word) -> c_int {
    Library::get().into_iter().for_each(|mpi| retire(mpi.handle(comm)));
    0
}

/// The handle may stand for another communicator from now on.
fn retire(comm: Handle) {
    RETIRED.fetch_add(1, Relaxed);
    let mut process = PROCESS.lock();
    match process.communicators.remove(&comm).flatten() {
        Some(it) if it.failure.get().is_some() => process.discard(it),
        Some(it) => process.spares.push(it),
        None => {}
    }
    if process.spares.len() > MOST_SPARES {
        let oldest = process.spares.remove(0);
        process.discard(oldest);
    }
}
