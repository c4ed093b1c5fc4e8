//! An estimate of a workload's memory, block by block, and the placements that it suggests.
//!
//! One block runs at a time, so more devices add room and not speed. The estimate needs no graph,
//! which makes it cheap to ask about other batches and lengths. The simulation decides what really fits.

use std::cmp::Reverse;
use std::mem::take;

use itertools::Itertools;

use super::MemoryUse;
use crate::model::{Cluster, DeviceId, PerDevice};
use crate::search::MAX_UTILIZATION;
use crate::units::Bytes;

/// If there are no more placements than this, all are suggested.
const FEW_PLACEMENTS: f64 = 20_000.0;

/// In bytes, by block. `kv_cache` and `activations` have a row for each part of the workload.
#[derive(Clone)]
pub struct BlockMemory {
    pub weights: Vec<u64>,
    pub kv_cache: Vec<Vec<u64>>,
    pub activations: Vec<Vec<u64>>,
    /// Those that the blocks may run on.
    pub devices: Vec<DeviceId>,
    pub offload: Option<Offload>,
}

/// Where weights that do not fit may be kept. Their blocks then run beside the first.
#[derive(Clone)]
pub struct Offload {
    pub host: DeviceId,
    /// By block, the room that its weights need on the card while they are used.
    pub staging: Vec<u64>,
}

/// Why the blocks do not fit.
pub struct Shortfall {
    /// The last device to be filled, and what it would need to hold all the blocks that are left.
    pub device: DeviceId,
    pub needs: MemoryUse,
    /// The device with the most room, and how many more like it would do, if any number would.
    pub roomiest: DeviceId,
    pub more_devices: Option<usize>,
}

fn bandwidth(cluster: &Cluster, device: DeviceId) -> u64 {
    let roofline = cluster.devices[device].roofline.as_ref();
    roofline.map_or(0.0, |own| own.bytes_per_second * own.efficiency.bandwidth.unwrap_or(1.0))
        as u64
}

fn rooms(cluster: &Cluster, line: &[DeviceId]) -> Vec<Bytes> {
    line.iter().map(|&id| cluster.devices[id].capacity.unwrap_or(Bytes::MAX)).collect()
}

impl BlockMemory {
    /// The devices, fastest first. A decode step streams the weights, so the fastest has the most
    /// bandwidth.
    fn line(&self, cluster: &Cluster) -> Vec<DeviceId> {
        self.devices.iter().copied().sorted_by_key(|&id| Reverse(bandwidth(cluster, id))).collect()
    }

    /// The memory on the GPUs, once `count` blocks after the first have their weights on the host.
    /// It keeps its `offload` only if there are any.
    pub(super) fn offloading(&self, count: usize) -> Self {
        let mut own = Self { offload: self.offload.clone().filter(|_| count > 0), ..self.clone() };
        let Some(Offload { staging, .. }) = &own.offload else { return own };
        for block in 1..=count {
            own.weights[block] = 0;
            for row in &mut own.kv_cache {
                row[0] = row[0].saturating_add(take(&mut row[block]));
            }
            for row in &mut own.activations {
                row[0] = row[0].max(take(&mut row[block]).saturating_add(staging[block]));
            }
        }
        own
    }

    /// How many blocks must be offloaded for all to fit, if any number will do.
    pub fn fewest_offloaded(&self, cluster: &Cluster) -> Option<usize> {
        let room = self.offload.as_ref().map(|own| rooms(cluster, &[own.host])[0]);
        let on_host = |count: usize| self.of(1..count + 1).weights;
        let counts = (1..self.weights.len()).take_while(|&count| Some(on_host(count)) <= room);
        [0].into_iter().chain(counts).find(|&count| self.offloading(count).fits(cluster))
    }

    /// Whether each block has room on its device, with so many `offloaded`.
    pub fn holds(&self, cluster: &Cluster, devices: &[DeviceId], offloaded: usize) -> bool {
        self.offloading(offloaded).has_room(cluster, devices)
    }

    fn has_room(&self, cluster: &Cluster, devices: &[DeviceId]) -> bool {
        let need = |id| self.of(devices.iter().positions(move |&own| own == id)).peak();
        self.devices.iter().zip(rooms(cluster, &self.devices)).all(|(&id, room)| need(id) <= room)
    }

    /// What one device needs for these blocks.
    pub fn of(&self, blocks: impl Iterator<Item = usize> + Clone) -> MemoryUse {
        let sum = |row: &Vec<u64>| blocks.clone().map(|at| row[at]).fold(0, u64::saturating_add);
        let most = |row: &Vec<u64>| blocks.clone().map(|at| row[at]).max().unwrap_or(0);
        let rows = self.kv_cache.iter().zip(&self.activations);
        let peak = rows.map(|(cache, own)| sum(cache).saturating_add(most(own))).max().unwrap_or(0);
        let kv_cache = self.kv_cache.iter().map(sum).max().unwrap_or(0);
        let [weights, kv_cache, activations] =
            [sum(&self.weights), kv_cache, peak - kv_cache].map(Bytes);
        MemoryUse { weights, kv_cache, activations, ..MemoryUse::default() }
    }

