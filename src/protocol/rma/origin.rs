//! The queue of one worker's operations on another's windows.
//!
//! Steps begin in order, but may end out of it: the lane keeps order among frames, a direct copy is
//! over when it returns, and transfers are ordered against nothing. So a fence waits for the
//! transfers, and then holds back whatever would pass frames that the target has yet to serve. Atomics keep their
//! order, so those by a card and those in the lane wait for each other.

use std::{
    collections::{BTreeMap, VecDeque},
    mem::take,
    ops::Range,
};

use rustc_hash::FxHashMap;

use super::{
    Access, Action, Buffers, Bypass, Ending, Frame, Payload, REPLY_BUDGET, Reply, Ways, reply_cost,
};
use crate::{
    error::WindowError,
    protocol::{OpId, wire::Violation},
};

const NO_BYTES: Payload<'_> = Payload::Bytes(&[]);

#[derive(Clone, Copy, Debug)]
enum Step<W> {
    Access(Access<W>),
    Fence,
    /// A flush that nobody waits for.
    Confirm,
    Flush(OpId),
}

impl<W> Step<W> {
    fn op(&self) -> Option<OpId> {
        match *self {
            Self::Access(Access { op, .. }) | Self::Flush(op) => Some(op),
            Self::Fence | Self::Confirm => None,
        }
    }
}

/// Why the step at the front cannot go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Held {
    ForATurn,
    ForNews,
}

/// An operation ends when the last of its steps, requests and transfers has.
#[derive(Debug)]
struct Unfinished {
    parts: usize,
    begun: bool,
    ending: Ending,
}

#[derive(Debug)]
pub(crate) struct Origin<W> {
    steps: VecDeque<Step<W>>,
    unfinished: FxHashMap<OpId, Unfinished>,
    /// The requests that await replies, each with the part of a get's buffer that it fills.
    asked: VecDeque<(Option<OpId>, Range<usize>)>,
    /// The cost of those replies.
    asked_cost: usize,
    transfers: usize,
    /// How many of them are atomics.
    atomics: usize,
    /// Those that were never carried out, by the order in which they began. They take the lane once the others have ended.
    withdrawn: BTreeMap<u64, Access<W>>,
    /// An atomic may be among the frames that are unserved.
    has_sent_atomic: bool,
    /// A transfer has been a put, since the last read back.
    wrote: bool,
    /// A frame with no reply has been sent since the last that has one.
    unconfirmed: bool,
    /// A fence has passed, or the lane has been chosen, while frames were unserved.
    fenced: bool,
    /// The step at the front has been declined a bypass.
    declined: bool,
    /// A failure for the next flush to report.
    deferred: Option<WindowError>,
    /// A fence has followed a put that may be missing, so nothing more may take effect.
    barred: bool,
    wake_due: bool,
    /// The peer is lost, and these operations fail when the last transfer has ended. An earlier
    /// error would let the caller think that an earlier put can no longer land.
    failing: Vec<OpId>,
}

impl<W> Default for Origin<W> {
    fn default() -> Self {
        Self {
            steps: VecDeque::new(),
            unfinished: FxHashMap::default(),
            asked: VecDeque::new(),
            asked_cost: 0,
            transfers: 0,
            atomics: 0,
            withdrawn: BTreeMap::new(),
            has_sent_atomic: false,
            wrote: false,
            unconfirmed: false,
            fenced: false,
            declined: false,
            deferred: None,
            barred: false,
            wake_due: false,
            failing: Vec::new(),
        }
    }
}

impl<W: Copy> Origin<W> {
    /// Whether a direct access may be made now, past the queue.
    pub(crate) fn is_clear(&self) -> bool {
        self.steps.is_empty() && !self.fenced && !self.barred
    }

    /// Whether a fence or flush would have nothing to wait for, and nothing to report.
    pub(crate) fn is_settled(&self) -> bool {
        let transferred = self.transfers == 0 && !self.wrote;
        self.is_clear() && self.is_served() && transferred && self.deferred.is_none()
    }

    pub(crate) fn is_moving(&self) -> bool {
        !(self.steps.is_empty() && self.is_served() && self.transfers == 0)
    }

    pub(crate) fn awaits_reply(&self) -> bool {
        !self.asked.is_empty()
    }

    pub(crate) fn push(&mut self, access: Access<W>) {
        self.add_part(access.op);
        self.steps.push_back(Step::Access(access));
    }

