//! The text report of a perf event: a call tree, or its few largest functions.

use std::io::{self, Write};

use tracer_analysis::{Direction, EventView, Node};
use tracer_format::{
    amount::about,
    model::{Model, Process},
    names::fit,
    units::{count, duration, size},
};

use super::layout::{WIDTH, paragraph};
use crate::Options;

/// A node with less than this share of the whole is left out.
const MIN_PERCENT: u64 = 1;
const MAX_INDENT: usize = 30;
const FIELD_VALUES: usize = 4;

pub struct EventSection<'a> {
    pub model: &'a Model,
    pub process: &'a Process,
    pub event_view: &'a EventView<'a>,
    pub options: &'a Options,
}

impl EventSection<'_> {
    fn format_value(&self, value: u64) -> String {
        let figure = match value {
            0 => return "-".into(),
            _ if self.event_view.is_time() => duration(value.saturating_mul(1000)),
            _ if self.event_view.is_bytes() => size(value),
            _ => count(value),
        };
        format!("{}{figure}", about(self.event_view.is_estimated()))
    }

    /// With `brief`, only the largest innermost functions are listed.
    pub fn write(&self, brief: bool, out: &mut dyn Write) -> io::Result<()> {
        let Self { model, process, event_view, options } = *self;
        let mut lines = event_view.lines(model, process);
        let labels: Vec<_> = lines
            .iter()
            .map(|it| (options.per_thread && !brief).then(|| model.thread(it.thread).label()))
            .collect();
        let (mut root, direction) =
            (Node::default(), if brief { Direction::BottomUp } else { options.tree });
        for (line, label) in lines.iter_mut().zip(&labels) {
            if brief {
                // The program's own frame says more at a glance than the kernel's or libc's.
                line.places =
                    vec![line.places[tracer_analysis::innermost_program_frame(&line.places)]];
            }
            root.add(label.as_deref(), line, direction);
        }
        if root.total == 0 {
            return writeln!(out, "{}: none was recorded.\n", event_view.title());
        }
        let how = match direction {
            _ if brief => {
                format!(
                    "by the program's function (--view {} shows the call tree)",
                    event_view.name
                )
            }
            Direction::TopDown => format!("top-down, without what is under {MIN_PERCENT}%"),
            Direction::BottomUp => format!("bottom-up, without what is under {MIN_PERCENT}%"),
        };
        paragraph(
            out,
            &format!("{}: {} in all, {how}", event_view.title(), self.format_value(root.total)),
        )?;
        if brief {
            for (name, node) in root.children().into_iter().take(options.top) {
                writeln!(
                    out,
                    "{} {}",
                    self.figures(node, root.total, false),
                    fit(name, WIDTH - 20)
                )?;
            }
        } else {
            self.tree(&root, out)?;
        }
        for (field, values) in event_view.fields(process) {
            let values = values
                .iter()
                .take(FIELD_VALUES)
                .map(|(value, hits)| format!("{} ({})", value.unwrap_or("others"), count(*hits)));
            paragraph(out, &format!("Field {field}: {}", values.collect::<Vec<_>>().join(", ")))?;
        }
        if event_view.kernel_frames_denied() {
            writeln!(out, "Kernel frames are left out: kernel.kptr_restrict hides their names.")?;
        }
        writeln!(out)
    }

    fn figures(&self, node: &Node, whole: u64, all: bool) -> String {
        let mut text = format!(
            "{:>5.1}% {:>10}",
            node.total as f64 * 100.0 / whole as f64,
            self.format_value(node.total)
        );
        if all {
            text += &format!(" {:>10}", self.format_value(node.own));
        }
        if all && self.event_view.is_time() {
            // Waits are measured, and not sampled.
            text += &format!(" {:>10}", self.format_value(node.waiting).trim_start_matches('~'));
        }
        text + " "
    }

    fn tree(&self, root: &Node, out: &mut dyn Write) -> io::Result<()> {
        let waiting = if self.event_view.is_time() { "    waiting" } else { "" };
        writeln!(out, "{:>17} {:>10}{waiting}", "total", "own")?;
        let shown = |(_, child): &(&str, &Node)| child.total >= root.total / 100 * MIN_PERCENT;
        let mut pending: Vec<_> =
            root.children().into_iter().filter(shown).rev().map(|it| (0, it)).collect();
        while let Some((depth, (name, node))) = pending.pop() {
            let start = format!(
                "{} {}",
                self.figures(node, root.total, true),
                " ".repeat(depth.min(MAX_INDENT))
            );
            writeln!(out, "{start}{}", fit(name, WIDTH.saturating_sub(start.len())))?;
            pending
                .extend(node.children().into_iter().filter(shown).rev().map(|it| (depth + 1, it)));
        }
        Ok(())
    }
}
