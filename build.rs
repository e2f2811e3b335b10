//! Reads the provider's ABI from libfabric's installed headers, and names the build for the simulator.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "libfabric")]
    libfabric();
    #[cfg(feature = "sim")]
    fingerprint().expect("the source is readable, and the compiler runs");
}

/// Hashes the library's source, its compiler and its options, since any of them may change a trace.
#[cfg(feature = "sim")]
fn fingerprint() -> std::io::Result<()> {
    use std::{
        env, fs,
        hash::{DefaultHasher, Hash, Hasher},
        path::PathBuf,
        process::Command,
    };

    let mut hasher = DefaultHasher::new();
    let compiler = env::var_os("RUSTC").expect("cargo sets it");
    Command::new(compiler).arg("--version").output()?.stdout.hash(&mut hasher);
    ["CARGO_PKG_VERSION", "CARGO_CFG_FEATURE", "TARGET"].map(env::var_os).hash(&mut hasher);
    let entries = |directory: PathBuf| -> std::io::Result<Vec<_>> {
        let mut paths = fs::read_dir(directory)?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    };
    // Some modules lie beside `src`.
    let mut pending = entries(".".into())?;
    pending.retain(|path| path.ends_with("src") || path.join("mod.rs").exists());
    while let Some(path) = pending.pop() {
        if path.is_dir() && !path.ends_with("src/bin") {
            pending.extend(entries(path)?);
        } else if path.is_file() && path.extension() == Some("rs".as_ref()) {
            // A new module is noticed through the edit of its parent.
            println!("cargo::rerun-if-changed={}", path.display());
            fs::read(path)?.hash(&mut hasher);
        }
    }
    println!("cargo::rustc-env=SIM_BUILD_FINGERPRINT={:08x}", hasher.finish() as u32);
    Ok(())
}

#[cfg(feature = "libfabric")]
fn libfabric() {
    use bindgen::callbacks::{IntKind, ParseCallbacks};

    /// Flags are 64 bits wide, however small their values.
    #[derive(Debug)]
    struct Flags;

    impl ParseCallbacks for Flags {
        fn int_macro(&self, _: &str, _: i64) -> Option<IntKind> {
            Some(IntKind::U64)
        }
    }

    let headers = ["fi_atomic", "fi_cm", "fi_rma", "fi_tagged", "providers/fi_prov"];
    let includes = headers.map(|name| format!("#include <rdma/{name}.h>\n")).concat();
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    bindgen::builder()
        .header_contents("libfabric.h", &includes)
        .allowlist_type("fi_.*|fid.*")
        .allowlist_var("FI_.*")
        .prepend_enum_name(false)
        .layout_tests(false)
        .parse_callbacks(Box::new(Flags))
        .generate()
        .expect("the libfabric feature needs libfabric's headers; install libfabric-dev")
        .write_to_file(out.join("libfabric.rs"))
        .expect("the build directory is writable");
}
