//! Results with their goals and verdicts, printed as Markdown.

use std::fmt;

use crate::measure::Samples;

const HEADER: [&str; 5] = ["Case", "Rekindle", "Beside", "Goal", "Verdict"];

/// For the ratio of our median to the peer's.
#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    /// The peer takes at least so many times as long.
    Faster(f64),
}

#[derive(Default)]
pub struct Table {
    rows: Vec<[String; 5]>,
    missed: usize,
}

impl Table {
    pub fn row(&mut self, case: &str, ours: String, beside: String, goal: &str, met: bool) {
        let verdict = if met { "met" } else { "MISSED" };
        eprintln!("{case}: {ours}; {beside}");
        self.rows.push([case.to_owned(), ours, beside, goal.to_owned(), verdict.to_owned()]);
        self.missed += usize::from(!met);
    }

    pub fn compare(
        &mut self,
        case: &str,
        ours: &Samples,
        (name, peer): (&str, &Samples),
        unit: impl Fn(f64) -> String,
        goal: Goal,
    ) {
        let ratio = ours.median() / peer.median();
        let (beside, goal, met) = match goal {
            Goal::AtLeast(least) => {
                (format!("{ratio:.2}×"), format!("≥ {least:.2}×"), ratio >= least)
            }
            Goal::AtMost(most) => (format!("{ratio:.2}×"), format!("≤ {most:.2}×"), ratio <= most),
            Goal::Faster(least) => (
                format!("{:.1}× as fast as", 1.0 / ratio),
                format!("≥ {least}×"),
                ratio * least <= 1.0,
            ),
        };
        self.row(
            case,
            ours.show(&unit),
            format!("{beside} {name} ({})", peer.show(&unit)),
            &goal,
            met,
        );
    }

    /// A figure that has no goal.
    pub fn report(&mut self, case: &str, ours: String, beside: String) {
        eprintln!("{case}: {ours}");
        self.rows.push([case.to_owned(), ours, beside, String::new(), String::new()]);
    }

    pub fn all_met(&self) -> bool {
        self.missed == 0
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = HEADER.map(str::to_owned);
        let widths: [usize; 5] = std::array::from_fn(|column| {
            let cells = self.rows.iter().chain([&header]).map(|row| &row[column]);
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        });
        let rule = widths.map(|width| "-".repeat(width));
        for row in [&header, &rule].into_iter().chain(&self.rows) {
            for (cell, width) in row.iter().zip(widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}
