//! TCP between two network namespaces, against UCX's and a bare socket; and round trips on tokio.

use std::path::Path;

use anyhow::Result;

use super::row;
use crate::{
    contender::{
        Contender,
        Traffic::{self, PingPong, Stream},
    },
    hosts::Hosts,
    sampler::{Medians, Sampler},
    table::{
        Goal::{self, Speed, Time, Unset},
        Table,
    },
    tools::{self, Settings},
};

/// The traffic, the congestion control if not the system's, and the targets against UCX and against a bare socket.
const ROWS: [(Traffic, Option<&str>, Goal, Goal); 8] = [
    (PingPong(8), None, Time(1.0), Unset),
    (Stream(8), None, Speed(3.0), Unset),
    (Stream(128), None, Unset, Unset),
    (Stream(4096), None, Unset, Unset),
    (Stream(64 << 10), None, Speed(1.1), Speed(0.9)),
    (Stream(4 << 20), None, Speed(1.1), Speed(0.9)),
    (Stream(64 << 10), Some("reno"), Speed(1.1), Speed(0.9)),
    (Stream(4 << 20), Some("reno"), Speed(1.1), Speed(0.9)),
];
const UCX: Settings = &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "eth0")];
const TOKIO_ROUND_TRIP: f64 = 2e-6;

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let baseline = "what the row names after a slash";
    let mut table = Table::new("TCP, and tokio", baseline, &["nearwire", "compared with"]);
    let (ucx, hosts) = (tools::ucx_perftest(out), Hosts::two()?);
    for (traffic, control, against_ucx, against_socket) in ROWS {
        let hosts = Hosts::two()?;
        control.map(|name| hosts.set_congestion_control(name)).transpose()?;
        let flags = format!("-t {} -s {}", traffic.test(), traffic.size());
        let mut contenders = vec![Contender::nearwire_with("nearwire", &flags)];
        contenders.extend(ucx.iter().map(|ucx| Contender::ucx("UCX", ucx, traffic, UCX)));
        let mut rivals = vec![("UCX", against_ucx)];
        if against_socket.speed().is_some() {
            rivals.push(("socket", against_socket));
            for manner in ["socket", "socket --spin"] {
                contenders.push(Contender::workload(&format!("{manner} {}", traffic.size()))?);
            }
        }
        let contenders = Vec::from_iter(contenders.into_iter().map(|it| it.on(&hosts)));
        let name = format!(
            "{} {}{}",
            traffic.test(),
            traffic.size_name(),
            control.map_or(String::new(), |it| format!(" on {it}"))
        );
        let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
        for (rival, goal) in rivals {
            table.add(&format!("{name} / {rival}"), goal, &results, |medians| {
                row(traffic, [medians.of("nearwire"), medians.best(rival).map(|it| it.1)])
            });
        }
    }

    let (name, cases) = ("latency with 1000 idle TCP peers / none", ["idle 1000", "idle 0"]);
    let contenders = [Contender::workload(cases[0])?, Contender::workload(cases[1])?];
    if let Some(results) =
        sampler.compare(name, PingPong(8), &contenders.map(|it| it.on(&hosts)))?
    {
        table.add(name, Time(1.1), &results, |it| row(PingPong(8), cases.map(|case| it.of(case))));
    }

    if cfg!(not(feature = "tokio")) {
        eprintln!("Skipping tokio: it needs `--features tokio`, as `make bench` gives");
        return Ok(table);
    }
    for workload in ["tokio", "tokio --spawned", "tokio --spawned --threaded"] {
        let name = format!("round trip through shared memory on {workload} / 2 µs");
        let contenders = [Contender::workload(workload)?];
        let Some(results) = sampler.compare(&name, PingPong(8), &contenders)? else { continue };
        let times = |it: &Medians| [it.of(workload).map(|time| 2.0 * time), Some(TOKIO_ROUND_TRIP)];
        table.add(&name, Time(1.0), &results, |medians| row(PingPong(8), times(medians)));
    }
    Ok(table)
}
