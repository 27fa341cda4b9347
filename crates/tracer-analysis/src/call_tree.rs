//! Call trees of the stacks of perf events.

use std::{borrow::Cow, cmp::Reverse, collections::BTreeMap};

use crate::event_view::Line;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From each thread's first frame to what it called.
    TopDown,
    /// From the innermost frames to their callers.
    BottomUp,
}

#[derive(Default)]
pub struct Node<'a> {
    /// The sum of all stacks that pass through here.
    pub total: u64,
    /// The part in which this function was the innermost.
    pub own: u64,
    /// The part that was spent off the CPU.
    pub waiting: u64,
    children: BTreeMap<Cow<'a, str>, Node<'a>>,
}

impl<'a> Node<'a> {
    /// Adds a stack, under `label` if one is given.
    pub fn add(&mut self, label: Option<&'a str>, line: &Line<'a>, direction: Direction) {
        let last = line.places.len().saturating_sub(1);
        let mut path: Vec<_> =
            line.places.iter().enumerate().map(|(at, it)| (it.short_name(), at == last)).collect();
        if direction == Direction::BottomUp {
            path.reverse();
        }
        let mut node = self;
        node.count(line, false);
        for (name, innermost) in label.map(|label| (label.into(), false)).into_iter().chain(path) {
            node = node.children.entry(name).or_default();
            node.count(line, innermost);
        }
    }

    fn count(&mut self, line: &Line, innermost: bool) {
        self.total = self.total.saturating_add(line.value);
        self.own = self.own.saturating_add(line.value * u64::from(innermost));
        self.waiting = self.waiting.saturating_add(line.value * u64::from(line.waiting));
    }

    /// The largest first.
    pub fn children(&self) -> Vec<(&str, &Self)> {
        let mut children: Vec<_> =
            self.children.iter().map(|(name, node)| (&**name, node)).collect();
        children.sort_by_key(|(_, child)| Reverse(child.total));
        children
    }
}

/// A deep tree would overflow the stack if it were dropped by recursion.
impl Drop for Node<'_> {
    fn drop(&mut self) {
        let mut pending = vec![std::mem::take(&mut self.children)];
        while let Some(children) = pending.pop() {
            pending.extend(
                children.into_values().map(|mut child| std::mem::take(&mut child.children)),
            );
        }
    }
}
