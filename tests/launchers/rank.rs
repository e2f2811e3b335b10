//! What a rank does. Each reports on stdout, in lines that start with `@`.

use std::{env, io::Write, process};

use nearwire::{Job, Op, numa::Topology};
use rustix::process::{Signal, getpid, kill_process};

use crate::common::system;

fn say(line: String) {
    std::io::stdout().write_all(format!("\n@{line}\n").as_bytes()).unwrap();
}

/// With no `ROLE`, this is the test of a job without a launcher.
#[test]
fn play() {
    let role = env::var("ROLE").ok();
    let mut job = Job::from_env().unwrap_or_else(|error| {
        say(format!("error: {error}"));
        process::exit(9)
    });
    let last = job.rank() + 1 == job.size();
    match role.as_deref() {
        None => {
            assert_eq!((job.rank(), job.size(), job.local_size()), (0, 1, 1));
            assert!(job.endpoint(1).unwrap_err().to_string().contains("no such rank"));
            assert_eq!(job.rank_of(Job::from_env().unwrap().endpoint(0).unwrap()), None);
            ring(&mut job);
        }
        Some("ring") => ring(&mut job),
        Some("twice") => say(Job::from_env().unwrap_err().to_string()),
        Some("fork") => {
            let (child, mut job) = system::fork(job, drop);
            rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty()).unwrap();
            ring(&mut job);
        }
        Some("killed") if last => kill_process(getpid(), Signal::KILL).unwrap(),
        Some("panics") if last => panic!("on purpose"),
        Some("exits") if last => process::exit(0),
        // No link names the last rank, so only the launcher can end this.
        Some(_) => _ = job.recv(0, &mut []),
    }
}

/// Each rank tells the next where it is.
fn ring(job: &mut Job) {
    // The service thread may have answered a faster rank.
    if std::env::var_os("NEARWIRE_SERVICE").is_some() {
        assert_eq!(system::rings(), [], "no link is open before its first use");
    }
    let (rank, size) = (job.rank(), job.size());
    let world = job.world().unwrap();
    assert_eq!(
        (world.rank(), world.size(), world.endpoint(0).ok()),
        (rank, size, job.endpoint(0).ok())
    );
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let here = format!("{:?}", Topology::discover().unwrap().here());
    let (to, mut theirs) = (job.endpoint(next).unwrap(), [0; 200]);
    job.send(to, rank as u64, here.as_bytes()).unwrap();
    let status = job.recv(previous as u64, &mut theirs).unwrap();
    assert_eq!(job.rank_of(status.source), Some(previous));
    assert_eq!(format!("{:?}", job.place(previous).unwrap()).as_bytes(), &theirs[..status.len]);
    assert_eq!((job.host(previous).unwrap(), job.local_size()), (0, size));
    let mut sum = [rank];
    world.allreduce_in_place(job, &mut sum, Op::Sum).unwrap();
    assert_eq!(sum, [(0..size).sum::<usize>()]);
    say(format!("{rank} of {size}"));
}
