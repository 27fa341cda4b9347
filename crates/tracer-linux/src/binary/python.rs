//! Recognizes CPython in a file, and finds the layout of its structs.
//!
//! It uses only exported symbols, so a stripped file will do.

use std::path::Path;

use rustc_hash::FxHashMap;
use tracer_common::python::{ABSENT, Interpreter, Layout};

use super::{Binary, Elf, Function};
use crate::procfs::Mapping;

const SUPPORTED: &str = "only releases of CPython 3.9 to 3.14 are known";

/// The offsets are `offsetof` in each version's headers, for a 64-bit CPU.
const PYTHON_3_9: Layout = Layout {
    minor_version: 9,
    first_interpreter: 32,
    next_interpreter: 0,
    first_thread: 8,
    next_thread: 8,
    thread_id: 176,
    thread_frame: 24,
    indirect_frame: ABSENT,
    caller: 24,
    code: 32,
    position: 104,
    // Every frame is entered from C, so any byte that does not change will do.
    mark: 32,
    codeless_mark: ABSENT,
    file: 104,
    name: 112,
    line_table: 120,
    first_line: 40,
    instructions: ABSENT,
    ascii_text: 48,
    other_text: 72,
};
const PYTHON_3_10: Layout = Layout { minor_version: 10, position: 96, ..PYTHON_3_9 };
const PYTHON_3_11: Layout = Layout {
    minor_version: 11,
    first_interpreter: 40,
    first_thread: 16,
    thread_id: 152,
    thread_frame: 56,
    indirect_frame: 8,
    caller: 48,
    position: 56,
    mark: 68,
    file: 112,
    name: 128,
    line_table: 136,
    first_line: 72,
    instructions: 184,
    ..PYTHON_3_9
};
const PYTHON_3_12: Layout = Layout {
    minor_version: 12,
    first_thread: 72,
    thread_id: 136,
    indirect_frame: 0,
    caller: 8,
    code: 0,
    mark: 70,
    codeless_mark: 3,
    first_line: 68,
    instructions: 192,
    ascii_text: 40,
    other_text: 56,
    ..PYTHON_3_11
};

/// From 3.13 on, `_PyRuntime` begins with `_Py_DebugOffsets`. These are the indices of its words that
/// have the offsets, in the order in which [`published_layout`] takes them.
const PUBLISHED_3_13: [usize; 16] = [5, 8, 9, 21, 24, 23, 29, 30, 31, 33, 35, 37, 38, 39, 43, 70];
const PUBLISHED_3_14: [usize; 16] = [5, 8, 9, 24, 27, 26, 32, 33, 34, 36, 40, 42, 43, 44, 48, 80];
const PUBLISHED_WORDS: usize = 81;

const SYMBOLS: [&str; 10] = [
    "_PyEval_EvalFrameDefault",
    "_PyRuntime",
    "Py_Version",
    "PyGILState_GetThisThreadState",
    "PyMem_GetAllocator",
    "PyMem_SetAllocator",
    // These are new in 3.9, 3.10 and 3.11, and the last is only in a build whose objects are larger.
    "PyFrame_GetCode",
    "Py_NewRef",
    "PyFrame_GetLasti",
    "PyModule_Create2TraceRefs",
];

pub struct Python {
    /// The function that runs Python code.
    pub evaluator: Function,
    /// With the addresses of the file.
    interpreter: Interpreter,
}

impl Python {
    pub(super) fn find(elf: &Elf, path: &Path) -> Option<Result<Self, String>> {
        // Reading the symbols of every file would be slow.
        let is_named = path.file_name()?.to_string_lossy().contains("python");
        (is_named || elf.has_section(".PyRuntime")).then_some(())?;
        let mut found = FxHashMap::default();
        let mut note = |name: &[u8], address, size| {
            let known = SYMBOLS.into_iter().find(|it| it.as_bytes() == name);
            found.extend(known.map(|name| (name, Function { address, size })));
        };
        elf.symbols(|name, it| it.into_iter().for_each(|it| note(name, it.address, it.size)));
        elf.variables(|name, it| note(name, it.address, it.size));
        let evaluator = *found.get("_PyEval_EvalFrameDefault")?;
        let address = |name: &str| found.get(name).map(|it| it.address);
        Some(interpreter(elf, address).map(|interpreter| Self { evaluator, interpreter }))
    }

