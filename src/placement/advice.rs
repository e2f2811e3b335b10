//! What the results mean, in plain words.

use itertools::{Itertools, iproduct};

use super::{
    Case, Data, Pattern, Results, Routing, Spread,
    compare::{FEWEST_ROUNDS, Span},
    setup::Pair,
    size_name,
};
use crate::{Mover, numa::Placement, protocol::EAGER_FLOOR, route::Buffers};

/// A middle half that is wider than this share of its median is worth a warning.
const NOISY: f64 = 0.15;

/// One finding.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Advice {
    /// What it is about.
    pub topic: Topic,
    /// A few sentences. Commands and settings are in backticks.
    pub text: String,
}

/// What a finding is about. It displays as a heading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[non_exhaustive]
pub enum Topic {
    /// Which CPUs to bind to.
    #[strum(to_string = "Where to put ranks")]
    Ranks,
    /// Which [`Placement`] to use.
    #[strum(to_string = "Where to put memory")]
    Memory,
    /// Which mover is fastest, and whether the route finds it.
    #[strum(to_string = "Which path to use")]
    Path,
    /// What was not measured, or not well.
    #[strum(to_string = "Keep in mind")]
    Caveats,
}

struct Contest {
    best: Case,
    /// The slowest that it beats, and by how much.
    beaten: Option<(Case, f64)>,
    /// The others that nothing beats.
    ties: Vec<Case>,
}

impl Results {
    /// The findings, by topic. Only a [`lead`](Self::lead) is called a difference.
    pub fn advice(&self) -> Vec<Advice> {
        let (setup, pairs) = (&self.setup, self.setup.detailed_pairs());
        let mut advice = Vec::new();
        let mut say = |topic, text: Option<String>| {
            advice.extend(text.map(|text| Advice { topic, text }));
        };
        // Programs write what they send.
        let data = if setup.data.contains(&Data::Fresh) { Data::Fresh } else { Data::Hot };
        let ends = [setup.sizes[0], setup.sizes[setup.sizes.len() - 1]].into_iter().dedup();
        if let [only] = &setup.pairs[..] {
            let latency = self.spread(Case::latency(only.cpus)).map(|it| time(it.median));
            let latency = latency.map(|it| format!(" An 8-byte message takes {it} between them."));
            let text = format!("Only {only} were swept, so there is no other pair to prefer.");
            say(Topic::Ranks, Some(text + &latency.unwrap_or_default()));
        }
        ends.clone().for_each(|size| say(Topic::Ranks, self.about_ranks(data, size)));
        if pairs.iter().all(|pair| pair.placements.len() == 1) {
            let text = "Each pair had one placement of memory. It matters between NUMA nodes.";
            say(Topic::Memory, Some(text.into()));
        }
        for pair in &pairs {
            ends.clone().for_each(|size| say(Topic::Memory, self.about_memory(pair, data, size)));
        }
        let kinds = [Data::Fresh, Data::Hot].into_iter().filter(|data| setup.data.contains(data));
        for (pair, data, buffers) in iproduct!(&pairs, kinds, setup.memories()) {
            say(Topic::Path, self.about_path(pair, Case { buffers, ..setup.case(pair, data, 0) }));
        }
        self.caveats().into_iter().for_each(|text| say(Topic::Caveats, Some(text)));
        advice
    }

    fn contest(&self, cases: &[Case]) -> Option<Contest> {
        let (ranked, mut leaders) = (self.ranked(cases), self.leaders(cases));
        let best = (ranked.len() > 1).then(|| leaders.remove(0))?;
        let beaten = ranked.iter().rev().find_map(|&it| Some((it, self.lead(best, it)?)));
        Some(Contest { best, beaten, ties: leaders })
    }

    fn about_ranks(&self, data: Data, size: usize) -> Option<String> {
        let pairs = &self.setup.pairs;
        let cases = Vec::from_iter(pairs.iter().map(|pair| self.setup.case(pair, data, size)));
        let name = |case: Case| pairs.iter().find(|pair| pair.cpus == case.cpus);
        let Contest { best, beaten, ties } = self.contest(&cases)?;
        let subject = format!("For {data} messages of {}", size_name(size));
        let Some((worst, lead)) = beaten else {
            return Some(format!(
                "{subject}, no pair of CPUs is faster than another beyond noise."
            ));
        };
        let ties = match ties[..] {
            [] => String::new(),
            [tie] => format!(" {} do as well, within noise.", name(tie)?),
            _ => format!(" {} other pairs do as well, within noise.", ties.len()),
        };
        Some(format!(
            "{subject}, use {}: {}, which is {lead:.2} times as fast as {}.{ties} Bind with \
             `nearwire run -n 2 --cpus {},{}`.",
            name(best)?,
            best.show(self.spread(best)?.median),
            name(worst)?,
            best.cpus[0],
            best.cpus[1],
        ))
    }

    fn about_memory(&self, pair: &Pair, data: Data, size: usize) -> Option<String> {
        let case = self.setup.case(pair, data, size);
        let cases =
            Vec::from_iter(pair.placements.iter().map(|&placement| Case { placement, ..case }));
        let Contest { best, beaten, ties } = self.contest(&cases)?;
        let subject = format!("Between {pair}, for {data} messages of {}", size_name(size));
        let Some((worst, lead)) = beaten else {
            return Some(format!("{subject}, no placement is faster than another beyond noise."));
        };
        let action = match best.placement {
            Placement::Receiver => "That is the default.".into(),
            _ if ties.iter().any(|it| it.placement == Placement::Receiver) => {
                "The default, `receiver`, does as well within noise.".into()
            }
            placement => format!("Set `NEARWIRE_PLACEMENT={placement}`."),
        };
        let (placement, worst) = (best.placement, worst.placement);
        Some(format!("{subject}, `{placement}` is {lead:.2} times as fast as `{worst}`. {action}"))
    }

