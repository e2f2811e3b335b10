//! What the machine lacks for a mover.

use std::net::IpAddr;

use crate::{
    config::Config,
    error::Result,
    mover::Mover,
    rdma,
    shm::{cma, xpmem},
    transport::tcp::Interfaces,
};

impl Config {
    /// The addresses at which a worker would have its peers call it over TCP, the best first.
    pub fn tcp_addresses(&self) -> Result<Vec<IpAddr>> {
        let find = || Interfaces::find(&self.interfaces).map(|it| it.offered);
        if self.lanes.tcp { find() } else { Ok(Vec::new()) }
    }

    /// Why `mover` cannot work between the processes of this machine, and how to get it.
    ///
    /// `None` if nothing is known to stand in its way. A particular peer may still deny it.
    pub fn obstacle(&self, mover: Mover) -> Option<String> {
        let has_rail = || rdma::ports(self).is_ok_and(|it| it.iter().any(|it| it.unused.is_none()));
        match mover {
            Mover::Cma => cma::probe().err(),
            Mover::Xpmem => xpmem::probe().err(),
            Mover::Rdma if !has_rail() => {
                Some("there is no rail; `nearwire info` says why, under Rails".into())
            }
            Mover::Ring | Mover::Mapped | Mover::Rdma => None,
        }
    }
}
