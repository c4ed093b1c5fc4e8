//! Transfers that compete, as on a switched network.
//!
//! A transfer needs its ports, and its bus, for as long as it would take on an idle link. Those that
//! meet share them max-min fairly, as TCP roughly does. All transfers between two devices have one
//! rate, so an event costs O(pairs that are sending + ports²), however many transfers there are.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::{Cluster, DeviceId, Resource};
use crate::tables::{Table, id};
use crate::units::Nanos;

id!(RouteId);
id!(PortId);

/// With more routes at once than this, events that nearly coincide are taken together.
const MOST_EXACT_ROUTES: usize = 64;
/// Each then waits at most this share of a typical transfer's time.
const COARSENESS: f64 = 1.0 / 32.0;

/// The transfers from one device to another.
struct Route {
    ports: Vec<PortId>,
    /// The share of its ports' time that each transfer gets.
    rate: f64,
    /// What a transfer would have got by now, had it been here since the route was last idle.
    served: f64,
    /// Each with the value of `served` at which it ends. Positive floats are in the order of their bits.
    transfers: BinaryHeap<Reverse<(u64, u32)>>,
}

#[derive(Default)]
struct Port {
    in_flight: u32,
    /// Scratch, while rates are shared out: the time and the transfers that are left, and the routes.
    spare: f64,
    unrated: u32,
    routes: Vec<RouteId>,
}

pub struct Network<'a> {
    cluster: &'a Cluster,
    routes: Table<RouteId, Route>,
    route_of: Vec<Option<RouteId>>,
    ports: Table<PortId, Port>,
    port_of: FxHashMap<Resource, PortId>,
    active: Vec<RouteId>,
    /// The transfers that have not been given a rate yet.
    joining: Vec<(RouteId, Nanos, u32)>,
    crowded: Vec<PortId>,
    updated: Nanos,
    /// No update comes sooner than this, and the next comes at this time.
    quiet_until: Nanos,
    pub next_update: Nanos,
    /// The number and the work of all transfers so far.
    totals: (f64, f64),
}

impl<'a> Network<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            routes: Table::default(),
            route_of: vec![None; cluster.len() * cluster.len()],
            ports: Table::default(),
            port_of: FxHashMap::default(),
            active: Vec::new(),
            joining: Vec::new(),
            crowded: Vec::new(),
            updated: Nanos::ZERO,
            quiet_until: Nanos::ZERO,
            next_update: Nanos::MAX,
            totals: (0.0, 0.0),
        }
    }

    /// The most transfers in flight on any port between the two, if they have ever sent any.
    pub fn backlog(&self, from: DeviceId, to: DeviceId) -> u32 {
        let route = self.route_of[from.index() * self.cluster.len() + to.index()];
        let ports = route.iter().flat_map(|&route| &self.routes[route].ports);
        ports.map(|&port| self.ports[port].in_flight).max().unwrap_or(0)
    }

    /// Starts a transfer that would take `work` on an idle link.
    pub fn add(&mut self, now: Nanos, (from, to): (DeviceId, DeviceId), work: Nanos, id: u32) {
        let route = *self.route_of[from.index() * self.cluster.len() + to.index()]
            .get_or_insert_with(|| {
                let port = |own| {
                    *self.port_of.entry(own).or_insert_with(|| self.ports.push(Port::default()))
                };
                let ports = self.cluster.ports(from, to).map(port).collect();
                self.routes.push(Route {
                    ports,
                    rate: 0.0,
                    served: 0.0,
                    transfers: BinaryHeap::new(),
                })
            });
        self.routes[route].ports.iter().for_each(|&port| self.ports[port].in_flight += 1);
        self.joining.push((route, work, id));
        self.totals = (self.totals.0 + 1.0, self.totals.1 + work.as_f64());
        self.next_update = self.next_update.min(now.max(self.quiet_until));
    }

    /// Moves on to [`Self::next_update`], and lists the transfers that have ended by then.
    pub fn update(&mut self, ended: &mut Vec<u32>) {
        let (now, routes, ports) = (self.next_update, &mut self.routes, &mut self.ports);
        let elapsed = (now - self.updated).as_f64();
        self.active.retain(|&id| {
            let route = &mut routes[id];
            route.served += route.rate * elapsed;
            // The margin is for the error that sums of floats carry.
            let reached = (route.served * (1.0 + 1e-12) + 1e-6).to_bits();
            while let Some(&Reverse((end, id))) = route.transfers.peek()
                && end <= reached
            {
                route.transfers.pop();
                route.ports.iter().for_each(|&port| ports[port].in_flight -= 1);
                ended.push(id);
            }
            !route.transfers.is_empty()
        });
        for (id, work, transfer) in self.joining.drain(..) {
            let route = &mut routes[id];
            if route.transfers.is_empty() {
                route.served = 0.0;
                self.active.push(id);
            }
            route.transfers.push(Reverse(((route.served + work.as_f64()).to_bits(), transfer)));
        }
        let crowding = self.share();
        let wait = |&id: &RouteId| {
            let route = &self.routes[id];
            let end = route.transfers.peek().map_or(0.0, |first| f64::from_bits(first.0.0));
            (end - route.served - 1e-7) / route.rate
        };
        let is_exact = self.active.len() <= MOST_EXACT_ROUTES;
        let quiet =
            if is_exact { 0.0 } else { COARSENESS * crowding * self.totals.1 / self.totals.0 };
        let first = self.active.iter().map(wait).fold(f64::INFINITY, f64::min);
        (self.updated, self.quiet_until) = (now, now.saturating_add(Nanos(quiet as u64)));
        self.next_update = now.saturating_add(Nanos(first.max(quiet).ceil().max(1.0) as u64));
    }

    /// Progressive filling: the port that can give its transfers least fixes their rates, and so on.
    /// Returns the mean number of transfers on a port that has any.
    fn share(&mut self) -> f64 {
        let Self { routes, ports, crowded, .. } = self;
        let mut in_flight = 0;
        for &id in &self.active {
            routes[id].rate = 0.0;
            for &own in &routes[id].ports {
                let port = &mut ports[own];
                if port.routes.is_empty() {
                    (port.spare, port.unrated) = (1.0, port.in_flight);
                    in_flight += port.in_flight;
                    crowded.push(own);
                }
                port.routes.push(id);
            }
        }
        let crowding = f64::from(in_flight) / crowded.len().max(1) as f64;
        loop {
            let mut tightest = (f64::INFINITY, PortId(0));
            crowded.retain(|&id| {
                let port = &mut ports[id];
                if port.unrated == 0 {
                    port.routes.clear();
                } else if port.spare < tightest.0 * f64::from(port.unrated) {
                    tightest = (port.spare / f64::from(port.unrated), id);
                }
                port.unrated > 0
            });
            if crowded.is_empty() {
                return crowding;
            }
            let (rate, port) = tightest;
            while let Some(id) = ports[port].routes.pop() {
                let route = &mut routes[id];
                if route.rate == 0.0 {
                    let count = route.transfers.len() as u32;
                    route.rate = rate;
                    for &own in &route.ports {
                        ports[own].spare -= rate * f64::from(count);
                        ports[own].unrated -= count;
                    }
                }
            }
        }
    }
}
