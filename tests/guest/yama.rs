//! Under Yama's scope 1, cross-memory attach follows the launcher.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use tempfile::TempDir;

use crate::common::machine;

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const NEARWIRE: &str = env!("CARGO_BIN_EXE_nearwire");

/// What two ranks print, which have no `CAP_SYS_PTRACE`. A shell lies between each and the `launcher`, so
/// they inherit nothing that it has told Yama.
fn stderr_under(launcher: &Path) -> String {
    let mut command = Command::new("setpriv");
    command.arg("--bounding-set=-sys_ptrace").arg(launcher);
    command.args(["run", "-n", "2", "sh", "-c", "\"$@\"; exit $?", "sh", NEARWIRE]);
    command.args("bench latency -m 1M:1M -i 2 -x 1".split(' '));
    command.envs([("NEARWIRE_MOVERS", "cma"), ("NEARWIRE_LANES", "shm"), ("NEARWIRE_STATS", "1")]);
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn yama_lets_ranks_use_cma_under_their_launcher_and_not_under_an_unknown_daemon() {
    if !machine::need_guest() {
        return;
    }
    let dir = TempDir::new().unwrap();
    symlink(NEARWIRE, dir.path().join("daemon")).unwrap();
    let before = fs::read_to_string(SCOPE).unwrap();
    fs::write(SCOPE, "1").unwrap();
    let [known, unknown] = [Path::new(NEARWIRE), &dir.path().join("daemon")].map(stderr_under);
    fs::write(SCOPE, before).unwrap();
    assert!(known.contains(", cma ") && !known.contains("denied"), "{known}");
    assert!(unknown.contains("the cma mover is denied"), "{unknown}");
}
