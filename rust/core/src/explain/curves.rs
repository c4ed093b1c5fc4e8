//! How each device's memory moves during a batch.

use crate::Result;
use crate::job::Job;
use crate::model::{DeviceId, PerDevice};
use crate::plan::Plan;
use crate::tables::sort_by_key;
use crate::units::Bytes;

impl Job<'_> {
    /// The most memory that each device holds in each of `bins` equal parts of the latency.
    pub fn memory_curves(self, plan: &Plan, bins: usize) -> Result<PerDevice<Vec<Bytes>>> {
        let problem = self.problem()?;
        let lifetimes = problem.lifetimes(&problem.placement(&plan.assignment, &plan.order));
        // Memory follows the order, in which a step is reached once all before it have started.
        let (mut now, scale) = (0.0, bins as f64 / plan.latency_ns.as_f64().max(1.0));
        let reached = plan.order.iter().map(|&node| {
            now = plan.start_ns[node].as_f64().max(now);
            ((now * scale) as usize).min(bins - 1)
        });
        let bin_of: Vec<usize> = reached.collect();
        let bin = |step: i64| bin_of.get(step as usize).copied().unwrap_or(bins - 1);
        let curve = |device: DeviceId| {
            let spans = lifetimes[device].iter().map(|lifetime| lifetime.span);
            let mut changes: Vec<_> =
                spans.flat_map(|s| [(s.stop, -1, s.nbytes), (s.start, 1, s.nbytes)]).collect();
            sort_by_key(&mut changes, |&(when, sign, _)| (when as u64) << 1 | u64::from(sign > 0));
            let mut curve = vec![Bytes::ZERO; bins];
            let (mut live, mut at) = (plan.usage[device].resident_bytes, 0);
            for (when, sign, bytes) in changes.into_iter().chain([(i64::MAX, 1, Bytes::ZERO)]) {
                curve[at..=bin(when)].iter_mut().for_each(|most| *most = live.max(*most));
                live.add_signed(sign, bytes);
                at = bin(when);
            }
            curve
        };
        Ok(self.cluster.ids().map(curve).collect())
    }
}
