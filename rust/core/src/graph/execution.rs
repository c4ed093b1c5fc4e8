//! What an importer knows about how a model really runs. The fingerprint covers none of it.

use super::*;
use crate::runtime::Runtime;
use crate::{Result, bail};

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Execution {
    /// What the graph is planned for, unless the caller says otherwise.
    pub runtime: Runtime,
    /// Each state, with each result that is written into it, in program order.
    pub writes: Vec<(TensorId, TensorId)>,
    pub pass: Option<EagerPass>,
    /// Nodes that the runtime makes one kernel of, such as a product and its quantizers. No search
    /// parts them unless a constraint does.
    #[serde(rename = "units")]
    pub qdq_groups: Vec<(NodeId, NodeId)>,
    pub workflow: Option<Workflow>,
}

/// The tasks of a workflow are programs. Its tensors are files on disk, and take no memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workflow {
    /// The memory of each task while it runs.
    pub holds: Vec<Hold>,
    /// The cores that each task takes. Any task past the end takes one.
    pub cores: Vec<u32>,
}

/// What one eager pass through the model was seen to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EagerPass {
    /// How many nodes it covers. Any others were added later.
    pub nodes: u32,
    /// All that those nodes allocate, in the place of their results.
    pub holds: Vec<Hold>,
    /// The nodes that only the trace runs, ascending.
    pub skipped: Vec<NodeId>,
    /// Whether the holds are all of each device's activations, under any runtime. They then cover
    /// the copies that it is sent too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_total: bool,
}

/// Memory that `node` takes as it starts. It is given back when `until` ends, or else never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    pub node: NodeId,
    pub nbytes: Bytes,
    pub until: Option<NodeId>,
}

impl Graph {
    pub fn execution(&self) -> &Execution {
        &self.setting.execution
    }

    /// Its nodes are those of the unfused graph.
    pub fn set_execution(&mut self, execution: Execution) -> Result<()> {
        let graph = self.unfused();
        for &(state, result) in &execution.writes {
            graph.check_tensors(&[state, result])?;
            if !graph.is_state(state) || graph.producer(result).is_none() || graph.is_static(result)
            {
                bail!(Graph, "'{}' is not a node's write to state.", graph.tensor_name(result));
            }
        }
        execution.qdq_groups.iter().try_for_each(|&(a, b)| graph.check_node(a.max(b)))?;
        if let Some(EagerPass { nodes, holds, skipped, .. }) = &execution.pass {
            let named = holds.iter().flat_map(|hold| hold.until.into_iter().chain([hold.node]));
            let is_covered = named.chain(skipped.iter().copied()).all(|node| node.0 < *nodes);
            if *nodes as usize > graph.num_nodes() || !is_covered || !skipped.is_sorted() {
                bail!(Graph, "The record of an eager pass names nodes that the graph lacks.");
            }
            Bytes::checked_sum(holds.iter().map(|hold| hold.nbytes), "The memory of a pass")?;
        }
        if let Some(Workflow { holds, cores }) = &execution.workflow {
            let is_sound = |hold: &Hold| {
                hold.until == Some(hold.node) && hold.node.index() < graph.num_nodes()
            };
            if !holds.iter().all(is_sound) || cores.len() > graph.num_nodes() || cores.contains(&0)
            {
                bail!(
                    Graph,
                    "The record of a workflow's memory and cores does not suit its tasks."
                );
            }
            Bytes::checked_sum(holds.iter().map(|hold| hold.nbytes), "The memory of a workflow")?;
        }
        self.set_setting(Arc::new(Setting { execution, ..Setting::clone(&self.setting) }));
        Ok(())
    }

    /// It says nothing about a graph that has since been fused.
    pub fn workflow(&self) -> Option<&Workflow> {
        self.execution()
            .workflow
            .as_ref()
            .filter(|_| self.unfused().num_nodes() == self.num_nodes())
    }

    /// How many cores the node takes on a machine that has several.
    pub fn cores(&self, node: NodeId) -> u32 {
        self.workflow().and_then(|workflow| workflow.cores.get(node.index()).copied()).unwrap_or(1)
    }

    /// Each state that is in use, with the node that it lives with: its first writer, or else its
    /// first reader.
    pub fn states(&self) -> Vec<(TensorId, NodeId)> {
        if self.kinds.is_blank() {
            return Vec::new();
        }
        let writes = self.execution().writes.iter();
        let writers = writes.filter_map(|&(state, result)| Some((state, self.producer(result)?)));
        let readers = self.nodes().flat_map(|node| {
            self.operands(node).iter().filter(|&&t| self.is_state(t)).map(move |&t| (t, node))
        });
        let outputs = self.outputs().filter(|&t| self.is_state(t)).map(|t| (t, NodeId(0)));
        writers.chain(readers).chain(outputs).unique_by(|&(state, _)| state).sorted().collect()
    }
}
