//! Forks, lag, finality and skipped heights, at both levels of detail.

use weir_sources::{Detail, SourceOptions, StartBlock};
use weir_stream::Phase;
use weir_tests::rpc::{Chain, Finalized, Proxy, Reply, Source, Upstream, bytes};

use crate::{DETAILS, assert_level, bounded, follow, options};

fn final_number(source: &Source) -> Option<u64> {
    source.status().finality.mark.number()
}

#[test]
fn f1_longer_equal_and_shorter_branches_replace_the_tip() {
    for (detail, new_head) in DETAILS.into_iter().flat_map(|detail| [13, 12, 11].map(|head| (detail, head))) {
        let proxy = Proxy::start(Chain::new(12));
        let mut source = follow(&[proxy.spec()], options(detail));
        assert_level(&mut source, &proxy);
        proxy.with(|chain| chain.fork(11, new_head));
        assert_level(&mut source, &proxy);
        assert_eq!(source.status().epoch, 1, "one undo");

        let mut clean = follow(&[proxy.spec()], options(detail));
        assert_level(&mut clean, &proxy);
        assert_eq!(source.messages(), clean.messages());
    }
}

#[test]
fn f1_the_first_block_can_be_replaced_too() {
    for detail in DETAILS {
        let proxy = Proxy::start(Chain::new(103));
        let from = Some(StartBlock::BehindHead(2));
        let mut source = follow(&[proxy.spec()], SourceOptions { from, ..options(detail) });
        assert_eq!(source.config.options.from, Some(101.into()));
        assert_level(&mut source, &proxy);
        proxy.with(|chain| chain.fork(99, 102));
        assert_level(&mut source, &proxy);
    }
}

#[test]
fn f2_a_fork_while_stopped_is_undone_before_the_source_runs() {
    // The last head is far enough on for the fork to lie in final history.
    for (detail, new_head) in DETAILS.into_iter().flat_map(|detail| [11, 12, 14, 400].map(|head| (detail, head))) {
        let proxy = Proxy::start(Chain::new(12));
        let mut source = follow(&[proxy.spec()], options(detail));
        assert_level(&mut source, &proxy);
        source.stop();
        proxy.with(|chain| chain.fork(11, new_head));
        source.start().wait_for_phase(Phase::Running);
        assert_eq!(source.status().epoch, 1);
        assert_level(&mut source, &proxy);
    }
}

#[test]
fn f3_a_fork_below_finality_halts_until_the_operator_rewinds() {
    for (detail, new_head) in DETAILS.into_iter().flat_map(|detail| [50, 100, 103].map(|head| (detail, head))) {
        let proxy = Proxy::start(Chain::new(100));
        let mut source = follow(&[proxy.spec()], options(detail));
        assert_level(&mut source, &proxy);
        source.wait("finality", |it| final_number(it) == Some(36));
        let before = source.status();
        proxy.with(|chain| chain.fork(30, new_head));
        let error = format!("{:#}", source.ended().unwrap_err());
        assert!(error.contains("block 36") && error.contains("weir source rewind"), "{error}");
        assert_eq!(source.status(), before);

        // The old branch returns, and nothing is applied twice.
        proxy.with(|chain| *chain = Chain::new(102));
        assert_level(source.start(), &proxy);
        assert_eq!(source.status().epoch, 0);
        source.stop();

        proxy.with(|chain| chain.fork(30, new_head));
        source.rewind(29).unwrap();
        assert_level(source.start(), &proxy);
    }
}

#[test]
fn f4_a_node_that_is_behind_causes_no_undo() {
    for (detail, lag) in DETAILS.into_iter().flat_map(|detail| [2, 5000].map(|lag| (detail, lag))) {
        let (primary, syncing) = (Proxy::start(Chain::new(6002)), Proxy::start(Chain::new(6002 - lag)));
        let options = SourceOptions { from: Some(5900.into()), ..options(detail) };
        let mut source = follow(&[primary.spec(), syncing.spec()], options);
        assert_level(&mut source, &primary);
        primary.on_request(|_, _| Some(Reply::new(503, "down")));
        // Block 6000 has no log, so after a restart only the stored hashes tell lag from a fork.
        source.stop();
        source.start();
        syncing.wait_for_polls();
        assert_eq!((source.status().epoch, source.status().progress.number()), (0, Some(6002)));
        syncing.with(|chain| chain.head = 6010);
        assert_level(&mut source, &syncing);
        assert_eq!(source.status().epoch, 0);
    }
}

