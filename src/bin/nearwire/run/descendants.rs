//! The ranks and all that they have started, such as the programs inside shell wrappers.
//!
//! They stay in the launcher's process group, so that the terminal treats a job as one command.

use std::{collections::HashMap, fs, io};

use itertools::Itertools;
use rustix::process::{Pid, getpid, set_child_subreaper};

/// From now on, a process whose parent has ended becomes this one's child. Returns the children
/// from before an `exec`, such as a shell's `tee`.
pub fn adopt() -> io::Result<Vec<Pid>> {
    set_child_subreaper(Some(getpid()))?;
    Ok(children_by_parent().remove(&getpid()).unwrap_or_default())
}

/// Those that still run, without the `inherited` children.
pub fn members(inherited: &[Pid]) -> Vec<Pid> {
    let (mut children, mut members, mut parents) = (children_by_parent(), vec![], vec![getpid()]);
    while let Some(parent) = parents.pop() {
        let mut found = children.remove(&parent).unwrap_or_default();
        found.retain(|child| !inherited.contains(child));
        parents.extend(&found);
        members.extend(found);
    }
    members
}

fn children_by_parent() -> HashMap<Pid, Vec<Pid>> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    // The numbers in another namespace's /proc would name other processes.
    if fs::read_link("/proc/self").ok().and_then(|own| pid(own.to_str()?)) != Some(getpid()) {
        return HashMap::new();
    }
    let link = |entry: fs::DirEntry| {
        let child = pid(entry.file_name().to_str()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The name before these fields may hold anything.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|&state| state != "Z")?;
        Some((pid(fields.next()?)?, child))
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(link).into_group_map()
}
