//! Imports point one way, and the layers under the front ends do not know which of those are built.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Each module may name only those before it.
const ORDER: &str = "codec secret log usage status error mover numa config ancestry shm rdma address key protocol \
                     route transport engine api collective job cuda placement sim capi libfabric ucp mpi";
/// The same within the engine.
const ENGINE_ORDER: &str = "refusal memory biased backoff request_id deferred requests batch buffer groups \
                            queues peers base rendezvous active rma stalls watch records parts";
/// These know none of each other.
const PARTS: [&str; 3] = ["rendezvous", "active", "rma"];

/// The files of a module, less their comments and their tests.
fn sources(module: &str) -> Vec<(PathBuf, String)> {
    fn walk(path: PathBuf, found: &mut Vec<(PathBuf, String)>) {
        if let Ok(entries) = fs::read_dir(&path) {
            entries.for_each(|entry| walk(entry.unwrap().path(), found));
        } else if let Ok(text) = fs::read_to_string(&path) {
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            found.push((path, code.map(|line| line.split("//").next().unwrap()).collect()));
        }
    }
    let (root, mut found) = (Path::new(env!("CARGO_MANIFEST_DIR")), Vec::new());
    for place in [format!("src/{module}"), format!("src/{module}.rs"), module.to_string()] {
        walk(root.join(place), &mut found);
    }
    assert!(!found.is_empty(), "there is no module {module}");
    found
}

/// The first word of each path that follows `prefix`, as in `prefix{one::a, two}`.
fn imports<'a>(code: &'a str, prefix: &str) -> Vec<&'a str> {
    let word = |text: &'a str| {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    };
    let mut found = Vec::new();
    for rest in code.split(prefix).skip(1) {
        let mut depth = 0;
        found.push(word(rest));
        for (at, c) in rest.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match c {
                _ if depth == 0 => break,
                '{' | ',' if depth == 1 => found.push(word(&rest[at + 1..])),
                _ => {}
            }
        }
    }
    found.retain(|word| !word.is_empty());
    found
}

#[test]
fn no_module_imports_one_above_it() {
    let order = Vec::from_iter(ORDER.split_whitespace());
    let api = order.iter().position(|&module| module == "api").unwrap();
    for (at, module) in order.iter().enumerate() {
        for (path, code) in sources(module) {
            for name in imports(&code, "crate::") {
                // What the crate's root exports stands for the API, and what that is made of.
                let level = order.iter().position(|&other| other == name).unwrap_or(api + 1);
                assert!(level <= at, "{} imports {name}", path.display());
            }
        }
    }
}

#[test]
fn a_part_of_the_engine_knows_neither_the_engine_nor_another_part() {
    let order = Vec::from_iter(ENGINE_ORDER.split_whitespace());
    for (at, module) in order.iter().enumerate() {
        for (path, code) in sources(&format!("engine/{module}")) {
            let is_top = path.parent().unwrap().ends_with("engine") || path.ends_with("mod.rs");
            let siblings = if is_top { imports(&code, "super::") } else { Vec::new() };
            for name in imports(&code, "engine::").into_iter().chain(siblings) {
                let is_other_part = PARTS.contains(module) && PARTS.contains(&name);
                assert!(
                    order[..at].contains(&name) && !is_other_part,
                    "{} imports {name}",
                    path.display()
                );
            }
        }
    }
}

#[test]
fn the_core_has_no_switch_for_a_front_end() {
    for (path, code) in
        ["protocol", "route", "engine", "api", "collective"].into_iter().flat_map(sources)
    {
        for feature in ["sim", "cuda", "capi", "libfabric", "ucp"] {
            assert!(!code.contains(&format!("feature = \"{feature}\"")), "{}", path.display());
        }
    }
}
