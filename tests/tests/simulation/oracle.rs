//! What each stream should hold, computed in one pass over finished inputs. It knows nothing of forks.

use std::collections::{BTreeMap, VecDeque};

use weir_stream::Mark;

use crate::logic::{Logic, Map, Reads, Row};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Clock {
    /// It follows the chain with this index.
    Chain(usize),
    Time,
    Arrival,
}

pub type Content = Vec<(Mark, Row)>;
type Step = (Mark, Vec<(u32, Row)>);
pub type StateMap = BTreeMap<Vec<u8>, Vec<u8>>;

impl Map for StateMap {
    fn get(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        BTreeMap::get(self, key).cloned()
    }

    fn set(&mut self, key: &[u8], value: Option<Vec<u8>>) {
        match value {
            Some(value) => self.insert(key.into(), value),
            None => self.remove(key),
        };
    }

    fn scan(&mut self, prefix: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
        self.clone().into_iter().filter(|(key, _)| key.starts_with(prefix)).collect()
    }
}

pub fn clock_of(inputs: &[Clock]) -> Clock {
    match inputs[0] {
        chain @ Clock::Chain(_) if inputs.iter().all(|clock| *clock == chain) => chain,
        _ if inputs.contains(&Clock::Arrival) => Clock::Arrival,
        _ => Clock::Time,
    }
}

/// Runs `logic_at(step)` over the inputs. By arrival any interleaving is right, so `arrived`
/// gives the one that was taken, as the first input of each step.
pub fn run<'a>(
    inputs: &[(Clock, &Content)],
    logic_at: impl Fn(u64) -> &'a Logic,
    arrived: &[u64],
) -> (Content, StateMap) {
    let clocks: Vec<Clock> = inputs.iter().map(|(clock, _)| *clock).collect();
    let lane_of = |input: usize| match clocks[input] {
        Clock::Chain(_) => clocks.iter().position(|clock| *clock == clocks[input]).unwrap(),
        _ => input,
    };
    // Inputs on one chain share the step of a block.
    let mut steps: BTreeMap<(usize, u64), Step> = BTreeMap::new();
    for (input, (clock, content)) in inputs.iter().enumerate() {
        for (index, (mark, row)) in content.iter().enumerate() {
            if logic_at(0).inputs[input] != Reads::EvenBlocks || row.value.is_multiple_of(2) {
                let place = if matches!(clock, Clock::Chain(_)) { mark.number().unwrap() } else { index as u64 };
                steps.entry((lane_of(input), place)).or_insert((mark.clone(), Vec::new())).1.push((input as u32, *row));
            }
        }
    }
    let mut steps: Vec<_> = steps.into_iter().collect();
    if clock_of(&clocks) == Clock::Arrival {
        let mut lanes: BTreeMap<usize, VecDeque<_>> = BTreeMap::new();
        steps.drain(..).for_each(|step| lanes.entry(step.0.0).or_default().push_back(step));
        steps.extend(arrived.iter().map(|input| {
            lanes.get_mut(&lane_of(*input as usize)).and_then(VecDeque::pop_front).expect("a step too many")
        }));
        assert!(lanes.values().all(VecDeque::is_empty), "steps are missing: {lanes:?}");
    } else {
        steps.sort_by_key(|(place, (mark, _))| (mark.time, *place));
    }
    let mut state = StateMap::new();
    let rows = steps
        .into_iter()
        .zip(0..)
        .filter_map(|((_, (mark, items)), step)| Some((mark, logic_at(step).step(&items, &mut state)?)));
    (rows.collect(), state)
}
