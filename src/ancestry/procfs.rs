//! What `/proc` says about the processes around this one.

use std::{fs, iter};

/// The parent, its parent, and so on.
pub(crate) fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |process: &str| status(process, 1)?.parse().ok().filter(|&pid: &u32| pid != 0);
    iter::successors(parent("self"), move |pid| parent(&pid.to_string()))
}

/// The first 15 bytes of its program's name.
pub(super) fn name(pid: u32) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().into())
}

pub(super) fn first_argument(pid: u32) -> Option<String> {
    words(pid, "cmdline")?.into_iter().nth(1)
}

/// Whether it was started with this variable. The kernel tells only of this user's processes.
pub(crate) fn was_given(pid: u32, variable: &str) -> bool {
    let is_it = |word: &String| word.split_once('=').is_some_and(|(name, _)| name == variable);
    words(pid, "environ").is_some_and(|words| words.iter().any(is_it))
}

/// How many children of a process still run, if the kernel will say.
pub(crate) fn running_children(pid: u32) -> Option<usize> {
    let mut count = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task")).ok()? {
        let children = fs::read_to_string(thread.ok()?.path().join("children")).ok()?;
        let runs = |child: &&str| status(child, 0).is_some_and(|state| state != "Z");
        count += children.split_whitespace().filter(runs).count();
    }
    Some(count)
}

fn words(pid: u32, file: &str) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).split('\0').map(Into::into).collect())
}

/// A field of `stat`, counted from the one after the name, which may hold anything.
fn status(process: &str, field: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(field)?.into())
}
