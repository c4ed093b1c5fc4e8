//! Lower bounds that need no search. Each relaxes the problem, so no placement can beat it.

use crate::model::{Demand, DeviceId, PerTask, Problem, TaskId};
use crate::search::budgets;
use crate::tables::{Key, Table};
use crate::units::{Nanos, gcd};
use itertools::Itertools;

use super::hypergraph::{Hypergraph, Vertex};
use super::mincut::Network;
use super::partition::bound;
use crate::plan::Objective;
use crate::search::Search;

/// Rounds up, after a margin for the error that sums of floats carry.
pub fn round_bound(bound: f64) -> Nanos {
    Nanos((bound * (1.0 - 1e-9)).ceil() as u64)
}

/// A common currency for work on unequal devices.
///
/// Give each device any speed, and let an item's *work* be the least of speed × time over the
/// devices it may use. Then no device does more than speed × load of work. That is weak duality
/// for scheduling on unrelated machines: all speeds are valid, and good ones make it tight.
pub struct Speeds<K> {
    /// Per class of device.
    pub speed: Vec<f64>,
    pub total_speed: f64,
    pub work: Table<K, f64>,
}

impl<K: Key> Speeds<K> {
    pub fn new(problem: &Problem, demand: &Demand<K>) -> Self {
        let alike = &problem.device_classes;
        let initial = relative_speeds(problem, demand).into_iter().map(|speed| speed.max(1e-12));
        let mut speed: Vec<f64> = initial.collect();
        let rounds = if alike.len() == 1 {
            1
        } else {
            (budgets::SPEED_TUNING / (demand.count() * alike.len())).clamp(1, 40)
        };
        let mut best = Self { speed: Vec::new(), total_speed: 1.0, work: vec![-1.0].into() };
        for round in 0..rounds {
            let mut loads = vec![0.0; alike.len()];
            let work = demand.items().map(|item| {
                let usable = (0..alike.len()).filter(|&i| demand.allows(item, alike[i][0]));
                let offers =
                    usable.map(|i| (speed[i] * demand.time(item, alike[i][0]).as_f64(), i));
                let (work, cheapest) =
                    offers.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
                loads[cheapest] += work / speed[cheapest] / alike[cheapest].len() as f64;
                work
            });
            let work = work.collect();
            let total_speed =
                speed.iter().zip(alike).map(|(speed, alike)| speed * alike.len() as f64).sum();
            let tried = Self { speed: speed.clone(), total_speed, work };
            // Work on overloaded devices gets dearer, in steps that shrink.
            let (level, step) = (tried.level(), 0.5 * 0.87f64.powi(round as i32));
            for (speed, load) in speed.iter_mut().zip(loads) {
                *speed *= if load > level { 1.0 + step } else { 1.0 / (1.0 + step) };
            }
            if level > best.level() {
                best = tried;
            }
        }
        best
    }

    /// The load of every device if work could be divided at will.
    pub fn level(&self) -> f64 {
        self.work.iter().sum::<f64>() / self.total_speed
    }
}

/// Per class of device, its speed on the items that it may run, where 1 is the fastest device for each.
pub fn relative_speeds(problem: &Problem, demand: &Demand<impl Key>) -> Vec<f64> {
    let mut sums: Vec<Option<(Nanos, Nanos)>> = vec![None; problem.device_classes.len()];
    for item in demand.items() {
        let least = demand.least_time(item);
        for (sum, alike) in sums.iter_mut().zip(&problem.device_classes) {
            if demand.allows(item, alike[0]) {
                let sum = sum.get_or_insert_default();
                *sum = (sum.0 + least, sum.1 + demand.time(item, alike[0]));
            }
        }
    }
    let speed = |sum| match sum {
        None => 0.0,
        Some((_, Nanos::ZERO)) => 1.0,
        Some((least, own)) => Nanos::as_f64(least) / own.as_f64(),
    };
    sums.into_iter().map(speed).collect()
}

/// Work by device speed, and the heaviest item. It bounds the period, and so the latency too.
pub fn work(problem: &Problem, demand: &Demand<impl Key>) -> Nanos {
    let heaviest = demand.items().map(|item| demand.least_time(item)).max().unwrap_or_default();
    round_bound(Speeds::new(problem, demand).level()).max(heaviest).max(by_count(problem, demand))
}

