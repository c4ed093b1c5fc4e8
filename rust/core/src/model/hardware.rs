//! Devices and the links between them.

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::Roofline;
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
        Ok(Self { devices: devices.into(), links, link_of })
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
