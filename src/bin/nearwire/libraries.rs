//! The libraries that were installed, or built, with this command.

use std::{
    env,
    path::{Path, PathBuf},
};

/// The folder of `libucp.so.0`.
pub fn libucp() -> Option<PathBuf> {
    find(["../lib/nearwire", "ucp"], "libucp.so.0")
}

/// The folder of the libfabric provider.
pub fn provider() -> Option<PathBuf> {
    find(["../lib/libfabric", "libfabric"], "libnearwire-fi.so")
}

/// For a command that came without them, as from `cargo install`.
pub fn how_to_get() -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR"));
    let quoted = |path: &Path| Some(shlex::try_quote(path.to_str()?).ok()?.into_owned());
    let prefix = env::current_exe().ok().and_then(|command| quoted(command.parent()?.parent()?));
    let folder = quoted(source).filter(|_| source.join("Makefile").exists());
    format!(
        "no libucp.so.0 came with this command; run `make install PREFIX={}` in {}",
        prefix.as_deref().unwrap_or("~/.local"),
        folder.as_deref().unwrap_or("nearwire's source"),
    )
}

fn find(folders: [&str; 2], file: &str) -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    let mut folders = folders.into_iter().map(|folder| command.with_file_name(folder));
    folders.find(|folder| folder.join(file).exists())?.canonicalize().ok()
}
