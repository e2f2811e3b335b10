//! Reads, writes and atomics on a peer's registered memory.
//!
//! A libfabric key has 64 bits, and a window's has many more. So the first access to a region looks its
//! key up in the owner's directory, and only then does the owner make the window.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustc_hash::FxHashMap;

use super::{
    abi::*,
    cas_loop::CasLoop,
    completion::{Entry, HAS_DATA, Kind},
    endpoint::{Common, FiEndpoint},
};
use crate::{
    Endpoint, Error, Result, Status, Worker,
    engine::{
        Engine, Posted, RawSlice, Refusal, Token,
        rma::{Order, Record, Remote},
    },
    protocol::rma::{Operator, Update},
};

/// The id of the active message that follows a write with CQ data. Its header is the data and the length.
const REMOTE_CQ_DATA: u16 = 0;

/// Peers do not announce deregistration, so the cache of windows is cleared at this size.
const MOST_WINDOWS: usize = 1 << 14;

#[derive(Debug)]
pub(super) enum Action {
    Read,
    /// With immediate data for the target's queue, if `HAS_DATA` is set.
    Write(u64),
    Atomic(Update),
    CasLoop(CasLoop),
}

#[derive(Debug)]
pub(super) struct Access {
    pub(super) key: u64,
    pub(super) offset: usize,
    pub(super) action: Action,
    /// Its buffer is the local one. For an atomic, that is where the old value goes, if anywhere.
    pub(super) entry: Entry,
    /// Holds that buffer, if the caller's was free at once.
    pub(super) _copy: Option<Vec<u8>>,
    /// Only a failure gets an entry.
    pub(super) quiet: bool,
}

impl Access {
    fn kind(&self) -> Kind {
        if self.entry.flags & FI_READ == 0 { Kind::Write } else { Kind::Read }
    }

    fn rights_needed(&self) -> u64 {
        match (&self.action, self.kind()) {
            (Action::Read, _) => FI_REMOTE_READ,
            (Action::Write(_), _) | (_, Kind::Write) => FI_REMOTE_WRITE,
            (Action::Atomic(Update { operator: Operator::Or, operand: 0, .. }), _) => {
                FI_REMOTE_READ
            }
            _ => FI_REMOTE_READ | FI_REMOTE_WRITE,
        }
    }
}

/// The step of an access that a request carries out: fetching a key, a transfer, or a flush.
#[derive(Debug)]
pub(super) enum Step {
    Key(Endpoint, u64, Vec<Record>),
    Transfer(Endpoint, Box<Access>),
    Flush(Endpoint, Vec<Access>),
}

#[derive(Debug, Default)]
struct Target {
    /// The first waits for its key, and the others keep their order behind it.
    waiting: VecDeque<Access>,
    /// While a [`CasLoop`] runs they all wait, since it may need another attempt.
    in_cas_loop: bool,
    /// Writes that have left, and that the next flush will confirm.
    unconfirmed: Vec<Access>,
    flushing: bool,
}

#[derive(Debug)]
pub(super) struct Accesses {
    /// With the rights that the owner has given.
    windows: FxHashMap<(Endpoint, u64), (Remote, u64)>,
    targets: FxHashMap<Endpoint, Target>,
    inbox: Arc<Inbox>,
}

/// The handler queues the headers here, since it cannot reach the domain's completion queues.
#[derive(Debug, Default)]
struct Inbox {
    /// Relaxed throughout: it is touched only by whoever has the endpoint.
    occupied: AtomicBool,
    headers: Mutex<Vec<[u64; 2]>>,
}

impl Accesses {
    pub(super) fn new(worker: &mut Worker) -> Self {
        let inbox = Arc::<Inbox>::default();
        worker.core.lock().keep_handlers_in_background();
        let shared = Arc::clone(&inbox);
        worker.set_handler(REMOTE_CQ_DATA, move |message| {
            let words = bytemuck::try_pod_read_unaligned::<[u64; 2]>(message.header());
            shared.headers.lock().unwrap_or_else(PoisonError::into_inner).extend(words);
            shared.occupied.store(true, Relaxed);
        });
        Self { windows: FxHashMap::default(), targets: FxHashMap::default(), inbox }
    }

