//! Settings, from code or the environment. One table names, parses and explains them.

mod launcher;
mod spelling;
#[cfg(test)]
mod tests;
mod values;

use std::{
    ffi::{OsStr, OsString},
    fmt,
    net::Ipv6Addr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use itertools::Itertools;
pub use values::parse_size;
#[cfg(feature = "placement")]
pub(crate) use values::placement;

use crate::{
    error::{Error, Result},
    log::Log,
    mover::{Mover, Movers},
    numa::Placement,
};

const PREFIX: &str = "NEARWIRE_";

/// The kinds of lane that a worker may open. They are tried in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Lanes {
    /// Without it, every other worker counts as remote.
    pub(crate) shm: bool,
    pub(crate) rdma: bool,
    pub(crate) tcp: bool,
}

impl Lanes {
    pub(crate) const ALL: Self = Self { shm: true, rdma: true, tcp: true };
}

impl fmt::Display for Lanes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [(self.shm, "shm"), (self.rdma, "rdma"), (self.tcp, "tcp")].into_iter();
        kinds.filter_map(|(is_on, name)| is_on.then_some(name)).format(",").fmt(f)
    }
}

/// An RDMA device, in lower case, and one of its ports or all.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
#[display("{name}{}", port.map(|port| format!(":{port}")).unwrap_or_default())]
pub(crate) struct DeviceName {
    pub(crate) name: String,
    pub(crate) port: Option<u8>,
}

impl DeviceName {
    pub(crate) fn covers(&self, device: &str, port: u8) -> bool {
        device.eq_ignore_ascii_case(&self.name) && self.port.is_none_or(|it| it == port)
    }
}

/// A range of IP addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Subnet {
    /// IPv4 is mapped, as in a GID.
    pub(crate) address: Ipv6Addr,
    pub(crate) prefix: u8,
}

impl Subnet {
    pub(crate) fn contains(self, address: Ipv6Addr) -> bool {
        (self.address.to_bits() ^ address.to_bits()).leading_zeros() >= self.prefix.into()
    }
}

struct Setting {
    name: &'static str,
    /// What an empty value stands for.
    default: &'static str,
    help: &'static str,
    /// The valid values, for the help and for errors.
    valid: fn() -> String,
    /// Stores a trimmed value, or says what is wrong with it.
    store: fn(&mut Config, &OsStr) -> Result<(), String>,
}

/// Makes `Config`, its default and `SETTINGS` from one table, so that they cannot disagree. Each
/// row names the function of `values` that reads its variable.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $read:ident($name:literal or $default:literal),
        help: $help:literal, valid: $valid:expr;)*) => {
        /// The settings of a context.
        ///
        /// ```
        /// use nearwire::{Config, Mover};
        ///
        /// let config = Config::from_env()?.movers([Mover::Mapped]);
        /// let config = config.set("NEARWIRE_EAGER_LIMIT", "64k")?;
        /// # Ok::<(), nearwire::Error>(())
        /// ```
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct Config {
            $($(#[$doc])* pub(crate) $field: $type,)*
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($field: values::$read($default.as_ref()).expect("a default is valid"),)* }
            }
        }

        const SETTINGS: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            help: $help,
            valid: || String::from($valid),
            store: |config, value| values::$read(value).map(|value| config.$field = value),
        }),*];
    };
}

