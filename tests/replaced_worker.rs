//! A scope whose worker is swapped away cannot end its operations, so the process must end.

use std::{env, fs::File, mem, os::unix::process::ExitStatusExt, panic, process::Command};

use nearwire::{Context, Error};
use rustix::process::{Resource, Rlimit, setrlimit};

const CHILD: &str = "REPLACE_THE_WORKER";

#[test]
fn it_aborts_even_if_it_cannot_say_why() {
    if env::var_os(CHILD).is_some() {
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
        let _ = panic::catch_unwind(replace_the_worker);
        return;
    }
    let child = Command::new(env::current_exe().unwrap())
        .arg("--nocapture")
        .env(CHILD, "")
        .stderr(File::create("/dev/full").unwrap())
        .output();
    assert_eq!(child.unwrap().status.signal(), Some(libc::SIGABRT));
}

fn replace_the_worker() -> nearwire::Result<()> {
    let context = Context::new()?;
    let (mut worker, mut other, mut buffer) = (context.worker()?, context.worker()?, [0; 8]);
    worker.scope(|scope| {
        let _ = scope.start_recv(1, &mut buffer);
        mem::swap(&mut **scope, &mut other);
        Err(Error::Cancelled)
    })
}
