//! One action at a time: what it reads must be there, and what it uses must be free.

use rustc_hash::FxHashMap;

use super::check_mapping;
use super::memory::Tally;
use super::ports::{Cores, Passage};
use super::resources::OpenStage;
use crate::graph::{Layout, NodeId, PerNode, Snapshot, TensorId};
use crate::job::Job;
use crate::model::{
    Action, Block, Buffer, BufferId, Cluster, CostModel, DeviceId, Groups, PerDevice, Resource,
    Work, transfer_time,
};
use crate::plan::{Plan, Transfer};
use crate::runtime::Runtime;
use crate::tables::{Column, Table, prefetch};
use crate::units::{Bytes, LIMIT, Nanos};
use crate::{Result, error};

/// A buffer that is live. Two fit in a line of the cache.
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Held {
    pub tensor: TensorId,
    device: u16,
    /// Whether it was sent here, and no node has read it yet.
    pub is_unread_copy: bool,
    bytes: Bytes,
    /// When it came to hold its tensor, or `NEVER`.
    written: Nanos,
    pub last_use: Nanos,
}

const NEVER: Nanos = Nanos::MAX;

impl Held {
    pub fn device(&self) -> DeviceId {
        DeviceId(self.device.into())
    }

    pub fn written(&self) -> Option<Nanos> {
        Some(self.written).filter(|&time| time != NEVER)
    }

    pub fn write(&mut self, time: Nanos) {
        self.written = time;
    }
}

/// A buffer's life, in steps and in time.
#[derive(Clone, Copy)]
pub(super) struct Life {
    pub buffer: Buffer,
    pub steps: (usize, usize),
    pub times: (Nanos, Nanos),
}

/// What the actions so far add up to on one device.
#[derive(Clone, Default)]
pub(super) struct Totals {
    pub free_at: Nanos,
    pub busy: Nanos,
    pub moving: Nanos,
    pub exchanging: Nanos,
    pub overheads: Nanos,
    pub issuing: Nanos,
    pub has_stage: bool,
}

/// Give it a plan's decisions, then every block of its program with [`Self::replay`], and at last the plan's
/// figures with [`Self::finish`].
pub struct Checker<'a> {
    pub(super) graph: &'a Snapshot,
    pub(super) cluster: &'a Cluster,
    pub(super) runtime: Runtime,
    pub(super) plan: &'a Plan,
    pub(super) groups: &'a Groups,
    pub(super) is_sharded: bool,
    pub(super) cost_model: CostModel<'a>,
    pub(super) buffers: Table<BufferId, Option<Held>>,
    /// The buffer that each view lies within, and how many views each buffer has.
    within: Column<BufferId, Option<BufferId>>,
    views: Column<BufferId, u32>,
    /// In a sharded plan, each live buffer's layout, and its size if it were replicated.
    pub(super) layouts: FxHashMap<BufferId, (Layout, Bytes)>,
    pub(super) totals: PerDevice<Totals>,
    pub(super) tallies: PerDevice<Tally>,
    pub(super) holds: FxHashMap<NodeId, (Bytes, Vec<(DeviceId, Bytes)>)>,
    /// When the host is free; and per link or bus, that and the time of its sends.
    pub(super) host: Nanos,
    pub(super) links: FxHashMap<Resource, (Nanos, Nanos)>,
    pub(super) passages: FxHashMap<Resource, Vec<Passage>>,
    pub(super) cores: PerDevice<Cores>,
    pub(super) stage: Option<OpenStage>,
    /// Stages count from 1, so a node that is in none has 0.
    pub(super) stage_of: Column<NodeId, usize>,
    pub(super) stage_ends: Vec<Nanos>,
    /// How many nodes have run, and when the last action ends.
    pub(super) step: usize,
    pub(super) end: Nanos,
    /// When each node ended, and what was sent: in bytes, in explicit times, and in number.
    pub(super) finishes: PerNode<Nanos>,
    pub(super) sent: (u128, u128, u128),
    /// If they are being recorded, all buffers, and where among those each live one is.
    pub(super) lives: Option<(Vec<Life>, Table<BufferId, usize>)>,
    /// The latest tensor to be sent, and its slowest send so far.
    sending: Option<(TensorId, Nanos)>,
    /// Scratch: the tensors in some buffers.
    found: Vec<TensorId>,
}

