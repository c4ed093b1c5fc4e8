//! A task graph from arrays of edges, built with a few passes over flat memory.

use fixedbitset::FixedBitSet;

use super::*;
use crate::limits::{MAX_DEVICES, MAX_EDGES, MAX_NODES, unaffordable};
use crate::tables::sort_by_key;
use crate::{Result, bail};

/// What travels along the edges.
pub enum EdgeData<'a> {
    /// Node `i` makes one tensor, which takes no memory.
    Nothing,
    /// Node `i` makes one tensor of the `i`th size.
    NodeBytes(&'a [i64]),
    /// Each edge is a tensor of its own, with this transfer time and this size.
    PerEdge { costs: Option<&'a [i64]>, sizes: Option<&'a [i64]> },
}

pub struct EdgeList<'a> {
    pub src: &'a [i64],
    pub dst: &'a [i64],
    /// By default, the length of the per-node arrays, or else one more than the greatest index.
    pub num_nodes: Option<usize>,
    /// Costs in row-major order, and the number of columns if they differ by device.
    pub cost: Option<(&'a [i64], Option<usize>)>,
    pub data: EdgeData<'a>,
}

/// Checks that each value is at least 0, and returns whether all are below `limit`.
fn are_below(limit: usize, name: &str, values: &[i64]) -> Result<bool> {
    // Unlike comparisons, these take several values in one instruction.
    let (signs, margins) = values.iter().fold((0, 0), |(signs, margins), &value| {
        (signs | value, margins | (limit as i64).wrapping_sub(1).wrapping_sub(value))
    });
    if signs < 0 {
        let at = values.iter().position(|&value| value < 0).unwrap_or(0);
        bail!(Graph, "{name} must not be negative, but entry {at} is {}.", values[at]);
    }
    Ok(margins >= 0)
}

fn check_amounts(
    name: &str,
    values: &[i64],
    rows: usize,
    expected: usize,
    per: &str,
) -> Result<()> {
    if rows != expected {
        bail!(Graph, "{name} has {rows} entries, but needs one per {per}: {expected}.");
    }
    are_below(0, name, values).map(drop)
}

impl EdgeList<'_> {
    /// Numbers that leave most positions unused are more likely ids than positions.
    fn require_dense_numbers(&self, nodes: usize) -> Result<()> {
        let (mut is_used, mut used) = (FixedBitSet::with_capacity(nodes), 0);
        for &end in self.src.iter().chain(self.dst) {
            used += usize::from(!is_used.put((end as usize).min(nodes - 1)));
            if 2 * used >= nodes {
                return Ok(());
            }
        }
        if nodes > 0 {
            bail!(
                Graph,
                "The edges mention {used} nodes, but their numbers go up to {}. If those are ids, \
                 convert them to str to use them as names. If they are positions among {nodes} \
                 nodes, give num_nodes={nodes}.",
                nodes - 1
            );
        }
        Ok(())
    }

    /// Checks every array, before anything is allocated, and returns the number of nodes.
    fn validate(&self) -> Result<usize> {
        let (src, dst) = (self.src, self.dst);
        if src.len() != dst.len() {
            bail!(Graph, "src has {} entries and dst {}; they must match.", src.len(), dst.len());
        }
        let width = self.cost.and_then(|(_, width)| width).unwrap_or(1);
        if width == 0 || width > MAX_DEVICES {
            bail!(Graph, "cost has {width} columns; it needs one per device.");
        }
        let rows = self.cost.map(|(cost, _)| cost.len() / width);
        let sizes =
            if let EdgeData::NodeBytes(sizes) = self.data { Some(sizes.len()) } else { None };
        let given = self.num_nodes.or(rows).or(sizes);
        let limit = given.unwrap_or(0).min(MAX_NODES);
        let implied = match are_below(limit, "src", src)? & are_below(limit, "dst", dst)? {
            true => limit,
            false => src.iter().chain(dst).max().map_or(0, |&last| last as usize + 1),
        };
        let nodes = given.unwrap_or(implied);
        if implied > nodes {
            let last = implied as i64 - 1;
            let at = src.iter().zip(dst).position(|(&a, &b)| a.max(b) == last).unwrap_or(0);
            let given = match (self.num_nodes, rows) {
                (Some(_), _) => "num_nodes",
                (None, Some(_)) => "the length of cost",
                (None, None) => "the length of nbytes",
            };
            bail!(Graph, "Edge {at} names node {last}, which is out of range: {given} is {nodes}.");
        }
        let most_edges =
            if let EdgeData::PerEdge { .. } = self.data { MAX_NODES } else { MAX_EDGES };
        if nodes > MAX_NODES || src.len() > most_edges {
            bail!(
                Graph,
                "{nodes} nodes and {} edges are past the limits of {MAX_NODES} and {most_edges}. \
                 Number the nodes from 0 without gaps.",
                src.len()
            );
        }
        if given.is_none() {
            self.require_dense_numbers(nodes)?;
        }
        // The graph and its timing analysis, which is the least that anyone does with one.
        if let Some(size) = unaffordable(nodes * (56 + 8 * width) + src.len() * 8) {
            bail!(
                Graph,
                "{nodes} nodes and {} edges need at least {size}, more memory than there is. \
                 Number the nodes from 0 without gaps.",
                src.len()
            );
        }
        if let (Some((cost, _)), Some(rows)) = (self.cost, rows) {
            check_amounts("cost", cost, rows, nodes, "node")?;
        }
        match self.data {
            EdgeData::Nothing => {}
            EdgeData::NodeBytes(sizes) => {
                check_amounts("nbytes", sizes, sizes.len(), nodes, "node")?
            }
            EdgeData::PerEdge { costs, sizes } => {
                for (name, values) in [("edge_cost", costs), ("edge_bytes", sizes)] {
                    values.map_or(Ok(()), |own| {
                        check_amounts(name, own, own.len(), src.len(), "edge")
                    })?;
                }
            }
        }
        Ok(nodes)
    }
}

