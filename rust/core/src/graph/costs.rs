//! Explicit node costs: one column of times per kind of device that a cost was given for.

use serde::{Deserialize, Serialize};

use super::NodeId;
use crate::tables::Column;
use crate::units::{LIMIT, Nanos};

const UNKNOWN: Nanos = Nanos::MAX;

/// The devices that a cost applies to. Where several keys apply, the greatest wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CostKey {
    Any,
    /// The device at this position of the cluster.
    Position(u32),
    Type(String),
    Device(String, u32),
}

#[derive(Clone, Debug, Default)]
pub struct Costs {
    keys: Vec<CostKey>,
    columns: Vec<Column<NodeId, Nanos>>,
}

impl Costs {
    pub fn keys(&self) -> &[CostKey] {
        &self.keys
    }

    /// The node's cost under `keys()[column]`.
    pub fn get(&self, column: usize, node: NodeId) -> Option<Nanos> {
        Some(self.columns[column][node]).filter(|&cost| cost != UNKNOWN)
    }

    pub fn of(&self, node: NodeId) -> impl Iterator<Item = (&CostKey, Nanos)> {
        self.keys.iter().enumerate().filter_map(move |(i, key)| Some((key, self.get(i, node)?)))
    }

    pub fn least(&self, node: NodeId) -> Option<Nanos> {
        self.columns.iter().map(|column| column[node]).min().filter(|&cost| cost != UNKNOWN)
    }

    /// The costs of all `nodes`, if each has just one, for any device.
    pub fn uniform(&self, nodes: usize) -> Option<&[Nanos]> {
        let ([CostKey::Any], [column]) = (&self.keys[..], &self.columns[..]) else { return None };
        let has_gaps = |costs: &[Nanos]| costs.iter().fold(0, |bits, cost| bits | cost.0) > LIMIT;
        Some(column.stored()).filter(|costs| costs.len() == nodes && !has_gaps(costs))
    }

    pub(super) fn push_column(&mut self, key: CostKey, costs: Vec<Nanos>) {
        self.keys.push(key);
        self.columns.push(Column::new(costs, UNKNOWN));
    }

    pub(super) fn set(&mut self, node: NodeId, key: &CostKey, cost: Nanos) {
        let column = self.keys.iter().position(|known| known == key).unwrap_or_else(|| {
            self.push_column(key.clone(), Vec::new());
            self.keys.len() - 1
        });
        self.columns[column].set(node, cost);
    }
}
