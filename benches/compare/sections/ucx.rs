//! nearwire with no setting, against the best of UCX's settings.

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

/// Our buffers, the target, and the modes of `limits.c` that such buffers allow.
type Case = (&'static str, Goal, &'static [&'static str]);

const MALLOC: Case = ("malloc", Speed(1.0), &["two_copy", "cma"]);

/// Cases with the same traffic share UCX's runs, which always use its own buffers.
const ROWS: [(Traffic, &[Case]); 8] = [
    (PingPong(8), &[("heap", Time(0.9), &["ping_pong"])]),
    (PingPong(256), &[("heap", Time(0.8), &["ping_pong"])]),
    (PingPong(4088), &[("heap", Time(0.9), &["ping_pong"])]),
    (Stream(8), &[("heap", Speed(1.8), &["two_copy"])]),
    (Stream(4088), &[("heap", Speed(1.15), &["two_copy"])]),
    (Stream(64 << 10), &[("heap", Speed(2.0), &["mapped"]), MALLOC]),
    (Stream(1 << 20), &[("heap", Speed(2.2), &["mapped"]), MALLOC]),
    (Stream(64 << 20), &[("heap", Speed(1.5), &["mapped"])]),
];

pub fn run(sampler: &mut Sampler, out: &Path) -> Result<Table> {
    let (ucx, limits) = (tools::ucx_perftest(out), tools::limits(out));
    let columns = &["nearwire", "UCX's best", "UCX's default", "nearwire, fresh", "bare machine"];
    let mut table = Table::new("nearwire against UCX", "UCX's best setting", columns);

    for (traffic, cases) in ROWS {
        let mut contenders = Vec::new();
        for &(buffers, _, bare_modes) in cases {
            contenders.push(Contender::nearwire(buffers, traffic, buffers, false, &[]));
            contenders.push(Contender::nearwire(
                &format!("{buffers} fresh"),
                traffic,
                buffers,
                true,
                &[],
            ));
            if let Some(limits) = &limits {
                let bare = |mode| {
                    Contender::bare(&format!("{buffers} bare {mode}"), limits, mode, traffic)
                };
                contenders.extend(bare_modes.iter().copied().map(bare));
            }
        }
        if let Some(ucx) = &ucx {
            contenders.extend(
                UCX_SETTINGS.map(|(name, settings)| Contender::ucx(name, ucx, traffic, settings)),
            );
        }

        let name = format!("{} {}", traffic.test(), traffic.size_name());
        let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
        for &(buffers, goal, _) in cases {
            table.add(&format!("{name} {buffers}"), goal, &results, |medians| {
                let ucx = medians.best("UCX ").map(|(_, time)| time);
                (speed(medians.of(buffers), ucx), figures(medians, traffic, buffers))
            });
        }
    }
    Ok(table)
}

fn figures(medians: &Medians, traffic: Traffic, buffers: &str) -> Vec<String> {
    let one = |name: &str| cell(medians.of(name).map(|time| traffic.figure(time)));
    let best = |group: &str| {
        cell(medians.best(group).map(|(name, time)| format!("{} ({name})", traffic.figure(time))))
    };
    let (fresh, bare) = (format!("{buffers} fresh"), format!("{buffers} bare "));
    vec![one(buffers), best("UCX "), one("UCX default"), one(&fresh), best(&bare)]
}
