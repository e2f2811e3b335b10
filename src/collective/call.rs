//! One rank's part in one collective: its messages, its scratch memory, and its waits.
//!
//! Messages go on a channel of their own, under the group's id. Their immediate data is a stamp, a
//! hash of the call's number and arguments, which the receiver compares with its own.
#![allow(unsafe_code)]

use std::{task::Poll, time::Duration};

use super::{
    Group, Result,
    arguments::Collective,
    failure::{ABORTED, DISAGREEMENT},
    group::digest,
    span::{Source, Target},
};
use crate::{
    Error, Loss,
    engine::{Batch, Cue, InPlace, Memory, Posted, Refusal, RequestId, Turn},
    protocol::{Channel, Label, Pattern},
    rdma::registry::Access,
};

/// A shorter buffer is copied through the lane in about the time that registering it takes.
const LEAST_REGISTERED: usize = 256 << 10;
/// A long copy stops this often to keep the rails busy.
const COPY_BETWEEN_POLLS: usize = 256 << 10;

/// A call that has slept for this long sends a wait notice, and another after twice as long.
const WAIT_NOTICE_AFTER: Duration = Duration::from_secs(1);

/// All of its transfers end before it does, so they may use whatever lives for `'c`.
pub(super) struct Call<'c> {
    pub(super) engine: Turn,
    pub(super) group: &'c Group,
    pub(super) collective: &'c Collective<'c>,
    /// What the algorithm reads and writes: the collective's, unless it is part of another.
    pub(super) input: Source<'c>,
    pub(super) output: Target<'c>,
    /// How many calls of the group came before. It wraps.
    pub(super) number: u32,
    pub(super) stamp: u64,
    pub(super) transfers: Batch,
    /// How long it is idle before its next wait notice, and when that is due.
    grace: Duration,
    notice_due: Option<Duration>,
    /// Why a transfer has failed as it was started. The next wait reports it.
    fault: Option<Box<Error>>,
}

/// A send or receive that has been started. `None` if it has succeeded at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Transfer(Option<RequestId>);

impl<'c> Call<'c> {
    #[inline(always)]
    pub(super) fn begin(mut engine: Turn, group: &'c Group, collective: &'c Collective) -> Self {
        let calls = engine.groups.calls.entry(group.id).or_default();
        let number = std::mem::replace(calls, calls.wrapping_add(1));
        let first = group.shape ^ u64::from(number) << 8 ^ collective.kind as u64;
        if !engine.groups.endings.is_empty() {
            super::failure::discard_aborted(&mut engine);
        }
        Self {
            transfers: std::mem::take(&mut engine.groups.spare),
            engine,
            group,
            collective,
            input: collective.input,
            output: collective.output,
            number,
            stamp: digest([first].into_iter().chain(collective.terms())),
            grace: WAIT_NOTICE_AFTER,
            notice_due: None,
            fault: None,
        }
    }

    /// Once every transfer has ended.
    #[inline(always)]
    pub(super) fn end(&mut self) {
        std::mem::swap(&mut self.engine.groups.spare, &mut self.transfers);
        self.engine.groups.release(self.group.id);
    }

