//! Unchanged programs on two hosts that have only Ethernet.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::{
    common::hosts::{self, Hosts},
    launch::{Running, eventually, finish},
    library::{Mpi, Way},
    tree::Tree,
    ucp::ucx,
};

fn open_mpi_runs(way: Way) {
    let (Some(mut mpi), Some(hosts)) = (Mpi::open_mpi(), Hosts::new()) else { return };
    // Open MPI splits the path of its agent at spaces, and the tree's has some.
    let folder = tempfile::tempdir().unwrap();
    let [agent, launcher] = ["agent", "launcher"].map(|name| folder.path().join(name));
    let enter = format!("HOSTS={} exec '{}'", hosts.number, hosts::SCRIPT);
    let options = format!(
        "--host host0:2,{}:2 --mca plm_rsh_agent '{}' --mca oob_tcp_if_include eth0 --bind-to none",
        hosts::IPS[1],
        agent.display()
    );
    for (path, script) in [
        (&agent, format!("shift; {enter} host1 sh -c \"$*\"")),
        (
            &launcher,
            format!(
                "unset PRTE_MCA_plm_ssh_agent; {enter} host0 '{}' {options} \"$@\"",
                mpi.launcher.display()
            ),
        ),
    ] {
        fs::write(path, format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
    }
    mpi.launcher = launcher;
    let stats = mpi.passes(way, 4).stderr;
    assert!(stats.contains("TCP") && stats.contains("shared memory"), "{stats}");
}

#[test]
fn open_mpi_runs_across_hosts_under_exec() {
    open_mpi_runs(Way::Exec);
}

#[test]
#[ignore = "slow"]
fn open_mpi_runs_across_hosts_on_the_provider() {
    open_mpi_runs(Way::Provider);
}

#[test]
fn io_demo_runs_across_hosts_under_exec() {
    let (Some(ucx), Some(hosts), tree) = (ucx(), Hosts::new(), Tree::new()) else { return };
    // Tags, and then active messages. Both check their data.
    for (port, flags) in [("7001", &["-q"][..]), ("7002", &["-q", "-A"])] {
        let io_demo = |host| {
            let mut command = hosts.command(host);
            command.arg(tree.path("bin/nearwire")).arg("exec").arg(ucx.join("bin/io_demo"));
            command.args(["-p", port, "-d", "100:600000"]).args(flags).env("NEARWIRE_STATS", "1");
            command.envs((flags.len() == 1).then_some(("UCX_NET_DEVICES", "eth0")));
            command
        };
        let server = Running::start(&mut io_demo(0));
        let sockets = format!("/proc/{}/net/tcp", server.child.id());
        let listening = format!(":{:04X} ", port.parse::<u16>().unwrap());
        eventually(|| fs::read_to_string(&sockets).unwrap().contains(&listening));
        let ended =
            finish(io_demo(1).args(["-i", "300", "-w", "8", "-o", "read,write", hosts::IPS[0]]));
        ended.assert(0, "TCP");
        assert!(ended.stdout.contains("Client exit with status 'OK'"), "{ended:#?}");
    }
}
