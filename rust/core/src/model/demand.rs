//! What each of a list of items (tasks, or clusters of them) asks of the device that takes it.

use super::{DeviceId, PerDevice};
use crate::constraints::{SetId, Sets};
use crate::tables::{Column, Key, Table};
use crate::unify::Lattice;
use crate::units::{Bytes, Nanos};

#[derive(Clone)]
pub struct Demand<K> {
    /// Equally fast devices share a class, and so a column of `time`.
    pub class_of: PerDevice<usize>,
    pub classes: usize,
    pub count: usize,
    pub time: Vec<Nanos>,
    /// Resident bytes that no other item shares.
    pub bytes: Column<K, Bytes>,
    pub allowed: Column<K, SetId>,
    pub sets: Sets,
}

impl<K: Key> Demand<K> {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn items(&self) -> impl DoubleEndedIterator<Item = K> + Clone + use<K> {
        (0..self.count).map(K::from_index)
    }

    /// The item's time in each class.
    pub fn times(&self, item: K) -> &[Nanos] {
        &self.time[item.at() * self.classes..][..self.classes]
    }

    pub fn time(&self, item: K, device: DeviceId) -> Nanos {
        self.time[item.at() * self.classes + self.class_of[device]]
    }

    pub fn allows(&self, item: K, device: DeviceId) -> bool {
        self.sets.contains(self.allowed[item], device)
    }

    /// `preferred`, or else the first device that the item may use.
    pub fn nearest(&self, item: K, preferred: DeviceId) -> DeviceId {
        self.sets.nearest(self.allowed[item], preferred)
    }

    pub fn devices(&self, item: K) -> impl Iterator<Item = DeviceId> {
        self.sets.get(self.allowed[item]).ones().map(DeviceId::new)
    }

    /// The item's time on the fastest device that it may use.
    pub fn least_time(&self, item: K) -> Nanos {
        if self.allowed[item] == SetId::ALL {
            return self.times(item).iter().copied().min().unwrap_or_default();
        }
        self.devices(item).map(|device| self.time(item, device)).min().unwrap_or_default()
    }

    /// Makes the device so many times as fast, in a class of its own. Returns that.
    pub fn speed_up(&mut self, device: DeviceId, times: u64) -> usize {
        let class = std::mem::replace(&mut self.class_of[device], self.classes);
        let rows = self.time.chunks(self.classes);
        self.time = rows
            .flat_map(|row| row.iter().copied().chain([Nanos(row[class].0.div_ceil(times))]))
            .collect();
        self.classes += 1;
        self.classes - 1
    }

    /// The demand of `count` clusters, or the item that leaves its cluster with no device.
    pub fn contract<C: Key>(&self, cluster_of: &Table<K, C>, count: usize) -> Result<Demand<C>, K> {
        let mut merged = Demand {
            class_of: self.class_of.clone(),
            classes: self.classes,
            count,
            time: vec![Nanos::ZERO; count * self.classes],
            bytes: Column::default(),
            allowed: Column::default(),
            sets: self.sets.clone(),
        };
        for (item, &cluster) in cluster_of.entries() {
            let sums = &mut merged.time[cluster.at() * self.classes..];
            sums.iter_mut().zip(self.times(item)).for_each(|(sum, &time)| *sum += time);
            if !self.bytes[item].is_zero() {
                merged.bytes[cluster] += self.bytes[item];
            }
            if self.allowed[item] != SetId::ALL {
                let allowed = merged.sets.merge(merged.allowed[cluster], self.allowed[item]);
                merged.allowed[cluster] = allowed.ok_or(item)?;
            }
        }
        Ok(merged)
    }
}
