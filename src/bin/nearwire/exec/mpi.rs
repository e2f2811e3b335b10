//! Finds out what a program's MPI library was built for.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    os::unix::process::parent_id,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use elf::{ElfStream, endian::AnyEndian};

/// The launchers' own processes, each with the name of the library that comes with it.
const LAUNCHERS: [(&str, &str); 4] = [
    ("prterun", "libmpi.so.40"),
    ("prted", "libmpi.so.40"),
    ("prte", "libmpi.so.40"),
    ("hydra_pmi_proxy", "libmpi.so.12"),
];

/// False if that cannot be told, as of a library that keeps its transports in plug-ins.
pub fn is_built_for_ucx(program: &OsStr) -> bool {
    linked_by(program).or_else(beside_launcher).and_then(|library| calls_ucp(&library))
        == Some(true)
}

fn linked_by(program: &OsStr) -> Option<PathBuf> {
    let on_path = || {
        env::split_paths(&env::var_os("PATH")?).map(|it| it.join(program)).find(|it| it.is_file())
    };
    let program =
        if program.as_encoded_bytes().contains(&b'/') { program.into() } else { on_path()? };
    let listed = Command::new("ldd").arg("--").arg(program).stdin(Stdio::null()).output().ok()?;
    String::from_utf8_lossy(&listed.stdout).lines().find_map(|line| {
        let (name, place) = line.trim().split_once(" => ")?;
        let (path, _address) = place.rsplit_once(" (")?;
        (name.starts_with("libmpi.so") || name.starts_with("libmpich.so")).then(|| path.into())
    })
}

/// For an interpreter or a script, which loads the library later.
fn beside_launcher() -> Option<PathBuf> {
    let parent = fs::read_link(format!("/proc/{}/exe", parent_id())).ok()?;
    let (_, library) = LAUNCHERS.iter().find(|(name, _)| parent.ends_with(name))?;
    Some(parent.with_file_name("../lib").join(library))
}

/// That it loads libucp would prove nothing, since libfabric may.
fn calls_ucp(library: &Path) -> Option<bool> {
    let mut library = ElfStream::<AnyEndian, _>::open_stream(File::open(library).ok()?).ok()?;
    let (symbols, names) = library.dynamic_symbol_table().ok()??;
    Some(
        symbols.iter().any(|symbol| {
            names.get(symbol.st_name as usize).is_ok_and(|it| it == "ucp_tag_recv_nbx")
        }),
    )
}
