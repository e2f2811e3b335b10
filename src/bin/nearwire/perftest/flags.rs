//! The flags that describe one test: on the command line, in a batch line, or sent to the server.

use anyhow::{Context as _, Result, ensure};
use clap::{
    ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{PossibleValue, PossibleValuesParser},
    parser::ValueSource,
    value_parser,
};

use super::{
    foreign::{self, TRANSPORT_TESTS, cannot_run},
    launch::{Devices, Launch, Level},
    layout::{Layouts, Sizes},
    memory,
    params::{Buffers, Call, Call::*, Params, Shape, TESTS},
};

const MEMORY_TYPES: [&str; 10] = [
    "host",
    "cuda",
    "cuda-managed",
    "rocm",
    "rocm-managed",
    "rdma",
    "ze-host",
    "ze-device",
    "ze-managed",
    "gaudi",
];

#[derive(Args, Clone)]
pub struct Flags {
    /// The test to run
    #[arg(short, ignore_case = true, value_parser = test_names())]
    pub test: Option<String>,

    /// Bytes in a message, such as 4088 or 64k; or in each of its parts, as 16,48 or SIZE:COUNT
    #[arg(short, default_value = "8")]
    size: Sizes,

    /// Iterations to measure
    #[arg(short = 'n', default_value_t = 1_000_000)]
    pub iterations: u64,

    /// Iterations of warm-up, which also ends after 100 ms
    #[arg(short, default_value_t = 10_000, value_name = "ITERATIONS")]
    pub warm_up: u64,

    /// Operations in flight [default: 32 for tag, put and am bandwidth, otherwise 1]
    #[arg(short = 'O', value_parser = value_parser!(u32).range(1..=1 << 20))]
    window: Option<u32>,

    /// Threads on each side, each with a worker of its own. With -a: THREADS[:BLOCKS] of the GPU
    #[arg(short = 'T', default_value = "1", value_parser = threads)]
    threads: (u32, u32),

    /// Run a put test as a CUDA kernel, on the client's GPU and the server's
    #[arg(short = 'a', value_name = "cuda[:N][,cuda[:N]]")]
    devices: Option<Devices>,

    /// With -a: which GPU threads make one put together [default: thread]
    #[arg(short = 'L', ignore_case = true)]
    level: Option<Level>,

    /// With multi, each iteration locks the worker's shared handle
    #[arg(short = 'M', value_name = "MODE", ignore_case = true)]
    #[arg(value_parser = ["single", "serialized", "multi"])]
    thread_mode: Option<String>,

    /// With sleep, every wait arms the worker and blocks in poll(2), and never spins
    #[arg(short = 'E', value_name = "MODE", ignore_case = true, value_parser = ["poll", "sleep"])]
    wait_mode: Option<String>,

    /// The sender's buffer and the receiver's: contig, or iov for a list of the parts in -s
    #[arg(short = 'D', value_name = "SEND[,RECV]", default_value = "contig")]
    layouts: Layouts,

    /// Bytes from the start of one part to the next, or 0 for no gap
    #[arg(short = 'i', default_value = "0", value_parser = nearwire::parse_size)]
    stride: usize,

    /// Tags: receive with a wildcard
    #[arg(short = 'C')]
    pub wildcard: bool,

    /// Tags: probe before each receive, so that every message is unexpected
    #[arg(short = 'U')]
    pub unexpected: bool,

    /// Streams and tags: with recv_data, read each message where it arrived
    #[arg(short, value_name = "MODE", ignore_case = true, value_parser = ["recv", "recv_data"])]
    receive_mode: Option<String>,

    /// Active messages: bytes of header, besides -s
    #[arg(short = 'H', default_value = "0", value_parser = nearwire::parse_size)]
    pub header: usize,

    /// Active messages: copy each payload in the handler
    #[arg(short = 'y')]
    pub copy: bool,

    /// One-sided tests: the target makes no progress
    #[arg(short = 'o')]
    pub passive: bool,

    /// Where the buffers come from
    #[arg(long, default_value = "heap", ignore_case = true)]
    pub buffers: Buffers,

    /// Write a new pattern into every message, and check every byte on arrival
    #[arg(short = 'V', long)]
    pub fresh: bool,

    /// Memory to send from and receive into; host, or with -a, cuda
    #[arg(short, value_name = "SEND[,RECV]", value_delimiter = ',', action = ArgAction::Set)]
    #[arg(ignore_case = true, hide_possible_values = true, value_parser = MEMORY_TYPES)]
    memory: Vec<String>,

    /// Always on: a worker can be woken
    #[arg(short = 'I')]
    _wakeup: bool,

    /// Always on: a peer's failure is an error
    #[arg(short = 'e')]
    _errors: bool,
}

fn test_names() -> PossibleValuesParser {
    let ours = TESTS.iter().map(|&(name, ..)| PossibleValue::new(name));
    let theirs = TRANSPORT_TESTS.iter().map(|&(name, _)| PossibleValue::new(name).hide(true));
    PossibleValuesParser::new(ours.chain(theirs))
}

/// Threads, and blocks.
fn threads(text: &str) -> Result<(u32, u32)> {
    let (threads, blocks) = text.split_once(':').unwrap_or((text, "1"));
    let threads = threads.trim().parse()?;
    ensure!(
        (1..=1024).contains(&threads),
        "it must be from 1 to 1024, the most threads in a CUDA block"
    );
    Ok((threads, blocks.trim().parse()?))
}

