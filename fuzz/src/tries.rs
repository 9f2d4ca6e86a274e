//! A short, seeded form of the search, for every run of the tests.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{TARGETS, Target};

/// An endless run of damaged copies of `seeds`, the same on every call.
fn damaged(seeds: &[Vec<u8>]) -> impl Iterator<Item = Vec<u8>> {
    const PIECES: [&[u8]; 8] =
        [b"\0", b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01", b"18446744073709551615", b" ", b"\n", b"/", b"?", b"#"];
    let mut random = StdRng::seed_from_u64(11);
    seeds.iter().cycle().map(move |seed| {
        let mut input = seed.clone();
        for _ in 0..random.random_range(1..=3) {
            let start = random.random_range(0..=input.len());
            let end = input.len().min(start + random.random_range(0..3usize).pow(3));
            let piece = match random.random_range(0..4) {
                0 => Vec::new(),
                1 => input[start..end].iter().map(|byte| byte ^ 1 << random.random_range(0..8)).collect(),
                2 => input[start..end].repeat(2),
                _ => PIECES[random.random_range(0..PIECES.len())].into(),
            };
            input.splice(start..end, piece);
        }
        input
    })
}

#[test]
fn each_parser_takes_its_seeds_and_survives_damage_to_them() {
    const TRIES: usize = 1000;
    for Target { name, check, seeds } in TARGETS {
        let seeds = seeds();
        seeds.iter().for_each(|seed| assert!(check(seed).is_some(), "{name} refuses {}", seed.escape_ascii()));
        let survives = |input: &Vec<u8>| {
            std::panic::catch_unwind(|| check(input)).unwrap_or_else(|_| panic!("{name}: {}", input.escape_ascii()))
        };
        let taken = damaged(&seeds).take(TRIES).filter_map(|input| survives(&input)).count();
        assert!((1..TRIES).contains(&taken), "{name} took {taken} of {TRIES} damaged inputs");
    }
}
