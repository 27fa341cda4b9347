//! The live sampled blocks of a process that is sampled, so that only their frees are recorded.
//!
//! The set may say yes for a block that it does not hold, since the tracer ignores the free of a block
//! that it does not know. It never says no for one that was inserted.

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::sites::Sites;

/// The filter has a byte for each granule of addresses, and repeats every 32 MiB.
pub const GRANULE_BITS: u32 = 6;
pub const FILTER_BYTES: usize = 1 << 19;
pub const FILTER_OFFSET: u64 = core::mem::offset_of!(Set, filter) as u64;
/// A byte of the filter that has reached this stays there, and says yes for its whole granule.
const STUCK: u8 = u8::MAX;
const TIERS: u64 = 5;

/// How many buckets the first `tiers` tiers have.
const fn buckets_in(tiers: u64) -> usize {
    64 * (((1 << (2 * tiers)) - 1) / 3)
}

type Bucket = [AtomicU64; 8];

/// Relaxed ordering is enough, because the allocator orders all operations on one address.
#[repr(C, align(4096))]
pub struct Set {
    /// These are here because trampolines read them too.
    pub sites: Sites,
    /// How many addresses each granule has. Most frees read only this, in their trampoline. Neighbours
    /// in the heap are neighbours here, so the byte is usually in the CPU's cache.
    filter: [AtomicU8; FILTER_BYTES],
    /// A series of hash tables, each four times as large as the one before. A tier is touched only when
    /// the one before it overflows, so the set takes memory only as it fills.
    buckets: [Bucket; buckets_in(TIERS)],
    tiers_used: AtomicU64,
}

#[inline(always)]
fn replace(bucket: &Bucket, old: u64, new: u64) -> bool {
    let takes = |entry: &AtomicU64| entry.compare_exchange(old, new, Relaxed, Relaxed).is_ok();
    bucket.iter().any(|entry| entry.load(Relaxed) == old && takes(entry))
}

impl Set {
    #[inline(always)]
    fn count_of(&self, address: u64) -> &AtomicU8 {
        &self.filter[(address >> GRANULE_BITS) as usize % FILTER_BYTES]
    }

    /// The address's bucket in each tier.
    #[inline(always)]
    fn buckets_of(&self, address: u64) -> impl Iterator<Item = &Bucket> {
        let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (0..TIERS).map_while(move |tier| {
            // Each tier has its own hash, so that addresses that overflow one bucket do not meet again.
            let hash = mixed.wrapping_mul(1 + 0x94d0_49bb_1331_11ea_u64.wrapping_mul(tier)) >> 40;
            let (start, end) = (buckets_in(tier), buckets_in(tier + 1));
            self.buckets.get(start + (hash as usize & (end - start - 1)))
        })
    }

    pub fn insert(&self, address: u64) {
        let count = self.count_of(address);
        match self.buckets_of(address).position(|bucket| replace(bucket, 0, address)) {
            Some(tier) => {
                self.tiers_used.fetch_max(tier as u64 + 1, Relaxed);
                let _ = count.fetch_update(Relaxed, Relaxed, |held| held.checked_add(1));
            }
            None => count.store(STUCK, Relaxed),
        }
    }

    /// Removes an address, and returns whether it may have been in the set.
    #[inline(always)]
    pub fn remove(&self, address: u64) -> bool {
        let count = self.count_of(address);
        if count.load(Relaxed) == 0 {
            return false;
        }
        let mut used = self.buckets_of(address).take(self.tiers_used.load(Relaxed) as usize);
        if !used.any(|bucket| replace(bucket, address, 0)) {
            return count.load(Relaxed) == STUCK;
        }
        let lower = |held: u8| held.checked_sub(1).filter(|_| held != STUCK);
        let _ = count.fetch_update(Relaxed, Relaxed, lower);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn empty() -> Set {
        let (filter, tiers_used) = ([const { AtomicU8::new(0) }; _], AtomicU64::new(0));
        Set {
            sites: Sites::new(),
            filter,
            buckets: [const { [const { AtomicU64::new(0) }; _] }; _],
            tiers_used,
        }
    }

    #[test]
    fn set_is_exact_while_it_has_room() {
        static SET: Set = empty();
        let (set, addresses) = (&SET, (1..=50_000).map(|index| index * 48));
        addresses.clone().for_each(|address| set.insert(address));
        assert!(addresses.clone().all(|address| !set.remove(address + 16)));
        assert!(addresses.clone().all(|address| set.remove(address) && !set.remove(address)));
        assert!(set.filter.iter().all(|count| count.load(Relaxed) == 0));
    }

    #[test]
    fn set_misses_no_block_when_it_or_a_granule_is_overfull() {
        static SETS: [Set; 2] = [empty(), empty()];
        for (set, (count, distance)) in SETS.iter().zip([(400_000, 48), (1000, 1 << 25)]) {
            let mut addresses = (1..=count).map(|index| index * distance);
            addresses.clone().for_each(|address| set.insert(address));
            assert!(addresses.all(|address| set.remove(address)));
        }
    }
}
