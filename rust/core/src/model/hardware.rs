//! Devices and the links between them.

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::{Resource, Roofline};
use crate::limits::MAX_DEVICES;
use crate::tables::{Table, id};
use crate::units::{Bytes, Nanos};
use crate::{Result, bail};

id!(
    #[derive(serde::Serialize, serde::Deserialize)]
    /// A position in [`Cluster::devices`].
    DeviceId
);

pub type PerDevice<T> = Table<DeviceId, T>;

/// A subset of a cluster's devices.
pub type DeviceSet = FixedBitSet;

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{kind}:{id}")]
pub struct Device {
    pub kind: String,
    pub id: u32,
    pub preset: Option<String>,
    /// `None` for a bare device, where a node takes its abstract cost.
    pub roofline: Option<Roofline>,
    /// Memory less headroom; `None` is unlimited.
    pub capacity: Option<Bytes>,
    pub overlaps_transfers: bool,
    /// How many tasks it runs at once. They share its memory, its copies and its port.
    pub cores: u32,
    pub machine: u32,
    /// The host's time to issue one kernel, under the eager runtime.
    pub dispatch_ns: Nanos,
    pub unsupported: Vec<String>,
}

impl Device {
    /// The names under which its times may have been measured, most specific first.
    pub fn aliases(&self) -> impl Iterator<Item = String> {
        // A whole processor's times say nothing about one core's.
        let kind = (self.preset.as_deref() != Some("core")).then(|| self.kind.clone());
        [self.to_string()].into_iter().chain(self.preset.clone()).chain(kind)
    }

    /// Whether the host does its work, and so can issue nothing meanwhile.
    pub fn is_host(&self) -> bool {
        self.kind == "cpu"
    }

    pub fn supports(&self, operator: &str) -> bool {
        !self.unsupported.iter().any(|name| name.eq_ignore_ascii_case(operator))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub latency_ns: Nanos,
    /// Infinite between bare devices.
    pub bytes_per_second: f64,
    /// Links with the same number carry one transfer at a time between them.
    pub bus: Option<u32>,
    /// Whether the steps of a collective overlap, as NCCL's do. Otherwise each is a plain transfer.
    pub is_pipelined: bool,
}

impl Link {
    pub const FREE: Self = Self {
        latency_ns: Nanos::ZERO,
        bytes_per_second: f64::INFINITY,
        bus: None,
        is_pipelined: false,
    };
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub devices: PerDevice<Device>,
    /// The distinct links, at least one.
    pub links: Vec<Link>,
    link_of: Vec<u32>,
    /// The device whose port leads from each to other machines.
    gateways: PerDevice<DeviceId>,
}

impl Cluster {
    /// `link_of` holds an index into `links` for each ordered pair of devices, row by row.
    pub fn new(devices: Vec<Device>, mut links: Vec<Link>, link_of: Vec<u32>) -> Result<Self> {
        if devices.is_empty() || devices.len() > MAX_DEVICES {
            bail!(Placement, "A cluster needs 1 to {MAX_DEVICES} devices, not {}.", devices.len());
        }
        if links.is_empty() {
            links.push(Link::FREE);
        }
        let is_dangling = |&link: &u32| link as usize >= links.len();
        let count = devices.len();
        let is_lopsided = |(a, b)| link_of[a * count + b] != link_of[b * count + a];
        if link_of.len() != count * count
            || link_of.iter().any(is_dangling)
            || (0..count).tuple_combinations().any(is_lopsided)
        {
            bail!(Placement, "Every pair of devices needs a link, the same in both directions.");
        }
        if let Some(device) = devices.iter().find(|device| device.cores == 0) {
            bail!(Placement, "{device} needs at least one core.");
        }
        // A card has its own adapter, but the processors of a machine share one.
        let gateway = |(at, own): (usize, &Device)| {
            let is_fellow =
                |other: &Device| own.is_host() && other.is_host() && other.machine == own.machine;
            DeviceId::new(devices.iter().position(is_fellow).unwrap_or(at))
        };
        let gateways = devices.iter().enumerate().map(gateway).collect();
        Ok(Self { devices: devices.into(), links, link_of, gateways })
    }

    #[expect(clippy::len_without_is_empty, reason = "a cluster is never empty")]
    pub fn len(&self) -> usize {
        self.devices.len()
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = DeviceId> + Clone + use<> {
        DeviceId::range(self.len())
    }

    pub fn per_device<T: Clone>(&self, value: T) -> PerDevice<T> {
        Table::filled(self.len(), value)
    }

    /// The index in [`Self::links`] of the link between two different devices.
    pub fn link(&self, from: DeviceId, to: DeviceId) -> usize {
        self.link_of[from.index() * self.len() + to.index()] as usize
    }

    /// What a transfer shares with others under the `workers` runtime.
    pub fn ports(&self, from: DeviceId, to: DeviceId) -> impl Iterator<Item = Resource> + use<> {
        let is_remote = self.devices[from].machine != self.devices[to].machine;
        let end = |device| if is_remote { self.gateways[device] } else { device };
        let bus = self.links[self.link(from, to)].bus.map(Resource::Bus);
        [Resource::Out(end(from)), Resource::In(end(to))].into_iter().chain(bus)
    }

    pub fn has_cores(&self) -> bool {
        self.devices.iter().any(|device| device.cores > 1)
    }

    /// The same cluster, but no other pair shares these two devices' entry in [`Self::links`].
    pub fn with_own_link(&self, a: DeviceId, b: DeviceId) -> Self {
        let mut cluster = self.clone();
        cluster.links.push(self.links[self.link(a, b)]);
        for (from, to) in [(a, b), (b, a)] {
            cluster.link_of[from.index() * self.len() + to.index()] = self.links.len() as u32;
        }
        cluster
    }

    pub fn subset(&self, keep: impl Fn(DeviceId) -> bool) -> DeviceSet {
        let mut set = DeviceSet::with_capacity(self.len());
        set.extend(self.ids().filter(|&device| keep(device)).map(DeviceId::index));
        set
    }

    /// The devices' names, joined by "or".
    pub fn names(&self, set: &DeviceSet) -> String {
        const SHOWN: usize = 8;
        let more = set.count_ones(..).saturating_sub(SHOWN);
        let names =
            set.ones().take(SHOWN).map(|device| self.devices[DeviceId::new(device)].to_string());
        names.chain((more > 0).then(|| format!("{more} more"))).join(" or ")
    }
}
