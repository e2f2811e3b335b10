//! Who is alive. Lives are numbered so that a life's rank is its number modulo the ranks.
//!
//! The supervisor strikes a life off before it ends it, so an error about one that is listed is a
//! false alarm.

use std::{fs, path::Path};

use nearwire::WindowKey;

pub fn register(directory: &Path, life: usize) {
    fs::write(directory.join(format!("alive-{life}")), "").unwrap();
}

pub fn strike_off(directory: &Path, life: usize) {
    fs::remove_file(directory.join(format!("alive-{life}"))).unwrap();
}

pub fn is_listed(life: usize) -> bool {
    Path::new(&format!("alive-{life}")).exists()
}

pub fn publish(life: usize, key: &WindowKey) {
    fs::write(format!("new-{life}"), key.to_bytes()).unwrap();
    fs::rename(format!("new-{life}"), format!("key-{life}")).unwrap();
}

pub fn key(life: usize) -> Option<WindowKey> {
    Some(WindowKey::from_bytes(&fs::read(format!("key-{life}")).ok()?).unwrap())
}

pub fn listed() -> impl Iterator<Item = usize> {
    let names = fs::read_dir(".").unwrap().map(|entry| entry.unwrap().file_name());
    names.filter_map(|name| name.to_str()?.strip_prefix("alive-")?.parse().ok())
}
