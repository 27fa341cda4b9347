//! The live sampled blocks of a process that is sampled, so that only their frees are recorded.
//!
//! The set may say yes for a block that it does not hold, since the tracer ignores the free of a block
//! that it does not know. That keeps it small however many samples there are.

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::process;

const BUCKET_BITS: u32 = 14;
/// Set in a bucket's count once an address has found no room. Every free in it is recorded from then.
const OVERFLOWED: u8 = 0x80;

/// Relaxed ordering is enough, because the allocator orders all operations on one address.
struct Set {
    /// How many addresses each bucket holds. Most frees read only this, which stays in the CPU cache.
    counts: [AtomicU8; 1 << BUCKET_BITS],
    buckets: [[AtomicU64; 4]; 1 << BUCKET_BITS],
}

static SET: AtomicU64 = AtomicU64::new(0);

pub fn create() -> Option<()> {
    let bytes = size_of::<Set>() as u64;
    let address = process::map_private(bytes, bytes)?;
    // It is touched now, so that it does not look like growth of the program later.
    // SAFETY: the mapping is new and has this size.
    unsafe { (address as *mut u8).write_bytes(0, core::hint::black_box(bytes as usize)) };
    SET.store(address, Relaxed);
    Some(())
}

#[inline(always)]
fn bucket_of(address: u64) -> (&'static AtomicU8, &'static [AtomicU64; 4]) {
    // SAFETY: a process that is sampled has created the set, and never unmaps it.
    let set = unsafe { &*(SET.load(Relaxed) as *const Set) };
    let index = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_BITS)) as usize;
    (&set.counts[index], &set.buckets[index])
}

fn replace(bucket: &[AtomicU64; 4], old: u64, new: u64) -> bool {
    let takes = |entry: &AtomicU64| entry.compare_exchange(old, new, Relaxed, Relaxed).is_ok();
    bucket.iter().any(|entry| entry.load(Relaxed) == old && takes(entry))
}

pub fn insert(address: u64) {
    let (count, bucket) = bucket_of(address);
    match replace(bucket, 0, address) {
        true => count.fetch_add(1, Relaxed),
        false => count.fetch_or(OVERFLOWED, Relaxed),
    };
}

/// Removes an address, and returns whether it may have been in the set.
#[inline(always)]
pub fn remove(address: u64) -> bool {
    let (count, bucket) = bucket_of(address);
    match count.load(Relaxed) {
        0 => false,
        _ if replace(bucket, address, 0) => count.fetch_sub(1, Relaxed) != 0,
        held => held & OVERFLOWED != 0,
    }
}
