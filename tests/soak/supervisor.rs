//! Deals the blows, and watches the memory and descriptors of the ranks that it never ends.

use std::{
    env, fs, io,
    path::Path,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use wait_timeout::ChildExt;

use crate::{
    RANKS,
    common::{MIB, machine, system},
    roster,
};

/// Tells a process its life's number.
pub const LIFE: &str = "SOAK_LIFE";
/// These ranks are only ever stopped.
const ELDERS: usize = 4;
const LINKS: usize = 6;
/// A shorter run is still warming up when it ends.
const LEAST_WATCHED: u64 = 120;

struct Life {
    number: usize,
    child: Child,
}

impl Life {
    fn start(directory: &Path, number: usize) -> Self {
        roster::register(directory, number);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "soak", "--nocapture"]).env(LIFE, number.to_string());
        command.env("NEARWIRE_INTERFACES", "lo");
        if machine::is_guest() {
            command.env("NEARWIRE_DEVICES", machine::devices_of(number % 2, 2));
            let lanes = if number.is_multiple_of(3) { "rdma" } else { "rdma,tcp" };
            command.env("NEARWIRE_LANES", lanes).env("NEARWIRE_RDMA_TIMEOUT", "60s");
        } else if number % 5 == 3 {
            command.env("NEARWIRE_MOVERS", "ring");
        } else if number % 5 == 1 {
            command.env("NEARWIRE_LANES", "tcp");
        }
        Self {
            number,
            child: command.current_dir(directory).stdout(Stdio::piped()).spawn().unwrap(),
        }
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for one that has been struck off, and returns the payloads that it checked.
    fn end(mut self) -> u64 {
        let status = self.child.wait_timeout(machine::stretch(Duration::from_secs(60))).unwrap();
        assert!(
            status.is_some_and(|it| it.success()),
            "life {} ended with {status:?}",
            self.number
        );
        let said = io::read_to_string(self.child.stdout.take().unwrap()).unwrap();
        said.lines().find_map(|line| line.strip_prefix("checked ")?.parse().ok()).unwrap()
    }

    /// Its resident bytes, and its descriptors.
    fn holdings(&self) -> [usize; 2] {
        let process = format!("/proc/{}", self.child.id());
        let kib: usize = system::proc_field(&format!("{process}/status"), "VmRSS").parse().unwrap();
        [kib << 10, fs::read_dir(format!("{process}/fd")).unwrap().count()]
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub fn run(seconds: u64, seed: u64) {
    let links = machine::is_guest().then(|| machine::Links::take(LINKS).unwrap());
    let directory = tempfile::tempdir().unwrap();
    let (directory, mut random) = (directory.path(), fastrand::Rng::with_seed(seed));
    let mut lives = Vec::from_iter((0..RANKS).map(|rank| Life::start(directory, rank)));
    let (mut leaving, mut samples, mut blows) = (Vec::new(), Vec::new(), [0; 3]);
    let (start, mut checked) = (Instant::now(), 0);

    while start.elapsed().as_secs() < seconds {
        let blow = random.usize(..blows.len());
        let rank = random.usize(if blow == 0 { 0 } else { ELDERS }..RANKS);
        let link = random.usize(..LINKS);
        links.iter().for_each(|links| links.cut(link));
        let pause = Duration::from_millis(random.u64(..if links.is_some() { 8000 } else { 600 }));
        if blow == 0 {
            lives[rank].signal(Signal::STOP);
            sleep(pause);
            lives[rank].signal(Signal::CONT);
        } else {
            roster::strike_off(directory, lives[rank].number);
            let next = Life::start(directory, lives[rank].number + RANKS);
            let last = std::mem::replace(&mut lives[rank], next);
            // Dropping it kills it.
            leaving.extend((blow == 1).then_some(last));
            sleep(pause);
        }
        blows[blow] += 1;
        links.iter().for_each(|links| links.restore(link));
        sleep(pause);

        for Life { number, child } in &mut lives {
            assert_eq!(child.try_wait().unwrap(), None, "life {number} has failed");
        }
        let gone = leaving.extract_if(.., |life| life.child.try_wait().unwrap().is_some());
        checked += gone.map(Life::end).sum::<u64>();
        samples.push(Vec::from_iter(lives[..ELDERS].iter().map(Life::holdings)));
    }

    lives.iter().for_each(|life| roster::strike_off(directory, life.number));
    let counts = Vec::from_iter(lives.into_iter().chain(leaving).map(Life::end));
    assert!(counts[..ELDERS].iter().all(|&count| count != 0), "a rank has done nothing");
    checked += counts.iter().sum::<u64>();
    let [stops, exits, kills] = blows;
    println!("{checked} payloads checked, through {kills} kills, {exits} exits and {stops} stops");
    if seconds >= LEAST_WATCHED {
        (0..ELDERS).for_each(|rank| assert_flat(rank, &samples));
    }
}

/// Compares the medians of the second quarter and the last.
fn assert_flat(rank: usize, samples: &[Vec<[usize; 2]>]) {
    let median = |quarter: usize, what: usize| {
        let quarter = samples.chunks_exact(samples.len() / 4).nth(quarter).unwrap();
        let mut values = Vec::from_iter(quarter.iter().map(|sample| sample[rank][what]));
        values.sort_unstable();
        values[values.len() / 2]
    };
    let [(bytes, last_bytes), (files, last_files)] =
        [0, 1].map(|it| (median(1, it), median(3, it)));
    println!(
        "rank {rank}: {} then {} MiB, {files} then {last_files} descriptors",
        bytes / MIB,
        last_bytes / MIB
    );
    assert!(last_bytes <= bytes + bytes / 8 && last_files <= files + 4, "rank {rank} grows");
}
