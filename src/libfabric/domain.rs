//! A domain: one context, its endpoints, and their progress.

use std::{
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
};

use slab::Slab;

use super::{
    abi::*,
    completion::Completions,
    endpoint::{Common, FiEndpoint},
    info::Info,
};
use crate::{
    Config, Context,
    engine::{Backoff, rma::Directory},
};

/// One poll in this many covers every endpoint, even if the queue that is read has entries.
const POLL_ALL_EVERY: u32 = 16;

#[derive(Debug)]
pub(super) struct Domain {
    context: Context,
    pub(super) eps: Slab<FiEndpoint>,
    pub(super) common: Common,
    regions: Arc<Directory>,
    polls: u32,
    backoff: Backoff,
}

impl Domain {
    pub(super) fn open(regions: Arc<Directory>) -> Answer<Self> {
        let mut common = Common::default();
        let context = Config::from_env().and_then(|config| {
            common.completions.log = config.log;
            Context::with_config(config)
        });
        let context = context.map_err(|error| common.completions.report(&error))?;
        let (eps, backoff) = Default::default();
        Ok(Self { context, eps, common, regions, polls: 0, backoff })
    }

    pub(super) fn open_endpoint(&mut self, wanted: &Info) -> Answer<usize> {
        if wanted.endpoint.type_ != FI_EP_RDM {
            return Err(Errno::INVALID);
        }
        let mut worker =
            self.context.worker().map_err(|error| self.common.completions.report(&error))?;
        worker.serve(Arc::clone(&self.regions));
        Ok(self.eps.insert(FiEndpoint::new(worker, wanted)))
    }

    /// Removes the object of a class, unless another depends on it. For the domain itself, it only
    /// checks that.
    pub(super) fn close(&mut self, class: u32, index: usize) -> Answer {
        let Common { completions: Completions { queues, counters, .. }, avs } = &mut self.common;
        let open = self.eps.len() + avs.len() + queues.len() + counters.len();
        let is_in_use = open != 0 || !self.regions.is_empty();
        let is_bound = self.eps.iter().any(|(_, ep)| ep.is_bound_to(class, index));
        match class {
            _ if is_bound || (class == FI_CLASS_DOMAIN && is_in_use) => return Err(Errno::BUSY),
            FI_CLASS_AV => drop(avs.remove(index)),
            FI_CLASS_CQ => drop(queues.remove(index)),
            FI_CLASS_CNTR => _ = counters.remove(index),
            FI_CLASS_EP => self.eps.remove(index).close(),
            _ => {}
        }
        Ok(())
    }

    /// Makes progress for a reader of `queue`. The other endpoints get a turn now and then, since a
    /// caller may spin on one queue while a peer waits for another's endpoint.
    #[inline(always)]
    pub(super) fn poll_for(&mut self, queue: usize) {
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLL_ALL_EVERY) {
            self.poll_all();
            return;
        }
        let mut busy = false;
        for (_, ep) in self.eps.iter_mut().filter(|(_, ep)| ep.uses_queue(queue)) {
            // What has ended already is reported without another look at the lanes.
            busy |= ep.collect(&mut self.common)
                || !self.common.completions.queues[queue].is_empty()
                || ep.progress(&mut self.common);
        }
        self.backoff.note_poll(busy);
    }

    #[inline(never)]
    pub(super) fn poll_all(&mut self) -> bool {
        let eps = self.eps.iter_mut();
        let busy = eps.fold(false, |busy, (_, ep)| busy | ep.progress(&mut self.common));
        self.backoff.note_poll(busy);
        busy
    }

    /// The descriptors to sleep on, unless a worker has work to do.
    pub(super) fn arm(&mut self) -> Option<Vec<RawFd>> {
        let arm = |(_, ep): (_, &mut FiEndpoint)| {
            ep.worker.arm().ok()?.then_some(())?;
            Some(ep.worker.event_fd().ok()?.as_raw_fd())
        };
        self.eps.iter_mut().map(arm).collect()
    }
}
