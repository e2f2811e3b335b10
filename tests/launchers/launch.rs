//! Starts launchers as a user would: by full path, with no library path.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;
use wait_timeout::ChildExt;

use crate::common::skip;

const DEADLINE: Duration = Duration::from_secs(60);

pub fn bare(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("NEARWIRE_INTERFACES", "lo")
        .stdin(Stdio::null());
    command.envs(env::var_os("HOME").map(|home| ("HOME", home)));
    command
}

pub fn nearwire_run() -> Command {
    let mut command = bare(env!("CARGO_BIN_EXE_nearwire"));
    command.arg("run");
    command
}

/// The program that `variable` names. Without it, the test is skipped.
pub fn installed(variable: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).filter(|path| !path.is_empty());
    if path.is_none() {
        assert!(env::var_os("LAUNCHERS_REQUIRED").is_none(), "{variable} is not set");
        skip(&format!("{variable} does not name a program; `make test` installs one"));
    }
    path.map(PathBuf::from)
}

pub fn mpirun() -> Option<Command> {
    let mut command = bare(installed("MPIRUN")?);
    command.args(["--allow-run-as-root", "--oversubscribe"]);
    // It looks for ssh even on one machine.
    command.env("OMPI_MCA_plm_rsh_agent", "false").env("PRTE_MCA_plm_ssh_agent", "false");
    Some(command)
}

pub fn mpiexec() -> Option<Command> {
    Some(bare(installed("MPIEXEC")?))
}

/// Makes `launcher` start ranks that run `prelude` in a shell, with `$RANK`, and then play `role`.
pub fn with_ranks(mut launcher: Command, ranks: usize, prelude: &str, role: &str) -> Command {
    // The shell stays, so that the launcher is not the program's parent.
    let script = format!("RANK=${{PMI_RANK:-$PMIX_RANK}}; {prelude}\n\"$@\"; exit $?");
    launcher.args(["-n", &ranks.to_string(), "sh", "-c", &script, "sh"]);
    playing(launcher, role)
}

/// Appends this program, as a rank, to a command that starts another.
pub fn playing(mut command: Command, role: &str) -> Command {
    command.arg(env::current_exe().unwrap()).args(["--exact", "rank::play"]).env("ROLE", role);
    command
}

/// A command whose stdout and stderr go to files.
pub struct Running {
    pub child: Child,
    dir: TempDir,
}

#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let dir = TempDir::new().unwrap();
        let file = |name| File::options().create(true).append(true).open(dir.path().join(name));
        command.stdout(file("out").unwrap()).stderr(file("err").unwrap());
        Self { child: command.current_dir(&dir).spawn().unwrap(), dir }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    /// Returns stdout once it has this many lines.
    pub fn await_lines(&self, count: usize) -> String {
        eventually(|| self.read("out").lines().count() >= count);
        self.read("out")
    }

    pub fn end(mut self) -> Ended {
        let status = self.child.wait_timeout(DEADLINE).unwrap();
        let (stdout, stderr) = (self.read("out"), self.read("err"));
        let status = status.unwrap_or_else(|| panic!("the job hangs\n{stdout}\n{stderr}"));
        Ended { status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
    }
}

impl Ended {
    /// What the ranks reported, sorted.
    pub fn reports(&self) -> Vec<&str> {
        let mut lines = Vec::from_iter(self.stdout.lines().filter_map(|it| it.strip_prefix('@')));
        lines.sort_unstable();
        lines
    }

    #[track_caller]
    pub fn assert(&self, code: i32, complaint: &str) {
        assert!(self.status.code() == Some(code) && self.stderr.contains(complaint), "{self:#?}");
    }
}

pub fn finish(command: &mut Command) -> Ended {
    Running::start(command).end()
}

#[track_caller]
pub fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < DEADLINE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}