fn is(value: Option<&String>, name: &str) -> bool {
    value.is_some_and(|value| value.eq_ignore_ascii_case(name))
}

pub struct TestFlags {
    pub values: Flags,
    /// The flags that were given, a word each, which parse to these again.
    pub words: Vec<String>,
}

impl TestFlags {
    /// Refuses a test that cannot run, and returns warnings about the flags that it ignores.
    pub fn params(self) -> Result<(Params, Vec<String>)> {
        let Self { values: flags, words } = self;
        let name = flags.test.as_ref().context("choose a test, as with -t tag_lat")?.to_lowercase();
        ensure!(flags.iterations > 0, "-n must be at least 1");
        if let Some((name, ours)) = TRANSPORT_TESTS.iter().find(|test| test.0 == name) {
            return cannot_run(format!("{name} tests UCX's transport layer; use -t {ours}"));
        }
        let mut warnings = foreign::review(&words)?;
        warnings.extend(flags.layouts.warning());
        let test = TESTS.into_iter().find(|test| test.0 == name);
        let (_, call, shape, description) = test.with_context(|| format!("{name} is no test"))?;
        let (launch, entries) = (flags.launch(call)?, || flags.size.ranges(flags.stride));
        let lists = match (flags.layouts.lists(&flags.size, flags.stride)?, call) {
            (_, PutMulti | PutPartial) => Some([entries()?, entries()?]),
            (lists, Tag | SyncTag) | (lists @ None, _) => lists,
            _ => return cannot_run("only tag tests take -D iov; use -D contig"),
        };
        let params = Params {
            words: words.join(" "),
            call,
            shape,
            description,
            size: flags.size.total(),
            window: flags.window.unwrap_or(if shape == Shape::Windowed { 32 } else { 1 }) as usize,
            lists,
            threads: if launch.is_some() { 1 } else { flags.threads.0 as usize },
            launch,
            sleep: is(flags.wait_mode.as_ref(), "sleep"),
            locked: is(flags.thread_mode.as_ref(), "multi"),
            in_place: is(flags.receive_mode.as_ref(), "recv_data"),
            names: Vec::new(),
            percentile: 50.0,
            corrupt: None,
            flags,
        };
        check(&params)?;
        Ok((params, warnings))
    }
}

impl Flags {
    fn launch(&self, call: Call) -> Result<Option<Launch>> {
        let Self { devices, level, threads: (threads, blocks), ref memory, .. } = *self;
        let runs = |kind| is(Some(kind), "host") || devices.is_some() && is(Some(kind), "cuda");
        if let Some(kind) = memory.iter().find(|&kind| !runs(kind)) {
            return cannot_run(format!(
                "-m {kind} has no meaning here: the host sends host memory, and only a CUDA kernel \
                 (-a cuda:0) puts -m cuda"
            ));
        }
        let Some(devices) = devices else {
            return match (blocks, level) {
                (1, None) => Ok(None),
                _ => {
                    cannot_run("-L and -T with blocks are for a GPU's CUDA kernels; add -a cuda:0")
                }
            };
        };
        if !cfg!(feature = "cuda") {
            return cannot_run("this command was built without CUDA; add the feature `cuda`");
        } else if call != Put && !call.is_list() {
            return cannot_run("only the ucp_put tests run as CUDA kernels; leave out -a");
        }
        let [source_on_gpu, window_on_gpu] =
            [memory.first(), memory.last()].map(|it| is(it, "cuda"));
        let level = level.unwrap_or_default();
        Ok(Some(Launch { devices, level, threads, blocks, source_on_gpu, window_on_gpu }))
    }
}

fn check(params: &Params) -> Result<()> {
    let Params { call, size, ref flags, .. } = *params;
    let copies = call.is_list() || matches!(call, Put | Get);
    cannot_run(if call.is_atomic() && !matches!(size, 4 | 8) {
        "an atomic needs -s 4 or -s 8"
    } else if copies && size == 0 {
        "a put or get needs -s 1 or more"
    } else if call.is_list() && flags.passive {
        "a put list's target waits inside the library; leave out -o"
    } else if (copies || call.is_atomic()) && (flags.fresh || params.sleep) {
        "a one-sided test has no receiver to check or to wake; leave out --fresh and -E sleep"
    } else if call == Active && flags.header > 8 << 10 {
        "-H can be at most 8k"
    } else if matches!(call, Tag | SyncTag) && params.in_place && params.lists.is_some() {
        "-r recv_data has no buffer to scatter into; leave out -D iov"
    } else {
        return memory::check_room(params);
    })
}

impl Args for TestFlags {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command).args(foreign::arguments())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TestFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut words = Vec::new();
        for argument in Self::augment_args(Command::new("")).get_arguments() {
            let id = argument.get_id().as_str();
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let mut word = match (argument.get_short(), argument.get_long()) {
                (Some(letter), _) => format!("-{letter}"),
                (_, long) => format!("--{}", long.unwrap_or_default()),
            };
            if argument.get_action().takes_values() {
                let values = matches.get_raw(id).into_iter().flatten();
                let values: Vec<_> = values.map(|value| value.to_string_lossy()).collect();
                word = format!("{word}={}", values.join(",").replace(char::is_whitespace, ""));
            }
            words.push(word);
        }
        Ok(Self { values: Flags::from_arg_matches(matches)?, words })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
