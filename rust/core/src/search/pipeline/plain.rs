//! Pipelines along one order that take linear time, however many devices there are. They are where
//! the dynamic program starts from, and what is left if it runs out of steps.

use crate::model::{DeviceId, PerDevice, Problem};
use crate::search::bounds::Speeds;
use crate::search::budgets;
use crate::search::hypergraph::{Hypergraph, PerVertex, Vertex};
use crate::tables::Table;
use crate::units::{Bytes, Nanos};

pub struct Plain<'a> {
    pub problem: &'a Problem<'a>,
    pub graph: &'a Hypergraph<'a>,
    pub order: &'a [Vertex],
    pub line: &'a [DeviceId],
    pub room: &'a PerDevice<Bytes>,
}

impl Plain<'_> {
    /// Each supernode's place in the line, if each device takes work in proportion to its speed.
    pub fn equal_cuts(&self, speeds: &Speeds<Vertex>) -> Option<PerVertex<usize>> {
        let speed = |device: &DeviceId| speeds.speed[self.problem.device_class_of[*device]];
        let share = speeds.work.iter().sum::<f64>() / self.line.iter().map(speed).sum::<f64>();
        let mut places = Table::filled(self.graph.len(), 0);
        let (mut at, mut work, mut due) = (0, 0.0, share * speed(&self.line[0]));
        for &supernode in self.order {
            work += speeds.work[supernode];
            while work > due * (1.0 + 1e-12) && at + 1 < self.line.len() {
                at += 1;
                due += share * speed(&self.line[at]);
            }
            places[supernode] = self.graph.demand.allows(supernode, self.line[at]).then_some(at)?;
        }
        Some(places)
    }

    /// The same for the least period, from `least` up to `most`, that bisection finds.
    pub fn bisect(
        &self,
        mut least: Nanos,
        mut most: Nanos,
        rounds: usize,
    ) -> Option<PerVertex<usize>> {
        let mut found = None;
        for round in 0..rounds {
            if least.0 + least.0 / budgets::NEAR_ENOUGH >= most.0 {
                break;
            }
            // The period is seldom far above its bound, so it is the ratio that is halved.
            let middle = Nanos((least.as_f64().max(1.0) * most.as_f64()).sqrt() as u64);
            // But one pass is enough to drop an order that cannot gain at all.
            let middle = if round == 0 { most } else { middle }.clamp(least, most - Nanos(1));
            match self.within(middle) {
                Some((period, ends)) => (most, found) = (period, Some(ends)),
                None => least = middle + Nanos(1),
            }
        }
        let (mut places, mut start) = (Table::filled(self.graph.len(), 0), 0);
        for (at, end) in found?.into_iter().enumerate() {
            self.order[start..end].iter().for_each(|&supernode| places[supernode] = at);
            start = end;
        }
        Some(places)
    }

    /// Each device in turn takes the longest stretch whose load is within `limit`. Gives the period
    /// and where each stretch ends, if that gets through the order.
    fn within(&self, limit: Nanos) -> Option<(Nanos, Vec<usize>)> {
        let Self { graph, order, line, .. } = *self;
        // Per net: the stage that last met it, and how many of its pins that one has.
        let mut met = Table::filled(graph.nets.len(), (u32::MAX, 0u32));
        let (mut period, mut ends, mut start) = (Nanos::ZERO, Vec::new(), 0);
        for (at, &device) in line.iter().enumerate() {
            let neighbour = line.get(at + 1).or(line.get(at.wrapping_sub(1))).unwrap_or(&device);
            let link = graph.cluster.link(device, *neighbour);
            let pays = self.problem.is_in_program_order()
                || !graph.cluster.devices[device].overlaps_transfers;
            let (mut time, mut moving, mut resident) = (Nanos::ZERO, Nanos::ZERO, Bytes::ZERO);
            let mut longest = (start, Nanos::ZERO);
            for (end, &supernode) in (start + 1..).zip(&order[start..]) {
                time += graph.demand.time(supernode, device);
                resident += graph.demand.bytes[supernode];
                for &net in &graph.incident[supernode] {
                    let (stage, pins) = &mut met[net];
                    let price = graph.prices(net)[link] * u64::from(pays);
                    if std::mem::replace(stage, at as u32) != at as u32 {
                        (*pins, moving) = (0, moving + price);
                        resident += graph.nets.resident[net];
                    }
                    *pins += 1;
                    if *pins as usize == graph.pins[net].len() {
                        moving -= price;
                    }
                }
                if time > limit
                    || resident > self.room[device]
                    || !graph.demand.allows(supernode, device)
                {
                    break;
                }
                if time + moving <= limit {
                    longest = (end, time + moving);
                }
            }
            (start, period) = (longest.0, period.max(longest.1));
            ends.push(start);
            if start == order.len() {
                return Some((period, ends));
            }
        }
        None
    }
}
