//! The main loop of the symbolizer process, which parses debug data in a sandbox.
//!
//! A target controls its own files. It can truncate one while it is mapped, and its DWARF can
//! decompress without end or link to any path. So the parser runs in a confined process that is
//! allowed to crash.

use std::{
    io,
    os::unix::ffi::OsStrExt,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use blazesym::symbolize::{self as blaze, CodeInfo, Input, Sym, Symbolized, source};
use rustc_hash::FxHashMap;
use tracer_format::recording::Symbol;
use tracer_linux::sys::sandbox;

use crate::{
    layouts,
    linked_dwarf::LinkedDwarf,
    protocol::{self, LinkedLookup, Lookup, MAX_INLINED, Query, Request, receive, send},
};

/// The tracer executable runs as the symbolizer process when `argv[0]` is this name.
pub const NAME: &str = "tracer-symbols";

static CAN_SERVE: AtomicBool = AtomicBool::new(false);

/// Whether this process was started as the symbolizer. If so, the caller must call [`serve`].
pub fn is_requested() -> bool {
    CAN_SERVE.store(true, Relaxed);
    std::env::args_os().next().is_some_and(|name| name == NAME)
}

/// Whether this executable calls [`is_requested`]. Any other, such as a test, would run its own
/// `main` in the child, and could start copies of itself without end.
pub(crate) fn can_serve() -> bool {
    CAN_SERVE.load(Relaxed)
}

/// Answers requests on standard input until the parent closes it.
pub fn serve() -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(NAME)?);
    // When memory is short, the kernel ends this process before any target.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let socket = sandbox::enter()?;
    // One symbolizer for each file. blazesym caches by path, and a binary could name a path that
    // belongs to another binary.
    let (mut symbolizers, mut linked) = (FxHashMap::default(), FxHashMap::default());
    while sandbox::receive_files(&socket)? {
        let Request { file, dwarf, addresses } = match receive(&socket)? {
            Query::Symbols(request) => request,
            Query::LinkedSymbols(Request { file, addresses, .. }, second) => {
                let dwarf =
                    linked.entry(file).or_insert_with(|| LinkedDwarf::open(&second).ok()?);
                let lookups = dwarf.iter().flat_map(|dwarf| {
                    let lookups = addresses.iter().map(|&it| dwarf.look_up(it, &second));
                    lookups.map(|it| it.unwrap_or(LinkedLookup::Found(Vec::new())))
                });
                send(&socket, &Vec::from_iter(lookups))?;
                continue;
            }
            Query::Layouts(wanted) => {
                send(&socket, &layouts::describe(&wanted).map_err(io::Error::other)?)?;
                continue;
            }
        };
        let new = || blaze::Symbolizer::builder().enable_auto_reload(false).build();
        let blaze = symbolizers.entry(file).or_insert_with(new);
        let source =
            source::Elf { debug_syms: dwarf, ..source::Elf::new(sandbox::MAIN_FILE) }.into();
        let lookups = addresses.into_iter().map(|address| {
            match blaze.symbolize_single(&source, Input::VirtOffset(address)) {
                Ok(Symbolized::Sym(symbol)) if is_certain(&symbol) => Ok(to_symbols(&symbol)),
                Ok(_) => Ok(Vec::new()),
                Err(error) => Err(format!("{error:#}")),
            }
        });
        send(&socket, &lookups.collect::<Vec<Lookup>>())?;
    }
    Ok(())
}

/// A symbol without a size is merely the nearest one, so it counts only at its exact address or
/// with line information.
fn is_certain(symbol: &Sym) -> bool {
    !symbol.name.is_empty()
        && (symbol.size.is_some() || symbol.offset == 0 || symbol.code_info.is_some())
}

fn to_symbols(symbol: &Sym) -> Vec<Symbol> {
    let inlined = symbol.inlined.iter().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
    let all = [(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined);
    let symbols = all.take(MAX_INLINED).map(|(name, code): (_, Option<&CodeInfo>)| {
        let file = code.map(CodeInfo::to_path).unwrap_or_default();
        protocol::symbol(name, file.as_os_str().as_bytes(), code.and_then(|code| code.line))
    });
    symbols.collect()
}
