//! The CSV and JSON files. Both are whole after each sample, whatever then ends the process.

use std::{
    fmt::Display,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    Case, Results, Sample,
    compare::MOST_REPEATS,
    gauge::check_size,
    setup::{Machine, Setup},
};
use crate::{Error, Result};

const VERSION: u64 = 1;
const CSV: &str = "results.csv";
const LONGEST_FILE: u64 = 1 << 30;
const JSON: &str = "results.json";
const COLUMNS: &str = "version,round,cpu_a,cpu_b,placement,mover,buffers,pattern,data,size,\
                       nanoseconds,mbps,carried_by,forecast,error,machine\n";
/// Each sample is written over this, and ends with it again.
const JSON_END: &str = "\n]}\n";

pub(super) struct Files {
    directory: PathBuf,
    csv: File,
    json: File,
    /// Where [`JSON_END`] starts.
    json_end: u64,
    separator: &'static str,
    machine: String,
}

impl Files {
    pub(super) fn create(directory: &Path, results: &Results) -> Result<Self> {
        let create = || -> io::Result<_> {
            fs::create_dir_all(directory)?;
            if [JSON, CSV].iter().any(|name| directory.join(name).exists()) {
                let cause = "it holds earlier results; remove them, or choose another directory";
                return Err(io::Error::new(ErrorKind::AlreadyExists, cause));
            }
            let head = format!(
                "{{\"version\":{VERSION},\n\"machine\":{},\n\"experiment\":{},\n\"samples\":[",
                serde_json::to_string(&results.machine)?,
                serde_json::to_string(&results.setup)?
            );
            let [json, csv] = [(JSON, head.clone() + JSON_END), (CSV, COLUMNS.into())].map(|it| {
                let mut file = File::create_new(directory.join(it.0))?;
                file.write_all(it.1.as_bytes()).and(Ok(file))
            });
            Ok((json?, csv?, head.len() as u64))
        };
        let (json, csv, json_end) = create().map_err(unwritable(directory))?;
        let machine = cell(&results.machine.description);
        Ok(Self { directory: directory.into(), csv, json, json_end, separator: "\n", machine })
    }

    pub(super) fn append(&mut self, sample: &Sample) -> Result<()> {
        let failed = unwritable(&self.directory);
        let json = serde_json::to_string(sample).map_err(|error| failed(error.into()))?;
        let entry = format!("{}{json}{JSON_END}", self.separator);
        if let Err(error) = self.json.write_all_at(entry.as_bytes(), self.json_end) {
            // On a full disk, the old end still has its room.
            _ = self.json.write_all_at(JSON_END.as_bytes(), self.json_end);
            _ = self.json.set_len(self.json_end + JSON_END.len() as u64);
            return Err(failed(error));
        }
        self.json_end += (entry.len() - JSON_END.len()) as u64;
        self.separator = ",\n";
        self.csv.write_all(row(sample, &self.machine).as_bytes()).map_err(failed)
    }
}

fn row(sample: &Sample, machine: &str) -> String {
    fn or_empty(value: Option<impl Display>) -> String {
        value.map(|it| it.to_string()).unwrap_or_default()
    }
    let Case { cpus: [a, b], placement, mover, buffers, pattern, data, size } = sample.case;
    format!(
        "{VERSION},{},{a},{b},{placement},{mover},{buffers},{pattern},{data},{size},{},{},{},{},{},\
         {machine}\n",
        sample.round,
        or_empty(sample.nanoseconds),
        or_empty(sample.nanoseconds.map(|time| format!("{:.4}", size as f64 * 1e3 / time))),
        or_empty(sample.carried_by),
        or_empty(sample.forecast),
        or_empty(sample.error.as_deref().map(cell)),
    )
}

/// Quoted, and never a formula to a spreadsheet.
fn cell(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

fn unwritable(directory: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let cause = io::Error::new(cause.kind(), format!("{}: {cause}", directory.display()));
        Error::system("write the results")(cause)
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

#[derive(Deserialize)]
struct Stored {
    machine: Machine,
    experiment: Setup,
    samples: Vec<Sample>,
}

impl Results {
    /// Reads a run's `results.json`, given that file or its directory.
    ///
    /// # Errors
    /// [`Error::Setting`] if it is missing, damaged or of another version.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(JSON) } else { path.into() };
        let read = || {
            let about = fs::metadata(&path)?;
            if !about.is_file() || about.len() > LONGEST_FILE {
                return Err("it is no plain file, or is longer than 1 GiB".into());
            }
            Self::parse(fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))
        };
        read().map_err(|cause| {
            let cure = format!("it must be the {JSON} of `nearwire placement`");
            Error::Setting(format!("cannot read {}: {cause}; {cure}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let Versioned { version } = serde_json::from_str(text)?;
        if version != VERSION {
            return Err(format!("it has version {version}, and this reads {VERSION}").into());
        }
        let Stored { machine, experiment: setup, samples } = serde_json::from_str(text)?;
        setup.sizes.iter().copied().try_for_each(check_size)?;
        let lists = [setup.pairs.len(), setup.movers.len(), setup.sizes.len(), setup.data.len()];
        if lists.contains(&0)
            || setup.pairs.iter().any(|pair| pair.placements.is_empty())
            || !setup.sizes.is_sorted_by(|a, b| a < b)
            || setup.repeats > MOST_REPEATS
        {
            return Err(
                "its experiment has an empty list, unsorted sizes or too many repeats".into()
            );
        }
        let mut results = Self::new(machine, setup);
        for (number, sample) in (1..).zip(samples) {
            let timely = sample.nanoseconds.is_none_or(|time| (1e-3..1e15).contains(&time));
            if !timely || !(1..=results.setup.repeats).contains(&sample.round) {
                return Err(format!("sample {number} has an impossible time or round").into());
            }
            results.add(sample);
        }
        Ok(results)
    }

    /// Writes `report.html`, and its first plot as `plot.svg`, over any that `directory` has.
    pub fn write_report(&self, directory: &Path) -> Result<()> {
        let replace = |name: &str, text: String| {
            let draft = directory.join(format!(".{name}.part"));
            fs::write(&draft, text).and_then(|()| fs::rename(&draft, directory.join(name)))
        };
        let buffers = self.setup.memories().next().unwrap_or(self.setup.buffers);
        fs::create_dir_all(directory)
            .and_then(|()| replace("report.html", self.html()))
            .and_then(|()| replace("plot.svg", self.mover_chart(&self.setup.pairs[0], buffers)))
            .map_err(unwritable(directory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_one_still_reads_and_writes_the_same_and_is_whole_after_each_sample() {
        let json = include_str!("../../tests/golden/placement-v1.json");
        let (golden, directory) = (Results::parse(json).unwrap(), tempfile::tempdir().unwrap());
        let mut files = Files::create(directory.path(), &golden).unwrap();
        for (count, sample) in golden.samples().iter().enumerate() {
            let so_far = Results::read(directory.path()).unwrap();
            assert_eq!(so_far.samples(), &golden.samples()[..count]);
            assert!(!so_far.html().contains("NaN"));
            files.append(sample).unwrap();
        }
        let written = |name| fs::read_to_string(directory.path().join(name)).unwrap();
        assert_eq!(written(JSON), json);
        assert_eq!(written(CSV), include_str!("../../tests/golden/placement-v1.csv"));
    }

    #[test]
    fn text_stays_text_in_a_spreadsheet() {
        assert_eq!(cell("=1+1, \"a\""), "\"'=1+1, \"\"a\"\"\"");
    }
}
