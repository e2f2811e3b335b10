//! UCX's own `ucx_perftest` under `nearwire exec`, against `nearwire perftest`.

use std::path::Path;

use anyhow::Result;

use super::{cell, speed};
use crate::{
    contender::{
        Contender,
        Traffic::{self, PingPong, Stream},
    },
    sampler::Sampler,
    table::{Goal::Speed, Table},
    tools,
};

const ROWS: [(&str, Traffic); 13] = [
    ("tag_lat", PingPong(8)),
    ("tag_bw", Stream(8)),
    ("tag_bw", Stream(4088)),
    ("tag_bw", Stream(64 << 10)),
    ("tag_bw", Stream(1 << 20)),
    ("ucp_am_lat", PingPong(8)),
    ("ucp_am_bw", Stream(8)),
    ("ucp_am_bw", Stream(1 << 20)),
    ("stream_bw", Stream(8)),
    ("stream_bw", Stream(4088)),
    ("ucp_put_lat", PingPong(8)),
    ("ucp_get", Stream(64 << 10)),
    ("ucp_fadd", Stream(8)),
];

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let columns = &["on nearwire", "nearwire perftest", "on UCX"];
    let mut table = Table::new("ucx_perftest on nearwire", "`nearwire perftest`", columns);
    let Some(ucx) = tools::ucx_perftest(out) else { return Ok(table) };
    for (test, traffic) in ROWS {
        let flags = format!("-t {test} -s {}", traffic.size());
        let contenders = [
            Contender::under_exec("exec", &ucx, &flags),
            Contender::nearwire_with("ours", &flags),
            Contender::ucx_with("UCX", &ucx, &flags, tools::UCX_SETTINGS[0].1),
        ];
        let name = format!("ucx_perftest {test} {}", traffic.size_name());
        let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
        table.add(&name, Speed(0.9), &results, |medians| {
            let figure = |name| cell(medians.of(name).map(|time| traffic.figure(time)));
            (
                speed(medians.of("exec"), medians.of("ours")),
                ["exec", "ours", "UCX"].map(figure).into(),
            )
        });
    }
    Ok(table)
}
