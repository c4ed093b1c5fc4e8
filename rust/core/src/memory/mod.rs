//! Memory on one device: what is live along an order, a better order, and offsets in one arena.

pub mod arena;
pub mod order;

use crate::Result;
use crate::graph::{NodeId, PerTensor, Snapshot, TensorId};
use crate::model::weight_holders;
use crate::tables::Table;
use crate::units::Bytes;

/// What is live at each step of an order. An unknown size counts as nothing.
pub struct Liveness {
    /// The bytes that each tensor adds: none for a view, or for a tensor that nothing needs.
    pub nbytes: PerTensor<Bytes>,
    /// The first and the last step at which each is live.
    pub spans: PerTensor<(u32, u32)>,
    /// Per step.
    pub live_bytes: Vec<Bytes>,
    /// Weights, constants and what nodes keep resident. With the inputs, these are always live.
    pub weight_bytes: Bytes,
    pub input_bytes: Bytes,
    pub total_bytes: Bytes,
}

impl Liveness {
    /// `order` must be a topological order of the nodes.
    pub fn new(graph: &Snapshot, order: &[NodeId]) -> Result<Self> {
        let nbytes = stored_bytes(graph);
        let resident =
            Bytes::checked_sum(graph.nodes().map(|node| graph.resident_bytes(node)), "Memory")?;
        let total_bytes =
            Bytes::checked_sum(nbytes.iter().copied().chain([resident]), "The total memory")?;
        let end = order.len().saturating_sub(1) as u32;
        let mut spans = Table::filled(graph.num_tensors(), (0, end));
        for (&node, step) in order.iter().zip(0..) {
            let made = graph.results(node).iter().filter(|&&tensor| !graph.is_static(tensor));
            made.for_each(|&tensor| spans[tensor] = (step, step));
            graph.operands(node).iter().for_each(|&t| spans[t].1 = spans[t].1.max(step));
        }
        graph.outputs().for_each(|tensor| spans[tensor].1 = end);
        for view in graph.tensors().rev() {
            if let Some(base) = graph.base(view) {
                spans[base].1 = spans[base].1.max(spans[view].1);
            }
        }

        let mut live_bytes = vec![Bytes::ZERO; end as usize + 2];
        live_bytes[0] = resident;
        for (&(first, last), &bytes) in spans.iter().zip(&nbytes) {
            live_bytes[first as usize].add_signed(1, bytes);
            live_bytes[last as usize + 1].add_signed(-1, bytes);
        }
        live_bytes.truncate(order.len());
        let mut live = Bytes::ZERO;
        for change in &mut live_bytes {
            live.add_signed(1, *change);
            *change = live;
        }
        let inputs = graph.tensors().filter(|&tensor| graph.is_input(tensor));
        let input_bytes = inputs.map(|tensor| nbytes[tensor]).sum();
        let stored = graph.statics().chain(graph.states().into_iter().map(|(state, _)| state));
        let weight_bytes = resident + stored.map(|tensor| nbytes[tensor]).sum::<Bytes>();
        Ok(Self { nbytes, spans, live_bytes, weight_bytes, input_bytes, total_bytes })
    }

    pub fn peak_bytes(&self) -> Bytes {
        self.live_bytes.iter().copied().fold(self.weight_bytes + self.input_bytes, Bytes::max)
    }
}

/// The tensors in use that own their storage. Weights count as they do in a plan.
fn stored_bytes(graph: &Snapshot) -> PerTensor<Bytes> {
    let mut is_stored = graph.touched();
    graph.statics().for_each(|tensor| is_stored[tensor] = false);
    weight_holders(graph).into_iter().for_each(|(weight, _)| is_stored[weight] = true);
    let owns = |tensor: TensorId| is_stored[tensor] && graph.base(tensor).is_none();
    graph.tensors().map(|t| if owns(t) { graph.known_bytes(t) } else { Bytes::ZERO }).collect()
}
