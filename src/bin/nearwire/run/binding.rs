//! Which CPUs each rank gets.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use nearwire::numa::Topology;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum MapBy {
    Core,
    L3,
    Numa,
    Socket,
    None,
}

/// CPU numbers in the order given.
#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<usize>);

impl std::str::FromStr for CpuList {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let example = "list CPUs as in 0,2,8-11";
        let mut cpus = Vec::new();
        for range in text.split(',').map(str::trim).filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let number = |text: &str| text.trim().parse::<u16>().map(usize::from).ok();
            let ends = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last) = ends.with_context(|| format!("{range:?} is no CPU; {example}"))?;
            cpus.extend(first..=last);
        }
        ensure!(!cpus.is_empty(), example);
        Ok(Self(cpus))
    }
}

impl CpuList {
    /// One CPU for each rank. The kernel would let a rank leave this process's mask.
    pub fn masks(&self, allowed: &[usize]) -> Result<Vec<Vec<usize>>> {
        let mask = |cpu: &usize| {
            ensure!(
                allowed.contains(cpu),
                "--cpus: CPU {cpu} is not among those allowed, {allowed:?}"
            );
            Ok(vec![*cpu])
        };
        self.0.iter().map(mask).collect()
    }
}

/// The masks that ranks take in turn. With none, they stay unbound.
pub fn masks(
    machine: &Topology,
    allowed: &[usize],
    map_by: Option<MapBy>,
    ranks: usize,
) -> Vec<Vec<usize>> {
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    for &cpu in allowed {
        let place = machine.place_of(&[cpu]);
        let part = match map_by.unwrap_or(MapBy::Core) {
            MapBy::Core => place.core.or(Some(cpu as u32)),
            MapBy::L3 => place.l3.or(place.socket),
            MapBy::Numa => place.node,
            MapBy::Socket => place.socket,
            MapBy::None => return Vec::new(),
        };
        parts.entry(part).or_default().push(cpu);
    }
    // With more ranks than cores, only the kernel can keep every core busy.
    if map_by.is_none() && ranks > parts.len() {
        return Vec::new();
    }
    parts.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_keeps_only_its_allowed_cpus() {
        let machine = Topology::synthetic("pack:2 numa:2 l3:2 core:2 pu:2").unwrap();
        let masks =
            |map_by, ranks| format!("{:?}", masks(&machine, &[0, 1, 2, 4, 8, 16], map_by, ranks));
        assert_eq!(masks(None, 5), "[[0, 1], [2], [4], [8], [16]]");
        assert_eq!(masks(None, 6), "[]");
        assert_eq!(masks(Some(MapBy::Core), 6), masks(None, 5));
        assert_eq!(masks(Some(MapBy::L3), 2), "[[0, 1, 2], [4], [8], [16]]");
        assert_eq!(masks(Some(MapBy::Numa), 2), "[[0, 1, 2, 4], [8], [16]]");
        assert_eq!(masks(Some(MapBy::Socket), 2), "[[0, 1, 2, 4, 8], [16]]");
        assert_eq!(masks(Some(MapBy::None), 2), "[]");
    }

    #[test]
    fn a_list_keeps_its_order_and_refuses_nonsense() {
        assert_eq!(" 7, 2 - 4,2,\r\n".parse::<CpuList>().unwrap().0, [7, 2, 3, 4, 2]);
        for text in ["", "a", "3-1", "-1", "0-99999999999"] {
            assert!(text.parse::<CpuList>().unwrap_err().to_string().contains("0,2,8-11"));
        }
    }
}
