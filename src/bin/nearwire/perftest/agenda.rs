//! The tests of one run: the command line's, or one for each choice of batch lines.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context as _, Error, Result, anyhow};
use clap::Parser;

use super::{
    args::{Args, TestArgs},
    batch::{self, Line},
    params::Plan,
    report,
};

pub struct Item {
    /// One from each batch file.
    pub names: Vec<String>,
    pub plan: Plan,
    pub percentile: f64,
}

/// What a batch line may say. A later flag overrides an earlier one.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct LineArgs {
    #[command(flatten)]
    test: TestArgs,

    #[arg(short = 'R', value_parser = report::percentile)]
    percentile: Option<f64>,
}

/// Checks every test, so that a mistake in the last does not show only after hours.
pub fn of(args: &Args) -> Result<Vec<Item>> {
    let files: Vec<_> = args.batches.iter().map(|path| read(path)).collect::<Result<_>>()?;
    let choices = batch::cross(&files).map_err(Error::msg)?;
    let item = |lines: &Vec<&Line>| {
        let inherited = args.test.flags();
        let own = lines.iter().flat_map(|line| &line.flags).map(String::as_str);
        let LineArgs { test, percentile } = parse(inherited.split_whitespace().chain(own))?;
        Ok(Item {
            names: lines.iter().map(|line| line.name.clone()).collect(),
            plan: test.plan()?,
            percentile: percentile.unwrap_or(args.report.percentile),
        })
    };
    let located = |lines: &Vec<&Line>| {
        let places: Vec<_> = lines.iter().map(|line| &*line.place).collect();
        if places.is_empty() { item(lines) } else { item(lines).context(places.join(" with ")) }
    };
    choices.iter().map(located).collect()
}

fn read(path: &Path) -> Result<Vec<Line>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(batch::MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the batch file {}", path.display()))?;
    let lines = batch::parse(&path.to_string_lossy(), &bytes).map_err(Error::msg)?;
    for line in &lines {
        parse(line.flags.iter().map(String::as_str)).with_context(|| line.place.clone())?;
    }
    Ok(lines)
}

fn parse<'a>(flags: impl Iterator<Item = &'a str>) -> Result<LineArgs> {
    LineArgs::try_parse_from(flags).map_err(|error| {
        // The paragraphs after the first are about the command line.
        let text = error.to_string();
        let fault = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let fault = fault.split_whitespace().collect::<Vec<_>>().join(" ");
        anyhow!("{fault}; a line is a name and then -t, -s, -n, -w, -O, -R, --buffers or --fresh")
    })
}
