//! The end of a connection, and of the engine.

use std::time::Duration;

use crossbeam_utils::Backoff;

use super::{
    parts::Engine,
    poll::NO_INTEREST,
    requests::{Role, State},
};
use crate::{error::Loss, protocol::PeerId, shm::lane::CloseReason};

/// How long a closing worker waits for room for the frames that no caller waits for.
const LINGER: Duration = Duration::from_secs(1);
/// The same for receipts. Only a peer that is stopped takes this long.
const RECEIPT_LINGER: Duration = Duration::from_secs(60);

impl Engine {
    /// Ends a connection, and every operation that needs it. The peer is told the `reason`.
    #[cold]
    pub(super) fn close(&mut self, peer: PeerId, loss: Loss, reason: CloseReason) {
        let base = &mut self.base;
        if base.peers.loss(peer).is_some() {
            return;
        }
        if !matches!(loss, Loss::Closed | Loss::ClosedHere) {
            base.log.info(format_args!("peer {} {loss}", peer.0));
        }
        base.peers.lose(peer, loss, base.transport.remote().is_client(peer));
        // First, since the protocol is about to hand the sends' buffers back.
        base.transport.leave(peer, reason);
        base.protocol.lose(peer, &mut base.requests);
        self.take_notices();
        self.rma.lose(&mut self.base, peer);
        self.rendezvous.lose(&mut self.base, peer);
        self.vigil.strangers.remove(&peer);
        self.bury(peer);
    }

    /// Ends every operation, and returns once no peer can touch their buffers.
    #[cold]
    pub(crate) fn shut_down(&mut self) {
        // Their requests end with the others', and the memory that they have borrowed is not theirs to free.
        self.queues.all.clear();
        self.active.close();
        self.lending.is_closed = true;
        let is_unwinding = std::thread::panicking();
        if !is_unwinding {
            self.active.refuse_kept(&mut self.base);
            self.linger_while(LINGER, |engine| {
                engine.owes_replies() || engine.rma.has_staged_puts()
            });
            self.send_last_answers();
        }
        let reason = if is_unwinding { CloseReason::Panicked } else { CloseReason::Closed };
        for peer in self.base.peers.ids() {
            if !self.base.transport.is_remote(peer) {
                self.close(peer, Loss::Closed, reason);
            }
        }
        // A frame outlives its sender in a ring, but not in a network. So this waits until each remote
        // peer has taken all that was sent.
        self.base.transport.close_remotes(reason);
        while !self.base.in_handler && self.base.transport.is_closing() {
            self.sleep(Duration::MAX, NO_INTEREST);
            self.attend();
        }
        self.base.peers.ids().for_each(|peer| self.close(peer, Loss::Closed, reason));

        self.advance_closings();
        let unfinished =
            |engine: &Self| Vec::from_iter(engine.base.requests.all_pending().map(|(id, _)| id));
        unfinished(self).into_iter().for_each(|id| self.cancel(id));
        self.await_transfers();
        // A panic may have left a request that neither the protocol nor a part knows of.
        for id in unfinished(self) {
            self.base.requests.end(id.op(), State::Cancelled);
        }
        self.base.transport.leave_callers(reason);
    }

    /// A sender that never hears that its message was received would take it for lost, so receipts wait for
    /// room. Other frames get some time, unless the worker is being dropped with sends unfinished.
    fn send_last_answers(&mut self) {
        self.flush();
        let is_send = |role| matches!(role, Role::Send | Role::Access);
        if !self.base.requests.all_pending().any(|(_, request)| is_send(request.role)) {
            self.linger_while(LINGER, |engine| !engine.base.protocol.backlogged().is_empty());
        }
        // Last, since any round may end another receive.
        self.linger_while(RECEIPT_LINGER, |engine| engine.base.protocol.owes_receipts());
    }

    fn linger_while(&mut self, longest: Duration, is_owing: impl Fn(&Self) -> bool) {
        let mut wait = self.begin_wait(Some(longest));
        while is_owing(self) && !self.has_expired(&wait) {
            self.step(&mut wait, None);
        }
    }

    /// Waits for the helpers that hold chunks, and for the HCAs.
    fn await_transfers(&mut self) {
        let backoff = Backoff::new();
        while self.rendezvous.has_work() || self.rma.has_transfers() {
            if self.end_transfers() | self.rendezvous.advance(&mut self.base) {
                // That may have been the last, and then nothing would end a sleep.
                continue;
            }
            if self.base.in_handler {
                self.base.transport.tick();
            }
            if backoff.is_completed() && !self.base.in_handler {
                self.sleep(Duration::MAX, NO_INTEREST);
            } else {
                backoff.snooze();
            }
        }
    }
}

/// Makes a call, and shuts the engine down if that panics.
#[inline(always)]
pub(super) fn guarded<R>(engine: &mut Engine, call: impl FnOnce(&mut Engine) -> R) -> R {
    let guard = ShutDownOnUnwind(engine);
    let result = call(guard.0);
    std::mem::forget(guard);
    result
}

struct ShutDownOnUnwind<'a>(&'a mut Engine);

impl Drop for ShutDownOnUnwind<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.shut_down();
    }
}
