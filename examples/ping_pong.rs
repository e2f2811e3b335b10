//! Two unrelated processes play ping-pong.
//!
//! ```text
//! cargo run --release --example ping_pong             # prints its address
//! cargo run --release --example ping_pong ADDRESS     # in another terminal
//! ```

use std::time::Instant;

use nearwire::{Address, Context, Result, Worker};

const BALL: u64 = 1;
const ROUNDS: u32 = 100_000;

fn main() -> std::process::ExitCode {
    let played = Context::new().and_then(|context| match std::env::args().nth(1) {
        None => pong(context.worker()?),
        Some(address) => ping(context.worker()?, &address.parse()?),
    });
    played.inspect_err(|error| eprintln!("ping_pong: {error}")).map_or(1, |()| 0).into()
}

fn ping(mut worker: Worker, address: &Address) -> Result<()> {
    let peer = worker.connect(address)?;
    let mut reply = [0; 4];
    let start = Instant::now();
    for round in 0..ROUNDS {
        worker.send(peer, BALL, &round.to_le_bytes())?;
        worker.recv((peer, BALL), &mut reply)?;
        assert_eq!(u32::from_le_bytes(reply), round);
    }
    println!("{ROUNDS} round trips, {:?} each", start.elapsed() / ROUNDS);
    Ok(())
}

/// Needs no address: a message names its source. Reads and writes in place, for show.
fn pong(mut worker: Worker) -> Result<()> {
    println!("{}", worker.address());
    for _ in 0..ROUNDS {
        let (peer, ball) =
            worker.recv_with(BALL, |status, bytes| (status.source, bytes.to_vec()))?;
        worker.send_with(peer, BALL, ball.len(), |room| room.copy_from_slice(&ball))?;
    }
    Ok(())
}
