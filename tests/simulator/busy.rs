//! A rank's service stands in while it works.

use std::time::Duration;

use nearwire::{Config, Mover, sim::Sim};

const WORK: Duration = Duration::from_secs(10);

/// When the rank that does not work has finished its part in a long message.
fn finish(config: Config, seed: u64, sender_works: bool) -> Duration {
    let sim = Sim::new(2).config(config.movers([Mover::Ring])).seed(seed);
    let run = sim.run(|rank| {
        let (peer, sends) = (rank.peer(1 - rank.index()), rank.index() == 0);
        let request = match sends {
            true => rank.worker.start_send(peer, 1, vec![7; 3 << 20]),
            false => rank.worker.start_recv((peer, 1), vec![0; 3 << 20]),
        };
        if sends == sender_works {
            rank.work(WORK);
        }
        let (_, bytes) = rank.worker.wait(request).map_err(|failed| failed.error)?;
        assert!(bytes.iter().all(|&byte| byte == 7));
        Ok(rank.now())
    });
    run.unwrap().results[usize::from(sender_works)].unwrap()
}

#[test]
fn a_rank_that_works_holds_nobody_up_unless_its_service_is_off() {
    for (seed, sender_works) in (0..20).map(|seed| (seed, seed % 2 == 0)) {
        assert!(finish(Config::default(), seed, sender_works) < WORK / 2, "seed {seed}");
        let off = Config::default().set("NEARWIRE_SERVICE", "off").unwrap();
        assert!(finish(off, seed, sender_works) >= WORK);
    }
}
