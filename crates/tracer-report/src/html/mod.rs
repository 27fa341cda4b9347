//! A self-contained HTML report.
//!
//! All text from a target is embedded as gzipped JSON in base64, and the page's script inserts it
//! only as text nodes. The text report is embedded too, for browsers without scripts.

mod buckets;
mod data;
mod stack_tree;
mod tables;

use std::io::{self, Write};

use base64::{prelude::BASE64_STANDARD, write::EncoderWriter};
use flate2::{Compression, write::GzEncoder};
use tracer_format::{
    escape::markup,
    model::{Filter, Model},
};

use super::{Options, text};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = concat!(include_str!("vendor/uPlot.min.css"), include_str!("page.css"));
const LIBRARIES: [&str; 3] = [
    include_str!("vendor/uPlot.iife.min.js"),
    include_str!("vendor/d3-selection.min.js"),
    include_str!("vendor/d3-flamegraph.min.js"),
];
/// The scripts share one scope, and each uses only the scripts before it.
const SCRIPTS: [&str; 9] = [
    include_str!("data.js"),
    include_str!("helpers.js"),
    include_str!("link.js"),
    include_str!("summary.js"),
    include_str!("tree.js"),
    include_str!("flame.js"),
    include_str!("timeline.js"),
    include_str!("threads.js"),
    include_str!("page.js"),
];

/// Takes the model as it is before the filter.
pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    // The template marks each placeholder as `@@name@@`, so the odd parts are names.
    for (index, part) in PAGE.split("@@").enumerate() {
        match part {
            _ if index % 2 == 0 => out.write_all(part.as_bytes())?,
            "style" => out.write_all(STYLE.as_bytes())?,
            "libraries" => out.write_all(LIBRARIES.join(";\n").as_bytes())?,
            "script" => out.write_all(SCRIPTS.concat().as_bytes())?,
            "licences" => out.write_all(markup(include_str!("vendor/LICENSES.txt")).as_bytes())?,
            "text" => {
                let mut report = Vec::new();
                text::write(&options.filter.apply(model), options, &mut report)?;
                out.write_all(markup(&String::from_utf8_lossy(&report)).as_bytes())?
            }
            _ => {
                let mut packed = GzEncoder::new(
                    EncoderWriter::new(&mut *out, &BASE64_STANDARD),
                    Compression::new(4),
                );
                let model = Filter { group_threads: false, ..options.filter.clone() }.apply(model);
                packed.write_all(&serde_json::to_vec(&data::Page::of(&model, options))?)?;
                packed.finish()?.finish()?;
            }
        }
    }
    Ok(())
}
