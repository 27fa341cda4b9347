//! Lockdown cannot be lifted. Tests run in the order of their names, so this module comes last.

use std::fs;

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
#[ignore = "it locks the kernel down, so it runs only in a QEMU guest"]
fn confidentiality_mode_is_named_and_the_gate_still_attaches() {
    assert!(is_emulated(), "run this only in a guest");
    output(&mut command("mount -t securityfs none /sys/kernel/security"));
    fs::write("/sys/kernel/security/lockdown", "confidentiality").unwrap();
    let doctor = TestDir::new().tracer("doctor").output().unwrap();
    assert!(text(&doctor.stdout).contains("lockdown=integrity"), "{doctor:?}");

    let mut target = Running::ready("attached leaks_on_cue");
    let attached = attach("--sample all", target.pid());
    target.step();
    assert_eq!(attached.stop(Signal::SIGINT).view("live").of("leaks"), (7, 1400));
}
