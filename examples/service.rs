//! A service on tokio, which answers each request in capitals.
//!
//! `service HOST:PORT` serves for ever, and `service HOST:PORT WORD...` asks it. With no argument, it does both.

use nearwire::{Context, Endpoint, Result, SharedWorker};

const TAG: u64 = 1;

async fn serve(worker: SharedWorker, listener: nearwire::Listener) -> Result<()> {
    loop {
        let request = worker.incoming(&listener).await?;
        let client = worker.with(|worker| worker.accept(request))?;
        tokio::spawn(answer(worker.clone(), client));
    }
}

/// Any error ends this client's task, and no other: it has closed, died, or sent too much.
async fn answer(worker: SharedWorker, client: Endpoint) {
    while let Ok((status, text)) = worker.recv((client, TAG), vec![0; 4096]).await {
        _ = worker.send(client, TAG, text[..status.len].to_ascii_uppercase()).await;
    }
    _ = worker.with(|worker| worker.abort(client));
}

async fn ask(at: &str, words: &[String]) -> Result<Vec<String>> {
    let (worker, mut answers) = (start()?, Vec::new());
    let server = worker.with(|worker| worker.connect_to(at))?;
    for word in words {
        worker.send(server, TAG, word.clone().into_bytes()).await?;
        let (status, text) = worker.recv((server, TAG), vec![0; 4096]).await?;
        answers.push(String::from_utf8_lossy(&text[..status.len]).into_owned());
    }
    worker.start(|worker| worker.start_close(server)).await?;
    Ok(answers)
}

fn start() -> Result<SharedWorker> {
    let worker = Context::new()?.worker()?.into_shared()?;
    tokio::spawn(worker.drive_on_tokio());
    Ok(worker)
}

async fn run(args: &[String]) -> Result<Vec<String>> {
    if let [at, words @ ..] = args
        && !words.is_empty()
    {
        return ask(at, words).await;
    }
    let worker = start()?;
    let listener = worker.with(|it| it.listen(args.first().map_or("localhost:0", |at| at)))?;
    let at = listener.local_addr().to_string();
    println!("listening at {at}");
    if args.is_empty() {
        tokio::spawn(serve(worker, listener));
        return ask(&at, &["hello".into(), "world".into()]).await;
    }
    serve(worker, listener).await.map(|()| Vec::new())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    println!("{}", run(&Vec::from_iter(std::env::args().skip(1))).await?.join(" "));
    Ok(())
}

#[tokio::test]
async fn it_answers_its_own_client() {
    assert_eq!(run(&[]).await.unwrap(), ["HELLO", "WORLD"]);
}
