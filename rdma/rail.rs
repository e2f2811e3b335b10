//! How a rail is named to a peer, and which rails of two workers go together.

use std::net::{IpAddr, Ipv6Addr};

use itertools::Itertools;

use crate::codec::take;

pub(crate) const MOST_RAILS: usize = 16;
/// The pairs of GIDs that two ports try.
const MOST_CHOICES: usize = 4;

/// The GIDs that one rail may offer. An address must fit in a datagram.
#[cfg(any(feature = "rdma", test))]
pub(crate) const fn most_gids(rails: usize) -> usize {
    if rails <= MOST_RAILS / 2 { 4 } else { 2 }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gid {
    pub(crate) address: Ipv6Addr,
    /// How many leading bits name its subnet.
    pub(crate) prefix: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{}", Vec::from_iter(gids.iter().map(|gid| gid.ip().to_string())).join("/"))]
pub(crate) struct RailAddress {
    /// At least one. On RoCE these are IP addresses.
    pub(crate) gids: Vec<Gid>,
    /// Zero on RoCE.
    pub(crate) lid: u16,
    /// The number of the UD queue pair that receives connection requests.
    pub(crate) datagrams: u32,
    /// The longest packet is 128 bytes times two to this power.
    pub(crate) mtu: u8,
    /// The reads that a queue pair may have outstanding, either way. At least one.
    pub(crate) reads: u8,
    /// How many of its worker's rails are nearer to that worker, plus [`SLOW`](Self::SLOW) if it is that.
    pub(crate) farness: u8,
    /// Packets must have a GRH, even within an InfiniBand subnet.
    pub(crate) global: bool,
}

/// A rail of ours, and the peer's rail that it talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) rail: u8,
    pub(crate) their_rail: u8,
    pub(crate) from: Ipv6Addr,
    pub(crate) to: Ipv6Addr,
    pub(crate) lid: u16,
    pub(crate) datagrams: u32,
    pub(crate) mtu: u8,
    pub(crate) reads: u8,
    pub(crate) global: bool,
}

/// How well two GIDs go together, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Subnet,
    Routed,
    /// Every Ethernet port has such an address, so it says nothing of the wiring.
    LinkLocal,
}

impl Gid {
    pub(crate) fn ip(self) -> IpAddr {
        self.address.to_canonical()
    }

    pub(crate) fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    fn fit(self, other: Self, infiniband: bool) -> Option<Fit> {
        let common = (self.address.to_bits() ^ other.address.to_bits()).leading_zeros();
        let near = common >= self.prefix.max(other.prefix).into();
        let local = [self, other].map(|gid| gid.is_link_local() && !infiniband);
        match local {
            _ if self.ip().is_ipv4() != other.ip().is_ipv4() => None,
            [true, true] => Some(Fit::LinkLocal),
            [false, false] => Some(if near { Fit::Subnet } else { Fit::Routed }),
            _ => None,
        }
    }
}

impl RailAddress {
    /// The `farness` that marks a brief address, whose one rail is only for requesting the full
    /// one.
    pub(crate) const BRIEF: u8 = u8::MAX;

    /// Added to the `farness` of a rail that is far slower than another of its worker's.
    pub(crate) const SLOW: u8 = 0x40;

