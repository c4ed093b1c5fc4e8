//! Why there is no plan: whether that is proved, and how near the search came.

use itertools::Itertools;

use crate::graph::TensorId;
use crate::model::{DeviceId, MemoryPolicy, Placement, Problem, weight_holders};
use crate::search::{self, Failure, Obstacle, Search, Strategy};
use crate::tables::Table;
use crate::units::Bytes;
use crate::{Error, Stop, error};

/// The error for a search that found nothing.
pub fn misfit(mut failure: Failure, strategy: &Strategy) -> Error {
    if let Some(most) =
        failure.best.search.problem.max_stages.filter(|_| failure.obstacle.is_none())
    {
        return too_few_stages(&failure, strategy, most);
    }
    if let Some(error) = too_balanced(&failure) {
        return error;
    }
    let (problem, stop) = (failure.best.search.problem, failure.best.stop());
    let what = match (failure.contiguous, failure.best.load_cap) {
        (true, _) => "pipeline",
        (_, Some(_)) => "balanced plan",
        _ => "plan",
    };
    let verdict = match failure.obstacle {
        Some(obstacle) => format!("No plan can fit: {}.", describe(problem, obstacle)),
        None if failure.by_rule => {
            "This strategy's plan does not fit; the latency strategy may find one.".into()
        }
        None if stop == Stop::Proved => format!("No {what} fits, and that is proved."),
        None => {
            format!("No {what} that fits was found. That is not proved: more effort may find one.")
        }
    };
    match failure.nearest_miss() {
        Some(nearest) => error!(DoesNotFit(stop), "{verdict}\n{}", overflow(problem, &nearest)),
        None if failure.contiguous => error!(
            Placement,
            "No pipeline {}: each device must be one stage, and the constraints send data back to \
             a device that it has left. Drop a constraint, or turn contiguity off.",
            if stop == Stop::Proved { "exists" } else { "was found, though that is not proved" }
        ),
        None => error!(DoesNotFit(stop), "{verdict} Allow more imbalance, or add memory."),
    }
}

/// Searches again with no cap on a device's time, to say what imbalance would do.
fn too_balanced(failure: &Failure) -> Option<Error> {
    let (search, cap) = (failure.best.search, failure.best.load_cap?);
    let (placement, _) =
        search::run(search, &Strategy::MinTransfer { imbalance: None }).ok()?.ok()?;
    let busiest = search.problem.busy(&placement.devices).iter().copied().max()?;
    let enough = (100.0 * (busiest.as_f64() / search::fair_share(search.problem) - 1.0)).ceil();
    let stop = failure.best.stop();
    Some(error!(
        DoesNotFit(stop),
        "No plan {} in memory and gives no device more than {cap} of work. A less even one \
         does fit: allow imbalance={}, or None for no limit.",
        if stop == Stop::Proved { "fits" } else { "was found that fits" },
        enough / 100.0
    ))
}

/// Searches again with more stages, to say how many would do.
fn too_few_stages(failure: &Failure, strategy: &Strategy, most: usize) -> Error {
    let (search, problem) = (failure.best.search, failure.best.search.problem);
    let mut relaxed = problem.clone();
    relaxed.max_stages = None;
    let unlimited = Search::new(&relaxed, search.control, search.budget);
    let (mut too_few, mut enough) = match search::run(&unlimited, strategy) {
        Ok(Ok((placement, _))) => (most, problem.cut(&placement).1.len()),
        Ok(Err(failure)) => return misfit(*failure, strategy),
        Err(error) => return error,
    };
    while too_few + 1 < enough {
        // The least is usually near what was asked for.
        let middle = too_few.midpoint(enough).min(2 * too_few);
        relaxed.max_stages = Some(middle);
        match search::run(&Search::new(&relaxed, search.control, search.budget), strategy) {
            Ok(Ok(_)) => enough = middle,
            _ => too_few = middle,
        }
    }
    let (stop, plural) = (failure.best.stop(), if most == 1 { "" } else { "s" });
    error!(
        DoesNotFit(stop),
        "No plan of at most {most} stage{plural} {} the constraints and fits in memory. There is \
         one with max_stages={enough}.",
        if stop == Stop::Proved { "keeps" } else { "was found that keeps" }
    )
}

