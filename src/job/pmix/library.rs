//! Finds libpmix. The launcher's own copy is best, and is often on no library path.
#![allow(unsafe_code)]

use std::{
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::{
    Error, Result,
    ancestry::{procfs::ancestors, variable},
};

/// PMIx 2 and all later versions.
const NAME: &str = "libpmix.so.2";
/// Where launchers say that they are installed.
const HINTS: [(&str, &str); 4] = [
    ("OMPI_LIBDIR_LOC", ""),
    ("PMIX_INSTALL_PREFIX", "lib"),
    ("PMIX_PREFIX", "lib"),
    ("OPAL_PREFIX", "lib"),
];

/// It is never unloaded, since it may leave a thread running.
pub(super) fn load() -> Result<&'static Library> {
    // An MPI library in this process may have loaded one, and a second copy would be a second client.
    let in_use =
        mapped_by("self").or_else(|| ancestors().find_map(|it| mapped_by(&it.to_string())));
    let hinted = HINTS.iter().filter_map(|(name, dir)| {
        Some(Path::new(&variable(name)?).join(dir).join(NAME)).filter(|path| path.exists())
    });
    let mut failures = Vec::new();
    for path in in_use.into_iter().chain(hinted).chain([NAME.into()]) {
        // SAFETY: libpmix's initialisers ask nothing of the caller. Its plug-ins need it global.
        match unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(error) => failures.push(error.to_string()),
        }
    }
    Err(Error::Job(format!(
        "a PMIx launcher started this process, but its library cannot be loaded ({}); add the \
         directory of {NAME} to LD_LIBRARY_PATH",
        failures.join("; ")
    )))
}

/// The kernel shows only the maps of this user's processes.
fn mapped_by(process: &str) -> Option<PathBuf> {
    let maps = fs::read(format!("/proc/{process}/maps")).ok()?;
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let start = line.iter().position(|&byte| byte == b'/')?;
        let path = Path::new(OsStr::from_bytes(&line[start..]));
        path.file_name()?.as_bytes().starts_with(NAME.as_bytes()).then(|| path.into())
    })
}
