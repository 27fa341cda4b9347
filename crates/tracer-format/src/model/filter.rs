//! Filters a model by process, thread and function, and groups its threads by name.
//!
//! Every output format reads the filtered model, so the formats agree. A filtered process keeps an
//! unfiltered copy of itself, because a verdict on part of a process would be wrong.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use rustc_hash::FxHashMap;

use super::{Model, Process, Thread};
use crate::{
    amount::Amount,
    ids::{StackId, ThreadId},
};

const MAX_SUGGESTIONS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    /// Each pattern for a process or thread is an id, a name, or a prefix followed by `*`.
    pub processes: Vec<String>,
    pub threads: Vec<String>,
    /// Substrings, of which one must occur in a function name in the stack.
    pub functions: Vec<String>,
    pub group_threads: bool,
}

fn matches_pattern(pattern: &str, id: u32, name: &str) -> bool {
    let begins = pattern.strip_suffix('*').is_some_and(|start| name.starts_with(start));
    begins || pattern == name || pattern.parse() == Ok(id)
}

fn allows(patterns: &[String], id: u32, name: &str) -> bool {
    patterns.is_empty() || patterns.iter().any(|it| matches_pattern(it, id, name))
}

/// A thread's name without the trailing number that distinguishes the threads of a pool.
pub fn thread_group_name(name: &str) -> &str {
    name.trim_end_matches(|letter: char| letter.is_ascii_digit())
}

impl Filter {
    pub fn apply<'a>(&self, model: &'a Model) -> Cow<'a, Model> {
        if *self == Self::default() {
            return Cow::Borrowed(model);
        }
        let mut part = model.clone();
        part.missed = model.missed();
        part.processes
            .retain(|_, it| model.is_listed(it) && allows(&self.processes, it.pid, &it.name));
        let mut stacks: FxHashMap<StackId, bool> = FxHashMap::default();
        let mut has_function = |stack| {
            let named = |name: &str| self.functions.iter().any(|it| name.contains(it));
            self.functions.is_empty()
                || *stacks
                    .entry(stack)
                    .or_insert_with(|| model.stacks.places(stack).iter().any(|it| named(&it.name)))
        };
        for process in part.processes.values_mut() {
            let unfiltered = Arc::new(process.clone());
            let groups = if self.group_threads {
                self.group(model, &unfiltered, &mut part.threads)
            } else {
                Default::default()
            };
            let group = |thread| groups.get(&thread).copied().unwrap_or(thread);
            let mut kept =
                |(thread, stack)| self.keeps(model.thread(thread)) && has_function(stack);
            process.threads.retain(|&it| self.keeps(model.thread(it)));
            process.threads = process.threads.iter().map(|&it| group(it)).collect();
            process.threads.sort();
            process.threads.dedup();
            process.profile.clear();
            for (&(source, thread, stack), &value) in
                unfiltered.profile.iter().filter(|&(&(_, thread, stack), _)| kept((thread, stack)))
            {
                let sum = process.profile.entry((source, group(thread), stack)).or_default();
                *sum = sum.saturating_add(value);
            }
            for (layer, layer_totals) in unfiltered.all_layers() {
                *process.layer_totals_mut(layer) = layer_totals.filtered(&mut kept, &group);
            }
            process.inspection.iter_mut().for_each(|it| it.filter(&mut kept, &group));
            process.by_function = !self.functions.is_empty();
            let unattributed_bytes =
                unfiltered.heap.sites.iter().filter(|&(&(thread, stack), _)| {
                    self.keeps(model.thread(thread))
                        && !kept((thread, stack))
                        && !model.stacks.is_whole(stack)
                });
            process.unattributed_bytes =
                unattributed_bytes.map(|(_, site)| site.live()).sum::<Amount>().bytes;
            process.unfiltered = Some(unfiltered);
        }
        Cow::Owned(part)
    }

    fn keeps(&self, thread: &Thread) -> bool {
        allows(&self.threads, thread.tid, &thread.name)
    }

    /// Adds one thread for each group, and returns a map from each member to its group. Exited and
    /// running threads are grouped separately, because only exited threads have outlived blocks.
    fn group(
        &self,
        model: &Model,
        process: &Process,
        threads: &mut BTreeMap<ThreadId, Thread>,
    ) -> FxHashMap<ThreadId, ThreadId> {
        let mut groups: BTreeMap<_, Vec<&Thread>> = BTreeMap::new();
        for it in model.threads(process).filter(|it| self.keeps(it)) {
            groups
                .entry((
                    thread_group_name(&it.name),
                    it.exited(),
                    model.is_outlived(process, it.id),
                ))
                .or_default()
                .push(it);
        }
        let mut group_of = FxHashMap::default();
        for ((group_name, ..), members) in
            groups.into_iter().filter(|(_, members)| members.len() > 1)
        {
            let last = threads.last_key_value().map_or(0, |(id, _)| id.0);
            let Some(id) = Some(ThreadId(last + 1)).filter(|&id| id != ThreadId::UNKNOWN) else {
                break;
            };
            let (all, first) = (|| members.iter(), members[0]);
            let alike = all().all(|it| it.name == first.name);
            threads.insert(
                id,
                Thread {
                    id,
                    name: if alike { first.name.clone() } else { format!("{group_name}*") },
                    exit: all().filter_map(|it| it.exit).max(),
                    counted: all().map(|it| it.counted).sum(),
                    count: model.count_threads(all().map(|it| it.id)),
                    ..*first
                },
            );
            group_of.extend(all().map(|it| (it.id, id)));
        }
        group_of
    }

    /// An error message if a pattern matches nothing. An empty report would look like a clean
    /// result.
    pub fn unmatched_pattern(&self, model: &Model) -> Option<String> {
        let processes: Vec<_> = model.processes().map(|it| (it.pid, &it.name[..])).collect();
        let chosen = model.processes().filter(|it| allows(&self.processes, it.pid, &it.name));
        let threads: Vec<_> =
            chosen.flat_map(|it| model.threads(it)).map(|it| (it.tid, &it.name[..])).collect();
        for (kind, patterns, known) in
            [("process", &self.processes, processes), ("thread", &self.threads, threads)]
        {
            if let Some(pattern) = patterns.iter().find(|&pattern| {
                !known.iter().any(|&(id, name)| matches_pattern(pattern, id, name))
            }) {
                let mut known: Vec<_> = known.iter().map(|&(_, name)| name).collect();
                known.sort();
                known.dedup_by_key(|it| thread_group_name(it));
                known.truncate(MAX_SUGGESTIONS);
                return Some(format!(
                    "no {kind} matches {pattern}; give --{kind} an id, or a name such as {}",
                    known.join(", ")
                ));
            }
        }
        let absent = self.functions.iter().find(|it| !model.stacks.mentions(it))?;
        Some(format!(
            "no stack has a function with {absent} in its name; --format folded lists those that there are"
        ))
    }

    /// Describes what the filter keeps, as a phrase that follows "only".
    pub fn describe(&self) -> Option<String> {
        let parts = [
            ("process", &self.processes),
            ("thread", &self.threads),
            ("stacks through", &self.functions),
        ];
        let parts = parts.into_iter().filter(|(_, patterns)| !patterns.is_empty());
        let parts: Vec<_> =
            parts.map(|(kind, patterns)| format!("{kind} {}", patterns.join(" or "))).collect();
        (!parts.is_empty()).then(|| crate::escape::text(parts.join(", ")))
    }
}
