//! What a plan is set beside: the whole graph on one device.

use crate::Result;
use crate::control::Control;
use crate::job::Job;
use crate::memory::order;
use crate::model::{DeviceId, PerDevice, Placement};
use crate::plan::{Claims, Objective, Plan};
use crate::search::{Budget, Search};
use crate::tables::Table;
use crate::units::Nanos;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SingleDeviceBaseline {
    Runs {
        time: Nanos,
        /// The time between batches, which is less only where several cores share them.
        period: Nanos,
        /// The period when every other device runs a replica of its own.
        beside_replicas: Nanos,
        /// The expected relative error.
        error: f64,
    },
    /// The constraints forbid it, or it fits in no order.
    Cannot,
    /// It fits in none of the orders that were tried.
    Unknown,
}

impl Job<'_> {
    pub fn alone(self, plan: &Plan, control: &Control) -> Result<PerDevice<SingleDeviceBaseline>> {
        let (needs, problem) = self.prepare()?;
        let search = Search::new(&problem, control, Budget::USUAL);
        let own = problem.placement(&plan.mapping).order;
        let alone = |device: DeviceId| {
            let (devices, capacity) =
                (Table::filled(problem.len(), device), problem.capacity[device]);
            let is_allowed = problem.tasks().all(|task| problem.demand.allows(task, device));
            if !is_allowed || problem.total_resident > capacity {
                return Ok(SingleDeviceBaseline::Cannot);
            }
            let orders = [&own].into_iter().chain(search.tight_orders());
            let arrange = |order: &Vec<_>| {
                problem.arranged(Placement { devices: devices.clone(), order: order.clone() })
            };
            let tries = if self.runtime.keeps_program_order() { 1 } else { usize::MAX };
            if let Some(placement) =
                orders.take(tries).map(arrange).find(|p| problem.overflow(p).is_zero())
            {
                let (objective, claims) = (Objective::Latency, Claims::NONE);
                let plan =
                    self.checked(&needs, &problem, &placement, objective, claims, control)?;
                let (time, error) = (plan.figures.latency_ns, problem.accuracy(&devices).1);
                let cores = problem.contention.iter().filter(|&&share| share > 0.0).count();
                let slowdown = 1.0 + problem.contention[device] * (cores as f64 - 1.0);
                let has_cores = problem.cluster.devices[device].cores > 1;
                let period = if has_cores { plan.figures.period_ns } else { time };
                let beside_replicas = Nanos((period.as_f64() * slowdown) as u64);
                return Ok(SingleDeviceBaseline::Runs { time, period, beside_replicas, error });
            }
            let is_proved = self.runtime.keeps_program_order()
                || order::search(self.graph, order::STEPS / 8, control)?.lower_bound > capacity;
            Ok(if is_proved { SingleDeviceBaseline::Cannot } else { SingleDeviceBaseline::Unknown })
        };
        let by_class: Vec<_> =
            problem.device_classes.iter().map(|alike| alone(alike[0])).collect::<Result<_>>()?;
        Ok(problem.device_class_of.map(|&alike| by_class[alike]))
    }
}