#[test]
fn f5_finality_never_falls_and_names_only_stored_blocks() {
    for detail in DETAILS {
        let proxy = Proxy::start(Chain { finalized: Finalized::At(100), ..Chain::new(110) });
        let mut source = follow(&[proxy.spec()], options(detail));
        assert_level(&mut source, &proxy);
        source.wait("finality", |it| final_number(it) == Some(100));
        for finalized in [Finalized::At(98), Finalized::At(500), Finalized::Unsupported] {
            proxy.with(|chain| (chain.finalized, chain.head) = (finalized, chain.head + 1));
            proxy.wait_for_polls();
            assert_level(&mut source, &proxy);
            assert_eq!(final_number(&source), Some(100));
        }
        proxy.with(|chain| chain.finalized = Finalized::At(105));
        source.wait("finality", |it| final_number(it) == Some(105));
        let hash = bytes(&proxy.with(|chain| chain.hash(105)).into());
        assert_eq!(source.status().finality.mark.block.as_ref().unwrap().hash, hash);
    }
}

#[test]
fn f5_a_depth_stands_in_for_the_tag() {
    let base = options(Detail::Logs);
    for (finalized, options, want) in [
        (Finalized::Unsupported, base.clone(), 44),
        (Finalized::Unsupported, SourceOptions { finality_depth: Some(10), ..base.clone() }, 290),
        (Finalized::At(0), base.clone(), 44),
        (Finalized::At(200), SourceOptions { finality_depth: Some(10), ..base.clone() }, 200),
        (Finalized::At(200), SourceOptions { confirmations: Some(3), ..base.clone() }, 297),
    ] {
        let proxy = Proxy::start(Chain { finalized, ..Chain::new(300) });
        let mut source = follow(&[proxy.spec()], options);
        assert_level(&mut source, &proxy);
        assert_eq!(final_number(&source), Some(want));
    }
}

#[test]
fn f6_skipped_heights_are_linked_over_and_work_as_bounds() {
    let cases = [(90, 110), (101, 110), (90, 101), (101, 102), (86, 300)];
    for (detail, (from, to)) in DETAILS.into_iter().flat_map(|detail| cases.map(|bounds| (detail, bounds))) {
        // Far behind the head, near it, and on a node that answers null.
        for (head, says_null) in [(400, false), (to + 10, false), (400, true)] {
            let chain = Chain { skipped: vec![101, 105, 106], finalized: Finalized::Behind(5), ..Chain::new(head) };
            let proxy = Proxy::start(chain);
            if says_null {
                proxy.on_call(|call, chain| chain.answer(call).or(Ok(serde_json::Value::Null)));
            }
            let mut source = follow(&[proxy.spec()], bounded(detail, from, to));
            source.ended().unwrap();
            assert_level(&mut source, &proxy);
            assert_eq!(final_number(&source), Some(to));

            source.config.options.to = Some(to + 3);
            source.start().ended().unwrap();
            assert_level(&mut source, &proxy);
        }
    }
}

#[test]
fn a_bounded_source_follows_forks_until_its_end_is_final() {
    for detail in DETAILS {
        let proxy = Proxy::start(Chain::new(5));
        let mut source = follow(&[proxy.spec()], bounded(detail, 10, 21));
        source.wait_for_phase(Phase::Running);
        assert_eq!(source.status().length, 0, "the start is in the future");
        proxy.with(|chain| chain.head = 30);
        assert_level(&mut source, &proxy);
        proxy.with(|chain| chain.fork(19, 31));
        assert_level(&mut source, &proxy);
        proxy.with(|chain| chain.head = 500);
        source.ended().unwrap();
        assert_level(&mut source, &proxy);
        assert_eq!(final_number(&source), Some(21));
    }
}

#[test]
fn random_forks_restarts_and_faults_leave_no_trace() {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    for (detail, seed) in DETAILS.into_iter().flat_map(|detail| [1, 2].map(|seed| (detail, seed))) {
        let (mut script, mut faults) = (StdRng::seed_from_u64(seed), StdRng::seed_from_u64(seed));
        let proxy = Proxy::start(Chain { finalized: Finalized::Behind(20), ..Chain::new(150) });
        let mut source = follow(&[proxy.spec()], options(detail));
        proxy.on_request(move |calls, chain| match faults.random_range(0..40) {
            0 => Some(Reply::new(502, "<html>")),
            1..=4 => Some(Reply::answering(calls, |call| chain.at(chain.head - 3).answer(call))),
            _ => None,
        });
        for _ in 0..60 {
            let (roll, depth, gain) =
                (script.random_range(0..10), script.random_range(0..6), script.random_range(0..4));
            proxy.with(|chain| match roll {
                0..=3 => chain.fork(chain.head - depth, chain.head + gain),
                4 => chain.head += 100,
                _ => chain.head += gain,
            });
            if script.random_bool(0.2) {
                source.stop();
                source.start();
            }
            std::thread::sleep(std::time::Duration::from_millis(script.random_range(0..40)));
        }
        assert_level(&mut source, &proxy);
        proxy.on_request(|_, _| None);
        let mut clean = follow(&[proxy.spec()], options(detail));
        assert_level(&mut clean, &proxy);
        assert_eq!(source.messages(), clean.messages());
    }
}