    fn about_path(&self, pair: &Pair, case: Case) -> Option<String> {
        let (spans, movers) = (self.spans(case), self.setup.forced(case).len());
        let sizes = |Span { first, last, .. }: &Span| match [first, last].map(|it| size_name(*it)) {
            [first, last] if first == last => format!("at {first}"),
            [first, last] => format!("from {first} to {last}"),
        };
        let verdict = match &spans[..] {
            [] => return None,
            _ if movers == 1 => format!("only {} was forced", spans[0].movers[0]),
            [only] if only.movers.len() == movers => "no mover beats another beyond noise".into(),
            _ => {
                let each = spans.iter().map(|span| format!("{} {}", span.names(), sizes(span)));
                format!("nothing beats {}", Vec::from_iter(each).join(", or "))
            }
        };
        let route = self.about_route(case).unwrap_or_default();
        let memory = if case.buffers == Buffers::Heap { "the heap" } else { "ordinary memory" };
        Some(format!("Between {pair}, with {} data in {memory}, {verdict}.{route}", case.data))
    }

    fn about_route(&self, auto: Case) -> Option<String> {
        let has_enough_rounds =
            |case| self.spread(case).is_some_and(|it| it.repeats >= FEWEST_ROUNDS);
        let sized = self.setup.sizes.iter().map(|&size| Case { size, ..auto });
        let measured = sized.filter(|&it| it.mover == Routing::Auto && has_enough_rounds(it));
        let worst_loss = |auto: Case| {
            let forced = self.setup.forced(auto).into_iter();
            let leads = forced.filter_map(|it| Some((self.lead(it, auto)?, it)));
            leads.max_by(|a, b| a.0.total_cmp(&b.0))
        };
        let losses = Vec::from_iter(measured.map(worst_loss));
        let (all, behind) = (losses.len(), losses.iter().flatten().count());
        let Some((lead, case)) = losses.into_iter().flatten().max_by(|a, b| a.0.total_cmp(&b.0))
        else {
            return (all != 0).then(|| " No forced mover beats the route, so set nothing.".into());
        };
        let (mover, size) = (case.mover, size_name(case.size));
        let eager = case.size <= EAGER_FLOOR && mover != Routing::Forced(Mover::Ring);
        let limit = if eager { " NEARWIRE_EAGER_LIMIT=0" } else { "" };
        Some(format!(
            " The route falls behind at {behind} of {all} sizes, most at {size}, where {mover} is \
             {lead:.2} times as fast. If that size matters most, set \
             `NEARWIRE_MOVERS={mover}{limit}`."
        ))
    }

    fn caveats(&self) -> Vec<String> {
        let (setup, mut caveats) = (&self.setup, Vec::new());
        let sizes = |data| setup.sizes.iter().flat_map(move |&size| setup.rivals(data, size));
        let cases = Vec::from_iter(setup.data.iter().flat_map(|&data| sizes(data)));
        let errors = Vec::from_iter(self.samples().iter().filter(|it| it.error.is_some()));
        let failed = |case: &Case| errors.iter().any(|it| it.case.mover == case.mover);
        let repeats = cases.iter().filter(|it| !failed(it)).map(|&it| self.samples_of(it).count());
        let rounds = repeats.min().unwrap_or(setup.repeats);
        if rounds < setup.repeats {
            caveats.push(format!("The run has finished {rounds} of {} rounds.", setup.repeats));
        }
        if rounds < FEWEST_ROUNDS {
            caveats.push(format!("It takes {FEWEST_ROUNDS} rounds to tell any win from noise."));
        }
        let spreads = cases.iter().filter_map(|&case| self.spread(case));
        let widths = spreads.map(|it| (it.quartiles[1] - it.quartiles[0]) / it.median);
        if let Some(width) = Spread::of(widths).map(|it| it.median).filter(|&it| it > NOISY) {
            caveats.push(format!(
                "The machine was noisy: the middle half of a case's repeats typically spans {:.0}% \
                 of its median. An idle machine, or more repeats, would show smaller differences.",
                width * 100.0
            ));
        }
        if setup.buffers == Buffers::Malloc && setup.pairs.iter().any(|it| it.placements.len() > 1)
        {
            caveats.push("Placement moved only the rings, as the buffers were from malloc.".into());
        }
        for &mover in &setup.movers {
            let shortest = errors.iter().filter(|it| it.case.mover == mover);
            if let Some(sample) = shortest.min_by_key(|it| it.case.size) {
                let why = sample.error.as_deref().unwrap_or_default();
                let size = size_name(sample.case.size);
                caveats.push(format!("{mover} failed from {size} up: {why}."));
            }
        }
        caveats.extend(setup.skipped.iter().map(|why| format!("Not measured, {why}.")));
        caveats
    }
}

impl Span {
    pub(super) fn names(&self) -> String {
        self.movers.iter().join("/")
    }
}

impl Case {
    /// A message's time as a latency or a rate, with its unit.
    pub(super) fn show(self, nanoseconds: f64) -> String {
        match self.size as f64 / nanoseconds {
            _ if self.pattern == Pattern::PingPong => time(nanoseconds),
            rate if rate < 1.0 => format!("{} MB/s", three_digits(rate * 1e3)),
            rate => format!("{} GB/s", three_digits(rate)),
        }
    }
}

pub(super) fn time(nanoseconds: f64) -> String {
    match nanoseconds {
        ..1e3 => format!("{} ns", three_digits(nanoseconds)),
        ..1e6 => format!("{} µs", three_digits(nanoseconds / 1e3)),
        _ => format!("{} ms", three_digits(nanoseconds / 1e6)),
    }
}

pub(super) fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}
