#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| senic_fuzz::endpoint(input));
