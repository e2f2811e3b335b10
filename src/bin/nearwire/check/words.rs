//! How rates, sizes, trials and lists of hosts are written.

use indicatif::HumanBytes;
use itertools::Itertools;
use nearwire::Mover;

use super::{host::Host, plan::Trial, trial::Path};
use crate::info;

/// A longer list is cut short.
pub const MOST_LISTED: usize = 8;

/// In bits, as links are sold.
pub fn rate(bytes_a_second: f64) -> String {
    let (number, unit) = match bytes_a_second * 8.0 / 1e6 {
        megabits @ ..1000.0 => (megabits, "Mb/s"),
        megabits => (megabits / 1000.0, "Gb/s"),
    };
    format!("{} {unit}", format!("{number:.1}").trim_end_matches(".0"))
}

pub fn bytes(count: u64) -> String {
    HumanBytes(count).to_string().replace(".00", "")
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A rail goes by the name of the receiver's port.
pub fn label(trial: &Trial, hosts: &[Host]) -> String {
    let port = trial.to.port(hosts).map_or("all rails", |port| &port.name);
    match (trial.path, trial.mover) {
        (Path::Shm, mover) => format!("shm, {mover}"),
        (Path::Tcp, _) => "tcp".into(),
        (_, Mover::Rdma) => format!("rdma, {port}"),
        (_, mover) => format!("rdma, {port}, {mover}"),
    }
}

/// Names that differ only in their last number are joined, as Slurm does: `node[01-03,07]`.
pub fn names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split = |name: &'a str| {
        let head = name.trim_end_matches(|c: char| !c.is_ascii_digit());
        let stem = head.trim_end_matches(|c: char| c.is_ascii_digit());
        // With a space it is no host's name, but a rank or a pair of ports.
        match head[stem.len()..].parse::<usize>().ok().filter(|_| !name.contains(' ')) {
            Some(number) => ((stem, head.len(), &name[head.len()..]), Some(number)),
            None => ((name, 0, ""), None),
        }
    };
    let runs = names.into_iter().map(split).sorted().dedup().chunk_by(|it| it.0);
    let runs = Vec::from_iter(runs.into_iter().map(|((stem, end, tail), run)| {
        let (numbers, width) =
            (Vec::from_iter(run.filter_map(|it| it.1)), end.saturating_sub(stem.len()));
        let pad = |part: &str| format!("{part:0>width$}");
        let list = info::list(&numbers);
        let list = list.split(',').map(|range| range.split('-').map(pad).join("-")).join(",");
        match numbers.len() {
            0 => stem.into(),
            1 => format!("{stem}{list}{tail}"),
            _ => format!("{stem}[{list}]{tail}"),
        }
    }));
    let more = runs.len().checked_sub(MOST_LISTED).filter(|&more| more > 0);
    let more = more.map(|more| format!("and {more} more"));
    runs.into_iter().take(MOST_LISTED).chain(more).join(", ")
}
