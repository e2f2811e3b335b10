//! What rank 0 prints: OSU's columns, CSV or JSON. Each size is printed as soon as it is known.

use anyhow::Result;
use clap::ValueEnum;
use serde_json::{Map, Value};

use super::{Args, Test, Trial};
use crate::print;

/// Of the fields in CSV and JSON.
const VERSION: u32 = 1;

/// The seconds of one message or call: the mean of the ranks, the fastest's and the slowest's.
pub(super) struct Row {
    pub(super) trial: Trial,
    pub(super) mean: f64,
    pub(super) least: f64,
    pub(super) most: f64,
}

/// A figure's heading in the table, its name in CSV and JSON, and its value.
type Column = (&'static str, &'static str, fn(&Row) -> f64);

const LATENCY: [Column; 1] = [("Latency (us)", "latency_us", |row| row.mean * 1e6)];
const BANDWIDTH: [Column; 1] =
    [("Bandwidth (MB/s)", "bandwidth_mb_s", |row| row.trial.size as f64 / row.mean / 1e6)];
const COLLECTIVE: [Column; 3] = [
    ("Avg Latency(us)", "avg_latency_us", |row| row.mean * 1e6),
    ("Min Latency(us)", "min_latency_us", |row| row.least * 1e6),
    ("Max Latency(us)", "max_latency_us", |row| row.most * 1e6),
];

pub(super) struct Report<'a> {
    args: &'a Args,
    ranks: usize,
    columns: &'static [Column],
}

impl<'a> Report<'a> {
    pub(super) fn begin(args: &'a Args, ranks: usize) -> Result<Self> {
        let columns: &[Column] = match args.test {
            Test::Latency => &LATENCY,
            Test::Bw | Test::Bibw => &BANDWIDTH,
            _ if args.full || args.csv || args.json => &COLLECTIVE,
            _ => &COLLECTIVE[..1],
        };
        let report = Self { args, ranks, columns };
        if args.csv {
            let blank = Row { trial: args.trial(0), mean: 0.0, least: 0.0, most: 0.0 };
            print(Vec::from_iter(report.fields(&blank).map(|(name, _)| name)).join(","))?;
        } else if !args.json {
            let (test, buffers) = (name(args.test), name(args.buffers));
            print(format_args!("# nearwire {test} test, {ranks} ranks, {buffers} buffers"))?;
            report.line(["# Size", "Iterations", "Validation"], |column| column.0.into())?;
        }
        Ok(report)
    }

    pub(super) fn add(&self, row: &Row) -> Result<()> {
        if self.args.json {
            print(Value::from(Map::from_iter(self.fields(row).map(|(name, it)| (name.into(), it)))))
        } else if self.args.csv {
            let text = |(_, it): (_, Value)| it.as_str().map_or_else(|| it.to_string(), Into::into);
            print(Vec::from_iter(self.fields(row).map(text)).join(","))
        } else {
            let (size, iterations) = (row.trial.size.to_string(), row.trial.iterations.to_string());
            self.line([&size, &iterations, "Pass"], |(.., value)| format!("{:.2}", value(row)))
        }
    }

    fn line(&self, labels: [&str; 3], figure: impl Fn(&Column) -> String) -> Result<()> {
        let ([size, iterations, verdict], figures) = (labels, self.columns.iter().map(figure));
        let extras = [(self.columns.len() > 1, iterations), (self.args.check, verdict)];
        let extras = extras.into_iter().filter(|(is_shown, _)| *is_shown).map(|(_, it)| it.into());
        let cells = String::from_iter(figures.chain(extras).map(|cell| format!("{cell:>20}")));
        print(format_args!("{size:<10}{cells}"))
    }

    fn fields(&self, row: &Row) -> impl Iterator<Item = (&'static str, Value)> {
        let terms = [
            ("version", VERSION.into()),
            ("test", name(self.args.test).into()),
            ("ranks", self.ranks.into()),
            ("buffers", name(self.args.buffers).into()),
            ("checked", self.args.check.into()),
            ("size", row.trial.size.into()),
            ("iterations", row.trial.iterations.into()),
        ];
        let rounded = |value: f64| Value::from((value * 1e4).round() / 1e4);
        let figures = self.columns.iter().map(move |(_, name, value)| (*name, rounded(value(row))));
        terms.into_iter().chain(figures)
    }
}

fn name(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
