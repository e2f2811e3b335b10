//! The sender's part in a rendezvous: copying chunks from the back, while it has nothing else to do.
#![allow(unsafe_code)]

use super::{Rendezvous, chunks::Chunks};
use crate::{
    engine::{
        base::{Base, ROUND_BYTES},
        requests::RequestId,
    },
    mover::Mover,
    protocol::{PeerId, wire::Invitation},
    shm::claim::Generation,
    transport::{Direction, MoveError},
};

#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub(super) peer: PeerId,
    send: RequestId,
    invitation: Invitation,
}

impl Rendezvous {
    pub(in crate::engine) fn invited(
        &mut self,
        peer: PeerId,
        send: RequestId,
        invitation: Invitation,
    ) {
        self.jobs.push_back(Job { peer, send, invitation });
    }

    /// Says whether there was a job.
    pub(super) fn help(&mut self, base: &mut Base) -> bool {
        let (any, mut copied) = (!self.jobs.is_empty(), 0);
        while let Some(&job) = self.jobs.front().filter(|_| copied < ROUND_BYTES) {
            match self.help_with(base, job) {
                Some(len) => copied += len.max(1),
                None => _ = self.jobs.pop_front(),
            }
        }
        any
    }

    /// Copies one chunk, and returns its length. `None` when there is no more to do for the job.
    fn help_with(&mut self, base: &mut Base, Job { peer, send, invitation }: Job) -> Option<usize> {
        let Invitation { target, len, slot, generation, .. } = invitation;
        let bytes = *base.requests.pending(send)?.memory.contiguous()?;
        let movers = self.peer(peer).helps_with.unwrap_or(base.movers);
        let reachable = [
            (Mover::Mapped, target.heap_offset),
            (Mover::Xpmem, target.address),
            (Mover::Cma, target.address),
        ];
        let (mover, _) =
            reachable.into_iter().find(|&(mover, at)| at.is_some() && movers.contains(mover))?;

        let word = base.transport.claim(peer, slot, Direction::ToPeer)?;
        let index = word.claim_back(Generation::new(generation))?;
        let chunk = Chunks::shared(len.min(bytes.len())).chunk(index, mover, bytes.start(), target);
        // SAFETY: the send is unfinished, and the chunk lies within its buffer.
        let pushed = unsafe { base.transport.copy(peer, chunk, Direction::ToPeer) };
        base.transport.claim(peer, slot, Direction::ToPeer)?.let_go(pushed.is_ok());
        base.transport.notify(peer);

        if let Err(MoveError::Denied(error)) = &pushed {
            base.report_denial(peer, mover, error);
            self.peer(peer).helps_with = Some(movers.without(mover));
        }
        pushed.ok().map(|()| chunk.len)
    }
}
