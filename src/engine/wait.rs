//! The one policy of waiting: poll, pause, and at last sleep.

use std::time::Duration;

use super::{
    parts::Engine,
    poll::{Interest, NO_INTEREST},
    queues::Cue,
    records::Manner,
    refusal::Refusal,
    requests::{Request, RequestId, Role, State},
};
use crate::{
    error::Result,
    protocol::{Host, Outcome, Pattern, PeerId, Source},
    transport::{Idleness, Next},
};

/// The longest sleep while something must be watched that cannot wake us: a lost peer's helper that
/// holds a chunk, a queue of puts that a device fills, a word that is lent to a card, or the delivery of a closing endpoint's last bytes.
const NAP: Duration = Duration::from_millis(1);

/// The state of one blocking call.
#[derive(Debug, Default)]
pub(crate) struct Wait {
    idleness: Idleness,
    /// The next step sleeps, unless there has been news.
    is_drowsy: bool,
    /// It awaits no message, so it does not pause as it would behind a stream of them.
    pub(crate) is_for_memory: bool,
    /// [`Engine::news`] at the last step.
    news: u64,
    deadline: Option<Duration>,
    /// A signal or a waker has had its operation cancelled.
    is_cancelling: bool,
}

impl Wait {
    /// Whether the caller must now arrange to be woken by whatever is not news to the engine.
    #[inline]
    pub(crate) fn is_about_to_sleep(&self) -> bool {
        self.is_drowsy
    }
}

impl Engine {
    #[inline]
    pub(crate) fn begin_wait(&self, timeout: Option<Duration>) -> Wait {
        let deadline = timeout.map(|timeout| self.base.transport.now().saturating_add(timeout));
        Wait { deadline, news: self.news(), ..Wait::default() }
    }

    #[inline]
    pub(crate) fn has_expired(&self, wait: &Wait) -> bool {
        wait.deadline.is_some_and(|deadline| self.base.transport.now() >= deadline)
    }

    /// Grows with whatever may make a wait's condition true, even if the condition itself did it.
    #[inline(always)]
    pub(crate) fn news(&self) -> u64 {
        self.base.events + self.base.requests.ended()
    }

    /// Makes progress, or lets some time pass. The caller then runs the handlers, and looks at its
    /// condition. A message that only `watch` accepts is left for [`find`](Self::find).
    #[inline(always)]
    pub(crate) fn step(&mut self, wait: &mut Wait, watch: Option<&Pattern>) {
        self.step_with(wait, Interest { handlers: true, watch });
    }

    /// Waits inside a call that may run no handler. Active messages are stored meanwhile.
    #[cold]
    pub(crate) fn wait_without_handlers(
        &mut self,
        mut is_over: impl FnMut(&mut Self) -> bool,
    ) -> Result<(), Refusal> {
        let mut wait = self.begin_wait(None);
        while !is_over(self) {
            self.may_block()?;
            self.step_with(&mut wait, NO_INTEREST);
        }
        Ok(())
    }

    #[inline(always)]
    fn step_with(&mut self, wait: &mut Wait, interest: Interest<'_>) {
        // The clock is read before a wait's rounds, and not between a message and its answer.
        let attended = wait.idleness.rounds == 0 && self.attend();
        self.round_inline(interest);
        if std::mem::replace(&mut wait.news, self.news()) != wait.news || attended {
            (wait.idleness, wait.is_drowsy) = (Idleness::default(), false);
        } else if wait.is_drowsy {
            self.sleep_within(wait, interest);
        } else {
            wait.idleness.rounds = wait.idleness.rounds.max(wait.is_for_memory.into());
            match self.base.transport.pause(&mut wait.idleness) {
                Next::Poll => {}
                Next::Attend => {
                    self.attend();
                    self.knock(false);
                }
                Next::Sleep => wait.is_drowsy = true,
            }
        }
    }

    /// Steps until the request has ended, and says true, or until there are handlers to run.
    ///
    /// A request that could only wait for ever is ended instead, or else given up.
    #[inline(always)]
    pub(crate) fn wait_for(&mut self, id: RequestId, wait: &mut Wait) -> Result<bool, Refusal> {
        while let Some(&Request { role, peer, .. }) = self.base.requests.pending(id) {
            self.may_block()?;
            if peer == PeerId::OWN.into() && !matches!(role, Role::Access | Role::Task) {
                // A claim keeps a synchronous send from being cancelled, but its bytes have been copied.
                self.cancel(id);
                self.base.requests.detach(id);
                return Err(Refusal::WaitsForItself);
            }
            if self.base.peers.may_be_deserted() && peer == Source::ANY && self.fail_if_deserted(id)
            {
                break;
            }
            if self.alarms.is_interrupted {
                self.interrupt(id, wait);
                continue;
            }
            self.step(wait, None);
            if self.has_active() {
                return Ok(false);
            }
        }
        if wait.is_cancelling {
            let request = self.base.requests.get_mut(id).filter(|it| it.state == State::Cancelled);
            request.into_iter().for_each(|request| request.state = State::Woken);
        }
        Ok(true)
    }

