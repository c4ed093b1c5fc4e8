//! Device planning for programs with functions, after the device planner of TVM's Relay.
//!
//! A module is normalised, solved by unification, defaulted, and rewritten with explicit copies.
//! Each phase is one pass over a flattened [`program::Program`], and none of them recurses.

mod device;
mod explain;
mod language;
mod normalise;
mod print;
mod program;
mod rewrite;
mod solve;
mod table;
mod types;

use rustc_hash::{FxHashMap, FxHashSet};

pub use device::{Config, Target, VirtualDevice};
pub use language::{Expr, Form, Module, Type, TypeForm};
pub use print::{format_expr, format_module, format_type};
pub use table::DeviceDomains;

use program::Program;
use solve::Solution;
use table::DeviceRef;
use tensorlogic_base::Result;

/// A value, and the devices that it is copied from and to.
pub type Copied = (Expr, VirtualDevice, VirtualDevice);

pub struct Planned {
    pub module: Module,
    pub copies: Vec<Copied>,
    domains: DeviceDomains,
    devices: FxHashMap<Expr, DeviceRef>,
}

impl Planned {
    /// Known for the expressions of the original module, of the new one, and of the copies.
    pub fn device_of(&self, expr: &Expr) -> Option<&VirtualDevice> {
        self.devices.get(expr).map(|&device| self.domains.device(device))
    }
}

/// With `copy_on_conflict`, an ordinary operator's clashing operand is copied instead of refused.
pub fn plan_devices(module: &Module, config: &Config, copy_on_conflict: bool) -> Result<Planned> {
    let original = Program::new(module);
    let normal_forms = normalise::normalise(&original);
    let program = Program::new(&original.module_of(&normal_forms));
    let solution = Solution::new(&program, config, copy_on_conflict)?;

    let mut pins = FxHashSet::default();
    let rewritten = loop {
        let rewritten = rewrite::rewrite(&program, &solution, &pins);
        let before = pins.len();
        pins.extend(rewrite::drifting(&program, &solution, &rewritten, config)?);
        if pins.len() == before {
            break rewritten;
        }
    };

    let mut devices = FxHashMap::default();
    for id in program.ids() {
        devices.insert(rewritten.exprs[id].clone(), solution.devices[id]);
        devices.insert(program.exprs[id].clone(), solution.devices[id]);
    }
    let mut originals = FxHashMap::default();
    for (expr, normal) in original.exprs.iter().zip(&normal_forms) {
        // An annotation that normalising replaced is wherever its body is.
        let device = devices.get(normal).or_else(|| devices.get(expr.parts().first()?)).copied();
        devices.extend(device.map(|device| (expr.clone(), device)));
        originals.insert(normal, expr);
    }
    let copies = rewritten.copies.iter().map(|&(value, destination)| {
        let (expr, device) =
            (&program.exprs[value], |device| solution.domains.device(device).clone());
        let original = originals.get(expr).copied().unwrap_or(expr);
        (original.clone(), device(solution.devices[value]), device(destination))
    });
    let (copies, module) = (copies.collect(), program.module_of(&rewritten.exprs));
    Ok(Planned { module, copies, domains: solution.domains, devices })
}
