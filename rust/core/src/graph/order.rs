//! Topological sorting (Kahn, 1962) that stays fast when ids are scattered.
//!
//! Always taking the lowest ready vertex is a chain of dependent loads, each a cache miss. So the
//! vertices are first renumbered breadth-first, where a whole frontier's loads overlap, and the
//! chain is followed in that numbering, where neighbours are near. O(edges + vertices × log width).

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};

use super::NodeId;
use crate::tables::{BLOCK, Lists, inverse};

type Edges = Lists<u32, u32>;

/// The nodes in breadth-first order from the sinks, reversed.
#[derive(Debug)]
pub struct Sorted {
    pub nodes: Vec<NodeId>,
    /// Per step, the earlier steps that it waits for, repeats included.
    pub earlier: Edges,
}

impl Sorted {
    /// If there is a cycle, the error lists the nodes that are neither on one nor ahead of one.
    pub fn new(before: &Edges) -> Result<Self, Vec<u32>> {
        let (mut nodes, mut earlier) = from_the_sinks(before);
        if nodes.len() < before.len() {
            return Err(nodes);
        }
        nodes.reverse();
        earlier.reverse();
        earlier.rename(&inverse(&nodes));
        Ok(Self { nodes: nodes.into_iter().map(NodeId).collect(), earlier })
    }

    /// The order that always takes the lowest-numbered node whose producers are done.
    pub fn lowest_first(&self) -> Vec<NodeId> {
        let Self { nodes, earlier } = self;
        let order = lowest_by(&earlier.transpose(nodes.len()), |at| nodes[at as usize].0);
        order.into_iter().map(|at| nodes[at as usize]).collect()
    }
}

/// The vertices, each after all of its successors, and their lists in that order.
fn from_the_sinks(before: &Lists<u32, u32>) -> (Vec<u32>, Lists<u32, u32>) {
    let count = before.len();
    let mut waiting = before.occurrences(count);
    let mut queue: Vec<u32> = (0..count as u32).filter(|&v| waiting[v] == 0).collect();
    let mut end = queue.len();
    queue.resize(count + 1, 0);
    let mut lists = Lists::with_capacity(count, before.items().len());
    while lists.len() < end {
        let (block, seen) =
            (&queue[lists.len()..end.min(lists.len() + BLOCK)], lists.items().len());
        block.iter().for_each(|&vertex| before.warm(vertex));
        block.iter().for_each(|&vertex| lists.push(before[vertex].iter().copied()));
        for &vertex in &lists.items()[seen..] {
            // No branch, so that a miss does not hold up the next.
            waiting[vertex] -= 1;
            queue[end] = vertex;
            end += usize::from(waiting[vertex] == 0);
        }
    }
    queue.truncate(end);
    (queue, lists)
}

/// The topological order of `0..count` that always takes the lowest ready vertex. Vertices on or
/// behind a cycle are left out.
pub fn lowest_first(count: usize, edges: impl Iterator<Item = (u32, u32)> + Clone) -> Vec<u32> {
    lowest_by(&Lists::group(count, edges), |vertex| vertex)
}

fn lowest_by(successors: &Lists<u32, u32>, key: impl Fn(u32) -> u32) -> Vec<u32> {
    let count = successors.len();
    let mut waiting = successors.occurrences(count);
    let entry = |vertex: u32| Reverse(u64::from(key(vertex)) << 32 | u64::from(vertex));
    let sources = (0..count as u32).filter(|&vertex| waiting[vertex] == 0);
    let mut ready: BinaryHeap<_> = sources.map(entry).collect();
    let mut order = Vec::with_capacity(count);
    let mut next = ready.pop();
    while let Some(Reverse(lowest)) = next.take() {
        order.push(lowest as u32);
        // The lowest successor is usually next, and then never enters the heap.
        for &after in &successors[lowest as u32] {
            waiting[after] -= 1;
            if waiting[after] == 0 {
                let new = Some(entry(after));
                ready.extend(next.min(new));
                next = next.max(new);
            }
        }
        match (next.as_mut(), ready.peek_mut()) {
            (Some(next), Some(mut top)) if *top > *next => std::mem::swap(next, &mut top),
            (None, Some(top)) => next = Some(PeekMut::pop(top)),
            _ => {}
        }
    }
    order
}

/// Per vertex, the most edges on a path to it. Every edge must go up.
pub fn depths(before: &Lists<u32, u32>) -> Vec<u32> {
    let mut depths: Vec<u32> = Vec::with_capacity(before.len());
    for list in before.iter() {
        depths.push(list.iter().map(|&other| depths[other as usize] + 1).max().unwrap_or(0));
    }
    depths
}

/// Each vertex just before it is first needed, the deepest operand first, as a register allocator
/// would evaluate an expression. That keeps few results waiting. Every edge must go up.
pub fn on_demand(before: &Lists<u32, u32>) -> Vec<u32> {
    let (count, depth, readers) = (before.len(), depths(before), before.occurrences(before.len()));
    let sinks = (0..count as u32).rev().filter(|&vertex| readers[vertex] == 0);
    let mut pending: Vec<_> = sinks.map(|vertex| (vertex, false)).collect();
    let (mut order, mut is_seen) = (Vec::with_capacity(count), vec![false; count]);
    while let Some((vertex, operands_are_done)) = pending.pop() {
        if operands_are_done {
            order.push(vertex);
        } else if !std::mem::replace(&mut is_seen[vertex as usize], true) {
            pending.push((vertex, true));
            let first = pending.len();
            pending.extend(
                before[vertex].iter().filter(|&&v| !is_seen[v as usize]).map(|&v| (v, false)),
            );
            pending[first..].sort_unstable_by_key(|&(v, _)| (depth[v as usize], Reverse(v)));
        }
    }
    order
}