    /// Each room takes as many blocks as it can hold. Returns the room of each block that has one.
    fn fill(&self, rooms: impl IntoIterator<Item = Bytes>) -> Vec<usize> {
        let mut places = Vec::new();
        for (at, room) in rooms.into_iter().enumerate() {
            let (start, ends) =
                (places.len(), (places.len() + 1..=self.weights.len()).collect_vec());
            let count = ends.partition_point(|&end| self.of(start..end).peak() <= room);
            places.resize(start + count, at);
        }
        places
    }

    fn filled(&self, rooms: impl IntoIterator<Item = Bytes>) -> Option<Vec<usize>> {
        Some(self.fill(rooms)).filter(|places| places.len() == self.weights.len())
    }

    /// Fills the fewest devices of the line, and levels the equal ones that the blocks end on.
    fn levelled(&self, cluster: &Cluster, line: &[DeviceId]) -> Option<Vec<DeviceId>> {
        let rooms = rooms(cluster, line);
        let mut best = self.filled(rooms.iter().copied())?;
        let last_speed = bandwidth(cluster, line[*best.last()?]);
        let is_last = |at: usize| bandwidth(cluster, line[at]) == last_speed;
        let within = |share: f64, count: usize| {
            let room = |at: usize| {
                if is_last(at) { Bytes((rooms[at].as_f64() * share) as u64) } else { rooms[at] }
            };
            self.filled((0..count).map(room))
        };
        // Add a device to get below the utilization limit only if it is as fast as those in use.
        let as_fast = (0..line.len()).rfind(|&at| is_last(at))? + 1;
        let count = within(MAX_UTILIZATION, as_fast).as_ref().unwrap_or(&best).last()? + 1;
        let (mut too_little, mut enough) = (0.0_f64, 1.0);
        for _ in 0..12 {
            let share = too_little.midpoint(enough);
            match within(share, count) {
                Some(places) => (best, enough) = (places, share),
                None => too_little = share,
            }
        }
        Some(best.into_iter().map(|at| line[at]).collect())
    }

    /// The devices fastest first, and then with their kinds in other orders. Offloaded blocks run
    /// on the card of the lowest number, so the first block must be there.
    fn lines(&self, cluster: &Cluster) -> Vec<Vec<DeviceId>> {
        if self.offload.is_some() {
            return vec![self.devices.clone()];
        }
        let kind = |&id: &DeviceId| (bandwidth(cluster, id), cluster.devices[id].capacity);
        let line = self.line(cluster);
        let kinds = line.chunk_by(|a, b| kind(a) == kind(b)).collect_vec();
        let count = kinds.len();
        kinds.into_iter().permutations(count).take(24).map(|kinds| kinds.concat()).collect()
    }

    /// Every placement that fits, if there are few enough to list.
    fn all(&self, cluster: &Cluster) -> impl Iterator<Item = Vec<DeviceId>> {
        let (line, blocks) = (self.line(cluster), self.weights.len());
        let is_few = (line.len() as f64).powi(blocks as i32) <= FEW_PLACEMENTS;
        let all = (is_few && self.offload.is_none()).then(|| vec![line; blocks]);
        let all = all.into_iter().flat_map(|choices| choices.into_iter().multi_cartesian_product());
        all.filter(|devices| self.has_room(cluster, devices))
    }

    /// Placements that should fit, the most promising first, given each block's `times`.
    pub(super) fn placements(
        &self,
        cluster: &Cluster,
        times: &[PerDevice<f64>],
    ) -> impl Iterator<Item = Vec<DeviceId>> {
        let promise = |devices: &Vec<DeviceId>| {
            let busy: f64 = times.iter().zip(devices).map(|(own, &device)| own[device]).sum();
            (devices.iter().dedup().count(), busy as u64)
        };
        let fills =
            self.lines(cluster).into_iter().filter_map(|line| self.levelled(cluster, &line));
        fills.chain(self.all(cluster).sorted_by_cached_key(promise)).unique()
    }

    /// Whether any placement should fit.
    fn fits(&self, cluster: &Cluster) -> bool {
        self.lines(cluster).iter().any(|line| self.filled(rooms(cluster, line)).is_some())
            || self.all(cluster).next().is_some()
    }

    /// Whether the devices together have room for all, as sharding needs at least.
    pub fn fits_in_total(&self, cluster: &Cluster) -> bool {
        let room =
            rooms(cluster, &self.devices).into_iter().fold(Bytes::ZERO, Bytes::saturating_add);
        self.of(0..self.weights.len()).peak() <= room
    }

    pub fn shortfall(&self, cluster: &Cluster) -> Shortfall {
        let (line, blocks) = (self.line(cluster), self.weights.len());
        let (rooms, last) = (rooms(cluster, &line), line.len() - 1);
        let placed = self.fill(rooms[..last].iter().copied()).len();
        let roomiest = rooms.iter().position_min_by_key(|&&room| Reverse(room)).unwrap_or(0);
        let more = self.filled(rooms.iter().copied().chain(vec![rooms[roomiest]; blocks]));
        Shortfall {
            device: line[last],
            needs: self.of(placed..blocks),
            roomiest: line[roomiest],
            more_devices: more.map(|places| places[blocks - 1].saturating_sub(last).max(1)),
        }
    }
}
