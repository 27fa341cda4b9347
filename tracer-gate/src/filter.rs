//! The addresses of the sampled blocks that are live.
//!
//! A cell tests only the count of the address's region, which lies beside those of its neighbours in
//! the heap and so is in the cache. The exact set behind it spares the other blocks of a region a trap.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracer_common::gate::{Bucket, Memory, TIERS, buckets_in, region_of};

// The allocator orders all that is done to one address, and nothing else needs an order.

/// The bucket of an address in each tier, with the number of tiers up to that one.
#[inline(always)]
fn buckets(memory: &Memory, address: u64) -> impl Iterator<Item = (u64, &Bucket)> {
    let mixed = address.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = ((mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as usize;
    (0..TIERS).map_while(move |tier| {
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
    let region = &memory.regions[region_of(address)];
    if region.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1)).is_err() {
        return false;
    }
    for (tiers, bucket) in buckets(memory, address) {
        if memory.control.tiers.load(Relaxed) < tiers {
            memory.control.tiers.fetch_max(tiers, Relaxed);
        }
        if replace(bucket, 0, address) {
            return true;
        }
    }
    region.fetch_sub(1, Relaxed);
    false
}

/// Returns whether the address was there.
pub fn remove(memory: &Memory, address: u64) -> bool {
    let region = &memory.regions[region_of(address)];
    let used = memory.control.tiers.load(Relaxed) as usize;
    let found = region.load(Relaxed) != 0
        && buckets(memory, address).take(used).any(|(_, bucket)| replace(bucket, address, 0));
    if found {
        // A tracer that attaches may have emptied the filter meanwhile.
        let _ = region.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }
    found
}

#[cfg(test)]
mod tests {
    use tracer_common::sampler::Random;

    use super::*;
    use crate::fresh_memory;

    fn passes_cell(memory: &Memory, address: u64) -> bool {
        memory.regions[region_of(address)].load(Relaxed) == 0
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
    fn full_region_refuses_and_forgets_none() {
        let memory = fresh_memory();
        let aliases = || (1..=300).map(|it| it << 32);
        assert_eq!(aliases().filter(|&it| insert(&memory, it)).count(), 255);
        assert!(aliases().take(255).all(|it| !passes_cell(&memory, it) && remove(&memory, it)));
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
