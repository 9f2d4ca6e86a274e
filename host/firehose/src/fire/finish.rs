//! What Firehose's reader works out once a block has ended: order, ordinals, status and the numbers of logs.

use anyhow::{Result, ensure};
use weir_chain::evm::model::{Block, Call, CallType, Log, TransactionTrace, TransactionTraceStatus as Status};

use super::assembler::Dialect;
use super::polygon;

pub fn finish(block: &mut Block, dialect: Dialect, first_ordinal: u64) -> Result<()> {
    let system = if dialect.is_polygon { polygon::gather_system_transactions(block) } else { 0 };
    if dialect.restarts_ordinals {
        rebase(block, first_ordinal);
    }
    for transaction in &mut block.transaction_traces {
        let status = match transaction.calls.first() {
            Some(Call { status_failed: true, status_reverted: true, .. }) => Status::REVERTED,
            Some(Call { status_failed: true, .. }) => Status::FAILED,
            _ => Status::SUCCEEDED,
        };
        transaction.status = status.into();
        if dialect.misnames_delegators {
            name_delegators(&mut transaction.calls);
        }
    }
    number_logs(&mut block.transaction_traces, system, dialect.has_ordinals)
}

/// Makes ordinals that restart in each transaction run through the block.
fn rebase(block: &mut Block, first: u64) {
    block.transaction_traces.sort_by_key(|transaction| transaction.index);
    let mut base = first;
    for transaction in &mut block.transaction_traces {
        transaction.begin_ordinal += base;
        transaction.end_ordinal += base;
        receipt_logs(transaction).iter_mut().for_each(|log| log.ordinal += base);
        for call in &mut transaction.calls {
            if call.begin_ordinal != 0 {
                call.begin_ordinal += base;
            }
            call.end_ordinal += base;
            call.logs.iter_mut().for_each(|it| it.ordinal += base);
            call.storage_changes.iter_mut().for_each(|it| it.ordinal += base);
            call.balance_changes.iter_mut().for_each(|it| it.ordinal += base);
            call.nonce_changes.iter_mut().for_each(|it| it.ordinal += base);
            call.code_changes.iter_mut().for_each(|it| it.ordinal += base);
            call.gas_changes.iter_mut().for_each(|it| it.ordinal += base);
            call.account_creations.iter_mut().for_each(|it| it.ordinal += base);
        }
        base = transaction.end_ordinal;
    }
    let balances = block.balance_changes.iter_mut().map(|it| &mut it.ordinal);
    let codes = block.code_changes.iter_mut().map(|it| &mut it.ordinal);
    balances.chain(codes).filter(|ordinal| **ordinal >= first).for_each(|ordinal| *ordinal += base);
}

fn receipt_logs(transaction: &mut TransactionTrace) -> &mut Vec<Log> {
    &mut transaction.receipt.get_or_insert_default().logs
}

/// Numbers the logs through the block, and ties each one in a receipt to the same one in its call.
/// The last `system` transactions are Polygon's, whose receipts stand as they are.
fn number_logs(transactions: &mut [TransactionTrace], system: usize, must_agree: bool) -> Result<()> {
    let (ordinary, system) = transactions.split_at_mut(transactions.len() - system);
    let (mut in_receipts, mut in_calls) = (Vec::new(), Vec::new());
    for TransactionTrace { receipt, calls, .. } in ordinary {
        in_receipts.extend(&mut receipt.get_or_insert_default().logs);
        for call in calls {
            for log in &mut call.logs {
                log.block_index = 0;
                if polygon::survives(call.state_reverted, log) {
                    in_calls.push(log);
                }
            }
        }
    }
    let (listed, emitted) = (in_receipts.len(), in_calls.len());
    ensure!(listed == emitted || !must_agree, "the block's receipts have {listed} logs, and its calls {emitted}");
    in_calls.sort_by_key(|log| log.ordinal);
    (0..).zip(&mut in_calls).for_each(|(number, log)| log.block_index = number);
    (0..).zip(&mut in_receipts).for_each(|(number, log)| log.block_index = number);
    for (listed, emitted) in in_receipts.into_iter().zip(in_calls) {
        let agree =
            (&listed.address, &listed.topics, &listed.data) == (&emitted.address, &emitted.topics, &emitted.data);
        ensure!(agree || !must_agree, "log {} differs between its receipt and its call", listed.block_index);
        if agree {
            (listed.ordinal, listed.index) = (emitted.ordinal, emitted.index);
        }
    }
    let system_logs = system.iter_mut().flat_map(receipt_logs);
    (listed as u32..).zip(system_logs).for_each(|(number, log)| log.block_index = number);
    Ok(())
}

/// A delegate call's caller is the address of its nearest ancestor that is not one.
fn name_delegators(calls: &mut [Call]) {
    for index in 0..calls.len() {
        let parent = calls[index].parent_index.checked_sub(1).and_then(|parent| calls[..index].get(parent as usize));
        if let Some(parent) = parent.filter(|_| calls[index].call_type == CallType::DELEGATE) {
            // Parents come first, so a delegating one already has its right caller.
            let caller = if parent.call_type == CallType::DELEGATE { &parent.caller } else { &parent.address };
            calls[index].caller = caller.clone();
        }
    }
}
