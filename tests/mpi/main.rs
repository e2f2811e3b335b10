//! The libfabric provider under real Open MPI and MPICH, and under a program that calls libfabric.
//!
//! `MPIRUN` is the full path of Open MPI's launcher, and `MPIEXEC` that of MPICH's. `make test` sets
//! them. Each job is started by the line that `nearwire info` prints for an installed tree.
#![cfg(all(feature = "capi", feature = "cli", feature = "libfabric"))]

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code)]
#[path = "../launchers/launch.rs"]
mod launch;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use common::skip;
use launch::{Ended, bare, finish, installed};
use tempfile::TempDir;

const PARTS: [&str; 11] = [
    "cancellation",
    "collectives",
    "flood",
    "probes",
    "sizes",
    "synchronous",
    "threads",
    "truncation",
    "types",
    "wildcards",
    "windows",
];

/// The command and the provider, as `make install` lays them out.
struct Tree(TempDir);

impl Tree {
    fn without_provider() -> Self {
        // The printed lines must survive a path that a shell would split.
        let tree = Self(TempDir::with_prefix_in("a tree ", env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir(tree.path("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_nearwire"), tree.path("bin/nearwire")).unwrap();
        tree
    }

    fn new() -> Self {
        let tree = Self::without_provider();
        let built = Path::new(env!("CARGO_BIN_EXE_nearwire")).with_file_name("examples");
        fs::create_dir_all(tree.path("lib/libfabric")).unwrap();
        fs::hard_link(built.join("libnearwire_c.so"), tree.path("lib/libfabric/libnearwire-fi.so"))
            .expect("the provider is built by `cargo test`, or with `--example nearwire-c`");
        tree
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn info(&self) -> String {
        let ended = finish(bare(self.path("bin/nearwire")).arg("info"));
        ended.assert(0, "");
        ended.stdout
    }

    fn compile(&self, compiler: &mut Command, source: &str) -> PathBuf {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mpi").join(source);
        let program = self.path("program");
        // Libraries that the caller has named must come after the source.
        let libraries = Vec::from_iter(compiler.get_args().map(ToOwned::to_owned));
        let mut command = bare(compiler.get_program());
        command.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]).args(["-O1", "-pthread", "-o"]);
        finish(command.args([&program, &source]).args(libraries)).assert(0, "");
        program
    }
}

/// An MPI library, and `program.c` built with it.
struct Mpi {
    tree: Tree,
    launcher: PathBuf,
    /// How `nearwire info` spells the launcher.
    word: &'static str,
    /// Open MPI 4's atomics over libfabric crash, so its windows go as messages.
    is_open_mpi_4: bool,
}

impl Mpi {
    fn open_mpi() -> Option<Self> {
        let launcher = installed("MPIRUN")?;
        let name = launcher.file_name()?.to_str()?.replace("mpirun", "mpicc");
        Self::new(launcher.with_file_name(name), launcher, "mpirun")
    }

    fn mpich() -> Option<Self> {
        let launcher = installed("MPIEXEC")?;
        let device = bare(launcher.with_file_name("mpichversion")).output().ok();
        if !device.is_some_and(|it| String::from_utf8_lossy(&it.stdout).contains("ofi")) {
            skip("this MPICH was built without libfabric; conda-forge's has it");
            return None;
        }
        Self::new(installed("MPICH_MPICC")?, launcher, "mpiexec")
    }

    fn new(compiler: PathBuf, launcher: PathBuf, word: &'static str) -> Option<Self> {
        let tree = Tree::new();
        let rpath = format!("-Wl,-rpath,{}", compiler.with_file_name("../lib").display());
        tree.compile(Command::new(compiler).arg(rpath), "program.c");
        let version = finish(bare(&launcher).arg("--version")).stdout;
        let is_open_mpi_4 = word == "mpirun" && version.contains(") 4.");
        Some(Self { tree, launcher, word, is_open_mpi_4 })
    }

    fn run(&self, ranks: usize, parts: &[&str], settings: &[(&str, &str)]) -> Ended {
        let info = self.tree.info();
        let line = info.lines().find_map(|line| line.trim().strip_prefix(self.word)).expect(&info);
        let line = line.replace("^ucx", if self.is_open_mpi_4 { "pt2pt" } else { "^ucx" });
        let script = format!("exec \"$0\" {}", line.replace("-n 2 ./program", "\"$@\""));
        let mut shell = bare("sh");
        shell.args(["-c", &script]).arg(&self.launcher).args(["-n", &ranks.to_string()]);
        shell.arg(self.tree.path("program")).args(parts).envs(settings.iter().copied());
        finish(shell.envs([
            ("NEARWIRE_STATS", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_plm_rsh_agent", "false"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("PRTE_MCA_plm_ssh_agent", "false"),
            ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
        ]))
    }

    /// Every part passes, and nearwire's own counters show that it carried them.
    fn passes(&self, ranks: usize) {
        // `pt2pt` refuses threads.
        let parts =
            Vec::from_iter(PARTS.into_iter().filter(|&it| !self.is_open_mpi_4 || it != "threads"));
        let ended = self.run(ranks, &parts, &[]);
        ended.assert(0, "");
        assert_eq!(ended.reports(), parts, "{ended:#?}");
        assert!(!ended.stderr.contains("nearwire: warning") || !common::system::may_use_cma());
        // Each rank gets 4 MB in the flood alone, and writes and reads a window of 1 MiB.
        assert!(counted(&ended, "received:") > ranks * 7_000_000, "{ended:#?}");
        if self.is_open_mpi_4 {
            return skip("threads, and windows that use RMA, need Open MPI 5; the rest has run");
        }
        assert!(counted(&ended, "accessed its windows:") > ranks * (2 << 20), "{ended:#?}");
    }
}

/// The bytes in all the lines of `NEARWIRE_STATS` that have this heading.
fn counted(ended: &Ended, heading: &str) -> usize {
    let lists = ended.stderr.lines().filter_map(|line| Some(line.split_once(heading)?.1));
    let items = lists.flat_map(|list| list.split(',')).filter(|item| !item.contains("help"));
    let bytes =
        |item: &str| item.trim_end_matches([')', 'B', ' ']).rsplit(['(', ' ']).next()?.parse().ok();
    items.filter_map(|item| -> Option<usize> { bytes(item) }).sum()
}

#[test]
fn open_mpi_runs_over_the_provider() {
    let Some(mpi) = Mpi::open_mpi() else { return };
    mpi.passes(2);
    mpi.passes(5);
    // With one thread the provider takes no lock.
    let ended = mpi.run(2, &["sizes", "windows"], &[("NEARWIRE_MOVERS", "ring")]);
    ended.assert(0, "received: eager");
    assert!(ended.reports() == ["sizes", "windows"] && !ended.stderr.contains("cma"), "{ended:#?}");
}

#[test]
fn mpich_runs_over_the_provider() {
    let Some(mpi) = Mpi::mpich() else { return };
    mpi.passes(2);
    mpi.passes(5);
}

/// Builds `fabric.c`, and gives a way to run it with some arguments and settings.
fn fabric() -> impl Fn(&[&str], &[(&str, &str)]) -> Ended {
    let tree = Tree::new();
    let program = tree.compile(Command::new("cc").arg("-lfabric"), "fabric.c");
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
    let info = Tree::without_provider().info();
    assert!(info.contains("make install") && !info.contains("mpirun"), "{info}");
}
