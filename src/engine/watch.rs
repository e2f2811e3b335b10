//! How a worker tells the service whether it has remote peers, which say nothing unless they are armed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::shm::alarm::Wakeup;

#[derive(Clone, Debug)]
pub(super) struct Watch {
    /// Relaxed throughout: it guards nothing, and the wake-up's system call follows its change.
    has_remotes: Arc<AtomicBool>,
    service: Arc<Wakeup>,
}

impl Watch {
    pub(super) fn new(service: Arc<Wakeup>) -> Self {
        Self { has_remotes: Arc::default(), service }
    }

    pub(super) fn has_remotes(&self) -> bool {
        self.has_remotes.load(Relaxed)
    }

    pub(super) fn set(&self, has_remotes: bool) {
        if self.has_remotes() != has_remotes {
            self.has_remotes.store(has_remotes, Relaxed);
            self.service.interrupt();
        }
    }
}
