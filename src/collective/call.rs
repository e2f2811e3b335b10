//! One rank's part in one collective: its messages, its scratch memory, and its waits.
//!
//! Messages go on a channel of their own, under the group's id. Their immediate data is a stamp, a
//! hash of the call's number and arguments, which the receiver compares with its own.
#![allow(unsafe_code)]

use std::{task::Poll, time::Duration};

use super::{
    Group,
    failure::DISAGREEMENT,
    group::digest,
    span::{Source, Target},
};
use crate::{
    Error, Loss, Result, Worker,
    engine::{Engine, InPlace, Memory, Posted, Refusal, RequestId, Wait},
    protocol::{Arrival, Channel, Label, Pattern, Serial},
    rdma::registry::Access,
};

/// Longer scratch is freed after the call.
const KEEP_SCRATCH: usize = 16 << 20;
/// A shorter buffer is copied through the lane in about the time that registering it takes.
const LEAST_REGISTERED: usize = 256 << 10;
/// A long copy stops this often to keep the rails busy.
const COPY_BETWEEN_POLLS: usize = 256 << 10;

/// A call that has slept for this long sends a wait notice, and another after twice as long.
const WAIT_NOTICE_AFTER: Duration = Duration::from_secs(1);

/// Which collective it is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Barrier,
    Bcast,
    Scatter,
    Gather,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    ReduceScatter,
}

/// All of its transfers end before it does, so they may use whatever lives for `'c`.
pub(super) struct Call<'c> {
    pub(super) worker: &'c mut Worker,
    pub(super) group: &'c Group,
    /// What the algorithm reads and writes. They may be the same bytes.
    pub(super) input: Source<'c>,
    pub(super) output: Target<'c>,
    /// How many calls of the group came before. It wraps.
    pub(super) number: u32,
    pub(super) stamp: u64,
    /// How long it sleeps before its next wait notice.
    grace: Duration,
    /// How many of the worker's scratch buffers are in use.
    scratches: usize,
    /// Why a transfer has failed as it was started. The next wait reports it.
    fault: Option<Error>,
    /// Set once the call has succeeded or failed. Until then, dropping it aborts the group.
    pub(super) is_finished: bool,
}

/// A send or receive that has been started. `None` if it has succeeded at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Transfer(Option<RequestId>);

impl Group {
    /// Runs `body` as a collective. The ranks must agree on its `kind` and `terms`.
    #[inline]
    pub(super) fn call(
        &self,
        worker: &mut Worker,
        (kind, terms): (Kind, [u64; 3]),
        (input, output): (Source, Target),
        body: impl FnOnce(&mut Call) -> Result<()>,
    ) -> Result<()> {
        let own = self.endpoint(self.rank())?;
        worker.core.enter(|engine| engine.may_block().and(engine.peer(own)))?;
        let calls = worker.collectives.calls.entry(self.id).or_default();
        let number = std::mem::replace(calls, calls.wrapping_add(1));
        let first = self.shape ^ u64::from(number) << 8 ^ kind as u64;
        let stamp = digest([first].into_iter().chain(terms));
        let mut call = Call {
            worker,
            group: self,
            input,
            output,
            number,
            stamp,
            grace: WAIT_NOTICE_AFTER,
            scratches: 0,
            fault: None,
            is_finished: false,
        };
        if !call.worker.collectives.endings.is_empty() {
            call.discard_aborted();
        }
        let ran = call.receive_notices().and_then(|()| body(&mut call));
        if let Err(error) = ran.and_then(|()| call.finish_all()) {
            return Err(call.fail(error));
        }
        call.is_finished = true;
        Ok(())
    }
}

