//! Tells allocation wrappers by how they are used, so that a finding names their callers.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    model::{Model, Place, Process},
};

use crate::{
    languages::{is_extension, own_frame},
    runtime::{in_program, innermost_program_frame},
};

/// Wrappers are rarely nested more deeply, and a caller further out says little about a block.
const MAX_NESTING: usize = 3;
/// In a stripped file, an exported function stands for this many unnamed ones that it calls.
const MAX_UNNAMED: usize = 8;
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
        for pair in candidates(places).windows(2).take(MAX_NESTING) {
            let (place, caller) = (places[pair[0]], places[pair[1]]);
            *self.0.entry(place).or_default().entry(&caller.name).or_default() += allocated;
        }
    }

    /// The index of the innermost frame that decides what a block is for. An extension module makes
    /// objects for its caller, but a plain library with lines is the program's own or can be looked into.
    pub fn blamed_frame(&self, places: &[&Place]) -> usize {
        self.either_frame(places, |native| native.line > 0 && !is_extension(native))
    }

    /// The same for a lost block, which only native code can lose.
    pub fn frame_that_lost(&self, places: &[&Place]) -> usize {
        self.either_frame(places, |_| true)
    }

    /// `is_to_blame` decides on the innermost native frame inside a stack's Python, JavaScript or Java.
    fn either_frame(&self, places: &[&Place], is_to_blame: impl Fn(&Place) -> bool) -> usize {
        let Some(own) = own_frame(places) else { return self.native_frame(places) };
        let innermost = innermost_program_frame(places);
        let first =
            places.iter().rposition(|it| it.language().is_some() && !it.name.starts_with('['));
        match first.map(|caller| caller + 1) {
            Some(first) if first <= innermost && is_to_blame(places[innermost]) => {
                first + self.native_frame(&places[first..=innermost])
            }
            _ => own,
        }
    }

    fn native_frame(&self, places: &[&Place]) -> usize {
        let candidates = candidates(places);
        let wrappers = candidates.windows(2).take_while(|pair| {
            let (place, caller) = (places[pair[0]], places[pair[1]]);
            in_program(caller) && (self.passes_sizes_on(place) || is_helper(place, caller))
        });
        candidates[wrappers.count()]
    }

    /// A line whose block size depends on its caller was given that size.
    fn passes_sizes_on(&self, place: &Place) -> bool {
        let callers = self.0.get(place).into_iter().flat_map(|callers| callers.values());
        let sizes = callers.filter_map(|amount| amount.bytes.checked_div(amount.blocks));
        let extremes = sizes.clone().min().zip(sizes.max());
        extremes.is_some_and(|(smallest, largest)| largest / SIZE_FACTOR >= smallest.max(1))
    }
}

/// The index of the frame by which a report names a stack.
pub fn headline_frame(places: &[&Place]) -> usize {
    match own_frame(places) {
        Some(_) => Wrappers::default().blamed_frame(places),
        None => innermost_program_frame(places),
    }
}

/// The indices of the frames that may be blamed, from the program's innermost outwards. Never empty.
fn candidates(places: &[&Place]) -> Vec<usize> {
    let named_caller = |at: usize| {
        let module = &places.get(at)?.module;
        let mut callers = (0..=at).rev().take_while(|&it| places[it].module == *module);
        callers.by_ref().take(MAX_UNNAMED + 1).find(|&it| places[it].has_symbol())
    };
    let named = |at| named_caller(at).filter(|&it| in_program(places[it])).unwrap_or(at);
    let innermost = named(innermost_program_frame(places));
    let outwards = std::iter::successors(Some(innermost), |at| at.checked_sub(1).map(named));
    outwards.take(MAX_NESTING + 1).collect()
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
    fn unnamed_frame_gives_way_to_a_caller_with_a_name() {
        assert_eq!(blamed(&[(":main :insert :+0x10 :+0x20", 8)]), "insert");
        assert_eq!(blamed(&[(":_start :+0x10 :+0x20", 8)]), "+0x20");
    }

    #[test]
    fn plain_function_of_a_header_is_passed_over_and_a_method_is_not() {
        assert_eq!(blamed(&[("a.c:main a.c:load util.h:zeroed", 8)]), "load");
        assert_eq!(blamed(&[("a.cc:main cache.h:Cache::remember()", 8)]), "Cache::remember()");
    }
}
