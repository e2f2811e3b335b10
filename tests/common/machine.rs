//! What this machine offers the tests: RDMA devices, xpmem, and in the guest, links to cut.

use std::{fs, path::Path, process::Command, time::Duration};

use super::{Job, skip};

const DEVICES: &str = "/sys/class/infiniband";

/// Whether this is the throw-away machine of `scripts/guest`.
pub fn is_guest() -> bool {
    Path::new("/run/nearwire-guest").exists()
}

/// `time`, or as much longer as emulation needs.
pub fn stretch(time: Duration) -> Duration {
    if is_guest() { time * 4 } else { time }
}

/// The RDMA devices that have an active port, in order. In the guest a test may have cut a link,
/// so there it is all of them: every process of a job must get the same answer.
pub fn devices() -> Vec<String> {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    let is_active = |port: fs::DirEntry| {
        fs::read_to_string(port.path().join("state")).is_ok_and(|state| state.contains("ACTIVE"))
    };
    let mut names: Vec<_> = entries(DEVICES.as_ref())
        .filter(|device| is_guest() || entries(&device.path().join("ports")).any(is_active))
        .map(|device| device.file_name().into_string().unwrap())
        .collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    names
}

/// The share of rank `index` of `ranks`, for `NEARWIRE_DEVICES`. Of six devices, two ranks get
/// `rxe0,rxe1,rxe2` and `rxe3,rxe4,rxe5`. Real cards need not reach each other, so outside the
/// guest every rank gets them all.
pub fn devices_of(index: usize, ranks: usize) -> String {
    let devices = devices();
    match devices.len() / ranks {
        each if each > 0 && is_guest() => devices[index * each..][..each].join(","),
        _ => devices.join(","),
    }
}

#[allow(unsafe_code)]
pub fn has_xpmem() -> bool {
    // SAFETY: libxpmem runs no code as it loads.
    Path::new("/dev/xpmem").exists() && unsafe { libloading::Library::new("libxpmem.so.0") }.is_ok()
}

/// Whether this is the guest, where a test may change the system. If not, the test is skipped.
pub fn need_guest() -> bool {
    need(is_guest(), "it runs only in the guest, as `make test-guest` does")
}

/// Whether there are `count` RDMA devices. If not, the test is skipped.
pub fn need_devices(count: usize) -> bool {
    need(devices().len() >= count, &format!("it needs {count} RDMA device(s); the guest has them"))
}

/// Whether the xpmem module is loaded. If not, the test is skipped.
pub fn need_xpmem() -> bool {
    need(has_xpmem(), "it needs /dev/xpmem and libxpmem.so.0")
}

fn need(offered: bool, why: &str) -> bool {
    if !offered && !Job::is_child() {
        skip(why);
    }
    offered
}

/// The guest's links. Link `n` carries device `rxeN`. Make this outside the job's closures, and use
/// it anywhere: when the test ends, however it ends, every link is up and unlimited again.
pub struct Links(());

impl Links {
    /// `None`, and the test is skipped, unless this is a guest with `count` links.
    pub fn take(count: usize) -> Option<Self> {
        (need_guest() && need_devices(count)).then(|| Self(()))
    }

    pub fn cut(&self, link: usize) {
        assert!(run(&format!("ip link set rail{link} down")));
    }

    pub fn restore(&self, link: usize) {
        assert!(run(&format!("ip link set rail{link} up")));
    }

    /// Limits what `link` sends to `rate`, such as `40mbit`. A device that talks to itself is not
    /// limited. Outside a job's closures, only the supervisor acts.
    pub fn limit(&self, link: usize, rate: &str) {
        let queue = format!("tbf rate {rate} burst 64k limit 64m");
        assert!(run(&format!("tc qdisc replace dev rail{link} root {queue}")));
    }

    /// Gives it the same address in 10.78.0.0/24 as it has in 10.77.0.0/24.
    pub fn add_second_subnet(&self, link: usize) {
        assert!(run(&format!("ip address add 10.78.0.{}/24 dev rail{link}", link + 1)));
    }

    /// Loses the IP packets that it sends to 10.77.0.0/24.
    pub fn drop_first_subnet(&self, link: usize) {
        assert!(run("modprobe -a sch_prio cls_u32"));
        assert!(run(&format!("tc qdisc add dev rail{link} root handle 1: prio")));
        assert!(run(&format!("tc qdisc add dev rail{link} parent 1:3 netem loss 100%")));
        let filter = "protocol ip u32 match ip dst 10.77.0.0/24 flowid 1:3";
        assert!(run(&format!("tc filter add dev rail{link} parent 1: {filter}")));
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        for link in 0..devices().len() {
            run(&format!("ip link set rail{link} up"));
            // This fails where there was no limit.
            run(&format!("tc qdisc del dev rail{link} root"));
        }
        run("ip address flush to 10.78.0.0/24");
    }
}

/// Runs a command that changes the system. A child on the way to its role repeats the test's
/// earlier steps, which the supervisor has taken already.
fn run(line: &str) -> bool {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    Job::is_passing() || command.args(words).output().is_ok_and(|output| output.status.success())
}
