//! A worker's one epoll descriptor.

use std::{
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
    time::Duration,
};

use rustix::{
    event::{
        PollFd, PollFlags, Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
        poll,
    },
    io::Errno,
};

use super::fork::Origin;

/// Longer waits would need a newer system call. The caller waits again.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// The most descriptors that one wait reports.
pub(crate) const BATCH: usize = 256;
/// The token of descriptors that only end a wait.
const INTERRUPTION: u64 = u64::MAX;

#[derive(Clone, Debug)]
pub(crate) struct Poller {
    epoll: Arc<OwnedFd>,
    echo: Option<Echo>,
    origin: Origin,
}

/// Another poller, which is told once of each thing that happens at this one's urgent descriptors.
#[derive(Clone, Debug)]
pub(crate) struct Echo {
    epoll: Arc<OwnedFd>,
    token: u64,
}

impl Poller {
    pub(crate) fn new(echo: Option<Echo>) -> io::Result<Self> {
        Ok(Self {
            epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?),
            echo,
            origin: Origin::here()?,
        })
    }

    /// Reports `token` for as long as `fd` is readable.
    pub(crate) fn watch<F: AsFd>(&self, fd: F, token: u64) -> io::Result<Watched<F>> {
        epoll::add(&self.epoll, &fd, EventData::new_u64(token), EventFlags::IN)?;
        Ok(Watched { fd, poller: self.clone() })
    }

    /// Reports `token` once, when `file` is readable. It takes no descriptor of ours: the kernel watches the file for
    /// as long as any process has it open.
    pub(crate) fn watch_once(&self, file: OwnedFd, token: u64) -> io::Result<()> {
        let (data, flags) = (EventData::new_u64(token), EventFlags::IN | EventFlags::ONESHOT);
        match epoll::add(&self.epoll, &file, data, flags) {
            // It has come before, and got the same number.
            Err(Errno::EXIST) => Ok(epoll::modify(&self.epoll, &file, data, flags)?),
            added => Ok(added?),
        }
    }

    /// The same as `watch`, and tells the echo too.
    pub(crate) fn watch_urgent<F: AsFd>(&self, fd: F, token: u64) -> io::Result<Watched<F>> {
        let watched = self.watch(fd, token)?;
        if let Some(Echo { epoll, token }) = &self.echo {
            epoll::add(
                epoll,
                &watched,
                EventData::new_u64(*token),
                EventFlags::IN | EventFlags::ET,
            )?;
        }
        Ok(watched)
    }

    /// A new poller with the same echo, which ends the waits of this one for as long as it is readable.
    pub(crate) fn nest(&self) -> io::Result<Self> {
        let inner = Self::new(self.echo.clone())?;
        epoll::add(&self.epoll, &inner, EventData::new_u64(INTERRUPTION), EventFlags::IN)?;
        if let Some(Echo { epoll, token }) = &self.echo {
            epoll::add(epoll, &inner, EventData::new_u64(*token), EventFlags::ONESHOT)?;
        }
        Ok(inner)
    }

    /// Has a nested poller tell the echo once, when any of its descriptors is next ready.
    pub(crate) fn echo_next(&self) {
        if let Some(Echo { epoll, token }) = &self.echo {
            // Changing an entry needs no memory.
            _ = epoll::modify(
                epoll,
                self,
                EventData::new_u64(*token),
                EventFlags::IN | EventFlags::ONESHOT,
            );
        }
    }

    /// Has this poller report `token` for the urgent descriptors of another.
    pub(crate) fn echo(&self, token: u64) -> Echo {
        Echo { epoll: Arc::clone(&self.epoll), token }
    }

    /// Whether a wait would find something. It takes nothing away.
    pub(crate) fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    /// Ends one wait, with no token, each time that `fd` is signalled.
    pub(crate) fn interrupt_on(&self, fd: impl AsFd) -> io::Result<()> {
        let flags = EventFlags::IN | EventFlags::ET;
        Ok(epoll::add(&self.epoll, fd, EventData::new_u64(INTERRUPTION), flags)?)
    }

    /// The tokens of some readable descriptors. `None` if a signal has ended the wait early.
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Vec<u64>> {
        let timeout = Timespec::try_from(timeout.min(LONGEST_WAIT)).ok();
        let mut events = [MaybeUninit::<epoll::Event>::uninit(); BATCH];
        let (ready, _) = epoll::wait(&self.epoll, &mut events, timeout.as_ref()).ok()?;
        Some(ready.iter().map(|it| it.data.u64()).filter(|&token| token != INTERRUPTION).collect())
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A descriptor that leaves its poller when dropped. Closing it would not be enough, since a forked
/// child may hold a copy.
#[derive(Debug)]
pub(crate) struct Watched<F: AsFd = OwnedFd> {
    fd: F,
    poller: Poller,
}

impl<F: AsFd> Watched<F> {
    pub(crate) fn get(&self) -> &F {
        &self.fd
    }

    pub(crate) fn set_token(&self, token: u64) -> io::Result<()> {
        self.change(token, EventFlags::IN)
    }

    pub(crate) fn change(&self, token: u64, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.poller.epoll, &self.fd, EventData::new_u64(token), flags)?)
    }

    /// Whether this is a forked child's copy, which shares all its state with the parent's.
    pub(crate) fn is_inherited(&self) -> bool {
        self.poller.origin.is_ancestor()
    }

    pub(crate) fn end_urgency(&self) {
        // It fails only if there is nothing to end.
        self.poller.echo.iter().for_each(|echo| _ = epoll::delete(&echo.epoll, &self.fd));
    }

    pub(crate) fn unwatch(&self) {
        self.end_urgency();
        // It fails only if it has been done before.
        let _ = epoll::delete(&self.poller.epoll, &self.fd);
    }
}

impl<F: AsFd> AsFd for Watched<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<F: AsFd> Drop for Watched<F> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.unwatch();
        }
    }
}
