//! Draws a table's ratios as bars.

use std::path::Path;

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::table::{Row, Table};

const ROW_HEIGHT: u32 = 24;
const MET: RGBColor = RGBColor(0x8c, 0xbc, 0xe8);
const MISSED: RGBColor = RGBColor(0xf5, 0xa3, 0x55);
const NO_TARGET: RGBColor = RGBColor(0xc4, 0xc4, 0xc4);

/// Times are drawn as speeds, so that a longer bar is always better.
pub fn draw(table: &Table, path: &Path) -> Result<()> {
    // What we use none of has an infinite ratio, and plotters would divide such an axis for ever.
    let speed = |row: &Row| row.speed.filter(|speed| speed.is_finite());
    let rows: Vec<_> = table.rows.iter().filter_map(|row| Some((row, speed(row)?))).collect();
    let ends = rows.iter().map(|(row, speed)| speed.max(row.goal.speed().unwrap_or(0.0)));
    let longest = ends.fold(1.0, f64::max);
    let height = rows.len().max(1) as f64;

    let root = SVGBackend::new(path, (900, 110 + ROW_HEIGHT * height as u32)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&root)
        .caption(table.title, ("sans-serif", 22))
        .margin(12)
        .x_label_area_size(48)
        .y_label_area_size(280)
        .build_cartesian_2d(0.0..longest * 1.05, 0.0..height)?;
    let axis = format!("speed over {}; black marks are targets", table.baseline);
    chart
        .configure_mesh()
        .disable_y_mesh()
        .disable_y_axis()
        .max_light_lines(0)
        .label_style(("sans-serif", 15))
        .x_desc(axis)
        .draw()?;

    let area = chart.plotting_area();
    let text = |side| TextStyle::from(("sans-serif", 15)).pos(Pos::new(side, VPos::Center));
    area.draw(&PathElement::new([(1.0, 0.0), (1.0, height)], BLACK.mix(0.5)))?;
    for (index, (row, speed)) in rows.into_iter().enumerate() {
        let y = height - index as f64 - 0.5;
        let colour = row.met().map_or(NO_TARGET, |met| if met { MET } else { MISSED });
        area.draw(&Rectangle::new([(0.0, y - 0.3), (speed, y + 0.3)], colour.filled()))?;
        if let Some(x) = row.goal.speed() {
            area.draw(&PathElement::new([(x, y - 0.45), (x, y + 0.45)], BLACK.stroke_width(2)))?;
        }
        let (left, middle) = chart.backend_coord(&(0.0, y));
        let name = format!("{} ({})", row.name, row.placement);
        root.draw_text(&name, &text(HPos::Right), (left - 8, middle))?;
        root.draw_text(&format!("{speed:.2}"), &text(HPos::Left), (left + 6, middle))?;
    }
    Ok(root.present()?)
}
