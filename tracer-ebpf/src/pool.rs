//! The probes on custom pools. Calls are never sampled, because a block whose reuse was missed
//! would look stranded.

use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use tracer_common::{
    event::{MID_FUNCTION, PoolBlock, flag, kind},
    pool::{MAX_POOLS, Operand, PoolCall, role},
    state::{Counter, Thread},
};

use crate::{
    arch::{Entered, Registers, is_call_under_way},
    kernel::{now, read_user},
    maps::{POOL_SITES, count},
    probe::{Probe, block_event, count_trap, current_probe},
    ring::without_preemption,
    stack::{self, StackStart},
};

struct Report {
    kind: u16,
    pool: usize,
    address: u64,
    size: u64,
    start: StackStart,
}

#[uprobe]
pub fn pool_probe(context: ProbeContext) -> u32 {
    let Some(Probe { thread, cookie }) = current_probe(&context) else { return 0 };
    let Some(site) = POOL_SITES.get(cookie.pool_site()) else { return 0 };
    count_trap(thread, cookie);
    let (registers, pool) = (Registers::of(&context), site.pool as usize % MAX_POOLS);
    let (pointer, size) = (value(&site.pointer, registers), value(&site.size, registers));
    let (sp, call) = (registers.sp(), &mut thread.pool_calls[pool]);
    let (kind, start) = match site.role {
        role::ENTER | role::ENTER_AND_LEAVE if sp == call.sp || !encloses(call, registers) => {
            let left_by_jump = (site.role == role::ENTER_AND_LEAVE).into();
            let Entered { sp, fp, return_address, .. } = registers.entered();
            *call = PoolCall { sp, fp, return_address, size, out: pointer, left_by_jump };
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
        role::RELEASE => (kind::GIVE, StackStart::caller_of(registers.entered())),
        role::MARK_TAKEN => (kind::TAKE, StackStart::at_probe(registers)),
        role::MARK_RELEASED => (kind::GIVE, StackStart::at_probe(registers)),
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

#[inline(always)]
fn entered(&PoolCall { sp, fp, return_address, .. }: &PoolCall) -> Entered {
    Entered { sp, fp, return_address, may_have_return_probe: false }
}

/// Whether the thread is inside the pending `call`. A call that was left by an exception stays pending.
#[inline(always)]
fn encloses(call: &PoolCall, now: Registers) -> bool {
    now.sp() <= call.sp && is_call_under_way(entered(call), now)
}

/// The number plus one of a pool whose function the thread is inside, or zero if there is none. A
/// tail call has the same stack pointer.
#[inline(never)]
pub fn enclosing(thread: &Thread, now: Registers) -> u16 {
    thread.pool_calls.iter().position(|call| encloses(call, now)).map_or(0, |pool| pool as u16 + 1)
}

/// Handles the return of an allocator call that was made inside a pool's function. If the pool's
/// function tail-called the allocator, its own return is never seen, so the pool call is completed
/// here.
#[inline(always)]
pub fn allocated(thread: &mut Thread, address: u64) {
    let pool = usize::from(thread.call.enclosing_pool).wrapping_sub(1) % MAX_POOLS;
    let call = &thread.pool_calls[pool];
    if call.sp == thread.call.sp || call.left_by_jump != 0 {
        finish(thread, pool, address);
    }
}

#[inline(always)]
fn finish(thread: &mut Thread, pool: usize, result: u64) {
    let call @ PoolCall { size, out, .. } = thread.pool_calls[pool];
    thread.pool_calls[pool].sp = 0;
    let address = if out != 0 { read_user(out) } else { result };
    let start = StackStart::caller_of(entered(&call));
    report(thread, &Report { kind: kind::TAKE, pool, address, size, start });
}

#[inline(never)]
fn report(thread: &mut Thread, report: &Report) {
    if report.address == 0 {
        return;
    }
    let (started, inside) =
        (now(), if report.start.tag == MID_FUNCTION { flag::MID_FUNCTION } else { 0 });
    let event = |flags| {
        let block = block_event(thread, report.kind, flags | inside, report.address);
        PoolBlock { block, size: report.size, pool: report.pool as u64 }
    };
    // Both `TAKE` and `GIVE` end a block's previous state. A lost event therefore counts as a lost
    // free, which makes the loader write off the blocks recorded so far.
    if !without_preemption(|| stack::emit_with(thread, &report.start, event)) {
        count(Counter::LostFrees);
    }
    thread.counters.copying += now() - started;
}
