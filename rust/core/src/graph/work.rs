//! How much a node computes and how much memory it streams, whatever the device.

use super::*;
use crate::Result;
use crate::units::{checked_sum, narrow};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// `None` where shapes are unknown or the operator has no rule.
    pub flops: Option<u64>,
    /// Bytes of the distinct operands and the results, as far as they are known.
    pub traffic_bytes: Bytes,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Bytes,
    /// A tensor with a size but no shape counts its bytes.
    Elements,
}

impl Graph {
    /// Whether the node takes no time: it is folded, or it only makes views.
    pub fn is_free(&self, node: NodeId) -> bool {
        let results = self.results(node);
        let is_view = |t| self.base(t).is_some() && !self.detail(node).is_some_and(|d| d.in_place);
        !results.is_empty() && results.iter().all(|&t| self.is_static(t) || is_view(t))
    }

    /// The type that the node's arithmetic runs in.
    pub fn compute_dtype(&self, node: NodeId) -> DType {
        let declared = self.detail(node).and_then(|detail| detail.dtype);
        let result = || self.dtype(*self.results(node).first()?);
        declared.or_else(result).unwrap_or(DType::Float32)
    }

    pub fn work(&self, node: NodeId) -> Result<Work> {
        let (flops, traffic) = self.measure(node, Unit::Bytes)?;
        let flops = flops.map(|flops| narrow(flops, "A node's FLOP count")).transpose()?;
        Ok(Work { flops, traffic_bytes: Bytes::narrow(traffic, "A node's traffic")? })
    }

    /// The elements that these nodes read and write, as far as they are known.
    pub fn traffic_elements(&self, nodes: impl Iterator<Item = NodeId>) -> Result<u128> {
        // Ordering a contraction takes a search, and models repeat theirs.
        let (mut seen, mut total) = (FxHashMap::default(), 0u128);
        for node in nodes {
            let measure = || self.measure(node, Unit::Elements).map(|(_, traffic)| traffic);
            let traffic = match (self.op(node), self.operands(node)) {
                (Op::Einsum(spec), operands) if operands.len() > 2 => {
                    let alike = |t: &TensorId| {
                        (self.type_ids[*t], operands.iter().position(|other| other == t))
                    };
                    let key = (spec, operands.iter().map(alike).collect_vec());
                    seen.entry(key).or_insert_with(measure).clone()
                }
                (Op::Einsum(_), _) => measure(),
                _ if self.is_free(node) => Ok(0),
                _ => Ok(self.plain_traffic(node, Unit::Elements)),
            };
            total = total.saturating_add(traffic?);
        }
        Ok(total)
    }

    /// Whether a merged einsum does better to keep the steps that it was written in.
    pub fn runs_as_members(&self, node: NodeId) -> Result<bool> {
        Ok(self.members(node).nth(1).is_some()
            && self.measure(node, Unit::Bytes)?.0
                < self.measure_einsum(node, Unit::Bytes)?.map(|m| m.0))
    }

    fn size(&self, tensor: TensorId, unit: Unit) -> u128 {
        let elements = (unit == Unit::Elements).then(|| self.elements(tensor)).flatten();
        elements.unwrap_or(self.known_bytes(tensor).0).into()
    }

    /// The node's FLOPs and traffic.
    fn measure(&self, node: NodeId, unit: Unit) -> Result<(Option<u128>, u128)> {
        if self.is_free(node) {
            return Ok((Some(0), 0));
        }
        let (operands, results) = (self.operands(node), self.results(node));
        let members = || {
            let mut parts = self.members(node).map(|member| self.unfused().measure(member, unit));
            parts.try_fold((Some(0), 0), |(flops, traffic): (Option<u128>, u128), part| {
                let (more, streamed) = part?;
                let flops = flops.zip(more).map(|(a, b)| a.saturating_add(b));
                Ok((flops, traffic.saturating_add(streamed)))
            })
        };
        let flops = match self.op(node) {
            Op::Opaque => self.detail(node).and_then(|detail| {
                let masked = detail.kernel.map_or(0, |kernel| kernel.masked_flops);
                Some(detail.flops?.saturating_sub(masked).into())
            }),
            Op::Copy => Some(0),
            Op::Unary(_) | Op::Binary(_) => self.elements(results[0]).map(u128::from),
            Op::Reduce(..) => self.elements(operands[0]).map(u128::from),
            Op::Fused(_) => members()?.0,
            Op::Einsum(_) => match self.measure_einsum(node, unit)? {
                Some((flops, traffic)) if self.members(node).nth(1).is_some() => {
                    return Ok(std::cmp::min_by_key((Some(flops), traffic), members()?, |m| m.0));
                }
                Some((flops, traffic)) => return Ok((Some(flops), traffic)),
                None => None,
            },
        };
        Ok((flops, self.plain_traffic(node, unit)))
    }