    /// The interpreter of a process, if `mapping` is the part of the file that has its code.
    pub fn loaded(binary: &Binary, mapping: &Mapping) -> Option<Interpreter> {
        let &Self { evaluator, interpreter: mut it } = binary.python()?.ok()?;
        let inside = binary.elf.offset_of(evaluator.address)?.checked_sub(mapping.offset)?;
        let address = mapping.range.start.checked_add(inside);
        let bias = address.filter(|it| mapping.range.contains(it))?.wrapping_sub(evaluator.address);
        let functions = [&mut it.this_thread, &mut it.get_allocator, &mut it.set_allocator];
        for address in functions.into_iter().chain([&mut it.runtime, &mut it.start, &mut it.end]) {
            *address = address.wrapping_add(bias);
        }
        Some(it)
    }
}

fn words<const N: usize>(elf: &Elf, address: u64) -> Option<[u64; N]> {
    let bytes = elf.loaded(address, 8 * N as u64)?;
    let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    words.collect::<Vec<_>>().try_into().ok()
}

fn interpreter(elf: &Elf, address: impl Fn(&str) -> Option<u64>) -> Result<Interpreter, String> {
    let needed = |name| address(name).ok_or(format!("its Python does not export {name}"));
    let version = address("Py_Version").and_then(|address| words(elf, address));
    let layout = match version.map(|[version]| (version as u32).to_be_bytes()) {
        _ if address("PyModule_Create2TraceRefs").is_some() => {
            return Err("its Python is built with Py_TRACE_REFS".into());
        }
        // The last byte is 0xf0 in a release.
        Some([3, 11, _, 0xf0]) => PYTHON_3_11,
        Some([3, 12, _, 0xf0]) => PYTHON_3_12,
        Some([3, minor @ (13 | 14), _, 0xf0]) => {
            let published = words(elf, needed("_PyRuntime")?);
            published_layout(minor, published.unwrap_or([0; _]))?
        }
        Some([major, minor, ..]) => {
            return Err(format!("its Python is a build of {major}.{minor}, and {SUPPORTED}"));
        }
        None if address("PyFrame_GetLasti").is_some() => {
            return Err("its Python does not export Py_Version".into());
        }
        None if address("Py_NewRef").is_some() => PYTHON_3_10,
        None if address("PyFrame_GetCode").is_some() => PYTHON_3_9,
        None => return Err(format!("its Python is older than 3.9, and {SUPPORTED}")),
    };
    let this_thread = needed("PyGILState_GetThisThreadState")?;
    let [this_thread_code] = words(elf, this_thread & !7).ok_or("its Python cannot be read")?;
    Ok(Interpreter {
        layout,
        runtime: needed("_PyRuntime")?,
        start: elf.segments.first().map_or(0, |segment| segment.address),
        end: elf.end,
        this_thread,
        this_thread_code,
        get_allocator: needed("PyMem_GetAllocator")?,
        set_allocator: needed("PyMem_SetAllocator")?,
    })
}

fn published_layout(minor: u8, words: [u64; PUBLISHED_WORDS]) -> Result<Layout, &'static str> {
    let [cookie, _, is_free_threaded, ..] = words;
    if cookie.to_le_bytes() != *b"xdebugpy" {
        return Err("its Python does not publish the layout of its structs");
    } else if is_free_threaded != 0 {
        return Err("its Python is a free-threaded build");
    }
    let indices = if minor == 13 { PUBLISHED_3_13 } else { PUBLISHED_3_14 };
    let offset = |field: usize| words[indices[field]] as u32;
    Ok(Layout {
        minor_version: minor.into(),
        first_interpreter: offset(0),
        next_interpreter: offset(1),
        first_thread: offset(2),
        next_thread: offset(3),
        thread_id: offset(4),
        thread_frame: offset(5),
        indirect_frame: ABSENT,
        caller: offset(6),
        code: offset(7),
        position: offset(8),
        mark: offset(9),
        codeless_mark: PYTHON_3_12.codeless_mark,
        file: offset(10),
        name: offset(11),
        line_table: offset(12),
        first_line: offset(13),
        instructions: offset(14),
        ascii_text: offset(15),
        other_text: offset(15).wrapping_add(PYTHON_3_12.other_text - PYTHON_3_12.ascii_text),
    })
}
