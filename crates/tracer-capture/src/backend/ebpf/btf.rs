//! Looks up struct offsets and function ids in the running kernel's BTF (BPF Type Format), since the
//! eBPF programs cannot know them at build time.
//!
//! The file is read in place by hand because no library fits. On a 5.4 MB BTF file this reader
//! takes 13 ms and 11 MB, where btfparse, which copies out every type and name, takes 170 ms and 62
//! MB at the start of each trace. aya-obj does not expose struct members, and btf-rs is under the
//! LGPL.

use std::{collections::HashMap, ops::Range};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Zeroable;
use tracer_common::{arch::THREAD_POINTER_FIELD, seccomp::SeccompOffsets, state::Offsets};

const PATH: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u16 = 0xeb9f;

/// The kernel's `BTF_KIND_*` values.
mod kind {
    pub const INT: u32 = 1;
    pub const PTR: u32 = 2;
    pub const ARRAY: u32 = 3;
    pub const STRUCT: u32 = 4;
    pub const UNION: u32 = 5;
    pub const ENUM: u32 = 6;
    pub const FWD: u32 = 7;
    pub const TYPEDEF: u32 = 8;
    pub const VOLATILE: u32 = 9;
    pub const CONST: u32 = 10;
    pub const RESTRICT: u32 = 11;
    pub const FUNC: u32 = 12;
    pub const FUNC_PROTO: u32 = 13;
    pub const VAR: u32 = 14;
    pub const DATASEC: u32 = 15;
    pub const FLOAT: u32 = 16;
    pub const DECL_TAG: u32 = 17;
    pub const TYPE_TAG: u32 = 18;
    pub const ENUM64: u32 = 19;
}

/// A `struct btf_type`.
struct Type {
    /// An offset into the string section.
    name: u32,
    kind: u32,
    /// The id of the type that a typedef, qualifier or tag refers to.
    target: u32,
    /// Where the data of this kind of type, such as a struct's members, lies in the file.
    data: Range<usize>,
    /// The top byte of each member's offset holds the width of a bit field.
    has_bitfields: bool,
}

pub struct KernelTypes {
    file: Vec<u8>,
    strings_start: usize,
    /// A type's id is its index plus one, since id 0 is `void`.
    types: Vec<Type>,
}

/// Reads three 32-bit words, which is the size of both `struct btf_type` and `struct btf_member`.
fn words(bytes: &[u8], offset: usize) -> Option<[u32; 3]> {
    Some(bytemuck::pod_read_unaligned(bytes.get(offset..)?.get(..12)?))
}

impl KernelTypes {
    pub fn read() -> Result<Self> {
        std::fs::read(PATH).map_err(Into::into).and_then(Self::parse).map_err(|error| {
            anyhow!(
                "the kernel's BTF cannot be read from {PATH} ({error}); use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF, and in a container mount /sys"
            )
        })
    }

    fn parse(file: Vec<u8>) -> Result<Self> {
        const TRUNCATED: &str = "the file is truncated";
        ensure!(file.starts_with(&MAGIC.to_ne_bytes()), "the file is not BTF");
        let [_, header_len, types_offset] = words(&file, 0).context(TRUNCATED)?;
        let [types_len, strings_offset, _] = words(&file, 12).context(TRUNCATED)?;
        let strings_start = header_len as usize + strings_offset as usize;
        let mut position = header_len as usize + types_offset as usize;
        let types_end = position + types_len as usize;
        ensure!(types_end <= file.len(), TRUNCATED);
        let mut types = Vec::new();
        while position < types_end {
            let [name, info, target] = words(&file, position).context(TRUNCATED)?;
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let data_len = match kind {
                kind::PTR | kind::FWD | kind::TYPEDEF | kind::FUNC | kind::FLOAT => 0,
                kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG => 0,
                kind::INT | kind::VAR | kind::DECL_TAG => 4,
                kind::ARRAY => 12,
                kind::ENUM | kind::FUNC_PROTO => 8 * count,
                kind::STRUCT | kind::UNION | kind::DATASEC | kind::ENUM64 => 12 * count,
                _ => bail!("type kind {kind} is unknown to this version of tracer"),
            };
            let data = position + 12..position + 12 + data_len;
            position = data.end;
            types.push(Type { name, kind, target, data, has_bitfields: info >> 31 != 0 });
        }
        Ok(Self { file, strings_start, types })
    }

