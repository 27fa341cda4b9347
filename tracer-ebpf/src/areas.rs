//! Looks addresses up in the kernel's maple tree of a process's memory areas.

use crate::{kernel::read, maps::config};

/// Every node but the root has at least four children, so no tree of areas is this deep.
const MAX_DEPTH: usize = 12;
const MAX_PIVOTS: u32 = 15;
/// The low byte of a pointer to a node holds the node's `enum maple_type`, and flags.
const NODE_BITS: u64 = 0xff;
const LEAF: u64 = 1;
const BRANCH_WITH_GAPS: u64 = 3;

/// The area, or the gap between areas, that an address lies in.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The address of the `vm_area_struct`, or zero for a gap.
    pub area: u64,
    /// The last address of the area or the gap.
    pub last: u64,
}

/// The answer is sure only while the caller holds the process's `mmap_lock`.
#[inline(always)]
pub fn find(memory: u64, address: u64) -> Extent {
    let mut last = u64::MAX;
    Extent { area: descend(memory, address, &mut last), last }
}

/// A node's pivots are the last addresses of its slots. The final slot ends where the node does.
#[inline(never)]
fn descend(memory: u64, address: u64, last: &mut u64) -> u64 {
    let mut entry: u64 = read(memory, config!(offsets.mm_areas));
    for _ in 0..MAX_DEPTH {
        let (node, kind) = (entry & !NODE_BITS, entry >> 3 & 15);
        let pivots = config!(offsets.node_pivots);
        let slots = match kind {
            BRANCH_WITH_GAPS => config!(offsets.gap_node_slots),
            _ => config!(offsets.node_slots),
        };
        let mut offset = 0;
        while offset < MAX_PIVOTS * 8 && pivots + offset < slots {
            let pivot: u64 = read(node, pivots + offset);
            if pivot >= address {
                *last = pivot;
            }
            if pivot >= address || pivot == 0 {
                break;
            }
            offset += 8;
        }
        entry = read(node, slots + offset);
        if kind == LEAF {
            return entry;
        }
    }
    0
}

/// The lowest mapped address from `address` on.
#[inline(always)]
pub fn first_mapped(memory: u64, address: u64) -> u64 {
    let Extent { area, last } = find(memory, address);
    if area != 0 { address } else { last.wrapping_add(1) }
}
