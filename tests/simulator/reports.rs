//! What a failure says.

use std::time::Duration;

use nearwire::{
    Envelope, Filter,
    sim::{Cause, Fault, Layout, Sim},
};

use crate::{assert_says, race};

#[test]
fn a_deadlock_names_each_wait_and_each_unmatched_message() {
    let failure = Sim::new(4).run(|rank| {
        let (peers, index, worker) = (rank.peers(), rank.index(), &mut rank.worker);
        match index {
            0 => _ = worker.recv((peers[1], 5), &mut [])?,
            1 => {
                worker.send(peers[0], Envelope::new(6).data(9), b"abc")?;
                worker.recv_with(Filter::any().context(2).masked(0x10, 0xf0), |_, _| ())?;
            }
            2 => worker.send(peers[1], 8, &[0; 100_000])?,
            _ => rank.note("nothing to do"),
        }
        Ok(())
    });
    let failure = failure.unwrap_err();
    assert_eq!(*failure.cause(), Cause::Deadlock);
    let ranks = "  rank 0 is blocked
    waits to receive tag 5 from rank 1
    unmatched: tag 6, data 9, 3 bytes, from rank 1
  rank 1 is blocked
    waits to receive tag 0x10 under mask 0xf0 in context 2 from any rank
    unmatched: tag 8, 100000 bytes, from rank 2
  rank 2 is blocked
    waits to send tag 8, 100000 bytes, to rank 1
  rank 3 has returned
";
    let events =
        ["rank 3 notes: nothing to do", "rank 2 -> 1: an offer of tag 8", "rank 0 <- 1: tag 6"];
    assert_says(&failure, &[ranks, &failure.replay_line()]);
    assert_says(&format!("{failure:?}"), &events);
}

#[test]
fn a_rank_that_stalls_for_ever_leaves_its_messages_unread() {
    let stalled_at = |step| {
        let sim = Sim::new(2).fault(Fault::Stall { rank: 0, step, by: Duration::MAX });
        sim.run(race).map_or_else(|failure| failure.to_string(), |_| String::new())
    };
    let reports: String = (0..8).map(stalled_at).collect();
    assert_says(&reports, &["rank 0 is stalled", "unread: tag 7, 4 bytes "]);
}

#[test]
fn a_livelock_ends_at_the_step_limit_with_a_short_report() {
    let failure = Sim::new(3).step_limit(100_000).run(|rank| -> Result<(), _> {
        while rank.index() == 2 {
            rank.worker.probe(1)?;
        }
        loop {
            rank.worker.send(rank.peer(1 - rank.index()), 7, &[])?;
            rank.worker.recv(7, &mut [])?;
        }
    });
    let failure = failure.unwrap_err();
    assert_eq!(*failure.cause(), Cause::Livelock);
    assert_says(&failure, &["rank 2 is polling", "earlier events)"]);
    assert!(failure.to_string().lines().count() < 100);
}

#[test]
fn an_error_names_ranks_and_not_endpoints() {
    let failure = Sim::new(3).run(|rank| match rank.index() {
        0 => rank.die(),
        1 => Ok(()),
        _ => Ok(rank.worker.send(rank.peer(0), 7, &[])?),
    });
    assert_says(
        &failure.unwrap_err(),
        &["rank 2 failed: rank 0 cannot be reached", "rank 0 was killed"],
    );
}

#[test]
fn a_bad_setup_is_refused_with_its_cure() {
    for (sim, cure) in [
        (Sim::new(0), "give it 1 to"),
        (Sim::new(usize::MAX), "give it 1 to"),
        (Sim::new(2).fault(Fault::Kill { rank: 2, step: 0 }), "they are 0 to 1"),
        (Sim::new(2).fault(Fault::TinyRings { bytes: 255 }), "256 bytes or more"),
        (Sim::new(2).layout(Layout::new(1, 0, 1)), "every count 1 or more"),
        (Sim::new(2).stack_size(usize::MAX), "64 KiB to 1 TiB"),
    ] {
        let failure = sim.explore(1, race).unwrap_err();
        assert!(matches!(failure.cause(), Cause::Invalid(why) if why.contains(cure)), "{failure}");
    }
}

