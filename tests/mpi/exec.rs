//! `nearwire exec`, before MPI and OpenSHMEM programs and before others.

use std::{fs, path::Path};

use crate::{
    common::skip,
    launch::{Running, bare, eventually, finish, installed},
    library::{LAUNCHING, Mpi, Way::Exec, counted, wrapper},
    tree::{Tree, source},
};

const UNUSED: &str = "has ended without using nearwire";

#[test]
fn open_mpi_runs_under_exec() {
    let Some(mpi) = Mpi::open_mpi() else { return };
    mpi.passes(Exec, 2);
    mpi.passes(Exec, 5);

    let ended = mpi.run(Exec, 2, &["sizes"], &[("UCX_TLS", "rc_x"), ("UCX_NET_DEVICES", "eth0")]);
    ended.assert(0, "received: eager");
    let others =
        [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "^ofi,tcp"), ("NEARWIRE_COLLECTIVES", "off")];
    let ended = mpi.run(Exec, 2, &["sizes"], &others);
    ended.assert(0, UNUSED);
    assert_eq!(ended.stderr.matches(UNUSED).count(), 1, "{ended:#?}");
}

#[test]
fn open_mpi_opens_no_fabric_beside_ours() {
    let Some(mpi) = Mpi::open_mpi() else { return };
    let ended = mpi.run(Exec, 2, &["sizes"], &[("OMPI_MCA_btl_base_verbose", "10")]);
    ended.assert(0, "found loaded component self");
    assert!(!ended.stderr.contains("found loaded component ofi"), "{ended:#?}");
}

#[test]
fn mpich_runs_under_exec() {
    let Some(mpi) = Mpi::mpich("ucx") else { return };
    mpi.passes(Exec, 2);
    mpi.passes(Exec, 5);
}

#[test]
fn a_library_that_is_told_to_use_libfabric_gets_the_provider() {
    let Some(mpi) = Mpi::mpich("ofi") else { return };
    let ended = mpi.run(Exec, 2, &["sizes"], &[("MPIR_CVAR_CH4_NETMOD", "ofi")]);
    ended.assert(0, "received: eager");
}

#[test]
#[ignore = "installs Debian's MPI libraries"]
fn debians_libraries_run_under_exec() {
    for package in ["openmpi", "mpich"] {
        if !std::process::Command::new(source("scripts/prerequisites"))
            .arg(package)
            .status()
            .unwrap()
            .success()
        {
            return skip("Debian's MPI libraries could not be installed");
        }
    }
    let mpich =
        Mpi::new(Path::new("/usr/bin/mpicc.mpich"), "/usr/bin/mpiexec.hydra".into(), "mpiexec");
    for mpi in [Mpi::open_mpi_of("/usr/bin/mpirun.openmpi".into()).unwrap(), mpich] {
        mpi.passes(Exec, 2);
        mpi.passes(Exec, 5);
    }
}

#[test]
fn openshmem_runs_under_exec() {
    let Some(mpirun) = installed("MPIRUN") else { return };
    let compiler = mpirun.with_file_name("oshcc");
    if !compiler.exists() {
        return skip("this Open MPI has no OpenSHMEM");
    }
    let tree = Tree::new();
    let program = tree.compile(&wrapper(&compiler), &[source("tests/ucp/shmem.c")]);
    for ranks in [2, 5] {
        let mut command = bare(&mpirun);
        command.args(["--mca", "btl", "self", "-n", &ranks.to_string()]).envs(LAUNCHING);
        command.arg(tree.path("bin/nearwire")).arg("exec").arg(&program);
        let ended = finish(command.env("NEARWIRE_STATS", "1"));
        ended.assert(0, "");
        assert_eq!(ended.reports(), ["shmem"], "{ended:#?}");
        assert!(counted(&ended, "accessed its windows:") > ranks * (2 << 20), "{ended:#?}");
    }
}

#[test]
fn exec_becomes_the_program_and_keeps_the_users_settings() {
    let (tree, script) =
        (Tree::new(), "echo $$; printenv LD_PRELOAD OMPI_MCA_pml; printf '%s|' \"$@\"; exit 7");
    let mut command = tree.exec();
    command.args(["sh", "-c", script, "sh", "--help", "a b", ""]);
    let running =
        Running::start(command.envs([("LD_PRELOAD", "libm.so.6"), ("OMPI_MCA_pml", "ob1")]));
    let id = running.child.id().to_string();
    let ended = running.end();
    ended.assert(7, "");
    let [process, preloads, pml, words] = ended.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{ended:#?}")
    };
    assert_eq!((process, pml, words), (&*id, "ob1", "--help|a b||"));
    assert!(preloads.starts_with("libm.so.6:") && preloads.ends_with("/libucp.so.0"), "{preloads}");
    assert!(!ended.stderr.contains("preloaded"), "{ended:#?}");
}

#[test]
fn a_program_that_does_not_use_nearwire_is_reported_however_it_ends() {
    let tree = Tree::new();
    for script in ["true", "kill -9 $$"] {
        let log = tree.path("log");
        tree.exec()
            .args(["sh", "-c", script])
            .stderr(fs::File::create(&log).unwrap())
            .status()
            .unwrap();
        eventually(|| fs::read_to_string(&log).unwrap().contains(UNUSED));
    }
}

#[test]
fn exec_refuses_what_cannot_work() {
    let tree = Tree::new();
    let ended = finish(tree.exec().arg("./no such program"));
    ended.assert(127, "cannot run \"./no such program\"");
    assert!(!ended.stderr.contains(UNUSED), "{ended:#?}");
    finish(tree.exec().arg("true").env("NEARWIRE_MOVERS", "cmaa"))
        .assert(1, "nearest valid value is cma");
    finish(Tree::without_libraries().exec().arg("true")).assert(1, "make install");
}
