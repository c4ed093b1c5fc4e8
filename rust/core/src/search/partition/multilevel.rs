//! Multilevel runs, and a tournament among them.
//!
//! A run coarsens the graph, partitions the coarsest, and refines on the way back. Two partitions
//! are *combined* by a run whose clusters cross the borders of neither, starting from the better
//! (Sanders and Schulz, 2012). It can then take the best of each, region by region.

use std::cmp::Ordering;

use rand::RngExt;
use rayon::prelude::*;

use super::bisect::bisect;
use super::coarsen::{self, Level};
use super::communities::communities;
use super::parts::Parts;
use super::refine::refine;
use crate::model::DeviceId;
use crate::search::hypergraph::{Hypergraph, PerVertex, Vertex};
use crate::search::placed::Limits;
use crate::search::{Rng, Search, budgets};
use crate::tables::{Table, sorted_by_key};

/// When this many runs agree on the best score, more are unlikely to beat it.
const ALIKE: usize = 4;
/// The rounds of small searches on each level. Nearly all of their gain comes in these.
const LOCAL_ROUNDS: usize = 3;

#[derive(Clone, Default)]
pub struct Partition {
    /// The excess over the limits, and the volume.
    pub score: (f64, u64),
    pub devices: PerVertex<DeviceId>,
    /// What its last run took.
    pub steps: usize,
}

impl From<Parts<'_>> for Partition {
    fn from(parts: Parts) -> Self {
        Self { score: parts.score(), steps: parts.steps, devices: parts.devices }
    }
}

pub fn by_score(a: &Partition, b: &Partition) -> Ordering {
    a.score.0.total_cmp(&b.score.0).then(a.score.1.cmp(&b.score.1))
}

#[derive(Clone, Copy)]
pub struct Multilevel<'a> {
    pub search: &'a Search<'a>,
    pub graph: &'a Hypergraph<'a>,
    pub limits: Limits<'a>,
}

impl<'a> Multilevel<'a> {
    pub fn scored(self, devices: PerVertex<DeviceId>) -> Partition {
        Parts::new(self.graph, devices, self.limits).into()
    }

    /// The best that comes of fresh runs and of the `given` partitions within about `budget` steps,
    /// and whether more steps would have bought more runs.
    pub fn tournament(self, given: Vec<Partition>, budget: usize) -> (Partition, bool) {
        let mut jobs = 0..0;
        let mut each = |count: usize, run: &(dyn Fn(usize, &mut Rng) -> Partition + Sync)| {
            jobs = jobs.end..jobs.end + count;
            let job = |(at, job)| run(at, &mut self.search.rng(job));
            jobs.clone().into_par_iter().enumerate().map(job).collect::<Vec<_>>()
        };
        let steps =
            |field: &[Partition]| field.iter().map(|partition| partition.steps).sum::<usize>();
        let most = self.search.steps(budgets::PARTITION_RUNS).min(budgets::MOST_PARTITION_RUNS);
        let mut field = each(2, &|at, rng| self.contestant(at, rng));
        let has_settled = loop {
            field.sort_by(by_score);
            let (runs, alike) = (field.len(), self.search.steps(ALIKE).max(ALIKE));
            let has_settled = runs >= most
                || field.get(alike - 1).is_some_and(|other| other.score == field[0].score);
            // Each run is later combined once, which takes about as long again.
            let is_affordable = steps(&field) / runs * (2 * runs + 3) <= budget;
            if has_settled || !is_affordable || self.search.control.is_stopped() {
                break has_settled;
            }
            field.extend(each(2, &|at, rng| self.contestant(runs + at, rng)));
        };
        // Refinement seldom halves a volume.
        let (excess, volume) = field[0].score;
        let is_hopeful = |given: &Partition| given.score.0 < excess || given.score.1 / 2 < volume;
        let hopeful: Vec<_> = given.into_iter().filter(is_hopeful).collect();
        field.extend(each(hopeful.len(), &|at, rng| self.combine(&hopeful[at], &hopeful[at], rng)));

        // The better half is combined with the worse, until the last two have twice gained nothing.
        let (mut spent, mut idle) = (steps(&field), 0);
        loop {
            field.sort_by(by_score);
            let is_done = spent >= budget || idle == 2 || field[0].score == (0.0, 0);
            if is_done || self.search.control.is_stopped() {
                return (field.swap_remove(0), !has_settled);
            }
            let (size, count) = (field.len(), field.len().div_ceil(2).max(2));
            let next = each(count, &|at, rng| {
                let (a, b) = (at.min(size - 1), (at + count).min(size - 1));
                let b = if a == b { 0 } else { b };
                self.combine(&field[a.min(b)], &field[a.max(b)], rng)
            });
            let has_gained = next.iter().any(|partition| partition.score < field[0].score);
            idle = if has_gained || size > 2 { 0 } else { idle + 1 };
            spent += steps(&next);
            field = next;
        }
    }

    /// How many vertices the coarsest graph has. Few give a better view of the whole, and many keep
    /// the cuts that clusters would hide. Neither is always better, so runs take turns.
    fn target(self, run: usize, rng: &mut Rng) -> usize {
        let count = self.graph.cluster.len();
        match run % 3 {
            0 => rng.random_range(60 * count..120 * count + 200),
            1 => rng.random_range(8 * count..40 * count + 200),
            _ => rng.random_range(3 * count..16 * count),
        }
    }

    /// Most runs of a tournament keep their first clusters within communities.
    fn contestant(self, run: usize, rng: &mut Rng) -> Partition {
        if run % 4 == 3 || self.graph.size() >= budgets::LARGE_PARTITION {
            return self.fresh(run, rng);
        }
        let (target, (labels, steps)) = (self.target(run, rng), communities(self.graph, rng));
        let mut levels = coarsen::levels(self.search, self.graph, Some(labels), target, rng);
        let last = levels.last().map_or(self.graph, |level| &level.graph);
        levels.extend(coarsen::levels(self.search, last, None, target, rng));
        let partition = self.divide(&levels, rng);
        Partition { steps: partition.steps + steps, ..partition }
    }

