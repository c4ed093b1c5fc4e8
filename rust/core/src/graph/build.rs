//! Growing a graph. Each method checks everything first, so one that fails changes nothing.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::*;
use crate::limits::{MAX_COST_KEYS, MAX_EDGES, MAX_NODES, MAX_RANK, unaffordable};
use crate::units::{narrow, product};
use crate::{Result, bail, error};

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewTensor {
    pub name: Option<Arc<str>>,
    pub kind: TensorKind,
    #[serde(rename = "type")]
    pub tensor_type: Option<TensorType>,
    /// By default this follows from the type. Without either, the size is unknown.
    pub nbytes: Option<Bytes>,
    pub view_of: Option<TensorId>,
    pub transfer_ns: Option<Nanos>,
    pub value: Option<Arc<[u8]>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NewNode {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<Arc<str>>,
    #[serde(skip_serializing_if = "is_default")]
    pub op: Op,
    pub operands: Vec<TensorId>,
    pub results: Vec<TensorId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub costs: Vec<(CostKey, Nanos)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<Arc<Detail>>,
}

impl TensorType {
    pub fn nbytes(&self) -> Result<Option<Bytes>> {
        let Some(shape) = &self.shape else { return Ok(None) };
        if shape.len() > MAX_RANK {
            bail!(Shape, "A shape has {} axes; the limit is {MAX_RANK}.", shape.len());
        }
        let elements = narrow(product(shape.iter().copied()), "A tensor's element count")?;
        Bytes::narrow(product([elements, self.dtype.bits()]).div_ceil(8), "A tensor's size")
            .map(Some)
    }
}

impl Graph {
    pub fn check_node(&self, node: NodeId) -> Result<()> {
        if node.index() >= self.num_nodes() {
            bail!(Graph, "There is no node {node}: the graph has {} nodes.", self.num_nodes());
        }
        Ok(())
    }

    pub fn check_tensors(&self, tensors: &[TensorId]) -> Result<()> {
        let count = self.num_tensors();
        match tensors.iter().find(|&&tensor| tensor.index() >= count || self.is_fused_away(tensor))
        {
            Some(&tensor) if tensor.index() < count => bail!(
                Graph,
                "'{}' was fused away. To keep it, make it an output before fusing.",
                self.tensor_name(tensor)
            ),
            Some(tensor) => bail!(Graph, "There is no tensor {tensor}: the graph has {count}."),
            None => Ok(()),
        }
    }

    fn check_room(&self, tensors: usize, edges: usize) -> Result<()> {
        if self.num_nodes() >= MAX_NODES || self.num_tensors() + tensors > MAX_NODES {
            bail!(Graph, "A graph may have at most {MAX_NODES} nodes and as many tensors.");
        }
        if edges.saturating_add(self.operands.items().len() + self.dependencies.len()) > MAX_EDGES {
            bail!(Graph, "A graph may have at most {MAX_EDGES} edges.");
        }
        Ok(())
    }

    /// Adds a tensor with no producer yet. A view of a weight or a constant takes that kind.
    pub fn add_tensor(&mut self, new: NewTensor) -> Result<TensorId> {
        self.check_room(1, 0)?;
        self.check_tensors(new.view_of.as_slice())?;
        let implied = new.tensor_type.as_ref().map(TensorType::nbytes).transpose()?.flatten();
        for amount in new.nbytes.map(u64::from).into_iter().chain(new.transfer_ns.map(u64::from)) {
            narrow(amount.into(), "A tensor's size or transfer cost")?;
        }
        if new.value.as_ref().is_some_and(|value| Some(Bytes(value.len() as u64)) != implied) {
            bail!(Shape, "A constant's value does not have the size of its shape and dtype.");
        }
        let kind = match new.view_of {
            Some(base) if self.is_static(base) => self.kind(base),
            Some(_) => TensorKind::Activation,
            None => new.kind,
        };

        self.mirror(|unfused| unfused.add_tensor(new.clone()))?;
        let tensor = TensorId::new(self.num_tensors());
        self.producers.push(NO_NODE);
        self.sizes.set(tensor, new.nbytes.or(implied).unwrap_or(UNKNOWN));
        self.kinds.set(tensor, kind);
        new.tensor_type.into_iter().for_each(|known| self.set_type(tensor, known));
        self.tensor_names.set(tensor, new.name);
        self.bases.set(tensor, new.view_of);
        self.transfer_costs.set(tensor, new.transfer_ns);
        self.values.extend(new.value.map(|value| (tensor, value)));
        Ok(tensor)
    }

    /// Adds a node over tensors that exist. Its operands may get their producers later.
    pub fn add_node(&mut self, mut new: NewNode) -> Result<NodeId> {
        self.check_operands(&new)?;
        self.check_tensors(&new.results)?;
        if new.op != Op::Opaque && new.results.len() != 1 {
            bail!(Graph, "'{}' has one result, not {}.", new.op.name(), new.results.len());
        }
        new.results.sort_unstable();
        for (i, &tensor) in new.results.iter().enumerate() {
            let fault =
                if self.producer(tensor).is_some() || new.results[..i].last() == Some(&tensor) {
                    "has two producers"
                } else if matches!(self.kind(tensor), TensorKind::Input | TensorKind::State) {
                    "is an input, so no node may produce it"
                } else if self.base(tensor).is_some_and(|base| !new.operands.contains(&base)) {
                    "is a view of a tensor that its producer does not read"
                } else {
                    continue;
                };
            bail!(Graph, "Tensor '{}' {fault}.", self.tensor_name(tensor));
        }

        self.mirror(|unfused| unfused.add_node(new.clone()))?;
        let node = NodeId::new(self.num_nodes());
        for &tensor in &new.results {
            self.producers[tensor] = node;
        }
        self.operands.push(new.operands);
        self.results.push(new.results);
        self.ops.set(node, new.op);
        self.node_names.set(node, new.name);
        self.details.set(node, new.detail);
        for (key, cost) in new.costs {
            self.costs.set(node, &key, cost);
        }
        Ok(node)
    }

    fn check_operands(&self, new: &NewNode) -> Result<()> {
        self.check_room(0, new.operands.len())?;
        self.check_tensors(&new.operands)?;
        if let Some(arity) = new.op.arity().filter(|&arity| arity != new.operands.len()) {
            let what = match &new.op {
                Op::Einsum(spec) => format!("The einsum '{spec}'"),
                op => format!("'{}'", op.name()),
            };
            bail!(Graph, "{what} takes {arity} operands, but got {}.", new.operands.len());
        }
        let (known, keys) = (self.costs.keys(), new.costs.iter().map(|(key, _)| key));
        if known.len() + keys.filter(|key| !known.contains(key)).count() > MAX_COST_KEYS {
            bail!(Graph, "Costs may name at most {MAX_COST_KEYS} devices. Give them by type.");
        }
        let declared = new.detail.iter().flat_map(|detail| {
            [detail.flops, detail.traffic_bytes.map(u64::from), Some(detail.resident_bytes.0)]
                .into_iter()
                .flatten()
        });
        for amount in new.costs.iter().map(|&(_, cost)| cost.0).chain(declared) {
            narrow(amount.into(), "A node's cost or size")?;
        }
        Ok(())
    }

    /// Adds an einsum, unary, binary or reduce node, and the result that its operands imply.
    pub fn apply(&mut self, mut new: NewNode) -> Result<TensorId> {
        self.check_operands(&new)?;
        let tensor_type = Some(self.result_type(&new.op, &new.operands, None)?);
        let result = self.add_tensor(NewTensor { tensor_type, ..NewTensor::default() })?;
        new.results = vec![result];
        self.add_node(new)?;
        Ok(result)
    }

    /// Adds an opaque node, and a result of each size. `None` is an unknown size.
    pub fn add_task(&mut self, mut new: NewNode, sizes: &[Option<Bytes>]) -> Result<NodeId> {
        self.check_operands(&new)?;
        self.check_room(sizes.len(), 0)?;
        narrow(sizes.iter().flatten().max().map_or(0, |&size| size.into()), "A tensor's size")?;
        for &nbytes in sizes {
            new.results.push(self.add_tensor(NewTensor { nbytes, ..NewTensor::default() })?);
        }
        self.add_node(new)
    }

    /// Orders every node of `before` ahead of every node of `after`.
    pub fn add_dependencies(&mut self, before: &[NodeId], after: &[NodeId]) -> Result<()> {
        let edges = before.len().saturating_mul(after.len());
        self.check_room(0, edges)?;
        if let Some(size) = unaffordable(edges * size_of::<(NodeId, NodeId)>()) {
            bail!(
                Graph,
                "{edges} order-only edges need {size}, more memory than there is. Put one task \
                 between the two lists."
            );
        }
        before.iter().chain(after).try_for_each(|&node| self.check_node(node))?;
        if let Some(&fused) =
            before.iter().chain(after).find(|&&n| self.members(n).nth(1).is_some())
        {
            bail!(
                Graph,
                "'{}' is fused. Add order-only edges before fusing.",
                self.node_name(fused)
            );
        }
        let roots = [before, after].map(|nodes| nodes.iter().map(|&n| self.root(n)).collect_vec());
        self.mirror(|unfused| unfused.add_dependencies(&roots[0], &roots[1]))?;
        self.dependencies.extend(before.iter().flat_map(|&a| after.iter().map(move |&b| (a, b))));
        Ok(())
    }

    pub fn add_outputs(&mut self, tensors: &[TensorId]) -> Result<()> {
        self.check_tensors(tensors)?;
        self.mirror(|unfused| unfused.add_outputs(tensors))?;
        self.outputs.extend(tensors);
        Ok(())
    }

    /// What [`Self::add_tensor`] needs to add this tensor of an unfused graph again.
    pub fn describe_tensor(&self, tensor: TensorId) -> NewTensor {
        let tensor_type = self.tensor_type(tensor).cloned();
        let implied = tensor_type.as_ref().and_then(|t| t.nbytes().ok()).flatten();
        NewTensor {
            name: self.tensor_names[tensor].clone(),
            kind: self.kind(tensor),
            tensor_type,
            nbytes: self.nbytes(tensor).filter(|&nbytes| Some(nbytes) != implied),
            view_of: self.base(tensor),
            transfer_ns: self.transfer_cost(tensor),
            value: self.values.get(&tensor).cloned(),
        }
    }

    /// What [`Self::add_node`] needs to add this node of an unfused graph again.
    pub fn describe_node(&self, node: NodeId) -> NewNode {
        NewNode {
            name: self.node_names[node].clone(),
            op: self.op(node).clone(),
            operands: self.operands(node).to_vec(),
            results: self.results(node).to_vec(),
            costs: self.costs.of(node).map(|(key, cost)| (key.clone(), cost)).collect(),
            detail: self.details[node].clone(),
        }
    }

    pub(super) fn retype(&mut self, tensor: TensorId, new: TensorType) -> Result<()> {
        self.sizes.set(tensor, new.nbytes()?.unwrap_or(UNKNOWN));
        self.set_type(tensor, new);
        Ok(())
    }

    fn set_type(&mut self, tensor: TensorId, new: TensorType) {
        let elements = new.shape.as_ref().map(|shape| product(shape.iter().copied()) as u64);
        self.type_ids.set(tensor, Some(self.types.insert_full(new, elements).0 as u32));
    }

    pub(super) fn typed(&self, tensor: TensorId) -> Result<&TensorType> {
        self.tensor_type(tensor).ok_or_else(|| {
            let name = self.tensor_name(tensor);
            error!(Shape, "'{name}' has a size but no dtype or shape, so only a task can read it.")
        })
    }
}
