//! The cache on this kernel's userfaultfd, with devices that only count.
#![allow(unsafe_code)]

mod bounds;
mod replace;
mod staleness;

use std::{
    env,
    io::{self, Write},
    ops::Range,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use wait_timeout::ChildExt;

use super::userfaultfd::Userfaultfd;
use crate::{
    config::Config,
    rdma::registry::{Access, Pinned, Pinner, Registry},
};

/// A whole number of pages of any size.
const LEN: usize = 256 << 10;

/// Runs `test` in a process of its own, since the monitor and the address space are the process's.
fn alone(test: impl FnOnce()) {
    const CHILD: &str = "TEST_CACHE_CHILD";
    let name = thread::current().name().unwrap().to_owned();
    if env::var_os(CHILD).is_some() {
        return test();
    } else if let Err(why) = Userfaultfd::open() {
        // Unlike `eprintln`, this passes the test runner's capture.
        return writeln!(io::stderr(), "SKIPPED {name}: {why}").unwrap();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&name, "--exact", "--nocapture"]).env(CHILD, "").stdout(Stdio::null());
    let mut child = command.spawn().unwrap();
    let status = child.wait_timeout(Duration::from_secs(60)).unwrap();
    _ = child.kill();
    assert!(child.wait().unwrap().success(), "it ended with {status:?}");
}

/// Relaxed throughout: the numbers guard nothing.
#[derive(Clone, Debug)]
struct Device {
    locked: Arc<AtomicUsize>,
    memlock: usize,
    /// It keeps registered pages out of a child, as after `ibv_fork_init`.
    dont_fork: bool,
}

#[derive(Debug)]
struct Region(Arc<AtomicUsize>, usize);

impl Drop for Region {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Pinner for Device {
    fn pin(&self, address: usize, len: usize, _: Access, shift: u64) -> io::Result<Pinned> {
        let region = Region(Arc::clone(&self.locked), len);
        if self.locked.fetch_add(len, Relaxed) + len > self.memlock {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        } else if self.dont_fork {
            // SAFETY: it changes only what a child gets.
            assert_eq!(unsafe { libc::madvise(address as *mut _, len, libc::MADV_DONTFORK) }, 0);
        }
        Ok(Pinned { keys: vec![(0, 0)], shift, _regions: Box::new(region) })
    }
}

impl Device {
    fn new() -> Self {
        Self { locked: Arc::default(), memlock: usize::MAX, dont_fork: false }
    }

    fn locked(&self) -> usize {
        self.locked.load(Relaxed)
    }

    fn registry(&self, bound: usize) -> Arc<Registry> {
        let config = Config { registration_cache: Some(bound), ..Config::default() };
        Registry::caching(self.clone(), &config)
    }
}

fn registry() -> Arc<Registry> {
    Device::new().registry(usize::MAX)
}

fn pin(registry: &Registry, bytes: &Range<usize>) -> Arc<Pinned> {
    registry.cover(bytes.start, bytes.len(), Access::Source).unwrap()
}

/// Uses the bytes for a message, and says whether that needed no registration.
fn hits(registry: &Registry, bytes: &Range<usize>) -> bool {
    let before = registry.cache_stats().misses;
    pin(registry, bytes);
    registry.cache_stats().misses == before
}
