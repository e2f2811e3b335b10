//! From sizes and figures to places in a panel.

use super::svg::{GRID, Svg};
use crate::placement::{advice::time, size_name};

pub(super) const TOP: f64 = 86.0;
pub(super) const BOTTOM: f64 = 336.0;
/// From the edge of a panel to its first size.
const INSET: f64 = 14.0;

pub(super) struct Axes {
    pub(super) left: f64,
    pub(super) right: f64,
    sizes: Vec<usize>,
    /// Times span decades. Rates start from zero, so that heights compare.
    latency: bool,
    ticks: Vec<f64>,
}

impl Axes {
    /// `figures` are nanoseconds if `latency`, and otherwise GB/s.
    pub(super) fn new(edges: [f64; 2], sizes: &[usize], latency: bool, figures: &[f64]) -> Self {
        let most = figures.iter().copied().reduce(f64::max).unwrap_or(1.0);
        let ticks = if latency {
            let first = figures.iter().copied().fold(most, f64::min).log10().floor() as i32;
            (first..=most.log10().floor() as i32 + 1).map(|power| 10f64.powi(power)).collect()
        } else {
            let decade = 10f64.powf((most / 6.0).log10().floor());
            let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * decade);
            let step = steps.find(|step| most / step <= 6.0).unwrap_or(10.0 * decade);
            (0..=(most * 1.08 / step).ceil() as u32).map(|at| f64::from(at) * step).collect()
        };
        Self { left: edges[0], right: edges[1], sizes: sizes.into(), latency, ticks }
    }

    pub(super) fn x(&self, size: usize) -> f64 {
        let [first, last, size] =
            [self.sizes[0], self.sizes[self.sizes.len() - 1], size].map(|it| (it as f64).log2());
        let share = if first == last { 0.5 } else { (size - first) / (last - first) };
        self.left + INSET + share * (self.right - self.left - 2.0 * INSET)
    }

    pub(super) fn y(&self, figure: f64) -> f64 {
        let [low, high, figure] = [self.ticks[0], self.ticks[self.ticks.len() - 1], figure]
            .map(|it| if self.latency { it.ln() } else { it });
        BOTTOM - (figure - low) / (high - low) * (BOTTOM - TOP)
    }

    /// The edges of the stretch that is nearer to `size` than to any other.
    pub(super) fn around(&self, size: usize) -> [f64; 2] {
        let between = |other: &usize| (self.x(*other) + self.x(size)) / 2.0;
        [
            self.sizes.iter().rfind(|&&it| it < size).map_or(self.left, between),
            self.sizes.iter().find(|&&it| it > size).map_or(self.right, between),
        ]
    }

    pub(super) fn draw(&self, svg: &mut Svg) {
        let (unit, scale) = if self.ticks[1] < 1.0 { ("MB/s", 1e3) } else { ("GB/s", 1.0) };
        let title = if self.latency { "time" } else { unit };
        svg.text([self.left - 7.0, TOP - 18.0], "end", "", title);
        for &tick in &self.ticks {
            let y = self.y(tick);
            svg.line(&[[self.left, y], [self.right, y]], GRID, "");
            let label = match self.latency {
                true => time(tick).replace(".00", "").replace(".0", ""),
                false => ((tick * scale) as f32).to_string(),
            };
            svg.text([self.left - 7.0, y], "end", "", label);
        }
        let mut free_until = f64::INFINITY;
        for &size in self.sizes.iter().rev() {
            let (x, label) = (self.x(size), size_name(size));
            let half = 3.3 * label.len() as f64 + 2.0;
            svg.line(&[[x, BOTTOM], [x, BOTTOM + 4.0]], "#aab2bd", "");
            if x + half < free_until {
                svg.text([x, BOTTOM + 14.0], "middle", r#"font-size="11""#, label);
                free_until = x - half;
            }
        }
    }
}