    #[inline(always)]
    pub(super) fn has_remote_writes(&self) -> bool {
        self.inbox.occupied.load(Relaxed)
    }

    fn target(&mut self, peer: Endpoint) -> &mut Target {
        self.targets.entry(peer).or_default()
    }
}

impl FiEndpoint {
    /// Starts an access. It completes once it has taken effect at the target.
    ///
    /// # Safety
    /// The entry's buffer is left to the endpoint until then, or until the endpoint is closed.
    pub(super) unsafe fn access(
        &mut self,
        common: &mut Common,
        address: fi_addr_t,
        access: Access,
    ) -> Answer {
        let peer = self.peer(common, address)?;
        let waiting = &mut self.accesses.target(peer).waiting;
        waiting.push_back(access);
        if waiting.len() == 1 {
            self.start_waiting(common, peer);
        }
        Ok(())
    }

    /// Starts accesses until one needs a key, or is a compare-and-swap loop.
    fn start_waiting(&mut self, common: &mut Common, peer: Endpoint) {
        while let Target { waiting, in_cas_loop: false, .. } = self.accesses.target(peer)
            && let Some(access) = waiting.pop_front()
        {
            match self.accesses.windows.get(&(peer, access.key)) {
                Some(&(window, rights)) if access.rights_needed() & !rights == 0 => {
                    self.start(common, peer, &window, access);
                }
                Some(_) => {
                    let why = "its region was registered without the right to such an access";
                    self.end(common, peer, &access, &Err(Error::Key(why.into())));
                }
                None => {
                    let (key, mut answer) = (access.key, vec![Record::BLANK]);
                    self.accesses.target(peer).waiting.push_front(access);
                    // SAFETY: the request keeps the step, and so the record, which does not move.
                    let room = unsafe { RawSlice::new(&raw mut answer[0].0[..]) };
                    return self.post_step(common, Step::Key(peer, key, answer), |engine| {
                        let (directory, get) = Record::lookup(engine.peer(peer)?, key, room);
                        Ok(engine.access(&directory, get))
                    });
                }
            }
        }
    }

    /// Posts an operation whose request keeps `step`, for [`complete_step`](Self::complete_step).
    fn post_step(
        &mut self,
        common: &mut Common,
        step: Step,
        post: impl FnOnce(&mut Engine) -> Result<Posted, Refusal>,
    ) {
        match self.worker.core.enter(|engine| post(engine).map(|it| engine.request_for(it))) {
            Ok(id) => {
                let mut engine = self.worker.core.lock();
                engine.requests().keep(id, Box::new(step));
                engine.requests().watch(id, Token::default());
            }
            Err(refusal) => self.complete_step(common, step, Err(refusal.into())),
        }
    }

    fn start(&mut self, common: &mut Common, peer: Endpoint, window: &Remote, access: Access) {
        let Access { offset, entry, .. } = access;
        // SAFETY: the promise of `access`'s caller.
        let buffer = unsafe { RawSlice::new(entry.bytes()) };
        let order = match access.action {
            Action::Read => Order::get(offset, buffer),
            Action::Write(_) => Order::put(offset, buffer, None),
            Action::Atomic(update) => Order::fetch(offset, update),
            Action::CasLoop(cas) => {
                self.accesses.target(peer).in_cas_loop = true;
                Order::fetch(offset, cas.attempt())
            }
        };
        let step = Step::Transfer(peer, Box::new(access));
        self.post_step(common, step, |engine| Ok(engine.access(window, order)));
    }

