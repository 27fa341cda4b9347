//! The stacks of all processes on the page, as one tree of source positions.

use rustc_hash::FxHashMap;
use serde::Serialize;
use tracer_analysis::is_start_up;
use tracer_format::model::Place;

#[derive(Serialize)]
pub struct Frame {
    name: String,
    /// Absent if it is the same as `name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    full_name: Option<String>,
    /// The file and the line, or empty.
    at: String,
    is_start_up: bool,
    /// It is the marker of the blocks that are set aside.
    is_set_aside: bool,
}

impl Frame {
    pub fn of(place: &Place) -> Self {
        let name = place.short_name().into_owned();
        Self {
            full_name: (name != place.name).then(|| place.name.clone()),
            name,
            at: if place.line == 0 {
                String::new()
            } else {
                format!("{}:{}", place.file_name(), place.line)
            },
            is_start_up: !place.module.is_empty() && is_start_up(place),
            is_set_aside: place.name == tracer_analysis::SET_ASIDE_MARKER,
        }
    }
}

#[derive(Serialize)]
pub struct StackTree<'a> {
    frames: Vec<Frame>,
    /// Two numbers for each node: its index minus its parent's index, and the index of its frame.
    /// Node zero is the root.
    nodes: Vec<u32>,
    #[serde(skip)]
    numbers: FxHashMap<(&'a str, &'a str, u32), u32>,
    #[serde(skip)]
    children: FxHashMap<(u32, u32), u32>,
}

impl<'a> StackTree<'a> {
    pub fn new() -> Self {
        let root = Frame {
            name: "all".into(),
            full_name: None,
            at: String::new(),
            is_start_up: true,
            is_set_aside: false,
        };
        let (numbers, children) = Default::default();
        Self { frames: vec![root], nodes: vec![0, 0], numbers, children }
    }

    /// The node of a stack, which is given from its root to its leaf.
    pub fn node(&mut self, places: &[&'a Place]) -> u32 {
        places.iter().fold(0, |parent, place| {
            let file = if place.line == 0 { "" } else { place.file_name() };
            let frame = *self.numbers.entry((&place.name, file, place.line)).or_insert_with(|| {
                self.frames.push(Frame::of(place));
                self.frames.len() as u32 - 1
            });
            *self.children.entry((parent, frame)).or_insert_with(|| {
                let node = self.nodes.len() as u32 / 2;
                self.nodes.extend([node - parent, frame]);
                node
            })
        })
    }
}
