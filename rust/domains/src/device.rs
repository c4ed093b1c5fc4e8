//! Partly specified devices, and the configuration that completes them.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use tensorlogic_base::{Result, bail, error};

/// A named code generator for one type of device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub name: Arc<str>,
    pub kind: Arc<str>,
}

/// A field that is `None` is open. If there is a target, `kind` is the target's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VirtualDevice {
    pub kind: Option<Arc<str>>,
    pub id: Option<u32>,
    pub target: Option<Arc<str>>,
    pub scope: Option<Arc<str>>,
}

fn join_field<T: Clone + PartialEq>(a: &Option<T>, b: &Option<T>) -> Option<Option<T>> {
    match (a, b) {
        (Some(a), Some(b)) if a != b => None,
        _ => Some(a.as_ref().or(b.as_ref()).cloned()),
    }
}

impl VirtualDevice {
    fn first_of(kind: &str) -> Self {
        Self { kind: Some(kind.into()), id: Some(0), ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        *self == Self::default()
    }

    /// Merges field by field; `None` if a field is set differently on the two sides.
    pub fn join(&self, other: &Self) -> Option<Self> {
        Some(Self {
            kind: join_field(&self.kind, &other.kind)?,
            id: join_field(&self.id, &other.id)?,
            target: join_field(&self.target, &other.target)?,
            scope: join_field(&self.scope, &other.scope)?,
        })
    }

    /// Fills the open fields from `other`. An id or a scope means nothing to another type of
    /// device, so then nothing is borrowed and an open id becomes 0.
    pub fn or(&self, other: &Self) -> Self {
        let Some(kind) = join_field(&self.kind, &other.kind) else {
            return Self { id: self.id.or(Some(0)), ..self.clone() };
        };
        Self {
            kind,
            id: self.id.or(other.id),
            target: self.target.as_ref().or(other.target.as_ref()).cloned(),
            scope: self.scope.as_ref().or(other.scope.as_ref()).cloned(),
        }
    }
}

/// `gpu:1/texture`. The alternate form adds the target.
impl fmt::Display for VirtualDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.as_deref().unwrap_or("?"))?;
        self.id.iter().try_for_each(|id| write!(f, ":{id}"))?;
        self.scope.iter().try_for_each(|scope| write!(f, "/{scope}"))?;
        match &self.target {
            Some(target) if f.alternate() => write!(f, " (target {target})"),
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    /// Without a list, each type of device has one target, named after it.
    targets: Option<Vec<Target>>,
    pub host: VirtualDevice,
    pub default: VirtualDevice,
}

impl Config {
    pub fn new(
        targets: Option<Vec<Target>>,
        host: Option<VirtualDevice>,
        default: Option<VirtualDevice>,
    ) -> Result<Self> {
        let cpu = VirtualDevice::first_of("cpu");
        let only_kind = targets.iter().flatten().map(|target| &target.kind).all_equal_value().ok();
        let usual = only_kind.map_or(cpu.clone(), |kind| VirtualDevice::first_of(kind));
        let (host, default) =
            (host.unwrap_or_default().or(&cpu), default.unwrap_or_default().or(&usual));
        let mut config = Self { targets, host, default };
        if let (Some(targets), Some(kind)) = (&mut config.targets, &config.host.kind) {
            targets.push(Target {
                name: config.host.target.as_ref().unwrap_or(kind).clone(),
                kind: kind.clone(),
            });
        }
        (config.host, config.default) =
            (config.canonical(&config.host)?, config.canonical(&config.default)?);
        Ok(config)
    }

    /// Gives a device that has a type but no target the first target of that type.
    pub fn canonical(&self, device: &VirtualDevice) -> Result<VirtualDevice> {
        let (Some(kind), None) = (&device.kind, &device.target) else { return Ok(device.clone()) };
        let target = match &self.targets {
            None => kind,
            Some(targets) => match targets.iter().find(|target| target.kind == *kind) {
                Some(target) => &target.name,
                None => bail!(
                    Placement,
                    "No target is configured for {device}. Add one of type '{kind}'."
                ),
            },
        };
        Ok(VirtualDevice { target: Some(target.clone()), ..device.clone() })
    }

    /// As [`Self::canonical`], for a device that must say something.
    pub fn definite(&self, device: &VirtualDevice) -> Result<VirtualDevice> {
        let error =
            || error!(Placement, "This device is fully open. Give it a type, an id or a scope.");
        if device.is_open() { Err(error()) } else { self.canonical(device) }
    }
}
