//! A family of cuts, each summarised so that the stage between two is priced without visiting it.
//!
//! Time and memory are differences of totals. Transfers come from the nets that a cut leaves open:
//! a net costs a stage only if it is open at one of the stage's ends.

use crate::model::{DeviceId, Problem};
use crate::tables::{Lists, Table, inverse};
use crate::units::{Bytes, Nanos};
use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::Supernodes;
use super::chain::Measure;
use crate::search::Search;
use crate::search::bounds::Speeds;
use crate::search::hypergraph::{Hypergraph, NetId, PerNet, PerVertex, Vertex};

/// The most entries that a family may hold in its tables.
const MOST_ENTRIES: usize = 8_000_000;

/// A net with pins on both sides of a cut.
#[derive(Clone, Copy, PartialEq)]
pub struct Open {
    pub net: NetId,
    /// How many pins are inside.
    pub inside: u32,
    pub has_source: bool,
}

/// Supernodes are identified by their position in `Cuts::order`.
pub struct Cut {
    pub work: f64,
    /// Resident bytes, but for the shared weights that are still open.
    pub bytes: Bytes,
    size: u32,
    /// Every position below `dense` is inside, and none from `end` on.
    dense: u32,
    end: u32,
    /// Which positions are inside, from the word that holds `dense`.
    words: Range<usize>,
    open: Range<usize>,
    totals: usize,
}

/// Cuts in an order where each comes after those it contains: first nothing, last everything.
pub struct Cuts {
    pub cuts: Vec<Cut>,
    /// Whether each cut contains all those before it.
    pub is_nested: bool,
    /// Whether no prefix of the order was left out.
    pub is_complete: bool,
    order: Vec<Vertex>,
    position: PerVertex<u32>,
    words: Vec<usize>,
    open: Vec<Open>,
    /// Per cut and class of device: the time there, and how many supernodes may not run there.
    totals: Vec<(Nanos, u32)>,
}

const WORD: usize = usize::BITS as usize;

/// A cut that grows and shrinks a supernode at a time.
struct Cursor<'a> {
    problem: &'a Problem<'a>,
    graph: &'a Hypergraph<'a>,
    speeds: &'a Speeds<Vertex>,
    family: Cuts,
    is_inside: FixedBitSet,
    is_open: FixedBitSet,
    pins_inside: PerNet<u32>,
    totals: Vec<(Nanos, u32)>,
    /// After each supernode added: the work, the closed bytes, and the position past it.
    history: Vec<(f64, Bytes, u32)>,
}

impl<'a> Cursor<'a> {
    fn new(
        problem: &'a Problem,
        graph: &'a Hypergraph,
        speeds: &'a Speeds<Vertex>,
        order: Vec<Vertex>,
    ) -> Self {
        let position = inverse(&order);
        let (cuts, words, open, totals) = Default::default();
        Self {
            problem,
            graph,
            speeds,
            family: Cuts {
                cuts,
                is_nested: true,
                is_complete: true,
                order,
                position,
                words,
                open,
                totals,
            },
            is_inside: FixedBitSet::with_capacity(graph.len()),
            is_open: FixedBitSet::with_capacity(graph.nets.len()),
            pins_inside: Table::filled(graph.nets.len(), 0),
            totals: vec![(Nanos::ZERO, 0); problem.device_classes.len()],
            history: vec![(0.0, Bytes::ZERO, 0)],
        }
    }

    /// Adds a supernode that comes later in the order than all those inside, or takes the last one out.
    fn toggle(&mut self, supernode: Vertex) {
        let (graph, position) = (self.graph, self.family.position[supernode]);
        self.is_inside.toggle(position as usize);
        let sign = if self.is_inside.contains(position as usize) { 1 } else { -1 };
        for ((time, banned), alike) in self.totals.iter_mut().zip(&self.problem.device_classes) {
            time.add_signed(sign.into(), graph.demand.time(supernode, alike[0]));
            *banned = banned
                .wrapping_add_signed(sign * i32::from(!graph.demand.allows(supernode, alike[0])));
        }
        let mut closed = graph.demand.bytes[supernode];
        for &net in &graph.incident[supernode] {
            let inside = self.pins_inside[net].wrapping_add_signed(sign);
            self.pins_inside[net] = inside;
            // An anchored input has an end outside every cut, so it never closes.
            let is_closed =
                inside as usize == graph.pins[net].len() && !graph.nets.is_anchored(net);
            self.is_open.set(net.index(), inside > 0 && !is_closed);
            closed += if is_closed { graph.nets.resident[net] } else { Bytes::ZERO };
        }
        match self.history.last() {
            Some(&(work, bytes, _)) if sign > 0 => {
                self.history.push((
                    work + self.speeds.work[supernode],
                    bytes + closed,
                    position + 1,
                ));
            }
            _ => _ = self.history.pop(),
        }
    }

