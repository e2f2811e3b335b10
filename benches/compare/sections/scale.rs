//! What idle peers and posted receives cost, and what receiving in place saves.

use anyhow::Result;

use super::row;
use crate::{
    contender::{
        Contender,
        Traffic::{self, PingPong, Stream},
    },
    sampler::Sampler,
    table::{Goal, Table},
    workloads::STREAM_SIZE,
};

/// The name, the traffic, the target, and the workloads of the case and of its baseline.
const ROWS: [(&str, Traffic, Goal, [&str; 2]); 5] = [
    ("latency with 128 idle peers / none", PingPong(8), Goal::Time(1.1), ["idle 128", "idle 0"]),
    (
        "match among 10000 receives / 10, all hit at random",
        Stream(0),
        Goal::Time(2.0),
        ["posted 10000", "posted 10"],
    ),
    (
        "the same, with 10 tags in use",
        Stream(0),
        Goal::Unset,
        ["posted --busy 10 10000", "posted 10"],
    ),
    (
        "4088 B unread: in place / copied",
        Stream(STREAM_SIZE),
        Goal::Unset,
        ["stream --in-place", "stream"],
    ),
    (
        "4088 B read: in place / copied",
        Stream(STREAM_SIZE),
        Goal::Unset,
        ["stream --read --in-place", "stream --read"],
    ),
];

pub fn run(sampler: &mut Sampler) -> Result<Table> {
    let mut table = Table::new("Scale", "each row's second case", &["first case", "second case"]);
    for (name, traffic, goal, [case, baseline]) in ROWS {
        let contenders = [Contender::workload(case)?, Contender::workload(baseline)?];
        let Some(results) = sampler.compare(name, traffic, &contenders)? else { continue };
        table.add(name, goal, &results, |medians| {
            row(traffic, [medians.of(case), medians.of(baseline)])
        });
    }
    Ok(table)
}
