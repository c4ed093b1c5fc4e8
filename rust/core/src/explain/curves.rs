//! How each device's memory moves during a batch.

use crate::Result;
use crate::job::Job;
use crate::model::{Ledger, PerDevice};
use crate::plan::{Plan, Usage};
use crate::units::{Bytes, Nanos};

impl Job<'_> {
    /// The most memory that each device holds in each of `bins` equal parts of the latency.
    pub fn memory_curves(self, plan: &Plan, bins: usize) -> Result<PerDevice<Vec<Bytes>>> {
        let (problem, placement) = self.placed(plan)?;
        let scale = bins as f64 / plan.figures.latency_ns.as_f64().max(1.0);
        let bin = |time: Nanos| ((time.as_f64() * scale) as usize).min(bins - 1);
        let curve = |(mut ledger, usage): (Ledger, &Usage)| {
            let (mut curve, mut live, mut at) = (vec![Bytes::ZERO; bins], usage.resident_bytes, 0);
            let changes = ledger.timeline().iter().map(|change| (bin(change.time), change.bytes));
            for (next, bytes) in changes.chain([(bins - 1, 0)]) {
                curve[at..=next].iter_mut().for_each(|most| *most = live.max(*most));
                (live.0, at) = (live.0.wrapping_add_signed(bytes), next);
            }
            curve
        };
        let ledgers = problem.ledgers(&placement);
        let own = self.cluster.ids().map(|id| ledgers[problem.groups.role(id).original].clone());
        Ok(own.zip(&plan.figures.usage).map(curve).collect())
    }
}
