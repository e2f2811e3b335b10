//! An MPI library, and `program.c` built with it.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use crate::{
    common::{skip, system::may_use_cma},
    launch::{Ended, bare, finish, installed},
    tree::{Tree, source},
};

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

/// What lets Open MPI start any number of ranks here.
pub const LAUNCHING: [(&str, &str); 6] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_plm_rsh_agent", "false"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_plm_ssh_agent", "false"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Exec,
    /// By the line that `nearwire info` prints.
    Provider,
}

pub struct Mpi {
    pub tree: Tree,
    pub launcher: PathBuf,
    pub compiler: PathBuf,
    /// How `nearwire info` spells the launcher.
    word: &'static str,
    is_open_mpi_4: bool,
}

/// A compiler whose programs find the libraries that came with it.
pub fn wrapper(compiler: &Path) -> Command {
    let mut command = Command::new(compiler);
    command.arg(format!("-Wl,-rpath,{}", compiler.with_file_name("../lib").display()));
    command
}

impl Mpi {
    pub fn open_mpi() -> Option<Self> {
        Self::open_mpi_of(installed("MPIRUN")?)
    }

    pub fn open_mpi_of(launcher: PathBuf) -> Option<Self> {
        let name = launcher.file_name()?.to_str()?.replace("mpirun", "mpicc");
        Some(Self::new(&launcher.with_file_name(name), launcher, "mpirun"))
    }

    /// One that was built with this network module.
    pub fn mpich(module: &str) -> Option<Self> {
        let launcher = installed("MPIEXEC")?;
        let device = bare(launcher.with_file_name("mpichversion")).output().ok();
        if !device.is_some_and(|it| String::from_utf8_lossy(&it.stdout).contains(module)) {
            skip(&format!("this MPICH was built without {module}; conda-forge's has it"));
            return None;
        }
        Some(Self::new(&installed("MPICH_MPICC")?, launcher, "mpiexec"))
    }

    pub fn new(compiler: &Path, launcher: PathBuf, word: &'static str) -> Self {
        let tree = Tree::new();
        tree.compile(&wrapper(compiler), &[source("tests/mpi/program.c")]);
        let version = finish(bare(&launcher).arg("--version")).stdout;
        let is_open_mpi_4 = word == "mpirun" && version.contains(") 4.");
        Self { tree, launcher, compiler: compiler.into(), word, is_open_mpi_4 }
    }

    pub fn run(&self, way: Way, ranks: usize, parts: &[&str], settings: &[(&str, &str)]) -> Ended {
        let mut command = if way == Way::Exec { bare(&self.launcher) } else { self.printed_line() };
        command.args(["-n", &ranks.to_string()]);
        if way == Way::Exec {
            command.arg(self.tree.path("bin/nearwire")).arg("exec");
        }
        command.arg(self.tree.path("program")).args(parts).envs(settings.iter().copied());
        finish(command.env("NEARWIRE_STATS", "1").envs(LAUNCHING))
    }

    fn printed_line(&self) -> Command {
        let info = self.tree.info();
        let line = info.lines().find_map(|line| line.trim().strip_prefix(self.word)).expect(&info);
        // Open MPI 4's atomics over libfabric crash, so its windows go as messages.
        let line = line.replace("^ucx", if self.is_open_mpi_4 { "pt2pt" } else { "^ucx" });
        let script = format!("exec \"$0\" {}", line.replace("-n 2 ./program", "\"$@\""));
        let mut shell = bare("sh");
        shell.args(["-c", &script]).arg(&self.launcher);
        shell
    }

    /// Every part passes, and nearwire's own counters show that it carried them.
    pub fn passes(&self, way: Way, ranks: usize) -> Ended {
        // `pt2pt` refuses threads.
        let is_pt2pt = self.is_open_mpi_4 && way == Way::Provider;
        let parts = Vec::from_iter(PARTS.into_iter().filter(|&it| !is_pt2pt || it != "threads"));
        let ended = self.run(way, ranks, &parts, &[]);
        ended.assert(0, "");
        assert_eq!(ended.reports(), parts, "{ended:#?}");
        assert!(!ended.stderr.contains("nearwire: warning") || !may_use_cma(), "{ended:#?}");
        // Each rank gets 4 MB in the flood alone, and writes and reads a window of 1 MiB.
        assert!(counted(&ended, "received:") > ranks * 7_000_000, "{ended:#?}");
        if is_pt2pt {
            skip("threads, and windows that use RMA, need Open MPI 5; the rest has run");
            return ended;
        }
        assert!(counted(&ended, "accessed its windows:") > ranks * (2 << 20), "{ended:#?}");
        ended
    }
}

/// The bytes in all the lines of `NEARWIRE_STATS` that have this heading.
pub fn counted(ended: &Ended, heading: &str) -> usize {
    let lists = ended.stderr.lines().filter_map(|line| Some(line.split_once(heading)?.1));
    let items = lists.flat_map(|list| list.split(',')).filter(|item| !item.contains("help"));
    let bytes =
        |item: &str| item.trim_end_matches([')', 'B', ' ']).rsplit(['(', ' ']).next()?.parse().ok();
    items.filter_map(|item| -> Option<usize> { bytes(item) }).sum()
}
