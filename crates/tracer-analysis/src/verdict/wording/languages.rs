//! What findings say in a process that has a language's runtime.

use tracer_format::recording::Language;

use super::{Context, share};
use crate::{
    languages::{LanguageRuntime, RuntimeMemory, how_to_name_java},
    verdict::{conclusion::Diagnosis, evidence::Attribution},
};

/// What some mappings are, as the start of a sentence.
pub fn subject(purpose: Option<RuntimeMemory>, context: &Context) -> &'static str {
    match (purpose, context.runtime) {
        (None, _) => "Its own mappings",
        (Some(_), Some(LanguageRuntime::Python)) => "Python's small objects",
        (Some(RuntimeMemory::Objects), _) => "Its garbage-collected heap",
        (Some(RuntimeMemory::Code), _) => "Its compiled code and class data",
    }
}

/// A clause on where they come from. The stack that enlarges a collected heap says nothing of that.
pub fn origin(purpose: Option<RuntimeMemory>, from: &Attribution, context: &Context) -> String {
    match (purpose, context.runtime) {
        (Some(_), Some(LanguageRuntime::Python)) if from.function.starts_with('[') => {
            ", from a line that no sample has found".into()
        }
        (None, _) | (_, Some(LanguageRuntime::Python)) => format!(", {}", share(from)),
        (Some(RuntimeMemory::Objects), _) => ", and some of it may be garbage".into(),
        (Some(RuntimeMemory::Code), _) => String::new(),
    }
}

/// `None` where the advice for any program will do.
pub fn next_step(diagnosis: &Diagnosis, from: &Attribution, context: &Context) -> Option<String> {
    let (runtime, site, pid) = (context.runtime?, &from.site, context.pid);
    let through = from.package.map(|it| format!(" through {}", it.located())).unwrap_or_default();
    let heap_tool = match runtime {
        LanguageRuntime::Go => "take a heap profile with its own pprof".into(),
        LanguageRuntime::Python => "trace it for longer, or run it with PYTHONMALLOC=malloc".into(),
        LanguageRuntime::Node => {
            "start node with --heapsnapshot-signal=SIGUSR2, and compare two heap snapshots".into()
        }
        LanguageRuntime::Java => format!("compare two runs of `jcmd {pid} GC.class_histogram`"),
    };
    let (is_native, purpose) = match *diagnosis {
        Diagnosis::MappingsGrowing { purpose, .. } | Diagnosis::MappedUntilExit { purpose, .. } => {
            (purpose.is_none(), purpose)
        }
        Diagnosis::BlocksGrowing
        | Diagnosis::BlocksFilling { .. }
        | Diagnosis::GrewUntilExit { .. }
        | Diagnosis::UnfreedAtExit => (true, None),
        _ => (false, None),
    };
    let is_of_objects = purpose == Some(RuntimeMemory::Objects);
    Some(match (diagnosis, from.language) {
        _ if context.proved.lost_bytes > from.amount.bytes / 2 => return None,
        (Diagnosis::MayBeGarbage, _) => {
            format!("Trace it for a minute or more. To see which objects stay, {heap_tool}.")
        }
        (_, Some(Language::Python))
            if (is_native || is_of_objects) && !from.function.starts_with('[') =>
        {
            format!(
                "Find what still refers to the objects that {site} makes{through}, and bound that list, dict or cache."
            )
        }
        (_, Some(Language::JavaScript)) if is_native => format!(
            "That is native memory, such as Buffers, outside the JavaScript heap. Release or bound what {site} makes{through}."
        ),
        (_, Some(Language::Java)) if is_native && from.is_standard_library => format!(
            "That is native memory, which -Xmx does not limit. To see who calls {site}, {}.",
            how_to_name_java(pid)
        ),
        (_, Some(Language::Java)) if is_native => format!(
            "That is native memory, such as direct buffers or Inflaters, which -Xmx does not limit. Close or bound what {site} makes{through}."
        ),
        _ if is_native && let Some(missing) = &context.missing_frames => {
            format!("That is outside the language's own heap, and {missing}.")
        }
        _ if is_of_objects => format!("To see which objects stay, {heap_tool}."),
        _ if purpose == Some(RuntimeMemory::Code) && runtime == LanguageRuntime::Node => {
            "Look for code that is generated without end, as by eval or new Function.".into()
        }
        _ if purpose == Some(RuntimeMemory::Code) => format!(
            "Look for classes that are generated without end: `jcmd {pid} VM.classloader_stats` counts them."
        ),
        (Diagnosis::UnexplainedGrowth { .. } | Diagnosis::GrowthBeyondHeap { .. }, _)
            if runtime != LanguageRuntime::Python =>
        {
            format!(
                "That is most likely its garbage-collected heap. To see which objects stay, {heap_tool}."
            )
        }
        _ => return None,
    })
}
