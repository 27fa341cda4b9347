//! Looks up in the running kernel's BTF what the eBPF programs cannot know when they are built.

use std::collections::HashMap;

use anyhow::{Context, Result};
use btf_rs::{Backend, Btf, Type};
use tracer_common::state::Offsets;
use tracer_linux::procfs::{in_memory, path_of};

const PATH: &str = "/sys/kernel/btf/vmlinux";

pub struct KernelTypes(Btf);

impl KernelTypes {
    pub fn read() -> Result<Self> {
        // Mapping is ten times faster than parsing, and sysfs allows it only from Linux 6.16.
        let map = || -> Result<Btf> {
            let copy = in_memory(&std::fs::read(PATH)?)?;
            Ok(Btf::from_file_with_backend(path_of(&copy), Backend::Mmap)?)
        };
        map().map(Self).map_err(|error| {
            anyhow::anyhow!(
                "the kernel's BTF cannot be read from {PATH} ({error}); use a kernel built with \
                 CONFIG_DEBUG_INFO_BTF, and in a container mount /sys"
            )
        })
    }

    /// The ids of the functions that turn preemption off and on, where the kernel has them.
    pub fn preempt_functions(&self) -> Option<[u32; 2]> {
        let id = |name| self.0.resolve_ids_by_name(name).ok()?.first().copied();
        Some([id("bpf_preempt_disable")?, id("bpf_preempt_enable")?])
    }

    pub fn offsets(&self) -> Result<Offsets> {
        // Each look-up by name reads the whole list of types.
        let mut named = HashMap::new();
        let mut at = |text: &'static str| {
            let path: Vec<_> = text.split('.').collect();
            let types = named
                .entry(path[0])
                .or_insert_with(|| self.0.resolve_types_by_name(path[0]).unwrap_or_default());
            let mut structs = types.iter().filter(|it| matches!(it, Type::Struct(_)));
            structs
                .find_map(|it| self.descend(it.clone(), &path[1..]))
                .with_context(|| format!("this kernel has no {text}; use a newer tracer"))
        };
        Ok(Offsets {
            task_blocked: at("task_struct.blocked")?,
            task_comm: at("task_struct.comm")?,
            task_files: at("task_struct.files")?,
            task_flags: at("task_struct.flags")?,
            task_run_time: at("task_struct.se.sum_exec_runtime")?,
            task_leader: at("task_struct.group_leader")?,
            task_mm: at("task_struct.mm")?,
            task_pid: at("task_struct.thread_pid")?,
            task_ptrace: at("task_struct.ptrace")?,
            task_signal: at("task_struct.signal")?,
            task_thread_pointer: at("task_struct.thread.fsbase")?,
            pid_level: at("pid.level")?,
            pid_numbers: at("pid.numbers")?,
            signal_exit_code: at("signal_struct.group_exit_code")?,
            signal_live: at("signal_struct.live")?,
            signal_oom_mm: at("signal_struct.oom_mm")?,
            mm_start_stack: at("mm_struct.start_stack")?,
            mm_break: at("mm_struct.brk")?,
            files_table: at("files_struct.fdt")?,
            table_files: at("fdtable.fd")?,
            file_dentry: at("file.f_path.dentry")?,
            file_inode: at("file.f_inode")?,
            file_mount: at("file.f_path.mnt")?,
            inode_number: at("inode.i_ino")?,
            inode_super: at("inode.i_sb")?,
            super_device: at("super_block.s_dev")?,
            dentry_name: at("dentry.d_name.name")?,
            dentry_parent: at("dentry.d_parent")?,
            mount_inner: at("mount.mnt")?,
            mount_parent: at("mount.mnt_parent")?,
            mount_point: at("mount.mnt_mountpoint")?,
            mount_root: at("mount.mnt.mnt_root")?,
        })
    }

    /// Also looks inside members that have no name.
    fn descend(&self, within: Type, path: &[&str]) -> Option<u32> {
        let Some((wanted, rest)) = path.split_first() else { return Some(0) };
        let (Type::Struct(record) | Type::Union(record)) = &within else {
            return self.descend(self.0.resolve_chained_type(within.as_btf_type()?).ok()?, path);
        };
        record.members.iter().find_map(|member| {
            let rest = match self.0.resolve_name(member).unwrap_or_default() {
                name if name == *wanted => rest,
                name if name.is_empty() => path,
                _ => return None,
            };
            Some(
                member.bit_offset() / 8
                    + self.descend(self.0.resolve_chained_type(member).ok()?, rest)?,
            )
        })
    }
}
