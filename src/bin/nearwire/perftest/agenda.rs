//! The tests of one run: the command line's, or one for each choice of batch lines.

use std::{collections::BTreeSet, fs::File, io::Read, path::Path};

use anyhow::{Context as _, Error, Result, anyhow, ensure};
use clap::Parser;

use super::{
    Args, Params, TestFlags,
    batch::{self, Line},
    foreign::CannotRun,
    report,
};
use crate::note;

/// What a batch line may say. A later flag overrides an earlier one.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct LineArgs {
    #[command(flatten)]
    test: TestFlags,

    #[arg(short = 'R', value_parser = report::percentile)]
    percentile: Option<f64>,
}

/// Checks every test, so that a mistake in the last does not show only after hours. Also counts
/// the tests of a batch that cannot run here, which it reports and leaves out.
pub fn of(args: &Args) -> Result<(Vec<Params>, usize)> {
    let files: Vec<_> = args.batches.iter().map(|path| read(path)).collect::<Result<_>>()?;
    let (mut tests, mut refusals, mut warnings) = (Vec::new(), Vec::new(), BTreeSet::new());
    for lines in batch::cross(&files).map_err(Error::msg)? {
        let names: Vec<_> = lines.iter().map(|line| line.name.clone()).collect();
        let flags = args.test.words.iter().chain(lines.iter().flat_map(|line| &line.flags));
        let LineArgs { test, percentile } = parse(flags.map(String::as_str))?;
        match test.params() {
            Ok((params, ignored)) => {
                warnings.extend(ignored);
                let percentile = percentile.unwrap_or(args.report.percentile);
                tests.push(Params { names, percentile, ..params });
            }
            Err(error) if lines.is_empty() => return Err(error),
            Err(error) if error.is::<CannotRun>() => {
                refusals.push(format!("error: {}: {error}", names.join("/")));
            }
            Err(error) => {
                let places: Vec<_> = lines.iter().map(|line| &*line.place).collect();
                return Err(error.context(places.join(" with ")));
            }
        }
    }
    warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    refusals.iter().for_each(note);
    ensure!(!tests.is_empty(), "no test of the batch can run here");
    Ok((tests, refusals.len()))
}

/// The test that `flags` describe, such as the [`Params::words`] of a client.
pub fn params(flags: &str) -> Result<Params> {
    Ok(parse(flags.split(' '))?.test.params()?.0)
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
        anyhow!("{fault}; a line is a name, and then -R or the test flags in --help")
    })
}
