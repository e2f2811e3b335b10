//! A section's results: ratios against targets, with the figures behind them, as Markdown.

use std::fmt;

use comfy_table::presets::ASCII_MARKDOWN;

use crate::sampler::Medians;

/// What a ratio compares, and its target if it has one.
#[derive(Clone, Copy)]
pub enum Goal {
    /// Our time over theirs, at most this.
    Time(f64),
    /// What we use of something over a limit for it, at most 1.
    Within,
    /// Our speed over theirs, at least this.
    Speed(f64),
    /// Our speed over theirs, for information.
    Unset,
}

impl Goal {
    /// The target as a speed, so that more is always better.
    pub fn speed(self) -> Option<f64> {
        match self {
            Self::Time(most) => Some(1.0 / most),
            Self::Within => Some(1.0),
            Self::Speed(least) => Some(least),
            Self::Unset => None,
        }
    }
}

pub struct Row {
    pub name: String,
    pub placement: String,
    pub goal: Goal,
    /// Our speed over theirs.
    pub speed: Option<f64>,
    figures: Vec<String>,
}

impl Row {
    pub fn met(&self) -> Option<bool> {
        Some(self.speed? >= self.goal.speed()?)
    }

    fn cells(&self) -> impl Iterator<Item = String> {
        let (ratio, target) = match self.goal {
            Goal::Time(most) => (self.speed.map(f64::recip), format!("time ≤ {most}")),
            Goal::Within => (self.speed.map(f64::recip), "use ≤ 1".into()),
            Goal::Speed(least) => (self.speed, format!("speed ≥ {least}")),
            Goal::Unset => (self.speed, "speed".into()),
        };
        let ratio = ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
        let verdict = self.met().map_or("-", |met| if met { "met" } else { "**missed**" });
        let start = [self.name.clone(), self.placement.clone(), ratio, target, verdict.into()];
        start.into_iter().chain(self.figures.clone())
    }
}

pub struct Table {
    pub title: &'static str,
    /// What a ratio of 1 stands for.
    pub baseline: &'static str,
    columns: &'static [&'static str],
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(
        title: &'static str,
        baseline: &'static str,
        columns: &'static [&'static str],
    ) -> Self {
        Self { title, baseline, columns, rows: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Adds a row for each placement. `read` gives its speed ratio and the section's columns.
    pub fn add(
        &mut self,
        name: &str,
        goal: Goal,
        results: &[Medians],
        read: impl Fn(&Medians) -> (Option<f64>, Vec<String>),
    ) {
        let row = |placement, (speed, figures)| Row {
            name: name.into(),
            placement,
            goal,
            speed,
            figures,
        };
        if results.is_empty() {
            self.rows.push(row("too few runs".into(), (None, Vec::new())));
        }
        self.rows.extend(
            results.iter().map(|medians| row(medians.placement.to_string(), read(medians))),
        );
    }

    /// Adds a row that holds in any placement.
    pub fn add_unplaced(&mut self, name: &str, goal: Goal, speed: f64, figures: Vec<String>) {
        let (name, placement) = (name.into(), "any".into());
        self.rows.push(Row { name, placement, goal, speed: Some(speed), figures });
    }

    /// The row that is furthest below its target, or least above it.
    fn worst(&self) -> Option<&Row> {
        let margins =
            self.rows.iter().filter_map(|row| Some((row.speed? / row.goal.speed()?, row)));
        margins.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, row)| row)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = comfy_table::Table::new();
        let header = ["test", "CPUs", "ratio", "target", "result"].iter().chain(self.columns);
        table.load_style(ASCII_MARKDOWN).set_header(header);
        table.add_rows(self.rows.iter().map(|row| row.cells().collect::<Vec<_>>()));
        writeln!(f, "## {}\n\nRatios are to {}.\n\n{table}", self.title, self.baseline)?;

        if let Some(worst) = self.worst() {
            let met = self.rows.iter().filter(|row| row.met() == Some(true)).count();
            let targets = self.rows.iter().filter(|row| row.goal.speed().is_some()).count();
            let cells: Vec<_> = worst.cells().collect();
            let [name, placement, ratio, target, ..] = &cells[..] else { return Err(fmt::Error) };
            writeln!(
                f,
                "\n{met} of {targets} met. Worst: {name}, {placement}, {ratio} against {target}."
            )?;
        }
        Ok(())
    }
}
