//! An estimate of one stage's memory, without the rest of the pipeline.
//!
//! Given the order, a device's memory depends only on which tasks it has. Measuring those costs
//! O(m log m) for the m flows that they touch, where a simulation would take the whole graph.

use crate::model::{
    DeviceId, Flow, FlowId, PerFlow, PerTask, Problem, Residency, TaskId, batches_in_flight,
};
use crate::tables::{Table, inverse, sort_by_key};
use crate::units::Bytes;

const END: u32 = u32::MAX;

pub struct Occupancy<'a> {
    problem: &'a Problem<'a>,
    step: PerTask<u32>,
    /// The last step at which each flow's original is needed.
    last_use: PerFlow<u32>,
    /// Scratch: the last step at which the stage needs each flow.
    needed: PerFlow<Option<u32>>,
}

impl<'a> Occupancy<'a> {
    pub fn new(problem: &'a Problem, order: &[TaskId]) -> Self {
        let step = inverse(order);
        let made =
            |(id, flow): (FlowId, &Flow)| if problem.is_kept[id] { END } else { step[flow.source] };
        let mut last_use: PerFlow<u32> = problem.flows.entries().map(made).collect();
        for task in problem.tasks() {
            for &flow in problem.reads[task].iter().chain(&problem.shape_reads[task]) {
                last_use[flow] = last_use[flow].max(step[task]);
            }
        }
        Self { problem, step, needed: Table::filled(last_use.len(), None), last_use }
    }

    /// The memory of a device that runs `tasks`, which are in ascending order.
    pub fn stage(&mut self, tasks: &[TaskId], is_home: impl Fn(FlowId) -> bool) -> Bytes {
        let Self { problem, step, last_use, needed } = self;
        let is_here = |task: &TaskId| tasks.binary_search(task).is_ok();
        let is_own = |flow: FlowId| match problem.is_input(flow) {
            true => is_home(flow),
            false => is_here(&problem.flows[flow].source),
        };
        // Other runtimes hold what crosses a cut until the stage ends.
        let crosses = |flow: FlowId| {
            let stays = is_own(flow) && problem.readers[flow].iter().all(is_here);
            !stays && !problem.runtime.is_dataflow()
        };
        let mut touched = Vec::new();
        let mut need = |needed: &mut PerFlow<Option<u32>>, flow: FlowId, until: u32| {
            touched.extend(needed[flow].is_none().then_some(flow));
            needed[flow] = needed[flow].max(Some(if crosses(flow) { END } else { until }));
        };
        for &task in tasks.iter().rev() {
            for flow in problem.makes(task) {
                need(needed, flow, last_use[flow]);
                // A view made here has no bytes; it keeps its base alive instead.
                if let Some(base) = problem.base[flow] {
                    let until = needed[flow].take().unwrap_or(0);
                    need(needed, base, until);
                }
            }
            problem.reads[task].iter().for_each(|&flow| need(needed, flow, step[task]));
        }
        problem.inputs().filter(|&input| is_home(input)).for_each(|input| need(needed, input, END));
        let held: Vec<_> =
            touched.into_iter().filter_map(|flow| Some((flow, needed[flow].take()?))).collect();
        let spans = held.into_iter().map(|(id, last)| {
            let flow = &self.problem.flows[id];
            (
                self.first_step(id),
                last,
                if is_own(id) { self.problem.bytes_at_home(id) } else { flow.bytes },
            )
        });
        let resident = Residency::new(self.problem).with(tasks, DeviceId(0));
        resident + self.peak(spans, tasks.iter().copied())
    }

    /// Activations that no device exceeds under this order, whatever tasks it has.
    pub fn ceiling(&self) -> Bytes {
        let mut last = self.last_use.clone();
        if !self.problem.runtime.is_dataflow() {
            last.fill(END);
        }
        for id in self.problem.flows.ids().rev() {
            self.problem.base[id]
                .into_iter()
                .for_each(|base| last[base] = last[base].max(last[id]));
        }
        let span = |(id, &last)| (self.first_step(id), last, self.problem.flows[id].bytes);
        self.peak(last.entries().map(span), self.problem.tasks())
    }

    fn first_step(&self, flow: FlowId) -> u32 {
        if self.problem.is_input(flow) { 0 } else { self.step[self.problem.flows[flow].source] }
    }

    /// The most bytes live at once, of these spans of steps and of what these tasks hold.
    fn peak(
        &self,
        spans: impl Iterator<Item = (u32, u32, Bytes)>,
        tasks: impl Iterator<Item = TaskId>,
    ) -> Bytes {
        let Self { problem, step, .. } = self;
        let holds = tasks.flat_map(|task| {
            let span = move |&(bytes, until): &(_, Option<_>)| {
                (step[task], until.map_or(END, |t| step[t]), bytes)
            };
            problem.holds[task].iter().map(span)
        });
        let (mut births, mut deaths) = (Vec::new(), Vec::new());
        for (first, last, bytes) in spans.chain(holds).filter(|span| !span.2.is_zero()) {
            births.push((first, bytes));
            deaths.push((last, bytes));
        }
        sort_by_key(&mut births, |&(step, _)| step);
        sort_by_key(&mut deaths, |&(step, _)| step);
        let mut deaths = deaths.into_iter().peekable();
        let (mut live, mut peak) = (Bytes::ZERO, Bytes::ZERO);
        for (step, bytes) in births {
            while let Some((_, freed)) = deaths.next_if(|&(last, _)| last < step) {
                live -= freed;
            }
            live += bytes;
            peak = peak.max(live);
        }
        let batches = if problem.runtime.runs_stages() {
            batches_in_flight(problem.cluster.len())
        } else {
            1
        };
        peak + deaths.filter(|&(last, _)| last == END).map(|(_, bytes)| bytes).sum::<Bytes>()
            * (batches - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{for_cases, random_placement};

    #[test]
    fn a_stage_measured_alone_has_its_simulated_peak() {
        for_cases(500, 30, |_, problem, rng| {
            let placement = random_placement(problem, rng);
            let mut occupancy = Occupancy::new(problem, &placement.order);
            for (device, footprint) in problem.needs(&placement).entries() {
                let tasks = problem.tasks().filter(|&task| placement.devices[task] == device);
                let is_home = |input| problem.home(input, &placement.devices) == device;
                assert_eq!(occupancy.stage(&Vec::from_iter(tasks), is_home), footprint.peak());
                assert!(footprint.activations <= occupancy.ceiling());
            }
        });
    }
}
