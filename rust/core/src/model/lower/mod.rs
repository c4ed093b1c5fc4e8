//! From decisions to a program. O(tasks + reads).
//!
//! A copy lives until its last reader on its device. The original lives until its last reader
//! anywhere, or to the end if it is an input or an output, and a view keeps its base alive.
//!
//! | Runtime | A tensor is sent | The send occupies | What a stage is handed is freed |
//! | --- | --- | --- | --- |
//! | `dataflow` | As soon as it is made | Nothing | |
//! | `workers` | As soon as it is made | A share of two ports, as a [`Timetable`] says | |
//! | `stages` | When its stage ends | The link | With the batch |
//! | `eager`, `compiled` | Just before its first reader | The link and both ends | When the stage ends |
//!
//! A sharded plan is lowered in the same way, in program order. `layouts` adds its collectives.

mod layouts;

use rustc_hash::{FxHashMap, FxHashSet};

use super::block::PlainSend;
use super::sends::Router;
use super::*;
use crate::runtime::Schedule;
use crate::tables::{Column, Table};
use crate::units::{Bytes, Nanos};

/// A buffer that is live, and how many reads and views it still has to serve.
#[derive(Clone, Copy)]
struct Slot {
    device: DeviceId,
    uses: u32,
    /// The live buffers of one flow form a ring.
    next: BufferId,
}

struct Lowering<'a, F> {
    problem: &'a Problem<'a>,
    devices: &'a PerTask<DeviceId>,
    timetable: Option<&'a Timetable>,
    emit: F,
    router: Router,
    block: Block,
    slots: Table<BufferId, Slot>,
    /// The buffer that a view lies within.
    within: Column<BufferId, Option<BufferId>>,
    vacant: Vec<BufferId>,
    originals: PerFlow<BufferId>,
    /// Under `dataflow`, the sends that follow the current action.
    leaving: Vec<PlainSend>,
    /// Otherwise the copies that are still to be sent, with how many readers each has.
    unsent: Vec<(FlowId, DeviceId, u32)>,
    /// The same for those that wait for their first reader.
    unasked: FxHashMap<(FlowId, DeviceId), u32>,
    /// What tasks have taken for themselves, by the task that gives it back.
    due: FxHashMap<TaskId, Vec<(DeviceId, Bytes)>>,
    /// What only a sharded plan needs.
    sharded: Option<layouts::Sharded>,
}

impl Problem<'_> {
    /// Calls `emit` with each block of the placement's program, until it fails.
    pub fn lower<E>(
        &self,
        placement: &Placement,
        timetable: Option<&Timetable>,
        emit: impl FnMut(&mut Block) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut lowering = Lowering {
            problem: self,
            devices: &placement.devices,
            timetable,
            emit,
            router: Router::new(self),
            block: Block::default(),
            slots: Table::with_capacity(self.flows.len() / 3),
            within: Column::default(),
            vacant: Vec::new(),
            originals: Table::filled(self.flows.len(), BufferId(0)),
            leaving: Vec::new(),
            unsent: Vec::new(),
            unasked: FxHashMap::default(),
            due: FxHashMap::default(),
            sharded: self.groups.is_sharded().then(Default::default),
        };
        self.inputs().for_each(|input| lowering.write(input));
        lowering.emit()?;
        lowering.send_all()?;
        match self.runtime.schedule {
            Schedule::Dataflow | Schedule::Workers => lowering.task_by_task(&placement.order)?,
            _ => lowering.stage_by_stage(placement)?,
        }
        (lowering.emit)(&mut lowering.block)
    }
}