impl<'a> Checker<'a> {
    pub fn new(job: Job<'a>, plan: &'a Plan) -> Result<Self> {
        let groups = &plan.mapping.groups;
        let Job { graph, cluster, runtime, .. } = job.for_groups(groups);
        check_mapping(graph, cluster, &plan.mapping)?;
        let can_run_ahead = runtime.is_dataflow();
        let sizes = graph.tensors().map(|tensor| graph.known_bytes(tensor));
        let sizes = sizes.chain(graph.nodes().map(|node| graph.resident_bytes(node)));
        let everything = sizes.fold(Bytes::ZERO, Bytes::saturating_add);
        let tally = |id: DeviceId| {
            let may_overflow = cluster.devices[id].capacity.is_some_and(|bytes| bytes < everything);
            Tally::new(can_run_ahead && (plan.peaks_in_time || may_overflow))
        };
        let checker = Self {
            graph,
            cluster,
            runtime,
            plan,
            groups,
            is_sharded: groups.is_sharded(),
            layouts: FxHashMap::default(),
            cost_model: CostModel::new(graph, cluster, runtime)?,
            buffers: Table::with_capacity(graph.num_tensors() / 3),
            within: Column::default(),
            views: Column::default(),
            totals: cluster.per_device(Totals::default()),
            tallies: cluster.ids().map(tally).collect(),
            holds: FxHashMap::default(),
            host: Nanos::ZERO,
            links: FxHashMap::default(),
            passages: FxHashMap::default(),
            cores: cluster.per_device(Cores::default()),
            stage: None,
            stage_of: Column::default(),
            stage_ends: Vec::new(),
            step: 0,
            end: Nanos::ZERO,
            finishes: Table::filled(graph.num_nodes(), NEVER),
            sent: (0, 0, 0),
            lives: None,
            sending: None,
            found: Vec::new(),
        };
        Ok(Self { holds: checker.index_holds(), ..checker })
    }

    /// Keeps each buffer's lifetime, for checking arenas.
    pub fn recording(self) -> Self {
        Self { lives: Some(Default::default()), ..self }
    }

    pub fn replay(&mut self, block: &Block) -> Result<()> {
        block.try_for_each(
            #[inline(always)]
            |action, at| {
                block.look_ahead(at, |id| self.buffers.prefetch(id));
                self.replay_one(action, block.starts[at])
            },
        )
    }

    #[inline(always)]
    fn replay_one(&mut self, action: Action, start: Nanos) -> Result<()> {
        let finish = start + action.time;
        self.end = self.end.max(finish);
        for &buffer in action.makes {
            self.make(action, buffer, start)?;
        }
        match action.work {
            Work::Start => self.arrive(action)?,
            Work::Collective(kind, tensor, at) => {
                self.exchange(action, start, (kind, tensor, at))?
            }
            Work::Open(device) => return self.open(action, start, device),
            Work::Close(device) => return self.close(action, device),
            Work::Compute(node, device) => self.compute(action, start, node, device)?,
            Work::Send { tensor, source, destination } => {
                let transfer =
                    Transfer { tensor, destination, source, start_ns: start, time_ns: action.time };
                self.send(action, transfer)?;
            }
        }
        for &buffer in action.writes {
            self.held(buffer)?.write(finish);
        }
        for &buffer in action.reads.iter().chain(action.keeps) {
            let held = self.held(buffer)?;
            held.last_use = held.last_use.max(finish);
        }
        for &buffer in action.frees {
            self.free(buffer)?;
        }
        Ok(())
    }

