//! The amounts, threads, cross-thread frees and stacks of the heap or of one pool.

use serde_json::{Value, json};
use tracer_analysis::{Assessment, GrowthRates, View, layer_of};
use tracer_format::{
    amount::Amount,
    ids::{Nanos, ThreadId},
    model::{Model, Process},
};

use super::{non_empty, seconds};
use crate::Options;

const BY_THREAD: [View; 7] = [
    View::Allocated,
    View::Freed,
    View::Live,
    View::Outlived,
    View::HandedOff,
    View::Temporary,
    View::Stranded,
];

/// An amount, with its interval if the sampling `mean` is above zero.
pub fn amount(amount: Amount, mean: f64) -> Value {
    let mut value = json!({ "blocks": amount.blocks, "bytes": amount.bytes });
    if mean > 0.0 {
        let (low, high) = amount.interval(mean);
        (value["bytes_low"], value["bytes_high"]) = (low.into(), high.into());
    }
    value
}

fn age(ages: [Nanos; 3]) -> Value {
    let [youngest, median, oldest] = ages.map(seconds);
    json!({ "youngest": youngest, "median": median, "oldest": oldest })
}

fn key(view: View) -> String {
    view.name().replace('-', "_")
}

#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    pub model: &'a Model,
    pub process: &'a Process,
    pub pool: Option<u32>,
}

impl Blocks<'_> {
    pub fn add_to(self, value: &mut Value) {
        let Self { model, process, pool } = self;
        let of_mappings: &[View] =
            if pool.is_none() { &[View::Mapped, View::Released] } else { &[] };
        for &view in BY_THREAD.iter().chain(&[View::Peak]).chain(of_mappings) {
            value[key(view)] = amount(view.total(model, process, pool), view.mean(process, pool));
        }
        let pairs = process.layer_totals(layer_of(pool)).cross_thread.iter();
        let pairs = pairs.map(|(&(from, to), &moved)| {
            let mut pair = amount(moved, View::CrossThread.mean(process, pool));
            (pair["from"], pair["to"]) = (from.0.into(), to.0.into());
            pair
        });
        (value["cross_thread"], value["threads"]) = (pairs.collect(), self.threads());
    }

    fn threads(self) -> Value {
        let Self { model, process, pool } = self;
        let views = BY_THREAD.map(|view| {
            (key(view), view.mean(process, pool), view.by_thread(model, process, pool))
        });
        let threads = model.threads(process).map(|thread| {
            let end = thread.exit.unwrap_or(model.end_of(process));
            let mut value = json!({
                "id": thread.id.0,
                "tid": thread.tid,
                "name": thread.name,
                "exited": thread.exited(),
                "stands_for": thread.count,
                "seconds": seconds(end.saturating_sub(thread.started)),
                "events": {},
            });
            for (key, mean, totals) in &views {
                value[key] = amount(totals.get(&thread.id).copied().unwrap_or_default(), *mean);
            }
            let exact = pool.is_none() && process.counts_calls();
            value["counted"] =
                if exact { amount(thread.counted, 0.0) } else { value["allocated"].clone() };
            value
        });
        threads.collect()
    }

    pub fn suppressed(self, assessment: &Assessment) -> Value {
        let rows = View::Live.rows(self.model, self.process, self.pool);
        let rows = rows.filter(|row| assessment.exclusions.suppression(row).is_some());
        amount(rows.map(|row| row.amount).sum(), View::Live.mean(self.process, self.pool))
    }

    pub fn stacks(self, assessment: &Assessment, options: &Options) -> Value {
        let (Self { model, process, pool }, view) = (self, options.view);
        let ranked = tracer_analysis::rank_stacks(
            model,
            assessment.exclusions.included(view, model, process, pool),
            options.unit,
            options.per_thread,
        );
        let (mut rates, mean) = (GrowthRates::of(model, process), view.mean(process, pool));
        let stacks = ranked.iter().take(options.top).map(|ranked_stack| {
            let frames = ranked_stack.places.iter().map(|place| {
                json!({
                    "name": place.name,
                    "module": non_empty(&place.module),
                    "file": non_empty(&place.file),
                    "line": Some(place.line).filter(|&line| line > 0),
                })
            });
            let mut stack = amount(ranked_stack.amount, mean);
            let threads = ranked_stack.threads.iter().filter(|&&it| it != ThreadId::UNKNOWN);
            stack["threads"] = threads.map(|thread| thread.0).collect();
            stack["frames"] = frames.collect();
            if view.has_history() && !options.per_thread {
                stack["bytes_per_second"] = rates.per_second(&ranked_stack.rows).into();
                stack["bytes_per_second_error"] =
                    rates.error_per_second(ranked_stack.amount, mean).into();
                stack["age"] = tracer_analysis::ages(process, &ranked_stack.rows).map(age).into();
            }
            stack
        });
        stacks.collect()
    }
}
