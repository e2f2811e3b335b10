//! `nearwire perftest -b`, run as its users run it.
#![cfg(feature = "cli")]

use std::{
    fs,
    io::{self, BufRead, BufReader},
    process::{Command, Output, Stdio},
};

const TYPES: (&str, &[u8]) = ("types", b"lat -t tag_lat -n 11\nbw -t tag_bw\n");
const SIZES: (&str, &[u8]) = ("sizes", b"8 -s 8\nlarge -s 300k -n 13 --fresh -R 99\n");
/// The later file overrides the earlier, and that the command line's `-n 7`.
const ROWS: [&str; 4] = ["lat,8,  11", "lat,large,  13", "bw,8,   7", "bw,large,  13"];

fn perftest(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    command
        .arg("perftest")
        .args(flags.split_whitespace())
        .env_clear()
        .env("NEARWIRE_INTERFACES", "lo");
    command
}

fn run(flags: &str, files: &[(&str, &[u8])]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = perftest(&format!("-n 7 -w 1 {flags}"));
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
        command.arg("-b").arg(folder.path().join(name));
    }
    command.output().unwrap()
}

/// What a run printed, less the rows that appear only on a slow machine.
fn lines(output: Output) -> Vec<String> {
    assert!(output.status.success(), "{output:?}");
    let stdout = String::from_utf8(output.stdout).unwrap();
    stdout.lines().filter(|line| !line.contains("[thread 0]")).map(String::from).collect()
}

/// The names and the iterations of each line of CSV.
fn csv(flags: &str, files: &[(&str, &[u8])]) -> Vec<String> {
    let lines = lines(run(&format!("-v {flags}"), files));
    lines.iter().map(|line| line.rsplitn(8, ',').last().unwrap().into()).collect()
}

#[track_caller]
fn refused(files: &[(&str, &[u8])], message: &str) {
    let Output { status, stdout, stderr } = run("-l", files);
    let stderr = String::from_utf8(stderr).unwrap();
    assert!(stderr.contains(message), "{message:?} is not in {stderr:?}");
    assert_eq!((status.code(), stdout.len(), stderr.lines().count()), (Some(1), 0, 1), "{stderr}");
}

#[test]
fn files_cross_and_later_flags_win() {
    let lines = csv("-l", &[TYPES, SIZES]);
    assert_eq!(lines[0], "types,sizes,iterations");
    assert_eq!(lines[1..], ROWS);
}

#[test]
fn the_server_runs_the_batch_of_its_client() {
    let mut server = perftest("-p 0").stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdout, mut line) = (BufReader::new(server.stdout.take().unwrap()), String::new());
    stdout.read_line(&mut line).unwrap();
    let port = line.trim_matches(|c: char| !c.is_ascii_digit());
    let rows = std::panic::catch_unwind(|| csv(&format!("127.0.0.1 -p {port}"), &[TYPES, SIZES]));
    if rows.is_err() {
        server.kill().unwrap();
    }
    let described = io::read_to_string(stdout).unwrap();
    assert!(server.wait().unwrap().success());
    assert_eq!(rows.unwrap()[1..], ROWS);
    let values = |title| {
        let lines = described.lines().filter_map(|line| line.strip_prefix(title));
        lines.map(|value| value.trim_matches([' ', '|'])).collect::<Vec<_>>()
    };
    assert_eq!(values("| Message size:"), ["8", "307200", "8", "307200"]);
    assert_eq!(values("| Window size:"), ["1", "1", "32", "32"]);
}

#[test]
fn the_table_names_each_test() {
    let table = lines(run("-l", &[TYPES, SIZES]));
    let rule = "+lat/large-----+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
    assert_eq!((table.len(), &*table[7]), (13, rule));
    assert!(table[8].starts_with("Final:                    13 "));

    let table = lines(run("-l -f", &[TYPES, SIZES]));
    assert_eq!(table.len(), 9);
    assert!(table[6].starts_with("lat/large                          13 "));
}

#[test]
fn a_file_from_any_editor_reads_the_same() {
    let typed = b"\xef\xbb\xbf lat\t-t TAG_LAT  -n 11 \r\n\r\n  # caf\xe9\rbw -t tag_bw # the last";
    assert_eq!(csv("-l", &[("types", typed), SIZES])[1..], ROWS);
}

#[test]
fn names_stay_text_in_csv() {
    let file = ("@a,b", &b"=1+1 -t tag_lat\nx,\"y\" -t tag_lat\n"[..]);
    assert_eq!(csv("-l", &[file]), ["\"'@a,b\",iterations", "'=1+1,   7", "\"x,\"\"y\"\"\",   7"]);
}

#[test]
fn a_bad_line_is_refused_before_any_test_runs() {
    let long = format!("long {}", "-s 8 ".repeat(500));
    for (line, message) in [
        ("x -s eight", "invalid value 'eight'"),
        ("x -s", "a value is required"),
        ("x -c 0", "unexpected argument '-c'"),
        ("x -h", "unexpected argument '-h'"),
        ("two words -s 8", "unexpected argument 'words'"),
        ("-s 8", "the line starts with -s"),
        ("x\x1b[2J", "the line is not plain text"),
        ("x -n 0", "-n must be at least 1"),
        (&long, "the line is longer than 2048"),
    ] {
        let text = format!("good -s 8\r\n\n{line}\n");
        refused(&[TYPES, ("sizes", text.as_bytes())], &format!("sizes:3: {message}"));
    }
    refused(&[SIZES], "sizes:1: choose a test");
}

#[test]
fn tests_that_cannot_run_here_are_named_and_the_rest_run() {
    let types = b"gpu -t tag_lat -m cuda\nhost -t tag_lat -D iov -s 8:2\nlow -t am_lat -D short\n";
    let Output { status, stdout, stderr } = run("-l -f -v", &[("types", types)]);
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!((status.code(), stdout.lines().count()), (Some(1), 2), "{stdout}{stderr}");
    assert!(stdout.contains("\nhost,   7,"), "{stdout}");
    for message in ["gpu: -m cuda has no meaning", "low: am_lat tests", "2 of the batch's tests"] {
        assert!(stderr.contains(message), "{stderr}");
    }
}

#[test]
fn limits_and_empty_files_are_named() {
    refused(&[("empty", b"# nothing\n")], "empty holds no test");
    refused(&[("huge", &vec![b'\n'; (1 << 20) + 1])], "huge is longer than 1048576 bytes");
    refused(&[TYPES; 13], "more than 4096 tests");
    refused(&[("one", &b"lat -t tag_lat"[..]); 33], "more than 32 batch files");
    let stderr = perftest("-l -b /nonexistent").output().unwrap().stderr;
    assert!(String::from_utf8(stderr).unwrap().contains("cannot read the batch file /nonexistent"));
}
