//! Stands in for `verbs` in a build without libibverbs, where there is never a device.

use std::{io, os::fd::OwnedFd, sync::Arc};

use super::{Port, nic::Nic, registry::Registry};
use crate::config::Config;

#[derive(Debug)]
pub(crate) enum Devices {}

impl Devices {
    pub(crate) fn open(config: &Config) -> io::Result<Self> {
        survey(config).map(|_| unreachable!("the survey always fails"))
    }

    pub(crate) fn ports(&self) -> Vec<Port> {
        match *self {}
    }

    pub(crate) fn registry(&self) -> &Arc<Registry> {
        match *self {}
    }

    pub(crate) fn nic(&self) -> io::Result<(Box<dyn Nic>, Vec<OwnedFd>)> {
        match *self {}
    }
}

pub(super) fn survey(_: &Config) -> io::Result<Vec<Port>> {
    Err(io::Error::other("nearwire was built without it; turn on the `rdma` feature"))
}
