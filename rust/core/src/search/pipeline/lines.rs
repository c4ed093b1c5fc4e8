//! The orders in which a pipeline may use the devices, as a small automaton.

use crate::model::{DeviceId, Problem};
use indexmap::IndexMap;
use itertools::Itertools;

use crate::search::Search;
use crate::search::hypergraph::Hypergraph;

/// How a stage is priced: on which class of device, and at the fastest of which links.
#[derive(PartialEq, Eq, Hash)]
pub struct Pricing {
    pub class: usize,
    pub receive: Vec<usize>,
    pub send: Vec<usize>,
}

/// Adding one stage.
#[derive(Clone, Copy)]
pub struct Step {
    pub state: usize,
    pub device: DeviceId,
    pub next: usize,
}

/// A state stands for the devices used so far; state 0 for none.
#[derive(Default)]
pub struct Lines {
    /// Each with its steps, by ascending state.
    pub pricings: IndexMap<Pricing, Vec<Step>>,
    /// Per state, how many of each class of device remain.
    pub unused: Vec<Vec<usize>>,
}

impl Lines {
    /// Any order. Twins need only be counted, but their combinations may still be too many.
    pub fn any_order(search: &Search, graph: &Hypergraph) -> Option<Self> {
        let (problem, most) = (search.problem, search.problem.max_stages.unwrap_or(usize::MAX));
        const MOST_STATES: usize = 2048;
        let alike = &problem.device_classes;
        let mut strides = vec![1];
        for alike in alike {
            let states = strides[strides.len() - 1] * (alike.len() + 1);
            strides.push(Some(states).filter(|&states| states <= MOST_STATES)?);
        }
        let (states, sets) = (0..strides[alike.len()], 0..alike.len());
        let used = |state: usize, i: usize| state % strides[i + 1] / strides[i];
        let pricing = |i: usize| {
            let links = graph.links_of(alike[i][0]);
            let step = |state| {
                Some(Step {
                    state,
                    device: *alike[i].get(used(state, i))?,
                    next: state + strides[i],
                })
            };
            let has_turn =
                |&state: &usize| sets.clone().map(|i| used(state, i)).sum::<usize>() < most;
            let steps = states.clone().filter(has_turn).filter_map(step).collect();
            (Pricing { class: i, receive: links.clone(), send: links }, steps)
        };
        let unused = |state| sets.clone().map(|i| alike[i].len() - used(state, i)).collect();
        Some(Self {
            pricings: sets.clone().map(pricing).collect(),
            unused: states.map(unused).collect(),
        })
    }

    /// A few orders that keep equal devices side by side, so that most hops use their fast links.
    pub fn fixed(search: &Search) -> Vec<Self> {
        Self::orders(search).iter().map(|line| Self::along(search.problem, line)).collect()
    }

    /// The devices of each of those.
    pub fn orders(search: &Search) -> Vec<Vec<DeviceId>> {
        let (alike, most) =
            (&search.problem.device_classes, search.problem.max_stages.unwrap_or(usize::MAX));
        let orders = match alike.len() {
            blocks @ ..=3 => (0..blocks).permutations(blocks).collect(),
            blocks => vec![(0..blocks).collect_vec(), (0..blocks).rev().collect()],
        };
        let line =
            |order: Vec<usize>| order.iter().flat_map(|&i| alike[i].clone()).take(most).collect();
        orders.into_iter().map(line).collect()
    }

    /// This order, skipping devices at will. Each stage is priced for its neighbours in the line.
    fn along(problem: &Problem, line: &[DeviceId]) -> Self {
        /// Skipping further than this many classes of device at once is not worth the search.
        const MOST_SKIPS: usize = 4;
        let (cluster, device_class_of) = (problem.cluster, &problem.device_class_of);
        let mut lines = Self::default();
        for state in 0..=line.len() {
            let choices = (state..line.len())
                .dedup_by(|&a, &b| device_class_of[line[a]] == device_class_of[line[b]]);
            for at in choices.take(MOST_SKIPS + 1) {
                let device = line[at];
                let before = state.checked_sub(1).map(|before| line[before]);
                let after = line.get(at + 1).copied();
                let link = |other: Option<DeviceId>| {
                    Vec::from_iter(other.map(|other| cluster.link(other, device)))
                };
                let (receive, send) = (link(before.or(after)), link(after.or(before)));
                let pricing = Pricing { class: device_class_of[device], receive, send };
                lines.pricings.entry(pricing).or_default().push(Step {
                    state,
                    device,
                    next: at + 1,
                });
            }
            let mut unused = vec![0; problem.device_classes.len()];
            line[state..].iter().for_each(|&device| unused[device_class_of[device]] += 1);
            lines.unused.push(unused);
        }
        lines
    }
}