settings! {
    /// What routes may choose. `ring` is the last resort even if it is absent.
    movers: Movers = mover_list("NEARWIRE_MOVERS" or "auto"),
        help: "Restricts the movers of large messages; ring remains the last resort.",
        valid: format!("auto, or a list of {}", values::names(values::movers()));
    /// At most 1 MiB. `None` leaves the limit to the route.
    eager_limit: Option<usize> = eager_limit("NEARWIRE_EAGER_LIMIT" or "auto"),
        help: "The largest message that is sent without waiting for its receive.",
        valid: "auto, or a size from 0 to 1m, such as 4088 or 64k";
    unexpected_limit: usize = bytes("NEARWIRE_UNEXPECTED_LIMIT" or "4g"),
        help: "How much a worker may hold of early messages, besides 3 MiB from each peer.",
        valid: "a size, such as 512m or 16g";
    /// An absolute path. `None` is the abstract namespace.
    socket_dir: Option<PathBuf> = directory("NEARWIRE_SOCKET_DIR" or "auto"),
        help: "Where workers listen too, so that containers which share it get shared memory.",
        valid: "auto (abstract sockets, with no file), or a directory that peers share";
    lanes: Lanes = lanes("NEARWIRE_LANES" or "auto"),
        help: "What may carry short messages. Without shm, every other worker counts as remote.",
        valid: "auto (the first that works), or a list of shm, rdma and tcp";
    /// Empty for all.
    interfaces: Vec<String> = interfaces("NEARWIRE_INTERFACES" or "auto"),
        help: "The network interfaces at which a worker takes TCP connections, the best first.",
        valid: "auto (all, or lo if the launcher shows one host), or a list such as eth0,ib0";
    trusts_clients: bool = switch("NEARWIRE_TRUST_CLIENTS" or "off"),
        help: "Whether every client that a listener accepts is trusted, and so may use RDMA.",
        valid: "on or off";
    /// Empty for every usable port.
    devices: Vec<DeviceName> = devices("NEARWIRE_DEVICES" or "auto"),
        help: "The RDMA ports to use. Two workers pair theirs one to one, in this order.",
        valid: "auto (all that work), or a list such as mlx5_0:1,rxe1";
    /// `None` for each port's own.
    traffic_class: Option<u8> = optional_byte("NEARWIRE_TRAFFIC_CLASS" or "auto"),
        help: "The traffic class of RDMA packets. On RoCE that is the DSCP times 4, plus 2 for ECN.",
        valid: "auto (the port's own, or 106 on RoCE), or 0 to 255";
    service_level: u8 = service_level("NEARWIRE_SL" or "0"),
        help: "The service level of RDMA packets.",
        valid: "0 to 15";
    /// Empty for all.
    subnets: Vec<Subnet> = subnets("NEARWIRE_ROCE_SUBNETS" or "auto"),
        help: "The subnets whose addresses RoCE ports may use, the best first.",
        valid: "auto (all), or a list such as 10.1.0.0/16,fd00::/64";
    gid_index: Option<u8> = optional_byte("NEARWIRE_GID_INDEX" or "auto"),
        help: "The one entry of each RDMA port's GID table that may be used.",
        valid: "auto (any that reaches the peer), or 0 to 255";
    /// Without the bit for full membership.
    partition: Option<u16> = partition("NEARWIRE_PKEY" or "auto"),
        help: "The InfiniBand partition to use.",
        valid: "auto (the first of which the port is a full member), or a key such as 0x8001";
    queue_pairs: Option<usize> = queue_pairs("NEARWIRE_QUEUE_PAIRS" or "auto"),
        help: "How many peers may have a queue pair on each rail. Past that, the least recently used close.",
        valid: "auto (up to 1024, as the memlock limit and the card allow), or a number from 2 up";
    /// `None` leaves the bound to the machine.
    registration_cache: Option<usize> = optional_bytes("NEARWIRE_REGISTRATION_CACHE" or "auto"),
        help: "How much ordinary memory stays registered with the RDMA devices between messages.",
        valid: "auto, or a size such as 512m; 0 registers for each message";
    /// Whether the `rdma` mover may serve a peer that has a shared-memory lane.
    loopback: bool = switch("NEARWIRE_LOOPBACK" or "on"),
        help: "Whether an HCA may carry messages within a machine. The network is unaffected.",
        valid: "on (where it is expected to be faster), or off";
    /// Whether a thread of the library's stands in for a worker's owner while that is away.
    service: bool = switch("NEARWIRE_SERVICE" or "on"),
        help: "Whether a service thread does what peers wait for while a worker's owner makes no call.",
        valid: "on, or off (peers then wait for the owner's next call)";
    collectives: bool = switch("NEARWIRE_COLLECTIVES" or "on"),
        help: "Whether nearwire runs the collectives of an MPI program under `nearwire exec`.",
        valid: "on, or off (the MPI library runs them all)";
    rdma_timeout: Option<Duration> = timeout("NEARWIRE_RDMA_TIMEOUT" or "auto"),
        help: "How long no rail may reach a peer before its endpoint fails.",
        valid: "auto (1m, and 15m for the first call), or 100ms to 30d, such as 5s";
    tcp_timeout: Option<Duration> = timeout("NEARWIRE_TCP_TIMEOUT" or "auto"),
        help: "How long a TCP peer's host may be silent before its endpoint fails.",
        valid: "auto (1m, and 15m for a first call that its host has taken), or 100ms to 30d";
    placement: Placement = placement("NEARWIRE_PLACEMENT" or "receiver"),
        help: "The NUMA node of rings and of buffers from the shared heap.",
        valid: "receiver, sender, interleaved, or a node such as node:1";
    /// An absolute path.
    profile: Option<PathBuf> = directory("NEARWIRE_PROFILE" or "auto"),
        help: "Measured rates for routes to start from, as `nearwire calibrate` writes them.",
        valid: "auto (costs from the topology alone), or a TOML file";
    local_ranks: Option<usize> = count("NEARWIRE_LOCAL_RANKS" or "auto"),
        help: "How many ranks are on this machine, and would share an HCA for loopback.",
        valid: "auto (what the launcher says), or a number from 1 up";
    start_timeout: Option<Duration> = timeout("NEARWIRE_START_TIMEOUT" or "auto"),
        help: "How long a rank waits for the others to join its job.",
        valid: "auto (5m), or 100ms to 30d, such as 30s";
    log: Log = level("NEARWIRE_LOG" or "warn"),
        help: "How much nearwire says on standard error.",
        valid: values::names(values::LEVELS);
    stats: bool = switch("NEARWIRE_STATS" or "off"),
        help: "Whether each worker, as it ends, prints its peers' routes and counts.",
        valid: "on or 1, off or 0";
}