    fn record(&mut self) {
        let (work, bytes, end) = self.history[self.history.len() - 1];
        let (family, size) = (&mut self.family, self.history.len() as u32 - 1);
        let dense =
            if size == end { end } else { self.is_inside.zeroes().next().unwrap_or(0) as u32 };
        let (words, open, totals) = (family.words.len(), family.open.len(), family.totals.len());
        family.words.extend(
            &self.is_inside.as_slice()[dense as usize / WORD..(end as usize).div_ceil(WORD)],
        );
        family.open.extend(self.is_open.ones().map(NetId::new).map(|net| Open {
            net,
            inside: self.pins_inside[net],
            has_source: self.is_inside.contains(family.position[self.graph.pins[net][0]] as usize),
        }));
        family.totals.extend(&self.totals);
        let (words, open) = (words..family.words.len(), open..family.open.len());
        family.cuts.push(Cut { work, bytes, size, dense, end, words, open, totals });
    }
}

impl Cuts {
    /// About `most` prefixes of `order`: the cheapest in each stretch of equal work, memory or length.
    pub fn prefixes(
        problem: &Problem,
        graph: &Hypergraph,
        speeds: &Speeds<Vertex>,
        order: &[Vertex],
        measure: Measure,
        most: usize,
    ) -> Self {
        let mut cursor = Cursor::new(problem, graph, speeds, order.to_vec());
        let (mut cost_change, mut open_total) = (vec![0i64; order.len() + 1], 0);
        for net in graph.nets.ids() {
            let positions = graph.pins[net].iter().map(|&pin| cursor.family.position[pin] as usize);
            let (first, last) =
                positions.fold((usize::MAX, 0), |(a, b), at| (a.min(at), b.max(at)));
            let is_volume = matches!(measure, Measure::Volume { .. });
            let cost =
                if is_volume { graph.nets.volume[net] } else { graph.least_price(net).0 } as i64;
            cost_change[first] += cost;
            cost_change[last] -= cost;
            open_total += last - first;
        }
        let entries_per_cut =
            open_total / order.len() + problem.device_classes.len() + graph.nets.len() / 1024;
        let is_volume = matches!(measure, Measure::Volume { .. });
        let entries =
            if is_volume { MOST_ENTRIES.min(100_000 + 2 * graph.size()) } else { MOST_ENTRIES };
        let most = most.min(entries / entries_per_cut).max(2);

        let total_work = speeds.work.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let total_bytes = if problem.memory_may_bind {
            problem.total_resident.as_f64().max(1.0)
        } else {
            f64::INFINITY
        };
        let mut is_chosen = vec![order.len() <= most; order.len()];
        let (mut cost, mut progress, mut cheapest, mut forced) = (0, 0.0, (i64::MAX, 0), 0);
        for (at, &supernode) in order.iter().enumerate() {
            let share = (speeds.work[supernode] / total_work)
                .max(graph.demand.bytes[supernode].as_f64() / total_bytes);
            progress += share.max(0.25 / order.len() as f64) * most as f64;
            if progress >= 1.0 && at > 0 {
                is_chosen[cheapest.1] = true;
                (progress, cheapest) = (f64::min(progress - 1.0, 0.5), (i64::MAX, 0));
            }
            cost += cost_change[at];
            cheapest = cheapest.min((cost, at));
            // Where the allowed devices change, a cut may be the only way to keep a pin.
            if at > 0
                && forced < most
                && graph.demand.allowed[order[at - 1]] != graph.demand.allowed[supernode]
            {
                (is_chosen[at - 1], forced) = (true, forced + 1);
            }
        }
        (is_chosen[cheapest.1], is_chosen[order.len() - 1]) = (true, true);

        cursor.record();
        for (&supernode, is_chosen) in order.iter().zip(is_chosen) {
            cursor.toggle(supernode);
            if is_chosen {
                cursor.record();
            }
        }
        Self { is_complete: cursor.family.len() > order.len(), ..cursor.family }
    }