    /// Where the tensor is made, or arrives from outside.
    pub(super) fn home(&self, tensor: TensorId) -> Option<DeviceId> {
        let homes = &self.plan.input_homes;
        match self.graph.producer(tensor) {
            Some(node) => Some(self.plan.mapping.assignment[node]),
            None => homes.binary_search_by_key(&tensor, |home| home.0).ok().map(|at| homes[at].1),
        }
    }

    #[inline(always)]
    pub(super) fn held(&mut self, id: BufferId) -> Result<&mut Held> {
        let held = self.buffers.get_mut(id.index()).and_then(Option::as_mut);
        held.ok_or_else(|| error!(InvalidPlan, "The program uses a buffer that has been freed."))
    }

    #[inline(always)]
    fn make(&mut self, action: Action, buffer: Buffer, made: Nanos) -> Result<()> {
        let last_use = made + action.time;
        let Buffer { id, tensor, device, bytes, within } = buffer;
        let graph = self.graph;
        let name = || graph.tensor_name(tensor);
        let is_vacant = self.buffers.get(id.index()).is_none_or(Option::is_none);
        require!(is_vacant, "The buffer for '{}' is still in use.", name());
        let mut size = Bytes::ZERO;
        if let Some(base) = within {
            self.views.set(base, self.views[base] + 1);
            let base = self.held(base)?;
            require!(
                (Some(base.tensor), base.device()) == (graph.base(tensor), device),
                "'{}' lies within a buffer that does not hold its base.",
                name()
            );
        } else if !self.cost_model.is_counted_apart(tensor) {
            size = self.cost_model.bytes(tensor);
        } else if self.home(tensor) != Some(device) {
            size = self.cost_model.copy_bytes(tensor);
        }
        if self.is_sharded {
            size = self.lay_out(action.layouts, buffer, size, made);
        }
        require!(bytes == size, "'{}' does not fill its buffer.", name());
        if let Some((lives, places)) = &mut self.lives {
            places.put(id, lives.len());
            lives.push(Life {
                buffer,
                steps: (self.step, graph.num_nodes()),
                times: (made, Nanos(LIMIT)),
            });
        }
        self.tallies[device].take(made, bytes);
        let (device, written) = (device.0 as u16, NEVER);
        self.buffers.put(
            id,
            Some(Held { tensor, device, is_unread_copy: false, bytes, written, last_use }),
        );
        self.within.set(id, within);
        Ok(())
    }

    #[inline(always)]
    fn free(&mut self, id: BufferId) -> Result<()> {
        let held = *self.held(id)?;
        let name = || self.graph.tensor_name(held.tensor);
        require!(self.views[id] == 0, "'{}' is freed while a view of it lives.", name());
        require!(!held.is_unread_copy, "'{}' is sent where no node needs it.", name());
        if let Some(base) = self.within[id] {
            self.views.set(base, self.views[base] - 1);
            let base = self.held(base)?;
            base.last_use = base.last_use.max(held.last_use);
        }
        self.buffers[id] = None;
        if self.is_sharded {
            self.free_parts(id, held);
        }
        self.tallies[held.device()].give_back(held.last_use, held.bytes);
        if let Some((lives, places)) = &mut self.lives {
            (lives[places[id]].steps.1, lives[places[id]].times.1) = (self.step, held.last_use);
        }
        Ok(())
    }