    /// The pairs that fit best, in the order of the two lists.
    fn best_gids(&self, other: &Self) -> Vec<(Fit, Gid, Gid)> {
        let infiniband = self.lid != 0;
        let pairs = self.gids.iter().cartesian_product(&other.gids);
        let pairs = pairs.filter(|_| infiniband == (other.lid != 0));
        pairs.filter_map(|(&a, &b)| Some((a.fit(b, infiniband)?, a, b))).min_set_by_key(|it| it.0)
    }

    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.lid.to_le_bytes());
        bytes.extend(self.datagrams.to_le_bytes());
        bytes.extend([self.mtu, self.reads, self.farness, self.global.into()]);
        bytes.push(self.gids.len() as u8);
        for gid in &self.gids {
            bytes.extend(gid.address.octets());
            bytes.push(gid.prefix);
        }
    }

    /// Takes one from the front of `bytes`.
    pub(crate) fn read(bytes: &mut &[u8]) -> Option<Self> {
        let (lid, datagrams) = (u16::from_le_bytes(take(bytes)?), u32::from_le_bytes(take(bytes)?));
        let [mtu @ 1..=5, reads @ 1..=u8::MAX, farness, global @ 0..=1, count @ 1..=4] =
            take(bytes)?
        else {
            return None;
        };
        let gid = |_| {
            let (address, [prefix]) = (take::<16>(bytes)?.into(), take(bytes)?);
            Some(Gid { address, prefix })
        };
        let gids = (0..count).map(gid).collect::<Option<_>>()?;
        Some(Self { gids, lid, datagrams, mtu, reads, farness, global: global != 0 })
    }
}

/// Pairs two workers' rails one to one, nearest first. Both get the same pairs in the same order,
/// provided that they disagree on who `leads`.
///
/// Rails that share a subnet go together, and otherwise those in the same place in their lists.
/// Nearness has no say in that: separate InfiniBand fabrics often have one subnet prefix.
pub(crate) fn pair(ours: &[RailAddress], theirs: &[RailAddress], leads: bool) -> Vec<Path> {
    let (first, second) = if leads { (ours, theirs) } else { (theirs, ours) };
    let places = (0..first.len()).flat_map(|a| (0..second.len()).map(move |b| (a, b)));
    let mut choices: Vec<_> = places
        .filter_map(|(a, b)| Some((a, b, *first[a].best_gids(&second[b]).first()?)))
        .collect();
    choices.sort_by_key(|&(a, b, (fit, ..))| (fit, a.abs_diff(b)));
    let mut chosen = Vec::new();
    for choice @ (a, b, _) in choices {
        if chosen.iter().all(|&(other_a, other_b, _)| a != other_a && b != other_b) {
            chosen.push(choice);
        }
    }
    let farness = |a: usize, b: usize| u32::from(first[a].farness) + u32::from(second[b].farness);
    chosen.sort_by_key(|&(a, b, (fit, ..))| {
        let is_slow = farness(a, b) >= RailAddress::SLOW.into();
        (fit == Fit::LinkLocal, is_slow, fit, farness(a, b), a)
    });

    let path = |(a, b, (fit, gid_a, gid_b)): (usize, usize, (Fit, Gid, Gid))| {
        let (rail, from, their_rail, to) =
            if leads { (a, gid_a, b, gid_b) } else { (b, gid_b, a, gid_a) };
        let (own, other) = (&ours[rail], &theirs[their_rail]);
        Path {
            rail: rail as u8,
            their_rail: their_rail as u8,
            from: from.address,
            to: to.address,
            lid: other.lid,
            datagrams: other.datagrams,
            mtu: own.mtu.min(other.mtu),
            reads: own.reads.min(other.reads),
            global: own.lid == 0 || own.global || other.global || fit != Fit::Subnet,
        }
    };
    chosen.into_iter().map(path).collect()
}

