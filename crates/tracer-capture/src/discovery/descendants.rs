//! Takes in the descendants that a process had before it was traced.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use tracer_linux::procfs;

use crate::control::SharedController;

/// Starts on each descendant of `roots`, which must be traced already, and returns the new pids.
///
/// A backend follows the forks of a process from the moment that it starts on it. So a process
/// can be missed only if its parent forked it after the listing and before that start, and the
/// next listing has it. The listing is repeated until it has no process that needs starting on.
pub fn adopt(controller: &SharedController, roots: &[u32], alert: &dyn Fn(String)) -> Vec<u32> {
    let (mut adopted, mut tried) = (Vec::new(), FxHashSet::default());
    let mut roots = roots.to_vec();
    loop {
        let known = adopted.len();
        for pid in list(&roots).into_iter().filter(|&pid| tried.insert(pid)) {
            let outcome = controller.lock().adopt(pid);
            match outcome {
                Ok(is_new) => adopted.extend(is_new.then_some(pid)),
                Err(_) if procfs::live_thread(pid, |_| false).is_none() => {}
                Err(error) => {
                    alert(format!("cannot attach to {} ({pid}): {error:#}", procfs::name(pid)))
                }
            }
        }
        if adopted.len() == known {
            return adopted;
        }
        // These stay in the tree even if their parents exit meanwhile.
        roots.extend(&adopted[known..]);
    }
}

/// Parents come before their children. The tracer and its own descendants are left out.
fn list(roots: &[u32]) -> Vec<u32> {
    let mut children: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
    for pid in procfs::processes().filter(|&pid| pid != std::process::id()) {
        procfs::parent(pid).into_iter().for_each(|it| children.entry(it).or_default().push(pid));
    }
    let (mut found, mut pending) = (Vec::new(), VecDeque::from(roots.to_vec()));
    while let Some(parent) = pending.pop_front() {
        let direct = children.remove(&parent).unwrap_or_default();
        found.extend(&direct);
        pending.extend(direct);
    }
    found
}
