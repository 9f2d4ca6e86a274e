//! The longest pause in a plugin's output, with a hot swap and without.
//!
//! The demo chain makes a block every 2 ms, and a gRPC client notes when each batch of balances arrives. A window
//! lasts two seconds. In every other one, `weir plugin load` swaps in a module that the node has never compiled.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use weir_client::{EventKind, SubscribeRequest};
use weir_tests::{Node, RUNTIME, client, plugin};

use crate::Flags;
use crate::goals::{Goal::AtMost, Goals};
use crate::measure::{median, millis};

const WINDOW: Duration = Duration::from_secs(2);

/// The same code under another hash, by way of a custom section.
fn unseen(module: &[u8]) -> Vec<u8> {
    [module, &[0, 17, 16], format!("{:016x}", rand::random::<u64>()).as_bytes()].concat()
}

pub fn run(flags: &Flags, goals: &mut Goals) -> Result<()> {
    let (node, name) = (Node::start(), "erc20_balances");
    node.ok(&["source", "add", "chain", &format!("demo:interval=2ms,reorgs=0,transfers=20,seed={}", flags.seed)]);
    node.ok(&["plugin", "load", &plugin(name)]);
    let arrivals = Arc::<Mutex<Vec<Instant>>>::default();
    let mut reader = client(&node.grpc).subscribe(SubscribeRequest { stream: name.into(), ..Default::default() });
    let noted = arrivals.clone();
    // The client checks the sequences, and ends if its connection does.
    let reading = RUNTIME.spawn(async move {
        while let Ok(Some(batch)) = reader.next_or_lost().await {
            if batch.events.iter().any(|event| matches!(event.kind, EventKind::Data { .. })) {
                noted.lock().expect("the arrivals").push(Instant::now());
            }
        }
    });
    std::thread::sleep(WINDOW);

    let (module, path) = (std::fs::read(plugin(name))?, node.data_dir().with_file_name("next.wasm"));
    let (mut pauses, swaps) = ([Vec::new(), Vec::new()], 2 * flags.passes - 1);
    for window in 0..2 * swaps as usize {
        std::fs::write(&path, unseen(&module))?;
        arrivals.lock().expect("the arrivals").clear();
        let started = Instant::now();
        if window % 2 == 1 {
            node.ok(&["plugin", "load", path.to_str().context("a path")?]);
        }
        std::thread::sleep(WINDOW.saturating_sub(started.elapsed()));
        let times = [&[started], &arrivals.lock().expect("the arrivals")[..], &[Instant::now()]].concat();
        pauses[window % 2].push(times.windows(2).map(|pair| millis(pair[1] - pair[0])).fold(0.0, f64::max));
    }
    ensure!(!reading.is_finished(), "the client lost its connection, or saw a gap");
    ensure!(node.part("plugins", name)["version"] == swaps + 1, "not every swap took effect");
    reading.abort();

    println!("| Longest pause in a window, ms | Median of {swaps} | Worst |\n|---|--:|--:|");
    for (label, pauses) in ["No swap", "With a swap"].iter().zip(&pauses) {
        println!("| {label} | {:.1} | {:.1} |", median(pauses.clone()), pauses.iter().copied().fold(0.0, f64::max));
    }
    let [calm, swapping] = pauses.map(median);
    goals.record("Longest pause during a hot swap", "no swap", AtMost(10.0, " ms more"), swapping - calm);
    Ok(())
}
