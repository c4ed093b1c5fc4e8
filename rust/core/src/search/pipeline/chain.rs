//! The dynamic program: the best chain of cuts, for each cut and each state of the device line.
//!
//! A limit on any stage's time bounds the work that a stage can take and the work that may remain
//! after it. Cuts are sorted by work, so only a narrow window of them can follow each one.

use crate::model::{DeviceId, PerDevice};
use crate::units::{Bytes, Nanos};
use itertools::{EitherOrBoth, Itertools};
use rayon::prelude::*;

use super::cuts::{Cut, Cuts};
use super::lines::{Lines, Pricing, Step};
use crate::search::Search;
use crate::search::bounds::Speeds;
use crate::search::hypergraph::{Hypergraph, Vertex};

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    /// The greatest load of a stage.
    Period,
    /// The sum of the stages' times and what they receive.
    Latency,
    /// The volume that the stages receive, with each one's time within `cap`.
    Volume { cap: Nanos },
}

/// Whether the stage between two cuts fits a device, given its resident bytes, and the steps that
/// it took to tell.
pub type StageFits<'a> = dyn FnMut(usize, usize, DeviceId, Bytes) -> (bool, usize) + 'a;

pub struct Outcome {
    /// The best value, or the limit if nothing is below it.
    pub value: u64,
    /// The cut at which each stage ends, and its device.
    pub stages: Option<Vec<(usize, DeviceId)>>,
    /// False if the budget ran out.
    pub is_complete: bool,
    pub steps: usize,
}

pub struct Chain<'a> {
    pub search: &'a Search<'a>,
    pub graph: &'a Hypergraph<'a>,
    pub speeds: &'a Speeds<Vertex>,
    pub cuts: &'a Cuts,
    pub lines: &'a Lines,
    pub measure: Measure,
    pub room: &'a PerDevice<Bytes>,
}

/// The best way found to a cut and a state: its value, and its last stage.
#[derive(Clone, Copy)]
struct Entry {
    value: u64,
    from_cut: u32,
    from_state: u16,
    device: u16,
}

/// A state from which a stage can start, with the least work that the stage must reach.
struct Start {
    value: u64,
    step: Step,
    least_work: f64,
}

