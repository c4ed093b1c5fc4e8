//! A fused graph is the unfused one, contracted by groups of its nodes.
//!
//! It keeps the unfused graph and that graph's tensor ids, so names, files and plans all map back.
//! Only the result of a group's last member leaves the group, so contracting makes no cycle.

use super::*;
use crate::einsum::Merged;
use crate::{Result, bail, error};

#[derive(Clone, Debug)]
pub(super) struct Origin {
    pub graph: Arc<Graph>,
    /// Per node, the unfused nodes that it holds, producers first.
    pub members: Lists<NodeId, NodeId>,
    /// Per unfused node.
    pub holders: PerNode<NodeId>,
}

impl Graph {
    pub fn unfused(&self) -> &Graph {
        self.origin.as_ref().map_or(self, |origin| &origin.graph)
    }

    /// The nodes of [`Self::unfused`] that the node stands for, producers first.
    pub fn members(
        &self,
        node: NodeId,
    ) -> impl DoubleEndedIterator<Item = NodeId> + Clone + use<'_> {
        let listed = self.origin.as_ref().map(|origin| &origin.members[node]);
        listed.unwrap_or_default().iter().copied().chain(listed.is_none().then_some(node))
    }

    /// The member that makes the node's results.
    pub fn root(&self, node: NodeId) -> NodeId {
        self.members(node).next_back().unwrap_or(node)
    }

    /// The node that stands for this node of [`Self::unfused`].
    pub fn holder(&self, member: NodeId) -> NodeId {
        self.origin.as_ref().map_or(member, |origin| origin.holders[member])
    }

    /// Whether the tensor now exists only within a fused node.
    pub fn is_fused_away(&self, tensor: TensorId) -> bool {
        self.producer(tensor).is_none() && self.unfused().producer(tensor).is_some()
    }

    /// The members of each node that has several.
    pub fn fusion_groups(&self) -> Vec<Vec<NodeId>> {
        let lists = self.origin.iter().flat_map(|origin| origin.members.iter());
        lists.filter(|members| members.len() > 1).map(Vec::from).collect()
    }

    /// The graph that [`Self::fusion_groups`] describes. The groups may come from a file.
    pub fn regrouped(self: &Arc<Self>, groups: &[Vec<NodeId>]) -> Result<Arc<Self>> {
        let source = self.origin.as_ref().map_or(self, |origin| &origin.graph);
        if groups.is_empty() {
            return Ok(Arc::clone(source));
        }
        let (mut readers, mut roots) =
            (source.read_counts(), Table::filled(source.num_nodes(), None));
        let is_ordered = source.ordered_nodes();
        for group in groups {
            for (at, &node) in group.iter().enumerate().rev() {
                source.check_node(node)?;
                let is_inner = at + 1 < group.len();
                if roots[node].replace(group[group.len() - 1]).is_some()
                    || source.role(node).is_none()
                    || is_inner && (readers[source.results(node)[0]] > 0 || is_ordered[node])
                {
                    bail!(Format, "'{}' cannot be in its fusion group.", source.node_name(node));
                }
                source.operands(node).iter().for_each(|&tensor| readers[tensor] -= 1);
            }
            // Reads from within this group are no excuse for the next.
            let reads = group.iter().flat_map(|&node| source.operands(node));
            reads.for_each(|&tensor| readers[tensor] += 1);
        }
        let alone = source.nodes().filter(|&node| roots[node].is_none()).map(|node| (node, node));
        let grouped = groups.iter().flatten().map(|&node| (roots[node].unwrap_or(node), node));
        Ok(Arc::new(source.contract(&Lists::group(source.num_nodes(), alone.chain(grouped)))?))
    }

    /// One node for each list that is not empty. The lists hold nodes of [`Self::unfused`].
    pub(crate) fn contract(self: &Arc<Self>, lists: &Lists<NodeId, NodeId>) -> Result<Self> {
        let source = self.origin.as_ref().map_or(self, |origin| &origin.graph);
        let mut fused = source.without_nodes();
        let mut origin = Origin {
            graph: Arc::clone(source),
            members: Lists::with_capacity(0, source.num_nodes()),
            holders: Table::filled(source.num_nodes(), NO_NODE),
        };
        let mut last_reader = Table::filled(source.num_tensors(), NO_NODE);
        for members in lists.iter() {
            let (Some(&root), node) = (members.last(), NodeId::new(fused.num_nodes())) else {
                continue;
            };
            members.iter().for_each(|&member| origin.holders[member] = node);
            origin.members.push(members.iter().copied());
            source.results(root).iter().for_each(|&tensor| fused.producers[tensor] = node);
            fused.results.push(source.results(root).iter().copied());
            if members.len() == 1 {
                fused.operands.push(source.operands(root).iter().copied());
                fused.ops.set(node, source.op(root).clone());
                fused.details.set(node, source.details[root].clone());
                source.costs.of(root).for_each(|(key, cost)| fused.costs.set(node, key, cost));
                continue;
            }
            let (op, merged_operands) = source.fused_op(members).ok_or_else(|| {
                error!(Format, "The fusion group of '{}' is not valid.", source.node_name(root))
            })?;
            let is_new = |&tensor: &TensorId| {
                source.producer(tensor).is_none_or(|maker| origin.holders[maker] != node)
                    && std::mem::replace(&mut last_reader[tensor], node) != node
            };
            let reads = members.iter().flat_map(|&member| source.operands(member)).copied();
            match merged_operands {
                Some(operands) => fused.operands.push(operands),
                None => fused.operands.push(reads.filter(is_new)),
            }
            fused.ops.set(node, op);
            let detail = source.detail(root).map(|&Detail { ref module, backward, .. }| {
                Arc::new(Detail { module: module.clone(), backward, ..Detail::default() })
            });
            fused.details.set(node, detail);
        }
        let holders = &origin.holders;
        fused.dependencies =
            source.dependencies.iter().map(|&(a, b)| (holders[a], holders[b])).collect();
        Ok(Self { origin: Some(origin), ..fused })
    }

    /// What the members do together, and if that is one einsum, its operands.
    fn fused_op(&self, members: &[NodeId]) -> Option<(Op, Option<Vec<TensorId>>)> {
        let is_map = |&&node: &&NodeId| self.role(node) == Some(Role::Elementwise);
        let maps = members.iter().take_while(is_map).count();
        let reduction = match members[maps..] {
            [] => None,
            [last] if self.role(last) == Some(Role::Reduction) => Some(self.op(last).clone()),
            ref einsums => {
                let merged = self.merge_einsums(einsums)?;
                if maps == 0 {
                    return Some((Op::Einsum(Arc::new(merged.spec()?)), Some(merged.operands)));
                }
                Some(Op::Reduce(ReduceOp::Sum, Arc::new(merged.spec()?.summed_axes()?)))
            }
        };
        // A reduction must read the last of the elementwise members.
        let mapped = self.results(members[maps - 1]).first();
        let is_joined = members.get(maps).is_none_or(|&next| self.operands(next).first() == mapped);
        is_joined.then(|| (Op::Fused(reduction.map(Arc::new)), None))
    }

    fn merge_einsums(&self, members: &[NodeId]) -> Option<Merged> {
        let mut made = FxHashMap::default();
        for &member in members {
            let Op::Einsum(spec) = self.op(member) else { return None };
            let mut merged = Merged::new(spec, self.operands(member))?;
            for (position, operand) in self.operands(member).iter().enumerate().rev() {
                if let Some(producer) = made.remove(operand) {
                    merged = merged.absorbing(position, &producer)?;
                }
            }
            made.insert(self.results(member)[0], merged);
        }
        made.into_values().exactly_one().ok()
    }

    fn without_nodes(&self) -> Self {
        Self {
            producers: Table::filled(self.num_tensors(), NO_NODE),
            sizes: self.sizes.clone(),
            kinds: self.kinds.clone(),
            type_ids: self.type_ids.clone(),
            types: self.types.clone(),
            bases: self.bases.clone(),
            transfer_costs: self.transfer_costs.clone(),
            values: self.values.clone(),
            outputs: self.outputs.clone(),
            setting: Arc::clone(&self.setting),
            ..Self::default()
        }
    }

    pub fn set_setting(&mut self, setting: Arc<Setting>) {
        self.origin
            .iter_mut()
            .for_each(|origin| Arc::make_mut(&mut origin.graph).setting = Arc::clone(&setting));
        self.setting = setting;
    }

    /// Makes an addition to the unfused graph too, so that the two stay in step.
    pub(super) fn mirror<T>(&mut self, add: impl FnOnce(&mut Self) -> Result<T>) -> Result<()> {
        let Some(origin) = &mut self.origin else { return Ok(()) };
        add(Arc::make_mut(&mut origin.graph))?;
        if origin.holders.len() < origin.graph.num_nodes() {
            origin.members.push([NodeId::new(origin.holders.len())]);
            origin.holders.push(NodeId::new(origin.members.len() - 1));
        }
        Ok(())
    }
}
