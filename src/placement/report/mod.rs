//! The report: one HTML page, with no script and nothing to fetch.

mod axes;
mod curves;
mod heat_map;
mod svg;

use curves::Curve;
use itertools::{Itertools, iproduct};
use svg::escape;

use super::{Case, Data, Results, Routing, Spread, setup::Pair, size_name};
use crate::route::Buffers;

const ABOUT_MOVERS: &str = "Each mover is forced in turn. A dotted line is a crossover: from there \
    on, the mover before it loses beyond noise. Under the axis, <b>fastest</b> has several colours \
    where movers tie. <b>Chosen</b> is what carried most bytes when nothing was forced, and \
    <b>forecast</b> is what the route started with. Point at a dot for its figures.";
const ABOUT_METHOD: &str = "Each round measures every case once, in a new order, with rivals close \
    together. One case beats another only if it leads by 5% in the median round, and in so many \
    rounds that chance would explain it at most 1 time in 20.";

impl Results {
    /// The report, as one page that needs no other file.
    pub fn html(&self) -> String {
        let (machine, style) = (escape(&self.machine.description), include_str!("style.css"));
        let sections =
            [self.findings(), self.ranks(), self.movers(), self.memory(), self.facts()].concat();
        format!(
            "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>Placement on {machine}</title>\n<style>\n{style}</style>\n<main>\n\
             <h1>Placement report</h1>\n<p class=\"machine\">{machine}</p>\n{sections}</main>\n</html>\n"
        )
    }

    fn findings(&self) -> String {
        let advice = self.advice();
        let topics = advice.chunk_by(|a, b| a.topic == b.topic).map(|findings| {
            let items = findings.iter().map(|it| format!("<li>{}</li>\n", with_code(&it.text)));
            let (topic, items) = (findings[0].topic, String::from_iter(items));
            format!("<section class=\"{topic:?}\"><h3>{topic}</h3><ul>\n{items}</ul></section>\n")
        });
        format!("<div class=\"advice\">\n{}</div>\n", String::from_iter(topics))
    }

    fn ranks(&self) -> String {
        let (setup, pairs) = (&self.setup, self.setup.detailed_pairs());
        let title = "One-way latency of 8 bytes";
        let mut figures = Vec::from_iter(self.heat_map(title, &setup.map, Case::latency([0, 0])));
        if pairs.len() < setup.pairs.len() {
            let (data, size) =
                (setup.data[setup.data.len() - 1], setup.sizes[setup.sizes.len() - 1]);
            let swept = setup.pairs.iter().flat_map(|pair| pair.cpus);
            let cpus = setup.map.iter().copied().chain(swept).unique().collect_vec();
            let title = format!("{} of {data} data: {}", size_name(size), setup.pattern);
            figures.extend(self.heat_map(&title, &cpus, setup.case(pairs[0], data, size)));
        }
        let mut about = "Lighter is faster. Dark lines part NUMA nodes.".to_owned();
        if pairs.len() > 1 {
            let curve = |(index, pair): (usize, &&Pair)| {
                let name = format!("{} and {}", pair.cpus[0], pair.cpus[1]);
                Curve::nth(index, name, setup.case(pair, Data::Hot, 0))
            };
            let curves = Vec::from_iter(pairs.iter().enumerate().map(curve));
            figures.push(self.chart(&format!("Pairs of CPUs{}", self.by()), &curves, None));
            let names = Vec::from_iter(pairs.iter().map(escape)).join(", ");
            about += &format!(" The curves are of {names}.");
        }
        section("Core to core", &about, figures.iter().map(figure))
    }

    fn movers(&self) -> String {
        let pairs = self.setup.detailed_pairs().into_iter();
        let figures = iproduct!(pairs, self.setup.memories()).map(|(pair, buffers)| {
            figure(self.mover_chart(pair, buffers)) + &self.table(pair, buffers)
        });
        section("Movers", ABOUT_MOVERS, figures)
    }

    fn memory(&self) -> String {
        let chart = |pair: &Pair| {
            let case = self.setup.case(pair, Data::Hot, 0);
            let curve =
                |(index, &placement)| Curve::nth(index, placement, Case { placement, ..case });
            let curves = Vec::from_iter(pair.placements.iter().enumerate().map(curve));
            figure(self.chart(&format!("Memory between {pair}{}", self.by()), &curves, None))
        };
        let pairs = self.setup.detailed_pairs().into_iter().filter(|it| it.placements.len() > 1);
        let about =
            "The NUMA node of the rings and of heap buffers, as NEARWIRE_PLACEMENT names it.";
        section("Memory", about, pairs.map(chart))
    }

