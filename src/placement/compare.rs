//! Tells a difference from noise.
//!
//! Rivals run close together in each round, so they are compared round by round. That cancels what
//! moves them alike, such as a hypervisor that shifts the CPUs.

use super::{Case, Results, Routing};

/// The sign test's smallest term is 2 to the minus this, which an `f64` still holds.
pub(super) const MOST_REPEATS: usize = 1000;
/// With fewer rounds, even winning all of them is too likely to be luck.
pub(super) const FEWEST_ROUNDS: usize = 6;
const CHANCE: f64 = 0.05;
/// A smaller lead is not worth acting on, however steady.
const MARGIN: f64 = 1.05;

/// A case's nanoseconds for each message, over its repeats.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Spread {
    /// How many there are.
    pub repeats: usize,
    /// The middle one.
    pub median: f64,
    /// The middle half lies between these.
    pub quartiles: [f64; 2],
    /// The least and the greatest.
    pub range: [f64; 2],
}

/// Sizes in a row over which the same movers are never beaten.
#[derive(Debug, PartialEq)]
pub(super) struct Span {
    pub(super) first: usize,
    pub(super) last: usize,
    pub(super) movers: Vec<Routing>,
}

impl Spread {
    pub(super) fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let at = |share: f64| {
            let at = share * last as f64;
            let [below, above] = [at.floor(), at.ceil()].map(|at| values[at as usize]);
            below + (above - below) * at.fract()
        };
        let (quartiles, range) = ([0.25, 0.75].map(at), [0.0, 1.0].map(at));
        Some(Self { repeats: last + 1, median: at(0.5), quartiles, range })
    }
}

impl Results {
    /// `None` if the case was not measured.
    pub fn spread(&self, case: Case) -> Option<Spread> {
        Spread::of(self.samples_of(case).filter_map(|sample| sample.nanoseconds))
    }

    /// How many times as fast as `rival` the `case` is, or `None` unless it is faster beyond noise.
    ///
    /// It must lead by 5% in the median round, and in so many rounds that chance would give either
    /// side as many at most 1 time in 20: all of 6, or 8 of 9.
    pub fn lead(&self, case: Case, rival: Case) -> Option<f64> {
        let ratios = self
            .samples_of(case)
            .filter_map(|sample| Some(self.time_in(sample.round, rival)? / sample.nanoseconds?));
        clear_lead(&Vec::from_iter(ratios))
    }

    /// Those of `cases` that were measured and that no other beats, the fastest first.
    pub(super) fn leaders(&self, cases: &[Case]) -> Vec<Case> {
        let ranked = self.ranked(cases);
        let mut leaders = ranked.clone();
        // Among thousands of pairs, one that the fastest few do not beat is as good as unbeaten.
        leaders.retain(|&it| ranked.iter().take(8).all(|&rival| self.lead(rival, it).is_none()));
        // Leads can go round in a circle.
        if leaders.is_empty() { ranked } else { leaders }
    }

    /// Those of `cases` that were measured, by their medians.
    pub(super) fn ranked(&self, cases: &[Case]) -> Vec<Case> {
        let timed = cases.iter().filter_map(|&case| Some((self.spread(case)?.median, case)));
        let mut timed = Vec::from_iter(timed);
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, case)| case).collect()
    }

    /// The fewest spans that cover the sizes of `case`. A crossover lies between each two.
    pub(super) fn spans(&self, case: Case) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for &size in &self.setup.sizes {
            let leaders = self.leaders(&self.setup.forced(Case { size, ..case }));
            let movers = Vec::from_iter(leaders.iter().map(|case| case.mover));
            match spans.last_mut() {
                _ if movers.is_empty() => {}
                Some(span) if span.movers.iter().any(|it| movers.contains(it)) => {
                    span.movers.retain(|it| movers.contains(it));
                    span.last = size;
                }
                _ => spans.push(Span { first: size, last: size, movers }),
            }
        }
        spans
    }
}

/// A two-sided sign test on each round's ratio of speeds.
fn clear_lead(ratios: &[f64]) -> Option<f64> {
    let median = Spread::of(ratios.iter().copied())?.median;
    let (rounds, lost) = (ratios.len(), ratios.iter().filter(|&&ratio| ratio <= 1.0).count());
    let (mut term, mut chance) = (0.5f64.powi(rounds as i32), 0.0);
    for losses in 0..=lost {
        chance += 2.0 * term;
        term *= (rounds - losses) as f64 / (losses + 1) as f64;
    }
    (chance <= CHANCE && median >= MARGIN).then_some(median)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wins(won: usize, lost: usize) -> bool {
        clear_lead(&[vec![2.0; won], vec![0.5; lost]].concat()).is_some()
    }

    #[test]
    fn a_win_takes_enough_rounds_and_a_margin() {
        assert!(wins(FEWEST_ROUNDS, 0) && !wins(FEWEST_ROUNDS - 1, 0) && !wins(0, 0));
        assert!(wins(8, 1) && !wins(7, 2) && !wins(7, 1));
        assert!(wins(532, 468) && !wins(531, 469));
        assert_eq!((clear_lead(&[1.04; 50]), clear_lead(&[1.06; 9])), (None, Some(1.06)));
    }

    #[test]
    fn noise_alone_seldom_wins() {
        let mut random = fastrand::Rng::with_seed(7);
        for rounds in [3, 6, 9, 30] {
            let mut time = || 1.0 + 3.0 * random.f64();
            let mut lucky = || clear_lead(&Vec::from_iter((0..rounds).map(|_| time() / time())));
            let count = (0..4000).filter_map(|_| lucky()).count();
            assert!(count <= 110, "{count} of 4000 with {rounds} rounds");
        }
    }

    #[test]
    fn a_spread_has_the_median_quartiles_and_range() {
        let spread = Spread::of([9.0, 1.0, 3.0, 2.0].into_iter()).unwrap();
        assert_eq!((spread.median, spread.quartiles, spread.range), (2.5, [1.75, 4.5], [1.0, 9.0]));
    }
}
