//! Counts the instructions of short messages with callgrind, which no noise affects.
//!
//! It fails if a count has grown by a twentieth over `instructions.txt`, or is above UCX's. Words
//! after `--` choose the cases whose names contain them. The profiles are left in `target/bench`.

#[allow(dead_code, reason = "`compare` uses the rest")]
#[path = "compare/process.rs"]
mod process;
#[allow(dead_code, reason = "`compare` uses the rest")]
#[path = "compare/tools.rs"]
mod tools;

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    env, fs,
    hint::black_box,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use nearwire::{Context, Endpoint, Request, Worker};

use crate::{
    process::{Process, command},
    tools::{Settings, UCX_SETTINGS},
};

const KEPT: &str = include_str!("instructions.txt");

const BLOCKING_MESSAGES: usize = 100_000;
/// Blocking messages are sent, and then received, so many at a time.
const BURST: usize = 50;
/// These three are as in `tags.c`.
const WINDOW: usize = 24;
const WARM_WINDOWS: usize = 1000;
const COUNTED_WINDOWS: usize = 4000;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Posted,
    /// Messages arrive before their receives.
    Early,
    /// The same, and the receiver makes progress until it has taken them out of the ring.
    Stored,
}

type Buffers = [[u8; 24]; WINDOW];

fn main() -> Result<()> {
    let words = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(words.iter().map(String::as_str))[..] {
        [ref only @ .., "--bench"] => compare(only),
        ["send" | "recv"] => blocking(),
        ["posted"] => non_blocking(Order::Posted),
        ["early"] => non_blocking(Order::Early),
        ["stored"] => non_blocking(Order::Stored),
        // `cargo test --all-targets` runs benchmarks too.
        _ => Ok(()),
    }
}

fn compare(only: &[&str]) -> Result<()> {
    let (out, own) = (tools::output_directory()?, env::current_exe()?);
    let ucx = LazyCell::new(|| tools::tags_on_ucx(&out));
    let (mut ucx_counts, mut faults, mut found) = (BTreeMap::new(), Vec::new(), false);
    println!("| case | instructions | kept | UCX's best | ratio |\n|---|---|---|---|---|");
    for line in KEPT.lines().filter(|it| !it.starts_with('#')) {
        let (case, kept) = line.split_once(' ').context("a line is a case and its count")?;
        if !only.is_empty() && !only.iter().any(|text| case.contains(text)) {
            continue;
        }
        found = true;
        let (program, argument, function) = match case.split_once('-') {
            None => (own.clone(), case, case),
            Some(("rust", order)) => (own.clone(), order, "windows"),
            Some(("c", order)) => (tools::tags_on_nearwire(&out)?, order, "windows"),
            Some(_) => bail!("there is no case {case}"),
        };
        let ours = count(&program, argument, function, &[], profile(&out, case))?;
        if ours > kept.parse::<f64>()? * 1.05 {
            faults.push(format!("{case} has grown; if that is meant, change instructions.txt"));
        }
        let mut against = "- | -".into();
        if function == "windows"
            && let Some(ucx) = &*ucx
        {
            if !ucx_counts.contains_key(argument) {
                ucx_counts.insert(argument, best_of_ucx(ucx, argument, &out)?);
            }
            let (setting, theirs) = ucx_counts[argument];
            against = format!("{theirs:.0} ({setting}) | {:.2}", ours / theirs);
            faults.extend((ours > theirs).then(|| format!("{case} takes more than UCX")));
        }
        println!("| {case} | {ours:.0} | {kept} | {against} |");
    }
    ensure!(found, "no case in instructions.txt has such a name");
    ensure!(faults.is_empty(), faults.join("\n"));
    Ok(())
}

fn best_of_ucx(program: &Path, order: &str, out: &Path) -> Result<(&'static str, f64)> {
    let mut best = ("", f64::INFINITY);
    for (name, settings) in UCX_SETTINGS {
        let name = name.trim_start_matches("UCX ");
        let profile = profile(out, &format!("ucx-{name}-{order}"));
        let count = count(program, order, "windows", settings, profile)?;
        if count < best.1 {
            best = (name, count);
        }
    }
    Ok(best)
}

fn profile(out: &Path, case: &str) -> PathBuf {
    out.join(format!("callgrind.{case}"))
}

