//! `nearwire check`, under each launcher and with planted faults. `scripts/test-check-guests` has those of RDMA.

use std::{env, process::Command, thread};

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    common::{
        hosts::{self, Hosts},
        system,
    },
    launch::{self, Ended, bare, finish, nearwire_run},
};

const NEARWIRE: &str = env!("CARGO_BIN_EXE_nearwire");

fn launchers() -> impl Iterator<Item = Command> {
    [Some(nearwire_run()), launch::mpirun(), launch::mpiexec()].into_iter().flatten()
}

/// Each rank runs `prelude` in a shell first, with `$RANK`, and with the check as `"$@"`.
fn check(mut launcher: Command, ranks: usize, seconds: u32, prelude: &str) -> Ended {
    let script = format!("RANK=${{PMI_RANK:-$PMIX_RANK}}; {prelude}\nexec \"$@\"");
    launcher.args(["-n", &ranks.to_string(), "sh", "-c", &script, "sh", NEARWIRE, "check"]);
    // The machine's own cards are no part of these tests.
    launcher.env("NEARWIRE_LANES", "shm,tcp").env("TESTS", env::current_exe().unwrap());
    finish(launcher.args(["--time", &seconds.to_string()]))
}

/// There is one report, which names these failures alone, and has each of the `phrases`.
#[track_caller]
fn assert_report(ended: &Ended, failures: &[&str], phrases: &[&str]) {
    let named = Vec::from_iter(ended.stdout.lines().filter_map(|it| it.strip_prefix("FAILURE: ")));
    let words = Vec::from_iter(ended.stdout.split_whitespace()).join(" ");
    assert_eq!(words.matches("nearwire check: ").count(), 1, "{ended:#?}");
    assert_eq!((&named[..], ended.status.success()), (failures, failures.is_empty()), "{ended:#?}");
    for phrase in phrases {
        assert!(words.contains(phrase), "no {phrase:?} in {ended:#?}");
    }
}

#[test]
fn a_sound_host_passes_under_every_launcher() {
    for launcher in launchers().filter(|_| system::may_use_cma()) {
        let passed = ["shm, ring 1 of 1", "shm, mapped 1 of 1", "shm, cma 1 of 1", "tcp 1 of 1"];
        let ended = check(launcher, 3, 55, "");
        assert_report(&ended, &[], &passed);
        assert_report(&ended, &[], &["3 ranks on 1 host", "there is one host", "PASSED"]);
    }
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_keeps_to_the_settings() {
    let mut command = bare(NEARWIRE);
    command.envs([("NEARWIRE_LANES", "shm"), ("NEARWIRE_MOVERS", "mapped")]);
    let ended = finish(command.env("NEARWIRE_PEER_ADDRESS", "secret").arg("check"));
    let settings = "NEARWIRE_LANES=shm NEARWIRE_MOVERS=mapped NEARWIRE_PEER_ADDRESS (unknown)";
    let left_out =
        ["tcp lane: NEARWIRE_LANES leaves it out", "cma mover: NEARWIRE_MOVERS leaves it out"];
    assert_report(&ended, &[], &["2 ranks on 1 host", "shm, mapped 1 of 1", settings]);
    assert_report(&ended, &[], &left_out);
    assert!(
        !["secret", "shm, cma", "  tcp  "].iter().any(|it| ended.stdout.contains(it)),
        "{ended:#?}"
    );
}

/// Every message arrives intact, through the ring, so only the counters show the fault.
#[test]
fn a_denied_cma_is_a_failure() {
    let filter = SeccompFilter::new(
        [(libc::SYS_process_vm_readv, Vec::new()), (libc::SYS_process_vm_writev, Vec::new())]
            .into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        env::consts::ARCH.try_into().unwrap(),
    );
    // The filter binds only this thread, and what it starts.
    let denied = thread::spawn(|| {
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        check(nearwire_run(), 2, 55, "")
    });
    let phrases = ["shm, cma 0 of 1", "cma carried none of the bytes", "add CAP_SYS_PTRACE"];
    assert_report(&denied.join().unwrap(), &["cma is denied"], &phrases);
}

#[test]
#[ignore = "it waits out deadlines"]
fn a_rank_that_hangs_is_named_and_the_job_ends() {
    let prelude = "export NEARWIRE_MOVERS=ring ROLE=hangs; \
                   [ $RANK = 1 ] && exec \"$TESTS\" --exact rank::play >/dev/null";
    thread::scope(|scope| {
        for launcher in launchers() {
            scope.spawn(|| {
                let ended = check(launcher, 3, 25, prelude);
                assert_report(&ended, &["a rank does not answer"], &["rank 1 on", "tcp 1 of 1"]);
                assert!(!ended.stderr.contains("out of time"), "{ended:#?}");
            });
        }
    });
}

#[test]
fn a_rank_that_never_joins_is_reported_once() {
    let ended = check(nearwire_run(), 4, 5, "[ $RANK = 2 ] && exec sleep 100");
    ended.assert(1, "not every rank has joined");
    assert_eq!(ended.stderr.matches("not every rank").count(), 1, "{ended:#?}");
}

/// Ranks 0 and 1 are on one host, and 2 and 3 on the other, which is set up by `prelude`.
fn across(hosts: &Hosts, seconds: u32, prelude: &str) -> Ended {
    let mut launcher = nearwire_run();
    launcher.env("HOSTS", &hosts.number).env("ENTER", hosts::SCRIPT).env("NEARWIRE_MOVERS", "ring");
    // Otherwise the ranks would take the launcher's word that there is one host.
    launcher.env("NEARWIRE_INTERFACES", "eth0");
    let enter = "exec \"$ENTER\" host$((RANK / 2)) \"$@\"";
    check(launcher, 4, seconds, &format!("[ $RANK = 2 ] && {prelude}; {enter}"))
}

#[test]
#[ignore = "it waits out deadlines"]
fn two_hosts_pass_until_one_is_cut_off() {
    let Some(hosts) = Hosts::new() else { return };
    assert_report(&across(&hosts, 55, ":"), &[], &["Hosts host[0-1]", "tcp 2 of 2"]);
    let ended = across(&hosts, 15, "\"$ENTER\" switch ip link set port0 nomaster");
    assert_report(&ended, &["a rank does not answer"], &["on 2 hosts", "rank 2: "]);
}
