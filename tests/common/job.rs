//! Starts and supervises the processes of one test.

use std::{
    cell::Cell,
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::Write,
    path::Path,
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use super::{Rank, board, hosts::Hosts, machine, system};

/// Holds `JOB/INDEX` in a child.
const ROLE: &str = "TEST_ROLE";

/// Whether this child has come to its role.
static PLAYING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// How many jobs the test on this thread has run.
    static JOBS: Cell<usize> = const { Cell::new(0) };
}

/// Processes that share nothing but a working directory.
///
/// Each is this test program, run again for the same test. It passes over the test's earlier jobs,
/// and at its own runs one closure and exits. So code outside the closures runs in every process.
pub struct Job<'a> {
    roles: Vec<Box<dyn FnOnce() + 'a>>,
    /// Variables, each for one process or for all.
    environment: Vec<(Option<usize>, OsString, OsString)>,
    wrapper: &'a [&'a str],
    is_across_hosts: bool,
    deadline: Duration,
    case: String,
}

impl<'a> Job<'a> {
    pub fn new() -> Self {
        Self::case(())
    }

    /// One of a test's several jobs. A failure names the `case`.
    pub fn case(case: impl std::fmt::Debug) -> Self {
        let (case, deadline) = (format!("{case:?}"), Duration::from_secs(30));
        Self {
            roles: Vec::new(),
            environment: Vec::new(),
            wrapper: &[],
            is_across_hosts: false,
            deadline,
            case,
        }
    }

    /// Adds a process with a worker. Ranks are numbered from 0, in the order of these calls.
    pub fn rank(self, role: impl FnOnce(&mut Rank) + 'a) -> Self {
        let index = self.roles.len();
        self.process(move || role(&mut Rank::new(index)))
    }

    /// Adds a process that has not touched the library.
    pub fn process(mut self, role: impl FnOnce() + 'a) -> Self {
        self.roles.push(Box::new(role));
        self
    }

    /// So that a rank that makes no call stands still.
    pub fn without_service(self) -> Self {
        self.env("NEARWIRE_SERVICE", "off")
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((None, name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Sets a variable for process `index` alone.
    pub fn env_of(mut self, index: usize, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((Some(index), name.into(), value.as_ref().into()));
        self
    }

    /// Starts each process through `wrapper`, which gets its command line as further arguments.
    pub fn under(self, wrapper: &'a [&'a str]) -> Self {
        Self { wrapper, ..self }
    }

    /// Puts the even processes on one of two [`Hosts`], and the odd ones on the other.
    pub fn across_hosts(self) -> Self {
        Self { is_across_hosts: true, ..self }
    }

    /// How long the job may take before it counts as hung. The guest gets longer.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn is_child() -> bool {
        env::var_os(ROLE).is_some()
    }

    /// Whether this is a child that has not yet come to its role.
    pub fn is_passing() -> bool {
        Self::is_child() && !PLAYING.load(Ordering::Relaxed)
    }

    /// An empty directory for the supervisor to pass on. A child exits without running
    /// destructors, so there it is only a placeholder.
    pub fn scratch() -> Box<dyn AsRef<Path>> {
        if Self::is_child() { Box::new("") } else { Box::new(tempfile::tempdir().unwrap()) }
    }

    /// Panics unless every process finishes its role.
    pub fn run(self) {
        self.run_then(|_| ());
    }

    /// Also passes what the processes wrote on standard error to `check`, once all have ended.
    pub fn run_then(mut self, check: impl FnOnce(&str)) {
        let job = JOBS.replace(JOBS.get() + 1);
        match env::var(ROLE) {
            Err(_) => match self.is_across_hosts.then(Hosts::new) {
                Some(None) => {}
                hosts => check(&self.supervise(job, hosts.flatten().as_ref())),
            },
            Ok(role) => {
                if let Some(index) = role.strip_prefix(&format!("{job}/")) {
                    system::prepare_child();
                    PLAYING.store(true, Ordering::Relaxed);
                    self.roles.swap_remove(index.parse().unwrap())();
                    finish();
                    process::exit(0);
                }
            }
        }
    }

    fn supervise(&self, job: usize, hosts: Option<&Hosts>) -> String {
        let directory = tempfile::tempdir().unwrap();
        let (directory, start) = (directory.path(), Instant::now());
        let mut running: Vec<_> = (0..self.roles.len())
            .map(|index| (index, self.spawn(job, index, directory, hosts)))
            .collect();
        let (mut faults, deadline) = (Vec::new(), machine::stretch(self.deadline));
        // Each wake-up costs the emulator dearly.
        let pause = board::POLL * if machine::is_guest() { 20 } else { 1 };
        while !running.is_empty() && faults.is_empty() && start.elapsed() < deadline {
            thread::sleep(pause);
            running.retain_mut(|(index, child)| {
                let Some(status) = child.try_wait().unwrap() else { return true };
                if !directory.join(format!("finished-{index}")).is_symlink() {
                    faults.push(format!("process {index} failed ({status})"));
                }
                false
            });
        }
        for (index, mut child) in running {
            faults.push(format!("process {index} still ran after {:.1?}", start.elapsed()));
            child.kill().unwrap();
            child.wait().unwrap();
        }
        let stderr = fs::read(directory.join("stderr")).unwrap();
        let stderr = String::from_utf8_lossy(&stderr).into_owned();
        assert!(faults.is_empty(), "case {}: {}\n{stderr}", self.case, faults.join("; "));
        stderr
    }

    fn spawn(&self, job: usize, index: usize, directory: &Path, hosts: Option<&Hosts>) -> Child {
        let program = env::current_exe().unwrap();
        let mut words = self.wrapper.iter().map(OsStr::new).chain([program.as_os_str()]);
        let mut command =
            hosts.map_or_else(|| Command::new(words.next().unwrap()), |it| it.command(index % 2));
        command.args(words).args([&test_name(), "--exact", "--include-ignored", "--nocapture"]);
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"NEARWIRE_") {
                command.env_remove(name);
            }
        }
        command.envs(hosts.is_none().then_some(("NEARWIRE_INTERFACES", "lo")));
        let stderr = File::options().create(true).append(true).open(directory.join("stderr"));
        let variables = self.environment.iter().filter(|(of, ..)| of.is_none_or(|of| of == index));
        command.envs(variables.map(|(_, name, value)| (name, value)));
        command.env(ROLE, format!("{job}/{index}"));
        command.current_dir(directory).stdout(Stdio::null()).stderr(stderr.unwrap());
        command.spawn().unwrap()
    }
}

/// Tells the supervisor that this process has played its role, however it now ends.
pub(super) fn finish() {
    let role = env::var(ROLE).unwrap();
    board::announce(&format!("finished-{}", role.split_once('/').unwrap().1));
}

/// Says that the calling test cannot run here.
pub fn skip(why: &str) {
    // Unlike `eprintln`, this passes the test runner's capture.
    let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", test_name());
}

fn test_name() -> String {
    thread::current().name().expect("the runner names a thread after its test").into()
}
