//! The command and its libraries, as `make install` lays them out.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::launch::{bare, finish};

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub struct Tree(TempDir);

impl Tree {
    pub fn without_libraries() -> Self {
        // Everything must survive a path that a shell, or the dynamic loader, would split.
        let tree = Self(TempDir::with_prefix_in("a tree ", env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir(tree.path("bin")).unwrap();
        fs::hard_link(env!("CARGO_BIN_EXE_nearwire"), tree.path("bin/nearwire")).unwrap();
        tree
    }

    pub fn new() -> Self {
        let tree = Self::without_libraries();
        let built = Path::new(env!("CARGO_BIN_EXE_nearwire")).with_file_name("examples");
        fs::create_dir_all(tree.path("lib/libfabric")).unwrap();
        for name in ["lib/libfabric/libnearwire-fi.so", "lib/libnearwire.so.0"] {
            fs::hard_link(built.join("libnearwire_c.so"), tree.path(name))
                .expect("the library is built by `cargo test`, or with `--example nearwire-c`");
        }
        finish(bare(source("scripts/build-libucp")).arg(tree.path("lib/nearwire"))).assert(0, "");
        tree
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn info(&self) -> String {
        let ended = finish(bare(self.path("bin/nearwire")).arg("info"));
        ended.assert(0, "");
        ended.stdout
    }

    /// The program and its arguments are to follow.
    pub fn exec(&self) -> Command {
        let mut command = bare(self.path("bin/nearwire"));
        command.arg("exec");
        command
    }

    /// The compiler's arguments come after the sources, as libraries must.
    pub fn compile(&self, compiler: &Command, sources: &[PathBuf]) -> PathBuf {
        let (mut command, program) = (bare(compiler.get_program()), self.path("program"));
        command.envs(["OMPI_CC", "OSHMEM_CC", "MPICH_CC"].map(|it| (it, "cc")));
        command.envs(["OMPI_FC", "MPICH_FC"].map(|it| (it, "gfortran")));
        command.args(["-O1", "-pthread", "-o"]).arg(&program);
        finish(command.args(sources).args(compiler.get_args())).assert(0, "");
        program
    }
}
