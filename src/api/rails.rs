//! Gives a context its RDMA devices, and a worker its network.

use std::io;

use crate::{
    config::{Config, Lanes},
    error::{Error, Result},
    numa::Hca,
    rdma::{Devices, Port},
    route::Planner,
    transport::{
        Node, RemoteLanes,
        local::{Local, Machine},
        network::Network,
    },
};

#[derive(Debug)]
pub(super) enum Rails {
    Open(Devices, Vec<Hca>),
    /// Why there are none. That is no error until a peer turns out to be remote.
    Absent(String),
}

impl Rails {
    pub(super) fn open(machine: &Machine) -> Result<Self> {
        let Config { lanes, devices, .. } = &machine.config;
        if *lanes == Lanes::Shm {
            return Ok(Self::Absent("NEARWIRE_LANES is shm".into()));
        }
        match Devices::open(devices) {
            Ok(devices) => {
                let place =
                    |port: &Port| machine.topology.hca(&port.device, port.number, Some(port.speed));
                let hcas = devices.ports().iter().map(place).collect();
                Ok(Self::Open(devices, hcas))
            }
            Err(error) if !devices.is_empty() => {
                Err(Error::Setting(format!("NEARWIRE_DEVICES: {error}")))
            }
            Err(error) if *lanes == Lanes::Rdma => {
                Err(Error::Setting(format!("NEARWIRE_LANES is rdma, but {error}")))
            }
            Err(error) => Ok(Self::Absent(error.to_string())),
        }
    }

    /// For a worker on the calling thread, whose node is `local`.
    pub(super) fn join(
        &self,
        config: &Config,
        planner: impl Fn(Vec<Hca>) -> Planner,
        local: &mut Local,
    ) -> Result<(Planner, Vec<Box<dyn RemoteLanes>>)> {
        let why = match self {
            Self::Absent(why) => why.clone(),
            Self::Open(devices, hcas) => {
                let planner = planner(hcas.clone());
                let mut network = || -> io::Result<_> {
                    let (nic, alarms) = devices.nic()?;
                    alarms.into_iter().try_for_each(|alarm| local.wake_on(alarm))?;
                    Ok(Network::new(nic, local.address(), &planner.rails_by_nearness(), config))
                };
                match network() {
                    Ok(network) => return Ok((planner, vec![Box::new(network)])),
                    Err(error) if config.lanes == Lanes::Rdma => {
                        return Err(Error::system("open the rails")(error));
                    }
                    Err(error) => {
                        format!("its queues could not be made: {}", crate::error::explain(&error))
                    }
                }
            }
        };
        config.log.debug(format_args!("this worker has no rail: {why}"));
        local.lack_of_rails = why;
        Ok((planner(Vec::new()), Vec::new()))
    }
}
