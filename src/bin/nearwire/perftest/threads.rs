//! `-T`: the same test between several pairs of workers at once.

use std::{
    sync::{Arc, Barrier, mpsc::channel},
    thread,
};

use anyhow::{Context as _, Result};
use nearwire::{Address, numa};

use super::{Pair, Params, Role, Row, pair::swap};

enum Event {
    Address(Address),
    Interim(Row),
    Last(Row),
}

/// Returns each thread's last row, or the first failure. The others are then left running, since
/// they may be waiting for the one that failed.
pub fn run(
    pair: &mut Pair,
    params: &Params,
    cpus: &[usize],
    interim: impl Fn(usize, &Row) -> Result<()>,
) -> Result<Vec<Row>> {
    let count = params.threads;
    let (report, events) = channel();
    let start = Arc::new(Barrier::new(count));
    let mut threads = Vec::new();
    for index in 0..count {
        let (context, role, params) = (pair.context.clone(), pair.role, params.clone());
        let cpu = cpus.get(index).copied().filter(|_| cpus.len() >= count);
        let (report, start) = (report.clone(), Arc::clone(&start));
        let (to_thread, peer) = channel();
        let report = move |event| _ = report.send((index, event));
        let test = move |report: &dyn Fn(Result<Event>)| {
            cpu.map_or(Ok(()), |cpu| numa::pin(&[cpu]))?;
            let worker = context.worker()?;
            report(Ok(Event::Address(worker.address())));
            let mut pair = Pair::new(context, worker, &peer.recv()?, role)?;
            let mut on_row = |row: &Row| {
                report(Ok(Event::Interim(*row)));
                Ok(())
            };
            pair.run(&params, || _ = start.wait(), &mut on_row).map(Event::Last)
        };
        let thread = thread::Builder::new().spawn(move || report(test(&report)));
        threads.push(thread.context("cannot start a thread; lower -T")?);
        if let Event::Address(ours) = events.recv()?.1? {
            let theirs = match role {
                Role::Loopback => ours,
                _ => Address::from_bytes(&swap(&mut pair.worker, pair.peer, ours.to_bytes())?)?,
            };
            to_thread.send(theirs)?;
        }
    }

    drop(report);
    let mut rows = vec![Row::default(); count];
    for (index, event) in events {
        match event.with_context(|| format!("thread {index}"))? {
            Event::Interim(row) => interim(index, &row)?,
            Event::Last(row) => rows[index] = row,
            Event::Address(_) => {}
        }
    }
    threads.into_iter().try_for_each(|thread| thread.join().ok()).context("a thread panicked")?;
    Ok(rows)
}