/// A device's time is a sum of its items' times, and so a multiple of their common divisor. And
/// some device has its share of their number.
fn by_count(problem: &Problem, demand: &Demand<impl Key>) -> Nanos {
    let devices = problem.cluster.len() as u64;
    let (mut divisor, mut total, mut count, mut least) = (0, 0, 0u64, u64::MAX);
    for item in demand.items() {
        let time = demand.least_time(item).0;
        (total, count) = (total + time, count + u64::from(time > 0));
        least = if time > 0 { least.min(time) } else { least };
    }
    for time in &demand.time {
        if divisor == 1 {
            break;
        }
        divisor = gcd(divisor, time.0);
    }
    let rounded = total.div_ceil(devices).next_multiple_of(divisor.max(1));
    Nanos(rounded.max(if count > 0 { count.div_ceil(devices) * least } else { 0 }))
}

/// The quick bounds for an objective, with no cap on load.
pub fn quick_bound(problem: &Problem, objective: Objective) -> u64 {
    let relaxed = match objective {
        Objective::Latency => latency(problem, &Tails::new(problem)).0,
        Objective::Throughput => work(problem, &Hypergraph::of_groups(problem).1.demand).0,
        Objective::MinTransfer => bound::volume(&Hypergraph::of_groups(problem).1, None),
    };
    under_runtime(problem, objective, relaxed)
}

/// What a bound under the rules of `dataflow` comes to under the problem's own runtime.
pub fn under_runtime(problem: &Problem, objective: Objective, bound: u64) -> u64 {
    let is_timed = objective != Objective::MinTransfer && bound != u64::MAX;
    if is_timed && objective == Objective::Latency && problem.has_cores() {
        return latency_on_cores(problem).0;
    }
    if problem.runtime.is_dataflow() || !is_timed {
        return bound;
    }
    let (cost_model, demand, tails) = (&problem.cost_model, &problem.demand, Tails::new(problem));
    let overhead =
        problem.cluster.ids().map(|device| cost_model.overhead(device)).min().unwrap_or_default();
    // No task starts before the host has issued it, and has run those of its own that come first.
    let (mut host, mut issuing, mut by_host) = (Nanos::ZERO, Nanos::ZERO, Nanos::ZERO);
    for task in problem.tasks().filter(|_| problem.runtime.is_eager) {
        let usable = || {
            problem.device_classes.iter().map(|alike| alike[0]).filter(|&d| demand.allows(task, d))
        };
        let issue = |device| cost_model.issue(demand.time(task, device), device);
        let own = |d| {
            if problem.cluster.devices[d].is_host() { demand.time(task, d) } else { Nanos::ZERO }
        };
        let least = usable().map(issue).min().unwrap_or_default();
        if !least.is_zero() {
            by_host = by_host.max(host + least + tails.least(task));
        }
        host += usable().map(|device| issue(device) + own(device)).min().unwrap_or_default();
        issuing += least;
    }
    let shortest = (latency(problem, &tails) + overhead).max(by_host);
    if objective == Objective::Latency {
        return shortest.0.max(bound + overhead.0);
    }
    // A device that only sends a pinned input has a load, but no stage.
    let load = bound + if problem.has_pinned_input() { 0 } else { overhead.0 };
    let load = load.max(issuing.0.div_ceil(problem.cluster.len() as u64));
    with_contention(problem, load).min(shortest.0)
}

/// The searches take a machine for one fast core, whose schedules bound nothing. This is the longest
/// chain, or the work less the nanosecond by which each task's share of a machine is rounded up.
fn latency_on_cores(problem: &Problem) -> Nanos {
    let mut finish = PerTask::<Nanos>::with_capacity(problem.len());
    for task in problem.tasks() {
        let usable = problem
            .device_classes
            .iter()
            .map(|alike| alike[0])
            .filter(|&d| problem.demand.allows(task, d));
        let start = problem.predecessors(task).map(|(before, _)| finish[before]).max();
        let least = usable.map(|device| problem.duration(task, device)).min();
        finish.push(start.unwrap_or_default() + least.unwrap_or_default());
    }
    let work = round_bound(Speeds::new(problem, &problem.demand).level());
    work.saturating_sub(Nanos(problem.len() as u64))
        .max(finish.iter().copied().max().unwrap_or_default())
}

