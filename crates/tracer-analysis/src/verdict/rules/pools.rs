//! Rules for pools: blocks that are never released, and released blocks that are never reused.

use rustc_hash::FxHashSet;
use tracer_format::ids::StackId;

use super::{SIGNIFICANT_BYTES, blocks, trend::Trend};
use crate::{
    verdict::{
        conclusion::{Conclusion, Diagnosis},
        evidence::{PoolEvidence, ProcessEvidence, ThreadExit},
    },
    view::total,
};

/// No block is this large, and every address is.
const MIN_ADDRESS: u64 = 1 << 40;
/// Ranks a wrong `--pool` above every real finding. It is the largest integer that a reader of JSON
/// holds exactly.
const MISCONFIGURED_BYTES: u64 = u64::MAX >> 11;
/// A pool's headers and unused chunks may take as much again as its blocks.
const MAX_REFILL_FACTOR: u64 = 2;
/// Less than this in the caches of exited threads is not worth a finding.
const MIN_STRANDED: u64 = 64 << 10;
/// Threads that run side by side leave one cache each, which is bounded. A leak takes this many
/// threads that each started after the last had exited, and each left the pool larger.
const MIN_GENERATIONS: usize = 3;
/// The whole pool must grow by this share of its cache's rise. Otherwise the blocks that were
/// handed out are only coming back.
const POOL_GROWTH_DIVISOR: u64 = 2;

/// The stacks of the heap blocks that traced pools allocated for themselves, which the rules for those
/// pools cover. A pool that allocated far more than it holds is judged as a part of the heap.
pub fn explained_refills(pools: &[PoolEvidence]) -> FxHashSet<StackId> {
    let explained = pools.iter().filter(|pool| {
        let max = pool.size.saturating_mul(MAX_REFILL_FACTOR).saturating_add(SIGNIFICANT_BYTES);
        pool.refill_bytes <= max
    });
    explained.flat_map(|pool| &pool.refill_stacks).copied().collect()
}

pub fn conclude(process: &ProcessEvidence, pool: &PoolEvidence) -> Vec<Conclusion> {
    let allocated = pool.allocated;
    if allocated.bytes / allocated.blocks.max(1) >= MIN_ADDRESS || allocated.bytes == u64::MAX {
        let diagnosis = Diagnosis::PoolSizesAreAddresses { pool: pool.name.to_owned() };
        return vec![Conclusion::new(diagnosis, MISCONFIGURED_BYTES)];
    }
    let mut found = blocks::conclude(process, &pool.blocks, &pool.blocks.rows);
    for conclusion in &mut found {
        conclusion.pool_saw_no_release = pool.saw_no_release;
    }
    found.extend(stranded(pool).or_else(|| growing_cache(pool)));
    found
}

fn stranded(pool: &PoolEvidence) -> Option<Conclusion> {
    let accumulates = || match &pool.exits {
        Some(exits) => grows_with_each_generation(exits),
        None => Trend::of(&pool.cache_history).and_then(|it| it.growing(&pool.stranded)).is_some(),
    };
    if total(&pool.stranded).bytes < MIN_STRANDED || !accumulates() {
        return None;
    }
    Conclusion::blaming(Diagnosis::Stranded, pool.stranded.clone())
}

/// The last generation must be in the later half of the exits, or the cache has stopped growing.
fn grows_with_each_generation(exits: &[ThreadExit]) -> bool {
    let (mut generations, mut last_index, mut last_exit, mut last_bytes) = (0, 0, 0, 0);
    for (index, thread) in exits.iter().enumerate() {
        if thread.started >= last_exit && thread.cached_bytes > last_bytes && thread.left_blocks {
            generations += 1;
            (last_index, last_exit, last_bytes) = (index, thread.exited, thread.cached_bytes);
        }
    }
    generations >= MIN_GENERATIONS && last_index >= exits.len() / 2
}

/// A thread that only releases blocks and keeps running wastes as much as threads that exit.
fn growing_cache(pool: &PoolEvidence) -> Option<Conclusion> {
    let growth = Trend::of(&pool.cache_history)?.growing(&pool.cached)?;
    let min_growth = SIGNIFICANT_BYTES.max(growth.rise / POOL_GROWTH_DIVISOR);
    if pool.size.saturating_sub(pool.size_halfway) < min_growth {
        return None;
    }
    Conclusion::blaming(Diagnosis::PoolCacheGrowing, growth.rows)
}
