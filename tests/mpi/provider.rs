//! The libfabric provider, under MPI libraries and under a program that calls libfabric.

use std::process::Command;

use crate::{
    launch::{Ended, bare, finish},
    library::{Mpi, Way::Provider},
    tree::{Tree, source},
};

#[test]
fn open_mpi_runs_over_the_provider() {
    let Some(mpi) = Mpi::open_mpi() else { return };
    mpi.passes(Provider, 2);
    mpi.passes(Provider, 5);
    // With one thread the provider takes no lock.
    let ended = mpi.run(Provider, 2, &["sizes", "windows"], &[("NEARWIRE_MOVERS", "ring")]);
    ended.assert(0, "received: eager");
    assert!(ended.reports() == ["sizes", "windows"] && !ended.stderr.contains("cma"), "{ended:#?}");
}

#[test]
fn mpich_runs_over_the_provider() {
    let Some(mpi) = Mpi::mpich("ofi") else { return };
    mpi.passes(Provider, 2);
    mpi.passes(Provider, 5);
}

/// Builds `fabric.c`, and gives a way to run it with some arguments and settings.
fn fabric() -> impl Fn(&[&str], &[(&str, &str)]) -> Ended {
    let tree = Tree::new();
    let program = tree.compile(Command::new("cc").arg("-lfabric"), &[source("tests/mpi/fabric.c")]);
    move |arguments, settings| {
        let mut command = bare(&program);
        command.env("FI_PROVIDER_PATH", tree.path("lib/libfabric")).env("FI_PROVIDER", "nearwire");
        finish(command.args(arguments).envs(settings.iter().copied()))
    }
}

#[test]
fn libfabric_calls_keep_their_promises() {
    let run = fabric();
    run(&[], &[]).assert(0, "nearwire: warning: peer 2 died");
    run(&[], &[("NEARWIRE_MOVERS", "cmaa")]).assert(1, "nearest valid value is cma");
}

#[test]
fn a_send_is_complete_at_the_level_that_was_asked_for() {
    let run = fabric();
    run(&["unread"], &[]).assert(0, "died");
    for movers in ["ring", "cma"] {
        run(&["closing"], &[("NEARWIRE_MOVERS", movers)]).assert(0, "has closed");
    }
}

#[test]
fn control_calls_are_thread_safe_under_thread_domain() {
    fabric()(&["control"], &[]).assert(0, "");
}

#[test]
fn first_accesses_need_no_call_by_their_target() {
    fabric()(&["computing"], &[]).assert(0, "");
}

#[test]
fn info_says_how_to_get_a_missing_provider() {
    let info = Tree::without_libraries().info();
    assert!(info.contains("make install") && !info.contains("mpirun"), "{info}");
}
