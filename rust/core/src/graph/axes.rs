//! The ways in which a node's work can be divided, and how a tensor can lie on a group of devices.
//!
//! A *factor* is one loop of a node, such as its heads or the inputs of a product. Giving each device
//! a run of that loop cuts the tensors that the loop passes through, and leaves a partial sum in a
//! result that it only adds to. A node with no factors runs whole, which is always right. The idea is
//! that of Shardy's sharding rules. The fingerprint covers none of it.

use super::*;

/// Where a factor lies in one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    Absent,
    /// The tensor is a sum over the devices: a result that the loop adds to, or a bias.
    Summed,
    /// In this axis, which is seen as `outer` × the factor's extent × the rest.
    At(u32, u64),
}

/// One that is at no axis says that the node is linear, so partial sums may pass through it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Factor {
    /// What users call it.
    pub name: String,
    pub extent: u64,
    /// For each operand, and then each result.
    pub places: Vec<Place>,
}

/// An extent is seen as `outer` × units × the rest, and each device takes a run of the units.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Split {
    pub outer: u64,
    /// Where each device's run ends. They ascend, and the last is the number of units.
    pub ends: Arc<[u64]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// Every device has all of it.
    #[default]
    #[serde(rename = "whole")]
    Replicate,
    /// It is the sum of what the devices have.
    Partial,
    /// Each device has a part of this axis.
    #[serde(rename = "cut")]
    Shard(u32, Split),
}

impl Split {
    pub fn units(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The part that the device of this rank takes.
    pub fn share(&self, rank: usize) -> f64 {
        let start = if rank == 0 { 0 } else { self.ends[rank - 1] };
        (self.ends[rank] - start) as f64 / self.units() as f64
    }

    pub fn divides(&self, extent: u64) -> bool {
        let whole = self.outer.checked_mul(self.units());
        extent > 0 && whole.is_some_and(|whole| extent.is_multiple_of(whole))
    }
}

impl Layout {
    pub fn share(&self, rank: usize) -> f64 {
        if let Self::Shard(_, split) = self { split.share(rank) } else { 1.0 }
    }

    /// What one device holds of a tensor of this size.
    pub fn part_of(&self, nbytes: Bytes, rank: usize) -> Bytes {
        match self {
            Self::Shard(_, split) => Bytes((nbytes.as_f64() * split.share(rank)).round() as u64),
            _ => nbytes,
        }
    }
}

impl Factor {
    pub fn is_linearity(&self) -> bool {
        !self.places.iter().any(|place| matches!(place, Place::At(..)))
    }

    /// The layout of each of the node's tensors if this factor is split so.
    pub fn layouts(&self, split: Option<&Split>) -> Vec<Layout> {
        let layout = |place: &Place| match (*place, split) {
            (Place::At(axis, outer), Some(split)) => {
                Layout::Shard(axis, Split { outer: outer * split.outer, ends: split.ends.clone() })
            }
            (Place::Summed, _) => Layout::Partial,
            _ => Layout::Replicate,
        };
        self.places.iter().map(layout).collect()
    }

    /// The split of this factor that gives the tensor at `position` that layout, if there is one.
    pub fn split_for(&self, position: usize, layout: &Layout) -> Option<Split> {
        let (Place::At(axis, outer), Layout::Shard(cut, split)) = (self.places[position], layout)
        else {
            return None;
        };
        let own = Split { outer: split.outer / outer, ends: split.ends.clone() };
        (axis == *cut && split.outer.is_multiple_of(outer) && own.divides(self.extent))
            .then_some(own)
    }
}

impl Graph {
    /// The node's operands, and then its results.
    pub fn tensors_of(&self, node: NodeId) -> impl Iterator<Item = TensorId> + Clone {
        self.operands(node).iter().chain(self.results(node)).copied()
    }

    /// Whether the tensor stays on its devices from one batch to the next.
    pub fn is_stored(&self, tensor: TensorId) -> bool {
        self.is_static(tensor) || self.is_state(tensor)
    }

