//! The libraries that were installed, or built, with this command.

use std::{env, path::PathBuf};

/// The folder of `libucp.so.0`.
pub fn libucp() -> Option<PathBuf> {
    find(["../lib/nearwire", "ucp"], "libucp.so.0")
}

/// The folder of the libfabric provider.
pub fn provider() -> Option<PathBuf> {
    find(["../lib/libfabric", "libfabric"], "libnearwire-fi.so")
}

fn find(folders: [&str; 2], file: &str) -> Option<PathBuf> {
    let command = env::current_exe().ok()?;
    let mut folders = folders.into_iter().map(|folder| command.with_file_name(folder));
    folders.find(|folder| folder.join(file).exists())?.canonicalize().ok()
}
