//! A process that tells the user if the program ends without having used nearwire.
//!
//! Nothing inside the program could: a static one ignores preloads, and a shell or a crash runs no exit handler.
//! The watcher ends as soon as any process that the program has started comes to know a peer.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::OsStr,
    fs,
    os::{
        fd::{AsRawFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    process::{self, Command},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::retry_on_intr,
    process::{Pid, PidfdFlags, WaitOptions, getpid, pidfd_open, waitpid},
};

use crate::note;

/// `src/usage.rs` reads it.
const VARIABLE: &str = "_NEARWIRE_WATCHER";
const RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

/// Dropping it sends the watcher away.
pub struct Watcher(SocketAddr);

/// One rank speaks for a job. `None` for the others, and where the kernel has no pidfd.
pub fn start(name: &OsStr, program: &mut Command) -> Option<Watcher> {
    RANKS.iter().find_map(env::var_os).is_none_or(|rank| rank == "0").then_some(())?;
    let socket_name =
        format!("nearwire-exec-{:016x}", fastrand::u64(..) ^ u64::from(process::id()));
    let address = SocketAddr::from_abstract_name(&socket_name).ok()?;
    let (socket, ours) =
        (UnixDatagram::bind_addr(&address).ok()?, pidfd_open(getpid(), PidfdFlags::empty()).ok()?);
    // SAFETY: this process has one thread. It forks twice, so that the program has no child that it does not know.
    unsafe {
        match libc::fork() {
            0 => {
                if libc::fork() == 0 {
                    watch(&socket, &ours, name);
                }
                libc::_exit(0)
            }
            child => _ = waitpid(Some(Pid::from_raw(child.max(0))?), WaitOptions::empty()),
        }
    }
    // An outer `nearwire exec` would hear nothing now, so the inner one speaks for it.
    env::var(VARIABLE)
        .into_iter()
        .filter_map(|it| SocketAddr::from_abstract_name(it).ok())
        .map(Watcher)
        .for_each(drop);
    program.env(VARIABLE, socket_name);
    Some(Watcher(address))
}

fn watch(socket: &UnixDatagram, program: &OwnedFd, name: &OsStr) {
    // Whoever waits for the end of the program's pipes or of its launcher's socket must not wait for us.
    let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open = Vec::from_iter(open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
    for descriptor in
        open.into_iter().filter(|it| ![2, socket.as_raw_fd(), program.as_raw_fd()].contains(it))
    {
        // SAFETY: this process uses none of them again.
        unsafe { libc::close(descriptor) };
    }
    let mut news = [PollFd::new(socket, PollFlags::IN), PollFd::new(program, PollFlags::IN)];
    if retry_on_intr(|| poll(&mut news, None)).is_ok() && news[0].revents().is_empty() {
        note(format_args!(
            "warning: {name:?} has ended without using nearwire. It must load UCX or libfabric as a shared \
             library, and no setting of yours, such as `--mca pml`, may choose another transport"
        ));
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        _ = UnixDatagram::unbound().and_then(|socket| socket.send_to_addr(b"!", &self.0));
    }
}
