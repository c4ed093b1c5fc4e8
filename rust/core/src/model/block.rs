//! A stretch of a program, in columns: the lists of all its actions lie end to end.
//!
//! Nearly every action of a large program is a plain node or a plain send. Those are stored small,
//! and [`Block::try_for_each`] gives each kind its own copy of the visitor, in which the compiler
//! knows which lists are empty. So one simulator and one checker serve all actions, and a plain one
//! pays nothing for stages, groups or the host.

use std::convert::Infallible;
use std::ops::Range;

use super::{Action, Buffer, BufferId, DeviceId, Resource, Work};
use crate::graph::{Layout, NodeId, TensorId};
use crate::units::{Bytes, Nanos};

/// An [`Action`] that owns its lists, and is being written.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub work: Work,
    pub time: Nanos,
    pub issue: Nanos,
    pub resources: Vec<Resource>,
    pub after: Vec<NodeId>,
    pub makes: Vec<Buffer>,
    pub layouts: Vec<(BufferId, Layout)>,
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
    pub keeps: Vec<BufferId>,
    pub frees: Vec<BufferId>,
    pub takes: Vec<(DeviceId, Bytes)>,
    pub returns: Vec<(DeviceId, Bytes)>,
}

/// How long the lists are that any node needs, and those that only some actions do.
type Common = [u32; 5];
type Rare = [u32; 5];

impl Draft {
    #[inline]
    fn lengths(&self) -> (Common, Rare) {
        let Self { makes, reads, writes, keeps, frees, .. } = self;
        let Self { resources, after, layouts, takes, returns, .. } = self;
        let common = [makes.len(), reads.len(), writes.len(), keeps.len(), frees.len()];
        let rare = [resources.len(), after.len(), layouts.len(), takes.len(), returns.len()];
        (common.map(|len| len as u32), rare.map(|len| len as u32))
    }

    #[inline(always)]
    fn plain(&self, work: Work, time: Nanos, part: &Range<Common>) -> Action<'_> {
        let span = |list: usize| part.start[list] as usize..part.end[list] as usize;
        Action {
            work,
            time,
            makes: &self.makes[span(0)],
            reads: &self.reads[span(1)],
            writes: &self.writes[span(2)],
            keeps: &self.keeps[span(3)],
            frees: &self.frees[span(4)],
            ..Action::default()
        }
    }

    fn full(&self, full: &Full) -> Action<'_> {
        let span = |list: usize| full.rare.start[list] as usize..full.rare.end[list] as usize;
        Action {
            issue: full.issue,
            resources: &self.resources[span(0)],
            after: &self.after[span(1)],
            layouts: &self.layouts[span(2)],
            takes: &self.takes[span(3)],
            returns: &self.returns[span(4)],
            ..self.plain(full.work, full.time, &full.common)
        }
    }
}

/// A send that waits only for its tensor, and occupies nothing.
#[derive(Clone, Copy)]
pub struct PlainSend {
    pub tensor: TensorId,
    pub source: DeviceId,
    pub destination: DeviceId,
    pub from: BufferId,
    pub into: BufferId,
    pub time: Nanos,
}

struct Full {
    work: Work,
    time: Nanos,
    issue: Nanos,
    common: Range<Common>,
    rare: Range<Rare>,
}

enum Entry {
    /// A node that waits only for its operands, and occupies only its device.
    Compute(NodeId, DeviceId, Nanos, Range<Common>),
    Send(PlainSend),
    /// A position in [`Block::full`].
    Full(usize),
}

#[derive(Default)]
pub struct Block {
    entries: Vec<Entry>,
    full: Vec<Full>,
    /// The latest action. Its lists begin with those of the actions before it.
    pub draft: Draft,
    ended: (Common, Rare),
    /// Each action's start, once the block has been simulated.
    pub starts: Vec<Nanos>,
}

impl Block {
    /// Enough to be worth passing to another thread, and few enough to stay in the cache.
    pub(super) fn is_full(&self) -> bool {
        self.entries.len() >= 2048
    }