    /// The ids of the functions that disable and enable preemption, if the kernel has them.
    pub fn preempt_functions(&self) -> Option<[u32; 2]> {
        let id = |name| self.find(kind::FUNC, name).next();
        Some([id("bpf_preempt_disable")?, id("bpf_preempt_enable")?])
    }

    /// Whether a tracing program may use a map that is not preallocated (Linux 6.1). An older kernel
    /// logs a warning for that, which panics a machine that has `panic_on_warn`.
    pub fn has_map_allocator(&self) -> bool {
        self.find(kind::STRUCT, "bpf_mem_alloc").next().is_some()
    }

    /// How many arguments a tracepoint has.
    pub fn tracepoint_arguments(&self, name: &str) -> Result<usize> {
        let get = |id: u32| self.types.get(id.checked_sub(1)? as usize);
        let typedef = self.find(kind::TYPEDEF, &format!("btf_trace_{name}")).next();
        let prototype = typedef.and_then(|id| get(get(get(id)?.target)?.target));
        // The callback has one more parameter, which comes first.
        let count = prototype.and_then(|it| (it.data.len() / 8).checked_sub(1));
        count.with_context(|| format!("this kernel has no {name} tracepoint; use a newer tracer"))
    }

    pub fn task_iterator(&self) -> Option<u32> {
        self.find(kind::FUNC, "bpf_iter_task").next()
    }

