//! Another machine, from an hwloc XML file or a synthetic description.

use std::{fs::File, io::Read, path::Path};

use hwlocality::{
    object::{
        TopologyObject,
        attributes::ObjectAttributes,
        types::{OSDeviceType, ObjectType},
    },
    topology::builder::{BuildFlags, TopologyBuilder, TypeFilter},
};

use super::{Hca, Place, Topology, hca::gigabits};
use crate::error::{Error, Result};

const LONGEST_FILE: u64 = 64 << 20;
/// hwloc's time grows with the square of this.
const MOST_SYNTHETIC_CPUS: u64 = 8192;
const EXAMPLE: &str = "pack:2 numa:1 l3:4 core:8 pu:1 hca(socket=0 gbps=200)";
/// `IBV_PORT_ACTIVE`, as hwloc records it.
const ACTIVE: &str = "4";

impl Topology {
    /// Reads what `lstopo FILE.xml` wrote, with hwloc 1 or 2.
    ///
    /// A port's speed is its PCI link's, unless its device has a lower `Port1Rate` (and so on) in
    /// Gb/s, which `hwloc-annotate` can add. Edit a file only with such tools: in a debug build,
    /// hwlocality aborts the process if a parent's CPUs are not those of its children.
    ///
    /// # Errors
    /// [`Error::Setting`] if the file cannot be read, or is not such a file.
    pub fn from_xml_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let fault = |what| Error::Setting(format!("topology {}: {what}", path.display()));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes))
            .map_err(|cause| fault(cause.to_string()))?;
        // Without libxml2, hwloc reads only the layout that it writes.
        let text = String::from_utf8_lossy(&bytes).replace('\r', "");
        if let Some(at) = damaged_object(&text) {
            let line = 1 + text[..at].matches('\n').count();
            return Err(fault(format!(
                "line {line}: this object's type, number, or set of CPUs or nodes is damaged; \
                 write the file again with `lstopo machine.xml`"
            )));
        }
        let text = text.find("<topology").map_or("", |start| &text[start..]);
        let build = || {
            let builder = TopologyBuilder::new().from_xml(text).ok()?;
            let builder = builder.with_io_type_filter(TypeFilter::KeepAll).ok()?;
            builder.with_flags(BuildFlags::INCLUDE_DISALLOWED).ok()?.build().ok()
        };
        let hwloc = is_whole(text).then(build).flatten().ok_or_else(|| {
            fault(
                "this is not a whole hwloc XML file in UTF-8, of a version that the installed \
                   hwloc reads; write one with `lstopo machine.xml`"
                    .into(),
            )
        })?;
        let mut topology = Self { hwloc, described: None };
        let devices = topology.hwloc.objects_with_type(ObjectType::OSDevice);
        topology.described = Some(devices.flat_map(|device| topology.ports_of(device)).collect());
        Ok(topology)
    }

    fn ports_of(&self, device: &TopologyObject) -> Vec<Hca> {
        let is_hca = matches!(device.attributes(), Some(ObjectAttributes::OSDevice(it))
            if it.device_type() == OSDeviceType::OpenFabrics);
        let Some(name) = device.name().filter(|_| is_hca) else { return Vec::new() };
        let name = name.to_string_lossy();
        let info = |port: u8, what| device.info(&format!("Port{port}{what}"))?.to_str().ok();
        let pci = device.ancestors().find_map(|part| match part.attributes() {
            Some(ObjectAttributes::PCIDevice(pci)) => Some(f64::from(pci.link_speed()) * 1e9),
            _ => None,
        });
        let cpus = device.ancestors().find_map(TopologyObject::cpuset);
        let place = cpus.map(|cpus| self.place_of_set(&cpus)).unwrap_or_default();
        let hca = |port| Hca {
            name: name.to_string(),
            port,
            place: Place { core: None, l3: None, ..place },
            speed: (info(port, "Rate").and_then(gigabits).into_iter())
                .chain(pci.filter(|&speed| speed > 0.0))
                .reduce(f64::min),
            software: name.starts_with("rxe") || name.starts_with("siw"),
        };
        // A file that gives no states is taken to have one port, which is up.
        let is_up = |&port: &u8| info(port, "State").map_or(port == 1, |state| state == ACTIVE);
        (1..=8).filter(is_up).map(hca).collect()
    }

    /// Makes up a machine from hwloc's synthetic description, with `hca(…)` for each card.
    ///
    /// A card takes `socket` or `node` (by default node 0), `gbps` (200), `name` and `software`.
    ///
    /// ```
    /// let machine = nearwire::numa::Topology::synthetic(
    ///     "pack:2 numa:1 l3:4 core:8 pu:1 hca(socket=1 gbps=200 name=mlx5_0)",
    /// )?;
    /// assert_eq!(machine.hcas()[0].place.node, Some(1));
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Setting`] for a wrong description, or one of more than 8192 CPUs.
    pub fn synthetic(description: &str) -> Result<Self> {
        let fault = |what| {
            Error::Setting(format!("topology {description:?}: {what} (for example: {EXAMPLE})"))
        };
        let text = description.split_whitespace().collect::<Vec<_>>().join(" ");
        let (levels, cards) =
            text.split_at(text.to_ascii_lowercase().find("hca").unwrap_or(text.len()));
        if count_cpus(levels) > MOST_SYNTHETIC_CPUS {
            return Err(fault(format!("it has more than {MOST_SYNTHETIC_CPUS} CPUs")));
        }
        let builder = TopologyBuilder::new().from_synthetic(levels.trim_end()).ok();
        let hwloc = builder.and_then(|builder| builder.build().ok());
        let hwloc = hwloc.ok_or_else(|| fault("hwloc cannot read this description".into()))?;
        let mut topology = Self { hwloc, described: None };
        let cards = cards.to_ascii_lowercase();
        let cards = cards.split_inclusive(')').enumerate();
        let hcas = cards.map(|(index, card)| topology.card(index, card.trim()).map_err(fault));
        topology.described = Some(hcas.collect::<Result<_>>()?);
        Ok(topology)
    }

    fn card(&self, index: usize, text: &str) -> Result<Hca, String> {
        let attributes = (text.strip_prefix("hca"))
            .and_then(|rest| rest.trim_start().strip_prefix('(')?.strip_suffix(')'))
            .ok_or_else(|| format!("{text:?} is not hca(...), and cards come last"))?;
        let mut hca = Hca {
            name: format!("hca{index}"),
            port: 1,
            place: self.place_of_device(Some(0)),
            speed: gigabits("200"),
            software: false,
        };
        for word in attributes.split([' ', ',']).filter(|word| !word.is_empty()) {
            let missing = || format!("the machine has no {word}");
            match word.split_once('=').unwrap_or((word, "")) {
                ("node", node) => {
                    let node = node.parse().ok().filter(|node| self.nodes().contains(node));
                    hca.place = self.place_of_device(Some(node.ok_or_else(missing)?));
                }
                ("socket", socket) => {
                    let mut sockets = self.hwloc.objects_with_type(ObjectType::Package);
                    let cpus = socket.parse().ok().and_then(|at| sockets.nth(at)?.cpuset());
                    let place = self.place_of_set(&*cpus.ok_or_else(missing)?);
                    hca.place = Place { core: None, l3: None, ..place };
                }
                ("gbps", rate) if gigabits(rate).is_some() => hca.speed = gigabits(rate),
                ("name", name) if !name.is_empty() => hca.name = name.into(),
                ("software", "") => hca.software = true,
                _ => {
                    let valid = "socket=N, node=N, gbps=RATE, name=NAME and software";
                    return Err(format!("{word:?} is not among {valid}"));
                }
            }
        }
        Ok(hca)
    }
}

/// Where the first object starts that hwloc would crash on.
fn damaged_object(xml: &str) -> Option<usize> {
    // hwloc 1 gave no version, and no node sets on a machine without NUMA.
    let needs_nodes = xml.contains("<topology version");
    let root = xml.find("<object");
    xml.match_indices("<object").map(|(at, _)| at).find(|&at| {
        let tag = xml[at..].split('>').next().unwrap_or_default();
        let names = || tag.split_whitespace().filter_map(|word| word.split('=').next());
        let has = |name| names().any(|it| it == name);
        let is_numbered = tag.contains("\"PU\"") || tag.contains("\"NUMANode\"");
        let mut sets = tag.split("set=\"").skip(1).filter_map(|rest| rest.split('"').next());
        names().filter(|&name| name == "type").count() != 1
            || (Some(at) == root && !tag.contains("\"Machine\"") && !tag.contains("\"System\""))
            || sets.any(|set| !set.starts_with("0x"))
            || (is_numbered && !has("os_index"))
            || has("cpuset") != has("complete_cpuset")
            || has("nodeset") != has("complete_nodeset")
            || (needs_nodes && has("cpuset") != has("nodeset"))
    })
}

/// Whether the file has its end, and every CPU and node that its root names. In a debug build, hwloc
/// aborts without them.
fn is_whole(xml: &str) -> bool {
    let tags = || xml.split("<object").skip(1).filter_map(|rest| rest.split('>').next());
    let has_all = |set, kind| {
        let mask = tags().next().and_then(|root| root.split(set).nth(1)?.split('"').next());
        let digits = mask.unwrap_or_default().chars().filter_map(|digit| digit.to_digit(16));
        digits.map(u32::count_ones).sum::<u32>() as usize
            <= tags().filter(|tag| tag.contains(kind)).count()
    };
    xml.contains("</topology>")
        && tags().filter(|tag| !tag.ends_with('/')).count() == xml.matches("</object").count()
        && has_all(" cpuset=\"", "\"PU\"")
        && (!xml.contains("<topology version") || has_all(" nodeset=\"", "\"NUMANode\""))
}

/// The product of the levels' counts. Attributes, in brackets, have other numbers.
fn count_cpus(levels: &str) -> u64 {
    let outside = levels.split(['(', ')']).step_by(2).flat_map(str::split_whitespace);
    let count = |word: &str| {
        let digits = word.rsplit(':').next().unwrap_or_default().trim_start_matches('+');
        match digits.to_ascii_lowercase().strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).unwrap_or(u64::MAX),
            None if digits.starts_with(|c: char| c.is_ascii_digit() || c == '-') => {
                digits.parse().unwrap_or(u64::MAX)
            }
            None => 1,
        }
    };
    outside.map(count).fold(1, u64::saturating_mul)
}
