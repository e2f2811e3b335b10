//! Speed against size: a panel for each kind of data, and a curve for each rival.

use super::{
    axes::{Axes, BOTTOM, TOP},
    svg::{FAINT, INK, Svg, heading},
};
use crate::{
    Mover,
    placement::{Case, Data, Pattern, Results, Routing, setup::Pair, size_name},
    route::Buffers,
};

const WIDTH: f64 = 1000.0;
/// Told apart with any common colour blindness. The first are the movers', in their order.
const COLOURS: [&str; 8] =
    ["#0072b2", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#d55e00", "#7f7f7f", "#8c6d31"];
const DASHED: &str = r#"stroke-width="1.4" stroke-dasharray="5 3""#;
const STRIP: f64 = 19.0;

pub(super) struct Curve {
    name: String,
    colour: &'static str,
    /// With any size and data.
    case: Case,
}

impl Curve {
    pub(super) fn nth(index: usize, name: impl ToString, case: Case) -> Self {
        Self { name: name.to_string(), colour: COLOURS[index % COLOURS.len()], case }
    }

    fn is_route(&self) -> bool {
        self.colour == INK
    }
}

fn colour(mover: Mover) -> &'static str {
    COLOURS[mover as usize]
}

impl Results {
    /// With the crossovers, and what the route chose.
    pub(in crate::placement) fn mover_chart(&self, pair: &Pair, buffers: Buffers) -> String {
        let case = Case { buffers, ..self.setup.case(pair, Data::Hot, 0) };
        let curve = |mover| match mover {
            Routing::Forced(it) => Curve::nth(it as usize, it, Case { mover, ..case }),
            Routing::Auto => Curve { name: "auto: the route".into(), colour: INK, case },
        };
        // The route may use a mover that was not forced, whose colour then needs a name too.
        let used = self.samples().iter().flat_map(|it| [it.carried_by, it.forecast]).flatten();
        let used = Vec::from_iter(used.map(Routing::Forced));
        let shown = |it: &Routing| self.setup.movers.contains(it) || used.contains(it);
        let curves = Vec::from_iter(
            Routing::all().into_iter().filter(shown).map(curve).filter(|it| it.case.is_possible()),
        );
        self.chart(&format!("Movers between {pair}"), &curves, Some(case))
    }