fn describe(problem: &Problem, obstacle: Obstacle) -> String {
    match obstacle {
        Obstacle::Weights { needed, capacity } => {
            format!("the weights take {needed}, and the devices have {capacity} in all")
        }
        Obstacle::Task { task, has_group, needed, capacity } => {
            let name = problem.graph.node_name(problem.node(task));
            let who = if has_group { "with its group" } else { "alone" };
            format!(
                "'{name}' {who} needs {needed}, and no device it may use has more than {capacity}"
            )
        }
    }
}

/// The tensors in the device's buffers when they first take the most.
fn live_at_peak(
    problem: &Problem,
    placement: &Placement,
    device: DeviceId,
) -> Vec<(Bytes, TensorId)> {
    let used_after = |live: &mut Table<_, _>, used: &mut Bytes, action: crate::model::Action| {
        for buffer in action.makes {
            let bytes = if buffer.device == device { buffer.bytes } else { Bytes::ZERO };
            live.put(buffer.id, (bytes, buffer.tensor));
            *used += bytes;
        }
        let during = *used;
        action.frees.iter().for_each(|&buffer| *used -= live[buffer].0);
        during
    };
    let (mut live, mut used, mut peak) = (Table::default(), Bytes::ZERO, Bytes::ZERO);
    problem.follow(placement, &MemoryPolicy::default(), |action, _| {
        peak = peak.max(used_after(&mut live, &mut used, action))
    });
    (live, used) = (Table::default(), Bytes::ZERO);
    let mut until_peak = |action: crate::model::Action, _| {
        if used_after(&mut live, &mut used, action) == peak {
            return Err(());
        }
        action.frees.iter().for_each(|&buffer| live[buffer].0 = Bytes::ZERO);
        Ok(())
    };
    _ = problem.lower(placement, None, |block| block.try_for_each(&mut until_peak));
    live.to_vec()
}

/// Which device overflows most, by how much, and what fills it.
fn overflow(problem: &Problem, placement: &Placement) -> String {
    const MOST_HOLDERS: usize = 5;
    let (graph, footprints) = (problem.graph, problem.needs(placement));
    let excess =
        |&device: &DeviceId| footprints[device].peak().saturating_sub(problem.capacity[device]);
    let device = problem.cluster.ids().rev().max_by_key(excess).unwrap_or_default();
    let is_here = |&node: &_| placement.devices[problem.task_of[node]] == device;

    let weights = weight_holders(graph).into_iter().filter(|(_, node)| is_here(node));
    let weights = weights.map(|(weight, _)| (graph.known_bytes(weight), weight)).dedup();
    let tensors = weights.chain(live_at_peak(problem, placement, device));
    let nodes = graph.nodes().filter(is_here);
    let holders = (tensors.map(|(bytes, tensor)| (bytes, graph.tensor_name(tensor))))
        .chain(nodes.map(|node| (graph.resident_bytes(node), graph.node_name(node))))
        .filter(|(bytes, _)| !bytes.is_zero())
        .k_smallest_by_key(MOST_HOLDERS, |(bytes, name)| (std::cmp::Reverse(*bytes), name.clone()))
        .map(|(bytes, name)| format!("\n  {bytes:>11}  {name}"));
    format!(
        "In the nearest plan, {} needs {} ({} resident, {} of activations) but has {}: over by {} \
         bytes. Its largest holders:{}\nAdd devices or memory, or use a smaller batch.",
        problem.cluster.devices[device],
        footprints[device].peak(),
        footprints[device].resident,
        footprints[device].activations,
        problem.capacity[device],
        excess(&device).0,
        holders.format("")
    )
}