#[test]
fn shrinking_leaves_only_the_fault_that_matters() {
    let by = Duration::from_secs(1);
    let needed = Fault::Delay { from: 1, to: 0, frame: 0, by };
    let noise = [Fault::TinyRings { bytes: 256 }, Fault::Stall { rank: 0, step: 1, by: by / 9 }];
    for seed in 0..10 {
        let failure = Sim::new(5).seed(seed).faults(noise).fault(needed).shrink(|rank| {
            let order = race(rank)?;
            if order.last() == Some(&1) && rank.now() > by { Err("late".into()) } else { Ok(()) }
        });
        assert_eq!(failure.unwrap_err().faults(), [needed]);
    }
}

/// Rank 1's first message is late, and ranks 2 and 3 chatter long after it. Rank 0 fails at the end.
fn chatter() -> nearwire::sim::Failure {
    let late = Fault::Delay { from: 1, to: 0, frame: 0, by: Duration::from_micros(5) };
    let sim = Sim::new(4).fault(late).name_tag(5, "WRITE").name_handler(3, "token");
    let run = sim.run(|rank| {
        let (peers, index, worker) = (rank.peers(), rank.index(), &mut rank.worker);
        if index == 1 {
            worker.send(peers[0], 5, b"a \"quoted\" text")?;
            worker.send_active(peers[0], 3, &[], &[0xfe])?;
        }
        for _ in 0..300 {
            rank.worker.send(peers[index ^ 1], 7, &[])?;
            rank.worker.recv(7, &mut [])?;
            rank.note("one more");
        }
        assert_ne!(index, 0);
        Ok(())
    });
    run.unwrap_err()
}

#[test]
fn a_long_run_shows_its_faults_and_what_led_to_the_failure() {
    let failure = chatter();
    let sent = r#"rank 1 -> 0: WRITE, 15 bytes "a \"quoted\" t…"  ** 5µs late **"#;
    let place = "\n  at tests/simulator/reports.rs:";
    assert_says(
        &failure,
        &[place, sent, "rank 0 <- 1: WRITE", "1 byte for token [fe]", "other events)"],
    );
    assert!(!failure.to_string().contains("rank 2 -> 3"), "{failure}");
    assert!(failure.timeline().to_string().matches("rank 2 -> 3").count() > 200);
}

#[test]
fn a_trace_file_has_an_arrow_from_each_send_to_its_read() {
    let trace: serde_json::Value = chatter().timeline().perfetto().parse().unwrap();
    let records = trace["traceEvents"].as_array().unwrap();
    let of = |phase: &'static str| records.iter().filter(move |it| it["ph"] == phase);
    let name_at = |end: &serde_json::Value| {
        let slices =
            Vec::from_iter(of("X").filter(|it| it["tid"] == end["tid"] && it["ts"] == end["ts"]));
        assert_eq!(slices.len(), 1);
        slices[0]["name"].as_str().unwrap()
    };
    let reads = of("X").filter(|it| it["name"].as_str().unwrap().starts_with("<-")).count();
    assert_eq!((of("s").count(), of("f").count(), of("M").count()), (reads, reads, 4));
    let start = of("s").find(|it| name_at(it).contains("WRITE")).unwrap();
    assert!(name_at(of("f").find(|it| it["id"] == start["id"]).unwrap()).contains("<- 1: WRITE"));
}

#[test]
fn a_timeline_keeps_as_many_events_as_it_is_told() {
    let notes = |sim: Sim| {
        let run = sim.run(|rank| {
            (0..12_000).for_each(|_| rank.note("one more"));
            Ok(())
        });
        run.unwrap().timeline.to_string().matches("one more").count()
    };
    assert_eq!([Sim::new(1), Sim::new(1).keep_events(usize::MAX)].map(notes), [9_999, 12_000]);
}

#[test]
fn shrinking_prints_only_the_panic_of_its_report() {
    if std::env::var_os("SHRINKS").is_some() {
        let failure =
            Sim::new(3).explore(200, |_| -> nearwire::sim::RankResult { panic!("planted") });
        return eprintln!("{}", failure.unwrap_err());
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    let said = child
        .args(["shrinking_prints_only", "--nocapture"])
        .env("SHRINKS", "1")
        .output()
        .unwrap()
        .stderr;
    assert_eq!(String::from_utf8_lossy(&said).matches("planted").count(), 1);
}
