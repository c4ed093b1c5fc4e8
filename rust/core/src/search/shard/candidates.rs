//! The ways of each node that are worth a choice.
//!
//! Each factor is split in the devices' proportions. Then every cut is carried to the neighbouring
//! nodes until nothing is new, so that a product can be cut in the heads of the attention after it.

use std::collections::VecDeque;

use itertools::Itertools;

use crate::graph::{DType, Factor, Layout, NodeId, PerNode, PerTensor, Snapshot, Split, TensorId};
use crate::model::{OpSharding, Problem};
use crate::tables::{Lists, Table};
use crate::units::gcd;

/// Transformers have about ten. The rest would be odd cuts that have come a long way.
const MOST_WAYS: usize = 24;

/// A vector of frequencies has no more elements than this. A longer one may be a flattened matrix.
const LONGEST_TABLE: u64 = 512;

/// Tensor cores are much slower on a product whose extents are not multiples of this.
const TILE: u64 = 8;

/// What candidates are made from, whatever the devices.
pub struct Axes {
    pub factors: PerNode<Vec<Factor>>,
    /// Each node that reads or makes a tensor, and the tensor's position among that node's.
    ends: Lists<TensorId, (NodeId, usize)>,
    /// Whether long axes are cut at multiples of [`TILE`], as they should be on real cards.
    is_aligned: bool,
}

impl Axes {
    /// Masks and tables of positions stay whole: they are small, and every layer reads them, which
    /// would make the graph wide. In an imported model, they are what depends on no matrix.
    pub fn new(problem: &Problem) -> Self {
        let (graph, is_imported) = (problem.graph, problem.graph.is_imported());
        let is_matrix = |tensor| {
            let axes = graph.shape(tensor).unwrap_or_default();
            let is_large = graph.elements(tensor) > Some(LONGEST_TABLE)
                || axes.iter().filter(|&&e| e > 1).count() > 1;
            is_large
                && (graph.is_stored(tensor) || graph.dtype(tensor).is_some_and(DType::is_inexact))
                && graph.dtype(tensor) != Some(DType::Bool)
        };
        let mut matters: PerTensor<bool> =
            graph.tensors().map(|t| graph.producer(t).is_none() && is_matrix(t)).collect();
        let mut factors = Table::filled(graph.num_nodes(), Vec::new());
        for &node in graph.order() {
            if !is_imported || graph.operands(node).iter().any(|&tensor| matters[tensor]) {
                graph.results(node).iter().for_each(|&tensor| matters[tensor] = true);
                factors[node] = graph.factors(node);
            }
        }
        let ends = graph.nodes().flat_map(|node| {
            graph.tensors_of(node).enumerate().map(move |(at, tensor)| (tensor, (node, at)))
        });
        Self {
            factors,
            ends: Lists::group(graph.num_tensors(), ends),
            is_aligned: !problem.times_are_given,
        }
    }
}

pub struct Candidates {
    /// Beside running whole.
    pub ways: PerNode<Vec<OpSharding>>,
    /// Beside being whole.
    pub layouts: PerTensor<Vec<Layout>>,
    news: VecDeque<(TensorId, Layout)>,
}

impl Candidates {
    /// The cuts for devices of these `proportions`, if any, and those that the `given` layouts imply.
    pub fn new(
        graph: &Snapshot,
        axes: &Axes,
        proportions: &[f64],
        given: &[(TensorId, Layout)],
    ) -> Self {
        let ways = Table::filled(graph.num_nodes(), Vec::new());
        let layouts = Table::filled(graph.num_tensors(), Vec::new());
        let mut found = Self { ways, layouts, news: VecDeque::new() };
        given.iter().for_each(|(tensor, layout)| found.note(*tensor, layout.clone()));
        found.carry(graph, axes);
        for &node in graph.order() {
            let has_sum = |&t: &TensorId| found.layouts[t].contains(&Layout::Partial);
            let may_pass = graph.operands(node).iter().any(has_sum);
            for (at, factor) in axes.factors[node].iter().enumerate() {
                let has_tiles = factor.extent.is_multiple_of(TILE)
                    && factor.extent >= 8 * TILE * proportions.len() as u64;
                let units = factor.extent / if axes.is_aligned && has_tiles { TILE } else { 1 };
                let split = apportion(units, proportions).filter(|_| !factor.is_linearity());
                if split.is_some() || (may_pass && factor.is_linearity()) {
                    found.add(graph, node, factor, OpSharding { factor: at, split });
                }
            }
        }
        found.carry(graph, axes);
        found
    }

    fn carry(&mut self, graph: &Snapshot, axes: &Axes) {
        while let Some((tensor, layout)) = self.news.pop_front() {
            for &(node, position) in &axes.ends[tensor] {
                for (at, factor) in axes.factors[node].iter().enumerate() {
                    if let Some(split) = factor.split_for(position, &layout) {
                        self.add(
                            graph,
                            node,
                            factor,
                            OpSharding { factor: at, split: Some(split) },
                        );
                    }
                }
            }
        }
    }

    fn add(&mut self, graph: &Snapshot, node: NodeId, factor: &Factor, way: OpSharding) {
        if self.ways[node].len() >= MOST_WAYS || self.ways[node].contains(&way) {
            return;
        }
        let layouts = graph.tensors_of(node).zip(factor.layouts(way.split.as_ref()));
        for (at, (tensor, layout)) in layouts.enumerate() {
            // Only its producer can make a tensor a partial sum.
            if layout != Layout::Partial || at >= graph.operands(node).len() {
                self.note(tensor, layout);
            }
        }
        self.ways[node].push(way);
    }

    fn note(&mut self, tensor: TensorId, layout: Layout) {
        if layout != Layout::Replicate && !self.layouts[tensor].contains(&layout) {
            self.layouts[tensor].push(layout.clone());
            self.news.push_back((tensor, layout));
        }
    }
}

/// Gives each device at least one unit, so that the slowest ends soonest. The split is in lowest
/// terms, so two that cut at the same places are equal.
fn apportion(units: u64, proportions: &[f64]) -> Option<Split> {
    let spare = units.checked_sub(proportions.len() as u64)?;
    let total: f64 = proportions.iter().sum();
    // The margin is for the rounding of floats: the shares must not yet be too many.
    let least =
        |proportion: &f64| ((spare as f64 * proportion / total * (1.0 - 1e-15)) as u64).max(1);
    let mut shares = proportions.iter().map(least).collect_vec();
    for _ in shares.iter().sum()..units {
        let times = shares.iter().zip(proportions).map(|(&share, own)| (share + 1) as f64 / own);
        let soonest = times.position_min_by(f64::total_cmp)?;
        shares[soonest] += 1;
    }
    let common = shares.iter().fold(0, |a, &b| gcd(a, b));
    let ends = shares.iter().scan(0, |end, share| {
        *end += share / common;
        Some(*end)
    });
    Some(Split { outer: 1, ends: ends.collect() }).filter(|split| split.divides(units))
}
