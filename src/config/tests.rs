use proptest::prelude::*;

use super::*;

fn set(name: &str, value: &str) -> Result<Config> {
    Config::default().set(&format!("{PREFIX}{name}"), value)
}

fn environment(variables: &[(&[u8], &[u8])]) -> Result<(Config, Vec<String>)> {
    let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
    Config::from_variables(variables.iter().map(|&(name, value)| (owned(name), owned(value))))
}

#[test]
fn the_defaults_in_the_help_are_the_real_ones() {
    let changed = Config { log: Log::Off, ..Config::default() };
    let changed = changed.movers([]).socket_dir("/run").eager_limit(1).unwrap();
    for value in ["", " \r\n", "AUTO"] {
        let reset = SETTINGS.iter().try_fold(changed.clone(), |all, one| all.set(one.name, value));
        assert_eq!(reset.unwrap(), Config::default());
    }
    for Setting { name, default, .. } in SETTINGS {
        assert!(Config::help().contains(&format!("{name} [default: {default}]")));
    }
}

#[test]
fn values_are_read_as_people_type_them() {
    for list in ["ring,cma", " ring, CMA\r\n", "cma ring", "cma,ring,cma,"] {
        let expected = Config::default().movers([Mover::Ring, Mover::Cma]);
        assert_eq!(set("MOVERS", list).unwrap(), expected);
    }
    for size in ["65536", "64k", "64K", "64KiB", "64 kB", " 64k\r"] {
        assert_eq!(set("EAGER_LIMIT", size).unwrap().eager_limit, Some(65536), "{size}");
    }
    for key in ["0x8001", "0X8001", "8001", "1", " 0x0001\r"] {
        assert_eq!(set("PKEY", key).unwrap().partition, Some(1), "{key}");
    }
    for list in ["10.1.0.0/16,fd00::/64", " 10.1.2.3/16, FD00::1/64,\r\n", "10.1.9.9 fd00::9"] {
        let subnets = set("ROCE_SUBNETS", list).unwrap().subnets;
        let has = |address: &str| subnets.iter().any(|it| it.contains(address.parse().unwrap()));
        assert!(has("::ffff:10.1.9.9") && has("fd00::9") && !has("::ffff:10.2.9.9"), "{list}");
    }
    for (name, wrong) in [("ROCE_SUBNETS", "10.1.0.0/33"), ("PKEY", "0x8000"), ("QUEUE_PAIRS", "1")]
    {
        assert!(set(name, wrong).unwrap_err().to_string().contains("valid"), "{name}");
    }
    assert_eq!(set("eager_limit", "0").unwrap().eager_limit, Some(0));
    assert_eq!(set("LOG", "Debug\r").unwrap().log, Log::Debug);
    assert_eq!(set("LOG", "WARNING").unwrap().log, Log::Warn);
    assert_eq!(set("SOCKET_DIR", "/My Jobs\r\n").unwrap().socket_dir, Some("/My Jobs".into()));
}

#[test]
fn a_relative_socket_directory_becomes_absolute() {
    let expected = Some(std::env::current_dir().unwrap().join("sockets"));
    assert_eq!(set("SOCKET_DIR", "sockets").unwrap().socket_dir, expected);
    assert_eq!(Config::default().socket_dir("sockets").socket_dir, expected);
    assert_eq!(Config::default().socket_dir("").socket_dir, None);
}

#[test]
fn a_wrong_value_is_an_error_with_the_nearest_and_the_choices() {
    for (name, value, expected) in [
        ("MOVERS", "ring,maped", "is mapped (valid: auto, or a list of ring, mapped, cma, "),
        ("MOVERS", "CAM", "nearest valid value is cma"),
        ("MOVERS", ",", "names no mover"),
        ("LOG", "dbg", "is debug (valid: off, error, warn, info, debug)"),
        ("EAGER_LIMIT", "atuo", "nearest valid value is auto"),
        ("EAGER_LIMIT", "1048577", "nearest valid value is 1m"),
        ("EAGER_LIMIT", "64q", "is not a size (valid: auto, or a size"),
        ("SOCKET_DIR", "~/sockets", "write the full path"),
    ] {
        let error = set(name, value).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{PREFIX}{name}: ")), "{error}");
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn sizes_have_binary_units_and_do_not_wrap() {
    for (text, bytes) in [("4088", 4088), ("1m", 1 << 20), ("1.5k", 1536), ("4G", 1 << 32)] {
        assert_eq!(parse_size(text).unwrap(), bytes);
    }
    for text in ["", "k", "-1", "1kk", "0x10", "99999999999g", "18446744073709551616"] {
        assert!(matches!(parse_size(text), Err(Error::Setting(_))), "{text}");
    }
}

#[test]
fn a_mistyped_name_is_an_error_that_gives_the_right_one() {
    for (typed, meant) in [
        ("NEARWIRE_MOVER", "NEARWIRE_MOVERS"),
        ("NEARWIRE_EAGERLIMT", "NEARWIRE_EAGER_LIMIT"),
        ("NEARWIRE_SOCKET", "NEARWIRE_SOCKET_DIR"),
        ("nearwire_log_level", "NEARWIRE_LOG"),
    ] {
        let error = environment(&[(typed.as_bytes(), b"1")]).unwrap_err().to_string();
        assert!(error.ends_with(&format!("did you mean {meant}?")), "{error}");
    }
}

#[test]
fn a_name_that_may_be_another_programs_is_only_a_warning() {
    let variables = [&b"NEARWIRE_COLOUR"[..], b"NEARWIER_LOG", b"RUST_LOG"].map(|n| (n, &b"1"[..]));
    let (config, unknown) = environment(&variables).unwrap();
    assert_eq!(config, Config::default());
    assert_eq!(unknown, ["NEARWIRE_COLOUR", "NEARWIER_LOG"]);
}

#[test]
fn the_environment_need_not_be_utf8() {
    let (config, _) =
        environment(&[(b"\xff", b"\xff"), (b"NEARWIRE_SOCKET_DIR", b"/\xff")]).unwrap();
    assert_eq!(config.socket_dir.unwrap().as_os_str().as_bytes(), b"/\xff");
    assert!(matches!(environment(&[(b"NEARWIRE_LOG", b"\xff")]), Err(Error::Setting(_))));
}

proptest! {
    #[test]
    fn any_value_is_stored_or_refused_by_name(
        index in 0..SETTINGS.len(),
        value in ".*|[0-9.e+_ -]{0,24}[kmgKib]{0,3}",
    ) {
        let name = SETTINGS[index].name;
        match Config::default().set(name, value) {
            Ok(config) => prop_assert!(config.eager_limit <= Some(1 << 20)),
            Err(error) => prop_assert!(error.to_string().starts_with(name)),
        }
    }
}
