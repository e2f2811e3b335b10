//! `nearwire route`, `calibrate` and `info`, run as their users run them.

use std::{fs, process::Command};

use nearwire::{Mover, numa};
use serde_json::{Value, json};

use crate::{EPYC, common::skip, machines::xml};

/// Leading `NAME=value` words are the environment. Gives standard output, or the error.
fn nearwire(words: &str, last: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    command.env_clear().envs(words.split(' ').map_while(|word| word.split_once('=')));
    command.args(words.split(' ').skip_while(|word| word.contains('=')));
    let output = command.args((!last.is_empty()).then_some(last)).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    match output.status.code() {
        Some(0) => Ok(text(output.stdout)),
        Some(1) => Err(text(output.stderr)),
        _ => panic!("{words}: {output:?}"),
    }
}

/// The lane, the movers and the rails.
fn route(environment: &str, flags: &str, topology: &str) -> Value {
    let words = format!("{environment} route --json {flags} --topology");
    let answer: Value = nearwire(words.trim(), topology).unwrap().parse().unwrap();
    assert!(answer["why"].as_str().unwrap().len() > 20);
    json!([answer["lane"], answer["movers"], answer["rails"]])
}

#[test]
fn route_prints_one_object_for_a_size() {
    let shm = |mover| json!(["shm", [mover], []]);
    let card = |lane, mover| json!([lane, [mover], ["mlx5_0"]]);
    for (environment, flags, expected) in [
        ("", "--cpus 0,64 --size 0", shm("ring")),
        ("", "--cpus 0,64 --size 64k", shm("mapped")),
        ("", "--cpus 0,64 --size 128K", card("shm", "rdma")),
        ("", "--cpus 0-63,64-127 --size 1m", card("shm", "rdma")),
        ("", "--cpus 0-127,64 --size 1m", shm("mapped")),
        ("", "--cpus 0,64 --size 64k --buffers malloc", shm("ring")),
        ("", "--cpus 0,64 --size 128k --buffers malloc", card("shm", "rdma")),
        ("NEARWIRE_SERVICE=off", "--cpus 0,64 --size 1m --buffers malloc", shm("cma")),
        ("NEARWIRE_REGISTRATION_CACHE=0", "--cpus 0,64 --size 1m --buffers malloc", shm("cma")),
        ("", "--cpus 0,64 --size 1m --local-ranks 128", shm("mapped")),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=128", "--cpus 0,64 --size 1m", shm("mapped")),
        ("MPI_LOCALNRANKS=128 NEARWIRE_LOCAL_RANKS=2", "--size 1m", card("shm", "rdma")),
        ("NEARWIRE_MOVERS=rdma", "--cpus 0,1 --size 16k", card("shm", "rdma")),
        ("NEARWIRE_EAGER_LIMIT=1m", "--cpus 0,64 --size 1m", shm("ring")),
        ("NEARWIRE_LANES=rdma", "--cpus 0,1 --size 8", card("rdma", "ring")),
        ("", "--cpus 0 --remote --size 1m", card("rdma", "rdma")),
    ] {
        assert_eq!(route(environment, flags, EPYC), expected, "{environment} {flags}");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, xml(31.5, &[])).unwrap();
    let from_file = route("", "--cpus 0,2 --size 128k", file.path().to_str().unwrap());
    assert_eq!(from_file, card("shm", "rdma"));
}

#[test]
fn route_prints_a_table_with_its_reasons() {
    let table = nearwire("route --cpus 0,64 --topology", EPYC).unwrap();
    let row = |size| table.lines().find(|line| line.trim_start().starts_with(size)).unwrap();
    assert!(row("64 KiB ").contains("mapped") && row("128 KiB ").contains("mlx5_0:1"), "{table}");
    assert!(row("128 KiB:").contains("across sockets; loopback through mlx5_0"), "{table}");
}

#[test]
fn wrong_arguments_are_errors_that_name_the_cure() {
    for (words, last, cure) in [
        ("route --cpus 0,128 --topology", EPYC, "choose among 0-127"),
        ("route --cpus 9-3,1 --topology", EPYC, "backwards"),
        ("route --cpus 0", "", "as in 0,1"),
        ("route --size 1q", "", "not a size"),
        ("route --local-ranks 0", "", "1.."),
        ("route --topology absent.xml", "", "absent.xml: No such file"),
        ("route --profile absent.toml", "", "`nearwire calibrate` writes one"),
        ("calibrate --max-size 8k", "", "from 16k"),
        ("NEARWIRE_PLACEMENT=node:4000 info", "", "node 4000 does not exist"),
        ("NEARWIRE_PLACEMENT=sendre info", "", "nearest valid value is sender"),
    ] {
        let error = nearwire(words, last).unwrap_err();
        assert!(error.contains(cure), "{words}: {error}");
    }
}

#[test]
fn calibrate_writes_a_profile_that_route_uses() {
    if numa::allowed_cpus().len() < 2 {
        return skip("it needs two CPUs");
    }
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("profile.toml");
    let (file, calibrate) = (file.to_str().unwrap(), "calibrate --time 1 --max-size 32k -o");
    assert!(nearwire(calibrate, &format!("{file}/x")).unwrap_err().contains("cannot write"));
    nearwire(calibrate, file).unwrap();
    let profile = fs::read_to_string(file).unwrap();
    assert!(profile.contains("\"ring\"") && profile.contains("\"mapped\""), "{profile}");
    let table = nearwire("route --size 32k --profile", file).unwrap();
    assert!(table.contains("GB/s, from the profile"), "{table}");
}

#[test]
fn info_says_of_each_mover_whether_it_is_there() {
    let info = nearwire("NEARWIRE_MOVERS=cma info", "").unwrap();
    let line =
        |start: &str| info.lines().find(|line| line.trim_start().starts_with(start)).unwrap();
    assert!(line("node ").contains("CPUs") && info.contains("\nRails\n  "), "{info}");
    assert!(line("ring").contains("available") && line("mapped").contains("NEARWIRE_MOVERS"));
    for mover in [Mover::Cma, Mover::Xpmem] {
        assert_eq!(
            line(mover.name()).contains("missing: "),
            nearwire::Config::default().obstacle(mover).is_some(),
            "{info}"
        );
    }
}
