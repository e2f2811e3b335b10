//! Blocking: poll, pause, and at last sleep.

use std::time::Duration;

use super::{Engine, Handle, Role, progress::Polled};
use crate::{
    error::Loss,
    protocol::{Arrival, Pattern, PeerId, Serial},
    transport::{Fabric, Idleness, Next},
};

/// The longest sleep while a lost peer's helper holds a chunk, since it will not wake us.
const NAP: Duration = Duration::from_millis(1);

/// The state of one blocking call.
#[derive(Debug, Default)]
pub(crate) struct Patience {
    idleness: Idleness,
    deadline: Option<Duration>,
}

/// Where a message was found.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Found {
    Stored(Serial, Arrival),
    /// At the front of its lane.
    InLane(Arrival),
}

impl Engine {
    pub(crate) fn patience(&self, timeout: Option<Duration>) -> Patience {
        let deadline = timeout.map(|timeout| self.transport.now().saturating_add(timeout));
        Patience { deadline, ..Patience::default() }
    }

    pub(crate) fn is_out_of(&self, patience: &Patience) -> bool {
        patience.deadline.is_some_and(|deadline| self.transport.now() >= deadline)
    }

    /// Makes progress, or lets some time pass.
    pub(crate) fn step(&mut self, patience: &mut Patience) {
        let busy = self.progress();
        self.rest(busy, patience, None);
    }

    /// Returns once the operation has finished. A receive from any source is cancelled if the last
    /// peer dies, and that peer is returned.
    #[inline(never)]
    pub(crate) fn wait(&mut self, handle: Handle) -> Option<PeerId> {
        let guard = ShutDownOnPanic(self);
        let engine = &mut *guard.0;
        let mut patience = Patience::default();
        engine.attend();
        let deserted = loop {
            let busy = engine.poll_for(None) != Polled::Idle;
            let Some(role) = engine.role(handle) else { break None };
            if engine.last_to_die.is_some()
                && role == (Role::Receive { from: None })
                && engine.protocol.cancel_receive(handle.id, &mut engine.operations)
            {
                break engine.last_to_die.take();
            }
            engine.rest(busy, &mut patience, None);
        };
        std::mem::forget(guard);
        deserted
    }

    /// Waits for a message that no posted receive accepts. The error is a peer whose loss means
    /// that none will come.
    #[inline]
    pub(crate) fn wait_for_message(&mut self, pattern: &Pattern) -> Result<Found, PeerId> {
        let mut patience = Patience::default();
        if let Some(peer) = pattern.source {
            self.dial(peer);
        }
        self.attend();
        loop {
            if let Some((serial, message)) = self.protocol.probe(pattern) {
                return Ok(Found::Stored(serial, message));
            }
            let lost = match pattern.source {
                Some(peer) => self.loss(peer).map(|_| peer),
                None => self.last_to_die.take(),
            };
            if let Some(peer) = lost {
                return Err(peer);
            }
            match self.poll_for(Some(pattern)) {
                Polled::Left(message) => return Ok(Found::InLane(message)),
                polled => self.rest(polled == Polled::Busy, &mut patience, Some(pattern)),
            }
        }
    }

    /// Receives the message [`Found::InLane`] where it lies, if it is one whole frame.
    #[inline]
    pub(crate) fn take_in_lane(&mut self, message: &Arrival) -> Option<&[u8]> {
        let peer = message.source;
        let frame = self.transport.peek(peer).ok()??;
        match self.protocol.accept_in_place(peer, frame, &mut self.operations) {
            Ok(payload) => _ = payload?,
            Err(violation) => {
                self.reject(peer, Loss::Corrupt(violation.0));
                return None;
            }
        }
        self.follow_up();
        let frame = self.transport.pop(peer);
        frame.get(frame.len().checked_sub(message.len)?..)
    }

    #[inline(always)]
    fn rest(&mut self, busy: bool, patience: &mut Patience, watch: Option<&Pattern>) {
        if busy {
            patience.idleness = Idleness::default();
            self.attend();
            return;
        }
        match self.transport.pause(&mut patience.idleness) {
            Next::Poll => {}
            Next::Attend => {
                if self.attend() {
                    patience.idleness = Idleness::default();
                }
            }
            Next::Sleep => {
                let now = self.transport.now();
                self.sleep(
                    patience
                        .deadline
                        .map_or(Duration::MAX, |deadline| deadline.saturating_sub(now)),
                    watch,
                );
            }
        }
    }

    /// Sleeps until there is news, unless there is some already.
    #[cold]
    pub(super) fn sleep(&mut self, longest: Duration, watch: Option<&Pattern>) {
        self.transport.prepare_sleep(self.protocol.backlogged());
        if self.poll_for(watch) == Polled::Idle {
            self.transport.sleep(if self.fetches.any_aborting() {
                longest.min(NAP)
            } else {
                longest
            });
            #[cfg(feature = "sim")]
            self.end_if_stopped(watch);
            self.handle_events();
        }
    }
}

/// A blocking call borrows its buffer, so it must not unwind while an operation holds it.
struct ShutDownOnPanic<'a>(&'a mut Engine);

impl Drop for ShutDownOnPanic<'_> {
    fn drop(&mut self) {
        self.0.shut_down();
    }
}
