//! Chooses the user that a launched command runs as.
//!
//! A static binary cannot load the NSS modules for LDAP or systemd users, so users are looked up by
//! running `getent` and `id`.

use std::{
    collections::BTreeMap,
    env,
    ffi::{CString, OsString},
    io::{self, IsTerminal},
    os::unix::ffi::OsStringExt,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{getegid, geteuid};
use tracer_linux::{files::sudo_id, sys::process::User};

use super::say;

/// A line of the user database.
struct Account {
    name: String,
    uid: u32,
    gid: u32,
    home: String,
}

fn output_of(program: &str, arguments: [&str; 3]) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}

impl Account {
    fn find(name_or_uid: &str) -> Option<Self> {
        let line = output_of("getent", ["--", "passwd", name_or_uid])?;
        let fields: Vec<_> = line.split(':').collect();
        let [name, _, uid, gid, _, home, ..] = fields[..] else { return None };
        let (uid, gid) = (uid.parse().ok()?, gid.parse().ok()?);
        Some(Self { name: name.into(), uid, gid, home: home.into() })
    }

    fn groups(&self) -> Vec<u32> {
        let groups = output_of("id", ["-G", "--", &self.name]).unwrap_or_default();
        groups.split_whitespace().filter_map(|gid| gid.parse().ok()).collect()
    }
}

/// A user and a group, and the user's entry in the database if there is one.
struct Identity {
    uid: u32,
    gid: u32,
    account: Option<Account>,
}

/// Returns the user that `--user` names, or else the user who called sudo. Returns `None` if the
/// tracer already runs as that user.
pub fn choose(wanted: Option<&str>, quiet: bool) -> Result<Option<User>> {
    let Identity { uid, gid, account } = match (wanted, sudo_id("SUDO_UID")) {
        (Some(wanted), _) => look_up(wanted)?,
        (None, None | Some(0)) => return Ok(None),
        (None, Some(uid)) => {
            let account = Account::find(&uid.to_string());
            let gid = sudo_id("SUDO_GID").or(account.as_ref().map(|account| account.gid));
            Identity { uid, gid: gid.unwrap_or(uid), account }
        }
    };
    // To `setresuid` and `setresgid`, an id of -1 means "leave unchanged".
    ensure!(uid != u32::MAX && gid != u32::MAX, "no user has the id {}; check --user", u32::MAX);
    if (uid, gid) == (geteuid().as_raw(), getegid().as_raw()) {
        return Ok(None);
    }
    ensure!(geteuid().is_root(), "only root can start a command as another user; drop --user");
    if wanted.is_none() && !quiet && io::stderr().is_terminal() {
        let name = account.as_ref().map_or(format!("uid {uid}"), |account| account.name.clone());
        say(format!("the command runs as {name}; --user root would keep it root"));
    }
    let groups = account.as_ref().map(Account::groups).unwrap_or_default();
    Ok(Some(User { uid, gid, groups, environment: environment(account) }))
}

fn look_up(wanted: &str) -> Result<Identity> {
    let numbers =
        wanted.split_once(':').and_then(|(uid, gid)| uid.parse().ok().zip(gid.parse().ok()));
    if let Some((uid, gid)) = numbers.or((wanted == "root").then_some((0, 0))) {
        return Ok(Identity { uid, gid, account: Account::find(&uid.to_string()) });
    }
    let account = Account::find(wanted)
        .with_context(|| format!("there is no user {wanted}; give --user a name, or UID:GID"))?;
    Ok(Identity { uid: account.uid, gid: account.gid, account: Some(account) })
}

/// The tracer's environment, with the variables that describe root or sudo removed or replaced.
fn environment(account: Option<Account>) -> Vec<CString> {
    let mut all: BTreeMap<OsString, OsString> = env::vars_os().collect();
    for key in
        "HOME USER LOGNAME MAIL SUDO_USER SUDO_UID SUDO_GID SUDO_COMMAND SUDO_HOME".split(' ')
    {
        all.remove(&OsString::from(key));
    }
    if let Some(Account { name, home, .. }) = account {
        let own = [("HOME", home), ("USER", name.clone()), ("LOGNAME", name)];
        all.extend(own.map(|(key, value)| (key.into(), value.into())));
    }
    let pairs = all.into_iter().map(|(key, value)| [key.into_vec(), value.into_vec()].join(&b'='));
    pairs.filter_map(|pair| CString::new(pair).ok()).collect()
}
