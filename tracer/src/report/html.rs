//! The text report as a web page.

use std::io::{self, Write};

use super::{Options, text};
use crate::model::Model;

const HEAD: &str = "<!doctype html>
<html lang=en>
<meta charset=utf-8>
<meta name=viewport content='width=device-width'>
<meta name=color-scheme content='light dark'>
<title>tracer</title>
";

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let mut report = Vec::new();
    text::write(model, options, &mut report)?;
    let report = String::from_utf8_lossy(&report).replace('&', "&amp;").replace('<', "&lt;");
    writeln!(out, "{HEAD}<pre>\n{report}</pre>")
}
