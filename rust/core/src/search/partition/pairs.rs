//! Large-neighbourhood search for many devices: two of them pool their vertices, and divide them
//! afresh. That finds what single moves cannot when every device is full. Pairs that share no device
//! are divided side by side.

use rand::RngExt;
use rand::seq::IndexedRandom;
use rayon::prelude::*;

use super::bisect::bisect;
use super::multilevel::{Multilevel, Partition};
use super::parts::Parts;
use crate::model::DeviceId;
use crate::search::Rng;
use crate::tables::Lists;

/// Never worse than `best`. It stops after about `budget` steps.
pub fn improve(multilevel: Multilevel, mut best: Partition, budget: usize) -> Partition {
    const MOST_IDLE_SWEEPS: usize = 6;
    let (search, mut spent, mut idle) = (multilevel.search, 0, 0);
    let mut rng = search.rng(usize::MAX / 4);
    while spent < budget && idle < MOST_IDLE_SWEEPS && best.score > (0.0, 0) {
        let swept = sweep(multilevel, &best, &mut rng);
        let next = multilevel.combine(&swept, &swept, &mut rng);
        if search.control.is_stopped() {
            break;
        }
        spent += swept.steps + next.steps;
        idle = if next.score < best.score { 0 } else { idle + 1 };
        best = next;
    }
    best
}

fn sweep(multilevel: Multilevel, start: &Partition, rng: &mut Rng) -> Partition {
    let Multilevel { search, graph, limits } = multilevel;
    let members = Lists::group(graph.cluster.len(), start.devices.entries().map(|(v, &d)| (d, v)));
    let mut parts = Parts::new(graph, start.devices.clone(), limits);
    let (pairs, first_job) = (matching(&parts, rng), rng.random::<u32>() as usize);
    let divide = |(job, pair): (usize, &[DeviceId; 2])| {
        let vertices = pair.map(|device| &members[device]).concat();
        (bisect(multilevel, &vertices, pair, &mut search.rng(first_job + job)), vertices)
    };
    for ((devices, steps), vertices) in pairs.par_iter().enumerate().map(divide).collect::<Vec<_>>()
    {
        let before = parts.score();
        let undo = parts.assign(&vertices, &devices);
        if parts.score() > before {
            parts.assign(&vertices, &undo);
        }
        parts.steps += steps;
    }
    parts.into()
}

/// Pairs of devices, drawn in proportion to the volume between them.
fn matching(parts: &Parts, rng: &mut Rng) -> Vec<[DeviceId; 2]> {
    let (graph, mut draws) = (parts.graph, Vec::new());
    for net in graph.nets.ids() {
        if let Some(spans) = parts.spans.of(net).sample_array(rng) {
            // The least of these keys is a weighted draw (Efraimidis and Spirakis, 2006).
            let key = -rng.random::<f64>().ln() / graph.nets.volume[net] as f64;
            draws.push((key, spans.map(|span| span.device)));
        }
    }
    draws.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut is_taken, mut pairs) = (graph.cluster.per_device(false), Vec::new());
    for (_, [a, b]) in draws {
        if !is_taken[a] && !is_taken[b] {
            (is_taken[a], is_taken[b]) = (true, true);
            pairs.push([a, b]);
        }
    }
    pairs
}
