//! A hash table of live blocks, keyed by address.
//!
//! An exact trace spends most of its time here, waiting for memory. With `IndexMap` a free took four
//! dependent cache misses, and a `HashMap` needs up to 168 bytes a block while it grows. This table
//! keeps each block in its slot, whose place is known in advance, so it can be prefetched.

use rustc_hash::FxHashMap;
use tracer_linux::arch::prefetch;

/// Each range of `1 << RANGE_BITS` addresses has a shard of its own. A program works in few ranges
/// at a time, so their shards stay in the CPU's cache.
const RANGE_BITS: u32 = 18;
const MIN_SLOTS: usize = 2;
/// A table with no more blocks than this stays in the CPU's cache.
const ALWAYS_CACHED: usize = 4096;
/// The address of an empty slot. No allocator returns it.
const EMPTY: u64 = 0;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Slot<T> {
    address: u64,
    value: T,
}

/// Uses linear probing. Between a half and three quarters of its slots are in use while it grows.
#[derive(Default)]
struct Shard<T> {
    slots: Vec<Slot<T>>,
    len: usize,
}

/// Each shard grows by itself, so the table is never held twice.
#[derive(Default)]
pub struct BlockTable<T> {
    shards: FxHashMap<u64, Shard<T>>,
    len: usize,
    /// Empty shards are kept for reuse, until there are this many shards.
    sweep_at: usize,
}

/// A large shard grows in smaller steps, since most of the table's memory is in those.
fn slots_for(len: usize) -> usize {
    if len < 512 { 2 * len } else { len * 8 / 5 }
}

impl<T: Copy + Default> Shard<T> {
    /// The slot at which the search for an address begins.
    #[inline]
    fn start(&self, address: u64) -> usize {
        // Addresses come at regular distances, which one multiplication would turn into clusters.
        let hash = (address as u32).wrapping_mul(0x9e37_79b9);
        let hash = (hash ^ hash >> 15).wrapping_mul(0x85eb_ca6b);
        ((u64::from(hash) * self.slots.len() as u64) >> 32) as usize
    }

    #[inline]
    fn next(&self, index: usize) -> usize {
        if index + 1 == self.slots.len() { 0 } else { index + 1 }
    }

    /// The slot that holds the address, or else the empty slot where it belongs.
    #[inline]
    fn search(&self, address: u64) -> Option<Result<usize, usize>> {
        let mut index = self.start(address);
        loop {
            match self.slots.get(index)?.address {
                EMPTY => return Some(Err(index)),
                found if found == address => return Some(Ok(index)),
                _ => index = self.next(index),
            }
        }
    }

    #[cold]
    fn resize(&mut self, slots: usize) {
        let old = std::mem::replace(&mut self.slots, vec![Slot::default(); slots.max(MIN_SLOTS)]);
        for slot in old.into_iter().filter(|slot| slot.address != EMPTY) {
            if let Some(Err(index)) = self.search(slot.address) {
                self.slots[index] = slot;
            }
        }
    }

    /// Empties a slot, and moves up the later entries whose search would otherwise end there.
    #[inline]
    fn vacate(&mut self, mut gap: usize) {
        let count = self.slots.len();
        let distance = |from: usize, to: usize| to + if from <= to { 0 } else { count } - from;
        let mut index = self.next(gap);
        while self.slots[index].address != EMPTY {
            if distance(self.start(self.slots[index].address), index) >= distance(gap, index) {
                self.slots[gap] = self.slots[index];
                gap = index;
            }
            index = self.next(index);
        }
        self.slots[gap].address = EMPTY;
        self.len -= 1;
    }
}

impl<T: Copy + Default> BlockTable<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Starts to bring the slot of an address, and those that follow it, into the CPU's cache.
    #[inline]
    pub fn prefetch(&self, address: u64) {
        if self.len > ALWAYS_CACHED
            && let Some(shard) = self.shards.get(&(address >> RANGE_BITS))
        {
            let slot = shard.slots.as_ptr().wrapping_add(shard.start(address));
            [slot, slot.wrapping_add(1), slot.wrapping_add(2)].into_iter().for_each(prefetch);
        }
    }

    pub fn get(&self, address: u64) -> Option<&T> {
        let shard = self.shards.get(&(address >> RANGE_BITS))?;
        Some(&shard.slots[shard.search(address)?.ok()?].value)
    }

    /// Returns the value that the address had. A null address is not stored, and gives `value` back.
    #[inline]
    pub fn insert(&mut self, address: u64, value: T) -> Option<T> {
        if self.shards.len() >= self.sweep_at {
            self.shards.retain(|_, shard| shard.len > 0);
            self.sweep_at = 2 * self.shards.len() + 1024;
        }
        let shard = self.shards.entry(address >> RANGE_BITS).or_default();
        if (shard.len + 1) * 4 > shard.slots.len() * 3 {
            shard.resize(slots_for(shard.len + 1));
        }
        match shard.search(address).filter(|_| address != EMPTY) {
            Some(Ok(index)) => Some(std::mem::replace(&mut shard.slots[index].value, value)),
            Some(Err(index)) => {
                shard.slots[index] = Slot { address, value };
                shard.len += 1;
                self.len += 1;
                None
            }
            None => Some(value),
        }
    }

    #[inline]
    pub fn remove(&mut self, address: u64) -> Option<T> {
        let shard = self.shards.get_mut(&(address >> RANGE_BITS))?;
        let index = shard.search(address)?.ok()?;
        let value = shard.slots[index].value;
        shard.vacate(index);
        self.len -= 1;
        Some(value)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> + Clone {
        let slots = self.shards.values().flat_map(|shard| &shard.slots);
        slots.filter(|slot| slot.address != EMPTY).map(|slot| (slot.address, &slot.value))
    }

    /// Keeps the entries for which `keep` returns true, and gives back the memory of the others.
    pub fn retain(&mut self, mut keep: impl FnMut(u64, &mut T) -> bool) {
        self.shards.retain(|_, shard| {
            shard.slots.retain_mut(|it| it.address != EMPTY && keep(it.address, &mut it.value));
            shard.len = shard.slots.len();
            shard.resize(slots_for(shard.len));
            shard.len > 0
        });
        self.len = self.shards.values().map(|shard| shard.len).sum();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use tracer_common::sampler::Random;

    use super::*;

    #[test]
    fn table_agrees_with_an_ordered_map() {
        let (mut table, mut map) = (BlockTable::default(), BTreeMap::new());
        let mut random = Random::new(1);
        for step in 0..200_000u64 {
            let address =
                16 + random.draw() % (1 + step / 20) * [16, 4096, 1 << 20][step as usize % 3];
            match random.draw() % 20_000 {
                0 => {
                    table.retain(|_, value: &mut u64| !value.is_multiple_of(3));
                    map.retain(|_, value: &mut u64| !value.is_multiple_of(3));
                }
                1..9000 => assert_eq!(table.remove(address), map.remove(&address)),
                _ => assert_eq!(table.insert(address, step), map.insert(address, step)),
            }
            assert_eq!(table.get(address), map.get(&address));
        }
        assert_eq!(table.len(), map.len());
        assert_eq!(BTreeMap::from_iter(table.iter().map(|(at, &value)| (at, value))), map);
    }

    #[test]
    fn null_address_is_never_stored() {
        let mut table = BlockTable::default();
        assert_eq!((table.insert(0, 7), table.remove(0), table.len()), (Some(7), None, 0));
    }
}
