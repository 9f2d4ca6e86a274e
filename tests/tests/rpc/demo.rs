//! The synthetic chain.

use weir_sources::SourceOptions;
use weir_tests::rpc::Source;

fn demo(options: &str, to: u64) -> Source {
    Source::add(&[format!("demo:{options}")], SourceOptions { to: Some(to), ..SourceOptions::default() }).unwrap()
}

#[test]
fn a_seed_gives_one_final_chain_however_it_is_reached() {
    let mut calm = demo("interval=0,seed=3,reorgs=0", 150);
    calm.start().ended().unwrap();
    assert_eq!((calm.status().epoch, calm.status().finality.position), (0, 151));
    assert_eq!(calm.activity.report().upstream_head, Some(150));
    assert!(calm.logs().len() >= 150);

    let mut restarted = demo("interval=2ms,seed=3,reorgs=2", 100);
    for step in 1..20 {
        restarted.start().wait("progress", |it| it.status().length > step * 4);
        restarted.stop();
    }
    restarted.start().ended().unwrap();
    restarted.config.options.to = Some(150);
    restarted.start().ended().unwrap();
    assert!(restarted.status().epoch > 20);
    assert_eq!(restarted.messages(), calm.messages());

    let mut other = demo("interval=0,seed=4", 150);
    other.start().ended().unwrap();
    assert_ne!(other.logs(), calm.logs());
}
