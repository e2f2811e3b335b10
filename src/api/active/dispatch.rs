//! Running the user's handlers, with the core free.
#![allow(unsafe_code)]

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
};

use super::ActiveMessage;
use crate::{
    api::Worker,
    api::listen::MOST_FOR_STRANGERS,
    engine::{ActiveEvent, Engine, InLane, Landed, Memory, Room},
    log::abort,
    protocol::{Nack, PeerId},
    status::Endpoint,
};

/// Finds room for a payload, given its source, header and length.
pub(crate) type Place =
    dyn FnMut(&mut Worker, Endpoint, &[u8], usize) -> Option<Box<dyn Room>> + Send;

/// The most messages that are looked at before the first is handled.
const RUN: usize = 32;

/// Tells the engine what a handler has done, and whether the caller may unwind next. Says whether to go on.
trait Answer<T>: FnOnce(&mut Engine, Result<T, Nack>, bool) -> bool {}

impl<T, F: FnOnce(&mut Engine, Result<T, Nack>, bool) -> bool> Answer<T> for F {}

pub(crate) struct Handler {
    pub(crate) handle: Box<dyn FnMut(&mut ActiveMessage<'_>) + Send>,
    pub(crate) place: Option<Box<Place>>,
}

/// What an id has. A handler is taken out while it runs, so that it can replace or remove itself.
#[derive(Default)]
pub(in crate::api) enum Slot {
    #[default]
    Empty,
    Idle(Box<Handler>),
    Running,
}

impl Worker {
    pub(crate) fn install(&mut self, id: u16, handler: Option<Handler>) {
        self.core.lock().note_handler(id, handler.is_some());
        self.handlers.resize_with(self.handlers.len().max(usize::from(id) + 1), Slot::default);
        self.handlers[usize::from(id)] = handler.map_or(Slot::Empty, |it| Slot::Idle(Box::new(it)));
    }

    /// At least `len` bytes of the shared heap, for a payload that its handler does not place.
    pub(crate) fn landing_room(&self, len: usize) -> Option<Box<dyn Room>> {
        Some(Box::new(self.landing.lend(len)?))
    }

    /// Works off the active messages that the last poll has found, for a caller that is not itself in a
    /// handler. Says whether there were any.
    #[inline(never)]
    pub(in crate::api) fn run_handlers(&mut self) -> bool {
        let mut any = false;
        while let Some(Some(message)) = self.core.enter_again(
            #[inline(always)]
            |engine| engine.next_active_in_lane(),
        ) {
            any = true;
            let end = |engine: &mut Engine, handled, _| {
                engine.end_active(message.source, message.id, handled);
                engine.has_active()
            };
            if !self.handle_in_lane(&message, end) {
                return true;
            }
            while self.handle_run() {}
        }
        (self.core.lock().has_active() && self.run_queued()) | any
    }

    /// Handles the short messages that follow in the same lane, and says whether there were any.
    #[inline(never)]
    fn handle_run(&mut self) -> bool {
        let mut run = [InLane::NONE; RUN];
        let count = self.core.enter_again(|engine| engine.begin_active_run(&mut run)).unwrap_or(0);
        for (at, message) in run[..count].iter().enumerate() {
            let goes_on = self.handle_in_lane(
                message,
                #[inline(always)]
                |engine, handled, may_unwind| {
                    let goes_on = at + 1 < count
                        && handled.is_ok()
                        && !may_unwind
                        && engine.may_go_on_in_run();
                    if !goes_on {
                        engine.end_active_run(&run[..=at], handled);
                    }
                    goes_on
                },
            );
            if !goes_on {
                break;
            }
        }
        count != 0
    }

    #[inline(always)]
    fn handle_in_lane(&mut self, message: &InLane, answer: impl Answer<()>) -> bool {
        let InLane { source, id, bytes, header_len, .. } = *message;
        // SAFETY: the engine keeps the bytes until it is answered. Meanwhile the worker can be neither
        // dropped nor left replaced.
        let (payload, header) = unsafe { &*bytes }.split_at(bytes.len() - header_len);
        self.handle(source, id, (header, payload), None, answer)
    }

