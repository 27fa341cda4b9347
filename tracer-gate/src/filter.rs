//! The set of live sampled blocks, which decides whether a free is reported.
//!
//! The set has two levels. A trampoline tests only the bit for the address's granule. That bit is
//! stored next to the bits of neighbouring heap addresses, so it is usually in the CPU cache. If
//! the bit is set, the slow path consults an exact hash set, so that an unsampled block that shares
//! the bit does not trap into the kernel.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracer_common::gate::{Bucket, GRANULE_SHIFT, Memory, TIERS, buckets_in, region_of};

// Relaxed ordering suffices: the allocator already orders all operations on one address, and
// operations on different addresses need no order.

/// The high half of a region's word counts the region's sampled addresses, in this unit.
const COUNT_UNIT: u64 = 1 << 32;
/// Set once two addresses have shared a granule bit. No bit is then cleared until the region is
/// empty.
const SHARED: u64 = 1 << 63;

fn bit_of(address: u64) -> u64 {
    1 << ((address >> GRANULE_SHIFT) % 32)
}

fn mark(memory: &Memory, address: u64) {
    let bit = bit_of(address);
    let marked =
        |old: u64| Some(old.wrapping_add(COUNT_UNIT) | if old & bit == 0 { bit } else { SHARED });
    let _ = memory.regions[region_of(address)].fetch_update(Relaxed, Relaxed, marked);
}

fn unmark(memory: &Memory, address: u64) {
    let unmarked = |old: u64| match (old & !SHARED) / COUNT_UNIT {
        // A tracer that attaches may have emptied the filter meanwhile.
        0 | 1 => Some(0),
        _ if old & SHARED != 0 => Some(old - COUNT_UNIT),
        _ => Some((old - COUNT_UNIT) & !bit_of(address)),
    };
    let _ = memory.regions[region_of(address)].fetch_update(Relaxed, Relaxed, unmarked);
}

fn is_marked(memory: &Memory, address: u64) -> bool {
    memory.regions[region_of(address)].load(Relaxed) & bit_of(address) != 0
}

/// Yields the address's bucket in each tier, together with the number of tiers up to and including
/// that tier.
#[inline(always)]
fn buckets(memory: &Memory, address: u64) -> impl Iterator<Item = (u64, &Bucket)> {
    let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (0..TIERS).map_while(move |tier| {
        // Each tier has its own hash, so that addresses that overflow one bucket do not collide
        // again.
        let hash =
            (mixed.wrapping_mul(1 + 0x94d0_49bb_1331_11ea_u64.wrapping_mul(tier)) >> 40) as usize;
        let (start, end) = (buckets_in(tier), buckets_in(tier + 1));
        Some((tier + 1, memory.buckets.get(start + (hash & (end - start - 1)))?))
    })
}

#[inline(always)]
fn replace(bucket: &Bucket, old: u64, new: u64) -> bool {
    let taken = |it: &AtomicU64| it.compare_exchange(old, new, Relaxed, Relaxed).is_ok();
    bucket.iter().any(|it| it.load(Relaxed) == old && taken(it))
}

/// Adds an address. Returns false if there was no room for it.
pub fn insert(memory: &Memory, address: u64) -> bool {
    mark(memory, address);
    for (tiers, bucket) in buckets(memory, address) {
        if memory.control.tiers.load(Relaxed) < tiers {
            memory.control.tiers.fetch_max(tiers, Relaxed);
        }
        if replace(bucket, 0, address) {
            return true;
        }
    }
    unmark(memory, address);
    false
}

/// Removes an address. Returns whether it was in the set.
pub fn remove(memory: &Memory, address: u64) -> bool {
    let used = memory.control.tiers.load(Relaxed) as usize;
    let found = is_marked(memory, address)
        && buckets(memory, address).take(used).any(|(_, bucket)| replace(bucket, address, 0));
    if found {
        unmark(memory, address);
    }
    found
}

#[cfg(test)]
mod tests {
    use tracer_common::sampler::Random;

    use super::*;
    use crate::fresh_memory;

    fn takes_fast_path(memory: &Memory, address: u64) -> bool {
        !is_marked(memory, address)
    }

    #[test]
    fn million_addresses_are_all_found_and_nine_in_ten_others_take_the_fast_path() {
        let (memory, mut random) = (fresh_memory(), Random::new(1));
        let mut address = || 0x7f00_0000_0000 + ((random.draw() % (1 << 36)) & !31);
        let sampled: Vec<_> = (0..1_000_000).map(|_| address()).collect();
        let refused = sampled.iter().filter(|&&it| !insert(&memory, it)).count();
        assert!(refused < 10, "{refused}");
        let others: Vec<_> = (0..100_000).map(|_| address() + 16).collect();
        assert!(others.iter().filter(|&&it| takes_fast_path(&memory, it)).count() > 90_000);
        assert!(!others.iter().any(|&it| remove(&memory, it)));
        assert_eq!(sampled.iter().filter(|&&it| !remove(&memory, it)).count(), refused);
        assert!(sampled.iter().all(|&it| takes_fast_path(&memory, it)));
    }

    #[test]
    fn addresses_that_share_a_bit_are_all_kept_and_neighbours_take_the_fast_path() {
        let memory = fresh_memory();
        let aliases = || (1..=300).map(|it| it << 32);
        assert!(aliases().all(|it| insert(&memory, it)));
        assert!(aliases().all(|it| !takes_fast_path(&memory, it) && remove(&memory, it)));
        assert!(insert(&memory, 64) && insert(&memory, 96) && remove(&memory, 96));
        assert_eq!(
            [0, 32, 64, 96].map(|it| takes_fast_path(&memory, it)),
            [true, true, false, true]
        );
    }

    #[test]
    fn threads_that_share_regions_lose_no_address() {
        let memory = &*fresh_memory();
        std::thread::scope(|scope| {
            for thread in 1..=4 {
                scope.spawn(move || {
                    let own = || (0..5000).map(|it| it * 64 + thread * 8);
                    for _ in 0..20 {
                        assert!(own().all(|it| insert(memory, it)));
                        assert!(own().all(|it| !takes_fast_path(memory, it) && remove(memory, it)));
                    }
                });
            }
        });
        assert!((0..5000).all(|it| takes_fast_path(memory, it * 64)));
    }
}
