//! The probes on custom pools. Every call is reported, since a reuse that went unseen would leave
//! its block stranded.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use tracer_common::{
    event::{INSIDE, PoolBlock, flag, kind},
    pool::{MAX_POOLS, Operand, PoolCall, role},
    state::{Counter, Thread},
};

use crate::{
    arch::{RETURN_ADDRESS_SIZE, Registers},
    kernel::{now, read_user},
    maps::{POOL_SITES, count},
    probe::{block, count_trap, subject},
    ring::unpreempted,
    stack::{self, Start},
};

struct Report {
    kind: u16,
    pool: usize,
    address: u64,
    size: u64,
    start: Start,
}

#[uprobe]
pub fn pool_probe(context: ProbeContext) -> u32 {
    let Some((thread, cookie)) = subject(&context) else { return 0 };
    let Some(site) = POOL_SITES.get(cookie.pool_site()) else { return 0 };
    count_trap(thread, cookie);
    let (registers, pool) = (Registers::of(&context), site.pool as usize % MAX_POOLS);
    let (pointer, size) = (value(&site.pointer, registers), value(&site.size, registers));
    let (sp, fp, call) = (registers.sp(), registers.fp(), &mut thread.pool_calls[pool]);
    let (kind, start) = match site.role {
        role::ENTER | role::ENTER_AND_LEAVE if !encloses(call, sp + 1) => {
            let left_by_jump = (site.role == role::ENTER_AND_LEAVE).into();
            *call = PoolCall {
                sp,
                fp,
                return_address: read_user(sp),
                size,
                out: pointer,
                left_by_jump,
            };
            return 0;
        }
        role::TAIL if sp == call.sp => {
            call.left_by_jump = 1;
            return 0;
        }
        role::RETURN if sp == call.sp => {
            finish(thread, pool, pointer);
            return 0;
        }
        role::RELEASE => {
            (kind::GIVE, Start { ip: read_user(sp), sp: sp + RETURN_ADDRESS_SIZE, fp, tag: 0 })
        }
        role::MARK_TAKEN => (kind::TAKE, Start { ip: registers.ip(), sp, fp, tag: INSIDE }),
        role::MARK_RELEASED => (kind::GIVE, Start { ip: registers.ip(), sp, fp, tag: INSIDE }),
        _ => return 0,
    };
    report(thread, &Report { kind, pool, address: pointer, size, start });
    0
}

#[inline(always)]
fn value(operand: &Operand, registers: Registers) -> u64 {
    let base = operand.register.checked_sub(1).map_or(0, |index| registers.saved(index));
    let sum = base.wrapping_add(operand.constant);
    operand.mask & if operand.in_memory != 0 { read_user(sum) } else { sum }
}

/// A call that an exception has left stays pending, so its frame must still hold its return address.
#[inline(always)]
fn encloses(call: &PoolCall, sp: u64) -> bool {
    sp <= call.sp && read_user(call.sp) == call.return_address
}

/// One more than the number of a pool whose call the thread is in at `sp`, or zero. A tail call has
/// the same `sp`.
#[inline(never)]
pub fn enclosing(thread: &Thread, sp: u64) -> u16 {
    thread.pool_calls.iter().position(|call| encloses(call, sp)).map_or(0, |pool| pool as u16 + 1)
}

/// The allocator call inside a pool's has returned `address`. If the pool's function jumped to it,
/// that function's own return is never seen.
#[inline(always)]
pub fn allocated(thread: &mut Thread, address: u64) {
    let pool = usize::from(thread.call.backing).wrapping_sub(1) % MAX_POOLS;
    let call = &thread.pool_calls[pool];
    if call.sp == thread.call.sp || call.left_by_jump != 0 {
        finish(thread, pool, address);
    }
}

#[inline(always)]
fn finish(thread: &mut Thread, pool: usize, result: u64) {
    let PoolCall { sp, fp, return_address: ip, size, out, .. } = thread.pool_calls[pool];
    thread.pool_calls[pool].sp = 0;
    let address = if out != 0 { read_user(out) } else { result };
    let start = Start { ip, sp: sp + RETURN_ADDRESS_SIZE, fp, tag: 0 };
    report(thread, &Report { kind: kind::TAKE, pool, address, size, start });
}

#[inline(never)]
fn report(thread: &mut Thread, report: &Report) {
    if report.address == 0 {
        return;
    }
    let (begun, inside) = (now(), if report.start.tag == INSIDE { flag::INSIDE } else { 0 });
    let event = |flags| {
        let block = block(thread, report.kind, flags | inside, report.address);
        PoolBlock { block, size: report.size, pool: report.pool as u64 }
    };
    // Either kind ends a state of its block, so without it the blocks so far are written off.
    if !unpreempted(|| stack::emit_with(thread, &report.start, event)) {
        count(Counter::LostFrees);
    }
    thread.tally.copying += now() - begun;
}
