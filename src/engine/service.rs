//! The service thread, which stands in for the owners of workers while they are away.
//!
//! There is one for the process, for as long as it has a worker. It sleeps until a peer calls at a
//! worker's socket, or its card has news. It runs none of the user's code, and takes no signal.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    io,
    mem::{self, ManuallyDrop},
    ptr,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    task::Wake,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    biased::{Presence, Visitor},
    parts::Engine,
    stand_in::visit,
    watch::Watch,
};
use crate::shm::{
    alarm::Wakeup,
    fork::Origin,
    life_lock::{HeldLife, LifeLock, MOST_HELD},
    poller::{Echo, Poller},
    signals::with_signals_blocked,
};

/// The pause between two looks at an owner that is there doubles from the first of these. It ends at the
/// second while the owner comes and goes, and at the third while it stays in one call.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const ACTIVE_PAUSE: Duration = Duration::from_millis(8);
const LONGEST_PAUSE: Duration = Duration::from_millis(128);
/// An owner can set a timer of its network without our hearing of it.
const LONGEST_ABSENCE: Duration = Duration::from_secs(1);

/// It is held during every visit, so whoever has it knows that there is none.
static SERVICE: Mutex<Option<Service>> = Mutex::new(None);
/// How many threads are waiting for that lock. Relaxed throughout: it only shortens visits.
static WAITING: AtomicUsize = AtomicUsize::new(0);

struct Service {
    clients: Vec<Client>,
    /// The registrations, whether or not they have a client yet.
    tokens: Vec<u64>,
    poller: Poller,
    stop: Arc<Wakeup>,
    thread: JoinHandle<()>,
    origin: Origin,
    /// `main` has returned, and the buffers of unfinished operations may be going too.
    is_exiting: bool,
}

struct Client {
    token: u64,
    visitor: Arc<Visitor<Engine>>,
    /// The worker's own.
    poller: Poller,
    /// Until the thread takes it.
    life_lock: Option<LifeLock>,
    /// The owner of a worker with remote peers or tasks is watched.
    watch: Watch,
    /// Something has happened that the owner may not see.
    is_called: bool,
    /// The last visit left work undone.
    has_more: bool,
    due: Option<Instant>,
    pause: Duration,
}

/// One worker's claim on the service. Once it is dropped, no visit is under way or to come.
#[derive(Debug)]
pub(crate) struct Registration {
    token: u64,
    pub(crate) echo: Echo,
}

impl Registration {
    pub(crate) fn new() -> io::Result<Self> {
        static TOKENS: AtomicU64 = AtomicU64::new(0);
        install_hooks();
        let mut service = lock();
        let service = match &mut *service {
            Some(service) => service,
            none => none.insert(Service::start()?),
        };
        // Relaxed: the number guards nothing.
        let token = TOKENS.fetch_add(1, Relaxed);
        service.tokens.push(token);
        Ok(Self { token, echo: service.poller.echo(token) })
    }

    pub(super) fn attach(
        &self,
        visitor: Visitor<Engine>,
        poller: Poller,
        life_lock: Option<LifeLock>,
    ) -> Option<Watch> {
        let mut service = lock();
        let service = service.as_mut()?;
        let (token, watch) = (self.token, Watch::new(Arc::clone(&service.stop)));
        service.clients.push(Client {
            token,
            visitor: Arc::new(visitor),
            poller,
            life_lock,
            watch: watch.clone(),
            is_called: false,
            has_more: false,
            due: None,
            pause: FIRST_PAUSE,
        });
        service.stop.interrupt();
        Some(watch)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let unused = lock().take_if(|service| {
            service.clients.retain(|client| client.token != self.token);
            service.tokens.retain(|&token| token != self.token);
            service.stop.interrupt();
            service.tokens.is_empty()
        });
        unused.into_iter().for_each(Service::stop);
    }
}

impl Service {
    fn start() -> io::Result<Self> {
        let (poller, origin) = (Poller::new(None)?, Origin::here()?);
        let stop = Arc::new(Wakeup::new(Some(&poller))?);
        let theirs = (poller.clone(), Arc::clone(&stop));
        let thread = thread::Builder::new().name("nearwire".into());
        let thread = with_signals_blocked(|| thread.spawn(move || run(&theirs.0, &theirs.1)))?;
        Ok(Self {
            clients: Vec::new(),
            tokens: Vec::new(),
            poller,
            stop,
            thread,
            origin,
            is_exiting: false,
        })
    }