/// Under `workers`, each producer of a task's operands runs on the task's device, or else what it
/// made passes that device's port. Both must be done before the task starts.
pub fn latency_by_ports(problem: &Problem, tails: &Tails) -> Nanos {
    let cluster = problem.cluster;
    // Between machines, a processor has a second way in.
    if !cluster.devices.iter().map(|device| device.machine).all_equal() || problem.has_cores() {
        return Nanos::ZERO;
    }
    let work = |flow| {
        let by_link = problem.prices(flow).iter().zip(&cluster.links);
        by_link.map(|(price, link)| price.saturating_sub(link.latency_ns)).min().unwrap_or_default()
    };
    let gathering = |task: TaskId| {
        let made =
            problem.predecessors(task).filter_map(|(before, flow)| Some((before, work(flow?))));
        let by_producer =
            made.coalesce(|a, b| if a.0 == b.0 { Ok((a.0, a.1 + b.1)) } else { Err((a, b)) });
        let mut ways = by_producer
            .map(|(own, sent)| (problem.demand.least_time(own).as_f64(), sent.as_f64()))
            .collect_vec();
        ways.retain(|&(local, sent)| local > 0.0 && sent > 0.0);
        ways.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
        // Those that are cheapest to keep stay, until the device is as busy as its port.
        let (mut computing, mut receiving) = (0.0, ways.iter().map(|way| way.1).sum::<f64>());
        for (local, sent) in ways {
            let share = ((receiving - computing) / (local + sent)).clamp(0.0, 1.0);
            (computing, receiving) = (computing + share * local, receiving - share * sent);
        }
        round_bound(computing) + tails.least(task)
    };
    problem
        .tasks()
        .filter(|&task| problem.reads[task].len() > 2)
        .map(gathering)
        .max()
        .unwrap_or_default()
}

/// The busiest core works beside all the work that is not its own, and so is slowed by that.
pub fn with_contention(problem: &Problem, greatest_load: u64) -> u64 {
    let share = problem.contention.iter().copied().fold(1.0, f64::min);
    if share == 0.0 {
        return greatest_load;
    }
    let work: Nanos = problem.tasks().map(|task| problem.demand.least_time(task)).sum();
    let others = work.0.saturating_sub(greatest_load) as f64;
    greatest_load + ((share * others) as u64).saturating_sub(1)
}

/// Per task and class of device, the least time from its start there to the end of the graph, if
/// devices were never busy. This is the optimistic cost table of PEFT (Arabnejad and Barbosa, 2014).
pub struct Tails {
    width: usize,
    table: Vec<Nanos>,
}

impl Tails {
    pub const NEVER: Nanos = Nanos::MAX;

    pub fn new(problem: &Problem) -> Self {
        let width = problem.device_classes.len();
        let mut table = vec![Nanos::ZERO; problem.len() * width];
        for task in problem.tasks().rev() {
            // Among equal devices, staying is never slower than going away.
            if width == 1 {
                let own = table[task.index()] + problem.demand.time(task, DeviceId(0));
                table[task.index()] = own;
                problem.predecessors(task).for_each(|(before, _)| {
                    table[before.index()] = table[before.index()].max(own);
                });
                continue;
            }
            let (earlier, own) = table.split_at_mut(task.index() * width);
            let own = &mut own[..width];
            for (tail, alike) in own.iter_mut().zip(&problem.device_classes) {
                let time = problem.demand.time(task, alike[0]);
                *tail =
                    if problem.demand.allows(task, alike[0]) { *tail + time } else { Self::NEVER };
            }
            let anywhere = own.iter().copied().min().unwrap_or_default();
            for (before, flow) in problem.predecessors(task) {
                let price = flow.and_then(|flow| problem.prices(flow).iter().copied().min());
                let away = anywhere + price.unwrap_or_default();
                for (tail, &staying) in earlier[before.index() * width..].iter_mut().zip(&*own) {
                    *tail = staying.min(away).max(*tail);
                }
            }
        }
        Self { width, table }
    }

    pub fn get(&self, task: TaskId, alike: usize) -> Nanos {
        self.table[task.index() * self.width + alike]
    }

    pub fn least(&self, task: TaskId) -> Nanos {
        (0..self.width).map(|alike| self.get(task, alike)).min().unwrap_or_default()
    }
}

/// The critical path with its unavoidable transfers, and work by device speed.
pub fn latency(problem: &Problem, tails: &Tails) -> Nanos {
    let path = problem.tasks().map(|task| tails.least(task)).max().unwrap_or_default();
    path.max(work(problem, &problem.demand))
}

