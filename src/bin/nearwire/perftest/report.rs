//! The table and the CSV. Scripts parse them, so they match `ucx_perftest`'s to the character.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use thousands::Separable;

use super::{Call, Params, Role, Row, batch::csv_field, meter::Speed, params::Shape};
use crate::print;

const GROUP_RULE: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const COLUMN_RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";

#[derive(clap::Args)]
pub struct Report {
    /// Print only the final row
    #[arg(short = 'f')]
    final_only: bool,

    /// Print CSV
    #[arg(short = 'v')]
    csv: bool,

    /// Separate thousands with commas, except in CSV
    #[arg(short = 'N')]
    separators: bool,

    /// The percentile to show, of the last 2048 iterations
    #[arg(short = 'R', default_value_t = 50.0, value_parser = percentile)]
    pub percentile: f64,
}

pub fn percentile(text: &str) -> Result<f64> {
    let percentile = text.parse()?;
    ensure!((0.0..=100.0).contains(&percentile), "it must be from 0 to 100");
    Ok(percentile)
}

impl Report {
    /// The server describes the test, and the client heads the results. `params` is `None` if only
    /// the batch files name a test.
    pub fn header(&self, params: Option<&Params>, role: Role, batches: &[PathBuf]) -> Result<()> {
        let rule = format!("+{:-<106}+", "");
        let files = batches.iter().map(|path| path.file_name().unwrap_or_default().display());
        if let Some(params) = params.filter(|_| role != Role::Client) {
            print(&rule)?;
            describe(params)?;
        }
        if role == Role::Server {
            return if self.csv { Ok(()) } else { print(rule) };
        } else if self.csv {
            return print(format_args!(
                "{}iterations,{:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr",
                csv_columns(files),
                self.percentile
            ));
        }
        let latency =
            params.is_some_and(|it| matches!(it.shape, Shape::PingPong | Shape::Fetching));
        let time = if latency { "latency" } else { "overhead" };
        let stage = if self.final_only { "Test" } else { "Stage" };
        let rank = self.percentile;
        print(format_args!(
            "{GROUP_RULE}\n\
             |              |              |       {time:>8} (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |\n\
             {COLUMN_RULE}\n\
             |    {stage:>5}     | # iterations | {rank:4.1}%ile | average | overall |  average |  overall |  average  |  overall  |\n\
             {COLUMN_RULE}"
        ))
    }

    /// Starts a test of a batch with a rule that has its names written over it.
    pub fn announce(&self, names: &[String]) -> Result<()> {
        if names.is_empty() || self.csv || self.final_only {
            return Ok(());
        }
        let start = format!("+{}", names.join("/"));
        print(format_args!("{start}{}", COLUMN_RULE.get(start.chars().count()..).unwrap_or("")))
    }

    pub fn interim(&self, names: &[String], thread: usize, row: &Row) -> Result<()> {
        if self.final_only {
            return Ok(());
        }
        self.named(names, &self.line(&format!("[thread {thread}]"), row))
    }

    /// Several threads give four numbers: one's iterations, the mean latency, and the speeds' sums.
    pub fn last(&self, names: &[String], rows: &[Row]) -> Result<()> {
        let stage = if self.csv || self.final_only { "" } else { "Final:" };
        if let [row] = rows {
            return self.named(names, &self.line(stage, row));
        }
        let sum = |figure: fn(&Speed) -> f64| rows.iter().map(|row| figure(&row.overall)).sum();
        let (latency, bandwidth, rate): (f64, f64, f64) =
            (sum(|speed| speed.latency), sum(|speed| speed.bandwidth), sum(|speed| speed.rate));
        let (iterations, latency) = (rows[0].iterations, latency / rows.len() as f64);
        if self.csv {
            return self
                .named(names, &format!("{iterations:4},{latency:.3},{bandwidth:.2},{rate:.0}"));
        }
        let width = if self.separators { 24 } else { 23 };
        let (iterations, rate) = (self.count(iterations), self.count(rate.round() as u64));
        let line =
            format!("{stage:10}{iterations:>18} {latency:29.3} {bandwidth:22.2} {rate:>width$}");
        self.named(names, &line)
    }

    fn named(&self, names: &[String], line: &str) -> Result<()> {
        let names = match (self.csv, self.final_only) {
            (true, _) => csv_columns(names),
            (false, true) => names.join("/"),
            (false, false) => String::new(),
        };
        print(names + line)
    }

    fn count(&self, n: u64) -> String {
        if self.separators { n.separate_with_commas() } else { n.to_string() }
    }

    fn line(&self, stage: &str, row: &Row) -> String {
        let Row { iterations, percentile, average, overall } = *row;
        let Speed { latency, bandwidth, rate } = overall;
        if self.csv {
            return format!(
                "{stage}{iterations:4},{percentile:.3},{:.3},{latency:.3},{:.2},{bandwidth:.2},{:.0},{rate:.0}",
                average.latency, average.bandwidth, average.rate
            );
        }
        let iterations = self.count(iterations);
        let [recent_rate, rate] = [average.rate, rate].map(|rate| self.count(rate.round() as u64));
        format!(
            "{stage:10}{iterations:>18} {percentile:10.3} {:9.3} {latency:9.3} {:11.2} \
             {bandwidth:10.2} {recent_rate:>11} {rate:>11}",
            average.latency, average.bandwidth
        )
    }
}

fn csv_columns(names: impl IntoIterator<Item = impl ToString>) -> String {
    names.into_iter().map(|name| csv_field(&name.to_string()) + ",").collect()
}

fn describe(params: &Params) -> Result<()> {
    let kind = |on_gpu| if on_gpu { "cuda" } else { "host" };
    [
        ("API:", "protocol layer"),
        ("Test:", params.description),
        ("Data layout:", "(automatic)"),
        ("Send memory:", kind(params.launch.is_some_and(|launch| launch.source_on_gpu))),
        ("Recv memory:", kind(params.launch.is_some_and(|launch| launch.window_on_gpu))),
        ("Message size:", &params.size.to_string()),
        ("Window size:", &params.window.to_string()),
    ]
    .iter()
    .try_for_each(|(name, value)| print(format_args!("| {name:14}{value:91}|")))?;
    if params.call == Call::Active {
        print(format_args!("| AM header size: {:<89}|", params.flags.header))?;
    }
    Ok(())
}
