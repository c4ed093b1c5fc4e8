//! From decisions to a program. O(tasks + reads).
//!
//! A task makes a buffer for each result and for each copy of one, and the sends follow it at once.
//! A copy lives until its last reader on its device. The original lives until its last reader
//! anywhere, or to the end if it is an input or an output, and a view keeps its base alive.

use rustc_hash::FxHashMap;

use super::sends::Router;
use super::*;
use crate::tables::Table;
use crate::units::Bytes;

/// A buffer that is live, and how many reads and views it still has to serve.
struct Slot {
    buffer: Buffer,
    flow: FlowId,
    uses: u32,
}

struct Lowering<'a> {
    problem: &'a Problem<'a>,
    devices: &'a PerTask<DeviceId>,
    router: Router,
    action: Action,
    slots: Table<BufferId, Slot>,
    vacant: Vec<BufferId>,
    originals: PerFlow<BufferId>,
    copies: FxHashMap<(FlowId, DeviceId), BufferId>,
    /// The copies that have been made, and are still to be sent.
    unsent: Vec<BufferId>,
}

impl Problem<'_> {
    /// Calls `emit` with each action of the placement's program, until it fails.
    pub fn lower<E>(
        &self,
        placement: &Placement,
        mut emit: impl FnMut(&Action) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut lowering = Lowering {
            problem: self,
            devices: &placement.devices,
            router: Router::new(self),
            action: Action::default(),
            slots: Table::default(),
            vacant: Vec::new(),
            originals: Table::filled(self.flows.len(), BufferId(0)),
            copies: FxHashMap::default(),
            unsent: Vec::new(),
        };
        self.inputs().for_each(|input| lowering.write(input));
        emit(&lowering.action)?;
        lowering.send_all(&mut emit)?;
        for &task in &placement.order {
            emit(lowering.compute(task))?;
            lowering.send_all(&mut emit)?;
        }
        Ok(())
    }
}

impl Lowering<'_> {
    fn compute(&mut self, task: TaskId) -> &Action {
        let (problem, device) = (self.problem, self.devices[task]);
        let work = Work::Compute(problem.node(task), device);
        self.action.reset(work, problem.demand.time(task, device));
        self.action.resources.push(Resource::Device(device));
        self.action.after.extend(problem.after[task].iter().map(|&before| problem.node(before)));
        problem.makes[task].iter().for_each(|&flow| self.write(flow));
        for &flow in &problem.reads[task] {
            let (original, local) = (self.originals[flow], self.buffer_on(flow, device));
            self.action.reads.push(local);
            self.release(original);
            if local != original {
                self.release(local);
            }
        }
        problem.glances[task].iter().for_each(|&flow| self.release(self.originals[flow]));
        for &flow in problem.makes[task].iter().filter(|&&flow| !problem.flows[flow].is_kept) {
            self.release(self.originals[flow]);
        }
        &self.action
    }

    /// Makes and writes the flow's original, and makes its copies.
    fn write(&mut self, id: FlowId) {
        let (problem, flow) = (self.problem, &self.problem.flows[id]);
        let home = self.router.route(problem, id, self.devices);
        let within = flow.base.map(|base| self.buffer_on(base, home));
        // Its writer holds it too, and never lets go of one that is kept.
        let uses = 1 + problem.readers[id].len() as u32 + problem.glance_counts[id];
        self.originals[id] = self.make(id, home, within, uses);
        self.action.writes.push(self.originals[id]);
        for at in 0..self.router.destinations.len() {
            let device = self.router.destinations[at];
            let copy = self.make(id, device, None, self.router.readers_on(device));
            self.copies.insert((id, device), copy);
            self.unsent.push(copy);
        }
    }

    fn send_all<E>(&mut self, emit: &mut impl FnMut(&Action) -> Result<(), E>) -> Result<(), E> {
        for copy in self.unsent.drain(..) {
            let Slot { flow, buffer: Buffer { tensor, device: destination, .. }, .. } =
                self.slots[copy];
            let original = self.originals[flow];
            let source = self.slots[original].buffer.device;
            let time = self.problem.price(flow, source, destination);
            self.action.reset(Work::Send { tensor, source, destination }, time);
            self.action.reads.push(original);
            self.action.writes.push(copy);
            emit(&self.action)?;
        }
        Ok(())
    }

    fn buffer_on(&self, flow: FlowId, device: DeviceId) -> BufferId {
        let original = self.originals[flow];
        let is_home = self.slots[original].buffer.device == device;
        if is_home { original } else { self.copies[&(flow, device)] }
    }

    fn make(
        &mut self,
        flow: FlowId,
        device: DeviceId,
        within: Option<BufferId>,
        uses: u32,
    ) -> BufferId {
        let Flow { tensor, bytes, .. } = self.problem.flows[flow];
        let id = self.vacant.pop().unwrap_or(BufferId::new(self.slots.len()));
        let bytes = if within.is_some() { Bytes::ZERO } else { bytes };
        let buffer = Buffer { id, tensor, device, bytes, within };
        self.slots.put(id, Slot { buffer, flow, uses });
        within.into_iter().for_each(|base| self.slots[base].uses += 1);
        self.action.makes.push(buffer);
        id
    }

    /// Ends one use of the buffer. The last one frees it, which ends a use of its base.
    fn release(&mut self, buffer: BufferId) {
        let mut next = Some(buffer);
        while let Some(id) = next {
            let slot = &mut self.slots[id];
            slot.uses -= 1;
            if slot.uses > 0 {
                return;
            }
            if self.originals[slot.flow] != id {
                self.copies.remove(&(slot.flow, slot.buffer.device));
            }
            self.action.frees.push(id);
            self.vacant.push(id);
            next = slot.buffer.within;
        }
    }
}