impl Config {
    /// The defaults, changed by the `NEARWIRE_*` variables that [`Config::help`] lists.
    ///
    /// # Errors
    /// [`Error::Setting`] for a wrong value, or a name that is close to a valid one. Any other
    /// `NEARWIRE_*` name may be meant for another version, and is only a warning.
    pub fn from_env() -> Result<Self> {
        let (mut config, unknown) = Self::from_variables(std::env::vars_os())?;
        let launched = || launcher::local_ranks(|name| std::env::var(name).ok());
        config.local_ranks = config.local_ranks.or_else(launched);
        for name in unknown {
            config.log.warn(format_args!("ignoring a variable: {}", no_such_setting(&name)));
        }
        Ok(config)
    }

    /// Also returns the names that deserve a warning.
    fn from_variables(
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<String>)> {
        let (mut config, mut unknown) = (Self::default(), Vec::new());
        for (name, value) in variables.filter(|(_, value)| !trim(value).is_empty()) {
            let name = name.to_string_lossy();
            let upper = name.to_ascii_uppercase();
            match (upper.starts_with(PREFIX), similar_setting(&upper).is_some()) {
                (true, true) => config = config.set(&name, value)?,
                // With another prefix it may be another program's, so it must not stop the job.
                (true, false) | (false, true) => unknown.push(name.into_owned()),
                (false, false) => {}
            }
        }
        Ok((config, unknown))
    }

