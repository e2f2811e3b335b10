//! The problems that a check can name, and their cures.

/// In the order of the report: causes before what may follow from them, and failures before warnings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Problem {
    Silent,
    Corrupt,
    Memlock,
    Unusable,
    Lacks,
    Gid,
    Mtu,
    Dead,
    Stalls,
    Slow,
    Tcp,
    Shm,
    Cma,
    Fallback,
    OutOfTime,
    Unused,
    OddSubnet,
    SmallMtu,
    Settings,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finding {
    pub problem: Problem,
    /// A host, a rank or a pair of ports. Places with the same `what` share a line.
    pub place: String,
    pub what: String,
}

impl Problem {
    pub fn at(self, place: impl Into<String>, what: impl Into<String>) -> Finding {
        Finding { problem: self, place: place.into(), what: what.into() }
    }

    pub fn is_failure(self) -> bool {
        self <= Self::OutOfTime
    }

    pub fn name_and_cure(self) -> (&'static str, &'static str) {
        match self {
            Self::Silent => (
                "a rank does not answer",
                "look for a stopped process or a hung driver (`dmesg`) on its host, and for a \
                 firewall between that host and rank 0's",
            ),
            Self::Corrupt => (
                "a payload arrived wrong",
                "run no job on this path; test the hosts' memory and cards, and report it as a bug",
            ),
            Self::Memlock => (
                "the memlock limit is too low",
                "raise `ulimit -l` to unlimited where the ranks start: in /etc/security/limits.conf, \
                 by LimitMEMLOCK=infinity for slurmd, or by `--ulimit memlock=-1` for a container",
            ),
            Self::Unusable => (
                "a port is down or unusable",
                "mend it as its line says, or leave it out on every host with NEARWIRE_DEVICES or \
                 NEARWIRE_LANES",
            ),
            Self::Lacks => (
                "a host lacks what others have",
                "give it the same cards, drivers and settings, or leave it out of the job",
            ),
            Self::Gid => (
                "GIDs are missing or on different subnets",
                "give each port's interface an address in its partners' subnet, or a route to it; \
                 choose among several with NEARWIRE_ROCE_SUBNETS or NEARWIRE_GID_INDEX",
            ),
            Self::Mtu => (
                "MTUs differ",
                "set one MTU on all hosts and switches; for RoCE, `ip link set INTERFACE mtu 4200` \
                 or more gives 4096",
            ),
            Self::Dead => (
                "a port is active but passes no packets",
                "check its cable, switch port, VLAN and any firewall on UDP 4791; try the fabric's \
                 NEARWIRE_GID_INDEX, NEARWIRE_PKEY or NEARWIRE_SL; or leave it out with \
                 NEARWIRE_DEVICES",
            ),
            Self::Stalls => (
                "a port passes only short messages",
                "raise the switches' MTU to the ports'; if it is that already, the port is very \
                 slow or loses packets, so check its cable",
            ),
            Self::Slow => (
                "a port is slow",
                "check its cable and error counters, its PCI slot (`lspci -vv`), any rate limit \
                 (`tc qdisc`), and that NEARWIRE_TRAFFIC_CLASS and NEARWIRE_SL name the lossless \
                 queue; or leave it out with NEARWIRE_DEVICES",
            ),
            Self::Tcp => (
                "TCP does not get through",
                "open the ephemeral ports between the hosts, or name an interface that joins them \
                 in NEARWIRE_INTERFACES",
            ),
            Self::Shm => (
                "messages within a host do not arrive",
                "run a host's ranks as one user, and give those in separate containers one \
                 NEARWIRE_SOCKET_DIR",
            ),
            Self::Cma => (
                "cma is denied",
                "set Yama's kernel.yama.ptrace_scope to 0 or 1; in containers, add CAP_SYS_PTRACE \
                 and share one PID namespace; or leave cma out of NEARWIRE_MOVERS",
            ),
            Self::Fallback => (
                "messages took another way than the one under trial",
                "run again with NEARWIRE_LOG=info, which gives the cause, or leave the mover out of \
                 NEARWIRE_MOVERS",
            ),
            Self::OutOfTime => ("time ran out", "mend the other failures, or raise --time"),
            Self::Unused => ("a port is not used", "none is needed if it is meant to be idle"),
            Self::OddSubnet => (
                "a port is on another subnet than its partner, though packets pass",
                "unless it is meant to be routed, give its interface an address in the partner's \
                 subnet, or choose one with NEARWIRE_ROCE_SUBNETS",
            ),
            Self::SmallMtu => (
                "the MTU is small, which costs bandwidth",
                "raise it on all hosts and switches; for RoCE, 4200 or more gives 4096",
            ),
            Self::Settings => (
                "the hosts' settings differ",
                "have the launcher pass them on, as `mpirun -x NAME` does",
            ),
        }
    }
}
