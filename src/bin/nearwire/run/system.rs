//! Signals as a descriptor, and what a rank does between `fork` and `exec`.
#![allow(unsafe_code)]

use std::{
    io, mem,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{Child, Command},
    ptr,
};

use libc::c_ulong;
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{self, PTracer, Signal},
};

const WATCHED: [Signal; 7] = [
    Signal::CHILD,
    Signal::INT,
    Signal::TERM,
    Signal::HUP,
    Signal::QUIT,
    Signal::USR1,
    Signal::USR2,
];

pub struct Signals {
    pub file: OwnedFd,
    /// The mask from before, for the ranks.
    inherited: libc::sigset_t,
}

impl Signals {
    /// The process must have no other thread.
    pub fn watch() -> io::Result<Self> {
        // SAFETY: the sets and the action are plain data, no handler is installed, and the new
        // descriptor has no other owner.
        unsafe {
            let (mut set, mut inherited, mut action) =
                (mem::zeroed(), mem::zeroed(), mem::zeroed::<libc::sigaction>());
            libc::sigemptyset(&mut set);
            // If it is ignored, the kernel discards exit statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            for signal in WATCHED.map(Signal::as_raw) {
                libc::sigaction(signal, ptr::null(), &mut action);
                // A signal that is ignored, as under `nohup`, stays ignored.
                if action.sa_sigaction != libc::SIG_IGN {
                    libc::sigaddset(&mut set, signal);
                }
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, &mut inherited);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(Self { file: OwnedFd::from_raw_fd(fd), inherited }),
            }
        }
    }

    /// The next that is pending, and whether the terminal sent it to the whole process group.
    pub fn next(&self) -> Option<(Signal, bool)> {
        let mut bytes = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(self.file.as_fd(), &mut bytes).ok()?;
        // SAFETY: the structure is all integers.
        let info: libc::signalfd_siginfo = unsafe { mem::transmute(bytes) };
        let signal = Signal::from_named_raw(info.ssi_signo as i32)?;
        // A hang-up goes only to the session's leader.
        Some((signal, info.ssi_code == libc::SI_KERNEL && signal != Signal::HUP))
    }
}

/// Starts a rank that inherits `socket`, on `cpus` if there are any.
pub fn spawn(
    mut command: Command,
    socket: BorrowedFd,
    cpus: &[usize],
    signals: &Signals,
) -> io::Result<Child> {
    const BITS: usize = c_ulong::BITS as usize;
    let mut mask: Vec<c_ulong> = vec![0; cpus.iter().max().map_or(0, |last| last / BITS + 1)];
    cpus.iter().for_each(|cpu| mask[cpu / BITS] |= 1 << (cpu % BITS));
    let (socket, launcher, inherited) = (socket.as_raw_fd(), process::getpid(), signals.inherited);
    let prepare = move || {
        // SAFETY: the socket is open until `spawn` returns, and the sizes are those of the masks.
        unsafe {
            fcntl_setfd(BorrowedFd::borrow_raw(socket), FdFlags::empty())?;
            libc::sigprocmask(libc::SIG_SETMASK, &inherited, ptr::null_mut());
            if !mask.is_empty()
                && libc::sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr().cast()) != 0
            {
                return Err(io::Error::last_os_error());
            }
        }
        // Lets the ranks use CMA with each other under Yama. A kernel without it refuses.
        _ = process::set_ptracer(PTracer::ProcessID(launcher));
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(launcher) { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
    };
    // SAFETY: `prepare` only makes system calls.
    unsafe { command.pre_exec(prepare) }.spawn()
}
