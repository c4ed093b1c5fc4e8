//! Communities by the Louvain method (Blondel et al., 2008), on the graph of vertices and nets.
//!
//! Coarsening sees only a vertex's neighbours, and so joins some across a cheap cut. Keeping it within
//! communities avoids most of that (Heuer and Schlag, 2017). A round costs O(pins).

use rand::seq::SliceRandom;

use crate::search::Rng;
use crate::search::hypergraph::{Clustering, Hypergraph, PerVertex, Vertex};
use crate::tables::{Lists, Table};

const MOST_ROUNDS: usize = 5;

type Edges = Lists<Vertex, (Vertex, f32)>;

/// Each vertex's community, and the steps that it took.
pub fn communities(graph: &Hypergraph, rng: &mut Rng) -> (PerVertex<u32>, usize) {
    // The nets follow the vertices.
    let pins = graph.nets.ids().filter(|&net| graph.nets.volume[net] > 0).flat_map(|net| {
        let (hub, weight) = (Vertex::new(graph.len() + net.index()), graph.nets.volume[net] as f32);
        graph.pins[net].iter().flat_map(move |&pin| [(pin, (hub, weight)), (hub, (pin, weight))])
    });
    let mut edges = Edges::group(graph.len() + graph.nets.len(), pins);
    let (mut labels, mut steps): (PerVertex<Vertex>, _) = (graph.vertices().collect(), 0);
    loop {
        steps += MOST_ROUNDS * edges.items().len();
        let found = move_vertices(&edges, rng);
        if found.count == edges.len() {
            return (labels.map(|label| label.0), steps);
        }
        labels = labels.map(|&label| found.of[label]);
        edges = contract(&edges, &found);
    }
}

/// Adds up weights by vertex.
struct Sums(PerVertex<f32>, Vec<Vertex>);

impl Sums {
    fn add(&mut self, vertex: Vertex, weight: f32) {
        self.1.extend((self.0[vertex] == 0.0).then_some(vertex));
        self.0[vertex] += weight;
    }

    fn drain(&mut self) -> impl Iterator<Item = (Vertex, f32)> {
        self.1.drain(..).map(|vertex| (vertex, std::mem::take(&mut self.0[vertex])))
    }
}

/// Each vertex moves to the neighbouring community that adds most to the modularity.
fn move_vertices(edges: &Edges, rng: &mut Rng) -> Clustering {
    let degree: PerVertex<f64> =
        edges.iter().map(|own| own.iter().map(|edge| f64::from(edge.1)).sum()).collect();
    let (total, mut volume) = (degree.iter().sum::<f64>().max(1.0), degree.clone());
    let (mut label, mut order) = (PerVertex::from_iter(degree.ids()), Vec::from_iter(degree.ids()));
    let mut ties = Sums(Table::filled(edges.len(), 0.0), Vec::new());
    order.chunks_mut(4096).for_each(|block| block.shuffle(rng));
    for _ in 0..MOST_ROUNDS {
        let mut moved = 0;
        for &vertex in &order {
            let (own, others) =
                (label[vertex], edges[vertex].iter().filter(|edge| edge.0 != vertex));
            others.for_each(|&(other, weight)| ties.add(label[other], weight));
            volume[own] -= degree[vertex];
            let gain = |to: Vertex, tie: f32| f64::from(tie) - degree[vertex] * volume[to] / total;
            let staying = (gain(own, ties.0[own]), own);
            let moves = ties.drain().map(|(to, tie)| (gain(to, tie), to));
            label[vertex] =
                moves.fold(staying, |best, next| if next.0 > best.0 { next } else { best }).1;
            volume[label[vertex]] += degree[vertex];
            moved += usize::from(label[vertex] != own);
        }
        if moved <= edges.len() / 100 {
            break;
        }
    }
    Clustering::by_label(label.iter().map(|label| label.index()), edges.len())
}

fn contract(edges: &Edges, clusters: &Clustering) -> Edges {
    let members = Lists::group(clusters.count, clusters.of.entries().map(|(v, &own)| (own, v)));
    let (mut coarse, mut sums) =
        (Edges::default(), Sums(Table::filled(clusters.count, 0.0), Vec::new()));
    for own in members.iter() {
        own.iter()
            .flat_map(|&v| &edges[v])
            .for_each(|&(other, weight)| sums.add(clusters.of[other], weight));
        coarse.push(sums.drain());
    }
    coarse
}
