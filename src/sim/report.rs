//! Where each rank stood when a run failed, in words.

use super::{scheduler::Scheduler, words::Names};
use crate::{
    protocol::{Channel, Pattern, Snapshot},
    transport::simulated::rank_of,
};

/// The most lines of one kind for one rank.
const SHOWN: usize = 8;

pub(super) fn describe(rank: usize, state: &str, standing: &Snapshot, run: &Scheduler) -> String {
    let Snapshot { wanted, receiving, sends, unmatched } = standing;
    let names = &*run.timeline.names;
    let wanted =
        wanted.iter().map(|pattern| format!("to receive {}", accepted(rank, names, pattern)));
    let receiving =
        (*receiving != 0).then(|| format!("for the bytes of {receiving} matched receives"));
    let whole = |label, len| names.message(label, len, &[]);
    let sends = sends.iter().map(|&(to, it)| {
        format!("to send {}, to rank {}", whole(it.label, it.len), rank_of(rank, to))
    });
    let stored = unmatched.iter().map(|it| (rank_of(rank, it.source), whole(it.label, it.len)));
    let from = |(source, summary): (usize, String)| format!("{summary}, from rank {source}");
    [
        format!("  rank {rank} {state}\n"),
        list("waits", wanted.chain(receiving)),
        list("waits", sends),
        list("unmatched:", stored.map(from)),
        list("unread:", run.unread(rank).map(|(source, it)| from((source, names.frame(&it))))),
    ]
    .concat()
}

fn accepted(
    rank: usize,
    names: &Names,
    &Pattern { source, context, tag, mask }: &Pattern,
) -> String {
    let source =
        source.peer().map_or("any rank".into(), |peer| format!("rank {}", rank_of(rank, peer)));
    match Channel::of(context) {
        Some(Channel::Collective) => return format!("part of a collective from {source}"),
        Some(_) => return format!("the stream from {source}"),
        None => {}
    }
    let tag = match mask {
        0 => "any tag".into(),
        u64::MAX => names.tag(tag),
        _ => format!("tag {tag:#x} under mask {mask:#x}"),
    };
    let context = if context == 0 { String::new() } else { format!(" in context {context}") };
    format!("{tag}{context} from {source}")
}

fn list(label: &str, mut items: impl Iterator<Item = String>) -> String {
    let shown: String =
        items.by_ref().take(SHOWN).map(|item| format!("    {label} {item}\n")).collect();
    match items.count() {
        0 => shown,
        more => format!("{shown}    ({more} more like these)\n"),
    }
}
