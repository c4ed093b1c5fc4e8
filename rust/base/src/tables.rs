//! Typed 32-bit ids and the flat tables they index. A table takes only its own kind of id.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use derive_more::{Deref, DerefMut, Into, IntoIterator};

/// How many scattered loads to start before using the first, so that their misses overlap.
pub const BLOCK: usize = 128;

/// Brings these values into the cache. No branch waits for one, so their misses overlap.
#[inline]
pub fn warm<T>(values: impl Iterator<Item = T>) {
    values.for_each(|value| _ = std::hint::black_box(value));
}

/// Asks for an item to be brought into the cache, and goes on without waiting for it.
#[inline(always)]
pub fn prefetch<T>(items: &[T], at: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing, so any address will do.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(items.as_ptr().wrapping_add(at).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (items, at);
}

/// Whatever can index a table.
pub trait Key: Copy + Default + PartialEq {
    fn from_index(index: usize) -> Self;
    fn at(self) -> usize;
}

impl Key for usize {
    #[inline]
    fn from_index(index: usize) -> Self {
        index
    }

    #[inline]
    fn at(self) -> usize {
        self
    }
}

impl Key for u32 {
    #[inline]
    fn from_index(index: usize) -> Self {
        index as u32
    }

    #[inline]
    fn at(self) -> usize {
        self as usize
    }
}

/// The position of each item of a permutation.
pub fn inverse<K: Key>(permutation: &[K]) -> Table<K, u32> {
    let mut positions = Table::filled(permutation.len(), 0);
    permutation.iter().zip(0..).for_each(|(&item, at)| positions[item] = at);
    positions
}

/// A stable sort, by radix where there is enough to pay for its tables.
pub fn sort_by_key<T, K: radsort::Key + Ord>(items: &mut [T], key: impl FnMut(&T) -> K) {
    if items.len() < 512 { items.sort_by_key(key) } else { radsort::sort_by_key(items, key) }
}

/// The ids by ascending key. Ties keep their order.
pub fn sorted_by_key<K: Key>(
    ids: impl Iterator<Item = K> + Clone,
    key: impl Fn(K) -> u64,
) -> Vec<K> {
    fn sorted<K, Digits: radsort::Key + Ord>(keyed: impl Iterator<Item = (Digits, K)>) -> Vec<K> {
        let mut keyed = Vec::from_iter(keyed);
        sort_by_key(&mut keyed, |&(digits, _)| digits);
        keyed.into_iter().map(|(_, id)| id).collect()
    }
    // Keys seldom differ in more than 32 bits, and then there is half as much to move.
    let first = ids.clone().next().map_or(0, &key);
    let varying = ids.clone().fold(0, |bits, id| bits | (key(id) ^ first));
    let shift = varying.trailing_zeros().min(32);
    if varying >> shift <= u32::MAX.into() {
        sorted(ids.map(|id| ((key(id) >> shift) as u32, id)))
    } else {
        sorted(ids.map(|id| (key(id), id)))
    }
}

/// Declares an id type, with any further attributes.
#[macro_export]
macro_rules! id {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(derive_more::Display)]
        pub struct $name(pub u32);

        impl $name {
            #[inline]
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }

            /// The first `count` ids.
            pub fn range(
                count: usize,
            ) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator + Clone {
                (0..count as u32).map(Self)
            }
        }

        impl $crate::tables::Key for $name {
            #[inline]
            fn from_index(index: usize) -> Self {
                Self::new(index)
            }

            #[inline]
            fn at(self) -> usize {
                self.index()
            }
        }
    };
}
pub use id;

/// A value per id. It reads as a slice, but `[]` takes nothing other than a `K`.
///
/// ```compile_fail
/// # use tensorlogic_base::tables::{Table, id};
/// id!(NodeId);
/// id!(DeviceId);
/// let per_node: Table<NodeId, u8> = Table::filled(2, 0);
/// per_node[DeviceId(0)];
/// ```
#[derive(Debug, PartialEq, Eq, Deref, DerefMut, Into, IntoIterator)]
pub struct Table<K, T>(
    #[deref(forward)]
    #[deref_mut(forward)]
    #[into]
    #[into_iterator(ref)]
    Vec<T>,
    PhantomData<K>,
);

