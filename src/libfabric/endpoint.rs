//! A libfabric endpoint: a worker, and the completions that it reports as its requests end.

use std::time::Duration;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{
    abi::*,
    av::AddressVector,
    completion::{Binding, Completions, Entry, Kind},
    info::{INJECT_SIZE, Info, RECEIVE_FLAGS, SEND_FLAGS},
    messages::MultiRecv,
    rma::Accesses,
};
use crate::{
    Claimed, Endpoint, Error, Result, Status, Worker,
    engine::{Engine, Posted, Refusal, RequestId, Token},
};

/// How long a closing endpoint waits for sends that it has already called complete.
const LINGER: Duration = Duration::from_secs(2);

/// The worker's matching contexts: tagged messages, and untagged ones.
pub(super) const TAGGED: u32 = 0;
pub(super) const UNTAGGED: u32 = 1;

/// What the endpoints of a domain share.
#[derive(Debug, Default)]
pub(super) struct Common {
    pub(super) completions: Completions,
    pub(super) avs: Slab<AddressVector>,
}

#[derive(Debug)]
pub(super) struct FiEndpoint {
    /// First, so that it is dropped before the buffers that it uses.
    pub(super) worker: Worker,
    pub(super) av: Option<usize>,
    /// By index in the address vector. Each is connected on first use.
    pub(super) peers: Vec<Option<Endpoint>>,
    bindings: [Binding; 4],
    /// The flags of the calls that take none.
    pub(super) send_flags: u64,
    pub(super) receive_flags: u64,
    /// Without `FI_DIRECTED_RECV`, a receive's source means nothing.
    pub(super) directed: bool,
    /// Claimed messages, by the context of the peek.
    pub(super) claims: FxHashMap<usize, Claimed>,
    pub(super) multi_recv: MultiRecv,
    pub(super) accesses: Accesses,
}

impl FiEndpoint {
    pub(super) fn new(mut worker: Worker, wanted: &Info) -> Self {
        Self {
            accesses: Accesses::new(&mut worker),
            worker,
            av: None,
            peers: Vec::new(),
            bindings: Default::default(),
            send_flags: wanted.tx.op_flags & SEND_FLAGS,
            receive_flags: wanted.rx.op_flags & RECEIVE_FLAGS,
            directed: wanted.info.caps & FI_DIRECTED_RECV != 0,
            claims: FxHashMap::default(),
            multi_recv: MultiRecv { min_free: INJECT_SIZE, ..MultiRecv::default() },
        }
    }

    #[inline(always)]
    pub(super) fn binding(&self, kind: Kind) -> Binding {
        self.bindings[kind as usize]
    }

    #[inline(always)]
    pub(super) fn uses_queue(&self, queue: usize) -> bool {
        [Kind::Send, Kind::Receive].iter().any(|&kind| self.binding(kind).queue == Some(queue))
    }

    pub(super) fn is_bound_to(&self, class: u32, index: usize) -> bool {
        match class {
            FI_CLASS_AV => self.av == Some(index),
            FI_CLASS_CQ => self.uses_queue(index),
            FI_CLASS_CNTR => self.bindings.iter().any(|binding| binding.counter == Some(index)),
            _ => false,
        }
    }

    /// Binds an address vector, a completion queue or a counter, as `class` says.
    pub(super) fn bind(&mut self, class: u32, index: usize, flags: u64) -> Answer {
        let sides = flags & !FI_SELECTIVE_COMPLETION;
        let is_queue = class == FI_CLASS_CQ;
        let kinds = match class {
            FI_CLASS_AV if self.av.is_some() => return Err(Errno::BAD_STATE),
            FI_CLASS_AV => {
                self.av = Some(index);
                return Ok(());
            }
            FI_CLASS_CQ if sides != 0 && sides & !(FI_TRANSMIT | FI_RECV) == 0 => {
                sides | if sides & FI_TRANSMIT == 0 { 0 } else { FI_READ | FI_WRITE }
            }
            FI_CLASS_CNTR if flags & !(FI_SEND | FI_RECV | FI_READ | FI_WRITE) == 0 => flags,
            _ => return Err(Errno::BAD_FLAGS),
        };
        // A copy, so that a refusal changes nothing.
        let mut bindings = self.bindings;
        for (binding, _) in bindings.iter_mut().zip(Kind::FLAGS).filter(|(_, it)| kinds & it != 0) {
            binding.selective |= flags != sides;
            let slot = if is_queue { &mut binding.queue } else { &mut binding.counter };
            if slot.replace(index).is_some() {
                return Err(Errno::INVALID);
            }
        }
        self.bindings = bindings;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn peer(&mut self, common: &mut Common, address: fi_addr_t) -> Answer<Endpoint> {
        match self.peers.get(address as usize) {
            Some(&Some(peer)) => Ok(peer),
            _ => self.connect(common, address),
        }
    }

    #[cold]
    fn connect(&mut self, common: &mut Common, at: fi_addr_t) -> Answer<Endpoint> {
        let address = common.avs[self.av.ok_or(Errno::NO_AV)?].get(at)?;
        let peer =
            self.worker.connect(address).map_err(|error| common.completions.report(&error))?;
        self.peers.resize(self.peers.len().max(at as usize + 1), None);
        Ok(*self.peers[at as usize].insert(peer))
    }

    /// Posts a send or a receive. One that ends at once is reported now, and any other by
    /// [`collect`](Self::collect), from the context and flags in its request.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        common: &mut Common,
        entry: Entry,
        kind: Kind,
        post: impl FnOnce(&mut Engine) -> Result<Posted, Refusal>,
    ) -> Answer {
        let posted = self.worker.core.enter(
            #[inline(always)]
            |engine| {
                let posted = post(engine)?;
                if let Posted::Pending(id) = posted {
                    engine
                        .requests()
                        .watch(id, Token { word: entry.context as u64, flags: entry.flags });
                }
                Ok(posted)
            },
        );
        match posted {
            Ok(Posted::Done(message)) => {
                self.complete(common, kind, entry, Ok(self.worker.status(message)))
            }
            Ok(Posted::Pending(_)) => {}
            Err(refusal) => return Err(common.completions.report(&refusal.into())),
        }
        Ok(())
    }

