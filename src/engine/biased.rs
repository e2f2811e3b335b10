//! A lock that costs its owner two stores and a load, and that another thread can take while the
//! owner is away.
//!
//! Each side sets its own flag and then reads the other's, as in Dekker's algorithm. The visitor pays
//! for both fences, with `membarrier`. It never waits, so the owner waits only for a visit in progress.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, UnsafeCell},
    marker::PhantomData,
    ops::{Deref, DerefMut},
    sync::{
        Arc, Weak,
        atomic::{
            AtomicU8, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            compiler_fence, fence,
        },
    },
};

use crossbeam_utils::Backoff;

use crate::shm::fence::Fences;

// Where the owner is. It sets only the first two, which a visitor that has seen them turns into the others.
const LEFT: u8 = 1;
const INSIDE: u8 = 2;
const AWAY: u8 = 0;
const STILL_INSIDE: u8 = 3;
/// The owner has left its call, but still reads what that has lent it.
const LENT: u8 = 4;

const VISITING: u8 = 1;
/// Always set where the kernel has no heavy fence, so that the owner runs a full one.
const UNFENCED: u8 = 2;

/// What the owner has done since a visitor last asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Away,
    Active,
    /// It has stayed in one call.
    Inside,
}

struct Shared<T> {
    owner: AtomicU8,
    visitor: AtomicU8,
    /// The thread that has last set [`LENT`].
    borrower: AtomicUsize,
    fences: Fences,
    value: UnsafeCell<T>,
}

// SAFETY: the flags give the value to one thread at a time.
unsafe impl<T: Send> Sync for Shared<T> {}

/// Not `Sync`, so only one thread at a time is the owner.
pub(super) struct Owner<T>(Arc<Shared<T>>, PhantomData<Cell<()>>);

/// Another thread's way in.
pub(crate) struct Visitor<T>(Weak<Shared<T>>);

pub(crate) struct Guard<'a, T>(&'a Shared<T>, PhantomData<&'a mut T>);

impl<T> Owner<T> {
    pub(super) fn new(value: T, fences: Fences) -> Self {
        let (owner, value) = (AtomicU8::new(LEFT), UnsafeCell::new(value));
        let visitor = AtomicU8::new(if fences.has_heavy() { 0 } else { UNFENCED });
        Self(Arc::new(Shared { owner, visitor, borrower: 0.into(), fences, value }), PhantomData)
    }

    #[inline(always)]
    pub(super) fn lock(&mut self) -> Guard<'_, T> {
        let shared = &*self.0;
        shared.enter();
        Guard(shared, PhantomData)
    }

    #[inline(always)]
    pub(super) fn try_lock(&mut self) -> Option<Guard<'_, T>> {
        let shared = &*self.0;
        let is_alone = shared.announce();
        Some(Guard(shared, PhantomData)).filter(|_| is_alone)
    }

    #[inline(always)]
    pub(super) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        // Relaxed: only the owner moves it in or out. It is inside in a nested call, and during a loan.
        let before = self.0.owner.load(Relaxed);
        self.0.enter();
        // SAFETY: no visitor is inside, and `&self` rules out a guard.
        let result = read(unsafe { &*self.0.value.get() });
        // Release: pairs with the load in `visit`.
        self.0.owner.store(before, Release);
        result
    }

    pub(super) fn visitor(&self) -> Visitor<T> {
        Visitor(Arc::downgrade(&self.0))
    }
}

impl<T> Shared<T> {
    #[inline(always)]
    fn enter(&self) {
        if !self.announce() {
            self.await_visitor();
        }
    }

    /// Sets the owner's flag, and says whether that was enough.
    #[inline(always)]
    fn announce(&self) -> bool {
        // Relaxed: the fence orders it before the load. That pairs with the heavy fence in `visit`.
        self.owner.store(INSIDE, Relaxed);
        compiler_fence(SeqCst);
        // Acquire: pairs with the release that ends a visit.
        self.visitor.load(Acquire) == 0
    }

    #[cold]
    fn await_visitor(&self) {
        // Pairs with the full fence in `visit`.
        fence(SeqCst);
        let backoff = Backoff::new();
        // Acquire: as in `announce`.
        while self.visitor.load(Acquire) & VISITING != 0 {
            backoff.snooze();
        }
    }
}

impl<T> Visitor<T> {
    pub(super) fn presence(&self) -> Presence {
        let seen = |place| match place {
            LENT => None,
            ..INSIDE => Some(AWAY),
            _ => Some(STILL_INSIDE),
        };
        // Relaxed: as an update, it carries on the release with which the owner has left.
        match self.0.upgrade().map(|shared| shared.owner.fetch_update(Relaxed, Relaxed, seen)) {
            Some(Ok(LEFT | INSIDE)) => Presence::Active,
            Some(Ok(STILL_INSIDE) | Err(_)) => Presence::Inside,
            _ => Presence::Away,
        }
    }

    /// Runs `work` on the value, unless its owner or another visitor has it, or it is gone. It can ask
    /// whether the owner is waiting to come in.
    pub(crate) fn visit<R>(&self, work: impl FnOnce(&mut T, &dyn Fn() -> bool) -> R) -> Option<R> {
        self.visit_despite(None, work)
    }

