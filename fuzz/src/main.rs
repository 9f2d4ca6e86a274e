//! Hands libFuzzer the target that `WEIR_FUZZ_TARGET` names, after writing its seeds into `WEIR_FUZZ_CORPUS`.
#![no_main]

use std::sync::LazyLock;

use weir_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("WEIR_FUZZ_TARGET").expect("WEIR_FUZZ_TARGET, which `make fuzz` sets");
    TARGETS.iter().find(|target| target.name == name).expect("the name of a target")
});

fn write_seeds() {
    let Ok(corpus) = std::env::var("WEIR_FUZZ_CORPUS") else { return };
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).expect("a corpus folder");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.check)(input);
});
