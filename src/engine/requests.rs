//! The pool of requests: the only place where the engine turns a number into a caller's memory.

mod heirs;

use std::{collections::VecDeque, ops::Range, sync::Arc, task::Waker};

pub(crate) use super::request_id::RequestId;
use super::{
    deferred::{Deferred, Kept},
    memory::{Memory, RawSlice},
    refusal::Refusal,
};
use crate::{
    error::WindowError,
    protocol::{Arrival, Host, Label, OpId, Outcome, PeerId, Receive, Source},
};

/// A caller may start no more than this many. The engine's own few still may.
const MOST_REQUESTS: usize = 1 << 24;

/// The caller's own word, and some bits to go with it. The engine only hands them back.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Token {
    pub(crate) word: u64,
    pub(crate) flags: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Send,
    Receive,
    /// To one of the peer's windows.
    Access,
    /// Of the peer's endpoint.
    Close,
    Task,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Done,
    /// The same, but it may keep something that must be freed with it.
    DoneKeeping,
    Pending,
    Truncated,
    Cancelled,
    /// The same, by a signal or a waker.
    Woken,
    /// The message's source says which peer was lost.
    Lost,
    Failed(WindowError),
    /// A task's, whose group has ended. The message's tag says which group.
    Aborted,
}

/// The request goes to the completion queue when it ends.
const QUEUED: u8 = 1;
/// Nobody will collect it, so it is freed when it ends.
const DETACHED: u8 = 2;
/// It has a waker, or keeps something.
const HOLDS: u8 = 4;
/// It is a receive that gives its message back if it is dropped.
const RETURNABLE: u8 = 8;
/// It has been dropped, and another receive is waiting for its message.
const HAS_HEIR: u8 = 16;
/// It is such an heir, and has its message's place among the returned ones.
const HAS_PLACE: u8 = 32;

/// Flat, and filled field by field: copying an enum that has just been put together stalls the core
/// until all its earlier stores have drained, and those wait for the peer's cache.
#[derive(Debug)]
#[repr(C, align(64))]
pub(super) struct Request {
    /// A free slot has the next free one's number instead, which no name of this slot can equal.
    id: RequestId,
    flags: u8,
    pub(super) state: State,
    pub(super) role: Role,
    pub(super) peer: Source,
    source: PeerId,
    context: u32,
    tag: u64,
    data: u64,
    len: usize,
    pub(super) memory: Memory,
    token: Token,
    kept: Option<Kept>,
    waker: Option<Waker>,
}

const _: () = assert!(size_of::<Request>() == 128);

impl Request {
    fn note_kept(&mut self) {
        if self.state == State::Done {
            self.state = State::DoneKeeping;
        }
    }

    /// A send's from the start, and a receive's once it is done, or has matched an offer.
    #[inline(always)]
    pub(super) fn message(&self) -> Arrival {
        let Self { source, context, tag, data, len, .. } = *self;
        Arrival { source, label: Label { context: context.into(), tag, data }, len }
    }

