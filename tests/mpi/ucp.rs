//! libucp, under the programs of `tests/ucp` and under UCX's own.

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use crate::{
    common::skip,
    launch::{Ended, bare, finish, installed},
    tree::{Tree, source},
};

const PORTABLE: [&str; 11] = [
    "active",
    "atomics",
    "closing",
    "datatypes",
    "realm",
    "requests",
    "rma",
    "streams",
    "tags",
    "threads",
    "wakeup",
];

/// Where UCX is installed.
pub fn ucx() -> Option<PathBuf> {
    let prefix = installed("MPIRUN")?.with_file_name("..");
    let is_recent = prefix.join("include/ucp/api/device").exists();
    if !is_recent {
        skip("UCX 1.22 does not lie beside MPIRUN; conda-forge's Open MPI comes with it");
    }
    is_recent.then_some(prefix)
}

/// `tests/ucp/calls`, built for the real UCX.
fn calls() -> Option<&'static Path> {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let ucx = ucx()?;
    Some(PROGRAM.get_or_init(|| {
        let files = fs::read_dir(source("tests/ucp/calls")).unwrap().map(|it| it.unwrap().path());
        let sources = Vec::from_iter(files.filter(|it| it.extension().unwrap() == "c"));
        let (mut compiler, lib) = (Command::new("cc"), ucx.join("lib"));
        compiler
            .args(["-Wall", "-Wextra", "-Werror", "-I"])
            .arg(ucx.join("include"))
            .arg("-L")
            .arg(&lib);
        compiler.arg(format!("-Wl,-rpath,{}", lib.display())).args(["-lucp", "-lucs"]);
        let (tree, kept) =
            (Tree::without_libraries(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("ucp-calls"));
        fs::rename(tree.compile(&compiler, &sources), &kept).unwrap();
        kept
    }))
}

#[track_caller]
fn passes(command: &mut Command, parts: &[&str]) -> Ended {
    let ended = finish(command.args(parts));
    ended.assert(0, "");
    assert_eq!(ended.reports(), parts, "{ended:#?}");
    ended
}

#[test]
fn the_test_program_passes_on_ucx_itself() {
    let Some(calls) = calls() else { return };
    passes(bare(calls).env("UCX_TLS", "sm,self"), &PORTABLE);
}

#[test]
fn ucp_calls_keep_their_promises() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    let ended = passes(tree.exec().arg(calls).env("NEARWIRE_STATS", "1"), &PORTABLE);
    assert!(ended.stderr.matches("received: eager").count() >= PORTABLE.len(), "{ended:#?}");
    for movers in ["ring", "cma"] {
        passes(
            tree.exec().arg(calls).env("NEARWIRE_MOVERS", movers),
            &["active", "datatypes", "ordering", "rma", "tags"],
        );
    }
}

#[test]
fn endpoints_fail_and_close_cleanly() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    passes(tree.exec().arg(calls), &["death", "flushes", "force", "ordering"])
        .assert(0, "peer 1 died");
}

#[test]
fn what_is_not_ours_is_refused_with_the_cure() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    passes(tree.exec().arg(calls), &["foreign"]).assert(0, "nearwire exec");
}

#[test]
fn listeners_do_as_they_do_on_ucx_itself() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    passes(bare(calls).env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", "lo"), &["listeners"]);
    passes(tree.exec().arg(calls), &["listeners"]);
}

#[test]
fn ucp_calls_keep_their_promises_over_tcp() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    let mut parts =
        [&PORTABLE[..], &["death", "flushes", "force", "ordering", "listeners"]].concat();
    parts.sort_unstable();
    passes(tree.exec().arg(calls).env("NEARWIRE_LANES", "tcp"), &parts);
}

#[test]
fn gpu_memory_is_staged() {
    let (Some(calls), tree) = (calls(), Tree::new()) else { return };
    let mut command = Command::new("env");
    if env::var_os("TEST_ON_GPU").is_none() {
        command.arg(source("scripts/with-cuda")).arg("stand-in");
    }
    passes(command.arg(tree.path("bin/nearwire")).arg("exec").arg(calls), &["gpu", "gpu-faults"]);
}

#[test]
fn libucp_exports_the_functions_of_the_headers_and_needs_only_libc() {
    let (Some(ucx), tree) = (ucx(), Tree::new()) else { return };
    let exported = |library: PathBuf| {
        let listed = finish(bare("nm").args(["-D", "--defined-only", "-j"]).arg(library));
        BTreeSet::from_iter(listed.stdout.lines().map(String::from))
    };
    let headers = ["ucp.h", "ucp_compat.h", "device/ucp_host.h"];
    let headers = headers
        .map(|it| fs::read_to_string(ucx.join("include/ucp/api").join(it)).unwrap())
        .concat();
    let mut public = exported(ucx.join("lib/libucp.so.0"));
    public.retain(|name| headers.contains(&format!("{name}(")));
    let mut ours = exported(tree.path("lib/nearwire/libucp.so.0"));
    ours.retain(|name| !name.trim_start_matches('P').starts_with("MPI_"));
    assert_eq!(ours, public);

    let needs = finish(bare("readelf").arg("-d").arg(tree.path("lib/nearwire/libucp.so.0"))).stdout;
    let needs = Vec::from_iter(needs.lines().filter(|line| line.contains("NEEDED")));
    assert!(!needs.is_empty(), "{needs:?}");
    assert!(
        needs.iter().all(|it| ["libc.so", "libdl.so", "libpthread.so", "ld-linux"]
            .iter()
            .any(|name| it.contains(name))),
        "{needs:?}"
    );
}

#[test]
fn ucx_perftest_runs_under_exec() {
    let (Some(ucx), tree) = (ucx(), Tree::new()) else { return };
    for test in ["tag_bw", "ucp_am_bw", "ucp_put_bw", "ucp_get"] {
        let mut command = tree.exec();
        command
            .arg(ucx.join("bin/ucx_perftest"))
            .args(["-l", "-t", test, "-s", "100000", "-n", "50", "-w", "5"]);
        let ended = finish(command.env("NEARWIRE_STATS", "1"));
        ended.assert(0, "nearwire: stats");
        assert!(ended.stdout.contains("Final:"), "{ended:#?}");
    }
}
