//! The core of tensorlogic: where and when each operation of a tensor graph should run.
//!
//! Data flows one way. A [`graph::Graph`] is frozen into a [`graph::Snapshot`], which is analysed
//! ([`timing`], [`memory`]) or planned as a [`job::Job`]. There a [`search`] makes the decisions,
//! the [`model`] lowers them to a program and simulates it, and [`check`] replays that program
//! against the graph. The result is a [`plan::Plan`], which [`explain`] accounts for.

pub mod check;
pub mod constraints;
pub mod control;
pub mod einsum;
pub mod explain;
pub mod fusion;
pub mod graph;
pub mod job;
pub mod limits;
pub mod memory;
pub mod model;
pub mod plan;
pub mod planner;
pub mod runtime;
pub mod search;
pub mod serving;
#[cfg(test)]
mod testing;
pub mod timing;
pub mod transfers;
pub mod units;
pub mod workload;

pub use tensorlogic_base::{
    Error, ErrorKind, Result, Stop, bail, error, named, suggest, tables, unify,
};
