//! The line that replays a run. People keep it in tests and bug reports, so it has a version.

use std::time::Duration;

use super::{Failure, Fault, Layout, Rail, Sim};
use crate::{config::Lanes, mover::Mover};

const NAME: &str = "nearwire-sim/";
/// Version 1 is the same without the `build` word.
const VERSION: &str = "2";
/// The fingerprint that `build.rs` takes of this library. A trace means nothing to another build.
const BUILD: &str = env!("SIM_BUILD_FINGERPRINT");

impl Sim {
    /// The simulation of a [`Failure::replay_line`]. Run it with the same code.
    ///
    /// The line holds the recorded [trace](super::Timeline::trace). A run that has another fails with
    /// [`Cause::Diverged`](super::Cause::Diverged), even if it would have passed. That holds only
    /// for the build of nearwire that printed the line. Any other runs it [unpinned](Self::unpinned).
    ///
    /// # Errors
    /// If the line is cut short, garbled or of a later version. Letter case, white space and quotes
    /// around it do not matter.
    pub fn replay(line: &str) -> Result<Self, Failure> {
        let bad = |why: &str| Failure::invalid(&Self::new(1), format!("the replay line {why}"));
        let line = line.trim().trim_matches(['"', '\'']).to_ascii_lowercase();
        let words = Vec::from_iter(line.split_whitespace());
        let version = match words.first().and_then(|first| first.strip_prefix(NAME)) {
            Some(version @ ("1" | VERSION)) => version,
            Some(_) => return Err(bad("is of another version; use the nearwire that printed it")),
            None => return Err(bad(&format!("must start with `{NAME}`; copy all of it"))),
        };
        let build = words.iter().find_map(|word| word.strip_prefix("build="));
        // Writing it again checks the sum, and that nothing was ignored.
        let rewritten = |sim: &Self| sim.pinned.map(|trace| sim.line_of(version, build, trace));
        let sim = (words[1..].iter().copied())
            .try_fold(Self::new(1), Self::read_word)
            .filter(|sim| rewritten(sim) == Some(words.join(" ")))
            .ok_or_else(|| bad("is cut short or garbled; copy all of it, unchanged"))?;
        Ok(if build == Some(BUILD) { sim } else { sim.unpinned() })
    }

    /// Lets a replay have any trace, to try its faults on code that has changed.
    pub fn unpinned(self) -> Self {
        Self { pinned: None, ..self }
    }

    pub(super) fn line(&self, trace: u32) -> String {
        self.line_of(VERSION, Some(BUILD), trace)
    }

    fn line_of(&self, version: &str, build: Option<&str>, trace: u32) -> String {
        let build = build.map(|build| format!(" build={build}")).unwrap_or_default();
        let line = format!("{NAME}{version} {}{build} trace={trace:08x}", self.words());
        format!("{line} sum={:08x}", crc32fast::hash(line.as_bytes()))
    }

    pub(super) fn words(&self) -> String {
        let Layout { cores_per_cache, caches_per_node, nodes_per_socket, ranks_per_host } =
            self.layout;
        let movers = Mover::ALL.iter().filter(|&&mover| self.config.movers.contains(mover));
        let plain = Self::new(self.ranks);
        let mut words = vec![
            format!("ranks={} steps={}", self.ranks, self.step_limit),
            format!("movers={}", Vec::from_iter(movers.map(|mover| mover.name())).join(",")),
        ];
        words.extend(self.config.eager_limit.map(|bytes| format!("eager={bytes}")));
        if self.layout.ranks_per_host(u32::MAX) != plain.layout {
            words.push(format!("layout={cores_per_cache},{caches_per_node},{nodes_per_socket}"));
        }
        words.extend((ranks_per_host != u32::MAX).then(|| format!("per-host={ranks_per_host}")));
        words.extend(self.rails.iter().map(|rail| format!("rail={},{}", rail.mbps, rail.socket)));
        let lanes = self.config.lanes;
        words.extend((lanes != Lanes::ALL).then(|| format!("lanes={lanes}")));
        words.extend(self.has_ethernet.then(|| "ethernet=on".into()));
        words
            .extend(self.config.tcp_timeout.map(|time| format!("tcp-timeout={}", time.as_nanos())));
        words.extend((!self.config.loopback).then(|| "loopback=off".into()));
        words.extend((!self.config.service).then(|| "service=off".into()));
        words.extend(self.config.rdma_timeout.map(|time| format!("timeout={}", time.as_nanos())));
        words.extend(self.config.local_ranks.map(|ranks| format!("local-ranks={ranks}")));
        words.extend(self.config.queue_pairs.map(|pairs| format!("queue-pairs={pairs}")));
        if self.stack_size != plain.stack_size {
            words.push(format!("stack={}", self.stack_size));
        }
        words.extend(self.schedule.seed.map(|seed| format!("seed={seed}")));
        words.extend(self.all_faults().map(write_fault));
        words.join(" ")
    }

