//! The two tables of results, in Markdown.

use std::io::{self, Write};

use crate::measure::{Cost, MIB};

/// How a figure is written.
#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Memory,
    Bytes,
    Count,
    Times,
}

impl Unit {
    fn show(self, value: Option<f64>) -> String {
        let Some(value) = value else { return String::new() };
        match self {
            Self::Seconds if value < 1.0 => format!("{:.1} ms", value * 1e3),
            Self::Seconds if value < 100.0 => format!("{value:.2} s"),
            Self::Seconds => format!("{value:.1} s"),
            Self::Memory => format!("{:.1} MiB", value / MIB),
            Self::Bytes if value < 1e6 => format!("{:.0} kB", value / 1e3),
            Self::Bytes => format!("{:.1} MB", value / 1e6),
            Self::Count => format!("{value:.0}"),
            Self::Times => format!("{value:.3}x"),
        }
    }
}

#[derive(Default)]
pub struct Report {
    costs: Vec<String>,
    targets: Vec<String>,
}

impl Report {
    pub fn cost(&mut self, run: &str, cost: Cost) {
        let cells = [
            Unit::Seconds.show(Some(cost.wall)),
            Unit::Seconds.show(cost.cpu),
            Unit::Memory.show(cost.memory),
            Unit::Count.show(cost.aws_calls),
            Unit::Count.show(cost.store_calls),
            Unit::Bytes.show(cost.api_bytes),
        ];
        self.costs.push(format!("| {run} | {} |", cells.join(" | ")));
    }

    /// Compares a figure with its upper limit. A figure that was not measured counts as a miss.
    pub fn target(&mut self, what: &str, unit: Unit, figure: impl Into<Option<f64>>, limit: f64) {
        let figure = figure.into();
        let share = match figure {
            Some(figure) if limit > 0.0 => format!("{:.2}", figure / limit),
            _ => String::new(),
        };
        let verdict = if figure.is_some_and(|figure| figure <= limit) { "met" } else { "MISSED" };
        let cells = [unit.show(figure), unit.show(Some(limit)), share];
        self.targets.push(format!("| {what} | {} | {verdict} |", cells.join(" | ")));
    }

    pub fn print(&self) -> io::Result<()> {
        let mut out = io::stdout().lock();
        for (head, rows) in [
            ("| Run | Wall time | CPU | Peak memory | AWS calls | Store calls | API bytes |", &self.costs),
            ("| Target | Measured | At limit | Ratio | Result |", &self.targets),
        ] {
            let rule = "|---".repeat(head.matches('|').count() - 1);
            writeln!(out, "\n{head}\n{rule}|\n{}", rows.join("\n"))?;
        }
        Ok(())
    }
}
