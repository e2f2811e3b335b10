//! Gives a context its RDMA devices, and a worker its remote lanes.

use std::{
    fs, io,
    sync::{Arc, atomic::AtomicBool},
};

use crate::{
    config::Config,
    error::{Error, Result, explain},
    mover::{Mover, Movers},
    numa::Hca,
    rdma::{Devices, Port, registry::Registry},
    route::Planner,
    transport::{
        Node, Reactor,
        local::{Local, Machine},
        network::Network,
        remote::{Excuses, Remote},
        tcp::{self, Interfaces, System, Tcp},
    },
};

#[derive(Debug)]
pub(super) struct RemoteLanes {
    /// Or why there are none. That is no error while another lane is allowed.
    rails: Result<(Devices, Vec<Hca>), String>,
    has_cards: bool,
    has_warned: Arc<AtomicBool>,
}

impl RemoteLanes {
    pub(super) fn open(machine: &Machine) -> Result<Self> {
        let Config { lanes, devices, interfaces, .. } = &machine.config;
        if lanes.tcp && interfaces.iter().any(|name| name != "lo") {
            Interfaces::find(interfaces)?;
        }
        let rails = match lanes.rdma.then(|| Devices::open(&machine.config)) {
            None => Err(format!("NEARWIRE_LANES is {lanes}")),
            Some(Ok(devices)) => {
                let place =
                    |port: &Port| machine.topology.hca(&port.device, port.number, Some(port.speed));
                let hcas = devices.ports().iter().map(place).collect();
                Ok((devices, hcas))
            }
            Some(Err(error)) if !devices.is_empty() => {
                return Err(Error::Setting(format!("NEARWIRE_DEVICES: {error}")));
            }
            Some(Err(error)) if !(lanes.shm || lanes.tcp) => {
                return Err(Error::Setting(format!("NEARWIRE_LANES is rdma, but {error}")));
            }
            Some(Err(error)) => Err(error.to_string()),
        };
        let Config { movers, log, .. } = machine.config;
        if let (Err(why), true) = (&rails, movers.contains(Mover::Rdma) && movers != Movers::AUTO) {
            log.warn(format_args!(
                "NEARWIRE_MOVERS names rdma, which cannot be used: {why}. Messages go another way"
            ));
        }
        let has_cards = lanes.rdma
            && fs::read_dir("/sys/class/infiniband").is_ok_and(|mut it| it.next().is_some());
        Ok(Self { rails, has_cards, has_warned: Arc::default() })
    }

    pub(super) fn registry(&self) -> Option<&Arc<Registry>> {
        self.rails.as_ref().ok().map(|(devices, _)| devices.registry())
    }

    /// For a worker on the calling thread, whose node is `local`. They add themselves to its address.
    pub(super) fn join(
        &self,
        config: &Config,
        planner: impl Fn(Vec<Hca>) -> Planner,
        local: &mut Local,
    ) -> Result<(Planner, Remote)> {
        let lanes = config.lanes;
        let port = match lanes.tcp.then(|| open_port(config, local)) {
            None => Err(format!("NEARWIRE_LANES is {lanes}")),
            Some(Err(error))
                if !(lanes.shm || lanes.rdma) || matches!(error, Error::Setting(_)) =>
            {
                return Err(error);
            }
            Some(port) => port.map_err(|error| format!("it {error}")),
        };
        let mut open = |(devices, hcas): &(Devices, Vec<Hca>)| -> io::Result<_> {
            let (planner, (nic, alarms)) = (planner(hcas.clone()), devices.nic()?);
            alarms.into_iter().try_for_each(|alarm| local.wake_on(alarm))?;
            let own = local.roster_mut().own_mut();
            Ok((Network::new(nic, own, &planner.farness(), config), planner))
        };
        let rails = match self.rails.as_ref().map(&mut open) {
            Err(why) => Err(why.clone()),
            Ok(Err(error)) if !(lanes.shm || lanes.tcp) => {
                return Err(Error::system("open the rails")(error));
            }
            Ok(rails) => {
                rails.map_err(|it| format!("its queues could not be made: {}", explain(&it)))
            }
        };
        let excuses = Excuses {
            for_rails: rails.as_ref().err().cloned().unwrap_or_default(),
            for_tcp: port.as_ref().err().cloned().unwrap_or_default(),
            has_cards: self.has_cards,
            has_warned: Arc::clone(&self.has_warned),
            log: config.log,
        };
        let own = local.roster().own().clone();
        let tcp = port.ok().map(|(sockets, ports, interfaces)| {
            Tcp::new(Box::new(sockets), &ports, own, interfaces, config)
        });
        let (network, planned) = rails.ok().unzip();
        Ok((planned.unwrap_or_else(|| planner(Vec::new())), Remote::new(network, tcp, excuses)))
    }
}

fn open_port(
    config: &Config,
    local: &mut Local,
) -> Result<(System, Vec<tcp::sockets::Socket>, Interfaces)> {
    let (interfaces, refused) =
        (Interfaces::find(&config.interfaces)?, Error::system("open a TCP port"));
    let poller = local.poller().expect("the real node has one");
    let mut sockets = System::new(poller, tcp::timeout(config)).map_err(&refused)?;
    let (ports, port) = match &interfaces.offered[..] {
        // It can still call others.
        [] => (Vec::new(), 0),
        _ if config.interfaces.is_empty() => sockets.open_port(&[]).map_err(refused)?,
        ips => sockets.open_port(ips).map_err(refused)?,
    };
    let own = local.roster_mut().own_mut();
    (own.port, own.ips) = (port, interfaces.offered.clone());
    Ok((sockets, ports, interfaces))
}
