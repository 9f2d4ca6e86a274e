//! weir's benchmarks. Each part prints its own figures, and the run ends with the table of goals.
//!
//! Every ratio compares two measurements of one run, with default settings and durability on.
//! Every result is checked, and a wrong one fails the run. A missed goal does not.

mod clients;
mod cluster;
mod firehose;
mod goals;
mod languages;
mod live;
mod measure;
mod peers;
mod plugins;
mod push;
mod replay;
mod rpc;
mod swap;
mod wide;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use goals::Goals;

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Peers,
    Plugins,
    Live,
    Push,
    Swap,
    Replay,
    Clients,
    Wide,
    Languages,
    Firehose,
    Rpc,
    Cluster,
}

#[derive(Parser)]
pub struct Flags {
    /// The parts to run. By default, all
    parts: Vec<Part>,
    /// How many blocks, in place of each part's own number
    #[arg(long)]
    blocks: Option<u64>,
    /// Picks the made-up holders and the moments at which blocks are mined. By default it is random
    #[arg(long, default_value_t = rand::random::<u16>().into(), hide_default_value = true)]
    seed: u64,
    /// Which indexers `peers` runs
    #[arg(long, value_delimiter = ',', value_parser = peers::ALL, default_values = peers::USUAL)]
    peers: Vec<String>,
    /// How often a short measurement is made. Its median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
}

fn main() -> Result<()> {
    let (flags, mut goals) = (Flags::parse(), Goals::default());
    println!("Seed {}, on {} cores.", flags.seed, std::thread::available_parallelism()?);
    for part in if flags.parts.is_empty() { Part::value_variants() } else { &flags.parts } {
        println!();
        match part {
            Part::Peers => peers::run(&flags, &mut goals),
            Part::Plugins => plugins::run(&flags, &mut goals),
            Part::Live => live::run(&flags, &mut goals),
            Part::Push => push::run(&mut goals),
            Part::Swap => swap::run(&flags, &mut goals),
            Part::Replay => replay::run(&flags, &mut goals),
            Part::Clients => clients::run(&mut goals),
            Part::Wide => wide::run(&flags),
            Part::Languages => languages::run(&flags, &mut goals),
            Part::Firehose => firehose::run(),
            Part::Rpc => rpc::run(&flags),
            Part::Cluster => cluster::run(&flags, &mut goals),
        }?;
    }
    goals.print();
    Ok(())
}