impl<K: Key, T> Table<K, T> {
    pub fn filled(len: usize, value: T) -> Self
    where
        T: Clone,
    {
        vec![value; len].into()
    }

    pub fn with_capacity(len: usize) -> Self {
        Vec::with_capacity(len).into()
    }

    /// Returns the new value's id.
    pub fn push(&mut self, value: T) -> K {
        self.0.push(value);
        K::from_index(self.0.len() - 1)
    }

    /// Sets the value of an id that has one, or of the next new id.
    pub fn put(&mut self, id: K, value: T) {
        match self.0.get_mut(id.at()) {
            Some(slot) => *slot = value,
            None => self.0.push(value),
        }
    }

    pub fn ids(
        &self,
    ) -> impl DoubleEndedIterator<Item = K> + ExactSizeIterator + Clone + use<K, T> {
        (0..self.0.len()).map(K::from_index)
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = (K, &T)> + Clone {
        self.ids().zip(&self.0)
    }

    pub fn map<U>(&self, convert: impl FnMut(&T) -> U) -> Table<K, U> {
        self.0.iter().map(convert).collect()
    }

    /// See [`prefetch`]. The id need not have a value yet.
    pub fn prefetch(&self, id: K) {
        prefetch(&self.0, id.at());
    }

    pub fn as_slice(&self) -> &[T] {
        &self.0
    }
}

impl<K, T> Default for Table<K, T> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<K, T: Clone> Clone for Table<K, T> {
    fn clone(&self) -> Self {
        self.0.clone().into()
    }

    fn clone_from(&mut self, source: &Self) {
        self.0.clone_from(&source.0);
    }
}

impl<K, T> From<Vec<T>> for Table<K, T> {
    fn from(values: Vec<T>) -> Self {
        Self(values, PhantomData)
    }
}

impl<K, T> FromIterator<T> for Table<K, T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Vec::from_iter(values).into()
    }
}

impl<K, T> Extend<T> for Table<K, T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        self.0.extend(values);
    }
}

impl<K: Key, T> Index<K> for Table<K, T> {
    type Output = T;
    fn index(&self, id: K) -> &T {
        &self.0[id.at()]
    }
}

impl<K: Key, T> IndexMut<K> for Table<K, T> {
    fn index_mut(&mut self, id: K) -> &mut T {
        &mut self.0[id.at()]
    }
}

/// A list per key, all in one allocation (compressed sparse rows).
#[derive(Clone, Debug)]
pub struct Lists<K, T> {
    offsets: Vec<u32>,
    items: Vec<T>,
    key: PhantomData<K>,
}

impl<K, T> Default for Lists<K, T> {
    fn default() -> Self {
        Self { offsets: vec![0], items: Vec::new(), key: PhantomData }
    }
}

impl<K: Key, T: Copy + Default> Lists<K, T> {
    /// Groups `(key, item)` pairs by key with a stable counting sort.
    pub fn group(keys: usize, pairs: impl Iterator<Item = (K, T)> + Clone) -> Self {
        // Counts sit two places to the right, so filling the lists leaves the offsets in place.
        let mut offsets = vec![0u32; keys + 2];
        pairs.clone().for_each(|(key, _)| offsets[key.at() + 2] += 1);
        let mut total = 0;
        for offset in &mut offsets {
            total += *offset;
            *offset = total;
        }
        let mut items = vec![T::default(); total as usize];
        pairs.for_each(|(key, item)| {
            let next = &mut offsets[key.at() + 1];
            items[*next as usize] = item;
            *next += 1;
        });
        offsets.pop();
        Self { offsets, items, key: PhantomData }
    }

    /// For each of the first `keys` items, the keys of the lists that hold it, ascending.
    pub fn transpose(&self, keys: usize) -> Lists<T, K>
    where
        T: Key,
    {
        let own = (0..self.len()).map(K::from_index);
        let pairs = own.flat_map(|key| self[key].iter().map(move |&item| (item, key)));
        Lists::group(keys, pairs)
    }