    /// Changes the setting `name`, such as `NEARWIRE_MOVERS`, as its environment variable would.
    ///
    /// Letter case and surrounding space do not matter. An empty value, or `auto`, is the default.
    ///
    /// # Errors
    /// [`Error::Setting`], which gives the nearest valid name or value.
    pub fn set(mut self, name: &str, value: impl AsRef<OsStr>) -> Result<Self> {
        let setting = SETTINGS
            .iter()
            .find(|setting| setting.name.eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| Error::Setting(no_such_setting(name)))?;
        let mut value = trim(value.as_ref());
        if value.is_empty() || value.eq_ignore_ascii_case("auto") {
            value = setting.default.as_ref();
        }
        (setting.store)(&mut self, value).map_err(|fault| {
            Error::Setting(format!("{}: {fault} (valid: {})", setting.name, (setting.valid)()))
        })?;
        Ok(self)
    }

    /// Restricts the movers of large messages. [`Mover::Ring`] remains the last resort.
    #[must_use]
    pub fn movers(self, movers: impl IntoIterator<Item = Mover>) -> Self {
        Self { movers: movers.into_iter().collect(), ..self }
    }

    /// Whether routes may choose `mover`.
    pub fn allows(&self, mover: Mover) -> bool {
        self.movers.contains(mover)
    }

    /// Fixes the size of the largest message that is sent without waiting for its receive.
    ///
    /// # Errors
    /// [`Error::Setting`] above 1 MiB.
    pub fn eager_limit(self, bytes: usize) -> Result<Self> {
        self.set("NEARWIRE_EAGER_LIMIT", bytes.to_string())
    }

    /// Makes workers listen in the directory `path`, where peers in other network namespaces can
    /// reach them. A relative path starts at the present working directory.
    #[must_use]
    pub fn socket_dir(self, path: impl AsRef<Path>) -> Self {
        // An unusable path is reported by the worker that tries to listen there.
        let path = path.as_ref();
        let dir = std::path::absolute(path).unwrap_or_else(|_| path.into());
        Self { socket_dir: (!dir.as_os_str().is_empty()).then_some(dir), ..self }
    }

    /// Chooses the NUMA node of the rings that this context's workers read, and of its buffers.
    #[must_use]
    pub fn placement(self, placement: Placement) -> Self {
        Self { placement, ..self }
    }

    /// For workers whose peers are all in this machine: they open no port beyond loopback.
    #[must_use]
    pub fn one_host(self) -> Self {
        Self { interfaces: vec!["lo".into()], ..self }
    }

    /// The same if the launcher shows one host, and no interface has been named.
    pub(crate) fn for_launcher(self) -> Self {
        let is_alone =
            self.interfaces.is_empty() && launcher::shows_one_host(|name| std::env::var(name).ok());
        if is_alone { self.one_host() } else { self }
    }

    /// Describes every setting, for a program's `--help`.
    pub fn help() -> String {
        let describe = |Setting { name, default, help, valid, .. }: &Setting| {
            format!("  {name} [default: {default}]\n      {help}\n      Valid: {}\n", valid())
        };
        SETTINGS.iter().map(describe).collect()
    }
}

fn trim(value: &OsStr) -> &OsStr {
    OsStr::from_bytes(value.as_bytes().trim_ascii())
}

/// The setting that the upper-case `name` is, or is a slip for.
fn similar_setting(name: &str) -> Option<&'static str> {
    let mut names = SETTINGS.iter().map(|setting| setting.name);
    match name.strip_prefix(PREFIX) {
        // The common prefix would make every name look alike.
        Some(rest) => names.find(|valid| spelling::is_close(rest, &valid[PREFIX.len()..])),
        None => names.find(|valid| spelling::within(name, valid, 1)),
    }
}

fn no_such_setting(name: &str) -> String {
    let names: Vec<_> = SETTINGS.iter().map(|setting| setting.name).collect();
    let upper = name.trim().to_ascii_uppercase();
    match similar_setting(&upper).or_else(|| similar_setting(&format!("{PREFIX}{upper}"))) {
        Some(nearest) => format!("{name:?} is not a setting; did you mean {nearest}?"),
        None => format!("{name:?} is not a setting (valid: {})", names.join(", ")),
    }
}