    /// Names the mover that stands for a pair, unless it is the route.
    fn by(&self) -> String {
        match self.setup.case(&self.setup.pairs[0], Data::Hot, 0).mover {
            Routing::Auto => String::new(),
            mover => format!(", by {mover}"),
        }
    }

    fn table(&self, pair: &Pair, buffers: Buffers) -> String {
        let (setup, mut rows) = (&self.setup, String::new());
        let placements =
            if buffers == setup.buffers { &pair.placements[..] } else { &pair.placements[..1] };
        for (&placement, &data, &size) in iproduct!(placements, &setup.data, &setup.sizes) {
            let case = Case { placement, buffers, ..setup.case(pair, data, size) };
            let leaders = self.leaders(&setup.forced(case));
            rows += &format!("<tr><td>{placement}<td>{data}<td>{}", size_name(size));
            for &mover in &setup.movers {
                let case = Case { mover, ..case };
                rows += if leaders == [case] { "<td class=\"win\">" } else { "<td>" };
                rows += &self.spread(case).map(|it| cell(case, it)).unwrap_or_default();
            }
            rows += "\n";
        }
        let movers = String::from_iter(setup.movers.iter().map(|mover| format!("<th>{mover}")));
        format!(
            "<details><summary>Figures: the median, and the slowest and fastest repeat. \
             Bold beats the other movers.</summary>\n\
             <table><tr><th>memory<th>data<th>size{movers}\n{rows}</table></details>\n"
        )
    }

    fn facts(&self) -> String {
        let (machine, setup) = (&self.machine, &self.setup);
        let cards = machine.hcas.iter().map(|card| {
            let node = card.node.map(|node| format!(" on node {node}")).unwrap_or_default();
            let speed = card.gbps.map(|gbps| format!(", {gbps:.0} Gb/s")).unwrap_or_default();
            let kind = if card.software { ", in software" } else { "" };
            ("HCA", format!("{}{node}{speed}{kind}", card.name))
        });
        let (count, rounds, time) = (self.samples().len(), setup.repeats, setup.milliseconds);
        let facts = [
            ("Started", machine.time.clone()),
            ("Software", format!("nearwire {} on Linux {}", machine.nearwire, machine.kernel)),
            (
                "Samples",
                format!("{count}, in up to {rounds} rounds; {time} ms each, after a warm-up"),
            ),
        ];
        let facts = facts.into_iter().chain(cards);
        let facts = facts.map(|(name, fact)| format!("<dt>{name}</dt><dd>{}</dd>\n", escape(fact)));
        let list = format!("<dl>\n{}</dl>\n", String::from_iter(facts));
        section("Method", ABOUT_METHOD, [list].into_iter())
    }
}

/// Nothing, if it has no parts.
fn section(title: &str, about: &str, parts: impl Iterator<Item = String>) -> String {
    match String::from_iter(parts) {
        parts if parts.is_empty() => parts,
        parts => format!("<h2>{title}</h2>\n<p>{about}</p>\n{parts}"),
    }
}

fn figure(svg: impl AsRef<str>) -> String {
    format!("<figure>{}</figure>\n", svg.as_ref())
}

fn with_code(text: &str) -> String {
    let part = |(at, part): (usize, &str)| match at % 2 {
        0 => escape(part),
        _ => format!("<code>{}</code>", escape(part)),
    };
    text.split('`').enumerate().map(part).collect()
}

fn cell(case: Case, Spread { median, range: [fastest, slowest], .. }: Spread) -> String {
    format!("{} <small>{} to {}</small>", case.show(median), case.show(slowest), case.show(fastest))
}

fn describe(case: Case, spread: Spread) -> String {
    let Spread { median, range: [fastest, slowest], repeats, .. } = spread;
    let [median, fastest, slowest] = [median, fastest, slowest].map(|time| case.show(time));
    format!("{}: {median}; {repeats} repeats, from {slowest} to {fastest}", size_name(case.size))
}
