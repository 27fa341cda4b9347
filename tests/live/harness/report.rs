//! Reads the reports of a finished trace, and asserts on them.

use std::{collections::BTreeMap, ops::RangeInclusive, process::Output};

use serde_json::Value;

use super::TestDir;

pub struct Traced {
    pub json: Value,
    pub output: Output,
    pub dir: TestDir,
}

impl Traced {
    pub fn exact(self) -> Self {
        let trust = &self.json["trust"];
        assert!(
            trust["exact"] == true && trust["lost_events"] == 0 && trust["lost_stacks"] == 0,
            "{:#}",
            self.json
        );
        for process in self.processes() {
            assert_eq!(amount(&process["counted"]), amount(&process["allocated"]));
        }
        self
    }

    pub fn processes(&self) -> &[Value] {
        self.json["processes"].as_array().unwrap()
    }

    /// The process that started last.
    pub fn process(&self) -> &Value {
        self.processes().last().unwrap()
    }

    pub fn verdict(&self) -> &str {
        self.process()["verdict"]["kind"].as_str().unwrap()
    }

    /// Checks the verdict as [`Self::assert_verdict`] does, and that its stack contains `function`.
    #[track_caller]
    pub fn assert_finding(self, kind: &str, function: &str) -> Self {
        let traced = self.assert_verdict(kind);
        let stack = traced.process()["findings"][0]["stack"].as_array().unwrap();
        assert!(stack.contains(&function.into()), "{function} in {stack:?}");
        traced
    }

    /// Checks the kind of the first finding, and that its advice names `site`.
    #[track_caller]
    pub fn assert_advice(self, kind: &str, site: &str) -> Self {
        let next = self.process()["verdict"]["next"].as_str().unwrap_or_default();
        assert!(self.verdict() == kind && next.contains(site), "{site}: {}", self.report(""));
        self
    }

    /// Checks the verdict, that it comes with advice, and that 90% of the growth is explained.
    #[track_caller]
    pub fn assert_verdict(self, kind: &str) -> Self {
        let process = self.process();
        assert_eq!(self.verdict(), kind, "{}", self.report(""));
        // The only advice that goes with no-growth is to cut off the frees at exit.
        let next = process["verdict"]["next"].as_str();
        match kind {
            "no-growth" => assert!(next.is_none_or(|next| next.contains("--until")), "{next:?}"),
            _ => assert!(next.is_some(), "{kind} comes with no advice"),
        }
        let [total, unexplained] = ["total", "unexplained"].map(|key| self.growth(key));
        assert!(
            unexplained.abs() * 10 < total.abs().max(1 << 20),
            "{:#}",
            process["rss"]["growth"]
        );
        self
    }

    /// A part of the growth of resident memory.
    pub fn growth(&self, key: &str) -> i64 {
        self.process()["rss"]["growth"][key].as_i64().unwrap()
    }

    /// The growth of the allocator's pages. Sampling affects only how this is split into live and
    /// free bytes.
    pub fn heap_growth(&self) -> i64 {
        self.growth("live_heap") + self.growth("allocator")
    }

    /// The growth of the live blocks, which is an estimate in a sampled trace.
    pub fn live_growth(&self) -> u64 {
        self.growth("live_heap").try_into().expect("the live heap shrank")
    }

    /// The threads with this name. There must be at least one, so that a loop over them checks something.
    #[track_caller]
    pub fn threads(&self, name: &str) -> Vec<&Value> {
        let threads = self.process()["threads"].as_array().unwrap().iter();
        let threads: Vec<_> = threads.filter(|thread| thread["name"] == name).collect();
        assert!(!threads.is_empty(), "no thread is named {name}: {:#}", self.json);
        threads
    }

    pub fn thread(&self, name: &str) -> &Value {
        let threads = self.threads(name);
        assert_eq!(threads.len(), 1, "{name} in {:#}", self.json);
        threads[0]
    }

