//! `nearwire perftest`: the roles, timing method and output of UCX's `ucx_perftest`.

mod agenda;
mod args;
mod batch;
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

use anyhow::{Context as _, Result};
use nearwire::{Context, numa};

use self::agenda::Item;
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

    let (role, items, theirs) = if args.loopback {
        (Role::Loopback, agenda::of(args)?, ours)
    } else if let Some(host) = &args.host {
        let items = agenda::of(args)?;
        let plans: Vec<_> = items.iter().map(|item| item.plan).collect();
        (Role::Client, items, link::call(host, args.port, args.ipv6, &plans, &ours)?)
    } else {
        let (plans, theirs) = link::serve(args.port, args.ipv6, &ours)?;
        let item = |plan| Item { names: Vec::new(), plan, percentile: args.report.percentile };
        (Role::Server, plans.into_iter().map(item).collect(), theirs)
    };

    let mut pair = Pair::new(context, worker, &theirs, role)?;
    if role != Role::Server {
        args.report.header(args.test.params().as_ref(), role, &args.batches)?;
    }
    for item in &items {
        match run(&mut pair, role, item, args) {
            failed @ Err(_) if !item.names.is_empty() => failed.context(item.names.join("/"))?,
            result => result?,
        }
    }
    let receives = role != Role::Client || items.iter().any(|i| i.plan.params.test.is_ping_pong());
    if receives && logs_info() {
        note(format_args!("info: {}", pair.summary()?));
    }
    Ok(())
}

fn run(pair: &mut Pair, role: Role, item: &Item, args: &Args) -> Result<()> {
    let (Item { names, plan, percentile }, report) = (item, &args.report);
    let prints_results = role != Role::Server;
    if prints_results {
        report.announce(names)?;
    } else {
        report.header(Some(&plan.params), role, &[])?;
    }

    let mut test = pair.prepare(&plan.params, args.corrupt)?;
    test.warm_up(plan.warm_up, WARM_UP_TIME)?;
    let mut interim = |row: &Row| if prints_results { report.interim(names, row) } else { Ok(()) };
    let row = test.measure(plan.iterations, *percentile, &mut interim)?;
    drop(test);

    if prints_results { report.last(names, &row) } else { Ok(()) }
}

fn logs_info() -> bool {
    let level = env::var("NEARWIRE_LOG").unwrap_or_default();
    matches!(level.trim().to_ascii_lowercase().as_str(), "info" | "debug")
}