    #[inline(never)]
    fn run_queued(&mut self) -> bool {
        let mut any = false;
        while let Ok(Some(event)) = self.core.run(Engine::next_queued_active) {
            any = true;
            match event {
                ActiveEvent::Landed { source, id, header, payload, .. } => {
                    self.handle(source, id, (&header, &[]), Some(payload), |engine, handled, _| {
                        engine.end_active(source, id, handled);
                        true
                    });
                }
                ActiveEvent::NeedsRoom { source, id, header, len, is_stored } => {
                    self.place(source, id, &header, len, is_stored);
                }
            }
        }
        any
    }

    #[inline(always)]
    fn handle(
        &mut self,
        source: PeerId,
        id: u16,
        bytes: (&[u8], &[u8]),
        landed: Option<Landed>,
        answer: impl Answer<()>,
    ) -> bool {
        self.call(
            id,
            #[inline(always)]
            |worker, handler| {
                let mut message = ActiveMessage::new(worker, source, bytes, landed);
                // Only the call is inside, so that the message is made where it is used.
                let outcome = catch_unwind(AssertUnwindSafe(|| (handler.handle)(&mut message)));
                // Freeing the payload may panic too, and the engine must still be answered.
                outcome.and(catch_unwind(AssertUnwindSafe(|| message.landed = None))).map(Ok)
            },
            answer,
        )
    }

    #[inline(never)]
    fn place(&mut self, source: PeerId, id: u16, header: &[u8], len: usize, is_stored: bool) {
        let may_stage = len <= MOST_FOR_STRANGERS || !self.core.lock().is_untrusted(source);
        let place = |worker: &mut Self, handler: &mut Handler| {
            let source = worker.endpoint(source);
            let chosen = match &mut handler.place {
                Some(place) => place(worker, source, header, len),
                None if is_stored => return Ok(None),
                None => None,
            };
            let mut room = chosen
                .or_else(|| may_stage.then(|| worker.landing_room(len))?)
                .ok_or(Nack::NoRoom)?;
            // SAFETY: a room's bytes do not move, and the engine keeps it until they have landed.
            let memory = unsafe { Memory::new(&raw mut *room.get_mut(..len).ok_or(Nack::NoRoom)?) };
            Ok(Some((room, memory)))
        };
        let place = |worker: &mut Self, handler: &mut Handler| {
            catch_unwind(AssertUnwindSafe(|| place(worker, handler)))
        };
        self.call(id, place, |engine, room, _| {
            engine.land_active(room);
            true
        });
    }

    /// Has `run` use the handler of `id`, and `answer` tell the engine, even after a panic. Says what that did.
    #[inline(always)]
    fn call<T>(
        &mut self,
        id: u16,
        run: impl FnOnce(&mut Self, &mut Handler) -> thread::Result<Result<T, Nack>>,
        answer: impl Answer<T>,
    ) -> bool {
        let (owner, at) = (self.id, usize::from(id));
        let slot = self.handlers.get_mut(at).filter(|slot| matches!(slot, Slot::Idle(_)));
        let Some(Slot::Idle(mut handler)) = slot.map(|slot| std::mem::replace(slot, Slot::Running))
        else {
            return self.core.enter_again(|engine| answer(engine, Err(Nack::NoHandler), false))
                == Some(true);
        };
        let (result, panic) = match run(self, &mut handler) {
            Ok(result) => (result, None),
            Err(panic) => (Err(Nack::Panicked), Some(panic)),
        };
        if self.id != owner {
            abort("a handler has replaced its worker");
        }
        // Dropping a handler that has been replaced runs the user's code.
        let may_unwind = !matches!(self.handlers[at], Slot::Running);
        let more = self.core.enter_again(
            #[inline(always)]
            |engine| answer(engine, result, may_unwind),
        );
        if let slot @ Slot::Running = &mut self.handlers[at] {
            *slot = Slot::Idle(handler);
        }
        // A second panic would abort.
        if let Some(panic) = panic.filter(|_| !thread::panicking()) {
            resume_unwind(panic);
        }
        more == Some(true)
    }
}
