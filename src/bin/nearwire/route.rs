//! `nearwire route`: the route that two ranks would start with, and why.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use nearwire::{
    Config,
    numa::{self, Place, Topology},
    parse_size,
    placement::size_name,
    route::{Buffers, Choice, Forecast},
};
use serde_json::{Value, json};

use crate::{info::list, perftest, print};

#[derive(clap::Args)]
pub struct Args {
    /// The CPUs of the sender and the receiver. A range, as in 0-63,64, is a rank that is free
    /// within it [default: the first and the last]
    #[arg(long, value_name = "A,B")]
    cpus: Option<String>,
    /// The sender is on another machine, so --cpus needs only the receiver's
    #[arg(long)]
    remote: bool,
    /// Explain one size of message, such as 128k
    #[arg(long, value_name = "N", value_parser = parse_size)]
    size: Option<usize>,
    /// How many ranks share the machine [default: what the launcher says, or 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    local_ranks: Option<u32>,
    /// Where messages are sent from
    #[arg(long, value_enum, default_value = "heap", ignore_case = true)]
    buffers: perftest::Buffers,
    /// Another machine: an hwloc XML file, or a description such as
    /// "pack:2 numa:1 core:64 pu:1 hca(socket=0 gbps=200)"
    #[arg(long, value_name = "FILE")]
    topology: Option<OsString>,
    /// Measured rates [default: NEARWIRE_PROFILE]
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print one object with --size, and otherwise an array of them
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let machine = match &args.topology {
        Some(topology) => described(topology.as_ref())?,
        None => Topology::discover()?,
    };
    let [sender, receiver] = args.ranks(&machine)?;
    let (from, to) = (machine.place_of(&sender), machine.place_of(&receiver));
    let forecast = Forecast::new(&args.config()?, &machine, to, (!args.remote).then_some(from))?;
    let buffers = match args.buffers {
        perftest::Buffers::Heap => Buffers::Heap,
        perftest::Buffers::Malloc => Buffers::Malloc,
    };
    let sizes = args.size.map_or(Vec::from_iter((13..=26).map(|n| 1 << n)), |size| vec![size]);
    let rows = Vec::from_iter(sizes.into_iter().map(|size| (size, forecast.choice(size, buffers))));
    if args.json {
        let mut objects = Vec::from_iter(rows.iter().map(object));
        return print(if args.size.is_some() { objects.remove(0) } else { objects.into() });
    }

    print(format_args!("machine:  {machine}"))?;
    let sender = if args.remote { "another machine".into() } else { rank(&sender, from) };
    print(format_args!("sender:   {sender}, with {buffers} buffers"))?;
    print(format_args!("receiver: {}", rank(&receiver, to)))?;
    print(format_args!(
        "lane:     {}; {} local ranks\n",
        lane(&rows[0].1),
        forecast.local_ranks()
    ))?;
    table(&rows)
}

impl Args {
    fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?;
        if let Some(ranks) = self.local_ranks {
            config = config.set("NEARWIRE_LOCAL_RANKS", ranks.to_string())?;
        }
        if let Some(file) = &self.profile {
            config = config.set("NEARWIRE_PROFILE", std::path::absolute(file)?)?;
        }
        Ok(config)
    }

    /// The CPUs of the sender and of the receiver.
    fn ranks(&self, machine: &Topology) -> Result<[Vec<usize>; 2]> {
        let all = machine.cpus();
        let Some(text) = &self.cpus else {
            let cpus = if self.topology.is_some() { all } else { numa::allowed_cpus() };
            return Ok([cpus.first(), cpus.last()].map(|cpu| Vec::from_iter(cpu.copied())));
        };
        let cpu = |word: &str| {
            let cpu = word.trim().parse().ok().filter(|cpu| all.contains(cpu));
            cpu.with_context(|| {
                format!("--cpus: there is no CPU {word:?}; choose among {}", list(&all))
            })
        };
        let mask = |word: &str| {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            let range = cpu(first)?..=cpu(last)?;
            ensure!(!range.is_empty(), "--cpus: the range {word} runs backwards");
            Ok(Vec::from_iter(all.iter().copied().filter(|cpu| range.contains(cpu))))
        };
        match text.split(',').collect::<Vec<_>>()[..] {
            [sender, receiver] => Ok([mask(sender)?, mask(receiver)?]),
            [receiver] if self.remote => Ok([Vec::new(), mask(receiver)?]),
            _ => bail!("--cpus needs a sender's CPU and a receiver's, as in 0,1"),
        }
    }
}

/// A file, or else a synthetic description.
fn described(topology: &Path) -> nearwire::Result<Topology> {
    let is_counts = |text: &str| text.chars().all(|c| c.is_ascii_digit() || c == ' ');
    let is_description =
        |text: &&str| (text.contains(':') || is_counts(text)) && !text.contains('/');
    match topology.to_str().filter(is_description) {
        Some(description) if !topology.exists() => Topology::synthetic(description),
        _ => Topology::from_xml_file(topology),
    }
}

fn rank(cpus: &[usize], place: Place) -> String {
    let noun = if cpus.len() == 1 { "CPU" } else { "CPUs" };
    format!("{noun} {} ({place})", list(cpus))
}

fn lane(choice: &Choice) -> &'static str {
    match choice {
        Choice { tcp: true, .. } => "tcp",
        Choice { remote: true, .. } => "rdma",
        _ => "shm",
    }
}

fn object((size, choice): &(usize, Choice)) -> Value {
    json!({
        "size": size,
        "lane": lane(choice),
        "movers": [choice.mover.name()],
        "rails": Vec::from_iter(choice.rails.iter().map(|hca| &hca.name)),
        "eager": choice.eager,
        "helped": choice.helped,
        "bytes_per_second": choice.rate.map(|rate| rate as u64),
        "why": choice.why,
    })
}

/// The reasons are given where the way changes, and for the last size.
fn table(rows: &[(usize, Choice)]) -> Result<()> {
    print(format_args!("{:>10}  {:16}{:>6}  rails", "up to", "mover", "GB/s"))?;
    let (mut reasons, mut last) = (String::new(), None);
    for (at, (size, choice)) in rows.iter().enumerate() {
        let manner = [(choice.eager, ", eager"), (choice.helped, ", helped")];
        let manner = manner.into_iter().find_map(|(is, word)| is.then_some(word));
        let way = format!("{}{}", choice.mover, manner.unwrap_or_default());
        let rate = choice
            .rate
            .map(|rate| format!("{:.*}", if rate < 1e9 { 3 } else { 1 }, rate / 1e9))
            .unwrap_or_default();
        let rails =
            Vec::from_iter(choice.rails.iter().map(|hca| format!("{}:{}", hca.name, hca.port)));
        let size = size_name(*size);
        print(format!("{size:>10}  {way:16}{rate:>6}  {}", rails.join(", ")).trim_end())?;
        let key = Some((way, choice.rate.is_some()));
        if last != key || at + 1 == rows.len() {
            reasons += &format!("\n{size}: {}.", choice.why);
        }
        last = key;
    }
    print(format_args!(
        "{reasons}\n\nThe rates are estimates for a stream from one buffer that nobody writes or reads, on an idle \
         machine.\nData that is rewritten for each message can be several times slower; `nearwire placement` measures \
         both.\nWorkers start from this, and then correct it by measurement."
    ))
}
