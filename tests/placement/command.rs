//! `nearwire placement`, run as its users run it.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use nearwire::placement::Results;
use rustix::process::{Pid, Signal, kill_process};

use crate::two_cpus;

fn placement(directory: &Path, flags: &str) -> Command {
    let mut command = Command::new("/usr/bin/env");
    // A shell's background jobs inherit it ignored.
    command.args(["--default-signal=INT", env!("CARGO_BIN_EXE_nearwire")]);
    command.env_clear().current_dir(directory).arg("placement").args(flags.split(' '));
    command
}

/// Standard output, or the error.
fn finish(directory: &Path, flags: &str) -> Result<String, String> {
    let output = placement(directory, flags).output().unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{flags}: {output:?}"),
    }
}

#[test]
fn a_run_leaves_results_that_give_the_same_report_again_and_are_never_overwritten() {
    let (Some([a, b]), directory) = (two_cpus(), tempfile::tempdir().unwrap()) else { return };
    let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
    let flags = format!(
        "-o out --pairs {b}:{a} --movers Ring,AUTO,ring --sizes 8,16K:32k --data hot --repeats 1 \
         --time 0 --map-cpus 1"
    );
    let advice = finish(directory.path(), &flags).unwrap();
    assert!(advice.contains("It takes 6 rounds") && advice.contains("out/report.html"), "{advice}");
    // The columns' names, six cases for each kind of memory, and the one cell of the heat map.
    assert_eq!(read("out/results.csv").lines().count(), 14);
    assert_eq!(read("out/results.csv").matches(",malloc,").count(), 6);
    assert!(read("out/report.html").contains("One-way latency"));

    let json = read("out/results.json");
    assert!(finish(directory.path(), &flags).unwrap_err().contains("holds earlier results"));
    finish(directory.path(), "--from out/results.json -o again").unwrap();
    assert_eq!(read("again/report.html"), read("out/report.html"));
    assert_eq!(read("out/results.json"), json);
}

#[test]
fn a_run_that_is_interrupted_or_killed_keeps_its_samples() {
    for signal in two_cpus().into_iter().flat_map(|_| [Signal::INT, Signal::KILL]) {
        let directory = tempfile::tempdir().unwrap();
        let mut command = placement(directory.path(), "-o . --sizes 8 --repeats 1000 --map-cpus 0");
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let count = || Results::read(directory.path()).map_or(0, |it| it.samples().len());
        while count() < 2 && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(5));
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        let status = child.wait().unwrap();
        let read = |name| fs::read_to_string(directory.path().join(name)).unwrap();
        let rows = read("results.csv").lines().count() - 1;
        assert!(count() >= 2 && [rows, rows + 1].contains(&count()));
        if signal == Signal::INT {
            assert_eq!(status.code(), Some(130));
            assert!(read("report.html").contains(&format!("<dd>{rows}, in up to 1000 rounds")));
        }
    }
}

#[test]
fn bad_input_is_refused_with_its_cure_before_anything_is_written() {
    let (Some([a, _]), directory) = (two_cpus(), tempfile::tempdir().unwrap()) else { return };
    for (flags, cure) in [
        ("--pairs 0,1", "such as 0:1"),
        ("--pairs 0:99999", "not among those allowed"),
        (&format!("--pairs {a}:{a}"), "two different CPUs"),
        ("--sizes 0", "start from 1"),
        ("--sizes 1m:4k", "must rise"),
        ("--sizes 2g", "from 1 to 1g"),
        ("--movers rnig", "ring, mapped"),
        ("--movers mapped --buffers malloc", "needs buffers of the heap"),
        ("--memory node:4000", "does not exist"),
        ("--repeats 0", "from 1 to 1000"),
        ("--time 18446744073709551615", "10 s at most"),
        ("--repeats 1000 --sizes 1:1g,3:1g,5:1g,7:1g,9:1g,11:1g,13:1g,15:1g", "over a million"),
        ("-o /dev/null/x", "/dev/null/x"),
        ("--from absent", "results.json of `nearwire placement`"),
        ("--from . --repeats 3", "cannot be used with"),
    ] {
        let error = finish(directory.path(), flags).unwrap_err();
        assert!(error.contains(cure), "{flags}: {error}");
    }
    assert!(finish(directory.path(), "--dry-run").unwrap().contains("measurements, in about"));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
