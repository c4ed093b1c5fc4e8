//! From the user's names to nodes and tensors, in one pass over the graph for all patterns.

use std::borrow::Cow;

use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{Constraints, Requirements, Subject, Target};
use crate::control::Control;
use crate::graph::{NodeId, Snapshot, TensorId};
use crate::suggest;
use crate::tables::Lists;
use crate::{Result, bail};

#[derive(Clone, Copy)]
enum Named {
    Subject(Subject),
    Tensor(TensorId),
}

/// Calls `visit` with every name in the graph, what it names, and whether globs see it.
///
/// Globs do not see the results of nodes: exporters share one constant between modules, and a
/// glob over one module must not drag in the others.
fn each_name(graph: &Snapshot, mut visit: impl FnMut(Cow<'_, str>, Named, bool)) {
    let source = graph.unfused();
    for member in source.nodes() {
        let node = graph.holder(member);
        let named = Named::Subject(Subject::Node(node));
        visit(source.node_name(member), named, true);
        if let Some(module) = source.module(member) {
            let ends = module.match_indices('.').map(|(at, _)| at).chain([module.len()]);
            ends.for_each(|end| visit(module[..end].into(), named, true));
        }
        for (position, inner) in source.body(member).iter().enumerate() {
            let subject = Subject::Inner(node, position as u32);
            visit(inner.name.as_str().into(), Named::Subject(subject), true);
        }
    }
    for tensor in graph.tensors() {
        visit(graph.tensor_name(tensor), Named::Tensor(tensor), source.producer(tensor).is_none());
    }
}

/// The nodes that read a weight, directly or through views and constant subgraphs.
fn weight_readers(
    graph: &Snapshot,
    readers: &Lists<TensorId, NodeId>,
    weight: TensorId,
) -> Vec<Subject> {
    let mut seen = rustc_hash::FxHashSet::default();
    let (mut found, mut pending) = (Vec::new(), vec![weight]);
    while let Some(tensor) = pending.pop() {
        for &node in readers[tensor].iter().filter(|&&node| seen.insert(node)) {
            if graph.is_folded(node) {
                // Shapes derived from a weight are constants, and do not need it nearby.
                let derived = graph.results(node).iter();
                pending.extend(derived.filter(|&&t| graph.kind(t) == graph.kind(tensor)));
            } else {
                found.push(Subject::Reader(node, weight));
            }
        }
    }
    found
}

/// What each pattern matches. A pattern that is itself a name is not read as a glob.
fn match_patterns<'a>(
    graph: &Snapshot,
    patterns: impl Iterator<Item = &'a str>,
    control: &Control,
) -> Result<FxHashMap<String, Vec<Subject>>> {
    let mut exact: IndexMap<&str, Vec<Named>> = patterns.map(|p| (p, Vec::new())).collect();
    if exact.is_empty() {
        return Ok(FxHashMap::default());
    }
    let compile = |&pattern: &&'a str| {
        let stars_merged: String =
            pattern.chars().dedup_by(|&a, &b| a == '*' && b == '*').collect();
        // Comparing the plain start first is much quicker, and settles most names.
        let start = &pattern[..pattern.find(['*', '?', '['])?];
        Some((pattern, start, glob::Pattern::new(&stars_merged).ok()?, Vec::new()))
    };
    let mut globs: Vec<_> = exact.keys().filter_map(compile).collect();
    each_name(graph, |name, named, globs_see_it| {
        exact.get_mut(&*name).into_iter().for_each(|found| found.push(named));
        for (_, start, glob, found) in globs
            .iter_mut()
            .take(if globs_see_it && !control.is_stopped() { usize::MAX } else { 0 })
        {
            found.extend((name.starts_with(*start) && glob.matches(&name)).then_some(named));
        }
    });
    control.check()?;
    for (pattern, _, _, found) in globs {
        if exact[pattern].is_empty() {
            exact[pattern] = found;
        }
    }

    let static_reads = graph.nodes().flat_map(|node| {
        let stored =
            graph.operands(node).iter().filter(|&&t| graph.is_static(t) || graph.is_state(t));
        stored.map(move |&t| (t, node))
    });
    let readers = Lists::group(graph.num_tensors(), static_reads);
    let subjects = |named: Named| match named {
        Named::Subject(subject) => vec![subject],
        Named::Tensor(tensor) => match graph.unfused().producer(tensor).map(|n| graph.holder(n)) {
            // A result that only borrows its producer's name means the producer.
            Some(node)
                if !graph.is_static(tensor)
                    || graph.tensor_name(tensor) == graph.node_name(node) =>
            {
                vec![Subject::Node(node)]
            }
            None if graph.is_input(tensor) => vec![Subject::Input(tensor)],
            _ => weight_readers(graph, &readers, tensor),
        },
    };
    let mut matches = FxHashMap::default();
    for (pattern, found) in exact {
        if found.is_empty() {
            let hint = near_names(graph, pattern);
            bail!(Placement, "'{pattern}' matches no node, module, input or weight.{hint}");
        }
        matches.insert(
            pattern.into(),
            found.into_iter().flat_map(subjects).sorted().dedup().collect(),
        );
    }
    Ok(matches)
}

fn near_names(graph: &Snapshot, pattern: &str) -> String {
    // Enough for any real model, and still quick to compare on a graph of millions.
    const MOST: usize = 100_000;
    let mut names = indexmap::IndexSet::new();
    each_name(graph, |name, _, globs_see_it| {
        if globs_see_it && names.len() < MOST {
            names.insert(name.into_owned());
        }
    });
    match (suggest(pattern, &names), names.first()) {
        (hint, Some(example)) if hint.is_empty() => format!(" Names here look like '{example}'."),
        (hint, _) => hint,
    }
}

impl Constraints {
    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        let targets = self.pins.iter().map(|pin| &pin.target).chain(self.groups.iter().flatten());
        targets.filter_map(|target| match target {
            Target::Pattern(pattern) => Some(pattern.as_str()),
            Target::Index(_) => None,
        })
    }

    /// The same for this graph alone, with the slow part of [`Self::match_to`] done once for all.
    pub fn matching(&self, graph: &Snapshot, control: &Control) -> Result<Self> {
        Ok(Self { matched: Some(match_patterns(graph, self.patterns(), control)?), ..self.clone() })
    }

    pub fn match_to(&self, graph: &Snapshot) -> Result<Requirements<'_>> {
        let matches = match &self.matched {
            Some(matched) => Cow::Borrowed(matched),
            None => Cow::Owned(match_patterns(graph, self.patterns(), &Control::default())?),
        };
        let nodes = graph.num_nodes();
        let subjects = |target: &Target| match *target {
            Target::Pattern(ref pattern) => Ok(matches[pattern.as_str()].clone()),
            Target::Index(index) if (0..nodes as i64).contains(&index) => {
                Ok(vec![Subject::Node(NodeId(index as u32))])
            }
            Target::Index(index) => {
                bail!(
                    Placement,
                    "A constraint names node {index}, but the graph has {nodes} nodes."
                )
            }
        };
        if let Some(last) = self.paired.iter().max() {
            subjects(&Target::Index(last.0.into()))?;
        }

        let pinned = self.pins.iter().map(|pin| subjects(&pin.target)).try_collect()?;
        let groups: Vec<Vec<Subject>> = (self.groups.iter())
            .map(|group| group.iter().map(subjects).flatten_ok().try_collect())
            .try_collect()?;
        Ok(Requirements { constraints: self, pinned, groups })
    }
}
