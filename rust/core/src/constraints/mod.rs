//! What users know and the planner does not: pins, groups, and what a device cannot run.
//!
//! [`Constraints`] are written in the user's names. Matching them against a graph gives
//! [`Requirements`], which the checker tests one by one. Unifying those gives the [`Rules`] that
//! the planners search within.

mod conflict;
mod matching;
mod solve;

use rustc_hash::FxHashMap;

use crate::graph::{NodeId, TensorId};
use crate::model::DeviceSet;

pub use solve::{Rules, SetId, Sets};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Index(i64),
    /// A name, a module path or a glob.
    Pattern(String),
}

#[derive(Clone, Debug)]
pub struct Pin {
    pub target: Target,
    pub devices: DeviceSet,
}

#[derive(Clone, Debug, Default)]
pub struct Constraints {
    pub pins: Vec<Pin>,
    pub groups: Vec<Vec<Target>>,
    /// Groups of two nodes in bulk, end to end.
    pub paired: Vec<NodeId>,
    /// The most stages that a plan may have, on all devices together.
    pub max_stages: Option<usize>,
    /// What each pattern matches, once [`Self::matching`] has tied these to one graph.
    pub matched: Option<FxHashMap<String, Vec<Subject>>>,
}

impl Constraints {
    pub fn pairs(&self) -> &[[NodeId; 2]] {
        self.paired.as_chunks().0
    }
}

/// Something that a target matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Subject {
    Node(NodeId),
    /// The node at this position of another node's body.
    Inner(NodeId, u32),
    /// A node that reads the matched weight.
    Reader(NodeId, TensorId),
    Input(TensorId),
}

impl Subject {
    pub fn node(self) -> Option<NodeId> {
        match self {
            Self::Node(node) | Self::Inner(node, _) | Self::Reader(node, _) => Some(node),
            Self::Input(_) => None,
        }
    }
}

pub struct Requirements<'a> {
    pub constraints: &'a Constraints,
    /// What each pin matched.
    pub pinned: Vec<Vec<Subject>>,
    /// What each group matched.
    pub groups: Vec<Vec<Subject>>,
}
