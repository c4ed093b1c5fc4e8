//! Transfers without a cost model: counting them, and making them explicit.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::graph::{
    CostKey, Execution, Graph, NewNode, NewTensor, Op, PerNode, PerTensor, Setting, Snapshot,
    TensorId,
};
use crate::limits::MAX_DEVICES;
use crate::model::{Cluster, DeviceId};
use crate::plan::{Plan, Transfer};
use crate::{Result, bail};

/// The number of distinct (tensor, destination) pairs where a reader is away from the tensor.
///
/// `start` says where an input starts, if not with its first reader.
pub fn count_transfers(
    graph: &Snapshot,
    assignment: &PerNode<DeviceId>,
    start: impl Fn(TensorId) -> Option<DeviceId>,
) -> Result<usize> {
    if assignment.len() != graph.num_nodes() {
        let (given, nodes) = (assignment.len(), graph.num_nodes());
        bail!(Placement, "The assignment has {given} entries, but the graph has {nodes} nodes.");
    }
    let home = |(input, reader): (TensorId, Option<_>)| {
        Some((input, start(input).or(reader.map(|node: crate::graph::NodeId| assignment[node]))?))
    };
    let states = graph.states().into_iter().map(|(state, node)| (state, assignment[node]));
    let homes: Vec<_> = graph.inputs().into_iter().filter_map(home).chain(states).collect();
    let devices = assignment.iter().fold(0, |last, device| device.0.max(last)).saturating_add(1);
    if devices as usize > MAX_DEVICES {
        bail!(
            Placement,
            "The assignment names device {}; the limit is {MAX_DEVICES} devices.",
            devices - 1
        );
    }

    // A byte of flags per tensor stays in cache, so devices are counted eight at a time.
    let mut count = 0;
    for first in (0..devices).step_by(8) {
        let flag = |device: DeviceId| 1u8.unbounded_shl(device.0.wrapping_sub(first));
        let flags = assignment.map(|&device| flag(device));
        let mut read_on = PerTensor::filled(graph.num_tensors().next_multiple_of(8), 0u8);
        graph.each_data_read(&flags, |tensor, flag| read_on[tensor] |= flag);
        for (away, producer) in read_on.iter_mut().zip(graph.producers()) {
            *away &= !producer.map_or(0, |node| flags[node]);
        }
        homes.iter().for_each(|&(input, device)| read_on[input] &= !flag(device));
        graph.statics().for_each(|tensor| read_on[tensor] = 0);
        let words = read_on.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
        count += words.map(|word| word.count_ones() as usize).sum::<usize>();
    }
    Ok(count)
}

/// The graph with a copy node for each transfer, which the readers at its destination read.
///
/// Nodes keep their indices. The copies follow, in the order of `transfers`, and each costs
/// its transfer's time.
pub fn with_copies(
    planned: &Graph,
    cluster: &Cluster,
    plan: &Plan,
    transfers: &[Transfer],
) -> Result<Arc<Graph>> {
    let (graph, device) = (planned.unfused(), |node| plan.mapping.assignment[planned.holder(node)]);
    let mut result = Graph::default();
    // A record of how the model runs names the old tensors, and knows nothing of the copies.
    let execution = Execution { runtime: graph.execution().runtime, ..Execution::default() };
    result.setting = Arc::new(Setting { execution, ..Setting::clone(&graph.setting) });
    let arrives = |transfer: &Transfer| (transfer.tensor, transfer.destination);
    let mut leaving = transfers.iter().peekable();

    // A copy follows its original, so that a view of the copy still comes after its base.
    let (mut renumbered, mut copies) = (PerTensor::default(), FxHashMap::default());
    for tensor in graph.tensors() {
        let mut new = graph.describe_tensor(tensor);
        if let (Some(base), Some(node)) = (new.view_of, graph.producer(tensor)) {
            new.view_of = Some(*copies.get(&(base, device(node))).unwrap_or(&renumbered[base]));
        }
        let NewTensor { tensor_type, nbytes, .. } = new.clone();
        renumbered.push(result.add_tensor(new)?);
        while let Some(transfer) = leaving.next_if(|transfer| transfer.tensor == tensor) {
            let copy =
                NewTensor { tensor_type: tensor_type.clone(), nbytes, ..NewTensor::default() };
            copies.insert(arrives(transfer), result.add_tensor(copy)?);
        }
    }
    for node in graph.nodes() {
        let mut new = graph.describe_node(node);
        for operand in &mut new.operands {
            let copy = copies.get(&(*operand, device(node)));
            *operand = *copy.unwrap_or(&renumbered[*operand]);
        }
        new.results.iter_mut().for_each(|tensor| *tensor = renumbered[*tensor]);
        result.add_node(new)?;
    }
    for transfer in transfers {
        let name = format!(
            "{}@{}",
            graph.tensor_name(transfer.tensor),
            cluster.devices[transfer.destination]
        );
        result.add_node(NewNode {
            name: Some(Arc::from(name)),
            op: Op::Copy,
            operands: vec![renumbered[transfer.tensor]],
            results: vec![copies[&arrives(transfer)]],
            costs: vec![(CostKey::Any, transfer.time_ns)],
            detail: None,
        })?;
    }
    for &(before, after) in graph.dependencies() {
        result.add_dependencies(&[before], &[after])?;
    }
    result.add_outputs(&graph.outputs().map(|tensor| renumbered[tensor]).collect::<Vec<_>>())?;
    Arc::new(result).regrouped(&planned.fusion_groups())
}
