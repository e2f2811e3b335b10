//! The advice and the report, for made-up results whose truth is known.

use std::fs;

use nearwire::placement::{Results, Topic};
use serde_json::{Value, json};

const GOLDEN: &str = include_str!("../golden/placement-v1.json");

fn read(text: &str) -> nearwire::Result<Results> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    Results::read(file.path())
}

/// Two pairs, two placements and four sizes. `rate` gives GB/s from the second CPU, the placement,
/// the mover and the size. The whole machine drifts by up to 3 times between rounds.
fn results(repeats: usize, mut rate: impl FnMut(usize, &str, &str, usize) -> f64) -> Results {
    let (placements, movers) = (["receiver", "sender"], ["ring", "rdma", "auto"]);
    let sizes = [8, 64 << 10, 128 << 10, 4 << 20];
    let mut samples = Vec::new();
    for round in 1..=repeats {
        for (cpu, placement) in [(1, "receiver"), (64, "receiver"), (64, "sender")] {
            for (mover, size) in movers.into_iter().flat_map(|it| sizes.map(|size| (it, size))) {
                let time = size as f64 / rate(cpu, placement, mover, size) * (1 + round % 3) as f64;
                samples.push(json!({
                    "round": round, "cpus": [0, cpu], "placement": placement, "mover": mover,
                    "buffers": "heap", "pattern": "stream", "data": "hot", "size": size,
                    "nanoseconds": time, "carried_by": mover.replace("auto", "ring"),
                }));
            }
        }
    }
    let mut file: Value = GOLDEN.parse().unwrap();
    file["samples"] = samples.into();
    file["experiment"] = json!({
        "pairs": [
            {"cpus": [0, 1], "class": "near", "placements": ["receiver"]},
            {"cpus": [0, 64], "class": "far", "placements": placements},
        ],
        "map": [], "movers": movers, "skipped": [], "sizes": sizes, "data": ["hot"],
        "pattern": "stream", "buffers": "heap", "repeats": repeats, "milliseconds": 1,
    });
    read(&file.to_string()).unwrap()
}

fn about(results: &Results, topic: Topic) -> String {
    results.advice().into_iter().filter(|it| it.topic == topic).map(|it| it.text + "\n").collect()
}

/// Across sockets the card overtakes shared memory, which the route misses.
fn two_sockets(cpu: usize, placement: &str, mover: &str, size: usize) -> f64 {
    match (cpu, mover) {
        (_, "rdma") => [10.0, 22.0][usize::from(size >= 128 << 10)],
        (1, _) => 32.0,
        _ => [16.0, 20.0][usize::from(placement == "sender")],
    }
}

#[test]
fn clear_differences_become_advice_although_the_machine_drifts() {
    let results = results(9, two_sockets);
    for (topic, words) in [
        (Topic::Ranks, "4 MiB, use CPUs 0 and 1 (near): 16.0 GB/s, which is 2.00 times as fast"),
        (Topic::Memory, "1.25 times as fast as `receiver`. Set `NEARWIRE_PLACEMENT=sender`"),
        (
            Topic::Path,
            "(near), with hot data in the heap, nothing beats ring from 8 B to 4 MiB. No forced",
        ),
        (Topic::Path, "ring from 8 B to 64 KiB, or rdma from 128 KiB to 4 MiB"),
        (Topic::Path, "behind at 2 of 4 sizes"),
        (Topic::Caveats, "The machine was noisy"),
    ] {
        assert!(about(&results, topic).contains(words), "{words}\n{}", about(&results, topic));
    }
    assert_eq!(results.html().matches(">rdma from 128 KiB</text>").count(), 1);
}

#[test]
fn no_win_is_called_within_noise_or_from_too_few_rounds() {
    let mut count = 0;
    // Of any two cases, each is well ahead in some rounds.
    let noise = |_, _: &str, _: &str, _| {
        let (round, case) = (count / 36, count % 36);
        count += 1;
        f64::from(if round % 2 == 0 { 10 + case } else { 50 - case })
    };
    assert!(!results(5, two_sockets).html().contains("set nothing"));
    for results in [results(9, noise), results(5, two_sockets)] {
        assert!(!results.html().contains("times as fast") && !results.html().contains("\"win\""));
        assert_eq!(about(&results, Topic::Path).matches("no mover beats another").count(), 2);
    }
}

#[test]
fn the_report_fetches_nothing_and_keeps_text_as_text() {
    let mut text = GOLDEN.to_owned();
    for field in ["made-up", "6.1.0", "across sockets", "mlx5_0", "is missing", "one cause"] {
        text = text.replace(field, "<script>&");
    }
    let html = read(&text).unwrap().html();
    assert!(html.contains("&lt;script&gt;&amp;") && html.contains("rdma failed from 64 KiB up"));
    for forbidden in ["<script", "src=", "href=", "url(", "@import"] {
        assert!(!html.contains(forbidden), "{forbidden}");
    }
}

#[test]
fn a_damaged_file_is_an_error_and_a_resaved_one_is_not() {
    for (right, wrong, cause) in [
        ("\"version\":1", "\"version\":2", "version 2"),
        ("[65536]", "[]", "empty list"),
        ("[65536]", "[0]", "from 1 to 1g"),
        ("312.25", "0", "sample 1"),
        ("\"round\":2", "\"round\":3", "sample 3"),
        ("\"cma\"", "\"tcp\"", "line 6"),
        ("\"node:1\"", "\"far\"", "valid placements"),
        ("]}\n", "", "EOF"),
    ] {
        let error = read(&GOLDEN.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("NEARWIRE_"), "{error}");
    }
    let resaved = format!("\u{feff}{}", GOLDEN.replace('\n', "\r\n"));
    assert_eq!(read(&resaved).unwrap(), read(GOLDEN).unwrap());
}

#[test]
fn ordinary_memory_and_rewritten_data_come_first_and_are_never_advised_to_be_mapped() {
    let mut samples = Vec::new();
    for (round, data, buffers) in itertools::iproduct!(1..=9, ["hot", "fresh"], ["heap", "malloc"])
    {
        for (mover, time) in [("ring", 900), ("cma", 700), ("mapped", 300)] {
            samples.extend((buffers == "heap" || mover != "mapped").then(|| json!({
                "round": round, "cpus": [0, 1], "placement": "receiver", "mover": mover, "buffers": buffers,
                "pattern": "stream", "data": data, "size": 65536, "nanoseconds": time, "carried_by": mover,
            })));
        }
    }
    let mut file: Value = GOLDEN.parse().unwrap();
    file["samples"] = samples.into();
    file["experiment"] = json!({
        "pairs": [{"cpus": [0, 1], "class": "near", "placements": ["receiver"]}], "map": [],
        "movers": ["ring", "mapped", "cma"], "skipped": [], "sizes": [65536], "data": ["hot", "fresh"],
        "pattern": "stream", "buffers": "heap", "malloc_too": true, "repeats": 9, "milliseconds": 1,
    });
    let advice = about(&read(&file.to_string()).unwrap(), Topic::Path);
    let verdicts = Vec::from_iter(advice.lines().map(|line| line.split_once("with ").unwrap().1));
    assert_eq!(
        verdicts,
        [
            "fresh data in ordinary memory, nothing beats cma at 64 KiB.",
            "fresh data in the heap, nothing beats mapped at 64 KiB.",
            "hot data in ordinary memory, nothing beats cma at 64 KiB.",
            "hot data in the heap, nothing beats mapped at 64 KiB.",
        ]
    );
}
