//! Tells a program's own Python, JavaScript and Java frames from those of its libraries and its runtime.

use tracer_format::{
    model::{Model, Place, Process},
    recording::{Language, Limit, PYTHON_OBJECTS},
};

/// The native files of the runtimes, by their names up to the first dot.
const RUNTIME_FILES: &str = "python python3 libpython3 _ctypes libffi node nodejs libnode java libjvm \
                             libjava libjli libnio libzip";
const JAVA_PACKAGES: [&str; 5] = ["java.", "javax.", "jdk.", "sun.", "com.sun."];
/// Substrings of the names of the functions that map a collected heap, and that map generated code.
const HEAP_FUNCTIONS: [&str; 9] = [
    "v8::internal::MemoryAllocator",
    "v8::internal::Heap::",
    "G1",
    "PSVirtualSpace",
    "Generation::",
    "CollectedHeap",
    "ShenandoahHeap",
    "ZPhysicalMemory",
    "Universe::",
];
const CODE_FUNCTIONS: [&str; 5] =
    ["CodeRange", "CodeHeap", "CodeCache", "Metaspace", "metaspace::"];

/// A runtime that keeps objects in a heap of its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LanguageRuntime {
    Go,
    Python,
    Node,
    Java,
}

/// What a runtime has mapped memory for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RuntimeMemory {
    Objects,
    Code,
}

impl LanguageRuntime {
    pub fn of(process: &Process) -> Option<Self> {
        let is_go = process.caveats.iter().any(|caveat| caveat.limit == Limit::GoHeap);
        let other = process.runtime.as_ref().map(|runtime| match runtime.language {
            Language::Python => Self::Python,
            Language::JavaScript => Self::Node,
            Language::Java => Self::Java,
        });
        other.or(is_go.then_some(Self::Go))
    }

    /// Whether it compiles code as it runs, and has a heap that grows in large steps.
    pub fn is_virtual_machine(self) -> bool {
        matches!(self, Self::Node | Self::Java)
    }

    /// `None` if the stack has mapped native memory.
    pub fn purpose_of(self, places: &[&Place]) -> Option<RuntimeMemory> {
        let mut native = places.iter().rev().take_while(|place| place.language().is_none());
        let has = |names: &[&str], place: &Place| names.iter().any(|it| place.name.contains(it));
        match self {
            Self::Python => is_of_objects(places).then_some(RuntimeMemory::Objects),
            Self::Go => native
                .any(|it| it.name.starts_with("runtime.sys"))
                .then_some(RuntimeMemory::Objects),
            Self::Node | Self::Java => {
                native.filter(|it| is_native_runtime(it)).find_map(|place| {
                    let code = has(&CODE_FUNCTIONS, place).then_some(RuntimeMemory::Code);
                    code.or(has(&HEAP_FUNCTIONS, place).then_some(RuntimeMemory::Objects))
                })
            }
        }
    }
}

/// Whether the stack is that of an arena of Python's small objects.
pub fn is_of_objects(places: &[&Place]) -> bool {
    places.last().is_some_and(|leaf| leaf.name == PYTHON_OBJECTS)
}

/// Whether the frame is an interpreter's or a virtual machine's own, or one of its generated stubs.
pub fn is_native_runtime(place: &Place) -> bool {
    let stem = place.module.split('.').next().unwrap_or_default();
    stem.is_empty() || RUNTIME_FILES.split(' ').any(|known| known == stem)
}

/// Whether the frame is in an extension module of Python or an add-on of Node.
pub fn is_extension(place: &Place) -> bool {
    [".cpython-", ".abi3.", ".node"].iter().any(|part| place.module.contains(part))
}

/// From the least to the most likely to be where a fault can be fixed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Author {
    Runtime,
    /// An installed package, or the script in `bin` that starts one.
    Package,
    Program,
}

fn author(place: &Place) -> Option<Author> {
    let (file, name) = (&place.file, &place.name);
    let is_launcher = file.strip_suffix(place.file_name()).is_some_and(|it| it.ends_with("/bin/"))
        && name == "<module>";
    Some(match place.language().filter(|_| !name.starts_with('['))? {
        Language::Python if file.contains("-packages/") || is_launcher => Author::Package,
        Language::Python if file.starts_with('<') || file.contains("/python3.") => Author::Runtime,
        Language::JavaScript if file.contains("/node_modules/") => Author::Package,
        Language::JavaScript if file.is_empty() || file.starts_with("node:") => Author::Runtime,
        Language::Java if JAVA_PACKAGES.iter().any(|it| name.starts_with(it)) => Author::Runtime,
        _ => Author::Program,
    })
}

/// The innermost frame of an installed package, if the program's own frame has called one. That
/// frame may be no more than the script that starts the package.
pub fn called_package<'a>(places: &[&'a Place]) -> Option<&'a Place> {
    let inner = &places[own_frame(places)? + 1..];
    inner.iter().copied().rfind(|place| author(place) == Some(Author::Package))
}

pub fn is_standard_library(place: &Place) -> bool {
    author(place) == Some(Author::Runtime)
}

/// The index of the innermost of the frames that are most the program's own. `None` for a native stack.
pub fn own_frame(places: &[&Place]) -> Option<usize> {
    let authors = places.iter().enumerate().filter_map(|(at, place)| Some((author(place)?, at)));
    authors.max().map(|(_, at)| at)
}

/// Why a process's stacks lack its language's frames and what to do about it, as a clause.
pub fn missing_frames(model: &Model, process: &Process) -> Option<String> {
    let runtime = process.runtime.as_ref()?;
    if let Some(obstacle) = &runtime.obstacle {
        return Some(format!("its stacks have no Python frames, since {obstacle}"));
    }
    let has_names = model.stacks.paths(runtime.language.module()).next().is_some();
    match runtime.language {
        Language::JavaScript if !has_names => Some(
            "its JavaScript frames have no names: start node with --perf-basic-prof \
             --interpreted-frames-native-stack"
                .into(),
        ),
        Language::Java if !has_names => {
            Some(format!("its Java frames have no names: {}", how_to_name_java(process.pid)))
        }
        _ => None,
    }
}

/// A clause. The JVM's map has only the methods that are compiled when it is written.
pub fn how_to_name_java(pid: u32) -> String {
    format!(
        "start java with -XX:+PreserveFramePointer, and run `jcmd {pid} Compiler.perfmap` just before \
         the trace ends"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each frame is `file:name`.
    fn blamed(language: Language, frames: &str) -> String {
        let place = |frame: &str| {
            let (file, name) = frame.rsplit_once(':').unwrap();
            Place { file: file.into(), module: language.module().into(), ..Place::marker(name) }
        };
        let places = Vec::from_iter(frames.split(' ').map(place));
        places[own_frame(&Vec::from_iter(&places)).unwrap()].name.clone()
    }

    #[test]
    fn programs_own_frame_goes_before_a_packages_and_that_before_the_standard_librarys() {
        let installed = "/usr/bin/serve:<module> /lib/python3.11/site-packages/a.py:get /lib/python3.11/json.py:loads";
        assert_eq!(blamed(Language::Python, installed), "get");
        assert_eq!(blamed(Language::Python, &format!("/srv/a.py:main {installed}")), "main");
        assert_eq!(blamed(Language::Python, "<string>:<module> :[marker]"), "<module>");
        assert_eq!(
            blamed(Language::JavaScript, "/a.js:keep /node_modules/b.js:f node:buffer:alloc"),
            "keep"
        );
        assert_eq!(
            blamed(Language::Java, ":App.main :App.keep :java.nio.ByteBuffer.allocateDirect"),
            "App.keep"
        );
    }
}
