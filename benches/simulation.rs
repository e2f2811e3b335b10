//! How fast the simulator is: many small schedules, and one large job.

use std::time::{Duration, Instant};

use nearwire::sim::{Failure, Rank, RankResult, Sim};

/// Four ranks send 25 short messages each, to each other in turn, and receive from anyone.
fn chatter(rank: &mut Rank) -> RankResult {
    let mut buffer = [0; 64];
    for round in 0..25 {
        let to = rank.peer((rank.index() + 1 + round % 3) % rank.size());
        rank.worker.send(to, round as u64, &[round as u8; 64])?;
        rank.worker.recv(round as u64, &mut buffer)?;
        assert_eq!(buffer, [round as u8; 64]);
    }
    Ok(())
}

const SIDE: usize = 16;
const ROUNDS: u8 = 10;
const HALO: usize = 64 << 10;

/// Each rank of a torus swaps a halo with its four neighbours, in every round.
fn exchange(rank: &mut Rank) -> RankResult {
    let (row, column) = (rank.index() / SIDE, rank.index() % SIDE);
    let neighbours = [(1, 0), (SIDE - 1, 0), (0, 1), (0, SIDE - 1)]
        .map(|(down, across)| (row + down) % SIDE * SIDE + (column + across) % SIDE);
    let peers = neighbours.map(|neighbour| rank.peer(neighbour));
    let mut theirs = [(); 4].map(|()| vec![0; HALO]);
    for round in 0..ROUNDS {
        let halo_of = |index: usize| vec![(index as u8).wrapping_add(round); HALO];
        let ours = halo_of(rank.index());
        rank.worker.scope(|scope| {
            for (peer, buffer) in peers.into_iter().zip(&mut theirs) {
                let _ = scope.start_recv(peer, buffer);
                let _ = scope.start_send(peer, 0, &ours);
            }
            Ok(())
        })?;
        assert!(theirs == neighbours.map(halo_of));
    }
    Ok(())
}

fn peak_mebibytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? >> 10)
}

fn main() -> Result<(), Failure> {
    let (start, mut schedules) = (Instant::now(), 0);
    while start.elapsed() < Duration::from_secs(2) {
        Sim::new(4).seed(schedules).run(chatter)?;
        schedules += 1;
    }
    let rate = schedules as f64 / start.elapsed().as_secs_f64();
    println!("simulator, 4 ranks and 100 messages: {rate:.0} schedules a second (target: 200)");

    let start = Instant::now();
    Sim::new(SIDE * SIDE).seed(1).run(exchange)?;
    let memory = peak_mebibytes().map_or("unknown".into(), |peak| peak.to_string());
    println!(
        "simulator, {} ranks, {ROUNDS} exchanges of {} KiB with 4 neighbours: {:.2} s, {memory} MiB \
         at the peak (target: 10 s, 1024 MiB)",
        SIDE * SIDE,
        HALO >> 10,
        start.elapsed().as_secs_f64(),
    );
    Ok(())
}
