//! `nearwire exec`: becomes a program, with all set that makes it use nearwire.

mod mpi;
mod watcher;

use std::{
    env,
    ffi::{OsStr, OsString},
    os::{fd::IntoRawFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Command, ExitCode},
};

use anyhow::{Context as _, Result};
use rustix::fs::{Mode, OFlags};

use crate::{libraries, note};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  mpirun -n 4 nearwire exec ./app
  srun nearwire exec python app.py
  nearwire exec ucx_perftest -t tag_bw HOST")]
pub struct Args {
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    words: Vec<OsString>,
}

/// The variables by which Open MPI would pass over a UCX that has no Mellanox card, each with its synonyms.
const OPEN_MPI_FILTERS: [[&str; 3]; 2] = [
    ["OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_pml_ucx_tls", "OMPI_MCA_osc_ucx_tls"],
    ["OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_pml_ucx_devices", "OMPI_MCA_osc_ucx_devices"],
];

pub fn main(Args { words }: &Args) -> Result<ExitCode> {
    // Under MPI a mistyped setting would only make the library choose another transport.
    nearwire::Config::from_env()?;
    let libucp = libraries::libucp().with_context(libraries::how_to_get)?;
    let mut program = Command::new(&words[0]);
    program.args(&words[1..]).env("LD_PRELOAD", preloads(&libucp)?);

    // The user's own settings stay.
    let mut default = |name: &str, value: &OsStr| {
        if env::var_os(name).is_none() {
            program.env(name, value);
        }
    };
    for names in
        OPEN_MPI_FILTERS.iter().filter(|names| names.iter().all(|it| env::var_os(it).is_none()))
    {
        default(names[0], "any".as_ref());
    }
    // An empty list allows every component, whatever a distribution's file of defaults leaves out.
    default("OMPI_MCA_osc", "".as_ref());
    // As in Open MPI 5. In 4 it would take every window from UCX.
    default("OMPI_MCA_osc_rdma_priority", "20".as_ref());
    // MPICH would keep the traffic within a machine to itself.
    default("MPIR_CVAR_NOLOCAL", "1".as_ref());
    let is_built_for_ucx = mpi::is_built_for_ucx(&words[0]);
    // With both ways open, any other library takes the one that it has, or prefers.
    default("OMPI_MCA_pml", if is_built_for_ucx { "ucx" } else { "" }.as_ref());
    if is_built_for_ucx {
        default("MPIR_CVAR_CH4_NETMOD", "ucx".as_ref());
    }
    let is_ucx = |name| env::var_os(name).is_none_or(|it| it == "ucx");
    if is_built_for_ucx && ["OMPI_MCA_pml", "OMPI_MCA_osc"].into_iter().all(is_ucx) {
        // These would carry nothing, and libfabric's alone can take each rank a third of a second to open.
        default("OMPI_MCA_btl", "^ofi,openib,uct".as_ref());
    }
    let is_told = |name| env::var_os(name).is_some_and(|it| it == "ofi" || it == "cm");
    let may_use_libfabric =
        !is_built_for_ucx || ["OMPI_MCA_pml", "MPIR_CVAR_CH4_NETMOD"].into_iter().any(is_told);
    if let Some(provider) = libraries::provider().filter(|_| may_use_libfabric) {
        default("FI_PROVIDER", "nearwire".as_ref());
        program.env("FI_PROVIDER_PATH", after_the_users("FI_PROVIDER_PATH", &provider));
    }

    let watcher = watcher::start(&words[0], &mut program);
    let error = program.exec();
    drop(watcher);
    note(format_args!("error: cannot run {:?}: {error}", words[0]));
    // As a shell would say it.
    Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }.into())
}

fn after_the_users(list: &str, path: &Path) -> OsString {
    let theirs = env::var_os(list).filter(|it| !it.is_empty());
    Vec::from_iter(theirs.into_iter().chain([path.into()])).join(":".as_ref())
}

/// The user's come first, since a sanitizer has to.
fn preloads(folder: &Path) -> Result<OsString> {
    let mut folder = PathBuf::from(folder);
    // The loader would cut the path there, so it is given a descriptor that the program inherits.
    if folder.as_os_str().as_encoded_bytes().iter().any(|byte| b" :$".contains(byte)) {
        let open = rustix::fs::open(&folder, OFlags::PATH, Mode::empty());
        let open = open.with_context(|| format!("cannot open {}", folder.display()))?;
        folder = format!("/proc/{}/fd/{}", process::id(), open.into_raw_fd()).into();
    }
    Ok(after_the_users("LD_PRELOAD", &folder.join("libucp.so.0")))
}
