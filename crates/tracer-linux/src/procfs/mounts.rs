//! The file systems that a process has mounted.

use std::fs;

use procfs_core::process::MountInfo;

/// `task` is a thread id or `self`. Lines are parsed one by one, so that a path that is not UTF-8
/// does not hide the other mounts.
pub fn mounts(task: &str) -> Vec<MountInfo> {
    let text = fs::read(format!("/proc/{task}/mountinfo")).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().filter_map(parse_mount).collect()
}

pub fn parse_mount(line: &str) -> Option<MountInfo> {
    let mut mount = MountInfo::from_line(line).ok()?;
    mount.root = unescape(&mount.root);
    mount.mount_point = unescape(mount.mount_point.to_str()?).into();
    Some(mount)
}

/// The kernel writes these four characters in octal, and procfs-core does not decode them.
fn unescape(path: &str) -> String {
    path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n").replace(r"\134", r"\")
}

#[cfg(test)]
mod tests {
    #[test]
    fn escaped_backslash_does_not_start_another_escape() {
        assert_eq!(super::unescape(r"/a\040b\134040"), r"/a b\040");
    }
}
