//! Which of a port's GIDs are offered to peers.

use std::net::IpAddr;

use ibverbs::GidEntry;
use if_addrs::{IfAddr, Interface};

use super::device::address_of;
use crate::{config::Config, rdma::rail::Gid};

/// The entries of a port's `table` that the settings allow, with their indexes, the preferred one first.
pub(super) fn choose(
    table: &[GidEntry],
    ethernet: bool,
    interfaces: &[Interface],
    config: &Config,
) -> Vec<(u32, Gid)> {
    let interface = |address: IpAddr| interfaces.iter().find(|it| it.ip() == address);
    let describe = |entry: &GidEntry| {
        let address = address_of(entry);
        let prefix = match interface(address.to_canonical()).filter(|_| ethernet).map(|it| &it.addr)
        {
            Some(IfAddr::V4(it)) => 96 + it.prefixlen,
            Some(IfAddr::V6(it)) => it.prefixlen,
            None if address.to_canonical().is_ipv4() => 96 + 24,
            None => 64,
        };
        (entry.gid_index, Gid { address, prefix })
    };
    let mut gids = Vec::from_iter(table.iter().map(describe));
    gids.retain(|&(index, _)| config.gid_index.is_none_or(|it| index == u32::from(it)));
    if !ethernet {
        return gids;
    }
    let place = |gid: &Gid| config.subnets.iter().position(|it| it.contains(gid.address));
    gids.retain(|(_, gid)| config.subnets.is_empty() || place(gid).is_some());
    // The table has the addresses of every network namespace, and the kernel lets us send only from our own.
    let is_ours = |gid: &Gid| interface(gid.ip()).is_some();
    if gids.iter().any(|(_, gid)| is_ours(gid)) {
        gids.retain(|(_, gid)| is_ours(gid) || gid.is_link_local());
    }
    gids.sort_by_key(|(_, gid)| (place(gid), gid.is_link_local(), gid.ip().is_ipv6()));
    gids
}