    /// Bytes of the shared heap with old contents, so that peers and HCAs can read them in place.
    #[inline]
    pub(super) fn scratch(&mut self, len: usize) -> Result<Target<'c>> {
        if len == 0 {
            return Ok(Target::empty());
        }
        let bytes = self.engine.groups.scratch(self.group.id, len)?;
        // SAFETY: they are this call's alone until its `end`.
        Ok(unsafe { Target::from_raw(bytes) })
    }

    /// Sets each item of `out` to that of `left` combined with that of `right`.
    #[inline]
    pub(super) fn combine(&self, out: Target, left: Source, right: Source) -> Result<()> {
        self.collective.combine(out, left, right)
    }

    /// Cuts lie between items, and between cache lines.
    pub(super) fn grain(&self) -> usize {
        self.collective.kernel.item * crate::shm::LINE
    }

    /// Registers long buffers once for the whole call. Registering for each message would cost so
    /// much that the route would copy through the lane instead, and so use only one rail.
    #[inline]
    pub(super) fn register(&mut self, input: Source<'c>, output: Target<'c>) {
        if !self.group.layout.spans_hosts {
            return;
        }
        let Collective { blocks, outgoing, .. } = self.collective;
        let used = blocks.total(self.group.size()).max(outgoing.total(self.group.size()));
        // The output goes first, since it may be the input too.
        for (bytes, access) in [(output.source(), Access::Buffer), (input, Access::Source)] {
            // What lies between blocks that are far apart may be vast, or not mapped.
            let is_sparse = blocks.each().is_none() && bytes.len() / 2 > used;
            let registry =
                self.engine.registry().filter(|_| bytes.len() >= LEAST_REGISTERED && !is_sparse);
            let registration = registry.and_then(|it| it.register_for_call(bytes.raw(), access));
            self.engine.groups.registrations.extend(registration.map(|it| (self.group.id, it)));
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
        if room.len() == 0 && self.collective.is_lenient {
            return Transfer(None);
        }
        // SAFETY: the bytes outlive the call, and algorithms leave them alone until they have come.
        let (pattern, memory) = (self.pattern(from, tag), unsafe { Memory::new(room.raw()) });
        let posted = self.engine.receive(pattern, memory);
        self.note(posted, room.len())
    }

    /// Receives a message of tag 0 that fills `room`.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        from: usize,
        room: Target<'c>,
    ) -> impl Future<Output = Result<()>> {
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
        read: impl Fn(Source) -> Result<()>,
    ) -> Result<Poll<Option<Transfer>>> {
        let (pattern, peer) = (self.pattern(from, tag), self.group.peer(from));
        let Some((serial, message)) = self.engine.seek(&pattern) else {
            return Ok(self.engine.check(peer).map(|()| Poll::Pending)?);
        };
        if (message.label.data, message.len) != (self.stamp, room.len()) {
            return Err(DISAGREEMENT.into());
        }
        let outcome = std::cell::Cell::new(Ok(()));
        // SAFETY: the bytes are mapped while the closure runs.
        let read = |bytes| outcome.set(read(unsafe { Source::from_raw(bytes) }));
        match self.engine.read_in_place(serial, &read) {
            InPlace::Read => outcome.into_inner().map(|()| Poll::Ready(None)),
            InPlace::Declined => Ok(Poll::Ready(Some(self.receive(from, tag, room)))),
            InPlace::Spoilt => Err(self.loss(from, Loss::Closed).into()),
        }
    }

    /// Copies this rank's own block, while the others' are on their way.
    #[inline(always)]
    pub(super) async fn copy(&mut self, to: Target<'_>, from: Source<'_>) {
        // With local peers, progress would only have this core do their copying first.
        if !self.group.layout.spans_hosts || to.len() <= COPY_BETWEEN_POLLS {
            return to.fill(from);
        }
        for start in (0..to.len()).step_by(COPY_BETWEEN_POLLS) {
            let range = start..to.len().min(start + COPY_BETWEEN_POLLS);
            self.engine.stay_busy();
            self.engine.next().await;
            to.part(range.clone()).fill(from.part(range));
        }
    }

    /// Whether the transfer is over. It makes no progress.
    #[inline(always)]
    pub(super) fn is_over(&mut self, Transfer(id): Transfer) -> Result<bool> {
        self.check_fault()?;
        let engine = &mut self.engine;
        let Some((id, memory)) = id.and_then(|id| Some((id, engine.memory(id)?))) else {
            return Ok(true);
        };
        if engine.is_pending(id) {
            return Ok(false);
        }
        self.notice_due = None;
        match engine.take_done(id, |it| it).map_or_else(|| engine.collect(id), Ok) {
            Ok(status) if (status.data, status.len) == (self.stamp, memory.len()) => Ok(true),
            Ok(status) if status.data == self.stamp && self.collective.is_lenient => Ok(true),
            Ok(_) | Err(Error::Truncated { .. }) => Err(DISAGREEMENT.into()),
            Err(error) => Err(error.into()),
        }
    }

    #[inline(always)]
    pub(super) async fn finish(&mut self, transfer: Transfer) -> Result<()> {
        while !self.is_over(transfer)? {
            self.check()?;
            self.engine.next().await;
        }
        Ok(())
    }

    /// Waits for every transfer so far.
    #[inline(always)]
    pub(super) async fn finish_all(&mut self) -> Result<()> {
        while let Some(id) = self.transfers.oldest(&*self.engine) {
            self.finish(Transfer(Some(id))).await?;
        }
        self.check_fault()
    }

    /// For a call that is about to wait. It fails if the call has been cancelled, or another rank has aborted it.
    #[inline(always)]
    pub(super) fn check(&mut self) -> Result<()> {
        self.check_fault()?;
        self.receive_notices()?;
        match self.engine.cue {
            Cue::News => {}
            Cue::Idle => self.note_idle(),
            Cue::Cancel | Cue::Force => return Err(ABORTED.into()),
        }
        Ok(())
    }

    #[cold]
    fn note_idle(&mut self) {
        let now = self.engine.now();
        if self.notice_due.take_if(|due| now >= *due).is_some() {
            self.send_wait_notice();
            self.grace = self.grace.saturating_mul(2);
        }
        let due = *self.notice_due.get_or_insert(now.saturating_add(self.grace));
        self.engine.set_alarm(due);
    }

    #[inline]
    fn start_send(
        &mut self,
        to: usize,
        tag: u32,
        bytes: Source<'c>,
        synchronous: bool,
    ) -> Transfer {
        if bytes.len() == 0 && self.collective.is_lenient {
            return Transfer(None);
        }
        // SAFETY: the bytes outlive the call, and algorithms write none while it is being sent.
        let memory = unsafe { Memory::new(bytes.raw()) };
        let (peer, label) = (self.group.peer(to), label(self.group.id, tag, self.stamp));
        self.engine.prepare_send();
        let posted = self.engine.send(peer, label, synchronous, memory);
        self.note(posted, bytes.len())
    }

    #[inline(always)]
    fn note(&mut self, posted: Result<Posted, Refusal>, len: usize) -> Transfer {
        let stamp = self.stamp;
        match posted {
            Ok(Posted::Pending(id)) => {
                self.transfers.add(&*self.engine, id);
                return Transfer(Some(id));
            }
            Ok(Posted::Done(it))
                if it.label.data == stamp && (it.len == len || self.collective.is_lenient) => {}
            Ok(Posted::Done(_)) => self.fault = Some(Box::new(DISAGREEMENT)),
            Err(why) => self.fault = Some(Box::new(why.into())),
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
