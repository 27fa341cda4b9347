//! The messages between tracer and its symbolizer process: postcard, after a four-byte length.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracer_format::{escape, recording::Symbol};
use tracer_linux::binary::demangle;

use crate::layouts::Wanted;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The limit for a function's name and for a source file's path.
const MAX_NAME_LEN: usize = 64 << 10;
pub const MAX_INLINED: usize = 256;
/// Stands for a function whose name is in a file that was not read.
pub const UNNAMED: &str = "[inlined]";

/// A question about the file whose descriptor was passed last.
#[derive(Serialize, Deserialize)]
pub enum Query {
    /// The answer is a [`Lookup`] for each address.
    Symbols(Request),
    /// The answer is a [`LinkedLookup`] for each address, or none if the file refers to no other.
    LinkedSymbols(Request, Linked),
    Layouts(Wanted),
}

/// What the second file of a question is.
#[derive(PartialEq, Serialize, Deserialize)]
pub enum Linked {
    Nothing,
    Supplement,
    Package,
    /// The `.dwo` file that the DWARF names by this path.
    Unit(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum LinkedLookup {
    Found(Vec<Symbol>),
    /// The path of a `.dwo` file.
    Needs(Vec<u8>),
}

/// Asks for the symbols at some addresses.
#[derive(Serialize, Deserialize)]
pub struct Request {
    /// Identifies the file across requests, so that it is parsed only once.
    pub file: u64,
    /// Whether to read DWARF. If false, only the symbol tables are read.
    pub dwarf: bool,
    pub addresses: Vec<u64>,
}

/// The result for one address: its functions, if any, or what is wrong with the file.
pub type Lookup = Result<Vec<Symbol>, String>;

pub fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    socket.write_all(&[&(body.len() as u32).to_le_bytes()[..], &body].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let mut len = [0; 4];
    socket.read_exact(&mut len)?;
    let len = Some(u32::from_le_bytes(len) as usize).filter(|&len| len <= MAX_MESSAGE_BYTES);
    let mut body = vec![0; len.ok_or(io::ErrorKind::FileTooLarge)?];
    socket.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

pub fn truncate_name(mut name: String) -> String {
    name.truncate(name.floor_char_boundary(MAX_NAME_LEN));
    name
}

/// Makes a symbol of a name and a place as the debug data has them.
pub fn symbol(name: &str, file: &[u8], line: Option<u32>) -> Symbol {
    Symbol {
        // glibc's debug data names functions by their internal aliases.
        name: match name.strip_prefix("__GI_").unwrap_or(name) {
            "" => UNNAMED.into(),
            name => truncate_name(demangle(name)),
        },
        file: truncate_name(escape::bytes(file)),
        line: line.unwrap_or(0),
    }
}
