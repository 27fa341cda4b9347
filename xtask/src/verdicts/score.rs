//! Prints the results, and holds them to the limits.

use super::{
    judge::{Judgement, Outcome},
    traced_run::Mode,
    workload::Part,
};

const COLUMNS: [(&str, Outcome); 6] = [
    ("healthy called `leak`", Outcome::FalseLeak),
    ("healthy with another alarm", Outcome::FalseAlarm),
    ("growing missed", Outcome::Missed),
    ("`unknown`", Outcome::Unknown),
    ("wrongly blamed", Outcome::WronglyBlamed),
    ("found", Outcome::Found),
];

struct Tally<'a>(Vec<&'a Judgement>);

impl<'a> Tally<'a> {
    fn of(all: &'a [Judgement], part: Part, modes: &[Mode]) -> Self {
        let is_included =
            |it: &&Judgement| it.run.entry.part == part && modes.contains(&it.run.mode);
        Self(all.iter().filter(is_included).collect())
    }

    fn count(&self, outcome: Outcome) -> usize {
        self.0.iter().filter(|it| it.outcome == outcome).count()
    }

    fn healthy(&self) -> usize {
        self.0.iter().filter(|it| it.run.entry.workload.is_healthy()).count()
    }

    fn growing(&self) -> usize {
        self.0.len() - self.healthy()
    }
}

pub fn print_table(all: &[Judgement]) {
    let titles = COLUMNS.map(|(title, _)| title).join(" | ");
    println!("| mode | part | runs (healthy + growing) | {titles} |");
    println!("|{}", "---|".repeat(3 + COLUMNS.len()));
    for part in Part::ALL {
        for mode in Mode::ALL {
            let tally = Tally::of(all, part, &[mode]);
            if !tally.0.is_empty() {
                let counts = COLUMNS.map(|(_, it)| tally.count(it).to_string()).join(" | ");
                let runs = format!("{} + {}", tally.healthy(), tally.growing());
                println!("| {} | {} | {runs} | {counts} |", mode.name(), part.name());
            }
        }
    }
}

/// Prints a line for each workload and mode with a wrong run, and quotes the first such run.
pub fn print_failures(all: &[Judgement]) {
    let key = |it: &Judgement| (it.run.entry.workload.name, it.run.mode.name());
    let mut sorted: Vec<_> = all.iter().collect();
    sorted.sort_by_key(|it| (it.run.entry.part.name(), key(it), it.run.round));
    println!();
    for runs in sorted.chunk_by(|a, b| key(a) == key(b)) {
        let wrong: Vec<_> = runs.iter().filter(|it| !it.is_right()).collect();
        if let Some(first @ Judgement { run, kind, summary, .. }) = wrong.first() {
            let ((name, mode), part) = (key(first), run.entry.part.name());
            let count = format!("{} of {}", wrong.len(), runs.len());
            let recording = run.recording();
            println!(
                "- {name} ({mode}, {part}), {count}: `{kind}`. {summary} {}",
                recording.display()
            );
        }
    }
}

/// The limits that a part misses, over both modes.
pub fn missed_limits(all: &[Judgement]) -> Vec<String> {
    let mut missed = Vec::new();
    for part in Part::ALL {
        let tally = Tally::of(all, part, &Mode::ALL);
        let (healthy, growing, runs) = (tally.healthy(), tally.growing(), tally.0.len());
        for (what, count, total, max_percent) in [
            ("runs failed", tally.count(Outcome::Failed), runs, 0),
            ("healthy runs were called `leak`", tally.count(Outcome::FalseLeak), healthy, 0),
            ("healthy runs got another alarm", tally.count(Outcome::FalseAlarm), healthy, 2),
            ("growing runs got `no-growth`", tally.count(Outcome::Missed), growing, 0),
            ("growing runs were not found", growing - tally.count(Outcome::Found), growing, 5),
            ("runs got `unknown`", tally.count(Outcome::Unknown), runs, 5),
        ] {
            if count * 100 > total * max_percent {
                let part = part.name();
                missed.push(format!(
                    "{part}: {count} of {total} {what}; the limit is {max_percent}%"
                ));
            }
        }
    }
    missed
}