    /// Calls `visit` with every item, and the label of its list.
    ///
    /// On short lists of varying length, a nested loop spends most of its time on mispredicted
    /// exits. So the lists' starts are marked a block at a time, and one flat loop counts the marks.
    pub fn each_labelled<L: Copy>(&self, labels: &Table<K, L>, mut visit: impl FnMut(T, L)) {
        const BLOCK: usize = 1024;
        let mut starts = Vec::new();
        for (first, labels) in (0..).step_by(BLOCK).zip(labels.chunks(BLOCK)) {
            let offsets = &self.offsets[first..=first + labels.len()];
            let items = &self.items[offsets[0] as usize..offsets[labels.len()] as usize];
            starts.clear();
            starts.resize(items.len() + 1, 0u16);
            for (list, offset) in offsets.iter().enumerate() {
                starts[(offset - offsets[0]) as usize] = list as u16;
            }
            let mut list = 0;
            for (&item, &start) in items.iter().zip(&starts) {
                list = list.max(start);
                visit(item, labels[list as usize]);
            }
        }
    }

    /// How often each of the first `keys` items occurs.
    pub fn occurrences(&self, keys: usize) -> Table<T, u32>
    where
        T: Key,
    {
        let mut counts = Table::filled(keys, 0);
        self.items.iter().for_each(|&item| counts[item] += 1);
        counts
    }

    /// Replaces each item by its entry in `names`.
    pub fn rename(&mut self, names: &Table<T, T>)
    where
        T: Key,
    {
        self.items.iter_mut().for_each(|item| *item = names[*item]);
    }

    /// Brings a list into the cache. Unlike reading it, this takes no branch that waits for it.
    pub fn warm(&self, key: K) {
        std::hint::black_box(self.items.get(self.offsets[key.at()] as usize).copied());
    }

    /// The first of two steps that bring a list into the cache. See [`prefetch`].
    pub fn prefetch_span(&self, key: K) {
        prefetch(&self.offsets, key.at());
    }

    pub fn prefetch_items(&self, key: K) {
        prefetch(&self.items, self.offsets[key.at()] as usize);
    }

    /// Adds the other's lists after its own.
    pub fn append(&mut self, other: &Self) {
        let first = self.items.len() as u32;
        self.offsets.extend(other.offsets[1..].iter().map(|offset| first + offset));
        self.items.extend_from_slice(&other.items);
    }

    /// Puts the last list first.
    pub fn reverse(&mut self) {
        let total = self.items.len() as u32;
        self.items.reverse();
        self.offsets.reverse();
        self.offsets.iter_mut().for_each(|offset| *offset = total - *offset);
    }

    /// One list per item, holding just that item.
    pub fn singletons(items: Vec<T>) -> Self {
        Self { offsets: (0..=items.len() as u32).collect(), items, key: PhantomData }
    }
}

impl<K: Key, T> Lists<K, T> {
    pub fn with_capacity(lists: usize, items: usize) -> Self {
        let mut offsets = Vec::with_capacity(lists + 1);
        offsets.push(0);
        Self { offsets, items: Vec::with_capacity(items), key: PhantomData }
    }

    pub fn map<U>(&self, convert: impl FnMut(&T) -> U) -> Lists<K, U> {
        let items = self.items.iter().map(convert).collect();
        Lists { offsets: self.offsets.clone(), items, key: PhantomData }
    }

    /// The same lists, indexed by plain position.
    pub fn by_position(self) -> Lists<u32, T> {
        Lists { offsets: self.offsets, items: self.items, key: PhantomData }
    }

