//! Which devices to try as groups, and where a line of groups divides the order.

use std::cmp::Reverse;
use std::ops::Range;

use itertools::Itertools;

use crate::Result;
use crate::model::{DeviceId, Group, PerDevice, Portion, Problem};
use crate::search::groups::{are_evenly_linked, inner_links, kinds};
use crate::units::Nanos;

/// Up to this many devices, every subset is tried. No group is larger than the second.
const FEW: usize = 5;
const LARGEST: usize = 64;

/// The devices that the constraints let run everything.
pub fn usable(problem: &Problem) -> Vec<DeviceId> {
    let may_hold =
        |device| problem.inputs().all(|flow| problem.home_beside(flow, device) == device);
    let may_run = |device| problem.tasks().all(|task| problem.demand.allows(task, device));
    let by_class =
        problem.device_classes.iter().map(|alike| may_run(alike[0]) && may_hold(alike[0]));
    let by_class = by_class.collect_vec();
    problem.cluster.ids().filter(|&device| by_class[problem.device_class_of[device]]).collect()
}

/// How fast each device does the part of the graph's work that can be divided.
pub fn speeds(problem: &Problem) -> Result<PerDevice<f64>> {
    let speed = |alike: &Vec<DeviceId>| {
        let divisible = problem.tasks().map(|task| {
            let fixed =
                problem.cost_model.time_of(problem.node(task), alike[0], Portion::NOTHING)?;
            Ok(problem.demand.time(task, alike[0]).saturating_sub(fixed))
        });
        Ok(1.0 / divisible.sum::<Result<Nanos>>()?.as_f64().max(1.0))
    };
    let by_class: Vec<f64> = problem.device_classes.iter().map(speed).collect::<Result<_>>()?;
    Ok(problem.device_class_of.map(|&alike| by_class[alike]))
}

/// Groups that differ in their devices or their links, the smallest first. In a large cluster they
/// are a device of each kind with its nearest neighbours, and with the fastest ones.
fn groups(problem: &Problem, usable: &[DeviceId], speeds: &PerDevice<f64>) -> Vec<Vec<DeviceId>> {
    let cluster = problem.cluster;
    let link = |a, b| cluster.links[cluster.link(a, b)];
    let kind = |&d: &DeviceId| (problem.demand.class_of[d], problem.capacity[d]);
    let mut groups = Vec::new();
    if usable.len() <= FEW {
        groups.extend(usable.iter().copied().powerset().filter(|group| group.len() > 1));
    }
    let firsts = usable.iter().unique_by(|d| kind(d)).filter(|_| usable.len() > FEW);
    for (&first, by_link) in firsts.take(FEW).cartesian_product([true, false]) {
        // Positive floats are in the order of their bits.
        let rate = |d| if by_link { link(first, d).bytes_per_second.to_bits() } else { 0 };
        let others = usable.iter().copied().filter(|&other| other != first);
        let others = others.sorted_by_key(|&d| Reverse((rate(d), speeds[d].to_bits())));
        let line = [first].into_iter().chain(others).take(LARGEST).collect_vec();
        let machine = problem.device_classes[problem.device_class_of[first]].len().max(4);
        let is_whole =
            |size: usize| size == line.len() || (size <= 32 && size.is_multiple_of(machine));
        let is_tried = |&size: &usize| size <= 8 || size.is_power_of_two() || is_whole(size);
        let sizes = (2..=line.len()).filter(is_tried);
        groups.extend(sizes.map(|size| line[..size].iter().copied().sorted().collect_vec()));
    }
    let signature = |group: &Vec<DeviceId>| {
        let links = group.iter().tuple_combinations().map(|(&a, &b)| link(a, b));
        let links = links.map(|l| (l.latency_ns, l.bytes_per_second.to_bits(), l.bus.is_some()));
        (group.iter().map(kind).sorted().collect_vec(), links.sorted().collect_vec())
    };
    groups.into_iter().unique_by(signature).sorted_by_key(Vec::len).collect()
}

/// The lines to try: each of the [`groups`] alone, and the devices cut into equal groups. Each kind
/// of device is also cut apart from the rest, so that adding another kind never makes a plan worse.
pub fn lines(problem: &Problem, usable: &[DeviceId], speeds: &PerDevice<f64>) -> Vec<Vec<Group>> {
    let pools = [usable.to_vec()].into_iter().chain(kinds(problem, usable.iter().copied()));
    let alone = groups(problem, usable, speeds).into_iter().map(|group| vec![group]);
    let lines = alone.chain(pools.flat_map(|pool| equal_groups(problem, &pool))).unique();
    lines.map(|line| line.into_iter().map(|ranks| Group::new(vec![ranks])).collect()).collect()
}

