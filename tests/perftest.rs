//! The `nearwire` command, run as its users run it.
#![cfg(feature = "cli")]

#[path = "common/port.rs"]
mod port;

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command, Stdio},
};

use port::free_port;

const CSV_HEADER: &str =
    "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
const ENDLESS: &str = "-n 1000000000000";

fn nearwire(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nearwire"));
    command.args(words.split_whitespace()).env_clear().env("NEARWIRE_INTERFACES", "lo");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn perftest(flags: &str) -> Command {
    nearwire(&format!("perftest {flags}"))
}

/// A running command, killed if its test fails first.
struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Process {
    fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    fn line_starting(&mut self, start: &str) -> String {
        let mut lines = (&mut self.stdout).lines().map(Result::unwrap);
        lines.find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("no line {start:?}"))
    }

    /// The rest of stdout, and stderr.
    fn exits(mut self, code: i32) -> (String, String) {
        let stdout = io::read_to_string(&mut self.stdout).unwrap();
        let stderr = io::read_to_string(self.child.stderr.take().unwrap()).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{stdout}{stderr}");
        (stdout, stderr)
    }

    fn succeeds(self) -> String {
        self.exits(0).0
    }

    #[track_caller]
    fn fails_with(self, message: &str) {
        let (_, stderr) = self.exits(1);
        assert!(stderr.contains(message), "{message:?} is not in {stderr:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn run(flags: &str) -> Process {
    Process::start(&mut perftest(flags))
}

fn listen(command: &mut Command) -> (Process, u16) {
    let mut server = Process::start(command.args(["-p", "0"]));
    let line = server.line_starting("Waiting for connection on port");
    (server, line.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap())
}

fn server() -> (Process, u16) {
    listen(&mut perftest(""))
}

fn client(port: u16, flags: &str) -> Process {
    run(&format!("127.0.0.1 -p {port} {flags}"))
}

fn pair(flags: &str) -> (Process, Process) {
    let (server, port) = server();
    (server, client(port, flags))
}

/// The numbers of the only row of `-f -v`.
fn csv_row(stdout: &str) -> [f64; 8] {
    let (_, row) = stdout.split_once(CSV_HEADER).expect("a header");
    let fields: Vec<f64> = row.split(',').map(|field| field.trim().parse().unwrap()).collect();
    fields.try_into().unwrap()
}

/// The line that a real client with these flags opens with, and that client, still waiting.
fn intercept(flags: &str) -> (Process, TcpStream, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = client(listener.local_addr().unwrap().port(), flags);
    let (stream, _) = listener.accept().unwrap();
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line).unwrap();
    (client, stream, line)
}

#[test]
fn every_kind_of_test_runs_between_processes() {
    for test in ["tag_lat", "tag_bw"] {
        for size in ["0", "13", "20k", "300001"] {
            for payload in ["", "--fresh", "--buffers malloc", "--buffers malloc --fresh"] {
                let (server, client) =
                    pair(&format!("-t {test} -s {size} {payload} -n 70 -w 3 -f -v"));
                assert_eq!(csv_row(&client.succeeds())[0], 70.0);
                server.succeeds();
            }
        }
    }
}

#[test]
fn active_messages_and_streams_run_with_each_of_their_flags() {
    let active = ["", "-V -H 40 -y", "-H 8k -V --buffers malloc -E sleep"];
    let stream = ["", "-V -r recv_data", "-V --buffers malloc -E sleep"];
    for (test, variants) in [
        ("ucp_am_lat", active),
        ("ucp_am_bw", active),
        ("stream_lat", stream),
        ("stream_bw", stream),
    ] {
        for (size, flags) in
            ["0", "13", "300001"].iter().flat_map(|size| variants.map(|v| (size, v)))
        {
            let flags = format!("-t {test} -s {size} {flags} -n 70 -w 3 -f -v");
            let (server, client) = pair(&flags);
            assert_eq!(csv_row(&client.succeeds())[0], 70.0);
            server.succeeds();
        }
        assert_eq!(
            csv_row(&run(&format!("-l -t {test} -s 20k -V -n 50 -f -v")).succeeds())[0],
            50.0
        );
    }
}

#[test]
fn one_process_can_talk_to_itself() {
    for flags in ["tag_lat", "tag_bw", "tag_lat -s 1m --fresh", "tag_bw -s 1m --fresh -O 1"] {
        assert_eq!(csv_row(&run(&format!("-l -t {flags} -n 50 -w 1 -f -v")).succeeds())[0], 50.0);
    }
}

#[test]
fn every_flag_of_a_tag_test_runs_with_checked_bytes() {
    for flags in [
        "-C",
        "-U",
        "-I -E sleep -e",
        "-I -E sleep -U -s 300k",
        "-M multi -m host",
        "-r recv_data -s 4088",
        "-r recv_data -E sleep -s 100k",
        "-s 1024:32",
        "-s 1024:32 -D iov,iov -i 4k",
        "-s 16,48,0,14 -D iov",
        "-s 16,48,9000 -D contig,iov -i 9001 -E sleep",
    ] {
        for test in ["tag_lat -V", "tag_bw", "tag_sync_lat", "tag_sync_bw -V"] {
            let (server, client) = pair(&format!("-t {test} {flags} -n 70 -w 3 -f -v"));
            assert_eq!(csv_row(&client.succeeds())[0], 70.0);
            server.succeeds();
        }
    }
}

#[test]
fn a_list_of_sizes_is_one_message_and_probing_makes_it_unexpected() {
    let (server, port) = listen(perftest("").env("NEARWIRE_STATS", "1"));
    client(port, "-t tag_lat -s 100:3 -U -n 500 -w 0").succeeds();
    let (stdout, stderr) = server.exits(0);
    assert!(stdout.contains("| Message size: 300 "), "{stdout}");
    let unexpected = stderr.split(" unexpected").next().unwrap().rsplit(' ').next().unwrap();
    assert!(unexpected.parse::<u32>().unwrap() >= 500, "{stderr}");
}

#[test]
fn several_threads_end_in_one_row_of_four_numbers() {
    let stdout = run("-l -t tag_bw -T 3 -s 1m -n 20 -w 0 -f -v").succeeds();
    let row = stdout.split_once(CSV_HEADER).unwrap().1.split(',');
    let row: Vec<f64> = row.map(|field| field.trim().parse().unwrap()).collect();
    let [iterations, microseconds, mib_per_second, rate] = row[..] else { panic!("{row:?}") };
    assert!(iterations == 20.0 && (mib_per_second - rate).abs() <= 0.51, "{row:?}");
    // The sum of the rates is at least three times the inverse of the mean time.
    assert!(microseconds * mib_per_second / 1e6 > 2.97, "{row:?}");

    let (server, client) = pair("-t tag_bw -T 2 --fresh -n 100 -w 0 --corrupt 50:0");
    server.fails_with("message 50 is wrong");
    client.fails_with("peer");
}

#[test]
fn a_flag_that_changes_nothing_is_named() {
    let (_, stderr) = run("-l -t tag_lat -n 5 -x posix -d memory -z -D bcopy").exits(0);
    for flag in ["-x", "-d", "-z", "-D bcopy"] {
        assert!(stderr.contains(&format!("warning: {flag} is ignored: ")), "{stderr}");
    }
}

#[test]
fn the_columns_agree_with_each_other() {
    for test in ["tag_lat", "tag_bw"] {
        let row = csv_row(&run(&format!("-l -t {test} -s 1m -n 20 -w 0 -f -v")).succeeds());
        let [_, _, _, microseconds, _, mib_per_second, _, rate] = row;
        assert!((mib_per_second - rate).abs() <= 0.51, "{row:?}");
        assert!((microseconds * mib_per_second / 1e6 - 1.0).abs() < 0.01, "{row:?}");
    }
}

#[test]
fn the_server_describes_the_test_and_the_client_prints_the_table() {
    let (server, client) = pair("-t tag_bw -s 4k -O 5 -n 1000 -N -R 99.5");
    let table = "\
+--------------+--------------+------------------------------+---------------------+-----------------------+
|              |              |       overhead (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
|    Stage     | # iterations | 99.5%ile | average | overall |  average |  overall |  average  |  overall  |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
";
    let stdout = client.succeeds();
    assert!(stdout.starts_with(table), "{stdout}");
    let last = stdout.lines().last().unwrap();
    assert!(last.starts_with("Final:                 1,000 ") && last.len() == 106, "{last}");

    let description = "
+----------------------------------------------------------------------------------------------------------+
| API:          protocol layer                                                                             |
| Test:         tag match bandwidth                                                                        |
| Data layout:  (automatic)                                                                                |
| Send memory:  host                                                                                       |
| Recv memory:  host                                                                                       |
| Message size: 4096                                                                                       |
| Window size:  5                                                                                          |
+----------------------------------------------------------------------------------------------------------+
";
    let stdout = server.succeeds();
    assert!(stdout.starts_with("Accepted connection from 127.0.0.1:"), "{stdout}");
    assert!(stdout.ends_with(description), "{stdout}");
}

#[test]
fn a_corrupt_byte_fails_both_sides() {
    // The last message too, which is checked only after the timed loop.
    for (test, size, message, offset) in [
        ("tag_bw", "1m", 41, 777_777),
        ("tag_bw", "13", 99, 12),
        ("tag_lat", "4k", 99, 0),
        ("ucp_am_bw", "13", 99, 12),
        ("ucp_am_lat", "1m", 41, 777_777),
        ("stream_bw", "20k", 99, 9000),
    ] {
        let (server, client) =
            pair(&format!("-t {test} -s {size} --fresh -n 100 -w 0 --corrupt {message}:{offset}"));
        server.fails_with(&format!("message {message} is wrong at offset {offset}:"));
        client.fails_with("peer");
    }
}

#[test]
fn a_killed_peer_fails_the_survivor() {
    for flags in [
        "-t tag_lat",
        "-t tag_bw",
        "-t tag_bw -s 1m",
        "-t tag_bw -s 1m --buffers malloc",
        "-t ucp_am_bw -s 1m",
        "-t stream_bw",
    ] {
        for kill_server in [true, false] {
            let (server, mut client) = pair(&format!("{flags} {ENDLESS}"));
            client.line_starting("[thread 0]");
            let (victim, survivor) = if kill_server { (server, client) } else { (client, server) };
            drop(victim);
            survivor.fails_with("peer");
        }
    }
}

#[test]
fn a_client_that_dies_during_set_up_fails_the_server() {
    for test in ["tag_lat", "tag_bw"] {
        let (client, _, line) = intercept(&format!("-t {test}"));
        drop(client);
        let (server, port) = server();
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(line.as_bytes()).unwrap();
        server.fails_with("peer");
    }
}

#[test]
fn a_server_that_hangs_up_or_talks_nonsense_fails_the_client() {
    for (answer, message) in [
        ("", "it hung up"),
        ("SSH-2.0\r\n", "not this version of nearwire perftest"),
        ("nearwire-perftest-2 00ff\n", "address"),
    ] {
        let (client, mut stream, _) = intercept("-t tag_lat");
        stream.write_all(answer.as_bytes()).unwrap();
        drop(stream);
        client.fails_with(message);
    }
}

#[test]
fn stray_connections_do_not_disturb_the_server() {
    let (server, port) = server();
    let connect = || TcpStream::connect(("127.0.0.1", port)).unwrap();
    drop(connect());
    let (_client, _, real) = intercept("-t tag_lat");
    let bad_window = real.replace("tag_lat", "tag_lat -O=0");
    for stray in [
        &b"GET / HTTP/1.0\r\n\r\n"[..],
        &[0xff; 5000],
        b"nearwire-perftest-2 zz -t tag_bw\n",
        bad_window.as_bytes(),
    ] {
        let mut stream = connect();
        stream.write_all(stray).unwrap();
        _ = stream.read(&mut [0]);
    }
    let _silent = connect();
    client(port, "-t tag_lat -n 10").succeeds();
    let (_, stderr) = server.exits(0);
    assert_eq!(stderr.matches("dropped a connection").count(), 6, "{stderr}");
}

#[test]
fn the_client_may_start_before_the_server() {
    let port = free_port().unwrap();
    let client = client(port, "-t tag_lat -n 10 -f -v");
    let mut server = run(&format!("-p {port}"));
    assert_eq!(server.line_starting("Waiting"), "Waiting for connection...");
    assert_eq!(csv_row(&client.succeeds())[0], 10.0);
    server.succeeds();
}

#[test]
fn the_client_gives_up_without_a_server() {
    // A connected socket holds its port without listening, so no other test's server can take it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client(holder.local_addr().unwrap().port(), "-t tag_lat").fails_with("refused");
}

#[test]
fn a_busy_port_is_an_error() {
    let (_first, port) = server();
    run(&format!("-p {port}")).fails_with(&format!("cannot listen on port {port}"));
}

#[test]
fn a_closed_stdout_is_an_error() {
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    // Endless, in case a process that another test is starting holds the pipe for a moment.
    let output = perftest(&format!("-l -t tag_lat {ENDLESS}")).stdout(writer).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to stdout"));
}

#[test]
fn bad_flags_are_explained() {
    for (flags, message) in [
        ("-l", "choose a test"),
        ("-l -t tag_latency", "tag_lat"),
        ("-l -t tag_bw 127.0.0.1", "cannot be used with"),
        ("-l -t tag_bw -n 0", "-n must be at least 1"),
        ("-l -t tag_bw -O 0", "-O"),
        ("-l -t tag_bw -O 4000000000", "-O"),
        ("-l -t tag_bw -R 101", "from 0 to 100"),
        ("-l -t tag_bw -R nan", "from 0 to 100"),
        ("-l -t tag_bw -s lots", "lots"),
        ("-l -t tag_bw -s 1000000g", "do not fit"),
        ("-l -t tag_bw -s 18446744073709551615 --buffers malloc", "do not fit"),
        ("-l -t tag_bw -s 1g -O 1000000 --fresh", "lower -s or -O"),
        ("-l -t tag_bw -c 99999", "99999"),
        ("-l -t am_lat -x posix -d memory", "use -t ucp_am_lat"),
        ("-l -t CSWAP", "use -t ucp_cswap"),
        ("-l -t tag_bw -m host,cuda", "-m cuda has no meaning here"),
        ("-l -t ucp_put_multi_bw -o", "leave out -o"),
        ("-l -t ucp_am_bw --daemon-local 127.0.0.1", "no daemon"),
        ("-l -t tag_bw -T 32:4", "GPU"),
        ("-l -t tag_bw -T 0", "from 1 to 1024"),
        ("-l -t tag_bw -P 1", "no MPI launch"),
        ("-l -t tag_bw -s 8:0", "1 to 65536 parts"),
        ("-l -t tag_bw -s 1,000", "commas separate parts"),
        ("-l -t tag_bw -s 18446744073709551615,1", "more than any memory"),
        ("-l -t tag_bw -s 8,100 -D iov -i 50", "less than a part"),
        ("-l -t tag_bw -s 8,8 -D iov -i 18446744073709551615", "beyond any memory"),
        ("-l -t tag_bw -s 8,8 -D iov -i 1000000g", "do not fit"),
        ("-l -t ucp_fadd -s 16", "-s 4 or -s 8"),
    ] {
        run(flags).fails_with(message);
    }
}

#[test]
fn a_bad_setting_is_explained() {
    Process::start(perftest("-l -t tag_bw").env("NEARWIRE_MOVERS", "maped")).fails_with("mapped");
}

#[test]
fn the_receiver_reports_the_mover_that_it_used() {
    let settings = [("NEARWIRE_STATS", "1"), ("NEARWIRE_MOVERS", "ring")];
    let (server, port) = listen(perftest("").envs(settings));
    client(port, "-t tag_bw -s 2m -n 10 -w 0").succeeds();
    let (_, stderr) = server.exits(0);
    assert!(stderr.contains("ring 10 (20971520 B)"), "{stderr}");
}

#[test]
fn the_help_ends_with_the_settings() {
    let help = Process::start(&mut nearwire("--help")).succeeds();
    assert!(help.trim_end().ends_with(nearwire::Config::help().trim_end()), "{help}");
}

#[test]
fn the_demo_names_the_mover_of_each_size() {
    let stdout = Process::start(nearwire("demo").env("NEARWIRE_MOVERS", "ring")).succeeds();
    let movers = |size: &str| {
        let row = stdout.lines().find(|line| line.trim_start().starts_with(size)).expect(size);
        let words: Vec<_> = row.split_whitespace().collect();
        [words[5], words[7]]
    };
    assert_eq!(movers("8 B"), ["eager"; 2]);
    assert_eq!(movers("64 MiB"), ["ring"; 2]);
}

#[test]
fn one_sided_tests_run_by_every_way() {
    let copies = ["put_lat -s 1", "put_lat -s 20000", "put_bw -s 300k", "get -s 300k -O 4"];
    let atomics = ["add -s 4", "fadd -s 8 -O 4", "swap -s 4", "cswap -s 8"];
    for test in copies.into_iter().chain(atomics) {
        let flags = format!("-t ucp_{test} -n 20 -w 3 -f -v");
        assert_eq!(csv_row(&run(&format!("-l {flags}")).succeeds())[0], 20.0);
        for (movers, more) in [("auto", "-o"), ("auto", "--buffers malloc"), ("ring", "")] {
            let (server, port) = listen(perftest("").env("NEARWIRE_MOVERS", movers));
            assert_eq!(csv_row(&client(port, &format!("{flags} {more}")).succeeds())[0], 20.0);
            server.succeeds();
        }
    }
    run("-l -t ucp_put_lat --fresh").fails_with("leave out --fresh");
}
