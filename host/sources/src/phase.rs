//! One report made from the reports of several parts of a source.

use std::convert::Infallible;

use futures::future::select_all;
use weir_stream::{Activity, Phase, Report};

#[derive(Clone, Copy)]
pub enum Needs {
    /// The parts race, so one that works is enough.
    Any,
    All,
}

/// Keeps `whole` up to date until it is dropped. Whether the whole is done or halted is for its owner to say.
pub async fn mirror(whole: &Activity, parts: &[Activity], needs: Needs) -> Infallible {
    let precedence = match needs {
        Needs::Any => [Phase::Running, Phase::Retrying, Phase::Starting],
        Needs::All => [Phase::Retrying, Phase::Starting, Phase::Running],
    };
    let mut watches: Vec<_> = parts.iter().map(Activity::watch).collect();
    loop {
        let reports: Vec<Report> = watches.iter_mut().map(|watch| watch.borrow_and_update().clone()).collect();
        let deciding = precedence.iter().find_map(|phase| reports.iter().find(|report| report.state == *phase));
        whole.update(|whole| {
            if let Some(report) = deciding {
                (whole.state, whole.error) = (report.state, report.error.clone());
            }
            whole.upstream_head = reports.iter().filter_map(|report| report.upstream_head).max();
            whole.detail.extend(reports.iter().flat_map(|report| report.detail.clone()));
        });
        // `parts` holds the senders, so this cannot fail.
        let _ = select_all(watches.iter_mut().map(|watch| Box::pin(watch.changed()))).await;
    }
}
