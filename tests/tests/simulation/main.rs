//! Random graphs of streams under forks, restarts, crashes at commit points, swaps, replays,
//! slow readers and saved cursors, on the real store and the real runtime.
//!
//! When the dust settles, every stream, plugin state and reader must equal what `oracle`
//! computes from the final chains. `WEIR_SEEDS=7..8` replays one seed.

mod logic;
mod oracle;
mod reader;
mod source;
mod world;

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicU64, Ordering};

#[test]
fn random_graphs_equal_a_clean_run_over_the_final_chains() {
    let seeds = std::env::var("WEIR_SEEDS").unwrap_or("0..500".into());
    let (first, end) = seeds.split_once("..").expect("WEIR_SEEDS is like 0..500");
    let (next, end) = (AtomicU64::new(first.parse().unwrap()), end.parse::<u64>().unwrap());
    let totals = std::sync::Mutex::new(world::Tally::default());
    std::thread::scope(|scope| {
        // More threads than cores, since closing a store mostly waits.
        for _ in 0..4 {
            scope.spawn(|| {
                while let seed = next.fetch_add(1, Ordering::Relaxed)
                    && seed < end
                {
                    let Ok(tally) = catch_unwind(|| world::simulate(seed)) else {
                        next.store(end, Ordering::Relaxed);
                        panic!("seed {seed} failed; replay it with WEIR_SEEDS={seed}..{}", seed + 1);
                    };
                    let mut totals = totals.lock().unwrap();
                    tally.into_iter().for_each(|(event, count)| *totals.entry(event).or_default() += count);
                }
            });
        }
    });
    let totals = totals.into_inner().unwrap();
    println!("seeds {seeds}: {totals:?}");
    if end - first.parse::<u64>().unwrap() >= 100 {
        for event in
            ["fork", "crash", "swap", "rejection", "switch", "halt", "resume", "diamond", "by time", "by arrival"]
        {
            assert!(totals.contains_key(event), "no run had a {event}");
        }
    }
}