    #[inline(never)]
    pub(super) fn complete_step(&mut self, common: &mut Common, step: Step, how: Result<Status>) {
        match step {
            Step::Key(peer, key, answer) => {
                let found = match how {
                    Err(Error::Window(_)) => {
                        Err(Error::Key("its owner has no such region, or could not open it".into()))
                    }
                    how => how.and_then(|_| self.remember_window(peer, key, &answer[0])),
                };
                if let Err(error) = found {
                    let access = self.accesses.target(peer).waiting.pop_front();
                    access.inspect(|access| self.end(common, peer, access, &Err(error)));
                }
                self.start_waiting(common, peer);
            }
            Step::Transfer(peer, access)
                if how.is_ok() && matches!(access.action, Action::Write(_)) =>
            {
                self.accesses.target(peer).unconfirmed.push(*access);
                self.flush(common, peer);
            }
            Step::Transfer(peer, mut access) => {
                let Action::CasLoop(cas) = &mut access.action else {
                    return self.end(common, peer, &access, &how);
                };
                if how.as_ref().is_ok_and(|status| cas.needs_retry(status.data)) {
                    self.accesses.target(peer).waiting.push_front(*access);
                } else {
                    self.end(common, peer, &access, &how);
                }
                self.accesses.target(peer).in_cas_loop = false;
                self.start_waiting(common, peer);
            }
            Step::Flush(peer, mut writes) => {
                // A link keeps one error, which may be that of a write that left meanwhile.
                if how.is_err() {
                    writes.append(&mut self.accesses.target(peer).unconfirmed);
                }
                writes.iter().for_each(|write| self.end(common, peer, write, &how));
                self.accesses.target(peer).flushing = false;
                self.flush(common, peer);
            }
        }
    }

    fn remember_window(&mut self, peer: Endpoint, key: u64, answer: &Record) -> Result<()> {
        let window = answer.parse(self.worker.peer(peer)?);
        let window = window.ok_or_else(|| Error::Key("its owner has sent no window".into()))?;
        let windows = &mut self.accesses.windows;
        if windows.len() == MOST_WINDOWS {
            windows.clear();
        }
        windows.insert((peer, key), window);
        Ok(())
    }

    /// One flush at a time confirms all the writes that have left before it.
    fn flush(&mut self, common: &mut Common, peer: Endpoint) {
        let target = self.accesses.target(peer);
        if !target.unconfirmed.is_empty() && !mem::replace(&mut target.flushing, true) {
            let step = Step::Flush(peer, mem::take(&mut target.unconfirmed));
            self.post_step(common, step, |engine| Ok(engine.flush_accesses(engine.peer(peer)?)));
        }
    }

    fn end(&mut self, common: &mut Common, peer: Endpoint, access: &Access, how: &Result<Status>) {
        let (Access { entry, action, .. }, binding) = (access, self.binding(access.kind()));
        let old = match how {
            Ok(status) => status.data,
            Err(error) => return self.fail(common, binding, *entry, error),
        };
        let result = entry.bytes();
        match *action {
            Action::Write(data) if data & HAS_DATA != 0 => {
                let words = [data, entry.len as u64];
                let header = bytemuck::bytes_of(&words);
                drop(self.worker.start_send_active(peer, REMOTE_CQ_DATA, header, &[][..]));
            }
            Action::Read => {}
            _ if entry.flags & FI_READ == 0 => {}
            // SAFETY: the promise of `access`'s caller. The buffer is as long as the word.
            _ if entry.len == 4 => unsafe { result.cast::<u32>().write_unaligned(old as u32) },
            // SAFETY: as above.
            _ => unsafe { result.cast::<u64>().write_unaligned(old) },
        }
        if access.quiet {
            common.completions.count(binding);
        } else {
            common.completions.succeed(binding, *entry);
        }
    }

    /// Gives an entry to each peer's write that has come with CQ data.
    #[inline(never)]
    pub(super) fn report_remote_writes(&mut self, common: &mut Common) {
        let Inbox { occupied, headers } = &*self.accesses.inbox;
        occupied.store(false, Relaxed);
        for [data, len] in headers.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            let flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            let (data, len) = (data & !HAS_DATA, len as usize);
            let entry = Entry { flags, len, data, ..Entry::default() };
            common.completions.push(self.binding(Kind::Receive), entry);
        }
    }
}