    /// `movers` is any of the cases, if the curves are those of the movers.
    pub(super) fn chart(&self, title: &str, curves: &[Curve], movers: Option<Case>) -> String {
        let (mut svg, setup) = (Svg::default(), &self.setup);
        svg.text([10.0, 16.0], "start", &heading(15), title);
        svg.text(
            [WIDTH - 10.0, 16.0],
            "end",
            "",
            self.method(movers.map_or(setup.buffers, |it| it.buffers)),
        );
        legend(&mut svg, curves);
        let latency = setup.pattern == Pattern::PingPong;
        let figure = |case: Case, time: f64| if latency { time } else { case.size as f64 / time };
        let width = WIDTH / setup.data.len() as f64;
        for (panel, &data) in setup.data.iter().enumerate() {
            let points = |curve: &Curve| {
                let cases = setup.sizes.iter().map(|&size| Case { size, data, ..curve.case });
                Vec::from_iter(cases.filter_map(|case| Some((case, self.spread(case)?))))
            };
            let all = curves.iter().flat_map(points);
            let figures = all.flat_map(|(case, it)| it.quartiles.map(|time| figure(case, time)));
            let edges = [panel as f64 * width + 66.0, (panel + 1) as f64 * width - 14.0];
            let axes = Axes::new(edges, &setup.sizes, latency, &Vec::from_iter(figures));
            axes.draw(&mut svg);
            let caption = match data {
                Data::Hot => "Hot data: never written or read",
                Data::Fresh => "Fresh data: written, sent and checked",
            };
            svg.text([axes.left + 6.0, TOP - 18.0], "start", &heading(12), caption);

            let at = |case: Case, time| [axes.x(case.size), axes.y(figure(case, time))];
            for curve in curves {
                let points = points(curve);
                let edge =
                    |side: usize| points.iter().map(move |it| at(it.0, it.1.quartiles[side]));
                let medians = Vec::from_iter(points.iter().map(|it| at(it.0, it.1.median)));
                if !curve.is_route() {
                    svg.band(&Vec::from_iter(edge(0).chain(edge(1).rev())), curve.colour);
                }
                let style = if curve.is_route() { DASHED } else { r#"stroke-width="2""# };
                svg.line(&medians, curve.colour, style);
                for (&(case, spread), &place) in points.iter().zip(&medians) {
                    let hint = format!("{}, {}", curve.name, super::describe(case, spread));
                    match self.carrier(case).filter(|_| curve.is_route()).map(colour) {
                        Some(fill) => {
                            svg.dot(place, 4.0, &format!(r#"fill="{fill}" stroke="{INK}""#), &hint);
                        }
                        None => svg.dot(place, 2.5, &format!(r#"fill="{}""#, curve.colour), &hint),
                    }
                }
            }
            self.draw_strip(&mut svg, &axes, 0, "fastest", |size| {
                let rivals = curves.iter().filter(|curve| !curve.is_route());
                let case = |curve: &Curve| Case { size, data, ..curve.case };
                let leaders = self.leaders(&Vec::from_iter(rivals.clone().map(case)));
                let leading = rivals.filter(|curve| leaders.contains(&case(curve)));
                leading.map(|curve| (curve.colour, curve.name.clone())).collect()
            });
            if let Some(case) = movers {
                self.draw_choices(&mut svg, &axes, Case { data, ..case });
            }
        }
        let strips = if movers.is_some_and(|it| it.mover == Routing::Auto) { 3 } else { 1 };
        svg.finish([WIDTH, strip_top(strips) + 6.0], title)
    }

    fn method(&self, buffers: Buffers) -> String {
        let pattern = match self.setup.pattern {
            Pattern::Stream => "one-way stream",
            Pattern::Exchange => "both ways at once",
            Pattern::PingPong => "ping-pong, lower is better",
        };
        format!("{pattern}; {buffers} buffers; median and middle half")
    }

    /// A row of cells under the axis. A cell with several colours is a tie.
    fn draw_strip(
        &self,
        svg: &mut Svg,
        axes: &Axes,
        row: usize,
        name: &str,
        cell: impl Fn(usize) -> Vec<(&'static str, String)>,
    ) {
        let (top, height) = (strip_top(row), STRIP - 5.0);
        svg.text([axes.left - 7.0, top + height / 2.0], "end", "", name);
        for &size in &self.setup.sizes {
            let ([left, right], parts) = (axes.around(size), cell(size));
            let names = Vec::from_iter(parts.iter().map(|part| part.1.as_str())).join(" or ");
            let hint = format!("{name} at {}: {names}", size_name(size));
            let (width, height) = ((right - left - 1.0).max(0.5), height / parts.len() as f64);
            for (at, (colour, _)) in parts.iter().enumerate() {
                svg.rect([left, top + at as f64 * height, width, height], colour, &hint);
            }
        }
    }

    /// The crossovers, and the route's strips if it was measured.
    fn draw_choices(&self, svg: &mut Svg, axes: &Axes, case: Case) {
        for (index, spans) in self.spans(case).windows(2).enumerate() {
            let (x, y) = (axes.around(spans[1].first)[0], TOP + 10.0 + 15.0 * (index % 4) as f64);
            svg.line(&[[x, y - 7.0], [x, BOTTOM]], FAINT, r#"stroke-dasharray="2 3""#);
            let label = format!("{} from {}", spans[1].names(), size_name(spans[1].first));
            let fits = x - axes.left > 6.5 * label.len() as f64;
            let (anchor, x) = if fits { ("end", x - 5.0) } else { ("start", x + 5.0) };
            let halo = r#"stroke="white" stroke-width="3" paint-order="stroke""#;
            svg.text([x, y], anchor, &format!(r#"fill="{INK}" {halo}"#), label);
        }
        if case.mover != Routing::Auto {
            return;
        }
        let cell = |it: Option<Mover>| Vec::from_iter(it.map(|it| (colour(it), it.to_string())));
        self.draw_strip(svg, axes, 1, "chosen", |size| cell(self.carrier(Case { size, ..case })));
        self.draw_strip(svg, axes, 2, "forecast", |size| {
            cell(self.samples_of(Case { size, ..case }).find_map(|sample| sample.forecast))
        });
    }
}

fn strip_top(row: usize) -> f64 {
    BOTTOM + 28.0 + STRIP * row as f64
}

fn legend(svg: &mut Svg, curves: &[Curve]) {
    let mut x = 10.0;
    for curve in curves {
        let style = if curve.is_route() { DASHED } else { r#"stroke-width="3""# };
        svg.line(&[[x, 41.0], [x + 21.0, 41.0]], curve.colour, style);
        svg.text([x + 27.0, 41.0], "start", &format!(r#"fill="{INK}""#), &curve.name);
        x += 48.0 + 6.2 * curve.name.len() as f64;
    }
}
