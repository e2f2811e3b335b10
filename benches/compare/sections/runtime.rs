//! What a task runtime uses: many receives, active messages, streams, one-sided operations and
//! sleeping.

use std::path::Path;

use anyhow::Result;

use super::{cell, speed};
use crate::{
    contender::{
        Contender,
        Traffic::{self, PingPong, Stream},
    },
    sampler::{Medians, Sampler},
    table::{
        Goal::{self, Speed, Time},
        Table,
    },
    tools::{self, UCX_SETTINGS},
};

/// The test with its flags, and the target. Where both are at the machine's limit, 5% is allowed.
const ROWS: [(&str, Traffic, Goal); 10] = [
    ("ucp_am_lat", PingPong(8), Time(0.9)),
    ("ucp_am_bw", Stream(8), Speed(1.5)),
    ("ucp_am_bw", Stream(4088), Speed(1.0)),
    ("ucp_am_bw", Stream(1 << 20), Speed(1.0)),
    ("stream_bw", Stream(64 << 10), Speed(1.0)),
    ("ucp_put_lat", PingPong(8), Time(1.05)),
    ("ucp_fadd", Stream(8), Speed(0.95)),
    ("ucp_put_bw", Stream(1 << 20), Speed(0.95)),
    ("ucp_get", Stream(1 << 20), Speed(0.95)),
    ("tag_lat -I -E sleep", PingPong(8), Time(1.0)),
];
/// The rows of `tags.c`, and its name for each.
const TAG_ROWS: [(&str, &str); 2] =
    [("8 B rate with 64 receives posted", "posted"), ("8 B rate with a lagging receiver", "early")];
/// The share of a core that a sleeping worker may use, and how long it is watched.
const SLEEPING: (f64, u64) = (0.01, 2000);

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let ucx = tools::ucx_perftest(out);
    let baseline = "UCX's best setting, or to what the row names after a slash";
    let columns = &["nearwire", "compared with", "UCX's default", "nearwire, fresh"];
    let mut table = Table::new("What a runtime uses", baseline, columns);

    let on_ucx = ucx.as_ref().and_then(|_| tools::tags_on_ucx(out));
    let on_nearwire = tools::tags_on_nearwire(out)?;
    for (name, order) in TAG_ROWS {
        let mut contenders = vec![Contender::timer("nearwire", &on_nearwire, order, &[])];
        if let Some(on_ucx) = &on_ucx {
            let theirs = |(name, settings)| Contender::timer(name, on_ucx, order, settings);
            contenders.extend(UCX_SETTINGS.map(theirs));
        }
        let Some(results) = sampler.compare(name, Stream(8), &contenders)? else { continue };
        table.add(name, Speed(1.5), &results, |medians| figures(medians, Stream(8), "UCX "));
    }

    for (test, traffic, goal) in ROWS {
        let flags = format!("-t {test} -s {}", traffic.size());
        let mut contenders = ours("nearwire", &flags, traffic);
        if let Some(ucx) = &ucx {
            let theirs = |(name, settings)| Contender::ucx_with(name, ucx, &flags, settings);
            contenders.extend(UCX_SETTINGS.map(theirs));
        }
        let name = format!("{test} {}", traffic.size_name());
        let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
        table.add(&name, goal, &results, |medians| figures(medians, traffic, "UCX "));
    }

    let (name, traffic) = ("tag_bw 4088 B in place / our ucp_am_bw", Stream(4088));
    let mut contenders = ours("nearwire", "-t tag_bw -s 4088 -r recv_data", traffic);
    contenders.push(Contender::nearwire_with("our ucp_am_bw", "-t ucp_am_bw -s 4088"));
    if let Some(results) = sampler.compare(name, traffic, &contenders)? {
        table.add(name, Speed(0.95), &results, |medians| figures(medians, traffic, "our "));
    }

    let (most, millis) = SLEEPING;
    for (how, workload) in [("in recv", "asleep"), ("on its descriptor", "asleep --armed")] {
        let name = format!("CPU time asleep {how} / 1% of a core");
        if let Some(share) = sampler.once(&name, &Contender::workload(workload)?, millis)? {
            let figures = [share, most].map(|share| format!("{:.3}%", share * 100.0));
            table.add_unplaced(&name, Time(1.0), most / share, figures.into());
        }
    }
    Ok(table)
}

/// Messages that are long enough to matter are also run fresh.
fn ours(name: &str, flags: &str, traffic: Traffic) -> Vec<Contender> {
    let mut contenders = vec![Contender::nearwire_with(name, flags)];
    if traffic.size() > 64 && !flags.contains("ucp_put") && !flags.contains("ucp_get") {
        let fresh = Contender::nearwire_with("fresh", &format!("{flags} --fresh"));
        contenders.push(fresh.optional());
    }
    contenders
}

fn figures(medians: &Medians, traffic: Traffic, rivals: &str) -> (Option<f64>, Vec<String>) {
    let one = |name: &str| cell(medians.of(name).map(|time| traffic.figure(time)));
    let best = medians.best(rivals);
    let theirs = cell(best.map(|(name, time)| format!("{} ({name})", traffic.figure(time))));
    let ratio = speed(medians.of("nearwire"), best.map(|(_, time)| time));
    (ratio, vec![one("nearwire"), theirs, one("UCX default"), one("fresh")])
}