    /// Every predecessor-closed set, unless there are more than `most`.
    pub fn all(
        search: &Search,
        supernodes: &Supernodes,
        speeds: &Speeds<Vertex>,
        most: usize,
    ) -> Option<Self> {
        let graph = &supernodes.graph;
        if graph.len() >= most || !each_cut(supernodes, most, |_, _| !search.control.is_stopped()) {
            return None;
        }
        let mut cursor = Cursor::new(search.problem, graph, speeds, graph.vertices().collect());
        cursor.record();
        let is_whole = each_cut(supernodes, most, |supernode, is_added| {
            cursor.toggle(supernode);
            if is_added {
                cursor.record();
            }
            let Cuts { words, open, totals, .. } = &cursor.family;
            words.len() + open.len() + totals.len() < MOST_ENTRIES && !search.control.is_stopped()
        });
        let mut family = Self { is_nested: false, ..cursor.family };
        // Work is summed in one order for every cut, so it cannot fall as a cut grows.
        family.cuts.sort_by(|a, b| a.work.total_cmp(&b.work).then(a.size.cmp(&b.size)));
        is_whole.then_some(family)
    }

    pub fn len(&self) -> usize {
        self.cuts.len()
    }

    pub fn open(&self, cut: &Cut) -> &[Open] {
        &self.open[cut.open.clone()]
    }

    /// The time of the supernodes between two cuts on this class of device, if they may all run there.
    pub fn time(&self, from: &Cut, to: &Cut, class: usize) -> Option<Nanos> {
        let (from, to) = (self.totals[from.totals + class], self.totals[to.totals + class]);
        (from.1 == to.1).then(|| to.0 - from.0)
    }

    #[inline]
    pub fn is_within(&self, inner: &Cut, outer: &Cut) -> bool {
        if inner.end <= outer.dense || inner.dense > outer.dense || inner.end > outer.end {
            return inner.end <= outer.dense;
        }
        let skipped = outer.dense as usize / WORD - inner.dense as usize / WORD;
        let inner_words = self.words[inner.words.clone()].iter().skip(skipped);
        inner_words.zip(&self.words[outer.words.clone()]).all(|(inner, outer)| inner & !outer == 0)
    }

    pub fn contains(&self, cut: usize, supernode: Vertex) -> bool {
        let (cut, at) = (&self.cuts[cut], self.position[supernode] as usize);
        let word = || self.words[cut.words.start + at / WORD - cut.dense as usize / WORD];
        at < cut.dense as usize || (at < cut.end as usize && word() >> (at % WORD) & 1 == 1)
    }

    pub fn between(&self, from: usize, to: usize) -> impl Iterator<Item = Vertex> {
        let candidates = &self.order[self.cuts[from].dense as usize..self.cuts[to].end as usize];
        candidates.iter().copied().filter(move |&supernode| {
            self.contains(to, supernode) && !self.contains(from, supernode)
        })
    }

    /// Each supernode's stage, given the cut at which each stage ends.
    pub fn stage_of(&self, stages: &[(usize, DeviceId)]) -> PerVertex<usize> {
        let stage = |supernode| stages.partition_point(|&(cut, _)| !self.contains(cut, supernode));
        Vertex::range(self.order.len()).map(stage).collect()
    }
}

/// Walks every cut once, adding supernodes in ascending order and then taking them out again. Returns
/// false if there are more than `most`, or `visit` asks to stop.
fn each_cut(
    supernodes: &Supernodes,
    most: usize,
    mut visit: impl FnMut(Vertex, bool) -> bool,
) -> bool {
    let count = supernodes.graph.len();
    let successors = Lists::group(count, supernodes.edges.iter().copied());
    let mut waiting = successors.occurrences(count);
    let mut ready: std::collections::BTreeSet<_> =
        Vertex::range(count).filter(|&u| waiting[u] == 0).collect();
    let (mut inside, mut from, mut seen) = (Vec::new(), Vertex(0), 1);
    loop {
        let next = ready.range(from..).next().copied();
        let Some(supernode) = next.or_else(|| inside.pop()) else { return true };
        for &after in &successors[supernode] {
            if next.is_some() {
                waiting[after] -= 1;
                ready.extend((waiting[after] == 0).then_some(after));
            } else {
                waiting[after] += 1;
                ready.remove(&after);
            }
        }
        inside.extend(next);
        seen += usize::from(next.is_some());
        from = Vertex(supernode.0 + 1);
        if seen > most || !visit(supernode, next.is_some()) {
            return false;
        }
    }
}
