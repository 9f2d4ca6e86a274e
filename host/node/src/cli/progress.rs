//! Progress on stderr: a bar with rate and time left on a terminal, and otherwise a line now and then.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    last_line: Option<Instant>,
    has_started: bool,
}

impl Progress {
    /// It shows nothing unless `is_wanted`.
    pub fn new(doing: &'static str, is_wanted: bool) -> Self {
        let is_terminal = std::io::stderr().is_terminal();
        let target = if is_wanted && is_terminal { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template("{prefix} {bar:24} {wide_msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(None, target).with_style(style).with_prefix(doing);
        Self { bar, last_line: (is_wanted && !is_terminal).then(Instant::now), has_started: false }
    }

    /// It is at `at`, on its way from `first` to `last`.
    pub fn show(&mut self, unit: &str, first: u64, at: Option<u64>, last: Option<u64>, trouble: Option<&str>) {
        let count = |through: u64| through.saturating_add(1).saturating_sub(first);
        let (done, total) = (at.map_or(0, count), last.map(count));
        self.bar.set_length(total.unwrap_or(0).max(done));
        self.bar.set_position(done);
        // Work from an earlier run says nothing of the rate.
        if !std::mem::replace(&mut self.has_started, true) {
            self.bar.reset_eta();
        }
        let rate = HumanCount(self.bar.per_sec() as u64);
        let message = match (trouble, total) {
            (Some(trouble), _) => format!("retrying: {}", trouble.lines().next().unwrap_or_default()),
            (None, Some(total)) if done < total => {
                format!(
                    "{} of {} {unit}, {rate}/s, {} left",
                    HumanCount(done),
                    HumanCount(total),
                    HumanDuration(self.bar.eta())
                )
            }
            (None, Some(_)) => format!("{} {unit}, at the head", HumanCount(done)),
            (None, None) => format!("{} {unit}, {rate}/s", HumanCount(done)),
        };
        if self.last_line.is_some_and(|last| last.elapsed() >= LINE_INTERVAL) {
            eprintln!("{}: {message}", self.bar.prefix());
            self.last_line = Some(Instant::now());
        }
        self.bar.set_message(message);
    }

    /// Prints a line to stderr, above the bar.
    pub fn say(&self, line: &str) {
        self.bar.suspend(|| eprintln!("{line}"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
