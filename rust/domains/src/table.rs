//! Equivalence classes of device domains: the unifier over virtual devices, with defaults.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Config, Type, VirtualDevice};
use tensorlogic_base::tables::id;
use tensorlogic_base::unify::{Domain, Failure, Lattice, Outcome, Unifier};
use tensorlogic_base::{Result, bail};

id!(
    /// An interned, canonical [`VirtualDevice`].
    DeviceRef
);

const OPEN: DeviceRef = DeviceRef(0);

pub struct Devices(IndexSet<VirtualDevice, FxBuildHasher>);

impl Lattice for Devices {
    type Value = DeviceRef;

    /// Whichever side has the type has the target too, so the join is canonical.
    fn merge(&mut self, a: DeviceRef, b: DeviceRef) -> Option<DeviceRef> {
        if a.min(b) == OPEN {
            return Some(a.max(b));
        }
        let joined = self.0[a.index()].join(&self.0[b.index()])?;
        Some(DeviceRef::new(self.0.insert_full(joined).0))
    }
}

pub struct DeviceDomains {
    pub config: Config,
    pub(super) unifier: Unifier<Devices>,
    /// The innermost result of each higher-order domain.
    results: FxHashMap<Domain, Domain>,
    /// What each higher-order class was last defaulted by, so that nested functions cost no more.
    defaulted: FxHashMap<Domain, DeviceRef>,
}

impl DeviceDomains {
    pub fn new(config: Config) -> Self {
        let devices = Devices([VirtualDevice::default()].into_iter().collect());
        let (results, defaulted) = Default::default();
        Self { config, unifier: Unifier::new(devices, 0, OPEN).recording(), results, defaulted }
    }

    pub(super) fn device(&self, device: DeviceRef) -> &VirtualDevice {
        &self.unifier.lattice.0[device.index()]
    }

    pub(super) fn intern(&mut self, canonical: VirtualDevice) -> DeviceRef {
        DeviceRef::new(self.unifier.lattice.0.insert_full(canonical).0)
    }

    pub(super) fn has_scopes(&self) -> bool {
        self.unifier.lattice.0.iter().any(|device| device.scope.is_some())
    }

    pub fn first_order(&mut self, device: &VirtualDevice) -> Result<Domain> {
        let device = self.intern(self.config.canonical(device)?);
        Ok(self.unifier.first_order(device))
    }

    pub(super) fn higher_order(&mut self, parameters: &[Domain], result: Domain) -> Domain {
        let domain = self.unifier.higher_order(parameters.iter().copied().chain([result]));
        self.results.insert(domain, self.result(result));
        domain
    }

    /// An open domain shaped like the type.
    pub(super) fn free(&mut self, shape: &Type) -> Domain {
        let (mut pending, mut made) = (vec![(shape, false)], Vec::new());
        while let Some((shape, parts_are_done)) = pending.pop() {
            if !shape.is_function() {
                made.push(self.unifier.first_order(OPEN));
            } else if parts_are_done {
                let parts = made.split_off(made.len() - shape.parts().len());
                made.push(self.higher_order(&parts[..parts.len() - 1], parts[parts.len() - 1]));
            } else {
                pending.push((shape, true));
                pending.extend(shape.parts().iter().rev().map(|part| (part, false)));
            }
        }
        made[0]
    }

    /// A domain shaped like the type, with `device` on its innermost result and the rest open.
    pub fn make(&mut self, shape: &Type, device: &VirtualDevice) -> Result<Domain> {
        let (device, domain) = (self.intern(self.config.canonical(device)?), self.free(shape));
        self.unifier.assign(self.result(domain), device);
        Ok(domain)
    }

    pub fn lookup(&mut self, domain: Domain) -> Domain {
        self.unifier.find(domain)
    }

    /// A function's parameters and then its result. A first-order domain has none.
    pub fn parts(&mut self, domain: Domain) -> &[Domain] {
        self.unifier.parts(domain)
    }

    /// The innermost result, where a function is said to be.
    pub fn result(&self, domain: Domain) -> Domain {
        self.results.get(&domain).copied().unwrap_or(domain)
    }

    pub(super) fn result_ref(&mut self, domain: Domain) -> DeviceRef {
        self.unifier.value(self.result(domain)).unwrap_or(OPEN)
    }

    pub fn result_device(&mut self, domain: Domain) -> &VirtualDevice {
        let device = self.result_ref(domain);
        self.device(device)
    }

    fn verdict(&mut self, outcome: Outcome, a: Domain, b: Domain) -> Result<bool> {
        if outcome == Err(Failure::Shape) {
            let [a, b] = [a, b].map(|domain| self.format(domain));
            bail!(
                Type,
                "The domains {a} and {b} have different shapes, so they cannot be unified."
            );
        }
        Ok(outcome.is_ok())
    }

    /// Whether the classes could be merged. If not, nothing has changed.
    pub fn unify(&mut self, a: Domain, b: Domain) -> Result<bool> {
        let outcome = self.unifier.unify(a, b);
        self.verdict(outcome, a, b)
    }

    /// Whether the first-order `value` could be merged with every leaf. If not, nothing has changed.
    pub fn collapse(&mut self, value: Domain, domain: Domain) -> Result<bool> {
        let outcome = self.unifier.collapse(value, domain);
        self.verdict(outcome, value, domain)
    }

    /// Fills the open fields of every leaf. With `result_first`, the innermost result is filled
    /// from `device` and the other leaves from that result.
    pub fn set_default(
        &mut self,
        domain: Domain,
        device: &VirtualDevice,
        result_first: bool,
    ) -> Result<()> {
        let mut device = self.intern(self.config.definite(device)?);
        if result_first {
            self.fill(self.result(domain), device);
            device = self.result_ref(domain);
        }
        self.fill(domain, device);
        Ok(())
    }

    /// Returns whether any leaf changed.
    pub(super) fn fill(&mut self, domain: Domain, by: DeviceRef) -> bool {
        let (mut has_changed, mut pending, mut next) = (false, Vec::new(), Some(domain));
        while let Some(domain) = next {
            let class = self.lookup(domain);
            match self.unifier.value(class) {
                Some(device) if device == by => {}
                Some(device) => {
                    let filled = self.intern(self.device(device).or(self.device(by)));
                    has_changed |= filled != device;
                    self.unifier.assign(class, filled);
                }
                None if self.defaulted.insert(class, by) == Some(by) => {}
                None => pending.extend(self.unifier.parts(class)),
            }
            next = pending.pop();
        }
        has_changed
    }

    /// As in `fn(?0,cpu:0):?0`. Open classes are numbered by first appearance.
    pub fn format(&mut self, domain: Domain) -> String {
        let (mut text, mut open) = (String::new(), IndexSet::new());
        let mut pending = vec![("", domain)];
        while let Some((before, domain)) = pending.pop() {
            text += before;
            match self.unifier.value(domain) {
                Some(OPEN) => text += &format!("?{}", open.insert_full(self.lookup(domain)).0),
                Some(device) => text += &self.device(device).to_string(),
                None => {
                    text += "fn(";
                    let parts = self.unifier.parts(domain);
                    let before = |at| {
                        if at + 1 == parts.len() {
                            "):"
                        } else if at > 0 {
                            ","
                        } else {
                            ""
                        }
                    };
                    pending.extend(
                        parts.iter().enumerate().rev().map(|(at, &part)| (before(at), part)),
                    );
                }
            }
        }
        text
    }
}