    /// As the importer gave them, or else as its operation implies. All fit the node's tensors.
    pub fn factors(&self, node: NodeId) -> Vec<Factor> {
        let mut factors = match self.detail(node).filter(|detail| detail.operator.is_some()) {
            Some(detail) => detail.factors.clone(),
            None => self.implied_factors(node).unwrap_or_default(),
        };
        let fits = |factor: &Factor, place: Place, tensor: TensorId| match place {
            Place::Absent => true,
            Place::Summed => self.dtype(tensor).is_some_and(DType::is_inexact),
            Place::At(axis, outer) => {
                let extent = self.shape(tensor).and_then(|shape| shape.get(axis as usize));
                let split = Split { outer, ends: [factor.extent].into() };
                factor.extent > 1 && extent.is_some_and(|&extent| split.divides(extent))
            }
        };
        factors.retain(|factor| {
            let mut pairs = factor.places.iter().zip(self.tensors_of(node));
            factor.places.len() == self.tensors_of(node).count()
                && pairs.all(|(&place, tensor)| fits(factor, place, tensor))
        });
        factors
    }

    fn implied_factors(&self, node: NodeId) -> Option<Vec<Factor>> {
        let shapes: Vec<_> = self.tensors_of(node).map(|t| self.shape(t)).collect::<Option<_>>()?;
        let (result, operands) = shapes.split_last()?;
        let from_the_end = |shape: &&[u64]| (0..shape.len() as u8).rev().collect_vec();
        let (terms, sums, is_linear): (Vec<Vec<u8>>, _, _) = match self.op(node) {
            Op::Opaque | Op::Fused(Some(_)) => return None,
            // Steps that were merged cannot read one tensor in two layouts.
            Op::Einsum(_)
                if self.members(node).count() > 1 && !self.operands(node).iter().all_unique() =>
            {
                return None;
            }
            Op::Einsum(spec) if spec.broadcast_axes().next().is_some() => return None,
            Op::Einsum(spec) => {
                let terms = operands.iter().enumerate().map(|(at, s)| spec.term(at, s.len()));
                let result = spec.bind(operands).ok()?.result;
                (terms.chain([result]).collect(), true, operands.len() == 1)
            }
            Op::Reduce(op, axes) => {
                let rank = operands[0].len();
                let is_kept = |&at: &u8| {
                    axes.iter().all(|axis| axis.rem_euclid(rank as i64) != i64::from(at))
                };
                let terms = [(0..rank as u8).collect(), (0..rank as u8).filter(is_kept).collect()];
                let sums = matches!(op, ReduceOp::Sum | ReduceOp::Mean);
                (terms.into(), sums, sums)
            }
            op => {
                let adds = matches!(op, Op::Binary(BinaryOp::Add | BinaryOp::Subtract));
                let is_linear = adds || matches!(op, Op::Copy | Op::Unary(UnaryOp::Negate));
                (shapes.iter().map(from_the_end).collect(), false, is_linear)
            }
        };
        let factor = |label: u8| {
            let axes =
                terms.iter().map(|term| term.iter().positions(|&l| l == label).at_most_one());
            // A diagonal would have to be cut in two axes at once.
            let axes: Vec<_> = axes.map(|axis| axis.ok()).collect::<Option<_>>()?;
            let extents = || axes.iter().zip(&shapes).map(|(axis, shape)| axis.map(|at| shape[at]));
            let extent = extents().take(operands.len()).flatten().max()?;
            let place = |(axis, own): (&Option<usize>, Option<u64>)| match axis {
                Some(axis) if own == Some(extent) => Place::At(*axis as u32, 1),
                _ => Place::Absent,
            };
            let mut places = axes.iter().zip(extents()).map(place).collect_vec();
            if axes[operands.len()].is_none() {
                places[operands.len()] = sums.then_some(Place::Summed)?;
            }
            let name = match (label.is_ascii_alphabetic(), axes[operands.len()]) {
                (true, _) => format!("'{}'", label as char),
                (false, Some(axis)) => format!("axis {axis}"),
                (false, None) => "a summed axis".into(),
            };
            Some(Factor { name, extent, places })
        };
        let places = vec![Place::Summed; shapes.len()];
        let linearity = is_linear.then(|| Factor { name: "terms".into(), extent: 1, places });
        let labels = terms.iter().flatten().copied().unique();
        (terms.last()?.len() == result.len())
            .then(|| labels.filter_map(factor).chain(linearity).collect())
    }
}
