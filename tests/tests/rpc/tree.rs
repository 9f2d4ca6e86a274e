//! The fork tree, and the follower that stores what it decides. Block `12b` is at height 12 on branch b.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use weir_chain::follow::{Body, ForkError, ForkTree, Header, Options, Placed, Step, follow};
use weir_stream::{Mark, Order, Parts, Schema, Space, Store};
use weir_tests::rpc::RUNTIME;

fn header(name: &str, parent: &str) -> Header {
    let height = |name: &str| name.trim_end_matches(char::is_alphabetic).parse::<u64>().unwrap();
    let (hash, parent_hash) = (name.to_owned().into(), parent.to_owned().into());
    Header {
        number: height(name),
        hash,
        parent: parent_hash,
        parent_number: height(name) - 1,
        time: 0,
        final_number: None,
    }
}

fn name(mark: &Mark) -> String {
    mark.block.as_ref().map_or("nothing".into(), |block| String::from_utf8_lossy(&block.hash).into())
}

/// Inserts a run of blocks. The first name is only the first one's parent.
fn grow(tree: &mut ForkTree<()>, run: &str) -> Result<Placed, ForkError> {
    let names: Vec<_> = run.split(' ').collect();
    names.windows(2).try_fold(Placed::Old, |_, pair| tree.insert(header(pair[1], pair[0]), (), 1))
}

fn steps(tree: &mut ForkTree<()>) -> String {
    let words = tree.take_steps().into_iter().map(|step| match step {
        Step::Undo(kept) => format!("keep:{}", name(&kept)),
        Step::Apply(mark, ()) => name(&mark),
        Step::Redo(mark) => format!("redo:{}", name(&mark)),
        Step::Finalize(mark) => format!("final:{}", name(&mark)),
    });
    words.collect::<Vec<_>>().join(" ")
}

/// 10a - 11a - 12a
fn tree() -> ForkTree<()> {
    let mut tree = ForkTree::new(10);
    grow(&mut tree, "9a 10a 11a 12a").unwrap();
    assert_eq!(steps(&mut tree), "10a 11a 12a");
    tree
}

#[test]
fn f1_the_longest_branch_wins_unless_a_head_is_chosen() {
    for (branch, pushed, chosen) in [
        ("10a 11b 12b 13b", "keep:10a 11b 12b 13b", ""),
        ("10a 11b 12b", "", "keep:10a 11b 12b"),
        ("10a 11b", "", "keep:10a 11b"),
        ("9b 10b", "", "keep:nothing 10b"),
        ("10a 11a", "", ""),
    ] {
        let mut tree = tree();
        grow(&mut tree, branch).unwrap();
        assert_eq!(steps(&mut tree), pushed, "{branch}");
        tree.choose(branch.rsplit(' ').next().unwrap().as_bytes()).unwrap();
        assert_eq!(steps(&mut tree), chosen, "{branch}");
    }
}

#[test]
fn f3_a_branch_below_finality_is_an_error_only_once_it_would_win() {
    let mut tree = tree();
    tree.finalize(b"12a", 11);
    assert_eq!(steps(&mut tree), "final:11a");
    assert_eq!(grow(&mut tree, "10a 11b 12b"), Ok(Placed::Side));
    assert_eq!(tree.choose(b"12b"), Err(ForkError::BelowFinal { number: 12, final_number: 11 }));
    assert_eq!(grow(&mut tree, "12b 13b"), Err(ForkError::BelowFinal { number: 13, final_number: 11 }));
    grow(&mut tree, "10a 11a 12a 13a").unwrap();
    assert_eq!(steps(&mut tree), "13a");
}

#[test]
fn f5_only_a_canonical_block_can_make_others_final() {
    let mut tree = tree();
    tree.insert(Header { final_number: Some(11), ..header("11b", "10a") }, (), 1).unwrap();
    tree.finalize(b"11b", 11);
    assert_eq!(steps(&mut tree), "");
    tree.finalize(b"11a", 99);
    tree.finalize(b"12a", 10);
    assert_eq!(steps(&mut tree), "final:11a");
}