    pub(crate) fn set_interruptible(&mut self, is_on: bool) {
        (self.alarms.is_interruptible, self.alarms.is_interrupted) = (is_on, false);
    }

    /// For a wait that can end with nothing left undone.
    #[inline(always)]
    pub(crate) fn take_interruption(&mut self) -> Result<(), Refusal> {
        if std::mem::take(&mut self.alarms.is_interrupted) { Err(Refusal::Woken) } else { Ok(()) }
    }

    /// Cancels the operation. If it is too far gone for that, a second interruption ends it with its endpoint.
    #[cold]
    fn interrupt(&mut self, id: RequestId, wait: &mut Wait) {
        self.alarms.is_interrupted = false;
        let is_closing = self.base.requests.pending(id).is_some_and(|it| it.role == Role::Close);
        if std::mem::replace(&mut wait.is_cancelling, true) || is_closing {
            self.force(id);
        } else {
            self.cancel(id);
        }
    }

    /// Ends the operation by closing its endpoint.
    #[cold]
    pub(crate) fn force(&mut self, id: RequestId) {
        let Some(request) = self.base.requests.pending(id) else { return };
        if request.role == Role::Task {
            return self.queues.cue(id, Cue::Force);
        }
        let matched = self.base.protocol.assembling(id.op()).unwrap_or(request.message()).source;
        _ = self.close_soon(request.peer.peer().unwrap_or(matched), Manner::Abrupt);
    }

    /// Why a wait for something from `source` could never end. With any source, that is a peer's death
    /// when no other is left, once.
    #[inline]
    pub(crate) fn check_source(&mut self, source: Option<PeerId>) -> Result<()> {
        match source {
            Some(PeerId::OWN) => Err(Refusal::WaitsForItself.into()),
            Some(peer) => self.check(peer),
            None if self.base.peers.may_be_deserted() && self.confirm_deserted() => {
                self.base.peers.report_death().map_or(Ok(()), |peer| Err(self.lost(peer)))
            }
            None => Ok(()),
        }
    }

    /// Says whether the receive has ended.
    #[cold]
    fn fail_if_deserted(&mut self, id: RequestId) -> bool {
        if self.confirm_deserted() && self.is_pending(id) && self.base.protocol.unpost(id.op()) {
            let outcome = self.base.peers.report_death().map_or(Outcome::Cancelled, Outcome::Lost);
            self.base.requests.finish(id.op(), outcome);
        }
        !self.is_pending(id)
    }

    /// Only a connection request can tell whether a peer that was never dialled lives.
    #[cold]
    fn confirm_deserted(&mut self) -> bool {
        self.base.peers.ids().for_each(|peer| self.dial(peer));
        self.base.peers.confirm_deserted()
    }

    #[cold]
    fn sleep_within(&mut self, wait: &Wait, interest: Interest<'_>) {
        let now = self.base.transport.now();
        self.sleep(wait.deadline.map_or(Duration::MAX, |it| it.saturating_sub(now)), interest);
    }

    /// Sleeps until there is news, unless there is some already.
    pub(super) fn sleep(&mut self, longest: Duration, interest: Interest<'_>) {
        if self.lend_before_sleep(interest) {
            return;
        }
        self.queues.note_idle();
        self.base.transport.prepare_sleep(self.base.protocol.backlogged());
        if !self.round(interest) && !self.is_woken() {
            let longest = longest.min(self.longest_sleep());
            self.base.transport.sleep(longest);
            self.alarms.is_interrupted |=
                self.base.transport.take_signal() && self.alarms.is_interruptible;
            self.stop_if_asked(interest.watch);
            self.handle_events();
            self.look_at_strangers();
        }
    }

    pub(super) fn longest_sleep(&mut self) -> Duration {
        let must_watch = self.rendezvous.any_aborting()
            || self.rma.is_watching()
            || self.rma.has_feeds()
            || self.closings.iter().any(|it| it.is_delivering);
        let alarm = self.queues.alarm.take();
        self.knock(true)
            .min(alarm.map_or(Duration::MAX, |it| it.saturating_sub(self.base.transport.now())))
            .min(if must_watch { NAP } else { Duration::MAX })
            .min(self.time_to_next_look())
            .min(self.lending.longest_sleep(&self.base.protocol))
    }

    /// Whether another thread has asked to end this sleep, or a card has changed a watched word. That counts as news.
    pub(super) fn is_woken(&mut self) -> bool {
        let woken = self.alarms.wakeup.as_ref().is_some_and(|wakeup| wakeup.take());
        self.alarms.is_interrupted |= woken && self.alarms.is_interruptible;
        let woken = woken | std::mem::take(&mut self.alarms.is_nudged) | self.rma.take_change();
        self.base.events += u64::from(woken);
        woken
    }
}
