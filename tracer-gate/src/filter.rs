//! The addresses of the sampled blocks that are live.
//!
//! A cell tests only the bit of the address's granule, which lies beside those of its neighbours in
//! the heap and so is in the cache. The exact set behind it spares other blocks with that bit a trap.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracer_common::gate::{Bucket, GRANULE_SHIFT, Memory, TIERS, buckets_in, region_of};

// The allocator orders all that is done to one address, and nothing else needs an order.

/// Above its bits, a region counts its addresses.
const ONE: u64 = 1 << 32;
/// Two addresses have had one bit, so no bit is cleared until the region is empty.
const SHARED: u64 = 1 << 63;

fn bit_of(address: u64) -> u64 {
    1 << ((address >> GRANULE_SHIFT) % 32)
}

fn mark(memory: &Memory, address: u64) {
    let bit = bit_of(address);
    let marked = |old: u64| Some(old.wrapping_add(ONE) | if old & bit == 0 { bit } else { SHARED });
    let _ = memory.regions[region_of(address)].fetch_update(Relaxed, Relaxed, marked);
}

fn unmark(memory: &Memory, address: u64) {
    let unmarked = |old: u64| match (old & !SHARED) / ONE {
        // A tracer that attaches may have emptied the filter meanwhile.
        0 | 1 => Some(0),
        _ if old & SHARED != 0 => Some(old - ONE),
        _ => Some((old - ONE) & !bit_of(address)),
    };
    let _ = memory.regions[region_of(address)].fetch_update(Relaxed, Relaxed, unmarked);
}

fn is_marked(memory: &Memory, address: u64) -> bool {
    memory.regions[region_of(address)].load(Relaxed) & bit_of(address) != 0
}

/// The bucket of an address in each tier, with the number of tiers up to that one.
#[inline(always)]
fn buckets(memory: &Memory, address: u64) -> impl Iterator<Item = (u64, &Bucket)> {
    let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (0..TIERS).map_while(move |tier| {
        // Those that overflow one bucket must not meet again in the next tier.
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

/// Returns whether there was room.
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

/// Returns whether the address was there.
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

    fn passes_cell(memory: &Memory, address: u64) -> bool {
        !is_marked(memory, address)
    }

    #[test]
    fn million_addresses_are_all_found_and_let_nine_in_ten_others_pass_the_cell() {
        let (memory, mut random) = (fresh_memory(), Random::new(1));
        let mut address = || 0x7f00_0000_0000 + ((random.draw() % (1 << 36)) & !31);
        let sampled: Vec<_> = (0..1_000_000).map(|_| address()).collect();
        let refused = sampled.iter().filter(|&&it| !insert(&memory, it)).count();
        assert!(refused < 10, "{refused}");
        let others: Vec<_> = (0..100_000).map(|_| address() + 16).collect();
        assert!(others.iter().filter(|&&it| passes_cell(&memory, it)).count() > 90_000);
        assert!(!others.iter().any(|&it| remove(&memory, it)));
        assert_eq!(sampled.iter().filter(|&&it| !remove(&memory, it)).count(), refused);
        assert!(sampled.iter().all(|&it| passes_cell(&memory, it)));
    }

    #[test]
    fn addresses_with_one_bit_are_all_kept_and_a_neighbour_is_not_held_up() {
        let memory = fresh_memory();
        let aliases = || (1..=300).map(|it| it << 32);
        assert!(aliases().all(|it| insert(&memory, it)));
        assert!(aliases().all(|it| !passes_cell(&memory, it) && remove(&memory, it)));
        assert!(insert(&memory, 64) && insert(&memory, 96) && remove(&memory, 96));
        assert_eq!([0, 32, 64, 96].map(|it| passes_cell(&memory, it)), [true, true, false, true]);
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
                        assert!(own().all(|it| !passes_cell(memory, it) && remove(memory, it)));
                    }
                });
            }
        });
        assert!((0..5000).all(|it| passes_cell(memory, it * 64)));
    }
}
