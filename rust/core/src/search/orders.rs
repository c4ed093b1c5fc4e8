//! Topological orders of the tasks. Different ones suit different cuts and different memory.

use crate::model::{Problem, TaskId};
use crate::tables::Lists;
use itertools::Itertools;

use crate::graph::{depths, on_demand};

/// The canonical order first, then the others that differ from it.
pub fn candidates(problem: &Problem) -> Vec<Vec<TaskId>> {
    if problem.is_in_program_order() {
        return vec![problem.tasks().collect()];
    }
    let (earlier, tasks) =
        (problem.graph.earlier(), |order: &[u32]| order.iter().copied().map(TaskId).collect());
    let depth = depths(earlier);
    let levels = depth.iter().max().map_or(0, |&deepest| deepest as usize + 1);
    let by_level = Lists::group(levels, depth.into_iter().zip(0u32..));
    let orders = [problem.tasks().collect(), tasks(&on_demand(earlier)), tasks(by_level.items())];
    orders.into_iter().unique().collect()
}
