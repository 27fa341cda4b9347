//! Lists the changes by which a command's gate redirects the functions of new files.

use anyhow::{Context, Result, ensure};
use tracer_common::shm::{
    PATCH_WORDS,
    hook::{Patch, TABLE_BYTES, action, kind},
};
use tracer_linux::binary::gate;

use crate::backend::shm::{
    code::{Examined, Planner},
    process_file::ProcessFile,
};

fn push(list: &mut Vec<u64>, action: u32, address: u64, bytes: &[u8]) {
    list.extend(bytemuck::cast::<_, [u64; 2]>(Patch { action, len: bytes.len() as u32, address }));
    let start = list.len();
    list.resize(start + bytes.len().div_ceil(8), 0);
    bytemuck::cast_slice_mut(&mut list[start..])[..bytes.len()].copy_from_slice(bytes);
}

/// Also enters the new trampolines in the examined code.
pub fn plan(examined: &mut Examined, planner: &Planner, file: &ProcessFile) -> Result<Vec<u64>> {
    let Examined { code, new, lines, .. } = examined;
    let own = lines.iter().find(|line| gate::is_own_memfd(&line.path) && line.allows(b'x'));
    let base = own.context("it has exited")?.range.start;
    if code.tables.addresses().next().is_none() {
        code.tables.add(base + planner.layout.trampolines, Vec::new());
    }
    let facts = file.gate_facts(base, planner.layout, code);
    let [mut checks, mut trampolines, mut jumps] = Default::default();
    for (loaded, hook) in
        new.iter().flat_map(|it| it.hooks.hooks.iter().map(move |hook| (it, hook)))
    {
        let spec = loaded.spec(hook, hook.entry(&facts));
        let trampoline = match code.tables.place(&spec) {
            Some(placed) => placed,
            None => {
                let address = code.tables.find_room(&spec, lines)?;
                push(&mut checks, action::MAP, address, &[]);
                code.tables.add(address, Vec::new());
                code.tables.place(&spec).context("a trampoline cannot be assembled")?
            }
        };
        let (at, original) = (hook.site.at.wrapping_add(loaded.bias), &hook.site.original);
        push(&mut trampolines, action::WRITE, trampoline.address, trampoline.code());
        match hook.info.kind {
            // A debugger may have its breakpoint here. New libraries then go unnoticed.
            kind::LOADER => push(&mut jumps, action::IF_UNCHANGED, at, original),
            _ => push(&mut checks, action::EXPECT, at, original),
        }
        push(&mut jumps, action::WRITE, at, &trampoline.jump);
        code.aliases.extend(trampoline.aliases);
    }
    for table in Vec::from_iter(code.tables.addresses()) {
        code.add_ruleless(table..table + TABLE_BYTES);
    }
    let patches = [checks, trampolines, jumps].concat();
    ensure!(patches.len() < PATCH_WORDS, "it has too many functions to redirect");
    Ok(patches)
}