    pub fn offsets(&self) -> Result<Offsets> {
        // A look-up by name scans all types, so each struct is looked up only once.
        let mut structs: HashMap<&str, Vec<u32>> = HashMap::new();
        let mut offset = |field: &'static str| {
            let path: Vec<_> = field.split('.').collect();
            let ids = structs
                .entry(path[0])
                .or_insert_with(|| self.find(kind::STRUCT, path[0]).collect());
            ids.iter()
                .find_map(|&id| self.offset_in(id, &path[1..]))
                .with_context(|| format!("this kernel has no {field}; use a newer tracer"))
        };
        let mut seccomp = || {
            anyhow::Ok(SeccompOffsets {
                task_mode: offset("task_struct.seccomp.mode")?,
                task_filter: offset("task_struct.seccomp.filter")?,
                filter_previous: offset("seccomp_filter.prev")?,
                filter_program: offset("seccomp_filter.prog")?,
                program_original: offset("bpf_prog.orig_prog")?,
                original_len: offset("sock_fprog_kern.len")?,
                original_instructions: offset("sock_fprog_kern.filter")?,
                padding: 0,
            })
        };
        Ok(Offsets {
            seccomp: seccomp().unwrap_or(SeccompOffsets::zeroed()),
            task_blocked: offset("task_struct.blocked")?,
            task_comm: offset("task_struct.comm")?,
            task_faults: offset("task_struct.min_flt")?,
            task_sleeps: offset("task_struct.nvcsw")?,
            task_files: offset("task_struct.files")?,
            task_flags: offset("task_struct.flags")?,
            task_run_delay: offset("task_struct.sched_info.run_delay").unwrap_or(0),
            task_run_time: offset("task_struct.se.sum_exec_runtime")?,
            task_leader: offset("task_struct.group_leader")?,
            task_mm: offset("task_struct.mm")?,
            task_pid: offset("task_struct.thread_pid")?,
            task_ptrace: offset("task_struct.ptrace")?,
            task_signal: offset("task_struct.signal")?,
            task_thread_pointer: offset(THREAD_POINTER_FIELD)?,
            pid_level: offset("pid.level")?,
            pid_numbers: offset("pid.numbers")?,
            signal_exit_code: offset("signal_struct.group_exit_code")?,
            signal_live: offset("signal_struct.live")?,
            signal_oom_mm: offset("signal_struct.oom_mm")?,
            mm_start_stack: offset("mm_struct.start_stack")?,
            mm_break: offset("mm_struct.brk")?,
            mm_areas: offset("mm_struct.mm_mt.ma_root")?,
            mm_mapped_pages: offset("mm_struct.total_vm")?,
            node_pivots: offset("maple_range_64.pivot")?,
            node_slots: offset("maple_range_64.slot")?,
            gap_node_slots: offset("maple_arange_64.slot")?,
            area_file: offset("vm_area_struct.vm_file")?,
            area_flags: offset("vm_area_struct.vm_flags")?,
            files_table: offset("files_struct.fdt")?,
            table_files: offset("fdtable.fd")?,
            file_dentry: offset("file.f_path.dentry")?,
            file_inode: offset("file.f_inode")?,
            file_mount: offset("file.f_path.mnt")?,
            inode_number: offset("inode.i_ino")?,
            inode_super: offset("inode.i_sb")?,
            super_device: offset("super_block.s_dev")?,
            dentry_name: offset("dentry.d_name.name")?,
            dentry_parent: offset("dentry.d_parent")?,
            mount_inner: offset("mount.mnt")?,
            mount_parent: offset("mount.mnt_parent")?,
            mount_point: offset("mount.mnt_mountpoint")?,
            mount_root: offset("mount.mnt.mnt_root")?,
            padding: 0,
        })
    }

    /// The ids of all types of this kind and name. Unrelated structs can share a name.
    fn find(&self, kind: u32, name: &str) -> impl Iterator<Item = u32> {
        (1..).zip(&self.types).filter_map(move |(id, candidate)| {
            (candidate.kind == kind && self.string_equals(candidate.name, name)).then_some(id)
        })
    }

    fn string_equals(&self, offset: u32, text: &str) -> bool {
        let string = self.file.get(self.strings_start + offset as usize..).unwrap_or_default();
        matches!(string.strip_prefix(text.as_bytes()), Some([0, ..]))
    }

    /// The byte offset of a nested member of the type `id`. Anonymous members are searched too.
    fn offset_in(&self, id: u32, path: &[&str]) -> Option<u32> {
        let Some((wanted, rest)) = path.split_first() else { return Some(0) };
        let outer = self.types.get(id.checked_sub(1)? as usize)?;
        match outer.kind {
            kind::STRUCT | kind::UNION => outer.data.clone().step_by(12).find_map(|position| {
                let [name, member_type, offset] = words(&self.file, position)?;
                let rest = match name {
                    0 => path,
                    _ if self.string_equals(name, wanted) => rest,
                    _ => return None,
                };
                let bit_offset = if outer.has_bitfields { offset & 0xff_ffff } else { offset };
                Some(bit_offset / 8 + self.offset_in(member_type, rest)?)
            }),
            kind::TYPEDEF | kind::VOLATILE | kind::CONST | kind::RESTRICT | kind::TYPE_TAG => {
                self.offset_in(outer.target, path)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{kind::*, *};

    /// `struct outer { int x:3; union { const struct inner in; }; }`, after a type of each newer kind.
    fn sample_file() -> Vec<u8> {
        let strings = b"\0outer\0inner\0in\0x\0";
        let [outer, inner, member_in, x] = [1, 7, 13, 16];
        let types: [&[u32]; 10] = [
            &[0, INT << 24, 4, 32],
            &[0, ENUM64 << 24 | 1, 8, x, 0, 1],
            &[x, 1 << 31 | DECL_TAG << 24, 1, u32::MAX],
            &[outer, FUNC << 24, 0],
            &[0, FLOAT << 24, 8],
            &[inner, STRUCT << 24 | 1, 8, x, 1, 32],
            &[x, 1 << 31 | TYPE_TAG << 24, 6],
            &[0, CONST << 24, 7],
            &[0, UNION << 24 | 1, 8, member_in, 8, 0],
            &[outer, 1 << 31 | STRUCT << 24 | 2, 16, x, 1, 3 << 24 | 8, 0, 9, 64],
        ];
        let types = types.concat();
        let len = 4 * types.len() as u32;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, len, len, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), &strings[..]].concat()
    }

    #[test]
    fn members_are_found_through_anonymous_unions_qualifiers_and_tags() {
        let types = KernelTypes::parse(sample_file()).unwrap();
        assert_eq!(types.find(STRUCT, "outer").collect::<Vec<_>>(), [10]);
        let paths: [&[&str]; 4] = [&["x"], &["in"], &["in", "x"], &["i"]];
        assert_eq!(paths.map(|path| types.offset_in(10, path)), [Some(1), Some(8), Some(12), None]);
    }

    #[test]
    fn truncated_file_or_unknown_kind_is_an_error() {
        let mut file = sample_file();
        assert!((0..100).all(|len| KernelTypes::parse(file[..len].to_vec()).is_err()));
        file[31] = 31;
        assert!(KernelTypes::parse(file).is_err());
    }
}
