//! Each strategy's own search.

use super::{Best, Strategy, latency, partition, throughput, workers};
use crate::Result;

/// Runs the strategy's own search. Returns how many tasks a pipeline's groups absorbed.
pub fn explore(best: &mut Best, strategy: &Strategy) -> Result<usize> {
    match *strategy {
        Strategy::Throughput { contiguous: true } => return throughput::contiguous(best),
        Strategy::Throughput { .. } => throughput::free(best)?,
        Strategy::MinTransfer { imbalance } => partition::search(best, imbalance)?,
        _ if best.search.problem.runtime.has_ports() => workers::search(best)?,
        _ => latency::search(best)?,
    }
    Ok(0)
}
