//! The names of the types that blocks have. A type keeps its number from one reading to the next.

use rustc_hash::FxHashMap;
use tracer_format::units;

use crate::{
    Amount, Type, TypeSource,
    image::{Image, Window},
    modules::Modules,
};

/// Larger blocks without a type are grouped by powers of two.
const MAX_EXACT_SIZE: u64 = 4096;
/// The limit on the first words whose meaning is remembered.
const MAX_REMEMBERED: usize = 1 << 20;

#[derive(Default)]
pub struct Types {
    pub all: Vec<Type>,
    /// The module that holds the vtable of each class.
    pub class_modules: FxHashMap<u32, usize>,
    by_name: FxHashMap<String, u32>,
    by_pointer: FxHashMap<u64, Option<u32>>,
    by_size: FxHashMap<u64, u32>,
}

impl Types {
    pub fn named(&mut self, name: String, source: TypeSource) -> u32 {
        *self.by_name.entry(name).or_insert_with_key(|name| {
            let (all, leaked) = (Amount::default(), Amount::default());
            self.all.push(Type { name: name.clone(), source, all, leaked });
            self.all.len() as u32 - 1
        })
    }

    /// The class whose vtable `word` points to.
    #[inline]
    pub fn of_vtable(&mut self, word: u64, image: &Image, modules: &Modules) -> Option<u32> {
        let module = word.is_multiple_of(8).then(|| modules.index_at(word))??;
        if let Some(&known) = self.by_pointer.get(&word) {
            return known;
        }
        (self.by_pointer.len() < MAX_REMEMBERED).then_some(())?;
        let name = modules.class_of(word, image.layout, &mut Window::random(image.memory));
        let class = name.map(|name| self.named(name, TypeSource::Vtable));
        self.class_modules.extend(class.map(|class| (class, module)));
        self.by_pointer.insert(word, class);
        class
    }

    #[inline]
    pub fn of_size(&mut self, size: u64) -> u32 {
        let class = if size <= MAX_EXACT_SIZE { size } else { size.next_power_of_two() };
        if let Some(&known) = self.by_size.get(&class) {
            return known;
        }
        let name = match class {
            ..=MAX_EXACT_SIZE => format!("{class}-byte blocks"),
            _ => format!("blocks of {} to {}", units::size(class / 2), units::size(class)),
        };
        let index = self.named(name, TypeSource::Size);
        self.by_size.insert(class, index);
        index
    }
}
