//! Devices and constraints, once Python has parsed them.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use tensorlogic_core::constraints::{self, Pin, Target};
use tensorlogic_core::graph::NodeId;
use tensorlogic_core::model::{self, Device, DeviceId, Efficiency, Link, Roofline};
use tensorlogic_core::units::{Bytes, Nanos};

use crate::convert::{Ints, deserialize, ids};
use crate::error::Result;

/// A `tensorlogic.devices.DeviceSpec`.
#[derive(FromPyObject)]
struct Spec {
    #[pyo3(attribute("type"))]
    kind: String,
    id: u32,
    preset: Option<String>,
    capacity_bytes: Option<u64>,
    flops: BTreeMap<String, f64>,
    #[pyo3(attribute("constants"), from_py_with = deserialize)]
    efficiency: Efficiency,
    bandwidth: Option<f64>,
    launch_ns: u64,
    #[pyo3(attribute("host_ns"))]
    dispatch_ns: u64,
    overlaps_transfers: bool,
    #[pyo3(attribute("core_count"))]
    cores: u32,
    #[pyo3(attribute("machine_number"))]
    machine: u32,
    unsupported: Vec<String>,
}

/// A `tensorlogic.devices.Link`.
#[derive(FromPyObject)]
struct LinkSpec {
    latency_ns: u64,
    rate: f64,
    #[pyo3(attribute("shared"))]
    bus: Option<u32>,
    is_pipelined: bool,
}

impl Spec {
    fn into_device(mut self) -> Result<Device> {
        let usual = self.flops.remove("default");
        let rates = self.flops.iter().map(|(dtype, &rate)| Ok((dtype.parse()?, rate)));
        let (flops_by_dtype, launch_ns) = (rates.collect::<Result<_>>()?, Nanos(self.launch_ns));
        let roofline = usual.zip(self.bandwidth).map(|(flops, bytes_per_second)| Roofline {
            launch_ns,
            flops_by_dtype,
            flops,
            bytes_per_second,
            efficiency: self.efficiency,
        });
        let (capacity, dispatch_ns) = (self.capacity_bytes.map(Bytes), Nanos(self.dispatch_ns));
        let Self { kind, id, preset, overlaps_transfers, cores, machine, unsupported, .. } = self;
        Ok(Device {
            kind,
            id,
            preset,
            roofline,
            capacity,
            overlaps_transfers,
            cores,
            machine,
            dispatch_ns,
            unsupported,
        })
    }
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Cluster(pub model::Cluster);

#[pymethods]
impl Cluster {
    #[new]
    fn new(devices: Vec<Spec>, links: Vec<LinkSpec>, link_of: Ints) -> Result<Self> {
        let devices = devices.into_iter().map(Spec::into_device).collect::<Result<_>>()?;
        let links = links.into_iter().map(|link| Link {
            latency_ns: Nanos(link.latency_ns),
            bytes_per_second: link.rate,
            bus: link.bus,
            is_pipelined: link.is_pipelined,
        });
        Ok(Self(model::Cluster::new(
            devices,
            links.collect(),
            ids(&link_of, "the links", |link| link)?,
        )?))
    }

    /// The time of a collective among the first `count` devices.
    fn collective_ns(&self, kind: &str, count: usize, nbytes: u64) -> Result<u64> {
        let group: Vec<DeviceId> = self.0.ids().take(count).collect();
        Ok(self.0.collective_time(kind.parse()?, &group, Bytes(nbytes)).0)
    }

    /// The core's own name for a dtype.
    #[staticmethod]
    fn dtype(name: &str) -> Result<&'static str> {
        Ok(name.parse::<tensorlogic_core::graph::DType>()?.name())
    }
}

#[derive(FromPyObject)]
enum Name {
    Index(i64),
    Pattern(String),
}

impl From<Name> for Target {
    fn from(name: Name) -> Self {
        match name {
            Name::Index(index) => Self::Index(index),
            Name::Pattern(pattern) => Self::Pattern(pattern),
        }
    }
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Constraints(pub constraints::Constraints);

#[pymethods]
impl Constraints {
    #[new]
    fn new(
        cluster: &Cluster,
        pins: Vec<(Name, Vec<u32>)>,
        groups: Vec<Vec<Name>>,
        pairs: Ints,
        max_stages: Option<usize>,
    ) -> Result<Self> {
        let pins = pins.into_iter().map(|(name, devices)| Pin {
            target: name.into(),
            devices: cluster.0.subset(|device| devices.contains(&device.0)),
        });
        let groups = groups.into_iter().map(|group| group.into_iter().map(Target::from).collect());
        let pairs = ids(&pairs, "together", NodeId)?;
        Ok(Self(constraints::Constraints {
            pins: pins.collect(),
            groups: groups.collect(),
            paired: pairs,
            max_stages,
            matched: None,
        }))
    }
}
