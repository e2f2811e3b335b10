//! `nearwire perftest`: the roles, timing method and output of UCX's `ucx_perftest`.

mod args;
mod fresh;
mod link;
mod loops;
mod memory;
mod meter;
mod pair;
mod params;
mod pattern;
mod report;
mod reused;

use std::{env, time::Duration};

use anyhow::Result;
use nearwire::{Context, numa};

use self::params::Plan;
pub use self::{
    args::Args,
    meter::Row,
    pair::{Pair, Role},
    params::{Buffers, Params, Test},
};
use crate::note;

/// Warm-up stops after this long, even if `-w` is not reached.
const WARM_UP_TIME: Duration = Duration::from_millis(100);

pub fn main(args: &Args) -> Result<()> {
    // A worker places its memory by where its thread runs, so pinning comes first.
    if !args.cpus.is_empty() {
        numa::pin(&args.cpus)?;
    }
    let context = Context::new()?;
    let worker = context.worker()?;
    let ours = worker.address();

    let (role, plan, theirs) = if args.loopback {
        (Role::Loopback, args.test.plan()?, ours)
    } else if let Some(host) = &args.host {
        let plan = args.test.plan()?;
        (Role::Client, plan, link::call(host, args.port, args.ipv6, &plan, &ours)?)
    } else {
        let (plan, theirs) = link::serve(args.port, args.ipv6, &ours)?;
        (Role::Server, plan, theirs)
    };
    run(&mut Pair::new(context, worker, &theirs, role)?, role, &plan, args)
}

fn run(pair: &mut Pair, role: Role, plan: &Plan, args: &Args) -> Result<()> {
    let report = &args.report;
    let prints_results = role != Role::Server;
    report.header(&plan.params, role)?;

    let mut test = pair.prepare(&plan.params, args.corrupt)?;
    test.warm_up(plan.warm_up, WARM_UP_TIME)?;
    let mut interim = |row: &Row| if prints_results { report.interim(row) } else { Ok(()) };
    let row = test.measure(plan.iterations, report.percentile, &mut interim)?;
    drop(test);

    if prints_results {
        report.last(&row)?;
    }
    let receives = role != Role::Client || plan.params.test.is_ping_pong();
    if receives && logs_info() {
        note(format_args!("info: {}", pair.summary()?));
    }
    Ok(())
}

fn logs_info() -> bool {
    let level = env::var("NEARWIRE_LOG").unwrap_or_default();
    matches!(level.trim().to_ascii_lowercase().as_str(), "info" | "debug")
}
