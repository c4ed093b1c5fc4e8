//! The graph file, and the fingerprint that ties a plan to its model.
//!
//! Loading replays the builder, so a file can hold nothing that the builder would refuse.

use serde::{Deserialize, Serialize, Serializer};
use xxhash_rust::xxh3::Xxh3;

use super::*;
use crate::{Result, bail, error};

const FORMAT: &str = "tensorlogic-graph";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File<Tensors, Nodes> {
    format: String,
    version: u32,
    tensors: Tensors,
    nodes: Nodes,
    dependencies: Vec<(NodeId, NodeId)>,
    outputs: Vec<TensorId>,
    setting: Arc<Setting>,
    /// The nodes above are the unfused ones.
    fusion_groups: Vec<Vec<NodeId>>,
}

/// Writes a sequence without collecting it first.
struct Streamed<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Streamed<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

impl Graph {
    pub fn to_json(&self) -> Vec<u8> {
        let graph = self.unfused();
        let file = File {
            format: FORMAT.into(),
            version: VERSION,
            tensors: Streamed(graph.tensors().map(|tensor| graph.describe_tensor(tensor))),
            nodes: Streamed(graph.nodes().map(|node| graph.describe_node(node))),
            dependencies: graph.dependencies.clone(),
            fusion_groups: self.fusion_groups(),
            outputs: self.outputs().collect(),
            setting: Arc::clone(&self.setting),
        };
        serde_json::to_vec(&file).expect("a graph holds only strings, integers and lists")
    }

    pub fn from_json(json: &str) -> Result<Arc<Self>> {
        let file: File<Vec<NewTensor>, Vec<NewNode>> = serde_json::from_str(json)
            .map_err(|cause| error!(Format, "Not a valid graph file: {cause}."))?;
        if (file.format.as_str(), file.version) != (FORMAT, VERSION) {
            bail!(Format, "Expected a {FORMAT} file of version {VERSION}.");
        }
        let noise = file.setting.noise.iter().map(|&(_, noise)| noise);
        if let Some(error) = noise.chain(file.setting.cost_error).find(|&error| error < 0.0) {
            bail!(Format, "A `noise` or a `cost_error` cannot be negative, but one is {error}.");
        }
        let mut graph = Graph { setting: file.setting, ..Graph::default() };
        for tensor in file.tensors {
            graph.add_tensor(tensor)?;
        }
        for node in file.nodes {
            let node = graph.add_node(node)?;
            graph.check_result_type(node)?;
        }
        for (before, after) in file.dependencies {
            graph.add_dependencies(&[before], &[after])?;
        }
        graph.add_outputs(&file.outputs)?;
        graph.set_execution(graph.execution().clone())?;
        if let Some(view) =
            graph.tensors().find(|&t| graph.base(t).is_some() && graph.producer(t).is_none())
        {
            bail!(Graph, "Tensor '{}' is a view, but no node makes it.", graph.tensor_name(view));
        }
        Arc::new(graph).regrouped(&file.fusion_groups)
    }

    fn check_result_type(&self, node: NodeId) -> Result<()> {
        if !matches!(self.op(node), Op::Opaque | Op::Copy) {
            let result = self.results(node)[0];
            let implied =
                self.result_type(self.op(node), self.operands(node), self.shape(result))?;
            // Files of the first release have the absolute value of a complex number as complex.
            let is_as_released = *self.op(node) == Op::Unary(UnaryOp::Abs)
                && self.dtype(result) == self.dtype(self.operands(node)[0]);
            if (self.dtype(result) != Some(implied.dtype) && !is_as_released)
                || implied.shape.is_some_and(|shape| self.shape(result) != Some(&shape))
            {
                let name = self.node_name(node);
                bail!(Shape, "The result of '{name}' does not have the type its operands imply.");
            }
        }
        Ok(())
    }

    /// A hash of the operators, their wiring and the sizes of the stored weights. Times and the
    /// sizes of activations are left out: those change with the dims or with a profile.
    pub fn fingerprint(&self) -> String {
        if let Some(origin) = &self.origin {
            return origin.graph.fingerprint();
        }
        let mut hash = Xxh3::new();
        let mut record = Vec::new();
        for node in self.nodes() {
            record.clear();
            // What an imported operator is taken for may depend on the shapes that are known.
            let is_own = self.detail(node).is_none_or(|detail| detail.operator.is_none());
            let op = is_own.then(|| self.op(node));
            let wiring = (self.operator(node), op, self.operands(node), self.results(node));
            serde_json::to_writer(&mut record, &wiring).expect("writing to memory cannot fail");
            hash.update(&record);
        }
        let weights = self
            .tensors()
            .filter(|&t| self.public_kind(t) == TensorKind::Weight && self.producer(t).is_none())
            .map(|t| (t, self.nbytes(t)));
        let rest = (Streamed(weights), &self.dependencies, self.outputs().collect::<Vec<_>>());
        hash.update(&serde_json::to_vec(&rest).expect("writing to memory cannot fail"));
        format!("{:032x}", hash.digest128())
    }

    /// A hash of the sizes and costs that the user gave, which the fingerprint leaves out. Of an
    /// imported model those are the inputs' sizes: the rest follow, and may yet be corrected.
    pub fn dimensions(&self) -> String {
        let (graph, is_imported) = (self.unfused(), self.is_imported());
        let given = graph.tensors().filter(|&tensor| !is_imported || graph.is_input(tensor));
        let sizes = given.map(|tensor| (graph.nbytes(tensor), graph.transfer_cost(tensor)));
        let costs = graph
            .nodes()
            .filter(|_| !is_imported)
            .map(|node| (graph.costs.of(node).sorted().collect_vec(), graph.resident_bytes(node)));
        let mut hash = Xxh3::new();
        let dims = &graph.setting.dims;
        serde_json::to_writer(&mut hash, &(Streamed(sizes), Streamed(costs), dims))
            .expect("hashing cannot fail");
        format!("{:032x}", hash.digest128())
    }

    /// Whether some node is an operator of another framework.
    pub fn is_imported(&self) -> bool {
        let graph = self.unfused();
        graph.nodes().any(|node| graph.detail(node).is_some_and(|detail| detail.operator.is_some()))
    }
}