    pub fn fresh(self, run: usize, rng: &mut Rng) -> Partition {
        self.divide(
            &coarsen::levels(self.search, self.graph, None, self.target(run, rng), rng),
            rng,
        )
    }

    /// Divides the coarsest graph several times over: by growing from seeds, and by bisection.
    fn divide(self, levels: &[Level], rng: &mut Rng) -> Partition {
        let coarsest = levels.last().map_or(self.graph, |level| &level.graph);
        let is_pair = coarsest.cluster.len() == 2;
        // Together they take about as long as refining the whole graph. Growing suits two devices best.
        let tries = self.graph.size() / coarsest.size();
        let tries = if is_pair { tries.clamp(3, 8) } else { tries.clamp(1, 2) };
        let mut grown: Vec<_> =
            (0..tries).map(|_| self.refined(coarsest, seeds(coarsest, rng), 0, rng)).collect();
        if !is_pair {
            let (all, line) =
                (Vec::from_iter(coarsest.vertices()), self.search.problem.device_classes.concat());
            let (devices, steps) = bisect(Multilevel { graph: coarsest, ..self }, &all, &line, rng);
            let halved = self.refined(coarsest, devices.into(), 0, rng);
            grown.push(Partition { steps: steps + halved.steps, ..halved });
        }
        let steps = grown.iter().map(|partition| partition.steps).sum();
        let best = grown.into_iter().min_by(by_score).unwrap_or_default();
        self.uncoarsen(levels, Partition { steps, ..best }, rng)
    }

    /// Bin packing, for a graph that falls into pieces: clusters grow as large as a device, and the
    /// largest is placed first. The result is not refined, and may be over the limits.
    pub fn packed(self, rng: &mut Rng) -> Partition {
        let levels =
            coarsen::levels(self.search, self.graph, None, 2 * self.graph.cluster.len(), rng);
        let graph = levels.last().map_or(self.graph, |level| &level.graph);
        let (demand, mut left) = (&graph.demand, self.limits.cap.map(|cap| cap.as_f64()));
        let mut devices = Table::filled(graph.len(), DeviceId(0));
        for vertex in sorted_by_key(graph.vertices(), |vertex| !demand.least_time(vertex).0) {
            let after = |device: DeviceId| left[device] - demand.time(vertex, device).as_f64();
            let roomiest = demand.devices(vertex).max_by(|&a, &b| after(a).total_cmp(&after(b)));
            let device = roomiest.unwrap_or_default();
            (devices[vertex], left[device]) = (device, after(device));
        }
        let Partition { score, devices, steps } = self.refined(graph, devices, 1, rng);
        let devices =
            levels.iter().rev().fold(devices, |coarse, level| level.clusters.expand(&coarse));
        Partition { score, devices, steps }
    }

    /// Never worse than `better`.
    pub fn combine(self, better: &Partition, other: &Partition, rng: &mut Rng) -> Partition {
        let labels =
            better.devices.iter().zip(&other.devices).map(|(a, b)| a.0 << 16 | b.0).collect();
        let levels =
            coarsen::levels(self.search, self.graph, Some(labels), self.target(1, rng) / 2, rng);
        let devices = levels
            .iter()
            .fold(better.devices.clone(), |fine, level| level.clusters.restrict(&fine));
        self.uncoarsen(&levels, Partition { score: better.score, devices, steps: 0 }, rng)
    }

    fn uncoarsen(self, levels: &[Level], mut partition: Partition, rng: &mut Rng) -> Partition {
        let mut steps = partition.steps;
        for depth in (0..=levels.len()).rev() {
            let graph = depth.checked_sub(1).map_or(self.graph, |coarse| &levels[coarse].graph);
            let devices = levels.get(depth).map(|level| level.clusters.expand(&partition.devices));
            let rounds = if self.search.is_thorough() { LOCAL_ROUNDS } else { 0 };
            partition = self.refined(graph, devices.unwrap_or(partition.devices), rounds, rng);
            // Coarsening and contracting it.
            steps += partition.steps + 6 * graph.size();
        }
        Partition { steps, ..partition }
    }

    pub fn refined(
        self,
        graph: &Hypergraph,
        devices: PerVertex<DeviceId>,
        rounds: usize,
        rng: &mut Rng,
    ) -> Partition {
        if self.search.control.is_stopped() {
            return Partition { score: (f64::MAX, u64::MAX), devices, steps: 0 };
        }
        let mut parts = Parts::new(graph, devices, self.limits);
        let is_large = self.search.problem.size() >= budgets::LARGE_PARTITION;
        let steps = if is_large { budgets::LARGE_REFINEMENT } else { budgets::REFINEMENT };
        let steps = self.search.steps(steps).max(budgets::LEAST_REFINEMENT);
        refine(&mut parts, rounds, steps, rng, self.search.control);
        parts.into()
    }
}

/// Everything on one device, but for a few vertices from which refinement grows the others.
fn seeds(graph: &Hypergraph, rng: &mut Rng) -> PerVertex<DeviceId> {
    let mut devices =
        Table::filled(graph.len(), DeviceId::new(rng.random_range(0..graph.cluster.len())));
    let share = rng.random::<f64>();
    for device in graph.cluster.ids() {
        if rng.random_bool(share) {
            devices[Vertex::new(rng.random_range(0..graph.len()))] = device;
        }
    }
    graph.vertices().map(|vertex| graph.demand.nearest(vertex, devices[vertex])).collect()
}