    /// Starts afresh, but keeps the storage.
    pub(super) fn clear(&mut self) {
        let draft = &mut self.draft;
        for list in [&mut draft.reads, &mut draft.writes, &mut draft.keeps, &mut draft.frees] {
            list.clear();
        }
        draft.resources.clear();
        draft.after.clear();
        draft.makes.clear();
        draft.layouts.clear();
        draft.takes.clear();
        draft.returns.clear();
        self.entries.clear();
        self.full.clear();
        self.starts.clear();
        self.ended = Default::default();
    }

    #[inline]
    pub(super) fn begin(&mut self, work: Work, time: Nanos) {
        (self.draft.work, self.draft.time, self.draft.issue) = (work, time, Nanos::ZERO);
    }

    /// What the latest action frees.
    pub(super) fn frees(&self) -> &[BufferId] {
        &self.draft.frees[self.ended.0[4] as usize..]
    }

    #[inline]
    pub(super) fn end(&mut self) {
        let Draft { work, time, issue, .. } = self.draft;
        let before = std::mem::replace(&mut self.ended, self.draft.lengths());
        let (common, rare) = (before.0..self.ended.0, before.1..self.ended.1);
        // The first resource of a node is its device.
        let is_plain = rare.end[0] == rare.start[0] + 1 && rare.end[1..] == rare.start[1..];
        self.entries.push(match work {
            Work::Compute(node, device) if is_plain && issue.is_zero() => {
                Entry::Compute(node, device, time, common)
            }
            _ => {
                self.full.push(Full { work, time, issue, common, rare });
                Entry::Full(self.full.len() - 1)
            }
        });
    }

    #[inline]
    pub(super) fn push_send(&mut self, send: PlainSend) {
        self.entries.push(Entry::Send(send));
    }

    /// Calls `visit` with each action and its position, until it fails.
    #[inline(always)]
    pub fn try_for_each<E>(
        &self,
        mut visit: impl FnMut(Action, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        for (at, entry) in self.entries.iter().enumerate() {
            match *entry {
                Entry::Compute(node, device, time, ref lists) => {
                    let plain = self.draft.plain(Work::Compute(node, device), time, lists);
                    visit(Action { resources: &[Resource::Device(device)], ..plain }, at)?;
                }
                Entry::Send(PlainSend { tensor, source, destination, from, into, time }) => {
                    let work = Work::Send { tensor, source, destination };
                    let (reads, writes) = (&[from], &[into]);
                    visit(Action { work, time, reads, writes, ..Action::default() }, at)?;
                }
                Entry::Full(full) => visit(self.draft.full(&self.full[full]), at)?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub fn for_each(&self, mut visit: impl FnMut(Action, usize)) {
        let Ok(()) = self.try_for_each::<Infallible>(
            #[inline(always)]
            |action, at| {
                visit(action, at);
                Ok(())
            },
        );
    }

    /// Calls `prefetch` with buffers that are used a few actions after the one at this position.
    #[inline(always)]
    pub fn look_ahead(&self, at: usize, prefetch: impl Fn(BufferId)) {
        const AHEAD: usize = 16;
        if let Entry::Compute(.., lists) = &self.entries[at] {
            // A node keeps no more buffers than it reads.
            let first = if at == 0 { 0 } else { AHEAD };
            for read in first..AHEAD + (lists.end[1] - lists.start[1]) as usize {
                let ahead =
                    |list: &[BufferId], start: u32| list.get(start as usize + read).copied();
                ahead(&self.draft.reads, lists.start[1]).into_iter().for_each(&prefetch);
                ahead(&self.draft.keeps, lists.start[3]).into_iter().for_each(&prefetch);
            }
        }
    }
}

#[cfg(test)]
impl Draft {
    pub fn of(action: Action) -> Self {
        Self {
            work: action.work,
            time: action.time,
            issue: action.issue,
            resources: action.resources.into(),
            after: action.after.into(),
            makes: action.makes.into(),
            layouts: action.layouts.into(),
            reads: action.reads.into(),
            writes: action.writes.into(),
            keeps: action.keeps.into(),
            frees: action.frees.into(),
            takes: action.takes.into(),
            returns: action.returns.into(),
        }
    }

    /// A block of this action alone.
    pub fn starting_at(&self, start: Nanos) -> Block {
        let mut block = Block { draft: self.clone(), starts: vec![start], ..Block::default() };
        block.end();
        block
    }
}