    /// A number that is too large for its place is cut short, and so is not written back the same.
    fn read_word(mut self, word: &str) -> Option<Self> {
        let (key, value) = word.split_once('=')?;
        let numbers: Option<Vec<u128>> = value.split(',').map(|part| part.parse().ok()).collect();
        let set = |name, value: &str| self.config.clone().set(name, value).ok();
        match (key, numbers.as_deref().unwrap_or_default()) {
            ("ranks", &[ranks]) => self.ranks = ranks as usize,
            ("steps", &[steps]) => self.step_limit = steps as u64,
            ("movers", _) => {
                let named = |mover: &Mover| value.split(',').any(|name| name == mover.name());
                self.config = self.config.movers(Mover::ALL.iter().copied().filter(named));
            }
            ("eager", &[bytes]) => self.config = self.config.eager_limit(bytes as usize).ok()?,
            ("layout", &[cores, caches, nodes]) => {
                self.layout = Layout::new(cores as u32, caches as u32, nodes as u32);
            }
            ("per-host", &[ranks]) => self.layout.ranks_per_host = ranks as u32,
            ("rail", &[mbps, socket]) => {
                self.rails.push(Rail { mbps: mbps as _, socket: socket as _ })
            }
            ("lanes", _) => self.config = set("NEARWIRE_LANES", value)?,
            ("ethernet", _) => self.has_ethernet = true,
            ("tcp-timeout", &[ns]) => {
                self.config = set("NEARWIRE_TCP_TIMEOUT", &format!("{ns}ns"))?
            }
            ("loopback", _) => self.config.loopback = false,
            ("service", _) => self.config.service = false,
            ("timeout", &[ns]) => self.config = set("NEARWIRE_RDMA_TIMEOUT", &format!("{ns}ns"))?,
            ("local-ranks", _) => self.config = set("NEARWIRE_LOCAL_RANKS", value)?,
            ("queue-pairs", _) => self.config = set("NEARWIRE_QUEUE_PAIRS", value)?,
            ("stack", &[bytes]) => self.stack_size = bytes as usize,
            ("seed", &[seed]) => self = self.seed(seed as u64),
            ("trace", _) => self.pinned = Some(u32::from_str_radix(value, 16).ok()?),
            ("build" | "sum", _) => {}
            (key, numbers) => self.faults.push(read_fault(key, numbers)?),
        }
        Some(self)
    }
}

/// Makes the writer and the reader from one table of each fault's word and fields. A field after a
/// semicolon is a time, in nanoseconds.
macro_rules! fault_words {
    ($($word:literal: $fault:ident($($field:ident),* $(; $time:ident)?),)*) => {
        fn write_fault(fault: Fault) -> String {
            match fault {
                $(Fault::$fault { $($field,)* $($time)? } => {
                    let numbers = [$($field.to_string(),)* $($time.as_nanos().to_string())?];
                    format!("{}={}", $word, numbers.join(","))
                })*
            }
        }

        fn read_fault(key: &str, numbers: &[u128]) -> Option<Fault> {
            const SECOND: u128 = 1_000_000_000;
            let time = |ns: u128| Duration::new((ns / SECOND) as u64, (ns % SECOND) as u32);
            match (key, numbers) {
                $(($word, &[$($field,)* $($time)?]) => {
                    Some(Fault::$fault { $($field: $field as _,)* $($time: time($time))? })
                })*
                _ => None,
            }
        }
    };
}

fault_words! {
    "delay": Delay(from, to, frame; by),
    "stall": Stall(rank, step; by),
    "kill": Kill(rank, step),
    "kill-in-copy": KillInCopy(rank, chunk),
    "mover-fails": MoverFails(rank, chunk),
    "mover-denied": MoverDenied(rank, chunk),
    "rings": TinyRings(bytes),
    "credits": FewCredits(bytes),
    "late": LatePacket(from, to, packet; by),
    "lost": LostPacket(from, to, packet),
    "cut": CutRail(host, rail, packet; lasting),
    "slow": SlowRail(host, rail, packet, factor),
    "memlock": LowMemlock(bytes),
    "stuck": StuckQueuePair(from, to, packet),
    "broken": BrokenConnection(from, to, segment),
    "cut-ethernet": CutEthernet(host, segment; lasting),
}
