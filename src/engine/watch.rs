//! How a worker tells the service of work that nobody calls for: it has tasks, or remote peers, which say nothing
//! unless they are armed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::shm::alarm::Wakeup;

#[derive(Clone, Debug)]
pub(super) struct Watch {
    /// Relaxed throughout: it guards nothing, and the wake-up's system call follows its change.
    is_on: Arc<AtomicBool>,
    service: Arc<Wakeup>,
}

impl Watch {
    pub(super) fn new(service: Arc<Wakeup>) -> Self {
        Self { is_on: Arc::default(), service }
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub(super) fn set(&self, is_on: bool) {
        if self.is_on() != is_on {
            self.is_on.store(is_on, Relaxed);
            self.service.interrupt();
        }
    }
}