    #[inline(always)]
    pub(super) fn describe(&mut self, Arrival { source, label, len }: Arrival) {
        (self.source, self.len) = (source, len);
        (self.context, self.tag, self.data) = (label.context as u32, label.tag, label.data);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Requests {
    slots: Vec<Request>,
    /// The first free slot. The last names the one past the end.
    free: usize,
    /// In the upper half.
    last_stamp: u64,
    /// How many have ever been pending, and how many of those have ended.
    started: u32,
    ended: u64,
    /// The watched requests that have ended, oldest first. Some may have been collected since.
    pub(crate) completions: VecDeque<(RequestId, Token)>,
    /// Left for the caller to wake, once it holds no lock.
    pub(crate) wakers: Vec<Waker>,
    /// Those whose memory calls the user's code. Some may have ended.
    packed: Vec<RequestId>,
    /// The service has the engine, so none of that code may run.
    pub(super) bars_packing: bool,
    /// The holders that have ended meanwhile, and whose heirs are packed.
    postponed: Vec<OpId>,
    pub(super) deferred: Arc<Deferred>,
}

impl Requests {
    /// Each worker's stamps start far from the others', so that their requests are stale here.
    pub(super) fn new(worker: u32) -> Self {
        let last_stamp = u64::from(worker.wrapping_mul(0x9e37_79b9) | 1) << 32;
        Self { last_stamp, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn check_room(&self) -> Result<(), Refusal> {
        if self.free >= MOST_REQUESTS { Err(Refusal::TooMany) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn has_free_slot(&self) -> bool {
        self.free < self.slots.len()
    }

    #[inline(always)]
    pub(super) fn start(
        &mut self,
        memory: Memory,
        role: Role,
        peer: impl Into<Source>,
    ) -> RequestId {
        self.started = self.started.wrapping_add(1);
        let (id, request) = self.allocate(State::Pending);
        (request.memory, request.role, request.peer) = (memory, role, peer.into());
        if memory.contiguous().is_none() {
            self.note_packed(id);
        }
        id
    }

    /// A request for an operation that has succeeded already. It does not know the memory.
    #[inline(always)]
    pub(super) fn start_done(&mut self, message: Arrival) -> RequestId {
        let (id, request) = self.allocate(State::Done);
        request.describe(message);
        id
    }

    #[inline(always)]
    pub(super) fn get(&self, id: RequestId) -> Option<&Request> {
        self.slots.get(id.op().index()).filter(|it| it.id == id)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: RequestId) -> Option<&mut Request> {
        self.slots.get_mut(id.op().index()).filter(|it| it.id == id)
    }

    /// `None` once the request has ended.
    #[inline(always)]
    pub(super) fn pending(&self, id: RequestId) -> Option<&Request> {
        self.get(id).filter(|request| request.state == State::Pending)
    }

    /// Whether the request has yet to be collected, and is not detached.
    #[inline(always)]
    pub(crate) fn holds(&self, id: RequestId) -> bool {
        self.get(id).is_some_and(|request| request.flags & DETACHED == 0)
    }

    /// The watched requests that have not ended.
    pub(crate) fn watched(&self) -> impl Iterator<Item = (RequestId, Token)> {
        self.all_pending().filter(|(_, it)| it.flags & QUEUED != 0).map(|(id, it)| (id, it.token))
    }

    pub(super) fn all_pending(&self) -> impl Iterator<Item = (RequestId, &Request)> {
        self.slots.iter().filter(|it| it.state == State::Pending).map(|it| (it.id, it))
    }

    pub(super) fn id_of(&self, op: OpId) -> RequestId {
        self.slots[op.index()].id
    }

    /// Frees a request that has succeeded, and holds nothing.
    #[inline(always)]
    pub(super) fn take_done<R>(
        &mut self,
        id: RequestId,
        read: impl FnOnce(Arrival) -> R,
    ) -> Option<R> {
        let free = self.free;
        let request = self.get_mut(id).filter(|it| it.state == State::Done)?;
        let result = read(request.message());
        request.id = RequestId::from_bits(free as u64);
        self.free = id.op().index();
        Some(result)
    }

    /// Frees a request that has ended in any way, and says how. `None` if there is no such request.
    pub(super) fn take(&mut self, id: RequestId) -> Option<(State, Arrival, usize)> {
        let request = self.get_mut(id).filter(|it| it.state != State::Pending)?;
        let ending = (request.state, request.message(), request.memory.len());
        let (kept, _waker) = (request.kept.take(), request.waker.take());
        request.state = State::Done;
        self.take_done(id, drop);
        kept.into_iter().for_each(|kept| self.deferred.free(kept));
        Some(ending)
    }

    /// Has the request go to the completion queue when it ends, which may be now.
    #[inline(always)]
    pub(crate) fn watch(&mut self, id: RequestId, token: Token) {
        match self.get_mut(id).filter(|it| it.state == State::Pending) {
            Some(request) => (request.token, request.flags) = (token, request.flags | QUEUED),
            None => self.completions.push_back((id, token)),
        }
    }

    /// Has `waker` left among the `wakers` once the request has ended.
    pub(crate) fn set_waker(&mut self, id: RequestId, waker: Waker) {
        match self.get_mut(id).filter(|it| it.state == State::Pending) {
            Some(request) => (request.waker, request.flags) = (Some(waker), request.flags | HOLDS),
            None => self.wakers.push(waker),
        }
    }

    /// Keeps `kept` until the request is freed.
    pub(crate) fn keep(&mut self, id: RequestId, kept: Kept) {
        let Some(request) = self.get_mut(id) else { return self.deferred.free(kept) };
        request.flags |= HOLDS;
        request.note_kept();
        request.kept = Some(match request.kept.take() {
            Some(earlier) => Box::new((earlier, kept)),
            None => kept,
        });
    }

    pub(crate) fn take_kept(&mut self, id: RequestId) -> Option<Kept> {
        self.get_mut(id)?.kept.take()
    }

    /// Has the request freed when it ends, which may be now.
    pub(crate) fn detach(&mut self, id: RequestId) {
        if self.take(id).is_none() {
            self.get_mut(id).into_iter().for_each(|request| request.flags |= DETACHED);
        }
    }

    #[inline(always)]
    pub(super) fn ended(&self) -> u64 {
        self.ended
    }

    #[inline(always)]
    pub(super) fn any_pending(&self) -> bool {
        self.started != self.ended as u32
    }

    pub(super) fn any_packed(&self) -> bool {
        self.packed.iter().any(|&id| self.pending(id).is_some())
    }

    #[cold]
    fn note_packed(&mut self, id: RequestId) {
        let mut packed = std::mem::take(&mut self.packed);
        if packed.len() == packed.capacity() {
            packed.retain(|&id| self.pending(id).is_some());
            packed.reserve(packed.len());
        }
        packed.push(id);
        self.packed = packed;
    }

    /// The memory of an operation that the protocol or a transfer still holds.
    #[inline(always)]
    pub(super) fn memory(&self, op: OpId) -> &Memory {
        let request = &self.slots[op.index()];
        assert!(request.state == State::Pending);
        &request.memory
    }

    /// The same, for one that is known to be contiguous.
    pub(super) fn slice(&self, op: OpId) -> &RawSlice {
        self.memory(op).contiguous().expect("only the lane carries packed memory")
    }

    pub(super) fn bytes(&self, op: OpId, range: Range<usize>) -> &[u8] {
        &self.slice(op).bytes()[range]
    }

    /// Ends an operation.
    #[inline(always)]
    pub(super) fn end(&mut self, op: OpId, state: State) {
        let request = &mut self.slots[op.index()];
        debug_assert_eq!(request.state, State::Pending);
        request.state = state;
        self.ended += 1;
        if request.flags != 0 {
            self.announce(op);
        }
    }

    /// For memory that is packed, or too short.
    #[cold]
    fn deliver_unusually(&mut self, op: OpId, payload: &[u8]) {
        let (message, capacity) = (self.slots[op.index()].message(), self.memory(op).len());
        self.write(op, 0, &payload[..capacity.min(payload.len())]);
        self.finish(op, Outcome::Received(message));
    }

    #[inline(never)]
    fn announce(&mut self, op: OpId) {
        let (id, request) = (self.id_of(op), &mut self.slots[op.index()]);
        if request.flags & QUEUED != 0 {
            self.completions.push_back((id, request.token));
        }
        if request.flags != QUEUED {
            request.note_kept();
            self.wakers.extend(request.waker.take());
            if request.flags & HAS_HEIR != 0 {
                self.pass_on(op);
            } else if request.flags & DETACHED != 0 {
                self.take(id);
            }
        }
    }

    #[inline(always)]
    fn allocate(&mut self, state: State) -> (RequestId, &mut Request) {
        let at = self.free;
        let request =
            if self.has_free_slot() { &mut self.slots[at] } else { add_slot(&mut self.slots) };
        self.last_stamp = self.last_stamp.wrapping_add(2 << 32);
        let id = RequestId::from_bits(self.last_stamp | at as u64);
        self.free = std::mem::replace(&mut request.id, id).to_bits() as usize;
        (request.state, request.flags) = (state, 0);
        (id, request)
    }
}

#[cold]
fn add_slot(slots: &mut Vec<Request>) -> &mut Request {
    slots.push(Request {
        id: RequestId::from_bits(slots.len() as u64 + 1),
        state: State::Done,
        flags: 0,
        source: PeerId::OWN,
        context: 0,
        tag: 0,
        data: 0,
        len: 0,
        role: Role::Receive,
        peer: Source::ANY,
        memory: Memory::EMPTY,
        token: Token::default(),
        kept: None,
        waker: None,
    });
    slots.last_mut().expect("it has just been pushed")
}

impl Host for Requests {
    #[inline(always)]
    fn deliver(&mut self, Receive { op, .. }: Receive, message: Arrival, payload: &[u8]) {
        let request = &mut self.slots[op.index()];
        request.describe(message);
        match request.memory {
            Memory::Contiguous(room) if payload.len() <= room.len() => {
                debug_assert_eq!(request.state, State::Pending);
                request.memory.write(0, payload);
                request.state = State::Done;
                self.ended += 1;
                match request.flags {
                    0 => {}
                    QUEUED => self.completions.push_back((request.id, request.token)),
                    _ => self.announce(op),
                }
            }
            _ => self.deliver_unusually(op, payload),
        }
    }

    #[inline(always)]
    fn write(&mut self, op: OpId, offset: usize, bytes: &[u8]) {
        self.memory(op).write(offset, bytes);
    }

    #[inline(always)]
    fn finish(&mut self, op: OpId, outcome: Outcome) {
        let request = &mut self.slots[op.index()];
        let state = match outcome {
            Outcome::Received(message) => {
                request.describe(message);
                if message.len > request.memory.len() { State::Truncated } else { State::Done }
            }
            Outcome::Sent => State::Done,
            Outcome::Cancelled => State::Cancelled,
            Outcome::Lost(peer) => {
                request.source = peer;
                State::Lost
            }
        };
        self.end(op, state);
    }
}
