//! Planning and scoring.

use std::sync::Arc;

use pyo3::prelude::*;
use tensorlogic_core::check::check_order;
use tensorlogic_core::constraints::{self, Rules};
use tensorlogic_core::graph::{NodeId, Snapshot};
use tensorlogic_core::model::{DeviceId, Groups, Mapping};
use tensorlogic_core::planner::Parallelism;
use tensorlogic_core::runtime::Runtime;
use tensorlogic_core::search::{self, Budget, Strategy};
use tensorlogic_core::{error, job};

use crate::cluster::{Cluster, Constraints};
use crate::convert::{Column, Ints, column, ids};
use crate::error::Result;
use crate::graph::Graph;
use crate::plan::Plan;
use crate::sharding::LayoutTerm;
use crate::watch::{watch, watch_if_large};

#[pyclass(frozen, module = "tensorlogic._core")]
pub struct Job {
    pub graph: Arc<Snapshot>,
    cluster: Py<Cluster>,
    constraints: constraints::Constraints,
    runtime: Runtime,
}

/// A `tensorlogic.planning.options.Options`.
#[derive(FromPyObject)]
struct Options {
    contiguous: bool,
    imbalance: Option<f64>,
    effort: f64,
    seed: u64,
    threads: Option<usize>,
    shard: bool,
    replicate: bool,
}

/// The names of the runtimes.
#[pyfunction]
pub fn runtimes() -> Vec<&'static str> {
    Runtime::ALL.iter().map(|runtime| runtime.name).collect()
}

/// The runtime of this name, or else the usual one.
#[pyfunction]
pub fn runtime_for(graph: &Graph, cluster: &Cluster, name: Option<&str>) -> Result<&'static str> {
    let usual = || Ok(job::Job::default_runtime(&graph.get(), &cluster.0));
    Ok(name.map_or_else(usual, str::parse)?.name)
}

/// The solved constraints.
#[pyclass(frozen, get_all, module = "tensorlogic._core")]
pub struct Choices {
    /// Per node, a label for its group, and an index into `sets`.
    groups: Column,
    allowed: Column,
    sets: Vec<Vec<usize>>,
}

impl Job {
    pub fn rules(&self, pins_only: bool) -> tensorlogic_core::Result<Rules> {
        let job::Job { graph, cluster, constraints, .. } = self.get();
        constraints.match_to(graph)?.solve(graph, cluster, pins_only)
    }

    pub fn get(&self) -> job::Job<'_> {
        job::Job {
            graph: &self.graph,
            cluster: &self.cluster.get().0,
            constraints: &self.constraints,
            runtime: self.runtime,
        }
    }
}

#[pymethods]
impl Job {
    #[new]
    fn new(
        py: Python,
        graph: &Graph,
        cluster: Py<Cluster>,
        constraints: &Constraints,
        runtime: &str,
    ) -> Result<Self> {
        let graph = graph.snapshot(py)?;
        let runtime = runtime.parse()?;
        let constraints = match constraints.0.patterns().next() {
            Some(_) => watch(py, None, |control| constraints.0.matching(&graph, control))?,
            None => constraints.0.clone(),
        };
        Ok(Self { graph, cluster, constraints, runtime })
    }

    fn resolve(&self, py: Python) -> Result<Choices> {
        let rules = py.detach(|| self.rules(false))?;
        Ok(Choices {
            groups: column(py, &rules.group, |&group| group),
            allowed: column(py, &rules.allowed, |set| set.0),
            sets: rules.sets.iter().map(|set| set.ones().collect()).collect(),
        })
    }

    /// An assignment may stand in the place of a strategy's name.
    fn plan(
        this: Bound<Self>,
        strategy: &Bound<PyAny>,
        options: Options,
        progress: Option<Bound<PyAny>>,
    ) -> Result<Plan> {
        let Options { contiguous, imbalance, effort, seed, threads, shard, replicate } = options;
        let strategy = match strategy.extract::<&str>() {
            Ok("single") => Strategy::Single,
            Ok("round-robin") => Strategy::RoundRobin,
            Ok("cost-based") => Strategy::CostBased,
            Ok("min-transfer") => Strategy::MinTransfer { imbalance },
            Ok("latency") => Strategy::Latency,
            Ok("throughput") => Strategy::Throughput { contiguous },
            Ok(name) => return Err(error!(Placement, "Unknown strategy '{name}'.").into()),
            Err(_) => {
                let given: Ints = strategy.extract()?;
                Strategy::Given(ids(&given, "the assignment", DeviceId)?.into())
            }
        };
        let (job, budget) = (this.get().get(), Budget { effort, seed, threads });
        let parallelism = Parallelism { tensor: shard, data: replicate };
        let plan = watch(this.py(), progress.as_ref(), |control| {
            job.plan(&strategy, parallelism, budget, control)
        })?;
        Ok(Plan::new(this.unbind(), plan))
    }

    /// Only tests call this: the terms of the layout search, for an independent solver.
    fn layout_terms(&self) -> Result<(Vec<usize>, Vec<LayoutTerm>)> {
        let search::shard::Choices { sizes, terms, .. } = self.get().even_choices()?;
        let terms =
            terms.into_iter().map(|t| LayoutTerm { variables: t.variables, costs: t.costs });
        Ok((sizes, terms.collect()))
    }

    /// `sharding` and `replicas` are as in a plan file.
    #[pyo3(signature = (assignment, order, objective, sharding = None, replicas = Vec::new()))]
    fn evaluate(
        this: Bound<Self>,
        assignment: Ints,
        order: Option<Ints>,
        objective: &str,
        sharding: Option<&str>,
        replicas: Vec<Vec<u32>>,
    ) -> Result<Plan> {
        let (job, arranges, objective) = (this.get().get(), order.is_none(), objective.parse()?);
        let assignment = ids(&assignment, "the assignment", DeviceId)?.into();
        let order = order.map(|order| ids(&order, "the order", NodeId)).transpose()?;
        let order = order.unwrap_or_else(|| job.graph.order().into());
        let mut mapping = Mapping { assignment, order, groups: Groups::default() };
        let replicas: Vec<Vec<_>> =
            replicas.into_iter().map(|own| own.into_iter().map(DeviceId).collect()).collect();
        if sharding.is_some() || !replicas.is_empty() {
            check_order(job.graph, job.cluster, &mapping.assignment, &mapping.order)?;
            mapping = mapping.with_stored(sharding, &replicas)?;
        }
        let plan = watch_if_large(this.py(), job.graph, |control| {
            job.evaluate(&mapping, arranges, objective, control)
        })?;
        Ok(Plan::new(this.unbind(), plan))
    }
}
