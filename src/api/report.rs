//! The text of `NEARWIRE_STATS`.

use super::{Lane, RouteEntry, Stats, Traffic, Worker};
use crate::{
    error::Result, mover::Mover, protocol::PeerId, rdma::CacheStats, route::Way, status::Endpoint,
    transport::network::RailStats,
};

impl Worker {
    /// The [`stats`](Self::stats) of every endpoint in use, as text for people. With
    /// `NEARWIRE_STATS=1`, a worker prints this on standard error as it is dropped.
    pub fn report(&self) -> String {
        self.core.read(|engine| {
            let name = |peer| {
                engine.account(peer).name.map(|name| format!(" ({name})")).unwrap_or_default()
            };
            let (process, own, place) = (std::process::id(), name(PeerId::OWN), engine.place());
            let mut text = format!("worker {} of process {process}{own}: {place}\n", self.id);
            let cache = engine.registry().map(|registry| registry.cache_stats());
            if let Some(CacheStats { hits, misses: misses @ 1.., bytes, bound, .. }) = cache {
                text += &format!(
                    "  registration cache: {hits} hits, {misses} misses, {bytes} of {bound} B\n"
                );
            }
            for peer in engine.peers_in_use() {
                let stats = Stats::of(engine, peer);
                if stats.lane == Lane::Own && stats.eager.messages == 0 {
                    continue;
                }
                let loss = engine.loss(peer).map(|loss| format!("; it {loss}")).unwrap_or_default();
                text += &format!("  {}{}: {}{loss}\n", self.endpoint(peer), name(peer), stats.lane);
                text.extend(stats.lines().iter().map(|line| format!("    {line}\n")));
            }
            text
        })
    }

    /// Gives an endpoint a name in errors and in the [`report`](Self::report), such as its rank.
    pub fn set_name(&mut self, endpoint: Endpoint, name: &str) -> Result<()> {
        let peer = self.peer(endpoint)?;
        self.core.lock().set_name(peer, name.replace(char::is_control, " ").into());
        Ok(())
    }
}

impl Stats {
    fn lines(&self) -> Vec<String> {
        if self.lane == Lane::Unopened {
            return Vec::new();
        }
        let movers = || Mover::ALL.iter().copied();
        let received = [("eager", self.eager)]
            .into_iter()
            .chain(movers().map(|mover| (mover.name(), self.moved(mover))))
            .filter(|(_, traffic)| *traffic != Traffic::default())
            .map(|(name, Traffic { messages, bytes })| format!("{name} {messages} ({bytes} B)"))
            .chain(
                (self.helped_bytes != 0).then(|| format!("{} B by its help", self.helped_bytes)),
            );
        let accessed = movers()
            .filter(|&mover| self.accessed(mover) != 0)
            .map(|mover| format!("{mover} {} B", self.accessed(mover)));

        let mut lines = Vec::from_iter(self.route.chunk_by(is_continued).map(describe_run));
        lines.extend(list("received", received));
        lines.extend(list("accessed its windows", accessed));
        let Self { unexpected, unexpected_bytes, unhandled, fallbacks, stalls, throttled, .. } =
            self;
        lines.push(format!(
            "{unexpected} unexpected ({unexpected_bytes} B still held), {unhandled} unhandled, \
             {fallbacks} fallbacks, {stalls} stalls, {throttled} throttled"
        ));
        for RailStats { name, bytes, frames, failures, reconnects } in &self.rails {
            lines.push(format!(
                "rail {name}: {bytes} B, {frames} frames, {failures} failures, {reconnects} reconnects"
            ));
        }
        lines
    }
}

fn list(title: &str, items: impl Iterator<Item = String>) -> Option<String> {
    let items = Vec::from_iter(items);
    (!items.is_empty()).then(|| format!("{title}: {}", items.join(", ")))
}

fn is_continued(entry: &RouteEntry, next: &RouteEntry) -> bool {
    *next == RouteEntry { longest: entry.longest.saturating_mul(2), ..*entry }
}

fn describe_run(run: &[RouteEntry]) -> String {
    let (RouteEntry { buffers, longest, mover, helped }, last) = (run[0], run[run.len() - 1]);
    let way = Way { mover, helped };
    format!("route from {buffers}, {} to {} B: {way}", longest / 2 + 1, last.longest)
}