    pub fn report(&self, options: &str) -> String {
        let output = self.dir.tracer(&format!("report it.trace {options}")).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The text report on one line, so that a phrase is found wherever it was wrapped.
    pub fn prose(&self) -> String {
        self.report("").split_whitespace().collect::<Vec<_>>().join(" ")
    }

    pub fn folded(&self, options: &str) -> BTreeMap<String, u64> {
        let report = self.report(&format!("--format folded {options}"));
        let lines = report.lines().map(|line| line.rsplit_once(' ').unwrap());
        lines.map(|(stack, value)| (stack.to_owned(), value.parse().unwrap())).collect()
    }

    /// A view's stacks in blocks and in bytes.
    pub fn view(&self, view: &str) -> View {
        let folded = |unit| self.folded(&format!("--view {view} --unit {unit}"));
        View { blocks: folded("blocks"), bytes: folded("bytes") }
    }
}

#[derive(Debug)]
pub struct View {
    blocks: BTreeMap<String, u64>,
    bytes: BTreeMap<String, u64>,
}

impl View {
    /// The sum over the stacks that contain these consecutive frames.
    pub fn of(&self, frames: &str) -> Amount {
        Amount { blocks: sum_under(&self.blocks, frames), bytes: sum_under(&self.bytes, frames) }
    }

    pub fn total(&self) -> Amount {
        Amount { blocks: self.blocks.values().sum(), bytes: self.bytes.values().sum() }
    }

    /// The only stack that ends with these frames.
    pub fn ending(&self, frames: &str) -> &str {
        let found: Vec<_> = self.blocks.keys().filter(|stack| stack.ends_with(frames)).collect();
        assert_eq!(found.len(), 1, "{frames} in {self:#?}");
        found[0]
    }
}

/// The sum over the folded stacks that contain these consecutive frames.
pub fn sum_under(stacks: &BTreeMap<String, u64>, frames: &str) -> u64 {
    let frames = format!(";{frames};");
    let matching = stacks.iter().filter(|(stack, _)| format!(";{stack};").contains(&frames));
    matching.map(|(_, value)| value).sum()
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no number"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount {
    pub blocks: u64,
    pub bytes: u64,
}

/// Lets a test write an expected amount as `(blocks, bytes)`.
impl PartialEq<(u64, u64)> for Amount {
    fn eq(&self, &(blocks, bytes): &(u64, u64)) -> bool {
        *self == Self { blocks, bytes }
    }
}

pub fn amount(value: &Value) -> Amount {
    Amount { blocks: number(&value["blocks"]), bytes: number(&value["bytes"]) }
}

#[track_caller]
pub fn assert_within(percent: u64, seen: u64, expected: u64) {
    assert!(
        seen.abs_diff(expected) * 100 <= expected * percent,
        "{seen} is not within {percent}% of {expected}"
    );
}

/// Checks an exact count for equality, and a sampled one with [`assert_estimate`].
#[track_caller]
pub fn assert_counted(value: &Value, (blocks, bytes): (u64, u64)) {
    match value["bytes_low"].is_u64() {
        true => assert_estimate(value, bytes),
        false => assert_eq!(amount(value), (blocks, bytes)),
    }
}

/// Checks that the true number of bytes lies in the estimate's [`widened_interval`].
#[track_caller]
pub fn assert_estimate(value: &Value, bytes: u64) {
    assert!(widened_interval(value).contains(&bytes), "{value} for {bytes}");
}

/// An estimate's 95% interval at three times its width. The interval itself would miss in one run
/// of twenty.
pub fn widened_interval(value: &Value) -> RangeInclusive<u64> {
    let [low, high] = ["bytes_low", "bytes_high"].map(|key| number(&value[key]));
    let slack = high - low;
    low.saturating_sub(slack)..=high + slack
}

/// The process with this pid in a JSON report. After an `exec` there are several, and this is the
/// last.
pub fn by_pid(report: &Value, pid: u32) -> &Value {
    let mut processes = report["processes"].as_array().into_iter().flatten();
    processes.rfind(|it| it["pid"] == pid).unwrap_or(&Value::Null)
}

/// Whether the report shows any allocation by this process.
pub fn has_blocks(report: &Value, pid: u32) -> bool {
    by_pid(report, pid)["allocated"]["blocks"].as_u64() > Some(0)
}