    pub(crate) fn fence(&mut self) {
        if !matches!(self.steps.back(), Some(Step::Fence)) {
            self.steps.push_back(Step::Fence);
        }
    }

    pub(crate) fn confirm(&mut self) {
        if !matches!(self.steps.back(), Some(Step::Confirm)) {
            self.steps.push_back(Step::Confirm);
        }
    }

    pub(crate) fn flush(&mut self, op: OpId) {
        self.add_part(op);
        self.steps.push_back(Step::Flush(op));
    }

    /// Ends an operation, unless some of it has left the queue.
    pub(crate) fn cancel(&mut self, op: OpId, buffers: &mut impl Buffers) {
        while self.unfinished.get(&op).is_some_and(|unfinished| !unfinished.begun)
            && let Some(at) = self.steps.iter().position(|step| step.op() == Some(op))
        {
            self.steps.remove(at);
            self.declined &= at != 0;
            self.end_part(op, Ending::Cancelled, buffers);
        }
    }

    /// Sends the target a frame, which ends its sleep.
    pub(crate) fn wake(&mut self) {
        self.wake_due = true;
    }

    /// Takes the outcome of a transfer that was [`Begun`](Bypass::Begun).
    pub(crate) fn on_transfer(
        &mut self,
        holder: Option<OpId>,
        was_put: bool,
        outcome: Result<(), WindowError>,
        buffers: &mut impl Buffers,
    ) {
        self.transfers -= 1;
        self.wrote |= was_put;
        if let Err(error) = outcome
            && was_put
            && (holder.is_none() || error == WindowError::Interrupted)
        {
            self.defer(error);
        }
        if let Some(op) = holder {
            self.end_part(op, outcome.map_or_else(Ending::Failed, |()| Ending::Done(0)), buffers);
        }
        self.end_failing(buffers);
    }

    /// Takes the outcome of an atomic that was [`Launched`](Bypass::Launched): `None` if it is certain not to have been
    /// carried out, and otherwise it is never repeated.
    pub(crate) fn on_atomic(
        &mut self,
        (order, access): (u64, Access<W>),
        outcome: Option<Result<u64, WindowError>>,
        buffers: &mut impl Buffers,
    ) {
        (self.transfers, self.atomics) = (self.transfers - 1, self.atomics - 1);
        match outcome {
            None => _ = self.withdrawn.insert(order, access),
            Some(outcome) => {
                if let (Err(error), false) = (outcome, access.action.reads()) {
                    self.defer(error);
                }
                let ending = outcome.map_or_else(Ending::Failed, Ending::Done);
                self.end_part(access.op, ending, buffers);
            }
        }
        if self.atomics == 0 && !self.withdrawn.is_empty() {
            take(&mut self.withdrawn)
                .into_values()
                .rev()
                .for_each(|it| self.steps.push_front(Step::Access(it)));
            self.declined = false;
        }
        self.end_failing(buffers);
    }

    /// Takes back a transfer that has moved nothing that matters, and does `rest` in its place, before all else.
    pub(crate) fn repeat(&mut self, rest: Access<W>) {
        self.transfers -= 1;
        self.steps.push_front(Step::Access(rest));
        self.declined = false;
    }

    /// Fails an operation on a peer that is lost, once no transfer is left.
    pub(crate) fn fail(&mut self, op: OpId, buffers: &mut impl Buffers) {
        self.add_part(op);
        self.failing.push(op);
        self.end_failing(buffers);
    }

    pub(super) fn on_reply(
        &mut self,
        reply: Reply,
        payload: &[u8],
        buffers: &mut impl Buffers,
    ) -> Result<(), Violation> {
        let fits = |(_, range): &(_, Range<usize>)| {
            payload.len() == if reply.refused { 0 } else { range.len() }
        };
        let asked = self.asked.front().cloned().filter(fits);
        let (op, range) = asked.ok_or(Violation("a reply fits no one-sided request"))?;
        self.asked.pop_front();
        self.asked_cost -= reply_cost(range.len());
        self.fenced &= !self.is_served();
        self.has_sent_atomic &= !self.is_served();
        let error = if reply.interrupted { WindowError::Interrupted } else { WindowError::Stale };
        if reply.refused_earlier {
            self.defer(error);
        }
        let Some(op) = op else { return Ok(()) };
        if !payload.is_empty() {
            buffers.write(op, range.start, payload);
        }
        let ending = match reply.refused {
            true => Ending::Failed(error),
            false => Ending::Done(reply.value),
        };
        self.end_part(op, ending, buffers);
        Ok(())
    }

