//! A host's logger gets the library's messages. It is global, so this test has a process of its own.

use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};
use nearwire::{Config, Context};

struct Logger(Mutex<Vec<String>>);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target() == "nearwire" && metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record) {
        self.0.lock().unwrap().push(format!("{} {}", record.level(), record.args()));
    }

    fn flush(&self) {}
}

#[test]
fn a_mover_that_is_asked_for_and_missing_is_reported_to_the_logger() {
    static LOGGER: Logger = Logger(Mutex::new(Vec::new()));
    log::set_logger(&LOGGER).unwrap();
    log::set_max_level(LevelFilter::Trace);
    let without_rails = Config::default().set("NEARWIRE_LANES", "shm").unwrap();
    Context::with_config(without_rails.clone()).unwrap();
    assert_eq!(*LOGGER.0.lock().unwrap(), [""; 0]);

    Context::with_config(without_rails.set("NEARWIRE_MOVERS", "rdma").unwrap()).unwrap();
    let said = LOGGER.0.lock().unwrap().concat();
    assert!(
        said.starts_with(
            "WARN NEARWIRE_MOVERS names rdma, which cannot be used: NEARWIRE_LANES is shm"
        ),
        "{said}"
    );
}
