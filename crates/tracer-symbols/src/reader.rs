//! The process that reads debug data, and what is said to it.
//!
//! A target makes its own files. Their DWARF can be cut short under a mapping, unpack without end, or
//! link to any path. So it is parsed in a sandbox, which may die of it.

use std::{
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
};

use blazesym::symbolize::{self as blaze, CodeInfo, Input, Sym, Symbolized, source};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracer_format::{escape, recording::Symbol};
use tracer_linux::{binary::demangle, sys::sandbox};

/// Our own program becomes the reader when it is started under this name.
pub const NAME: &str = "tracer-symbols";
const LARGEST_MESSAGE: usize = 64 << 20;
/// Of a function's name, or a source file's path.
const LONGEST_NAME: usize = 64 << 10;
const MAX_INLINED: usize = 256;

/// About the file that was lent last.
#[derive(Serialize, Deserialize)]
pub struct Question {
    /// The same whenever the file is.
    pub file: u64,
    /// Or else only its symbol tables are read.
    pub dwarf: bool,
    pub addresses: Vec<u64>,
}

/// For one address: its functions if it has any, or what is wrong with the file.
pub type Answer = Result<Vec<Symbol>, String>;

pub fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= LARGEST_MESSAGE);
    let mut body = vec![0; len.ok_or(io::ErrorKind::FileTooLarge)?];
    socket.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// Answers the questions that come on standard input, until that ends.
pub fn serve() -> io::Result<()> {
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(NAME)?);
    // When memory is short, the kernel ends this process before any target.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let socket = sandbox::enter()?;
    // Each remembers files by their paths, which one binary could choose to be another's.
    let mut symbolizers = FxHashMap::default();
    while sandbox::borrow(&socket)? {
        let Question { file, dwarf, addresses } = receive(&socket)?;
        let new = || blaze::Symbolizer::builder().enable_auto_reload(false).build();
        let blaze = symbolizers.entry(file).or_insert_with(new);
        let source = source::Elf { debug_syms: dwarf, ..source::Elf::new(sandbox::FIRST) }.into();
        let answers = addresses.into_iter().map(|address| {
            match blaze.symbolize_single(&source, Input::VirtOffset(address)) {
                Ok(Symbolized::Sym(symbol)) if is_certain(&symbol) => Ok(spell(&symbol)),
                Ok(_) => Ok(Vec::new()),
                Err(error) => Err(format!("{error:#}")),
            }
        });
        send(&socket, &answers.collect::<Vec<Answer>>())?;
    }
    Ok(())
}

/// A symbol of unknown size is only the nearest one, unless line information backs it.
fn is_certain(symbol: &Sym) -> bool {
    !symbol.name.is_empty()
        && (symbol.size.is_some() || symbol.offset == 0 || symbol.code_info.is_some())
}

fn spell(symbol: &Sym) -> Vec<Symbol> {
    let inlined = symbol.inlined.iter().map(|inlined| (&inlined.name, inlined.code_info.as_ref()));
    let all = [(&symbol.name, symbol.code_info.as_deref())].into_iter().chain(inlined);
    let symbols = all.take(MAX_INLINED).map(|(name, code): (_, Option<&CodeInfo>)| Symbol {
        // glibc's debug data knows its functions by their internal aliases.
        name: match name.strip_prefix("__GI_").unwrap_or(name) {
            // blazesym does not follow a reference into the file that dwz shares out.
            "" => "[inlined]".into(),
            name => bounded(demangle(name)),
        },
        file: code
            .map(|code| bounded(escape::bytes(code.to_path().as_os_str().as_bytes())))
            .unwrap_or_default(),
        line: code.and_then(|code| code.line).unwrap_or(0),
    });
    symbols.collect()
}

pub fn bounded(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(LONGEST_NAME));
    name
}
