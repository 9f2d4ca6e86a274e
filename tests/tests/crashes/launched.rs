//! A node that `fire-exec:` launches prints each block once, and none is lost however weir stops.

use std::fs;
use std::path::PathBuf;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;
use weir_tests::firehose::{Branch, INIT, MAIN};
use weir_tests::{Node, fill_disk, on_small_disk, wait_for};

use crate::{files, setting};

/// It prints the files in `queue`, and deletes each. Like a real node, it finishes its file and logs when it is stopped,
/// and refuses to run twice.
const SCRIPT: &str = r#"
cd "$(dirname "$0")"; mkdir running || { touch overlapped; exit 1; }
trap 'stop=1' TERM; cat init
while [ -z "$stop" ]; do
    for block in queue/*; do
        [ -e "$block" ] && [ -z "$stop" ] || break
        (trap '' TERM; cat "$block" && rm "$block")
        [ -e "$block" ] && break; echo "imported $block"
    done
    sleep 0.02
done
echo stopping >&2; rmdir running
"#;

struct Launched(TempDir);

impl Launched {
    fn new(folder: TempDir) -> Self {
        fs::create_dir(folder.path().join("queue")).unwrap();
        fs::write(folder.path().join("init"), INIT).unwrap();
        fs::write(folder.path().join("node.sh"), SCRIPT).unwrap();
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn add_to(&self, node: &Node, options: &[&str]) {
        let spec = format!("fire-exec:sh {}", self.path("node.sh").display());
        node.ok(&[&["source", "add", "eth", &spec], options].concat());
    }

    fn queue(&self, branch: Branch, numbers: impl IntoIterator<Item = u64>) {
        for number in numbers {
            self.queue_file(&format!("{number:08}{}", branch.name), branch.lines([number]));
        }
    }

    fn queue_file(&self, name: &str, text: String) {
        fs::write(self.path("next"), text).unwrap();
        fs::rename(self.path("next"), self.path("queue").join(name)).unwrap();
    }

    fn wait_until_printed(&self) {
        wait_for("the blocks to be printed", || files(&self.path("queue")).is_empty().then_some(()));
    }

    /// The stream is this branch through `last`, and a clean stop then leaves nothing behind.
    fn assert_whole(&self, node: &mut Node, branch: Branch, last: u64) {
        node.wait_for_block("eth", last);
        let ids = node.data("eth").into_iter().map(|event| event["block"]["hash"].as_str().unwrap()[2..].to_owned());
        assert_eq!(Vec::from_iter(ids), Vec::from_iter((0..=last).map(|number| branch.id(number))));
        assert!(node.stop().success());
        assert!(!self.path("overlapped").exists() && !self.path("running").exists());
        assert_eq!(files(&node.data_dir().join("sources")), [] as [PathBuf; 0]);
    }
}

#[test]
fn s1_kills_lose_no_block_that_a_launched_node_printed() {
    const EACH: u64 = 40;
    let (mut node, launched) = (Node::start(), Launched::new(TempDir::new().unwrap()));
    let (kills, mut random) = (setting("WEIR_KILLS", 12), Xoshiro256PlusPlus::seed_from_u64(setting("WEIR_SEED", 1)));
    launched.queue(MAIN, [0]);
    launched.add_to(&node, &[]);
    for kill in 0..kills {
        launched.queue(MAIN, kill * EACH + 1..=(kill + 1) * EACH);
        // In place of a sync, so that blocks which weir has read are lost with it.
        node.launch(&crate::shim::fault("cut", "*.jnl", random.random_range(4..30)));
        wait_for("a kill", || node.ended().map(drop).or(files(&launched.path("queue")).is_empty().then_some(())));
    }
    node.restart();
    launched.assert_whole(&mut node, MAIN, kills * EACH);
    println!("{kills} kills over {} blocks that were each printed once", kills * EACH + 1);
}

#[test]
fn f1_a_branch_that_has_not_won_yet_and_blocks_past_the_end_outlast_a_stop() {
    let (mut node, launched, fork) = (Node::start(), Launched::new(TempDir::new().unwrap()), MAIN.fork('b', 3));
    launched.queue(MAIN, 0..=3);
    launched.queue(fork, [3]);
    launched.add_to(&node, &["--to", "10"]);
    launched.wait_until_printed();
    assert!(node.stop().success());
    launched.queue(fork, 4..=15);
    node.restart();
    node.wait_for_state("sources", "eth", "done");

    let config = format!("[sources.eth]\nspec = 'fire-exec:sh {}'", launched.path("node.sh").display());
    fs::write(launched.path("weir.toml"), config).unwrap();
    node.ok(&["apply", launched.path("weir.toml").to_str().unwrap()]);
    launched.assert_whole(&mut node, fork, 15);
}

#[test]
fn a_new_source_takes_nothing_that_was_printed_for_an_earlier_one_of_its_name() {
    let (mut node, launched, other) = (Node::start(), Launched::new(TempDir::new().unwrap()), MAIN.fork('b', 0));
    launched.queue(MAIN, [0, 5]);
    launched.add_to(&node, &[]);
    node.wait_for_state("sources", "eth", "retrying");
    node.ok(&["source", "remove", "eth"]);
    launched.queue(other, 0..=2);
    launched.add_to(&node, &[]);
    launched.assert_whole(&mut node, other, 2);
}

#[test]
fn s2_blocks_that_were_printed_while_the_disk_was_full_are_stored_once_there_is_room() {
    let name = "launched::s2_blocks_that_were_printed_while_the_disk_was_full_are_stored_once_there_is_room";
    let Some(disk) = on_small_disk(name, 80) else { return };
    let (mut node, launched) = (Node::start(), Launched::new(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()));
    launched.queue(MAIN, [0]);
    launched.add_to(&node, &[]);
    node.wait_for_block("eth", 0);
    let ballast = fill_disk(&disk);
    launched.queue_file("burst", MAIN.lines(1..=100));
    node.wait_for_state("sources", "eth", "halted");
    node.stop();
    drop(ballast);
    node.restart();
    launched.assert_whole(&mut node, MAIN, 100);
}