/// The instructions inside `counted_FUNCTION`, for each message that the program reports.
fn count(
    program: &Path,
    argument: &str,
    function: &str,
    settings: Settings,
    profile: PathBuf,
) -> Result<f64> {
    let mut valgrind = command("valgrind");
    valgrind
        .args(["--tool=callgrind", "--quiet", &format!("--toggle-collect=*counted_{function}*")])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .args([program.as_os_str(), argument.as_ref()])
        .envs(settings.iter().copied());
    let report = Process::start(&mut valgrind).context("install valgrind")?.finish()?;
    let messages = report.lines().find_map(|line| line.strip_suffix(" messages"));
    let profile = fs::read_to_string(profile)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: "));
    let total: f64 = total.context("no total")?.parse()?;
    ensure!(total > 0.0, "callgrind did not find counted_{function}");
    Ok(total / messages.context("no count of messages")?.parse::<f64>()?)
}

/// One thread plays both sides, so that neither ever waits.
struct Pair {
    sender: Worker,
    receiver: Worker,
    to: Endpoint,
    from: Endpoint,
}

impl Pair {
    fn new() -> Result<Self> {
        let context = Context::new()?;
        let (mut sender, mut receiver) = (context.worker()?, context.worker()?);
        let to = sender.connect(&receiver.address())?;
        let from = receiver.connect(&sender.address())?;
        for _ in 0..2000 {
            let (send, receive) =
                (sender.start_send(to, 0, vec![0; 8]), receiver.start_recv(0, vec![0; 8]));
            while !(sender.is_done(&send) && receiver.is_done(&receive)) {
                sender.progress();
                receiver.progress();
            }
        }
        Ok(Self { sender, receiver, to, from })
    }
}

fn blocking() -> Result<()> {
    let Pair { mut sender, mut receiver, to, from } = Pair::new()?;
    for _ in 0..BLOCKING_MESSAGES / BURST {
        (0..BURST).try_for_each(|_| counted_send(&mut sender, to))?;
        (0..BURST).try_for_each(|_| counted_recv(&mut receiver, from))?;
    }
    println!("{BLOCKING_MESSAGES} messages");
    Ok(())
}

#[inline(never)]
fn counted_send(worker: &mut Worker, to: Endpoint) -> Result<()> {
    Ok(worker.send(to, 7, black_box(&[0; 8][..]))?)
}

#[inline(never)]
fn counted_recv(worker: &mut Worker, from: Endpoint) -> Result<()> {
    Ok(worker.recv((from, 7), black_box(&mut [0; 8][..])).map(drop)?)
}

fn non_blocking(order: Order) -> Result<()> {
    // These outlive the workers, as a raw request that fails midway needs.
    let sent: Buffers = std::array::from_fn(|at| [at as u8 + 1; 24]);
    let mut received = Buffers::default();
    let mut pair = Pair::new()?;
    windows(&mut pair, &sent, &mut received, order, WARM_WINDOWS)?;
    received = Buffers::default();
    counted_windows(&mut pair, &sent, &mut received, order)?;
    ensure!(sent == received, "the bytes that arrived are not those sent");
    println!("{} messages", COUNTED_WINDOWS * WINDOW);
    Ok(())
}

#[inline(never)]
fn counted_windows(
    pair: &mut Pair,
    sent: &Buffers,
    received: &mut Buffers,
    order: Order,
) -> Result<()> {
    windows(pair, sent, received, order, COUNTED_WINDOWS)
}

/// The logic of `windows` in `tags.c`.
#[allow(unsafe_code)]
#[inline(always)]
fn windows(
    Pair { sender, receiver, to, .. }: &mut Pair,
    sent: &Buffers,
    received: &mut Buffers,
    order: Order,
    count: usize,
) -> Result<()> {
    // A runtime's lengths are not constants.
    let len = black_box(sent[0].len());
    let mut post = |receiver: &mut Worker, first: u64, receives: &mut Vec<Request<()>>| {
        for (buffer, tag) in received.iter_mut().zip(first..) {
            // SAFETY: the buffer outlives the worker, and is left alone until the wait below.
            receives.push(unsafe { receiver.start_recv_raw(tag, &raw mut buffer[..len]) });
        }
    };
    let (mut sends, mut receives) = (Vec::with_capacity(WINDOW), Vec::with_capacity(WINDOW));
    for first in (0..).step_by(WINDOW).take(count) {
        if order == Order::Posted {
            post(receiver, first, &mut receives);
        }
        for (bytes, tag) in sent.iter().zip(first..) {
            // SAFETY: the bytes outlive the worker, and never change.
            sends.push(unsafe { sender.start_send_raw(*to, tag, &raw const bytes[..len]) });
        }
        sender.progress();
        if order == Order::Stored {
            receiver.progress();
        }
        while receiver.progress() {}
        if order != Order::Posted {
            post(receiver, first, &mut receives);
        }
        for send in sends.drain(..) {
            sender.wait(send).map_err(|failed| failed.error)?;
        }
        for receive in receives.drain(..) {
            receiver.wait(receive).map_err(|failed| failed.error)?;
        }
    }
    Ok(())
}