    /// The same for the thread that is ending the process, which will never return to a loan of its own.
    pub(super) fn visit_at_exit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.visit_despite(Some(this_thread()), |value, _| work(value))
    }

    fn visit_despite<R>(
        &self,
        borrower: Option<usize>,
        work: impl FnOnce(&mut T, &dyn Fn() -> bool) -> R,
    ) -> Option<R> {
        struct Visit<'a>(&'a AtomicU8);
        impl Drop for Visit<'_> {
            fn drop(&mut self) {
                // Release: pairs with the loads in `announce`, and with the next visitor's update.
                self.0.fetch_and(!VISITING, Release);
            }
        }
        let shared = self.0.upgrade()?;
        // Acquire: pairs with the release that ends a visit.
        let before = shared.visitor.fetch_or(VISITING, Acquire);
        let _visit = (before & VISITING == 0).then(|| Visit(&shared.visitor))?;
        // One of these pairs with the owner's fence in `announce` or `await_visitor`.
        fence(SeqCst);
        (before & UNFENCED != 0 || shared.fences.heavy_here()).then_some(())?;
        // Acquire: pairs with the release as the owner leaves, or lends. That covers the borrower too.
        let place = shared.owner.load(Acquire);
        (place < INSIDE || (place == LENT && borrower == Some(shared.borrower.load(Relaxed))))
            .then_some(())?;
        // Relaxed: only a hint.
        let owner_waits = || shared.owner.load(Relaxed) >= INSIDE;
        // SAFETY: the owner is outside, and will see our flag before it comes in.
        Some(work(unsafe { &mut *shared.value.get() }, &owner_waits))
    }
}

impl<T> Guard<'_, T> {
    /// Keeps visitors out until the owner's next guard is dropped.
    #[inline(always)]
    pub(super) fn lend(self) {
        let shared = std::mem::ManuallyDrop::new(self).0;
        // Release: pairs with the load in `visit_despite`, and covers the relaxed store.
        shared.borrower.store(this_thread(), Relaxed);
        shared.owner.store(LENT, Release);
    }
}

#[inline(always)]
fn this_thread() -> usize {
    // SAFETY: it has no conditions. Unlike a thread-local, it works while the process exits.
    unsafe { libc::pthread_self() as usize }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: no visitor is inside, and the guard borrows the owner mutably.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the load in `visit`.
        self.0.owner.store(LEFT, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::{hint::black_box, thread};

    use super::*;

    #[test]
    fn a_visitor_gets_in_only_while_the_owner_is_away() {
        let mut owner = Owner::new(0, Fences::register());
        let visitor = owner.visitor();
        let visit = || visitor.visit(|value, _| *value);
        assert_eq!((visitor.visit(|_, _| visit()), owner.read(|_| visit())), (Some(None), None));
        *owner.lock() = 7;
        owner.lock().lend();
        assert_eq!((owner.read(|&value| value), visit()), (7, None));
        let at_exit = || visitor.visit_at_exit(|value| *value);
        let by_another = thread::scope(|threads| threads.spawn(at_exit).join().unwrap());
        assert_eq!((visitor.presence(), by_another, at_exit()), (Presence::Inside, None, Some(7)));
        drop(owner.lock());
        assert_eq!(visit(), Some(7));
        drop(owner);
        assert_eq!(visit(), None);
    }

    #[test]
    fn a_visitor_can_tell_what_the_owner_has_done_since_it_last_asked() {
        use Presence::*;
        let mut owner = Owner::new(0, Fences::register());
        let visitor = owner.visitor();
        let twice = || [visitor.presence(), visitor.presence()];
        let guard = owner.lock();
        assert_eq!((twice(), visitor.visit(|_, _| ())), ([Active, Inside], None));
        drop(guard);
        assert_eq!(twice(), [Active, Away]);
        assert_eq!(visitor.visit(|_, owner_waits| owner_waits()), Some(false));
    }

    #[test]
    fn no_update_is_lost_with_the_heavy_fence_or_without() {
        use itertools::Itertools;
        const VISITS: u64 = 2000;
        let add = |count: &mut u64| *count = black_box(*count) + 1;
        for fences in [Fences::register(), Fences::FULL] {
            let mut owner = Owner::new(0, fences);
            let visitor = owner.visitor();
            let visits = thread::spawn(move || {
                // On a crowded core each visit takes a time slice.
                let start = std::time::Instant::now();
                let visit = || while visitor.visit(|count, _| add(count)).is_none() {};
                (0..VISITS)
                    .map(|_| visit())
                    .take_while_inclusive(|()| start.elapsed().as_secs() < 2)
                    .count()
            });
            let mut own = 0;
            while !visits.is_finished() {
                add(&mut owner.lock());
                own += 1;
                (0..own % 64).for_each(|_| std::hint::spin_loop());
            }
            assert_eq!(*owner.lock(), own + visits.join().unwrap() as u64);
        }
    }
}
