//! Waiting for memory under the `workers` runtime, where time goes from event to event.
//!
//! Each device gives out its memory in the plan's order, so a plan that fits step by step never
//! deadlocks. As in a [`Ledger`], nothing is released before all that was asked for earlier has been given.

use super::*;
use crate::tables::{Lists, Table, id};
use crate::units::Bytes;

id!(
    /// Memory that is released all at once: a buffer and its views, or what a task holds.
    LeaseId
);

#[derive(Clone, Copy)]
struct Lease {
    device: DeviceId,
    bytes: Bytes,
    /// The starts and finishes that it still waits for.
    pending: u32,
}

pub(super) struct Room<'a> {
    devices: &'a PerTask<DeviceId>,
    free: PerDevice<Bytes>,
    takes: Lists<TaskId, (DeviceId, Bytes)>,
    /// Per device, the tasks that take memory there, and how many of those have.
    waiting_tasks: PerDevice<(Vec<TaskId>, usize)>,
    leases: Table<LeaseId, Lease>,
    /// The leases that wait for each task's start, and for its finish.
    on_start: Lists<TaskId, LeaseId>,
    on_finish: Lists<TaskId, LeaseId>,
}

impl<'a> Room<'a> {
    pub fn new(problem: &Problem, placement: &'a Placement, room: &PerDevice<Bytes>) -> Self {
        let (mut free, mut waiting_tasks) =
            (room.clone(), problem.cluster.per_device((Vec::new(), 0)));
        let mut leases = Table::<LeaseId, Lease>::default();
        // Each live buffer's lease, and whether it is the owner of that and not a view.
        let mut lease_of = Table::<BufferId, (LeaseId, bool)>::default();
        let (mut takes, mut on_start, mut on_finish) = (Vec::new(), Vec::new(), Vec::new());
        problem.follow(placement, &MemoryPolicy::default(), |action, _| {
            for &Buffer { id, device, bytes, within, .. } in action.makes {
                // It is pending until the program frees it.
                let own = || (leases.push(Lease { device, bytes, pending: 1 }), true);
                lease_of.put(id, within.map_or_else(own, |base| (lease_of[base].0, false)));
            }
            let made = action.makes.iter().map(|buffer| (buffer.device, buffer.bytes));
            let taken = made.chain(action.takes.iter().copied()).filter(|own| !own.1.is_zero());
            let Work::Compute(node, _) = action.work else {
                return taken.for_each(|(device, bytes)| free[device] -= bytes);
            };
            let task = problem.task_of[node];
            for (device, bytes) in taken {
                takes.push((task, (device, bytes)));
                let own: &mut Vec<_> = &mut waiting_tasks[device].0;
                own.extend((own.last() != Some(&task)).then_some(task));
            }
            let used = action
                .makes
                .iter()
                .map(|buffer| &buffer.id)
                .chain(action.reads)
                .chain(action.keeps);
            on_finish.extend(used.map(|&id| (task, lease_of[id].0)));
            let freed = action.frees.iter().map(|&id| lease_of[id]).filter(|own| own.1);
            let mut ending: Vec<_> = freed.map(|own| own.0).collect();
            for &(device, bytes) in action.returns {
                ending.push(leases.push(Lease { device, bytes, pending: 1 }));
            }
            for lease in ending {
                leases[lease].pending -= 1;
                on_finish.push((task, lease));
                on_start.extend(
                    waiting_tasks[leases[lease].device].0.last().map(|&asker| (asker, lease)),
                );
            }
        });
        on_start.iter().chain(&on_finish).for_each(|&(_, lease)| leases[lease].pending += 1);
        let by_task = |pairs: Vec<_>| Lists::group(problem.len(), pairs.iter().copied());
        let takes = Lists::group(problem.len(), takes.iter().copied());
        let (on_start, on_finish) = (by_task(on_start), by_task(on_finish));
        Self {
            devices: &placement.devices,
            free,
            takes,
            waiting_tasks,
            leases,
            on_start,
            on_finish,
        }
    }

    /// Gives the task its memory, if it is next in line on each device and there is enough.
    pub fn admit(&mut self, task: TaskId, woken: &mut Vec<DeviceId>) -> bool {
        let takes = &self.takes[task];
        let is_next = |device: DeviceId| {
            let (waiting_tasks, served) = &self.waiting_tasks[device];
            waiting_tasks.get(*served) == Some(&task)
        };
        let mut taken = 0;
        while let Some(&(device, bytes)) = takes.get(taken)
            && is_next(device)
            && bytes <= self.free[device]
        {
            self.free[device] -= bytes;
            taken += 1;
        }
        if taken < takes.len() {
            takes[..taken].iter().for_each(|&(device, bytes)| self.free[device] += bytes);
            return false;
        }
        for &(device, _) in takes {
            let (waiting_tasks, served) = &mut self.waiting_tasks[device];
            *served += usize::from(waiting_tasks.get(*served) == Some(&task));
            woken.extend(waiting_tasks.get(*served).map(|&next| self.devices[next]));
        }
        (0..self.on_start[task].len()).for_each(|at| self.end_wait(self.on_start[task][at], woken));
        true
    }

    pub fn finish(&mut self, task: TaskId, woken: &mut Vec<DeviceId>) {
        (0..self.on_finish[task].len())
            .for_each(|at| self.end_wait(self.on_finish[task][at], woken));
    }

    fn end_wait(&mut self, id: LeaseId, woken: &mut Vec<DeviceId>) {
        let lease = &mut self.leases[id];
        lease.pending -= 1;
        if lease.pending == 0 {
            self.free[lease.device] += lease.bytes;
            let (waiting_tasks, served) = &self.waiting_tasks[lease.device];
            woken.extend(waiting_tasks.get(*served).map(|&next| self.devices[next]));
        }
    }
}
