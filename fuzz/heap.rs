#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| tracer_heap::fuzzing::walkers(input));
