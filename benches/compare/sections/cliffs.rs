//! The automatic route against each forced mover, across the sizes where routes change.

use anyhow::Result;

use super::{cell, speed};
use crate::{
    contender::{Contender, Traffic},
    sampler::Sampler,
    table::{Goal, Table},
    tools::Settings,
};

const TARGET: f64 = 0.85;

/// Three of them are just past a limit in the protocol.
const SIZES: [usize; 8] =
    [4 << 10, (8 << 10) + 1, (16 << 10) + 1, 64 << 10, (256 << 10) + 1, 1 << 20, 4 << 20, 64 << 20];

const FORCED: [(&str, Settings); 3] = [
    ("forced ring", &[("NEARWIRE_MOVERS", "ring")]),
    ("forced mapped", &[("NEARWIRE_MOVERS", "mapped")]),
    ("forced cma", &[("NEARWIRE_MOVERS", "cma")]),
];

pub fn run(sampler: &mut Sampler) -> Result<Table> {
    sampler.run_time /= 2.0;
    let columns = &["automatic", "ring", "mapped", "cma"];
    let mut table = Table::new("The automatic route", "the best forced mover", columns);

    for (buffers, fresh) in [("heap", false), ("heap", true), ("malloc", false), ("malloc", true)] {
        for traffic in SIZES.map(Traffic::Stream) {
            // Ordinary memory cannot be mapped, so that run would only repeat the ring's.
            let forced = FORCED
                .into_iter()
                .filter(|&(name, _)| buffers == "heap" || name != "forced mapped");
            let contenders: Vec<_> = [("automatic", &[][..])]
                .into_iter()
                .chain(forced)
                .map(|(name, settings)| {
                    Contender::nearwire(name, traffic, buffers, fresh, settings)
                })
                .collect();

            let payload = if fresh { "fresh" } else { "reused" };
            let name = format!("{} {buffers} {payload}", traffic.size_name());
            let Some(results) = sampler.compare(&name, traffic, &contenders)? else { continue };
            table.add(&name, Goal::Speed(TARGET), &results, |medians| {
                let names = ["automatic"].into_iter().chain(FORCED.map(|(name, _)| name));
                let figures =
                    names.map(|name| cell(medians.of(name).map(|time| traffic.figure(time))));
                let best = medians.best("forced ").map(|(_, time)| time);
                (speed(medians.of("automatic"), best), figures.collect())
            });
        }
    }
    Ok(table)
}
