//! `nearwire info`: what this machine offers, and how to get what it lacks.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use nearwire::{
    Config, Context, Mover,
    numa::{self, Topology},
    rdma::{self, CacheStats},
};

use crate::{libraries, print};

pub fn main() -> Result<()> {
    let (config, machine) = (Config::from_env()?, Topology::discover()?);
    topology(&machine)?;
    rails(&machine, &config)?;
    match &Vec::from_iter(config.tcp_addresses()?.iter().map(ToString::to_string))[..] {
        [] => print("\nTCP\n  not used: NEARWIRE_LANES leaves it out, or no interface is up")?,
        addresses => print(format_args!("\nTCP\n  {}", addresses.join(", ")))?,
    }
    print("\nMovers")?;
    for &mover in Mover::ALL {
        let state = match config.obstacle(mover) {
            Some(why) => format!("missing: {why}"),
            None if !config.allows(mover) && mover != Mover::Ring => {
                "not used: add it to NEARWIRE_MOVERS".into()
            }
            None => format!("available: {}", purpose(mover)),
        };
        print(format_args!("  {mover:8}{state}"))?;
    }
    mpi()?;
    // A damaged profile, or a node outside the cpuset, would stop a job.
    Context::with_config(config.one_host())?.worker()?;
    Ok(())
}

/// The lines that run an MPI program over the provider that was installed, or built, with this command.
fn mpi() -> Result<()> {
    print("\nMPI")?;
    let Some(place) = libraries::provider() else {
        return print(
            "  missing: no libfabric provider came with this command; run `make install`",
        );
    };
    if libraries::libucp().is_some() {
        print(
            "  Put `nearwire exec` before the program. To choose the libfabric provider by hand:",
        )?;
    }
    let path = shlex::try_quote(place.to_str().context("the provider's path is not UTF-8")?)?;
    print(format_args!(
        "  Open MPI:\n    mpirun -x FI_PROVIDER_PATH={path} -x FI_PROVIDER=nearwire \
         --mca pml cm --mca mtl ofi --mca btl self,ofi --mca osc ^ucx -n 2 ./program\n  \
         MPICH:\n    mpiexec -genv FI_PROVIDER_PATH {path} -genv FI_PROVIDER nearwire \
         -genv MPIR_CVAR_CH4_NETMOD ofi -genv MPIR_CVAR_NOLOCAL 1 -n 2 ./program"
    ))
}

fn purpose(mover: Mover) -> &'static str {
    match mover {
        Mover::Ring => "two overlapped copies, from any buffer",
        Mover::Mapped => "one copy, from a buffer of the shared heap",
        Mover::Cma => "one copy in the kernel, from any buffer",
        Mover::Rdma => "no copy by a CPU; `nearwire route` shows when it serves a local peer",
        _ => "one copy, from any buffer",
    }
}

fn topology(machine: &Topology) -> Result<()> {
    print(format_args!("Topology\n  {machine}"))?;
    let (mut cpus_of, nodes) = (BTreeMap::<_, Vec<_>>::new(), machine.nodes());
    for cpu in machine.cpus() {
        cpus_of.entry(machine.place_of(&[cpu]).node).or_default().push(cpu);
    }
    for &node in &nodes {
        let mut line = format!("  node {node}: ");
        line += &cpus_of.get(&Some(node)).map_or("memory alone".into(), |cpus| {
            let socket = machine.place_of(cpus).socket.map(|it| format!(" on socket {it}"));
            format!("CPUs {}{}", list(cpus), socket.unwrap_or_default())
        });
        let distance = |&to| Some(format!(" {}", machine.node_distance(node, to)?));
        if let Some(distances) = nodes.iter().map(distance).collect::<Option<String>>() {
            line += &format!("; distances{distances}");
        }
        print(line)?;
    }
    let allowed = Vec::from_iter(machine.allowed_nodes().into_iter().map(|node| node as usize));
    let (cpus, nodes) = (list(&numa::allowed_cpus()), list(&allowed));
    print(format_args!("  this process may use CPUs {cpus} and nodes {nodes} ({})", machine.here()))
}

fn rails(machine: &Topology, config: &Config) -> Result<()> {
    print("\nRails")?;
    let ports = match rdma::ports(config) {
        Ok(ports) => ports,
        Err(why) => return print(format_args!("  missing: {why}")),
    };
    let hcas = machine.hcas();
    for port in ports {
        let mut facts = Vec::new();
        if let Some(hca) = hcas.iter().find(|it| it.name == port.device && it.port == port.number) {
            let software = if port.software { " in software" } else { "" };
            facts.push(format!("{}{software}, {} Gb/s", port.kind, port.speed * 8.0 / 1e9));
            // Less than a percent is rounding.
            let limit = hca.speed.filter(|&speed| speed < 0.99 * port.speed);
            facts.extend(limit.map(|speed| format!("PCI limit {:.0} Gb/s", speed * 8.0 / 1e9)));
            facts.extend([format!("MTU {}", port.mtu), hca.place.to_string()]);
            facts.extend(port.addresses.first().map(ToString::to_string));
        }
        facts.extend(port.unused.map(|why| format!("not used: {why}")));
        print(format_args!("  {}:{}  {}", port.device, port.number, facts.join("; ")))?;
    }
    // A setting that no context accepts is reported at the end.
    match Context::with_config(config.clone()).ok().and_then(|it| it.cache_stats()) {
        None => Ok(()),
        Some(CacheStats { unused: Some(why), .. }) => {
            print(format_args!("  no registration cache: {why}"))
        }
        Some(CacheStats { bound, .. }) => {
            print(format_args!("  registration cache: up to {} KiB, by userfaultfd", bound >> 10))
        }
    }
}

/// Rising numbers as `taskset -c` takes them: `0-3,8`.
pub fn list(numbers: &[usize]) -> String {
    let name = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(numbers.chunk_by(|a, b| a + 1 == *b).map(name)).join(",")
}