    /// Returns once the thread has ended, since the library may be about to be unloaded.
    fn stop(self) {
        self.stop.wake_by_ref();
        _ = self.thread.join();
    }
}

fn run(poller: &Poller, stop: &Wakeup) {
    crate::log::AVOIDS_LOGGER.set(true);
    let mut timeout = Duration::MAX;
    let mut held: Vec<(Weak<Visitor<Engine>>, HeldLife)> = Vec::new();
    loop {
        let called = poller.wait(timeout).unwrap_or_default();
        if stop.take() {
            return;
        }
        let mut service = lock();
        // If it is not ours, we are about to be stopped.
        let ours =
            service.as_mut().filter(|service| ptr::eq(&*service.stop, stop) && !service.is_exiting);
        let clients = ours.map_or(&mut [][..], |service| &mut service.clients);
        held.retain(|(client, _)| client.strong_count() != 0);
        for client in clients.iter_mut() {
            let life =
                client.life_lock.take().filter(|_| held.len() < MOST_HELD).and_then(LifeLock::hold);
            held.extend(life.map(|life| (Arc::downgrade(&client.visitor), life)));
        }
        let due = clients
            .iter_mut()
            .filter_map(|client| client.attend(called.contains(&client.token)))
            .min();
        timeout = due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now()));
        if WAITING.load(Relaxed) != 0 {
            timeout = timeout.max(FIRST_PAUSE);
        }
    }
}

impl Client {
    /// Says when it is next due.
    fn attend(&mut self, is_called: bool) -> Option<Instant> {
        let is_watched = self.watch.is_on();
        if is_called {
            (self.is_called, self.pause) = (true, FIRST_PAUSE);
        } else if self.due.map_or(!is_watched, |due| Instant::now() < due) {
            return self.due;
        }
        let presence = self.visitor.presence();
        let is_away = presence == Presence::Away;
        // The owner may have seen to it.
        self.is_called = self.is_called && self.poller.is_readable();
        let is_needed = self.is_called || self.has_more || (is_watched && is_away);
        let is_wanted = || WAITING.load(Relaxed) != 0;
        let next = is_needed.then(|| visit(&self.visitor, is_away, &is_wanted)).flatten();
        self.is_called &= next.is_none();
        self.has_more = next == Some(Duration::ZERO);

        let wait = match next {
            Some(next) if is_watched && is_away => {
                self.pause = FIRST_PAUSE;
                next.min(LONGEST_ABSENCE)
            }
            _ if self.has_more => Duration::ZERO,
            _ if self.is_called || is_watched => {
                let longest =
                    if presence == Presence::Active { ACTIVE_PAUSE } else { LONGEST_PAUSE };
                let doubled = 2 * self.pause;
                mem::replace(&mut self.pause, doubled.min(longest)).min(longest)
            }
            _ => Duration::MAX,
        };
        self.due = Instant::now().checked_add(wait);
        self.due
    }
}

fn lock() -> MutexGuard<'static, Option<Service>> {
    WAITING.fetch_add(1, Relaxed);
    let mut service = SERVICE.lock().unwrap_or_else(PoisonError::into_inner);
    WAITING.fetch_sub(1, Relaxed);
    // A forked child has neither the thread nor the workers' memory.
    mem::forget(service.take_if(|service| service.origin.is_ancestor()));
    service
}

/// A fork waits for the visit that is under way, whose locks would stay held in the child. An exit ends
/// the visits.
fn install_hooks() {
    thread_local! {
        static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Option<Service>>>>> =
            const { Cell::new(None) };
    }
    extern "C" fn before_fork() {
        HELD.set(Some(ManuallyDrop::new(lock())));
    }
    extern "C" fn in_parent() {
        drop(HELD.take().map(ManuallyDrop::into_inner));
    }
    extern "C" fn in_child() {
        WAITING.store(0, Relaxed);
        in_parent();
    }
    extern "C" fn stop_visits() {
        lock().iter_mut().for_each(|service| service.is_exiting = true);
    }
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // A static library brings along only what is named.
        std::hint::black_box(&AT_EXIT);
        // SAFETY: they only take and give back a lock. The C library forgets them if we are unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
            libc::atexit(stop_visits);
        }
    });
}

/// Unlike a handler of `atexit`, it runs after the program's own, which may still use their workers.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        let Some(mut service) = lock().take() else { return };
        let clients = mem::take(&mut service.clients);
        service.stop();
        super::stand_in::deliver_before_exit(
            clients.iter().filter(|client| client.watch.is_on()).map(|client| &*client.visitor),
        );
    }
    at_exit
};