/// For each usual size, the devices as two or more groups of that size. Devices are listed machine
/// by machine, and those of one machine are of one class.
fn equal_groups(problem: &Problem, devices: &[DeviceId]) -> Vec<Vec<Vec<DeviceId>>> {
    let sizes = [2, 4, 8, 16].into_iter().chain(problem.device_classes.iter().map(Vec::len));
    let sizes = sizes.filter(|&size| size > 1 && size <= LARGEST.min(devices.len() / 2));
    let line = |size| devices.chunks_exact(size).map(Vec::from).collect();
    sizes.sorted().dedup().map(line).collect()
}

/// Lines whose groups have replicas: equal groups of one kind of device, in one stage, in two, and
/// so on by doubling.
pub fn replicated(problem: &Problem, usable: &[DeviceId]) -> Vec<Vec<Group>> {
    let mut lines = Vec::new();
    let kinds = kinds(problem, usable.iter().copied());
    for groups in kinds.iter().flat_map(|alike| equal_groups(problem, alike)) {
        let by_links = groups.into_iter().into_group_map_by(|ranks| inner_links(problem, ranks));
        for equal in by_links.into_values().sorted() {
            let stages = (0..).map(|power| 1 << power).take_while(|count| 2 * count <= equal.len());
            lines.extend(stages.map(|count| {
                let replicas = equal.chunks_exact(equal.len() / count).take(count);
                replicas.map(|own| Group::new(own.to_vec())).collect_vec()
            }));
        }
    }
    lines.retain(|line| are_evenly_linked(problem, line));
    lines
}

/// Divides the order so that each group's part of the weights is near its part of the `means`, at
/// steps where few bytes cross. `None` if the order cannot be cut there.
pub fn ranges(
    problem: &Problem,
    crossing: &[Option<i128>],
    means: &[f64],
) -> Option<Vec<Range<usize>>> {
    /// How far from its part a group may be, for the sake of a narrower cut.
    const LEEWAY: f64 = 0.04;
    let amounts = problem.tasks().map(|t| problem.demand.bytes[t].as_f64() + 1.0).collect_vec();
    let total: f64 = amounts.iter().sum();
    let before = amounts.iter().scan(0.0, |sum, own| Some(std::mem::replace(sum, *sum + own)));
    let (before, all_means) = (before.collect_vec(), means.iter().sum::<f64>());
    let (mut starts, mut target) = (vec![0], 0.0);
    for mean in &means[..means.len() - 1] {
        let part = total * mean / all_means;
        target += part;
        let rank = |&step: &usize| {
            let off = (before[step] - target).abs();
            let is_near = off <= LEEWAY * part;
            (!is_near, if is_near { crossing[step] } else { None }, off.to_bits(), crossing[step])
        };
        let steps = (starts.last()? + 1..problem.len()).filter(|&step| crossing[step].is_some());
        starts.push(steps.min_by_key(rank)?);
    }
    Some(starts.into_iter().chain([problem.len()]).tuple_windows().map(|(a, b)| a..b).collect())
}

/// The bytes that cross a cut just before each step. `None` where it would part what must stay
/// together: the nodes of a constraint, or those of a state or of a view of a weight.
pub fn crossing(problem: &Problem) -> Vec<Option<i128>> {
    let (graph, mut changes) = (problem.graph, vec![(0, 0); problem.len() + 1]);
    let mut spans = vec![None; graph.num_tensors()];
    for (step, &node) in graph.order().iter().enumerate() {
        for tensor in graph.tensors_of(node) {
            spans[tensor.index()].get_or_insert((step, step)).1 = step;
        }
    }
    for &(state, result) in &graph.execution().writes {
        if let Some((step, _)) = spans[result.index()] {
            let (first, last) = spans[state.index()].unwrap_or((step, step));
            spans[state.index()] = Some((first.min(step), last.max(step)));
        }
    }
    let mut add = |(first, last): (usize, usize), bytes: i128, bars: i32| {
        changes[first + 1] = (changes[first + 1].0 + bytes, changes[first + 1].1 + bars);
        changes[last + 1] = (changes[last + 1].0 - bytes, changes[last + 1].1 - bars);
    };
    for (tensor, span) in graph.tensors().zip(spans) {
        match span.filter(|_| graph.is_state(tensor) || graph.producer(tensor).is_some()) {
            Some(span) if graph.is_stored(tensor) => add(span, 0, 1),
            Some(span) => add(span, problem.cost_model.bytes(tensor).0.into(), 0),
            None => {}
        }
    }
    problem.tasks().for_each(|task| add((problem.leader[task].index(), task.index()), 0, 1));
    let levels = changes.iter().scan((0, 0), |level, (bytes, bars)| {
        *level = (level.0 + bytes, level.1 + bars);
        Some((level.1 == 0).then_some(level.0))
    });
    levels.collect()
}