    #[inline]
    pub fn push(&mut self, list: impl IntoIterator<Item = T>) {
        // On a short list this is quicker than `extend`.
        list.into_iter().for_each(|item| self.items.push(item));
        self.offsets.push(self.items.len() as u32);
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The items of all lists, end to end.
    pub fn items(&self) -> &[T] {
        &self.items
    }

    pub fn items_mut(&mut self) -> &mut [T] {
        &mut self.items
    }

    /// Where a list lies within [`Self::items`].
    pub fn span(&self, key: K) -> std::ops::Range<usize> {
        let key = key.at();
        self.offsets[key] as usize..self.offsets[key + 1] as usize
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &[T]> + ExactSizeIterator + Clone {
        self.offsets.windows(2).map(|ends| &self.items[ends[0] as usize..ends[1] as usize])
    }
}

impl<T, K: Key> Index<K> for Lists<K, T> {
    type Output = [T];
    fn index(&self, key: K) -> &[T] {
        &self.items[self.span(key)]
    }
}

/// Lists by plain position take either width of it.
impl<T> Index<usize> for Lists<u32, T> {
    type Output = [T];
    fn index(&self, position: usize) -> &[T] {
        &self[position as u32]
    }
}

/// A list per key that takes no memory past the last list that has items.
#[derive(Clone, Debug)]
pub struct SparseLists<K, T>(Lists<K, T>);

impl<K, T> Default for SparseLists<K, T> {
    fn default() -> Self {
        Self(Lists::default())
    }
}

impl<K: Key, T: Copy + Default> SparseLists<K, T> {
    /// As [`Lists::group`].
    pub fn group(pairs: impl Iterator<Item = (K, T)> + Clone) -> Self {
        let keys = pairs.clone().map(|(key, _)| key.at() + 1).max().unwrap_or(0);
        Self(Lists::group(keys, pairs))
    }

    pub fn items(&self) -> &[T] {
        self.0.items()
    }
}

impl<T, K: Key> Index<K> for SparseLists<K, T> {
    type Output = [T];
    fn index(&self, key: K) -> &[T] {
        if key.at() < self.0.len() { &self.0[key] } else { &[] }
    }
}

/// A value per id that takes no memory past the last id whose value is not the default.
#[derive(Clone, Debug, Default)]
pub struct Column<K, T> {
    values: Vec<T>,
    default: T,
    key: PhantomData<K>,
}

impl<K: Key, T: Clone + PartialEq> Column<K, T> {
    pub fn new(values: Vec<T>, default: T) -> Self {
        Self { values, default, key: PhantomData }
    }

    #[inline]
    pub fn set(&mut self, id: K, value: T) {
        let index = id.at();
        if index < self.values.len() {
            self.values[index] = value;
        } else if value != self.default {
            self.values.resize(index, self.default.clone());
            self.values.push(value);
        }
    }

    /// The values up to the last that was set.
    pub fn stored(&self) -> &[T] {
        &self.values
    }

    /// Whether every id has the default value.
    pub fn is_blank(&self) -> bool {
        self.values.is_empty()
    }
}

impl<T, K: Key> Index<K> for Column<K, T> {
    type Output = T;
    fn index(&self, id: K) -> &T {
        self.values.get(id.at()).unwrap_or(&self.default)
    }
}

impl<T: Clone, K: Key> IndexMut<K> for Column<K, T> {
    fn index_mut(&mut self, id: K) -> &mut T {
        if id.at() >= self.values.len() {
            self.values.resize(id.at() + 1, self.default.clone());
        }
        &mut self.values[id.at()]
    }
}

impl<K: Key, T: Clone + Default + PartialEq> FromIterator<T> for Column<K, T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut column = Self::default();
        values.into_iter().enumerate().for_each(|(at, value)| column.set(K::from_index(at), value));
        column
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_sorted_stably_whichever_bits_their_keys_differ_in() {
        for (shift, modulus) in [(0, 7), (0, 1 << 40), (20, 1 << 30), (45, 1 << 19), (63, 2)] {
            let key = |id: u32| (u64::from(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 7) % modulus;
            let key = |id| key(id) << shift | u64::from(shift > 0);
            let mut expected = Vec::from_iter(0..3000u32);
            expected.sort_by_key(|&id| key(id));
            assert_eq!(sorted_by_key(0..3000u32, key), expected);
        }
    }
}