    /// Says whether anything happened.
    #[inline(always)]
    pub(super) fn progress(&mut self, common: &mut Common) -> bool {
        self.worker.progress() | self.collect(common)
    }

    /// Reports the requests that have ended, and says whether there were any.
    #[inline(always)]
    pub(super) fn collect(&mut self, common: &mut Common) -> bool {
        let mut any = self.accesses.has_remote_writes();
        if any {
            self.report_remote_writes(common);
        }
        loop {
            let mut engine = self.worker.core.lock();
            let Some((id, Token { word, flags })) = engine.requests().completions.pop_front()
            else {
                break;
            };
            any = true;
            let (buffer, len) = engine.memory(id).map_or((None, 0), |it| (it.start(), it.len()));
            let buffer = buffer.map_or(0, |start| start.expose_provenance());
            let entry = Entry { context: word as usize, flags, len, buffer, ..Entry::default() };
            let done =
                (flags & FI_MULTI_RECV == 0).then(|| engine.take_done(id, |it| it)).flatten();
            drop(engine);
            match done {
                Some(status) => self.complete(common, Kind::of_message(flags), entry, Ok(status)),
                None => self.complete_slow(common, id, entry),
            }
        }
        any
    }

    /// Completes a failure, an `FI_MULTI_RECV` receive, a copied send, or a step of an RMA access.
    #[inline(never)]
    fn complete_slow(&mut self, common: &mut Common, id: RequestId, entry: Entry) {
        let mut engine = self.worker.core.lock();
        let (step, result) =
            (engine.requests().take_kept(id).and_then(|it| it.downcast().ok()), engine.collect(id));
        drop(engine);
        match step {
            Some(step) => self.complete_step(common, *step, result),
            None if entry.flags & FI_MULTI_RECV != 0 => {
                self.complete_multi_recv(common, entry, result)
            }
            None => self.complete(common, Kind::of_message(entry.flags), entry, result),
        }
    }

    #[inline(always)]
    pub(super) fn complete(
        &self,
        common: &mut Common,
        kind: Kind,
        entry: Entry,
        how: Result<Status>,
    ) {
        let (completions, binding) = (&mut common.completions, self.binding(kind));
        match (how, kind) {
            (Ok(status), Kind::Receive) => completions.succeed(binding, entry.with_status(status)),
            (Ok(_), _) => completions.succeed(binding, entry),
            (Err(error), _) => self.fail(common, binding, entry, &error),
        }
    }

    /// Reports a failure, with the address of the peer that it is about.
    #[cold]
    pub(super) fn fail(&self, common: &mut Common, binding: Binding, entry: Entry, error: &Error) {
        let peer = match *error {
            Error::Peer { endpoint, .. } => Some(endpoint),
            Error::Truncated { status, .. } => Some(status.source),
            _ => None,
        };
        let at = peer.and_then(|peer| self.peers.iter().position(|&it| it == Some(peer)));
        common.completions.fail(binding, entry, error, at.map_or(NO_ADDRESS, |at| at as fi_addr_t));
    }

    /// Cancels a send or a receive, unless it has been matched.
    pub(super) fn cancel(&mut self, common: &mut Common, context: usize) -> Answer {
        let is_it =
            |token: &Token| token.word == context as u64 && token.flags & (FI_SEND | FI_RECV) != 0;
        let found = self.worker.core.lock().requests().watched().find(|(_, token)| is_it(token));
        let Some((id, token)) = found else { return self.cancel_queued(common, context) };
        self.multi_recv.is_cancelled |= token.flags & FI_MULTI_RECV != 0;
        _ = self.worker.core.run(|engine| engine.cancel(id));
        Ok(())
    }

    /// Drops what is unfinished, with no completion.
    pub(super) fn close(mut self) {
        _ = self.worker.core.enter(|engine| {
            let unfinished =
                engine.requests().watched().filter(|(_, token)| token.flags & FI_COMPLETION != 0);
            Vec::from_iter(unfinished).into_iter().for_each(|(id, _)| engine.cancel(id));
            Ok(())
        });
        self.worker.wait_until(Some(LINGER), |worker| !worker.is_sending());
    }
}
