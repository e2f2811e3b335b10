//! Batch files: one test on each line, as a name and then flags. Several form a cross product.
//!
//! Nothing here knows what a flag means. It needs only `std`, so a fuzz target can include it.

pub const MAX_FILES: usize = 32;
pub const MAX_FILE_BYTES: usize = 1 << 20;
pub const MAX_LINE_BYTES: usize = 2048;
/// In the whole cross product.
pub const MAX_TESTS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// The file and the line's number, as `sizes:3`.
    pub place: String,
    pub name: String,
    pub flags: Vec<String>,
}

/// The tests in the `bytes` of `file`, of which there is at least one.
pub fn parse(file: &str, bytes: &[u8]) -> Result<Vec<Line>, String> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(format!("{file} is longer than {MAX_FILE_BYTES} bytes; is it a batch file?"));
    }
    let text = String::from_utf8_lossy(bytes).replace("\r\n", "\n");
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // Joined files have byte order marks after the first line too.
        let line = line.trim_start_matches('\u{feff}');
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(name) = words.next() else { continue };
        let (place, flags) = (format!("{file}:{number}"), words.map(String::from).collect());
        let parsed = Line { place, name: name.into(), flags };
        parsed.check(line.trim().len()).map_err(|fault| format!("{}: {fault}", parsed.place))?;
        lines.push(parsed);
    }
    if lines.is_empty() {
        return Err(format!("{file} holds no test; write one on each line, as in: small -s 8"));
    }
    Ok(lines)
}

impl Line {
    fn check(&self, len: usize) -> Result<(), String> {
        let garbled = |c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER;
        if self.flags.iter().chain([&self.name]).any(|word| word.contains(garbled)) {
            return Err("the line is not plain text; save the file as UTF-8".into());
        }
        if len > MAX_LINE_BYTES {
            return Err(format!("the line is longer than {MAX_LINE_BYTES} bytes; shorten it"));
        }
        if self.name.starts_with('-') {
            return Err(format!("the line starts with {}; put the test's name first", self.name));
        }
        Ok(())
    }
}

/// Every choice of one line from each file, the first file outermost. No files give one empty choice.
pub fn cross(files: &[Vec<Line>]) -> Result<Vec<Vec<&Line>>, String> {
    if files.len() > MAX_FILES {
        return Err(format!("there are more than {MAX_FILES} batch files; merge some"));
    }
    let mut choices = vec![Vec::new()];
    for file in files {
        if choices.len() * file.len() > MAX_TESTS {
            return Err(format!("the batch has more than {MAX_TESTS} tests; split it into runs"));
        }
        choices = (choices.iter())
            .flat_map(|outer| file.iter().map(move |line| [&outer[..], &[line]].concat()))
            .collect();
    }
    Ok(choices)
}

/// A name as one CSV field, which no spreadsheet takes for a formula.
pub fn csv_field(name: &str) -> String {
    let name = name.replace(char::is_control, " ");
    let guard = if name.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    // Where commas are decimal points, spreadsheets split at semicolons.
    if name.contains([',', ';', '"']) {
        return format!("\"{guard}{}\"", name.replace('"', "\"\""));
    }
    format!("{guard}{name}")
}
