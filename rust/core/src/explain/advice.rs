//! Patterns worth telling the user about: layout changes, risky numerics and the heaviest modules.
//!
//! They are found in the unfused graph, and reported as the nodes that hold them.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use itertools::Itertools;

use crate::Result;
use crate::graph::{DType, Graph, NodeId, Op, PerNode, ReduceOp, TensorId};
use crate::model::DeviceId;
use crate::units::Nanos;

/// A 16-bit float cannot count past this in steps of one.
const MOST_HALF_TERMS: u64 = 2_048;

fn is_one_of(graph: &Graph, node: NodeId, operators: &[&str]) -> bool {
    operators.iter().any(|name| graph.operator(node).eq_ignore_ascii_case(name))
}

/// The nodes that only rearrange elements, and their share of the traffic.
pub fn layout_changes(graph: &Graph) -> Result<(Vec<NodeId>, f64)> {
    let rearranges = |&node: &NodeId| match graph.op(node) {
        _ if graph.is_free(node) => false,
        Op::Einsum(spec) => spec.only_permutes(),
        Op::Opaque => is_one_of(
            graph,
            node,
            &["Transpose", "DepthToSpace", "SpaceToDepth", "contiguous", "clone"],
        ),
        _ => false,
    };
    let nodes = graph.nodes().filter(rearranges).collect_vec();
    if nodes.is_empty() {
        return Ok((nodes, 0.0));
    }
    let own = graph.traffic_elements(nodes.iter().copied())?;
    Ok((nodes, own as f64 / graph.traffic_elements(graph.nodes())?.max(1) as f64))
}

fn is_sum(graph: &Graph, node: NodeId) -> bool {
    match graph.op(node) {
        Op::Reduce(op, _) => matches!(op, ReduceOp::Sum | ReduceOp::Mean),
        Op::Einsum(spec) => spec.summed_axes().is_some(),
        _ => is_one_of(graph, node, &["ReduceSum", "ReduceMean", "sum", "mean"]),
    }
}

/// The node that computed the tensor's values, looking past those that only move them about.
fn maker(graph: &Graph, mut tensor: TensorId) -> Option<NodeId> {
    for _ in 0..8 {
        let node = graph.producer(tensor)?;
        let moves = match graph.op(node) {
            Op::Einsum(spec) => spec.only_permutes(),
            _ => {
                graph.is_free(node)
                    || is_one_of(graph, node, &["copy", "Cast", "Expand", "Transpose"])
            }
        };
        match graph.operands(node) {
            [operand, ..] if moves => tensor = *operand,
            _ => return Some(node),
        }
    }
    None
}

/// Each `exp` that can overflow in a softmax or a log-sum-exp, with its sum and that sum's reader.
pub fn unstable_exponentials(fused: &Graph) -> Vec<NodeId> {
    let graph = fused.unfused();
    let operand =
        |node: NodeId, position: usize| maker(graph, *graph.operands(node).get(position)?);
    let is_maximum = |node: NodeId| {
        (is_one_of(graph, node, &["max"]) && graph.operands(node).len() == 1)
            || is_one_of(graph, node, &["ReduceMax", "amax"])
    };
    let pattern = |node: NodeId| {
        let divides = is_one_of(graph, node, &["divide", "Div"]);
        let sum = (divides || is_one_of(graph, node, &["log"]))
            .then(|| operand(node, usize::from(divides)))??;
        let exp =
            operand(sum, 0).filter(|&exp| is_sum(graph, sum) && is_one_of(graph, exp, &["exp"]))?;
        let shift = operand(exp, 0).filter(|&shift| is_one_of(graph, shift, &["subtract", "Sub"]));
        let is_stable = shift.and_then(|shift| operand(shift, 1)).is_some_and(is_maximum);
        (!is_stable).then_some([exp, sum, node])
    };
    graph.nodes().filter_map(pattern).flatten().map(|node| fused.holder(node)).unique().collect()
}

/// The sums of 16-bit floats that are too long, and the most terms that one has.
pub fn long_half_sums(fused: &Graph) -> (Vec<NodeId>, u64) {
    let graph = fused.unfused();
    let terms = |node: NodeId| {
        let (&operand, &result) = graph.operands(node).first().zip(graph.results(node).first())?;
        let is_half = matches!(graph.dtype(result)?, DType::Float16 | DType::BFloat16);
        let terms = (is_half && is_sum(graph, node))
            .then(|| graph.elements(operand)?.checked_div(graph.elements(result)?))??;
        (terms > MOST_HALF_TERMS).then_some((fused.holder(node), terms))
    };
    let (nodes, terms): (Vec<_>, Vec<_>) = graph.nodes().filter_map(terms).unzip();
    (nodes, terms.into_iter().max().unwrap_or(0))
}

/// The costliest modules, each with its cost and its nodes. Numbered layers count as one, `layer.*`.
///
/// A node with no module belongs to the dotted prefix of its name, or else to its operator.
pub fn heaviest_modules(graph: &Graph, costs: &[Nanos], most: usize) -> Vec<(String, u128, usize)> {
    let (mut totals, mut key) = (IndexMap::<String, (u128, usize)>::new(), String::new());
    for (node, &cost) in graph.nodes().zip(costs) {
        let prefix = || Some(graph.given_name(node)?.rsplit_once('.')?.0);
        key.clear();
        for part in graph.module(node).or_else(prefix).unwrap_or(graph.operator(node)).split('.') {
            key += if key.is_empty() { "" } else { "." };
            key += if part.bytes().all(|byte| byte.is_ascii_digit()) { "*" } else { part };
        }
        let index =
            totals.get_index_of(&key).unwrap_or_else(|| totals.insert_full(key.clone(), (0, 0)).0);
        totals[index] = (totals[index].0 + u128::from(cost), totals[index].1 + 1);
    }
    let rows = totals.into_iter().map(|(name, (cost, nodes))| (name, cost, nodes));
    rows.sorted_by_key(|row| std::cmp::Reverse(row.1)).take(most).collect()
}

/// The devices of each module that does some work, in order of appearance.
///
/// A module is cut off after its first number, as in `layers.3`, or else after two parts. One that
/// only holds others is left out.
pub fn module_devices(
    graph: &Graph,
    assignment: &PerNode<DeviceId>,
) -> Vec<(String, BTreeSet<u32>)> {
    let (source, mut modules) = (graph.unfused(), IndexMap::<&str, BTreeSet<u32>>::new());
    for (node, device) in graph.nodes().zip(assignment).filter(|&(node, _)| !graph.is_free(node)) {
        for path in graph.members(node).filter_map(|member| source.module(member)) {
            let number = path.split('.').position(|part| part.parse::<u32>().is_ok());
            let end =
                path.match_indices('.').nth(number.unwrap_or(1)).map_or(path.len(), |(at, _)| at);
            modules.entry(&path[..end]).or_default().insert(device.0);
        }
    }
    let parents =
        |path: &str| path.match_indices('.').map(|(at, _)| path[..at].to_owned()).collect_vec();
    let holders: BTreeSet<String> = modules.keys().flat_map(|path| parents(path)).collect();
    let owned = modules.into_iter().map(|(path, devices)| (path.to_owned(), devices));
    owned.filter(|(path, _)| !holders.contains(path)).collect()
}
