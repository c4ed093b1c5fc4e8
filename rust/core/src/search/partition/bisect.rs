//! A first partition by recursive bisection: halve the devices, divide the graph between the two
//! halves, and go on within each. A net that has been cut lives on in both, with the pins it has there.

use itertools::Itertools;

use super::multilevel::Multilevel;
use crate::constraints::{SetId, Sets};
use crate::model::{Cluster, Demand, DeviceId, Link, PerDevice};
use crate::search::bounds::relative_speeds;
use crate::search::hypergraph::{Hypergraph, PerVertex, Vertex};
use crate::search::placed::Limits;
use crate::search::{Rng, Search};
use crate::tables::Table;
use crate::units::{Bytes, Nanos};

struct Bisector<'a> {
    search: &'a Search<'a>,
    whole: &'a Hypergraph<'a>,
    /// Two devices that stand for the halves.
    pair: &'a Cluster,
    /// Per device: the time that it may take, counted in least times, and its room.
    cap: PerDevice<f64>,
    room: &'a PerDevice<Bytes>,
    devices: PerVertex<DeviceId>,
    steps: usize,
}

/// Shares out these `vertices` among the devices of `line`. Returns the device of each, and the
/// steps that it took.
pub fn bisect(
    Multilevel { search, graph, limits }: Multilevel,
    vertices: &[Vertex],
    line: &[DeviceId],
    rng: &mut Rng,
) -> (Vec<DeviceId>, usize) {
    let problem = search.problem;
    let two = vec![graph.cluster.devices[DeviceId(0)].clone(); 2];
    let pair = &Cluster::new(two, vec![Link::FREE], vec![0; 4]).expect("two devices have one link");
    let speeds = match problem.device_classes.len() {
        1 => vec![1.0],
        _ => relative_speeds(problem, &graph.demand),
    };
    let cap = limits
        .cap
        .entries()
        .map(|(d, cap)| cap.as_f64() * speeds[problem.device_class_of[d]])
        .collect();
    let devices = Table::filled(graph.len(), DeviceId(0));
    let mut bisector =
        Bisector { search, whole: graph, pair, cap, room: limits.room, devices, steps: 0 };
    bisector.divide(graph, vertices, vertices, line, rng);
    (vertices.iter().map(|&vertex| bisector.devices[vertex]).collect(), bisector.steps)
}

impl Bisector<'_> {
    /// Shares out these `vertices` of `parent`, which are the `originals` of the whole graph.
    fn divide(
        &mut self,
        parent: &Hypergraph,
        vertices: &[Vertex],
        originals: &[Vertex],
        line: &[DeviceId],
        rng: &mut Rng,
    ) {
        if line.len() == 1 || vertices.len() < 2 {
            originals.iter().for_each(|&v| self.devices[v] = self.whole.demand.nearest(v, line[0]));
            return;
        }
        let halves = <[_; 2]>::from(line.split_at(line.len() / 2));
        let graph = parent.part(vertices, self.pair, self.demand(originals, halves));
        let (time, bytes): (Nanos, Bytes) = (
            graph.demand.time.iter().copied().sum(),
            graph.demand.bytes.stored().iter().copied().sum(),
        );
        let cap =
            shares(time.as_f64(), halves, |device| self.cap[device]).map(|&cap| Nanos(cap as u64));
        let room = shares(bytes.as_f64(), halves, |device| self.room[device].as_f64())
            .map(|&room| Bytes(room as u64));
        let limits = Limits { cap: &cap, room: &room };
        let sides = Multilevel { search: self.search, graph: &graph, limits }.fresh(1, rng);
        self.steps += sides.steps;
        for (side, half) in DeviceId::range(2).zip(halves) {
            let own =
                graph.vertices().filter(|&vertex| sides.devices[vertex] == side).collect_vec();
            let their_originals = own.iter().map(|vertex| originals[vertex.index()]).collect_vec();
            self.divide(&graph, &own, &their_originals, half, rng);
        }
    }

    fn demand(&self, originals: &[Vertex], halves: [&[DeviceId]; 2]) -> Demand<Vertex> {
        let (whole, mut sets) = (&self.whole.demand, Sets::new(self.pair));
        let mut allowed = |&vertex: &Vertex| match whole.allowed[vertex] {
            SetId::ALL => SetId::ALL,
            _ => {
                let may_use =
                    |side: DeviceId| halves[side.index()].iter().any(|&d| whole.allows(vertex, d));
                sets.intern(self.pair.subset(may_use)).unwrap_or(SetId::ALL)
            }
        };
        Demand {
            class_of: Table::filled(2, 0),
            classes: 1,
            count: originals.len(),
            time: originals.iter().map(|&vertex| whole.least_time(vertex)).collect(),
            bytes: originals.iter().map(|&vertex| whole.bytes[vertex]).collect(),
            allowed: originals.iter().map(&mut allowed).collect(),
            sets,
        }
    }
}

/// The limit of each half. The slack is spread evenly over the bisections that are still to come.
fn shares(total: f64, halves: [&[DeviceId]; 2], limit: impl Fn(DeviceId) -> f64) -> PerDevice<f64> {
    let sums = halves.map(|half| half.iter().map(|&device| limit(device)).sum::<f64>());
    let slack = ((sums[0] + sums[1]) / total.max(1.0)).clamp(1.0, 2.0);
    let kept_back = |half: &[DeviceId]| {
        let later = f64::from(half.len().next_power_of_two().ilog2());
        slack.powf(later / (later + 1.0))
    };
    sums.iter().zip(halves).map(|(sum, half)| sum / kept_back(half)).collect()
}
