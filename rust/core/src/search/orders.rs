//! Topological orders of the tasks. Different ones suit different cuts and different memory.

use crate::graph::on_demand;
use crate::model::{PerTask, Problem, TaskId};
use crate::tables::Lists;

/// The canonical order first, then the others that differ from it.
pub fn candidates(problem: &Problem) -> Vec<Vec<TaskId>> {
    if problem.is_in_program_order() {
        return vec![problem.tasks().collect()];
    }
    let on_demand = on_demand(&problem.graph.earlier()).into_iter().map(TaskId).collect();
    let mut orders = vec![problem.tasks().collect()];
    for order in [on_demand, by_level(problem)] {
        orders.extend((!orders.contains(&order)).then_some(order));
    }
    orders
}

/// The most edges on a path to each task.
pub fn levels(problem: &Problem) -> PerTask<u32> {
    let mut level = PerTask::<u32>::with_capacity(problem.len());
    for task in problem.tasks() {
        level.push(
            problem.predecessors(task).map(|(before, _)| level[before] + 1).max().unwrap_or(0),
        );
    }
    level
}

pub fn by_level(problem: &Problem) -> Vec<TaskId> {
    let level = levels(problem);
    let levels = level.iter().max().map_or(0, |&deepest| deepest as usize + 1);
    Lists::group(levels, level.iter().copied().zip(problem.tasks())).items().to_vec()
}
