//! Making a hypergraph from nets whose pins may repeat. O(pins).
//!
//! Stretches of the nets are cleaned side by side, and then joined in order, so the result is the
//! same on any number of threads.

use std::ops::Range;

use itertools::Itertools;

use super::{Hypergraph, Net, NetId, Nets, Vertex};
use crate::constraints::SetId;
use crate::control::map_stretches;
use crate::model::{Cluster, Demand};
use crate::tables::{Lists, prefetch};
use crate::units::{Bytes, Nanos};

/// Which nets become one. Coarse graphs have many in parallel.
#[derive(Clone, Copy, PartialEq)]
pub enum Merge {
    Nothing,
    /// Those with the same pins, whose first is the same too.
    SameSource,
    SamePins,
}

/// The nets of a stretch that still join something, each with its position and a hash of its pins.
#[derive(Default)]
struct Cleaned {
    nets: Vec<(u32, u32)>,
    pins: Lists<u32, Vertex>,
    /// The weights that one vertex now has to itself.
    private: Vec<(Vertex, Bytes)>,
}

/// Up to this many, comparing all pairs is quicker than hashing or sorting.
const FEW_PINS: usize = 16;

/// `net` gives each of `count` nets and its prices, and `pins` its pins.
pub fn assemble<'a, 'b, Pins: Iterator<Item = Vertex>>(
    cluster: &'a Cluster,
    mut demand: Demand<Vertex>,
    count: usize,
    net: impl Fn(usize) -> (Net, &'b [Nanos]) + Sync,
    pins: impl Fn(usize) -> Pins + Sync,
    merge: Merge,
) -> Hypergraph<'a> {
    let stretches = map_stretches(count, 1 << 14, |nets| clean(nets, &net, &pins, merge));
    let most_nets = stretches.iter().map(|stretch| stretch.nets.len()).sum();
    let most_pins = stretches.iter().map(|stretch| stretch.pins.items().len()).sum();
    let (mut nets, mut pins) = (Nets::default(), Lists::with_capacity(most_nets, most_pins));
    let mut prices = Vec::<Nanos>::with_capacity(most_nets * cluster.links.len());
    let mut known = Known::new(if merge == Merge::Nothing { 0 } else { most_nets });
    for stretch in stretches {
        stretch.private.iter().for_each(|&(vertex, bytes)| demand.bytes[vertex] += bytes);
        for (at, (&(position, hash), own)) in
            stretch.nets.iter().zip(stretch.pins.iter()).enumerate()
        {
            let (net, own_prices) = net(position as usize);
            let mut twin = None;
            if merge != Merge::Nothing && net.origin == SetId::ALL {
                stretch.nets.get(at + 12).into_iter().for_each(|&(_, hash)| known.prefetch(hash));
                let is_same = |other: NetId| are_same(&pins[other], own, merge);
                twin = known.find_or_add(hash, NetId::new(nets.len()), is_same);
            }
            let Some(twin) = twin else {
                nets.push(net);
                own_prices.iter().for_each(|&price| prices.push(price));
                pins.push(own.iter().copied());
                continue;
            };
            nets.volume[twin] += net.volume;
            nets.resident.set(twin, nets.resident[twin] + net.resident);
            let sums = &mut prices[twin.index() * own_prices.len()..];
            sums.iter_mut().zip(own_prices).for_each(|(sum, &price)| *sum += price);
        }
    }
    drop(known);
    let incident = pins.transpose(demand.count());
    Hypergraph { cluster, demand, nets, pins, incident, prices }
}

fn clean<'b, Pins: Iterator<Item = Vertex>>(
    stretch: Range<usize>,
    net: impl Fn(usize) -> (Net, &'b [Nanos]),
    pins: impl Fn(usize) -> Pins,
    merge: Merge,
) -> Cleaned {
    // Looking all pins up first lets their misses of the cache overlap.
    let mut given = Lists::<u32, _>::with_capacity(stretch.len(), 4 * stretch.len());
    stretch.clone().for_each(|at| given.push(pins(at)));
    let (mut cleaned, mut distinct) = (Cleaned::default(), Vec::new());
    for (at, given) in stretch.zip(given.iter()) {
        distinct.clear();
        if given.len() <= FEW_PINS {
            for pin in given {
                let is_known = distinct.iter().filter(|&other| other == pin).count() > 0;
                distinct.push(*pin);
                distinct.truncate(distinct.len() - usize::from(is_known));
            }
        } else {
            distinct.extend(&given[1..]);
            distinct.sort_unstable();
            distinct.dedup();
            distinct.retain(|&pin| pin != given[0]);
            distinct.insert(0, given[0]);
        }
        let (net, prices) = net(at);
        let is_free =
            net.volume == 0 && net.resident.is_zero() && prices.iter().all(|p| p.is_zero());
        match distinct[..] {
            [] => continue,
            _ if net.origin != SetId::ALL => {}
            [only] if !net.resident.is_zero() => {
                cleaned.private.push((only, net.resident));
                continue;
            }
            [_] => continue,
            _ if is_free => continue,
            _ => {}
        }
        let start = if merge == Merge::SameSource { scramble(distinct[0]) >> 1 } else { 0 };
        let hash = distinct.iter().fold(start, |sum: u64, &pin| sum.wrapping_add(scramble(pin)));
        cleaned.nets.push((at as u32, (hash >> 32) as u32));
        cleaned.pins.push(distinct.iter().copied());
    }
    cleaned
}

/// The finaliser of SplitMix64.
fn scramble(vertex: Vertex) -> u64 {
    let x = (u64::from(vertex.0) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ x >> 27
}

fn are_same(a: &[Vertex], b: &[Vertex], merge: Merge) -> bool {
    a.len() == b.len()
        && (merge == Merge::SamePins || a[0] == b[0])
        && match a.len() <= FEW_PINS {
            true => a.iter().all(|pin| b.contains(pin)),
            false => a.iter().sorted_unstable().eq(b.iter().sorted_unstable()),
        }
}

/// Nets by their hashes, with linear probing. Unlike a `HashMap`, it can fetch a slot ahead of time.
struct Known(Vec<(u32, NetId)>);

impl Known {
    const VACANT: NetId = NetId(u32::MAX);

    fn new(most: usize) -> Self {
        Self(vec![(0, Self::VACANT); most + most / 2 + 1])
    }

    fn slot(&self, hash: u32) -> usize {
        ((u64::from(hash) * self.0.len() as u64) >> 32) as usize
    }

    fn prefetch(&self, hash: u32) {
        prefetch(&self.0, self.slot(hash));
    }

    fn find_or_add(
        &mut self,
        hash: u32,
        new: NetId,
        is_same: impl Fn(NetId) -> bool,
    ) -> Option<NetId> {
        let mut slot = self.slot(hash);
        while let (other_hash, other) = self.0[slot]
            && other != Self::VACANT
        {
            if other_hash == hash && is_same(other) {
                return Some(other);
            }
            slot = if slot + 1 == self.0.len() { 0 } else { slot + 1 };
        }
        self.0[slot] = (hash, new);
        None
    }
}
