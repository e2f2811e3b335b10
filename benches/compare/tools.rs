//! Finds or builds the programs that nearwire is compared with.

use std::{
    env, fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};

use crate::process::command;

const UCX_PACKAGE: &str = "ucx=1.22";

/// Environment variables.
pub type Settings = &'static [(&'static str, &'static str)];

pub const UCX_SETTINGS: [(&str, Settings); 3] = [
    ("UCX default", &[("UCX_TLS", "sm,self")]),
    ("UCX posix", &[("UCX_TLS", "posix,self")]),
    ("UCX eager", &[("UCX_TLS", "sm,self"), ("UCX_RNDV_THRESH", "inf")]),
];

/// `target/bench`, which holds results and the programs that are built for them.
pub fn output_directory() -> Result<PathBuf> {
    let out = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("bench");
    fs::create_dir_all(&out)?;
    Ok(out)
}

pub fn ucx_perftest(out: &Path) -> Option<PathBuf> {
    if let Some(path) = env::var_os("UCX_PERFTEST").filter(|path| !path.is_empty()) {
        return Some(path.into());
    }
    let prefix = out.join("ucx-env");
    let path = prefix.join("bin/ucx_perftest");
    if !path.exists() {
        eprintln!("Installing {UCX_PACKAGE} in {}", prefix.display());
        let mut install = Command::new("micromamba");
        install.args(["create", "-q", "-y", "-c", "conda-forge", UCX_PACKAGE, "-p"]).arg(&prefix);
        if let Err(error) = run(&mut install) {
            eprintln!(
                "Skipping UCX: {error:#}.\nTo compare with it, put micromamba on the PATH, or set \
                 UCX_PERFTEST to the ucx_perftest of conda-forge's {UCX_PACKAGE}."
            );
            return None;
        }
    }
    Some(path)
}

/// Builds `limits.c` for this very CPU.
pub fn limits(out: &Path) -> Option<PathBuf> {
    let path = out.join("limits");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/limits.c");
    let built = run(Command::new("cc").args(["-O2", "-march=native", source, "-o"]).arg(&path));
    built.inspect_err(|error| eprintln!("Skipping the bare machine: {error:#}")).ok().map(|()| path)
}

/// Builds `tags.c` against the C library that `make library` last built.
pub fn tags_on_nearwire(out: &Path) -> Result<PathBuf> {
    let library =
        Path::new(env!("CARGO_BIN_EXE_nearwire")).with_file_name("examples/libnearwire_c.so");
    ensure!(library.exists(), "run `make library` first");
    // The loader looks for it by its soname.
    let link = out.join("libnearwire.so.0");
    _ = fs::remove_file(&link);
    symlink(library, &link)?;
    let include = Path::new(env!("CARGO_MANIFEST_DIR")).join("include");
    tags(out.join("tags-nearwire"), &include, out, &["-l:libnearwire.so.0"])
}

/// Builds `tags.c` against the UCX that [`ucx_perftest`] belongs to.
pub fn tags_on_ucx(out: &Path) -> Option<PathBuf> {
    let perftest = ucx_perftest(out)?;
    let build = || {
        let perftest = perftest.canonicalize().context("cannot find UCX_PERFTEST")?;
        let prefix = perftest.ancestors().nth(2).context("UCX_PERFTEST is not in a bin/")?;
        let flags = ["-DUCX", "-lucp"];
        tags(out.join("tags-ucx"), &prefix.join("include"), &prefix.join("lib"), &flags)
            .with_context(|| format!("cannot build against the UCX in {}", prefix.display()))
    };
    build().inspect_err(|error| eprintln!("Skipping UCX: {error:#}")).ok()
}

/// It is not built for this very CPU, whose instructions valgrind may not know.
fn tags(program: PathBuf, include: &Path, lib: &Path, flags: &[&str]) -> Result<PathBuf> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/tags.c");
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-g", source, "-o"]).arg(&program).arg("-I").arg(include);
    // The older tag keeps LD_LIBRARY_PATH from choosing another build of the library.
    compile.arg("-L").arg(lib).arg(format!("-Wl,--disable-new-dtags,-rpath,{}", lib.display()));
    run(compile.args(flags)).map(|()| program)
}

/// Open MPI's launcher, and a program for it.
#[derive(Clone)]
pub struct OpenMpi {
    mpirun: PathBuf,
    program: PathBuf,
}

impl OpenMpi {
    /// Starts the program, after the words of `wrapper`. Its arguments may follow. Its ranks pin themselves.
    pub fn launcher(&self, ranks: usize, options: &str, wrapper: &[&str]) -> Command {
        let mut launcher = command(&self.mpirun);
        let job = format!("--allow-run-as-root -n {ranks} --host localhost:{ranks} --bind-to none");
        launcher.args(job.split(' ')).args(options.split_whitespace());
        launcher.args(wrapper).arg(&self.program);
        // It looks for ssh even on one machine.
        launcher.env("PRTE_MCA_plm_ssh_agent", "false");
        launcher
    }
}

/// Builds these files of `benches` with the compiler beside `$MPIRUN`.
pub fn open_mpi(out: &Path, name: &str, sources: &[&str]) -> Option<OpenMpi> {
    let build = || {
        let mpirun = env::var_os("MPIRUN").filter(|path| !path.is_empty());
        let mpirun = PathBuf::from(mpirun.context("MPIRUN is not set, as `make bench` would")?);
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches");
        let program = out.join(name);
        let mut compile = Command::new(mpirun.with_file_name("mpicc"));
        compile.env("OMPI_CC", "cc").args(["-O3", "-march=native", "-o"]).arg(&program);
        compile.args(sources.iter().map(|source| folder.join(source)));
        run(&mut compile).map(|()| OpenMpi { mpirun, program })
    };
    build().inspect_err(|error: &anyhow::Error| eprintln!("Skipping MPI: {error:#}")).ok()
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().to_string_lossy().into_owned();
    // Stdout is for the tables.
    let status =
        command.stdout(io::stderr()).status().with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} failed ({status})");
    Ok(())
}