impl<'c> Call<'c> {
    /// Bytes of the shared heap with old contents, so that peers and HCAs can read them in place.
    #[inline]
    pub(super) fn scratch(&mut self, len: usize) -> Result<Target<'c>> {
        if len == 0 {
            return Ok(Target::empty());
        }
        let at = self.scratches;
        if self.worker.collectives.scratch.get(at).is_none_or(|buffer| buffer.len() < len) {
            self.worker.collectives.scratch.truncate(at);
            let buffer = self.worker.buffer(len)?;
            self.worker.collectives.scratch.push(buffer);
        }
        self.scratches += 1;
        // SAFETY: a buffer's bytes do not move, and it is left alone until the call is dropped.
        Ok(unsafe { Target::from_raw(&raw mut self.worker.collectives.scratch[at][..len]) })
    }

    /// Registers long buffers once for the whole call. Registering for each message would cost so
    /// much that the route would copy through the lane instead, and so use only one rail.
    #[inline]
    pub(super) fn register(&mut self, input: Source<'c>, output: Target<'c>) {
        if !self.group.layout.spans_hosts {
            return;
        }
        let (engine, collectives) = (self.worker.core.lock(), &mut self.worker.collectives);
        // The output goes first, since it may be the input too.
        for (bytes, access) in [(output.source(), Access::Buffer), (input, Access::Source)] {
            let registry = engine.registry().filter(|_| bytes.len() >= LEAST_REGISTERED);
            let registration = registry.and_then(|it| it.register_for_call(bytes.raw(), access));
            collectives.registrations.extend(registration);
        }
    }

    /// Starts a send. Messages match by `tag`, in order.
    #[inline]
    pub(super) fn send(&mut self, to: usize, tag: u32, bytes: Source<'c>) -> Transfer {
        self.start_send(to, tag, bytes, false)
    }

    /// The same, but it ends only when it is received, or [taken](Self::take) where it lies.
    pub(super) fn offer(&mut self, to: usize, tag: u32, bytes: Source<'c>) -> Transfer {
        self.start_send(to, tag, bytes, true)
    }

    /// Starts to receive a message that fills `room`.
    #[inline]
    pub(super) fn receive(&mut self, from: usize, tag: u32, room: Target<'c>) -> Transfer {
        // SAFETY: the bytes outlive the call, and algorithms leave them alone until they have come.
        let (pattern, memory) = (self.pattern(from, tag), unsafe { Memory::new(room.raw()) });
        self.start(
            room.len(),
            #[inline(always)]
            |engine| engine.receive(pattern, memory),
        )
    }

    /// Receives a message of tag 0 that fills `room`.
    #[inline]
    pub(super) fn fill(&mut self, from: usize, room: Target<'c>) -> Result<()> {
        let transfer = self.receive(from, 0, room);
        self.finish(transfer)
    }

    /// Once an [`offer`](Self::offer) has come, lends it to `read` in the sender's memory. If that
    /// is not mapped, starts a transfer into `room` instead.
    pub(super) fn take(
        &mut self,
        from: usize,
        tag: u32,
        room: Target<'c>,
        read: impl Fn(Source),
    ) -> Result<Poll<Option<Transfer>>> {
        let (pattern, peer) = (self.pattern(from, tag), self.group.peer(from));
        let found = self.worker.core.run(|engine| match engine.seek(&pattern) {
            None => engine.check(peer).map(|()| None),
            found => Ok(found),
        });
        let Some((serial, message)) = found?? else { return Ok(Poll::Pending) };
        if (message.label.data, message.len) != (self.stamp, room.len()) {
            return Err(DISAGREEMENT);
        }
        // SAFETY: the bytes are mapped while the closure runs.
        let read = |bytes| read(unsafe { Source::from_raw(bytes) });
        match self.worker.core.run(|engine| engine.read_in_place(serial, &read))? {
            InPlace::Read => Ok(Poll::Ready(None)),
            InPlace::Declined => Ok(Poll::Ready(Some(self.receive(from, tag, room)))),
            InPlace::Spoilt => Err(self.loss(from, Loss::Closed)),
        }
    }

    /// Copies this rank's own block, while the others' are on their way.
    #[inline]
    pub(super) fn copy(&mut self, to: Target, from: Source) {
        // With local peers, progress would only have this core do their copying first.
        if !self.group.layout.spans_hosts || to.len() <= COPY_BETWEEN_POLLS {
            return to.fill(from);
        }
        for start in (0..to.len()).step_by(COPY_BETWEEN_POLLS) {
            let range = start..to.len().min(start + COPY_BETWEEN_POLLS);
            self.worker.progress();
            to.part(range.clone()).fill(from.part(range));
        }
    }

    /// Whether the transfer is over. It makes no progress.
    #[inline]
    pub(super) fn is_over(&mut self, Transfer(id): Transfer) -> Result<bool> {
        self.check_fault()?;
        let mut engine = self.worker.core.lock();
        let Some((id, memory)) = id.and_then(|id| Some((id, engine.memory(id)?))) else {
            return Ok(true);
        };
        if engine.is_pending(id) {
            return Ok(false);
        }
        match engine.take_done(id, |it| it).map_or_else(|| engine.collect(id), Ok) {
            Ok(status) if (status.data, status.len) == (self.stamp, memory.len()) => Ok(true),
            Ok(_) | Err(Error::Truncated { .. }) => Err(DISAGREEMENT),
            Err(error) => Err(error),
        }
    }

    #[inline]
    pub(super) fn finish(&mut self, transfer: Transfer) -> Result<()> {
        let mut wait = self.begin_wait();
        while !self.is_over(transfer)? {
            self.step(&mut wait)?;
        }
        Ok(())
    }

    /// Waits for every transfer so far.
    #[inline]
    pub(super) fn finish_all(&mut self) -> Result<()> {
        while let Some(id) =
            self.worker.core.read(|engine| self.worker.collectives.transfers.oldest(engine))
        {
            self.finish(Transfer(Some(id)))?;
        }
        self.check_fault()
    }

    #[inline]
    pub(super) fn begin_wait(&self) -> Wait {
        self.worker.core.read(|engine| engine.begin_wait(None)).with_grace(self.grace)
    }

    /// Makes progress, or lets some time pass. It fails if another rank has aborted the call.
    pub(super) fn step(&mut self, wait: &mut Wait) -> Result<()> {
        self.check_fault()?;
        self.receive_notices()?;
        if self.worker.core.lock().has_expired(wait) {
            self.send_wait_notice();
            self.grace = self.grace.saturating_mul(2);
            *wait = self.begin_wait();
        }
        Ok(self.worker.step(wait, None)?)
    }

    /// Ends every transfer as soon as no peer can touch its bytes.
    pub(super) fn cancel_all(&mut self) {
        let mut transfers = std::mem::take(&mut self.worker.collectives.transfers);
        self.worker.abandon(&mut transfers);
    }

    /// The stored message that a receive would get.
    #[inline]
    pub(super) fn probe(&mut self, pattern: &Pattern) -> Option<(Serial, Arrival)> {
        self.worker.core.run(|engine| engine.probe(pattern)).ok()?
    }

    #[inline]
    fn start_send(
        &mut self,
        to: usize,
        tag: u32,
        bytes: Source<'c>,
        synchronous: bool,
    ) -> Transfer {
        // SAFETY: the bytes outlive the call, and algorithms write none while it is being sent.
        let memory = unsafe { Memory::new(bytes.raw()) };
        let (peer, label) = (self.group.peer(to), label(self.group.id, tag, self.stamp));
        self.start(
            bytes.len(),
            #[inline(always)]
            |engine| {
                engine.prepare_send();
                engine.send(peer, label, synchronous, memory)
            },
        )
    }

    #[inline(always)]
    fn start(
        &mut self,
        len: usize,
        post: impl FnOnce(&mut Engine) -> Result<Posted, Refusal>,
    ) -> Transfer {
        let (stamp, transfers) = (self.stamp, &mut self.worker.collectives.transfers);
        let posted = self.worker.core.enter(
            #[inline(always)]
            |engine| {
                let posted = post(engine)?;
                if let Posted::Pending(id) = posted {
                    transfers.add(engine, id);
                }
                Ok(posted)
            },
        );
        match posted {
            Ok(Posted::Pending(id)) => return Transfer(Some(id)),
            Ok(Posted::Done(message)) if (message.label.data, message.len) == (stamp, len) => {}
            Ok(Posted::Done(_)) => self.fault = Some(DISAGREEMENT),
            Err(why) => self.fault = Some(why.into()),
        }
        Transfer(None)
    }

    #[inline]
    fn check_fault(&self) -> Result<()> {
        self.fault.as_ref().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline]
    fn pattern(&self, from: usize, tag: u32) -> Pattern {
        Pattern { source: self.group.peer(from).into(), ..pattern(self.group.id, tag) }
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_finished {
            self.abandon();
        }
        self.worker.collectives.registrations.clear();
        if self.scratches != 0 {
            self.worker.collectives.scratch.retain(|buffer| buffer.len() <= KEEP_SCRATCH);
        }
    }
}

#[inline]
pub(super) fn label(group: u64, tag: u32, data: u64) -> Label {
    let context = Channel::Collective.context(group as u32);
    Label { context, tag: group >> 32 << 32 | u64::from(tag), data }
}

/// From any rank.
#[inline]
pub(super) fn pattern(group: u64, tag: u32) -> Pattern {
    let Label { context, tag, .. } = label(group, tag, 0);
    Pattern { context, tag, mask: u64::MAX, ..Pattern::default() }
}