    /// What the node declares, or else its distinct operands and its results.
    fn plain_traffic(&self, node: NodeId, unit: Unit) -> u128 {
        let (operands, results) = (self.operands(node), self.results(node));
        let size = |&tensor: &TensorId| self.size(tensor, unit);
        match (self.detail(node).and_then(|detail| detail.traffic_bytes), operands) {
            (Some(bytes), _) if unit == Unit::Bytes => bytes.into(),
            (Some(bytes), _) => u128::from(bytes) * 8 / u128::from(self.compute_dtype(node).bits()),
            (None, [a, b]) if a != b => size(a) + size(b) + results.iter().map(size).sum::<u128>(),
            (None, [a] | [a, _]) => size(a) + results.iter().map(size).sum::<u128>(),
            // Fusion lists each operand once.
            (None, _) if matches!(self.op(node), Op::Fused(_)) => {
                operands.iter().chain(results).map(size).sum()
            }
            (None, _) => operands.iter().sorted_unstable().dedup().chain(results).map(size).sum(),
        }
    }

    /// The sums over an einsum's steps, if its shapes are known.
    fn measure_einsum(&self, node: NodeId, unit: Unit) -> Result<Option<(u128, u128)>> {
        let operands = self.operands(node);
        let shapes: Option<Vec<_>> = operands.iter().map(|&tensor| self.shape(tensor)).collect();
        let (Op::Einsum(spec), Some(shapes)) = (self.op(node), shapes) else { return Ok(None) };
        let steps = spec.bind(&shapes)?.steps();
        let bits = if unit == Unit::Bytes { self.compute_dtype(node).bits() } else { 8 };
        let size = |value: usize| match operands.get(value) {
            Some(&tensor) => self.size(tensor, unit),
            None => steps[value - operands.len()].elements.saturating_mul(bits.into()).div_ceil(8),
        };
        let (mut flops, mut traffic) = (0u128, self.size(self.results(node)[0], unit));
        for step in &steps {
            flops = flops.saturating_add(step.flops);
            let is_repeat = |&second: &usize| {
                operands.get(second).is_some_and(|t| operands.get(step.first) == Some(t))
            };
            for value in
                step.second.filter(|second| !is_repeat(second)).into_iter().chain([step.first])
            {
                // An intermediate is written once and read once.
                let passes = 1 + u128::from(value >= operands.len());
                traffic = traffic.saturating_add(size(value).saturating_mul(passes));
            }
        }
        Ok(Some((flops, traffic)))
    }

    /// The node's cost when no real device is given.
    pub fn abstract_cost(&self, node: NodeId) -> Result<Nanos> {
        match self.costs.least(node) {
            Some(explicit) => Ok(explicit),
            None => self.derived_cost(node),
        }
    }

    fn derived_cost(&self, node: NodeId) -> Result<Nanos> {
        let work = self.work(node)?;
        if let (None, Op::Fused(_)) = (work.flops, self.op(node)) {
            let costs = self.members(node).map(|member| self.unfused().derived_cost(member));
            return costs.process_results(|costs| Nanos::checked_sum(costs, "A node's cost"))?;
        }
        Ok(Nanos(work.flops.unwrap_or_else(|| match self.op(node) {
            Op::Unary(_) => 2,
            Op::Binary(_) => 3,
            Op::Reduce(_, axes) => 3 + axes.len() as u64,
            Op::Einsum(spec) => 1 + spec.letter_count.pow(2),
            Op::Opaque | Op::Copy | Op::Fused(_) => {
                (work.traffic_bytes.0 / self.compute_dtype(node).bits().div_ceil(8)).max(1)
            }
        })))
    }

    pub fn total_flops(&self) -> Result<u64> {
        let parts = self.nodes().map(|node| self.work(node).map(|work| work.flops.unwrap_or(0)));
        parts.process_results(|parts| checked_sum(parts, "The graph's total work"))?
    }

    /// The size of the distinct weights, less those that only feed constant subgraphs: there the
    /// subgraph's result counts instead.
    pub fn weight_bytes(&self) -> Result<Bytes> {
        let owners = self.storage_owners();
        let mut counted = Table::filled(self.num_tensors(), true);
        for &tensor in self.operands.items() {
            counted[tensor] = false;
        }
        let needed = self.nodes().flat_map(|node| self.data_operands(node)).copied();
        for tensor in needed.chain(self.outputs()) {
            counted[owners[tensor]] = true;
        }
        let weights = self
            .tensors()
            .filter(|&t| counted[t] && owners[t] == t && self.public_kind(t) == TensorKind::Weight);
        Bytes::checked_sum(weights.map(|t| self.known_bytes(t)), "The size of the weights")
    }

    /// Imported nodes that have no FLOP rule.
    pub fn uncounted_nodes(&self) -> impl Iterator<Item = NodeId> {
        self.nodes().filter(|&node| {
            self.detail(node).is_some_and(|d| d.operator.is_some() && d.flops.is_none())
                && !self.is_free(node)
                && self.costs.least(node).is_none()
        })
    }
}