impl<E, F: FnMut(&mut Block) -> Result<(), E>> Lowering<'_, F> {
    /// Ends the action.
    #[inline(always)]
    fn emit(&mut self) -> Result<(), E> {
        self.block.end();
        self.leaving.drain(..).for_each(|send| self.block.push_send(send));
        if self.block.is_full() {
            (self.emit)(&mut self.block)?;
            self.block.clear();
        }
        Ok(())
    }

    fn task_by_task(&mut self, order: &[TaskId]) -> Result<(), E> {
        for (step, &task) in order.iter().enumerate() {
            if !self.problem.fits_cache() {
                self.look_ahead(&order[step..]);
            }
            self.compute(task);
            self.emit()?;
        }
        Ok(())
    }

    /// A plan's order jumps about in the tables. The nearer a task is, the further its chain of
    /// lookups has been brought into the cache.
    #[inline(always)]
    fn look_ahead(&self, coming: &[TaskId]) {
        let Self { problem, devices, originals, slots, .. } = self;
        let Some(coming) = coming.first_chunk::<13>() else { return };
        problem.prefetch_task(coming[12]);
        devices.prefetch(coming[12]);
        problem.reads.prefetch_items(coming[9]);
        for flow in problem.makes(coming[9]) {
            problem.prefetch_flow(flow);
            originals.prefetch(flow);
        }
        problem.makes(coming[6]).for_each(|flow| problem.readers.prefetch_items(flow));
        problem.reads[coming[6]].iter().for_each(|&flow| originals.prefetch(flow));
        problem.reads[coming[4]].iter().for_each(|&flow| slots.prefetch(originals[flow]));
        for flow in problem.makes(coming[3]) {
            problem.readers[flow].iter().for_each(|&reader| devices.prefetch(reader));
        }
        for &flow in &problem.reads[coming[2]] {
            slots.get(originals[flow].index()).into_iter().for_each(|own| slots.prefetch(own.next));
        }
    }

    fn stage_by_stage(&mut self, placement: &Placement) -> Result<(), E> {
        let (problem, stages) = (self.problem, self.problem.stages(placement));
        let stage_of = problem.stage_of(&placement.order, &stages);
        let tasks = |stage: &Stage| &placement.order[stage.steps.clone()];
        if problem.runtime.keeps_program_order() {
            return stages
                .iter()
                .try_for_each(|s| self.kernel_by_kernel(s.device, tasks(s), &stage_of));
        }
        let is_active = |task: &TaskId| !problem.skeleton().is_passive[*task];
        let lasts: Vec<_> =
            stages.iter().map(|s| tasks(s).iter().copied().rfind(is_active)).collect();
        stages.iter().zip(problem.overheads(&stages, &stage_of)).try_for_each(
            |(stage, overhead)| {
                self.open(stage.device, overhead, tasks(stage), &stage_of, &lasts)?;
                self.run_and_close(stage.device, tasks(stage), &stage_of)
            },
        )
    }

    /// Whether the task reads the flow from outside its own stage.
    fn is_handed(&self, flow: FlowId, task: TaskId, stage_of: &PerTask<usize>) -> bool {
        self.problem.is_input(flow) || stage_of[self.problem.flows[flow].source] != stage_of[task]
    }

    /// Waits for all that a stage needs. `lasts` has the last task of each that is not passive.
    fn open(
        &mut self,
        device: DeviceId,
        overhead: Nanos,
        tasks: &[TaskId],
        stage_of: &PerTask<usize>,
        lasts: &[Option<TaskId>],
    ) -> Result<(), E> {
        let (problem, skeleton) = (self.problem, self.problem.skeleton());
        self.block.begin(Work::Open(device), overhead);
        self.block.draft.resources.push(Resource::Device(device));
        for &task in tasks.iter().filter(|&&task| !skeleton.is_passive[task]) {
            for &flow in &problem.reads[task] {
                if self.is_handed(flow, task, stage_of) {
                    let buffer = self.buffer_on(flow, device);
                    self.block.draft.reads.push(buffer);
                    self.slots[buffer].uses += 1;
                }
            }
            let earlier = skeleton.before[task].iter().filter(|&&t| stage_of[t] != stage_of[task]);
            let ends = earlier.filter_map(|&before| lasts[stage_of[before]]);
            self.block.draft.after.extend(ends.map(|last| problem.node(last)));
        }
        self.emit()
    }

    fn run_and_close(
        &mut self,
        device: DeviceId,
        tasks: &[TaskId],
        stage_of: &PerTask<usize>,
    ) -> Result<(), E> {
        let (problem, mut outputs) = (self.problem, Vec::new());
        for &task in tasks {
            self.compute(task);
            for flow in problem.makes(task) {
                if problem.leaves(flow, stage_of) {
                    self.slots[self.originals[flow]].uses += 1;
                    outputs.push(self.originals[flow]);
                }
            }
            self.emit()?;
        }
        self.block.begin(Work::Close(device), Nanos::ZERO);
        self.block.draft.resources.push(Resource::Device(device));
        self.block.draft.writes.extend(outputs);
        self.emit()?;
        self.send_all()
    }

    /// A stage of a runtime that keeps program order.
    fn kernel_by_kernel(
        &mut self,
        device: DeviceId,
        tasks: &[TaskId],
        stage_of: &PerTask<usize>,
    ) -> Result<(), E> {
        let (problem, mut arguments, mut seen) = (self.problem, Vec::new(), FxHashSet::default());
        for (at, &task) in tasks.iter().enumerate() {
            for &flow in &problem.reads[task] {
                if let Some(readers) = self.unasked.remove(&(flow, device)) {
                    self.send(flow, device, readers)?;
                }
                if self.is_handed(flow, task, stage_of) && seen.insert(flow) {
                    for buffer in [self.originals[flow], self.buffer_on(flow, device)] {
                        self.slots[buffer].uses += 1;
                        arguments.push(buffer);
                    }
                }
            }
            if self.sharded.is_some() {
                self.compute_sharded(task)?;
            } else {
                self.compute(task);
                if at + 1 == tasks.len() {
                    arguments.iter().for_each(|&buffer| self.release(buffer));
                }
                self.emit()?;
            }
            self.send_all()?;
        }
        Ok(())
    }

    /// Prepares the task's action.
    #[inline(always)]
    fn compute(&mut self, task: TaskId) {
        let (problem, device) = (self.problem, self.devices[task]);
        let (time, is_dataflow) = (problem.duration(task, device), problem.runtime.is_dataflow());
        self.block.begin(Work::Compute(problem.node(task), device), time);
        if is_dataflow {
            self.occupy(device);
        } else if !problem.skeleton().is_passive[task] {
            self.block.draft.issue = problem.issue(task, device);
            self.occupy(device);
        }
        self.block
            .draft
            .after
            .extend(problem.after[task].iter().map(|&before| problem.node(before)));
        problem.makes(task).for_each(|flow| self.write(flow));
        if self.sharded.is_some() {
            self.read_converted();
        } else {
            for &flow in &problem.reads[task] {
                let (original, local) = (self.originals[flow], self.buffer_on(flow, device));
                self.block.draft.reads.push(local);
                self.release(original);
                if local != original {
                    self.block.draft.keeps.extend(is_dataflow.then_some(original));
                    self.release(local);
                }
            }
        }
        for &flow in &problem.shape_reads[task] {
            self.block.draft.keeps.push(self.originals[flow]);
            self.release(self.originals[flow]);
        }
        for flow in problem.makes(task).filter(|&flow| !problem.is_kept[flow]) {
            self.release(self.originals[flow]);
        }
        for &(bytes, until) in &problem.holds[task] {
            self.block.draft.takes.push((device, bytes));
            until
                .into_iter()
                .for_each(|last| self.due.entry(last).or_default().push((device, bytes)));
        }
        if !self.due.is_empty() {
            self.block.draft.returns.extend(self.due.remove(&task).into_iter().flatten());
        }
    }

    /// A leader's resource stands for those of its group.
    #[inline]
    fn occupy(&mut self, device: DeviceId) {
        let problem = self.problem;
        let is_host = |&rank: &DeviceId| problem.cluster.devices[rank].is_host();
        self.block.draft.resources.push(Resource::Device(device));
        if problem.runtime.is_eager && problem.groups.ranks(&device).iter().any(is_host) {
            self.block.draft.resources.push(Resource::Host);
        }
    }

    /// Makes and writes the flow's original, and sees to its copies.
    #[inline(always)]
    fn write(&mut self, id: FlowId) {
        let (problem, flow) = (self.problem, &self.problem.flows[id]);
        let home = self.router.route(problem, id, self.devices);
        let converted = |base| self.sharded.as_ref()?.operand(base);
        let within = problem.base[id]
            .map(|base| converted(base).unwrap_or_else(|| self.buffer_on(base, home)));
        // Its writer holds it too, and never lets go of one that is kept. What is written into a
        // state lasts as the state does.
        let uses = 1 + problem.readers[id].len() as u32 + problem.shape_read_counts[id];
        let uses = uses + u32::from(problem.written_into[id].is_some());
        self.originals[id] = self.make(id, home, problem.bytes_at_home(id), within, uses);
        self.block.draft.writes.push(self.originals[id]);
        for at in 0..self.router.destinations().len() {
            let device = self.router.destinations()[at];
            let readers = self.router.readers[device];
            if problem.is_given_to_all(id) {
                let copy = self.make_copy(id, device, readers);
                self.block.draft.writes.push(copy);
                continue;
            }
            if problem.runtime.keeps_program_order() && readers > 0 {
                self.unasked.insert((id, device), readers);
                continue;
            }
            if !problem.runtime.is_dataflow() {
                self.unsent.push((id, device, readers));
                continue;
            }
            let (from, into) = (self.originals[id], self.make_copy(id, device, readers));
            let idle = || problem.price(id, home, device);
            let (tensor, time) =
                (flow.tensor, self.timetable.map_or_else(idle, |own| own.trips[id][at].time));
            self.leaving.push(PlainSend {
                tensor,
                source: home,
                destination: device,
                from,
                into,
                time,
            });
        }
    }

    #[inline(always)]
    fn make_copy(&mut self, flow: FlowId, device: DeviceId, readers: u32) -> BufferId {
        let Flow { tensor, bytes, .. } = self.problem.flows[flow];
        let is_counted_apart = self.problem.is_counted_apart[flow];
        let bytes =
            if is_counted_apart { self.problem.cost_model.copy_bytes(tensor) } else { bytes };
        let copy = self.make(flow, device, bytes, None, readers);
        self.slots[copy].next = std::mem::replace(&mut self.slots[self.originals[flow]].next, copy);
        copy
    }

    #[inline]
    fn send_all(&mut self) -> Result<(), E> {
        for at in 0..self.unsent.len() {
            let (flow, destination, readers) = self.unsent[at];
            self.send(flow, destination, readers)?;
        }
        self.unsent.clear();
        Ok(())
    }

    fn send(&mut self, flow: FlowId, destination: DeviceId, readers: u32) -> Result<(), E> {
        let (problem, original) = (self.problem, self.originals[flow]);
        let (tensor, source) = (problem.flows[flow].tensor, self.slots[original].device);
        let time = problem.send_time(flow, source, destination);
        self.block.begin(Work::Send { tensor, source, destination }, time);
        problem.wires(source, destination, |wire| self.block.draft.resources.push(wire));
        let copy = self.make_copy(flow, destination, readers);
        if problem.runtime.keeps_program_order() {
            self.occupy(source);
            self.occupy(destination);
        }
        self.block.draft.reads.push(original);
        self.block.draft.writes.push(copy);
        self.emit()
    }

    #[inline]
    fn buffer_on(&self, flow: FlowId, device: DeviceId) -> BufferId {
        let mut buffer = self.originals[flow];
        while self.slots[buffer].device != device {
            buffer = self.slots[buffer].next;
        }
        buffer
    }

    #[inline(always)]
    fn make(
        &mut self,
        flow: FlowId,
        device: DeviceId,
        bytes: Bytes,
        within: Option<BufferId>,
        uses: u32,
    ) -> BufferId {
        let id = self.vacant.pop().unwrap_or(BufferId::new(self.slots.len()));
        let buffer = Buffer { id, tensor: self.problem.flows[flow].tensor, device, bytes, within };
        self.slots.put(id, Slot { device, uses, next: id });
        self.within.set(id, within);
        within.into_iter().for_each(|base| self.slots[base].uses += 1);
        self.block.draft.makes.push(buffer);
        if self.sharded.is_some() {
            self.lay_out();
        }
        id
    }

    /// Ends one use of the buffer. The last one frees it, which ends a use of its base.
    #[inline(always)]
    fn release(&mut self, buffer: BufferId) {
        let mut next = Some(buffer);
        while let Some(id) = next {
            let slot = &mut self.slots[id];
            slot.uses -= 1;
            if slot.uses > 0 {
                return;
            }
            let (after, mut before) = (slot.next, slot.next);
            next = self.within[id];
            while self.slots[before].next != id {
                before = self.slots[before].next;
            }
            self.slots[before].next = after;
            self.block.draft.frees.push(id);
            self.vacant.push(id);
            if let Some(sharded) = &mut self.sharded {
                sharded.free(id, &mut self.block.draft);
            }
        }
    }
}
