//! Settings as a real environment delivers them.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use nearwire::{Context, Error};

use crate::common::Job;

fn start() {
    Context::new().unwrap().worker().unwrap();
}

#[test]
fn a_mistyped_name_or_value_stops_the_start_and_gives_the_nearest() {
    for (name, value, nearest) in [
        ("NEARWIRE_MOVER", "ring", "did you mean NEARWIRE_MOVERS?"),
        ("NEARWIRE_MOVERS", "ring,maped", "nearest valid value is mapped"),
    ] {
        let refuses = || match Context::new().err() {
            Some(Error::Setting(text)) => assert!(text.contains(nearest), "{text}"),
            other => panic!("{other:?}"),
        };
        Job::case(name).env(name, value).process(refuses).run();
    }
}

#[test]
fn a_name_like_no_setting_is_one_warning_unless_the_log_is_off() {
    for (level, warnings) in [("", 1), ("off", 0)] {
        Job::case(level)
            .env("NEARWIRE_COLOUR", "blue")
            .env("NEARWIRE_LOG", level)
            .env(OsStr::from_bytes(b"NOT_UTF8_\xff"), OsStr::from_bytes(b"\xff"))
            .process(start)
            .run_then(|stderr| {
                assert_eq!(stderr.lines().count(), warnings, "{stderr}");
                assert_eq!(stderr.matches("NEARWIRE_COLOUR").count(), warnings, "{stderr}");
            });
    }
}

#[test]
fn an_unusable_socket_directory_is_an_error_that_names_the_setting() {
    let refuses = || {
        let error = Context::new().and_then(|context| context.worker()).err().unwrap();
        assert!(error.to_string().contains("NEARWIRE_SOCKET_DIR"), "{error}");
    };
    Job::new().env("NEARWIRE_SOCKET_DIR", "/dev/null/sockets").process(refuses).run();
}
