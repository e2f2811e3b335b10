//! `Job` behaves alike under every launcher.

use std::{
    io::{BufRead, BufReader, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::Command,
};

use crate::launch::{self, Ended, Running, bare, finish, playing, with_ranks};

macro_rules! under_each_launcher {
    ($($test:ident),*) => {
        $(mod $test {
            use crate::launch;

            #[test]
            fn nearwire_run() {
                super::$test(launch::nearwire_run);
            }

            #[test]
            fn mpirun() {
                launch::mpirun().inspect(|_| super::$test(|| launch::mpirun().unwrap()));
            }

            #[test]
            fn mpiexec() {
                launch::mpiexec().inspect(|_| super::$test(|| launch::mpiexec().unwrap()));
            }
        })*
    };
}

under_each_launcher!(
    ranks_reach_each_other_and_know_their_places,
    a_rank_that_cannot_start_fails_all,
    a_rank_that_never_joins_fails_all,
    a_rank_that_is_late_fails_all,
    a_death_ends_ranks_that_have_no_link_to_it,
    a_process_joins_once,
    the_processes_of_a_torchrun_do_not_share_its_rank,
    cma_is_opened_to_a_launcher_of_several_ranks
);

type Launcher = fn() -> Command;

/// The job has failed, some rank has said why with `words`, and none has run.
#[track_caller]
fn assert_refused(ended: &Ended, words: &str) {
    let reports = ended.reports();
    assert!(!ended.status.success(), "{ended:#?}");
    assert!(reports.iter().all(|line| line.starts_with("error: ")), "{ended:#?}");
    assert!(reports.iter().any(|line| line.contains(words)), "{ended:#?}");
}

fn ranks_reach_each_other_and_know_their_places(launcher: Launcher) {
    let unserved = "export NEARWIRE_SERVICE=off;";
    for (size, prelude, role) in [(1, "", "ring"), (2, "", "fork"), (5, unserved, "ring")] {
        let ended = finish(&mut with_ranks(launcher(), size, prelude, role));
        ended.assert(0, "");
        let expected = Vec::from_iter((0..size).map(|rank| format!("{rank} of {size}")));
        assert_eq!(ended.reports(), expected);
    }
}

fn a_rank_that_cannot_start_fails_all(launcher: Launcher) {
    let prelude = "[ $RANK = 1 ] && export NEARWIRE_MOVERS=rnig";
    assert_refused(&finish(&mut with_ranks(launcher(), 3, prelude, "ring")), "\"rnig\"");
}

/// Well before the start-up timeout, which is longer than a test may take.
fn a_rank_that_never_joins_fails_all(launcher: Launcher) {
    for (pause, end) in [(1, "exit 0"), (0, "exit 0"), (0, "kill -9 $$")] {
        let prelude = format!("[ $RANK = {pause} ] && sleep 0.3; [ $RANK = 1 ] && {end}");
        let ended = finish(&mut with_ranks(launcher(), 2, &prelude, "ring"));
        assert!(!ended.status.success(), "{ended:#?}");
        assert!(ended.reports().iter().all(|line| line.starts_with("error: ")), "{ended:#?}");
    }
}

/// It is not taken for one that has ended, which takes less than this timeout.
fn a_rank_that_is_late_fails_all(launcher: Launcher) {
    let prelude = "export NEARWIRE_START_TIMEOUT=4s; [ $RANK = 1 ] && exec sleep 100";
    let ended = finish(&mut with_ranks(launcher(), 2, prelude, "ring"));
    assert_refused(&ended, "NEARWIRE_START_TIMEOUT");
}

fn a_death_ends_ranks_that_have_no_link_to_it(launcher: Launcher) {
    // Hydra may miss a plain exit, whatever the program.
    let is_hydra = launcher().get_program().to_string_lossy().contains("mpiexec");
    for role in ["killed", "panics", "exits"].into_iter().take(if is_hydra { 2 } else { 3 }) {
        let mut launcher = launcher();
        launcher.args(["-n", "2"]);
        let ended = finish(&mut playing(launcher, role));
        assert!(!ended.status.success(), "{role}: {ended:#?}");
        assert!(!ended.stdout.contains("test result: ok"), "{role}: {ended:#?}");
    }
}

fn a_process_joins_once(launcher: Launcher) {
    let ended = finish(&mut with_ranks(launcher(), 1, "", "twice"));
    ended.assert(0, "");
    assert!(ended.reports()[0].contains("keep the first `Job`"), "{ended:#?}");
}

fn the_processes_of_a_torchrun_do_not_share_its_rank(launcher: Launcher) {
    let torchrun =
        [("TORCHELASTIC_RUN_ID", "none"), ("LOCAL_WORLD_SIZE", "2"), ("WORLD_SIZE", "2")];
    let prelude =
        String::from_iter(torchrun.map(|(name, value)| format!("export {name}={value};")));
    assert_refused(
        &finish(&mut with_ranks(launcher(), 1, &prelude, "ring")),
        "torchrun has started",
    );
    // The inner launcher counts.
    assert_eq!(finish(with_ranks(launcher(), 1, "", "ring").envs(torchrun)).reports(), ["0 of 1"]);
}

/// The processes that the ranks have named to Yama.
fn ptracers(ended: &Ended) -> Vec<&str> {
    let rests = ended.stderr.split("cma is open to the descendants of launcher ").skip(1);
    rests.filter_map(|rest| rest.split(' ').next()).collect()
}

fn cma_is_opened_to_a_launcher_of_several_ranks(launcher: Launcher) {
    for (size, movers, opened) in [(2, "cma", 2), (1, "cma", 0), (2, "ring", 0)] {
        let prelude = format!("export NEARWIRE_LOG=debug NEARWIRE_MOVERS={movers}; echo @$PPID");
        let ended = finish(&mut with_ranks(launcher(), size, &prelude, "ring"));
        ended.assert(0, "");
        let parent = ended.reports().into_iter().find(|line| !line.contains(" of ")).unwrap();
        assert_eq!(ptracers(&ended), vec![parent; opened], "{ended:#?}");
    }
}

#[test]
fn cma_is_not_opened_to_a_shell_whatever_its_variables_say() {
    let mut shell = bare("sh");
    shell.args(["-c", "\"$@\"; exit $?", "sh"]).env("NEARWIRE_LOG", "debug");
    shell.envs([("MPI_LOCALNRANKS", "2"), ("SLURM_GTIDS", "0,1"), ("LOCAL_WORLD_SIZE", "2")]);
    let ended = finish(&mut playing(shell, "ring"));
    assert!(ended.reports() == ["0 of 1"] && ptracers(&ended).is_empty(), "{ended:#?}");
}

#[test]
fn hydra_ends_the_ranks_of_all_machines_when_a_second_one_has_lost_a_rank() {
    let Some(mut mpiexec) = launch::mpiexec() else { return };
    // It takes these for two machines, and starts a proxy for each on this one.
    mpiexec.args(["-launcher", "fork", "-hosts", "localhost:2,127.0.0.1:2"]);
    // A proxy that `ssh` has started lacks this variable.
    let prelude = "unset HYDI_CONTROL_FD; [ $RANK = 3 ] && exit 0";
    let ended = finish(&mut with_ranks(mpiexec, 4, prelude, "ring"));
    assert!(!ended.status.success() && ended.stderr.contains("without joining"), "{ended:#?}");
}

/// Slurm's step daemon is played by a shell of that name, and its PMI server by this test.
#[test]
fn slurm_is_asked_to_end_a_step_that_has_lost_a_rank() {
    let dir = tempfile::TempDir::new().unwrap();
    std::os::unix::fs::symlink("/bin/sh", dir.path().join("slurmstepd")).unwrap();
    let mut daemon = bare(dir.path().join("slurmstepd"));
    daemon.args(["-c", "\"$@\"; exit $?", "sh"]);
    daemon.envs([("PMI_FD", "0"), ("PMI_RANK", "0"), ("PMI_SIZE", "4"), ("SLURM_GTIDS", "0,1")]);
    let (server, client) = UnixStream::pair().unwrap();
    let running = Running::start(playing(daemon, "ring").stdin(OwnedFd::from(client)));
    server.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    for line in BufReader::new(&server).lines() {
        let reply = match line.unwrap().split(' ').next().unwrap() {
            "cmd=init" => "response_to_init rc=0",
            "cmd=get_my_kvsname" => "my_kvsname kvsname=1.0",
            "cmd=get_maxes" => "maxes vallen_max=1024",
            "cmd=put" => "put_result rc=0",
            "cmd=barrier_in" => continue,
            "cmd=abort" => return assert_refused(&running.end(), "only 1 of this machine's 2"),
            other => panic!("{other}"),
        };
        writeln!(&server, "cmd={reply}").unwrap();
    }
    panic!("the rank has left without a word: {:#?}", running.end());
}

#[test]
fn the_others_name_a_rank_that_cannot_start() {
    let prelude = "[ $RANK = 1 ] && export NEARWIRE_MOVERS=rnig; trap '' TERM";
    let ended = finish(&mut with_ranks(launch::nearwire_run(), 3, prelude, "ring"));
    assert_eq!(ended.stdout.matches("rank 1 cannot start: NEARWIRE_MOVERS").count(), 2);
}

#[test]
fn libpmix_is_found_with_no_hint_but_the_launchers_own_process() {
    let Some(mpirun) = launch::mpirun() else { return };
    let prelude =
        "unset OMPI_LIBDIR_LOC PMIX_INSTALL_PREFIX PMIX_PREFIX OPAL_PREFIX LD_LIBRARY_PATH";
    assert_eq!(finish(&mut with_ranks(mpirun, 2, prelude, "ring")).reports(), ["0 of 2", "1 of 2"]);
}

#[test]
fn a_rank_that_cannot_reach_its_pmix_server_does_not_run_alone() {
    let Some(mpirun) = launch::mpirun() else { return };
    let prelude = "unset $(env | grep -o '^PMIX_SERVER_[A-Z0-9]*') PMIX_SYSTEM_TMPDIR";
    assert_refused(&finish(&mut with_ranks(mpirun, 2, prelude, "ring")), "PMIx says");
}

#[test]
fn the_inner_of_two_launchers_counts() {
    let Some(mpirun) = launch::mpirun() else { return };
    let inside = |mut outer: Command, inner: Command| {
        outer.args(["-n", "1"]).arg(inner.get_program()).args(inner.get_args());
        outer.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let ended = finish(&mut with_ranks(outer, 2, "", "ring"));
        assert_eq!(ended.reports(), ["0 of 2", "1 of 2"], "{ended:#?}");
    };
    inside(mpirun, launch::nearwire_run());
    inside(launch::nearwire_run(), launch::mpirun().unwrap());
}

fn with_variables(variables: &str) -> Command {
    let mut env = bare("env");
    env.args(variables.split(' '));
    playing(env, "ring")
}

#[test]
fn a_launcher_that_is_present_but_unusable_is_an_error() {
    for (variables, words) in [
        ("PMI_RANK=1 PMI_SIZE=2", "PMI_SIZE=2"),
        ("PMI_RANK=1", "PMI_RANK=1"),
        ("OMPI_COMM_WORLD_SIZE=2", "unset OMPI_COMM_WORLD_SIZE"),
        ("SLURM_STEP_NUM_TASKS=4", "--mpi=pmix"),
        ("WORLD_SIZE=2 RANK=1", "unset WORLD_SIZE"),
        ("PMI_FD=77 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=77 is not an open socket"),
        ("PMI_FD=1 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=1 is not an open socket"),
        ("PMI_FD=-1", "PMI_FD to a number"),
        ("PMIX_NAMESPACE=gone PMIX_RANK=1", "PMIx"),
    ] {
        assert_refused(&finish(&mut with_variables(variables)), words);
    }
}

#[test]
fn a_batch_script_or_a_single_task_is_a_job_of_one() {
    for variables in
        ["SLURM_NTASKS=4 SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1", "WORLD_SIZE=1", "PMI_FD="]
    {
        assert_eq!(finish(&mut with_variables(variables)).reports(), ["0 of 1"]);
    }
}

#[test]
fn a_pmi_server_that_refuses_hangs_up_or_is_silent_is_an_error() {
    for (reply, words) in [
        (Some("cmd=response_to_init rc=-1\n"), "answered PMI's `init` with"),
        (Some("HTTP/1.1 400\n"), "HTTP/1.1 400"),
        (None, "hung up"),
        (Some(""), "did not answer"),
    ] {
        let (mut server, client) = UnixStream::pair().unwrap();
        let mut rank = with_variables("PMI_FD=0 PMI_RANK=0 PMI_SIZE=2 NEARWIRE_START_TIMEOUT=1s");
        let running = Running::start(rank.stdin(OwnedFd::from(client)));
        BufReader::new(&server).read_line(&mut String::new()).unwrap();
        match reply {
            Some(reply) => server.write_all(reply.as_bytes()).unwrap(),
            None => server.shutdown(std::net::Shutdown::Both).unwrap(),
        }
        assert_refused(&running.end(), words);
    }
}