/// The same path with each pair of GIDs that fits as well as its first. Both ends get them in the same order.
pub(crate) fn choices(
    path: Path,
    ours: &[RailAddress],
    theirs: &[RailAddress],
    leads: bool,
) -> Vec<Path> {
    let (own, other) = (&ours[usize::from(path.rail)], &theirs[usize::from(path.their_rail)]);
    let pairs = if leads { own.best_gids(other) } else { other.best_gids(own) };
    let with = |(_, a, b): (Fit, Gid, Gid)| {
        let (from, to) = if leads { (a, b) } else { (b, a) };
        Path { from: from.address, to: to.address, ..path }
    };
    pairs.into_iter().take(MOST_CHOICES).map(with).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roce(addresses: &str, farness: u8) -> RailAddress {
        let gid = |text: &str| match text.parse().unwrap() {
            IpAddr::V4(address) => Gid { address: address.to_ipv6_mapped(), prefix: 120 },
            IpAddr::V6(address) => Gid { address, prefix: 64 },
        };
        let gids = addresses.split(' ').map(gid).collect();
        RailAddress { gids, lid: 0, datagrams: 9, mtu: 5, reads: 16, farness, global: false }
    }

    /// Also checks that the other end agrees.
    fn paired(ours: &[RailAddress], theirs: &[RailAddress]) -> Vec<String> {
        let (there, back) = (pair(ours, theirs, true), pair(theirs, ours, false));
        let ends = |path: &Path| (path.rail, path.from, path.their_rail, path.to);
        let reversed = |path: &Path| (path.their_rail, path.to, path.rail, path.from);
        assert!(there.iter().map(ends).eq(back.iter().map(reversed)));
        there.iter().map(|p| format!("{} {}", p.from.to_canonical(), p.to.to_canonical())).collect()
    }

    #[test]
    fn gids_are_chosen_by_subnet_wherever_they_stand_in_their_tables() {
        let ours = [roce("10.9.0.1 10.1.0.1 fe80::1", 0), roce("10.2.0.1 fe80::2", 0)];
        let theirs = [roce("10.2.0.2 fe80::3", 0), roce("fd00::4 10.1.0.2 fe80::4", 0)];
        assert_eq!(paired(&ours, &theirs), ["10.1.0.1 10.1.0.2", "10.2.0.1 10.2.0.2"]);
    }

    #[test]
    fn rails_of_one_subnet_pair_in_list_order_and_are_used_nearest_first() {
        let ours = [roce("10.0.0.1", 2), roce("10.0.0.2", 0), roce("10.0.0.3", 0)];
        let theirs = [roce("10.0.0.4", 0), roce("10.0.0.5", 1)];
        assert_eq!(paired(&ours, &theirs), ["10.0.0.2 10.0.0.5", "10.0.0.1 10.0.0.4"]);
    }

    #[test]
    fn a_slow_rail_comes_last_even_if_it_alone_needs_no_router() {
        let ours = [roce("10.0.0.1", RailAddress::SLOW + 1), roce("10.1.0.1", 0)];
        let theirs = [roce("10.0.0.2", 0), roce("10.2.0.2", 1)];
        assert_eq!(paired(&ours, &theirs), ["10.1.0.1 10.2.0.2", "10.0.0.1 10.0.0.2"]);
    }

    #[test]
    fn both_ends_have_the_same_choices_of_gids() {
        let ours = [roce("10.1.0.1 10.2.0.1 10.3.0.1", 0)];
        let theirs = [roce("10.2.0.2 10.1.0.2", 0)];
        let there = choices(pair(&ours, &theirs, true)[0], &ours, &theirs, true);
        let back = choices(pair(&theirs, &ours, false)[0], &theirs, &ours, false);
        assert_eq!((there.len(), there[0]), (2, pair(&ours, &theirs, true)[0]));
        assert!(there.iter().map(|it| (it.from, it.to)).eq(back.iter().map(|it| (it.to, it.from))));
    }

    #[test]
    fn rails_that_cannot_talk_are_not_paired() {
        let infiniband = RailAddress { lid: 7, ..roce("fe80::1", 0) };
        assert!(paired(std::slice::from_ref(&infiniband), &[roce("fe80::2", 0)]).is_empty());
        assert!(paired(&[roce("10.0.0.1", 0)], &[roce("fd00::1", 0)]).is_empty());
        let other = RailAddress { mtu: 4, reads: 4, ..infiniband.clone() };
        let path = pair(&[infiniband], &[other], true)[0];
        assert_eq!((path.lid, path.global, path.mtu, path.reads), (7, false, 4, 4));
    }
}