impl Graph {
    /// Gives every node a name.
    pub fn name_nodes<'a>(&mut self, names: impl Iterator<Item = &'a str>) -> Result<()> {
        let names = names.map(|name| Some(Arc::from(name))).collect_vec();
        check_amounts("names", &[], names.len(), self.num_nodes(), "node")?;
        self.node_names = Column::new(names, None);
        Ok(())
    }

    pub fn distinct_edges(&self) -> Vec<(NodeId, NodeId)> {
        let mut edges = self.edges().collect_vec();
        sort_by_key(&mut edges, |&(a, b)| u64::from(a.0) << 32 | u64::from(b.0));
        edges.dedup();
        edges
    }

    pub fn from_edges(edges: &EdgeList) -> Result<Self> {
        let nodes = edges.validate()?;
        // Clamping changes no valid index. It keeps a caller who changes the arrays meanwhile
        // from storing an id that is out of range.
        let node = move |&index: &i64| NodeId::new((index as usize).min(nodes.saturating_sub(1)));
        let pairs = edges.src.iter().map(node).zip(edges.dst.iter().map(node));
        let time = |&cost: &i64| Nanos(cost as u64);
        let mut graph = Graph::default();

        if let EdgeData::PerEdge { costs, sizes } = edges.data {
            let by_source = Lists::group(nodes, pairs.zip(0u32..).map(|((a, b), at)| (a, (b, at))));
            let (mut readers, mut times, mut bytes, mut leaving) = (vec![], vec![], vec![], vec![]);
            for source in NodeId::range(nodes) {
                leaving.clear();
                leaving.extend_from_slice(&by_source[source]);
                leaving.sort_unstable();
                let first = readers.len();
                // Edges between the same two nodes are one tensor: the slowest, with all their bytes.
                for alike in leaving.chunk_by(|a, b| a.0 == b.0) {
                    let of = |values: &[i64], at: u32| values[at as usize] as u64;
                    readers.push(alike[0].0);
                    times.extend(costs.map(|own| alike.iter().map(|e| Nanos(of(own, e.1))).max()));
                    if let Some(sizes) = sizes {
                        let parts = alike.iter().map(|edge| Bytes(of(sizes, edge.1)));
                        bytes.push(Bytes::checked_sum(parts, "An edge's size")?);
                    }
                    graph.producers.push(source);
                }
                graph.results.push((first..readers.len()).map(TensorId::new));
            }
            graph.operands = Lists::group(nodes, readers.iter().copied().zip(graph.tensors()));
            graph.transfer_costs = Column::new(times, None);
            graph.sizes = Column::new(bytes, Bytes::ZERO);
        } else {
            graph.operands = Lists::group(nodes, pairs.map(|(a, b)| (b, TensorId(a.0))));
            graph.results = Lists::singletons(TensorId::range(nodes).collect());
            graph.producers = NodeId::range(nodes).collect();
        }
        if let EdgeData::NodeBytes(sizes) = edges.data {
            graph.sizes =
                Column::new(sizes.iter().map(|&size| Bytes(size as u64)).collect(), Bytes::ZERO);
        }
        match edges.cost {
            None => graph.costs.push_column(CostKey::Any, vec![Nanos(1); nodes]),
            Some((cost, None)) => {
                graph.costs.push_column(CostKey::Any, cost.iter().map(time).collect())
            }
            Some((cost, Some(width))) => {
                for device in 0..width {
                    let column = cost.chunks(width).map(|row| time(&row[device])).collect();
                    graph.costs.push_column(CostKey::Position(device as u32), column);
                }
            }
        }
        Ok(graph)
    }
}
