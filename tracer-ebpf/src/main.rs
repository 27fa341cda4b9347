//! The eBPF programs. `cargo xtask build-ebpf` builds them into the object that `tracer` embeds.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "the BPF target has atomic adds only as intrinsics")]

mod address_space;
mod arch;
mod areas;
mod code_mappings;
mod command;
mod heap;
mod kernel;
mod lifecycle;
mod maps;
mod pool;
mod probe;
mod profile;
mod python;
mod ring;
mod seccomp;
mod stack;
mod threads;

/// The kernel offers its memory-reading helpers only to programs with a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Never reached: the verifier would refuse a program that could get here.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
