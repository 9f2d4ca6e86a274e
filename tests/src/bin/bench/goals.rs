//! The table of goals.

#[derive(Default)]
pub struct Goals(Vec<String>);

/// A figure's unit, and which way is better.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64, &'static str),
    AtMost(f64, &'static str),
}

impl Goals {
    pub fn record(&mut self, job: &str, against: &str, goal: Goal, measured: f64) {
        let (bound, limit, unit, is_met) = match goal {
            Goal::AtLeast(limit, unit) => ("", limit, unit, measured >= limit),
            Goal::AtMost(limit, unit) => ("at most ", limit, unit, measured <= limit),
        };
        let (digits, verdict) = (if measured.abs() < 3.0 { 2 } else { 1 }, if is_met { "met" } else { "MISSED" });
        self.0.push(format!("| {job} | {against} | {bound}{limit}{unit} | {measured:.digits$}{unit} | {verdict} |"));
    }

    pub fn print(&self) {
        if !self.0.is_empty() {
            println!("\n| Job | Against | Goal | Measured | |\n|---|---|---|---|---|\n{}", self.0.join("\n"));
        }
    }
}