    /// True if another turn could do more.
    pub(super) fn advance(&mut self, frame_payload: usize, ways: &mut impl Ways<W>) -> bool {
        let mut taken = Ok(());
        while !self.steps.is_empty() && taken.is_ok() {
            taken = self.take_step(frame_payload, ways);
        }
        self.wake_due = self.wake_due && !ways.transmit(Frame::Wake, NO_BYTES);
        self.wake_due || taken == Err(Held::ForATurn)
    }

    pub(super) fn lose(&mut self, buffers: &mut impl Buffers) {
        if self.transfers != 0 {
            Vec::from_iter(self.unfinished.keys().copied())
                .into_iter()
                .for_each(|op| self.fail(op, buffers));
        }
        let queued = take(&mut self.steps).into_iter().filter_map(|step| step.op());
        let queued = queued.chain(take(&mut self.withdrawn).into_values().map(|access| access.op));
        for op in take(&mut self.asked).into_iter().filter_map(|(op, _)| op).chain(queued) {
            self.end_part(op, Ending::Lost, buffers);
        }
        let (mut unfinished, transfers) = (take(&mut self.unfinished), self.transfers);
        unfinished.values_mut().for_each(|op| op.ending = Ending::Lost);
        let failing = take(&mut self.failing);
        *self = Self { unfinished, transfers, atomics: self.atomics, failing, ..Self::default() };
    }

    fn end_failing(&mut self, buffers: &mut impl Buffers) {
        if self.transfers == 0 && !self.failing.is_empty() {
            for op in take(&mut self.failing) {
                self.end_part(op, Ending::Lost, buffers);
            }
        }
    }

    /// Does the next part of the step at the front, and removes it if that was the last.
    fn take_step(&mut self, frame_payload: usize, ways: &mut impl Ways<W>) -> Result<(), Held> {
        let ended = match self.steps[0] {
            Step::Access(mut access) => {
                let ending = self.access(&mut access, frame_payload, ways)?;
                self.unfinished.entry(access.op).and_modify(|op| op.begun = true);
                if matches!(ending, Ending::Done(_)) && access.done < access.action.len() {
                    self.steps[0] = Step::Access(access);
                    return Ok(());
                }
                Some((access.op, ending))
            }
            Step::Fence => {
                self.await_transfers(ways)?;
                self.fenced = !self.is_served();
                self.barred = self.is_interrupted();
                None
            }
            Step::Confirm => {
                self.await_service(ways)?;
                self.await_transfers(ways)?;
                None
            }
            Step::Flush(op) => {
                self.await_service(ways)?;
                self.await_transfers(ways)?;
                self.barred = false;
                Some((op, self.deferred.take().map_or(Ending::Done(0), Ending::Failed)))
            }
        };
        self.steps.pop_front();
        self.declined = false;
        if let Some((op, ending)) = ended {
            self.end_part(op, ending, ways);
        }
        Ok(())
    }