#[test]
fn f7_repeats_are_dropped_and_nothing_is_published_across_a_hole() {
    let mut tree = ForkTree::new(10);
    for run in ["9a 10a", "9a 10a", "12a 13a"] {
        grow(&mut tree, run).unwrap();
    }
    assert_eq!((steps(&mut tree), tree.hole()), ("10a".into(), Some(12)));
    assert_eq!(grow(&mut tree, "11a 12a"), Ok(Placed::Waiting("11a".into())));
    grow(&mut tree, "10a 11a").unwrap();
    assert_eq!((steps(&mut tree), tree.hole()), ("11a 12a 13a".into(), None));

    // 14a never comes. Each block claims 100 MiB.
    let mut insert = |height| tree.insert(header(&format!("{height}a"), &format!("{}a", height - 1)), (), 100 << 20);
    let error = (15..30).map(&mut insert).find_map(Result::err);
    assert_eq!(error, Some(ForkError::Hole { missing: 14 }));
    assert_eq!(steps(&mut tree), "");

    // Blocks that take no room are counted.
    let mut tree = ForkTree::new(10);
    grow(&mut tree, "9a 10a").unwrap();
    let is_refused =
        |height: &u64| tree.insert(header(&format!("{height}a"), &format!("{}a", height - 1)), (), 0).is_err();
    assert_eq!((12..30_000).step_by(2).find(is_refused), Some(20_012));
}

#[test]
fn blocks_in_any_order_end_on_the_longest_branch() {
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut blocks = vec![header("1a", "0a")];
        for index in 0..40 {
            let parent = blocks[random.random_range(blocks.len().saturating_sub(6)..blocks.len())].clone();
            let name = format!("{}{}", parent.number + random.random_range(1..3), "x".repeat(index + 1));
            blocks.push(header(&name, std::str::from_utf8(&parent.hash).unwrap()));
        }
        blocks.extend_from_within(..10);
        blocks.shuffle(&mut random);
        let (mut tree, mut chain) = (ForkTree::new(1), Vec::<Bytes>::new());
        for block in &blocks {
            tree.insert(block.clone(), (), 1).unwrap();
        }
        for step in tree.take_steps() {
            match step {
                Step::Undo(kept) => chain.truncate(chain.iter().position(|hash| *hash == name(&kept)).unwrap() + 1),
                Step::Apply(mark, ()) | Step::Redo(mark) => {
                    let block = blocks.iter().find(|block| block.mark() == mark).unwrap();
                    assert_eq!(chain.last().unwrap_or(&"0a".into()), &block.parent, "seed {seed}");
                    chain.push(block.hash.clone());
                }
                Step::Finalize(_) => unreachable!(),
            }
        }
        assert_eq!(tree.tip().map(|tip| tip.number), blocks.iter().map(|block| block.number).max(), "seed {seed}");
        assert_eq!(tree.tip().map(|tip| &tip.hash), chain.last());
    }
}

#[test]
fn a_branch_that_returns_is_stored_again_without_being_sent_again() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).unwrap();
    store.create("chain", Schema { order: Order::Block.into(), ..Schema::default() }).unwrap().commit().unwrap();
    let (stream, forked) = (store.stream("chain").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let seen = forked.clone();
    let options = Options {
        to: None,
        adopt_start: true,
        space: Space::random(),
        on_forked: Some(Arc::new(move |message, _| {
            seen.lock().unwrap().push(message.payload.clone());
            Ok(())
        })),
    };
    // The second start resumes from what is stored.
    for runs in [&["9a 10a 11a 12a"][..], &["10a 11b 12b 13b", "12a 13a 14a"]] {
        let feed = async |follower: weir_chain::follow::Follower| {
            for pair in runs.iter().flat_map(|run| run.split(' ').zip(run.split(' ').skip(1))) {
                let body = Body { payload: pair.1.into(), view: "view".into() };
                follower.push(header(pair.1, pair.0), Some(body)).await?;
            }
            Ok(())
        };
        RUNTIME.block_on(follow(stream.writer().unwrap(), options.clone(), feed)).unwrap();
    }
    let stored: Vec<_> = (0..).map_while(|at| stream.message(at, Parts::All).unwrap()).map(|it| it.payload).collect();
    assert_eq!(stored, ["10a", "11a", "12a", "13a", "14a"]);
    assert_eq!(*forked.lock().unwrap(), ["12a", "11a", "13b", "12b", "11b"]);
    assert_eq!((stream.status().epoch, stream.status().schema.first_block()), (2, 10));

    // An end below what is stored makes nothing final ahead of its time.
    let finalize = async |follower: weir_chain::follow::Follower| {
        follower.finalize(b"14a", 12);
        Ok(())
    };
    RUNTIME.block_on(follow(stream.writer().unwrap(), Options { to: Some(11), ..options }, finalize)).unwrap();
    assert_eq!(name(&stream.status().finality.mark), "12a");
}