    /// The tensor that a buffer holds on `device` at `start`.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        id: BufferId,
        device: DeviceId,
        start: Nanos,
    ) -> Result<TensorId> {
        let Self { graph, cluster, .. } = *self;
        let held = self.held(id)?;
        held.is_unread_copy = false;
        let (name, reader) = (|| graph.tensor_name(held.tensor), &cluster.devices[device]);
        require!(
            held.device() == device,
            "'{}' is read on {reader}, but is on {}.",
            name(),
            cluster.devices[held.device()]
        );
        let written = held.written().ok_or_else(|| {
            error!(InvalidPlan, "'{}' is read on {reader}, which it never reached.", name())
        })?;
        require!(written <= start, "'{}' is read at {start}, but is ready at {written}.", name());
        Ok(held.tensor)
    }

    fn arrive(&mut self, action: Action) -> Result<()> {
        for &id in action.writes {
            let (tensor, device) = (self.held(id)?.tensor, self.held(id)?.device());
            // Every rank of a sharded plan is called with the inputs.
            let is_given = self.is_sharded && self.graph.is_input(tensor);
            let group = self.groups.led_by(device).filter(|_| !is_given);
            self.require_made(
                tensor,
                id,
                group.map_or(&Layout::Replicate, |own| own.held(tensor)),
            )?;
            require!(
                is_given
                    || (self.graph.producer(tensor).is_none() && self.home(tensor) == Some(device)),
                "'{}' is not an input that arrives on {}.",
                self.graph.tensor_name(tensor),
                self.cluster.devices[device]
            );
        }
        Ok(())
    }

    #[inline(always)]
    fn compute(
        &mut self,
        action: Action,
        start: Nanos,
        node: NodeId,
        device: DeviceId,
    ) -> Result<()> {
        let Self { graph, cluster, plan, .. } = *self;
        let (name, finish) = (|| graph.node_name(node), start + action.time);
        require!(
            plan.mapping.order.get(self.step) == Some(&node)
                && plan.mapping.assignment[node] == device,
            "'{}' does not run where the plan says, or in its turn.",
            name()
        );
        self.look_ahead();
        self.step += 1;
        self.check_operands(action, start, node, device)?;
        self.check_results(action, node, device)?;

        for &rank in self.groups.ranks(&device) {
            let (place, can_run) = (&cluster.devices[rank], self.cost_model.can_run(node, rank));
            require!(can_run, "'{}' is on {place}, for which it has no cost.", name());
        }
        let time = match self.groups.sharded_at(device) {
            Some(group) => self.compute_sharded(action.reads, action.writes, node, group)?,
            None => self.cost_model.time(node, device)?,
        };
        require!(action.time == time, "'{}' does not last the {time} that it takes.", name());
        self.take_turn(action, start, node, device)?;
        self.finishes[node] = finish;
        self.totals[device].busy += self.cost_model.load(node, device, time);
        if self.holds.is_empty() { Ok(()) } else { self.hold(action.takes, start..finish, node) }
    }

    /// A plan's order jumps about in the graph's tables.
    #[inline(always)]
    fn look_ahead(&self) {
        let Some(coming) = self.plan.mapping.order[self.step..].first_chunk() else { return };
        self.graph.look_ahead(coming);
        self.finishes.prefetch(coming[4]);
        self.plan.mapping.assignment.prefetch(coming[4]);
        prefetch(self.cost_model.uniform_times().unwrap_or_default(), coming[4].index());
    }

    #[inline(always)]
    fn check_operands(
        &mut self,
        action: Action,
        start: Nanos,
        node: NodeId,
        device: DeviceId,
    ) -> Result<()> {
        let graph = self.graph;
        let name = || graph.node_name(node);
        self.found.clear();
        for &buffer in action.reads {
            let tensor = self.read(buffer, device, start)?;
            self.found.push(tensor);
        }
        let is_many = self.found.len() > 8;
        if is_many {
            self.found.sort_unstable();
        }
        // A constant or a shape needs no buffer, but it must have been worked out.
        let computes = !graph.is_folded(node) && !self.cost_model.is_skipped(node);
        let is_data =
            |tensor| computes && !graph.is_static(tensor) && !self.cost_model.is_unmade(tensor);
        for &tensor in graph.operands(node).iter().filter(|&&tensor| is_data(tensor)) {
            let is_read = match is_many {
                true => self.found.binary_search(&tensor).is_ok(),
                // Stopping early would take a branch that cannot be predicted.
                false => self.found.iter().filter(|&&found| found == tensor).count() > 0,
            };
            require!(is_read, "'{}' does not get '{}'.", name(), graph.tensor_name(tensor));
        }
        let others = graph.operands(node).iter().filter(|&&tensor| !is_data(tensor));
        let makers = others.filter_map(|&tensor| graph.producer(tensor));
        for before in makers.chain(graph.ordered_after(node).iter().copied()) {
            let ready = self.finishes[before];
            require!(start >= ready, "'{}' starts at {start}, but is ready at {ready}.", name());
        }
        Ok(())
    }

    #[inline(always)]
    fn check_results(&mut self, action: Action, node: NodeId, device: DeviceId) -> Result<()> {
        let graph = self.graph;
        self.found.clear();
        for &id in action.writes {
            let held = *self.held(id)?;
            self.found.extend((held.device() == device).then_some(held.tensor));
        }
        let results = graph.results(node).iter().filter(|&&tensor| !graph.is_static(tensor));
        require!(
            self.found.len() == action.writes.len() && self.found.iter().eq(results),
            "'{}' does not write just its results, on its own device.",
            graph.node_name(node)
        );
        Ok(())
    }

    #[inline(always)]
    fn send(&mut self, action: Action, transfer: Transfer) -> Result<()> {
        let Self { graph, cluster, .. } = *self;
        let Transfer { tensor, source, destination, start_ns, time_ns } = transfer;
        let (name, to) = (|| graph.tensor_name(tensor), &cluster.devices[destination]);
        let (&[from], &[into]) = (action.reads, action.writes) else {
            return Err(error!(InvalidPlan, "A send of '{}' needs two buffers.", name()));
        };
        let is_there = self.read(from, source, start_ns)? == tensor;
        let copy = self.held(into)?;
        require!(
            is_there && (copy.tensor, copy.device()) == (tensor, destination),
            "'{}' is sent to {to}, but not between buffers for it.",
            name()
        );
        require!(copy.written().is_none(), "'{}' is sent to {to}, which has it.", name());
        copy.is_unread_copy = true;
        let hop = |a, b| {
            let link = cluster.links[cluster.link(a, b)];
            transfer_time(graph.transfer_cost(tensor), self.cost_model.bytes(tensor), link)
        };
        let (senders, receivers) = (self.groups.ranks(&source), self.groups.ranks(&destination));
        let mut time = hop(source, destination)?;
        if self.is_sharded {
            self.require_serves(tensor, self.layout(from), &Layout::Replicate)?;
            self.require_made(tensor, into, &Layout::Replicate)?;
            time =
                cluster.handover_time(senders, receivers, |a, b| hop(a, b).unwrap_or(Nanos::MAX));
        }
        let is_slowed = self.runtime.has_ports() && time_ns > time;
        require!(
            time_ns == time || is_slowed,
            "Sending '{}' to {to} takes {time}, not {time_ns}.",
            name()
        );

        self.sent.0 += receivers.len() as u128 * u128::from(graph.known_bytes(tensor));
        self.sent.1 += graph.transfer_cost(tensor).map_or(0, u128::from);
        self.sent.2 += 1;
        // A device sends to all at once, unless each copy holds it up.
        let along =
            self.sending.filter(|sent| sent.0 == tensor && !self.runtime.keeps_program_order());
        let slowest = along.map_or(Nanos::ZERO, |sent| sent.1);
        self.sending = Some((tensor, slowest.max(time)));
        self.totals[source].moving += time.saturating_sub(slowest);
        self.totals[destination].moving += time;
        if self.runtime.has_ports() {
            self.pass_ports(transfer, time);
        }
        if self.runtime.is_dataflow() { Ok(()) } else { self.carry(transfer) }
    }
}