/// Work that must start after some time, and work that must end some time before the finish.
pub fn latency_by_windows(problem: &Problem, tails: &Tails) -> Nanos {
    let (demand, speeds) = (&problem.demand, Speeds::new(problem, &problem.demand));
    let mut heads = Table::filled(problem.len(), Nanos::ZERO);
    for (before, after) in problem.edges() {
        heads[after] = heads[after].max(heads[before] + demand.least_time(before));
    }
    let mut rests = Table::filled(problem.len(), Nanos::ZERO);
    problem
        .edges()
        .for_each(|(before, after)| rests[before] = rests[before].max(tails.least(after)));

    let sweep = |(outer, inner): (&PerTask<Nanos>, &PerTask<Nanos>)| {
        let (mut work, mut margin) = (0.0, Nanos::MAX);
        let tasks = outer.ids().map(|task| (outer[task], task)).sorted_unstable().rev();
        let bounds = tasks.filter(|&(_, task)| speeds.work[task] > 0.0).map(|(edge, task)| {
            (work, margin) = (work + speeds.work[task], margin.min(inner[task]));
            edge + round_bound(work / speeds.total_speed) + margin
        });
        bounds.max().unwrap_or_default()
    };
    sweep((&heads, &rests)).max(sweep((&rests, &heads)))
}

/// The heaviest group with its unavoidable transfers.
///
/// The device that holds a vertex holds some set around it, and pays that set's time plus every
/// net that leaves it. The cheapest such set is a minimum cut.
pub fn heaviest_stage(search: &Search, graph: &Hypergraph, mut bound: Nanos) -> Nanos {
    let (demand, alike) = (&graph.demand, &search.problem.device_classes);
    let pays = |device: DeviceId| !graph.cluster.devices[device].overlaps_transfers;
    let alone = |vertex: Vertex, device: DeviceId| {
        let nets = graph.incident[vertex].iter().filter(|_| pays(device));
        demand.time(vertex, device) + nets.map(|&net| graph.least_price(net)).sum::<Nanos>()
    };
    let usable =
        |vertex| alike.iter().map(|alike| alike[0]).filter(move |&d| demand.allows(vertex, d));
    let ceiling = |vertex| (usable(vertex).map(|device| alone(vertex, device)).min(), vertex);
    let cuts = search.steps(budgets::STAGE_BOUND) / (graph.size() * alike.len());
    for (ceiling, vertex) in graph.vertices().map(ceiling).k_largest(cuts) {
        if ceiling <= Some(bound) || search.control.is_stopped() {
            break;
        }
        let on = |device: DeviceId| {
            if !pays(device) {
                return demand.time(vertex, device);
            }
            let mut network = Network::new(graph, |net| graph.least_price(net).0);
            network.pull_in(vertex, Network::FIRMLY);
            for other in graph.vertices() {
                let is_allowed = demand.allows(other, device);
                network.push_out(
                    other,
                    if is_allowed { demand.time(other, device).0 } else { Network::FIRMLY },
                );
            }
            Nanos(network.cut().0)
        };
        bound = bound.max(usable(vertex).map(on).min().unwrap_or_default());
    }
    bound
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Control;
    use crate::search::Budget;
    use crate::testing::{for_runs, random_placement};

    #[test]
    fn no_simulated_placement_is_below_a_bound() {
        for_runs(1500, 30, |_, problem, rng| {
            let (placement, control) = (random_placement(problem, rng), Control::default());
            let (search, graph) =
                (Search::new(problem, &control, Budget::USUAL), Hypergraph::of_groups(problem).1);
            let bounds = [
                (Objective::Latency, latency_by_windows(problem, &Tails::new(problem)).0),
                (Objective::Throughput, heaviest_stage(&search, &graph, Nanos::ZERO).0),
                (
                    Objective::Latency,
                    if problem.runtime.has_ports() {
                        latency_by_ports(problem, &Tails::new(problem)).0
                    } else {
                        0
                    },
                ),
                (Objective::MinTransfer, 0),
            ];
            for (objective, bound) in bounds {
                let bound =
                    under_runtime(problem, objective, bound).max(quick_bound(problem, objective));
                assert!(bound <= problem.value(objective, &placement), "{objective:?}");
            }
        });
    }
}
