//! Notes that the processes of a job leave each other, without the library under test.
//!
//! A note is a symbolic link in the job's working directory. It appears whole, outlives its writer,
//! and takes no descriptor to write or read.

use std::{fmt::Debug, fs, os::unix::fs::symlink, str::FromStr, thread::sleep, time::Duration};

pub const POLL: Duration = Duration::from_millis(1);

pub fn write(name: &str, value: impl ToString) {
    symlink(value.to_string(), name).unwrap();
}

/// Waits for a note. No worker makes progress meanwhile.
pub fn read<T: FromStr<Err: Debug>>(name: &str) -> T {
    wait(name);
    fs::read_link(name).unwrap().to_str().unwrap().parse().unwrap()
}

pub fn announce(event: &str) {
    write(event, true);
}

pub fn has(name: &str) -> bool {
    fs::symlink_metadata(name).is_ok()
}

/// Waits for an event. No worker makes progress meanwhile.
pub fn wait(event: &str) {
    while !has(event) {
        sleep(POLL);
    }
}
