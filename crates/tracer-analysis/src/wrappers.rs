//! Tells allocation wrappers by how they are used, so that a finding names their callers.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    model::{Model, Place, Process},
};

use crate::runtime::{in_program, innermost_program_frame};

/// Wrappers are rarely nested more deeply, and a caller further out says little about a block.
const MAX_NESTING: usize = 3;
/// Two callers ask for different sizes if their mean sizes differ by this factor.
const SIZE_FACTOR: u64 = 2;
/// The stacks of a larger process are not all read.
const MAX_SITES: usize = 20_000;

/// For each line near an allocation, what it has allocated for each calling function.
#[derive(Default)]
pub struct Wrappers<'a>(FxHashMap<&'a Place, FxHashMap<&'a str, Amount>>);

impl<'a> Wrappers<'a> {
    pub fn of(model: &'a Model, process: &Process) -> Self {
        let mut wrappers = Self::default();
        for (&(_, stack), site) in process.heap.sites.iter().take(MAX_SITES) {
            wrappers.add(&model.stacks.places(stack), site.allocated);
        }
        wrappers
    }

    fn add(&mut self, places: &[&'a Place], allocated: Amount) {
        let own = places.get(..=innermost_program_frame(places)).unwrap_or_default();
        for pair in own.windows(2).rev().take(MAX_NESTING) {
            *self.0.entry(pair[1]).or_default().entry(&pair[0].name).or_default() += allocated;
        }
    }

    /// The index of the innermost frame that decides what a block is for.
    pub fn blamed_frame(&self, places: &[&Place]) -> usize {
        let innermost = innermost_program_frame(places);
        let is_passed_over = |at: usize| {
            at > 0
                && in_program(places[at - 1])
                && (self.passes_sizes_on(places[at]) || is_helper(places[at], places[at - 1]))
        };
        let outermost = innermost.saturating_sub(MAX_NESTING);
        (outermost..=innermost).rfind(|&at| !is_passed_over(at)).unwrap_or(outermost)
    }

    /// A line whose block size depends on its caller was given that size.
    fn passes_sizes_on(&self, place: &Place) -> bool {
        let callers = self.0.get(place).into_iter().flat_map(|callers| callers.values());
        let sizes = callers.filter_map(|amount| amount.bytes.checked_div(amount.blocks));
        let extremes = sizes.clone().min().zip(sizes.max());
        extremes.is_some_and(|(smallest, largest)| largest / SIZE_FACTOR >= smallest.max(1))
    }
}

/// A plain function that a header defines for other files is a helper, even if only one of them uses it.
fn is_helper(place: &Place, caller: &Place) -> bool {
    let name = place.name.split('(').next().unwrap_or_default();
    place.file.ends_with(".h") && place.file != caller.file && !name.contains("::")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each frame is `file:name`. The stacks have one block each, and the first is blamed.
    fn blamed(stacks: &[(&str, u64)]) -> String {
        let place = |frame: &str| {
            let (file, name) = frame.split_once(':').unwrap();
            Place { file: file.into(), ..Place::marker(name) }
        };
        let parsed: Vec<Vec<_>> =
            stacks.iter().map(|(it, _)| it.split(' ').map(place).collect()).collect();
        let mut wrappers = Wrappers::default();
        for (places, &(_, size)) in parsed.iter().zip(stacks) {
            wrappers.add(&Vec::from_iter(places), Amount::exact(1, size));
        }
        parsed[0][wrappers.blamed_frame(&Vec::from_iter(&parsed[0]))].name.clone()
    }

    #[test]
    fn function_is_passed_over_only_if_its_callers_choose_the_size() {
        let [load, parse] = ["a.c:main a.c:load a.c:grab", "a.c:main a.c:parse a.c:grab"];
        assert_eq!(blamed(&[(load, 4000), (parse, 30)]), "load");
        assert_eq!(blamed(&[(load, 30), (parse, 30)]), "grab");
        assert_eq!(blamed(&[(load, 4000)]), "grab");
    }

    #[test]
    fn plain_function_of_a_header_is_passed_over_and_a_method_is_not() {
        assert_eq!(blamed(&[("a.c:main a.c:load util.h:zeroed", 8)]), "load");
        assert_eq!(blamed(&[("a.cc:main cache.h:Cache::remember()", 8)]), "Cache::remember()");
    }
}
