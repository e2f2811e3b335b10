//! Running the user's handlers, with the core free.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::ActiveMessage;
use crate::{
    api::Worker,
    engine::{ActiveEvent, Landed, Memory, Room},
    log::abort,
    protocol::{Nack, PeerId},
    status::Endpoint,
};

/// Finds room for a payload, given its source, header and length.
pub(crate) type Place =
    dyn FnMut(&mut Worker, Endpoint, &[u8], usize) -> Option<Box<dyn Room>> + Send;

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
        self.handlers.resize_with(self.handlers.len().max(usize::from(id) + 1), Slot::default);
        self.handlers[usize::from(id)] = handler.map_or(Slot::Empty, |it| Slot::Idle(Box::new(it)));
    }

    /// Works off the active messages that the last poll has found. Says whether there were any.
    #[inline(never)]
    pub(in crate::api) fn run_handlers(&mut self) -> bool {
        let mut any = false;
        while let Ok(Some(event)) = self.core.run(|engine| engine.next_active()) {
            any = true;
            match event {
                ActiveEvent::InLane { source, id, bytes, header_len } => {
                    // SAFETY: the engine keeps the bytes until it is answered. Meanwhile the worker can be
                    // neither dropped nor left replaced.
                    let (payload, header) = unsafe { &*bytes }.split_at(bytes.len() - header_len);
                    self.handle(source, id, (header, payload), None);
                }
                ActiveEvent::Landed { source, id, header, payload } => {
                    self.handle(source, id, (&header, &[]), Some(payload));
                }
                ActiveEvent::NeedsRoom { source, id, header, len, is_stored } => {
                    self.place(source, id, &header, len, is_stored);
                }
            }
        }
        any
    }

    #[inline(always)]
    fn handle(&mut self, source: PeerId, id: u16, bytes: (&[u8], &[u8]), landed: Option<Landed>) {
        self.call(
            id,
            |worker, handler| {
                (handler.handle)(&mut ActiveMessage::new(worker, source, bytes, landed));
                Ok(())
            },
            |engine, handled| engine.end_active(source, id, handled),
        );
    }

    #[inline(never)]
    fn place(&mut self, source: PeerId, id: u16, header: &[u8], len: usize, is_stored: bool) {
        let place = |worker: &mut Self, handler: &mut Handler| {
            let source = worker.endpoint(source);
            let chosen = match &mut handler.place {
                Some(place) => place(worker, source, header, len),
                None if is_stored => return Ok(None),
                None => None,
            };
            let staged = || Some(Box::new(worker.landing.lend(len)?) as Box<dyn Room>);
            let mut room = chosen.or_else(staged).ok_or(Nack::NoRoom)?;
            // SAFETY: a room's bytes do not move, and the engine keeps it until they have landed.
            let memory = unsafe { Memory::new(&raw mut *room.get_mut(..len).ok_or(Nack::NoRoom)?) };
            Ok(Some((room, memory)))
        };
        self.call(id, place, |engine, room| engine.land_active(room));
    }

    /// Has `run` use the handler of `id`, and `answer` tell the engine, even after a panic.
    #[inline(always)]
    fn call<T>(
        &mut self,
        id: u16,
        run: impl FnOnce(&mut Self, &mut Handler) -> Result<T, Nack>,
        answer: impl FnOnce(&mut crate::engine::Engine, Result<T, Nack>),
    ) {
        let (owner, at) = (self.id, usize::from(id));
        let slot = self.handlers.get_mut(at).filter(|slot| matches!(slot, Slot::Idle(_)));
        let Some(Slot::Idle(mut handler)) = slot.map(|slot| std::mem::replace(slot, Slot::Running))
        else {
            _ = self.core.enter_again(|engine| answer(engine, Err(Nack::NoHandler)));
            return;
        };
        let (result, panic) = match catch_unwind(AssertUnwindSafe(|| run(self, &mut handler))) {
            Ok(result) => (result, None),
            Err(panic) => (Err(Nack::Panicked), Some(panic)),
        };
        if self.id != owner {
            abort("a handler has replaced its worker");
        }
        _ = self.core.enter_again(|engine| answer(engine, result));
        if let slot @ Slot::Running = &mut self.handlers[at] {
            *slot = Slot::Idle(handler);
        }
        // A second panic would abort.
        if let Some(panic) = panic.filter(|_| !std::thread::panicking()) {
            resume_unwind(panic);
        }
    }
}
