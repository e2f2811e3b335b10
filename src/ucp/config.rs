//! UCX's settings. `NET_DEVICES` is honoured, and every other is accepted and has no effect.

use std::{
    env,
    ffi::{CStr, c_char},
};

use super::{
    abi::{Out, Pointer},
    query::print,
    status::{Status, warn},
};
use crate::{Config, Result, rdma, transport::tcp::Interfaces};

#[derive(Debug)]
pub(super) struct Settings {
    net_devices: Option<String>,
}

/// A C string that may be null.
///
/// # Safety
/// It is null, or ends in a zero.
pub(super) unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

impl Settings {
    /// A client's own `prefix`, as in `MPI_UCX_NET_DEVICES`, goes before the plain variable.
    pub(super) fn from_env(prefix: Option<&str>) -> Self {
        let own = prefix.and_then(|prefix| env::var(format!("{prefix}_UCX_NET_DEVICES")).ok());
        Self { net_devices: own.or_else(|| env::var("UCX_NET_DEVICES").ok()) }
    }

    /// nearwire's own settings, with these devices and interfaces unless those name some.
    pub(super) fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?.for_launcher();
        let Some(list) = self.net_devices.as_deref() else { return Ok(config) };
        // A list of cards alone leaves TCP as it is, since listeners need that.
        if config.interfaces.is_empty() {
            let names = Interfaces::names();
            config.interfaces =
                Vec::from_iter(choose(list, &names).into_iter().flatten().map(String::from));
        }
        if !config.devices.is_empty() {
            return Ok(config);
        }
        let ports =
            rdma::ports(&config).unwrap_or_default().into_iter().filter(|it| it.unused.is_none());
        let ports = Vec::from_iter(ports.map(|port| format!("{}:{}", port.device, port.number)));
        match choose(list, &ports) {
            None => Ok(config),
            Some(chosen) if chosen.is_empty() => {
                if !ports.is_empty() {
                    let all = ports.join(", ");
                    warn(format_args!("UCX_NET_DEVICES={list} leaves no RDMA port (valid: {all})"));
                }
                // If RDMA is the only lane, the user's own setting wins.
                config.lanes.rdma = !(config.lanes.shm || config.lanes.tcp);
                Ok(config)
            }
            Some(chosen) => config.set("NEARWIRE_DEVICES", chosen.join(",")),
        }
    }
}

/// The `ports` that a list allows, in its order. `None` for all of them.
fn choose<'a>(list: &str, ports: &'a [String]) -> Option<Vec<&'a str>> {
    let list = list.trim().to_lowercase();
    let words = list.trim_start_matches('^').split([',', ' ']).filter(|word| !word.is_empty());
    let words = Vec::from_iter(words);
    (!words.is_empty() && words != ["all"]).then_some(())?;
    let place = |port: &str| {
        let port = port.to_lowercase();
        words.iter().position(|&word| word == port || Some(word) == port.split(':').next())
    };
    let allowed = ports.iter().filter(|port| place(port).is_some() != list.starts_with('^'));
    let mut allowed = Vec::from_iter(allowed.map(String::as_str));
    allowed.sort_by_key(|port| place(port));
    Some(allowed)
}

pub(super) unsafe extern "C" fn ucp_config_read(
    prefix: *const c_char,
    _file: *const c_char,
    settings: Out<'_, Box<Settings>>,
) -> Status {
    // SAFETY: UCP's headers ask for a string or null.
    settings.write(Box::new(Settings::from_env(unsafe { text(prefix) }.as_deref())));
    Status::OK
}

pub(super) extern "C" fn ucp_config_release(_settings: Box<Settings>) {}

pub(super) unsafe extern "C" fn ucp_config_modify(
    settings: &mut Settings,
    name: *const c_char,
    value: *const c_char,
) -> Status {
    // SAFETY: UCP's headers ask for two strings.
    let [name, value] = [name, value].map(|it| unsafe { text(it) });
    if name.as_deref() == Some("NET_DEVICES") {
        settings.net_devices = value;
    }
    Status::OK
}

pub(super) unsafe extern "C" fn ucp_config_print(
    settings: &Settings,
    stream: Pointer,
    _title: Pointer,
    _flags: u32,
) {
    let devices = settings.net_devices.as_deref().unwrap_or("all");
    // SAFETY: UCP's headers ask for an open stream.
    unsafe { print(stream, &format!("UCX_NET_DEVICES={devices}\n")) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_devices_is_read_as_ucx_reads_it() {
        let ports = ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1"].map(String::from);
        for (list, chosen) in [
            ("all", None),
            (" ", None),
            ("mlx5_1:1,mlx5_0:1", Some("mlx5_1:1 mlx5_0:1")),
            (" MLX5_0, eth0\r\n", Some("mlx5_0:1 mlx5_0:2")),
            ("^mlx5_0:2", Some("mlx5_0:1 mlx5_1:1")),
            ("eth0", Some("")),
        ] {
            assert_eq!(
                super::choose(list, &ports).map(|it| it.join(" ")).as_deref(),
                chosen,
                "{list}"
            );
        }
    }
}
