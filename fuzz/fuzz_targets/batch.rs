//! Batch files of `nearwire perftest`, separated by zero bytes.
#![no_main]

#[path = "../../src/bin/nearwire/perftest/batch.rs"]
mod batch;

use batch::{Line, MAX_FILES, MAX_TESTS, cross, csv_field, parse};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let files: Vec<_> = bytes.split(|&byte| byte == 0).filter_map(check_file).collect();
    let count = files.iter().fold(1, |count: usize, file| count.saturating_mul(file.len()));
    match cross(&files) {
        Ok(choices) => {
            assert!(choices.len() == count && count <= MAX_TESTS);
            for (mut number, choice) in choices.into_iter().enumerate() {
                assert_eq!(choice.len(), files.len());
                for (line, file) in choice.into_iter().zip(&files).rev() {
                    assert!(std::ptr::eq(line, &file[number % file.len()]));
                    number /= file.len();
                }
            }
        }
        Err(_) => assert!(count > MAX_TESTS || files.len() > MAX_FILES),
    }
    check_field(&String::from_utf8_lossy(bytes));
});

fn check_file(bytes: &[u8]) -> Option<Vec<Line>> {
    let parsed = parse("file", bytes);
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\r')) {
        let from_windows = format!("\u{feff}{}\r\n", text.replace('\n', " \r\n"));
        assert_eq!(parse("file", from_windows.as_bytes()), parsed);
    }
    let lines = parsed.inspect_err(|message| {
        assert!(message.starts_with("file") && !message.contains(char::is_control));
    });
    for Line { name, flags, .. } in lines.iter().flatten() {
        assert!(!name.is_empty() && !name.starts_with(['#', '-']));
        let unsafe_to_print = |c: char| c.is_control() || c.is_whitespace();
        assert!(flags.iter().chain([name]).all(|word| !word.contains(unsafe_to_print)));
    }
    lines.ok()
}

/// Reads the field back, as a spreadsheet would.
fn check_field(name: &str) {
    let field = csv_field(name);
    let cell = match field.strip_prefix('"').map(|rest| rest.strip_suffix('"').unwrap()) {
        Some(quoted) => {
            assert!(!quoted.replace("\"\"", "").contains('"'));
            quoted.replace("\"\"", "\"")
        }
        None => {
            assert!(!field.contains([',', ';', '"']));
            field
        }
    };
    assert!(!cell.trim_start().starts_with(['=', '+', '-', '@']));
    let name = name.replace(char::is_control, " ");
    assert!(cell == name || cell == format!("'{name}"));
}