impl Chain<'_> {
    fn combine(&self, so_far: u64, stage: u64) -> u64 {
        if self.measure == Measure::Period { so_far.max(stage) } else { so_far + stage }
    }

    /// What the nets at a stage's ends add to its cost, and to its resident bytes.
    fn price(&self, from: &Cut, to: &Cut, pricing: &Pricing, device: DeviceId) -> (u64, Bytes) {
        let graph = self.graph;
        let (mut cost, mut resident) = (0, Bytes::ZERO);
        for ends in
            self.cuts.open(from).iter().merge_join_by(self.cuts.open(to), |a, b| a.net.cmp(&b.net))
        {
            let (id, has_source, stays_open) = match ends {
                EitherOrBoth::Both(before, after) if before.inside == after.inside => continue,
                EitherOrBoth::Both(before, after) => {
                    (after.net, after.has_source && !before.has_source, true)
                }
                EitherOrBoth::Left(before) => (before.net, !before.has_source, false),
                EitherOrBoth::Right(after) => (after.net, after.has_source, true),
            };
            let net = graph.nets.get(id);
            resident += if stays_open { net.resident } else { Bytes::ZERO };
            // A relaxation: the model sends a pinned input from just one of its devices.
            if graph.nets.is_anchored(id) && graph.demand.sets.contains(net.origin, device) {
                continue;
            }
            let is_sent = has_source && !graph.nets.is_anchored(id);
            let fastest = |links: &[usize]| {
                links.iter().map(|&link| graph.prices(id)[link].0).min().unwrap_or_default()
            };
            cost += match self.measure {
                Measure::Period if is_sent => fastest(&pricing.send),
                _ if is_sent => 0,
                Measure::Volume { .. } => net.volume,
                _ => fastest(&pricing.receive),
            };
        }
        let is_overlapped =
            self.measure == Measure::Period && graph.cluster.devices[device].overlaps_transfers;
        (if is_overlapped { 0 } else { cost }, resident)
    }

    /// The best chain whose value is below `limit`. Without `fits`, only resident bytes count.
    pub fn solve(&self, limit: u64, budget: usize, mut fits: Option<&mut StageFits>) -> Outcome {
        const MOST_ENTRIES: usize = 16_000_000;
        /// Less than this is done before another thread has woken.
        const STEPS_PER_THREAD: usize = 4_000;
        let Self { cuts, lines, speeds, .. } = *self;
        let (states, last) = (lines.unused.len(), cuts.len() - 1);
        let mut outcome =
            Outcome { value: limit, stages: None, is_complete: false, steps: cuts.len() * states };
        if outcome.steps > MOST_ENTRIES {
            return outcome;
        }
        let unreached = Entry { value: limit, from_cut: 0, from_state: 0, device: 0 };
        let mut table = vec![unreached; cuts.len() * states];
        table[0].value = 0;
        let speed_of = |unused: &Vec<usize>| {
            unused.iter().zip(&speeds.speed).map(|(&n, s)| n as f64 * s).sum()
        };
        let spare_speed: Vec<f64> = lines.unused.iter().map(speed_of).collect();
        let total_work = cuts.cuts[last].work;
        let margin = total_work * 1e-9;

        let (mut starts, mut stages) = (Vec::new(), Vec::new());
        for (at, from) in cuts.cuts[..last].iter().enumerate() {
            if outcome.steps > budget || self.search.control.is_stopped() {
                break;
            }
            outcome.is_complete = at + 1 == last;
            let longest =
                if let Measure::Volume { cap } = self.measure { cap } else { Nanos(outcome.value) };
            for (pricing, steps) in &lines.pricings {
                starts.clear();
                starts.extend(steps.iter().filter_map(|&step| {
                    let value = table[at * states + step.state].value;
                    let least_work =
                        || total_work - spare_speed[step.next] * longest.as_f64() - margin;
                    (value < outcome.value).then(|| Start { value, step, least_work: least_work() })
                }));
                let Some(least_work) = starts.iter().map(|start| start.least_work).reduce(f64::min)
                else {
                    continue;
                };
                let most_work = from.work + speeds.speed[pricing.class] * longest.as_f64() + margin;
                let first = cuts.cuts.partition_point(|cut| cut.work < least_work).max(at + 1);
                let end = cuts.cuts.partition_point(|cut| cut.work <= most_work);
                let device = starts[0].step.device;
                let improves = |table: &[Entry], start: &Start, to: usize, cost: u64| {
                    let value = self.combine(start.value, cost);
                    let is_better =
                        value < table[to * states + start.step.next].value.min(outcome.value);
                    (is_better && cuts.cuts[to].work >= start.least_work).then_some(value)
                };

                stages.clear();
                for (next, to) in cuts.cuts.iter().enumerate().take(end).skip(first) {
                    outcome.steps += 1;
                    if !cuts.is_within(from, to) {
                        continue;
                    }
                    let time = cuts.time(from, to, pricing.class).filter(|&time| time <= longest);
                    let Some(time) = time.filter(|_| to.bytes - from.bytes <= self.room[device])
                    else {
                        if cuts.is_nested { break } else { continue }
                    };
                    let time =
                        if matches!(self.measure, Measure::Volume { .. }) { 0 } else { time.0 };
                    outcome.steps += starts.len();
                    if starts.iter().any(|start| improves(&table, start, next, time).is_some()) {
                        outcome.steps += cuts.open(from).len() + cuts.open(to).len();
                        stages.push((next, time, to.bytes - from.bytes));
                    }
                }
                let per_thread = 1 + STEPS_PER_THREAD / (1 + cuts.open(from).len());
                stages.par_iter_mut().with_min_len(per_thread).for_each(
                    |(next, cost, resident)| {
                        let (transfers, shared) =
                            self.price(from, &cuts.cuts[*next], pricing, device);
                        (*cost, *resident) = (*cost + transfers, *resident + shared);
                    },
                );
                stages.retain(|&(next, cost, resident)| {
                    resident <= self.room[device]
                        && starts.iter().any(|start| improves(&table, start, next, cost).is_some())
                });
                if let Some(fits) = fits.as_mut() {
                    let mut fits = |&(next, _, resident): &(usize, u64, Bytes)| {
                        let (fits, steps) = fits(at, next, device, resident);
                        outcome.steps += steps;
                        fits
                    };
                    // A longer stage from the same start never needs less memory.
                    match cuts.is_nested {
                        true if stages.last().is_none_or(&mut fits) => {}
                        true => stages.truncate(stages.partition_point(fits)),
                        false => stages.retain(fits),
                    }
                }
                for (&(next, cost, _), start) in stages.iter().cartesian_product(&starts) {
                    if let Some(value) = improves(&table, start, next, cost) {
                        let (from_cut, from_state, device) =
                            (at as u32, start.step.state as u16, start.step.device.0 as u16);
                        table[next * states + start.step.next] =
                            Entry { value, from_cut, from_state, device };
                    }
                }
                let reached =
                    starts.iter().map(|start| table[last * states + start.step.next].value);
                outcome.value = reached.fold(outcome.value, u64::min);
            }
        }
        if outcome.value < limit {
            outcome.stages = Some(trace_back(&table, states, last));
        }
        outcome
    }
}

fn trace_back(table: &[Entry], states: usize, last: usize) -> Vec<(usize, DeviceId)> {
    let state = table[last * states..].iter().position_min_by_key(|entry| entry.value).unwrap_or(0);
    let (mut stages, mut at) = (Vec::new(), (last, state));
    while at.0 != 0 {
        let entry = table[at.0 * states + at.1];
        stages.push((at.0, DeviceId(entry.device.into())));
        at = (entry.from_cut as usize, entry.from_state.into());
    }
    stages.reverse();
    stages
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Control;
    use crate::model::Placement;
    use crate::plan::Objective;
    use crate::search::Budget;
    use crate::search::pipeline::Supernodes;
    use crate::testing::for_cases;

    #[test]
    fn a_chain_has_its_simulated_period_unless_its_prices_are_relaxed() {
        let (control, mut exact) = (Control::default(), 0);
        for_cases(500, 12, |_, problem, _| {
            let Ok(supernodes) = Supernodes::new(problem) else { return };
            let (search, graph) =
                (&Search::new(problem, &control, Budget::USUAL), &supernodes.graph);
            let speeds = &Speeds::new(problem, &graph.demand);
            let cuts = &Cuts::all(search, &supernodes, speeds, 100_000).unwrap();
            let (lines, room) = (&Lines::any_order(search, graph).unwrap(), &problem.capacity);
            let chain =
                Chain { search, graph, speeds, cuts, lines, measure: Measure::Period, room };
            let outcome = chain.solve(u64::MAX, usize::MAX, None);
            let Some(stages) = outcome.stages else { return };
            let devices = supernodes.assign(cuts.stage_of(&stages), &stages);
            let period =
                problem.value(Objective::Throughput, &Placement::in_canonical_order(devices));
            let has_pinned_input = problem.has_pinned_input();
            if problem.cluster.links.len() > 1 || has_pinned_input {
                assert!(outcome.value <= period);
            } else {
                assert_eq!(outcome.value, period);
                exact += 1;
            }
        });
        assert!(exact > 100);
    }
}
