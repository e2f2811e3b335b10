//! What `/proc` says about the processes around this one.

use std::{fs, iter};

/// The parent, its parent, and so on.
pub(super) fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |process: &str| status(process, 1)?.parse().ok().filter(|&pid: &u32| pid != 0);
    iter::successors(parent("self"), move |pid| parent(&pid.to_string()))
}

/// The nearest that is one of these programs.
pub(super) fn ancestor(programs: &[&str]) -> Option<u32> {
    ancestors().find(|pid| {
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| programs.contains(&program(&name)))
    })
}

fn program(name: &str) -> &str {
    name.split(['.', '\n']).next().unwrap_or_default()
}

/// How many children of a process still run, if the kernel will say.
pub(super) fn running_children(pid: u32) -> Option<usize> {
    let mut count = 0;
    for thread in fs::read_dir(format!("/proc/{pid}/task")).ok()? {
        let children = fs::read_to_string(thread.ok()?.path().join("children")).ok()?;
        let runs = |child: &&str| status(child, 0).is_some_and(|state| state != "Z");
        count += children.split_whitespace().filter(runs).count();
    }
    Some(count)
}

/// A field of `stat`, counted from the one after the name, which may hold anything.
fn status(process: &str, field: usize) -> Option<String> {
    let stat = fs::read(format!("/proc/{process}/stat")).ok()?;
    Some(String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(field)?.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_launcher_is_known_with_or_without_debians_suffix() {
        assert_eq!(["mpirun\n", "mpirun.openmpi\n"].map(super::program), ["mpirun"; 2]);
    }
}
