//! A node whose source `eth` reads a named pipe, which the test writes to as an instrumented node would.

use std::path::Path;

use weir_firehose::pb::firehose::{ForkStep, Response};
use weir_tests::firehose::{Branch, Client, INIT, MAIN, Pipe, files_ending};
use weir_tests::{Node, wait_for};

pub struct Live {
    pub node: Node,
    pub pipe: Pipe,
}

impl Live {
    /// With blocks 0 to `head` of the main branch.
    pub fn start(head: u64) -> Self {
        let live = Self { node: Node::start(), pipe: Pipe::new(&(INIT.to_owned() + &MAIN.lines([0]))) };
        live.node.ok(&["source", "add", "eth", &live.pipe.spec]);
        live.feed(MAIN, 1..=head);
        live
    }

    /// Writes these blocks, and waits until the last is the head.
    pub fn feed(&self, branch: Branch, numbers: std::ops::RangeInclusive<u64>) {
        self.pipe.write(branch.lines(numbers.clone()));
        wait_for_tip(&self.node, "eth", branch, *numbers.end());
    }

    pub fn client(&self) -> Client {
        Client::new(&self.node.grpc)
    }

    pub fn wait_for_archive(&self, last_block: u64) {
        wait_for_archive(&self.node, last_block);
    }
}

pub fn wait_for_tip(node: &Node, stream: &str, branch: Branch, number: u64) {
    let hash = format!("0x{}", branch.id(number));
    wait_for(&format!("block {number}{}", branch.name), || {
        (node.info(stream)["progress"]["block"]["hash"] == hash).then_some(())
    });
}

/// Waits until the blocks through `last_block` can be read only from the archive.
pub fn wait_for_archive(node: &Node, last_block: u64) {
    wait_for("blocks to leave the store", || {
        (node.part("sources", "eth")["archive"]["block"].as_u64() >= Some(last_block)).then_some(())
    });
    assert!(!files_ending(Path::new(&node.data_dir()), ".dbin.zst").is_empty());
}

/// Steps in short, as `+12a`, `-12a` or for a final one `!12a`.
pub fn steps<'a>(responses: impl IntoIterator<Item = &'a Response>) -> String {
    let step = |response: &Response| {
        let place = response.metadata.as_ref().unwrap();
        let branch = ('a'..='z').find(|name| MAIN.fork(*name, 0).id(place.num) == place.id).unwrap();
        let sign = match response.step() {
            ForkStep::StepNew => '+',
            ForkStep::StepUndo => '-',
            ForkStep::StepFinal => '!',
            ForkStep::StepUnset => '?',
        };
        format!("{sign}{}{branch}", place.num)
    };
    responses.into_iter().map(step).collect::<Vec<_>>().join(" ")
}

/// The hashes of a stream's blocks, without `0x`.
pub fn ids(node: &Node, stream: &str) -> Vec<String> {
    node.data(stream).iter().map(|event| event["block"]["hash"].as_str().unwrap()[2..].to_owned()).collect()
}
