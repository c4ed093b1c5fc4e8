//! Device domains, and the planner for programs.

use pyo3::prelude::*;
use tensorlogic_core::unify::Domain;
use tensorlogic_domains::{self as domains, Target};

use crate::error::Result;
use crate::language::{Expr, Fields, Type, device, fields};

#[pyfunction]
pub fn join_devices(a: Fields, b: Fields) -> Option<Fields> {
    device(a).join(&device(b)).as_ref().map(fields)
}

#[pyfunction]
pub fn default_device(a: Fields, b: Fields) -> Fields {
    fields(&device(a).or(&device(b)))
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Config(domains::Config);

#[pymethods]
impl Config {
    /// A target is a name and a device type.
    #[new]
    fn new(
        targets: Option<Vec<(String, String)>>,
        host: Option<Fields>,
        default: Option<Fields>,
    ) -> Result<Self> {
        let target =
            |(name, kind): (String, String)| Target { name: name.into(), kind: kind.into() };
        let targets = targets.map(|targets| targets.into_iter().map(target).collect());
        Ok(Self(domains::Config::new(targets, host.map(device), default.map(device))?))
    }

    fn host(&self) -> Fields {
        fields(&self.0.host)
    }

    fn default(&self) -> Fields {
        fields(&self.0.default)
    }

    fn canonical(&self, of: Fields) -> Result<Fields> {
        Ok(fields(&self.0.canonical(&device(of))?))
    }
}

/// Python passes only domains that this table made.
#[pyclass(module = "tensorlogic._core")]
pub struct DeviceDomains(domains::DeviceDomains);

#[pymethods]
impl DeviceDomains {
    #[new]
    fn new(config: &Config) -> Self {
        Self(domains::DeviceDomains::new(config.0.clone()))
    }

    fn make(&mut self, shape: &Type, on: Fields) -> Result<u32> {
        Ok(self.0.make(&shape.0, &device(on))?.0)
    }

    fn lookup(&mut self, domain: u32) -> u32 {
        self.0.lookup(Domain(domain)).0
    }

    fn parts(&mut self, domain: u32) -> Vec<u32> {
        self.0.parts(Domain(domain)).iter().map(|part| part.0).collect()
    }

    fn result_device(&mut self, domain: u32) -> Fields {
        fields(self.0.result_device(Domain(domain)))
    }

    fn unify(&mut self, a: u32, b: u32) -> Result<bool> {
        Ok(self.0.unify(Domain(a), Domain(b))?)
    }

    fn collapse(&mut self, value: u32, domain: u32) -> Result<bool> {
        Ok(self.0.collapse(Domain(value), Domain(domain))?)
    }

    fn set_default(&mut self, domain: u32, to: Fields, result_first: bool) -> Result<()> {
        Ok(self.0.set_default(Domain(domain), &device(to), result_first)?)
    }

    fn format(&mut self, domain: u32) -> String {
        self.0.format(Domain(domain))
    }
}

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Planned(domains::Planned);

#[pymethods]
impl Planned {
    #[new]
    fn new(
        py: Python,
        module: Vec<(String, PyRef<Expr>)>,
        config: &Config,
        copy_on_conflict: bool,
    ) -> Result<Self> {
        let module = module
            .iter()
            .map(|(name, function)| (name.as_str().into(), function.0.clone()))
            .collect();
        Ok(Self(py.detach(|| domains::plan_devices(&module, &config.0, copy_on_conflict))?))
    }

    fn module(&self) -> Vec<(String, Expr)> {
        self.0
            .module
            .iter()
            .map(|(name, function)| (name.to_string(), Expr(function.clone())))
            .collect()
    }

    fn copies(&self) -> Vec<(Expr, Fields, Fields)> {
        self.0
            .copies
            .iter()
            .map(|(value, from, to)| (Expr(value.clone()), fields(from), fields(to)))
            .collect()
    }

    fn device_of(&self, expr: &Expr) -> Option<Fields> {
        self.0.device_of(&expr.0).map(fields)
    }

    fn __repr__(&self, py: Python) -> String {
        py.detach(|| domains::format_module(&self.0.module))
    }
}