    fn access(
        &mut self,
        access: &mut Access<W>,
        frame_payload: usize,
        ways: &mut impl Ways<W>,
    ) -> Result<Ending, Held> {
        let is_signal = matches!(access.action, Action::Signal(_));
        if is_signal {
            self.await_transfers(ways)?;
        }
        if self.barred || (is_signal && self.is_interrupted()) {
            return Ok(Ending::Failed(WindowError::Interrupted));
        }
        if let failed @ Ending::Failed(_) = self.unfinished[&access.op].ending {
            return Ok(failed);
        }
        let is_choice = !self.declined && ways.prefers_lane(access);
        if !is_choice && !self.declined && ways.may_bypass(access) {
            let is_for_card = ways.is_for_card(access);
            if is_for_card && !self.withdrawn.is_empty() {
                return Err(Held::ForNews);
            }
            if self.fenced || (is_for_card && self.has_sent_atomic) {
                self.await_service(ways)?;
            }
            match ways.bypass(access) {
                Bypass::Done { len, value } => {
                    access.done += len;
                    return Ok(Ending::Done(value));
                }
                Bypass::Begun { len, holds } => {
                    access.done += len;
                    self.transfers += 1;
                    if holds {
                        self.add_part(access.op);
                    }
                    return Ok(Ending::Done(0));
                }
                Bypass::Launched => {
                    access.done = access.action.len();
                    (self.transfers, self.atomics) = (self.transfers + 1, self.atomics + 1);
                    self.add_part(access.op);
                    return Ok(Ending::Done(0));
                }
                Bypass::Stale => return Ok(Ending::Failed(WindowError::Stale)),
                Bypass::Later => return Err(Held::ForATurn),
                Bypass::Wait => return Err(Held::ForNews),
                Bypass::Declined => self.declined = true,
            }
        }
        let is_atomic = !access.action.is_copy();
        if is_atomic && self.atomics != 0 {
            return Err(Held::ForNews);
        }
        let (op, spot, range) = (access.op, access.next_spot(), access.next(frame_payload));
        let mut post = |frame, payload| {
            ways.transmit(frame, payload).then(|| self.unconfirmed = true).ok_or(Held::ForATurn)
        };
        match access.action {
            // Its caller must go on making progress, and so will call the service of a target that is away.
            Action::Put(_) if is_choice => {
                let payload = Payload::Of(op, range.clone());
                self.ask((Frame::ConfirmedPut(spot), payload), Some(op), 0..0, ways)
            }
            Action::Put(_) => post(Frame::Put(spot), Payload::Of(op, range.clone())),
            Action::Atomic(update) | Action::Signal(update) => {
                post(Frame::Atomic(spot, update), NO_BYTES)
            }
            Action::Get(_) => self.ask(
                (Frame::Get(spot, range.len() as u32), NO_BYTES),
                Some(op),
                range.clone(),
                ways,
            ),
            Action::Fetch(update) => {
                self.ask((Frame::Fetch(spot, update), NO_BYTES), Some(op), 0..0, ways)
            }
        }?;
        // A bypass would have been over by now, so none may pass it.
        self.fenced |= is_choice || (is_atomic && self.declined);
        self.has_sent_atomic |= is_atomic;
        access.done = range.end;
        Ok(Ending::Done(0))
    }

    fn ask(
        &mut self,
        (frame, payload): (Frame, Payload<'_>),
        op: Option<OpId>,
        range: Range<usize>,
        ways: &mut impl Ways<W>,
    ) -> Result<(), Held> {
        let cost = self.asked_cost + reply_cost(range.len());
        (cost <= REPLY_BUDGET).then_some(()).ok_or(Held::ForNews)?;
        ways.transmit(frame, payload).then_some(()).ok_or(Held::ForATurn)?;
        (self.asked_cost, self.unconfirmed) = (cost, false);
        self.asked.push_back((op, range));
        op.into_iter().for_each(|op| self.add_part(op));
        Ok(())
    }

    /// Whether the target is known to have served every frame.
    fn is_served(&self) -> bool {
        self.asked.is_empty() && !self.unconfirmed
    }

    fn await_service(&mut self, ways: &mut impl Ways<W>) -> Result<(), Held> {
        if self.unconfirmed {
            self.ask((Frame::Flush, NO_BYTES), None, 0..0, ways)?;
        }
        self.is_served().then_some(()).ok_or(Held::ForNews)
    }

    fn await_transfers(&mut self, ways: &mut impl Ways<W>) -> Result<(), Held> {
        if self.transfers == 0 && take(&mut self.wrote) {
            self.transfers = ways.read_back();
        }
        (self.transfers == 0).then_some(()).ok_or(Held::ForNews)
    }

    fn is_interrupted(&self) -> bool {
        self.deferred == Some(WindowError::Interrupted)
    }

    fn defer(&mut self, error: WindowError) {
        if !self.is_interrupted() {
            self.deferred = Some(error);
        }
    }

    fn add_part(&mut self, op: OpId) {
        let fresh = Unfinished { parts: 0, begun: false, ending: Ending::Done(0) };
        self.unfinished.entry(op).or_insert(fresh).parts += 1;
    }

    /// The first failure is the one that is reported.
    fn end_part(&mut self, op: OpId, ending: Ending, buffers: &mut impl Buffers) {
        let unfinished = self.unfinished.get_mut(&op).expect("every part is counted");
        if let Ending::Done(_) = unfinished.ending {
            unfinished.ending = ending;
        }
        unfinished.parts -= 1;
        if unfinished.parts == 0 {
            buffers.end(op, unfinished.ending);
            self.unfinished.remove(&op);
        }
    }
}
