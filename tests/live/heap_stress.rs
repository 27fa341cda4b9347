//! Real programs: no false leak in a busy server, and the same leaks as valgrind finds.

use std::{
    fs,
    io::{Read, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{harness::*, heap_reading::snapshot};

fn leaked_blocks(pid: u32) -> u64 {
    let process = snapshot("", &format!("-p {pid}"));
    let doubts = process["inspection"]["doubts"].to_string();
    assert!(!doubts.contains("listed") && !doubts.contains("no leak is claimed"), "{doubts}");
    process["leaked"]["blocks"].as_u64().unwrap()
}

fn most_leaked_blocks(pid: u32) -> u64 {
    (0..if is_thorough() { 100 } else { 3 }).map(|_| leaked_blocks(pid)).max().unwrap()
}

#[test]
fn busy_redis_on_glibc_leaks_nothing() {
    let redis =
        Redis::under(&format!("env LD_PRELOAD={}", programs().join("libstub.so").display()));
    let load = "redis-benchmark -q -l -c 8 -r 20000 -n 2000 -t set,get,lpush,lpop,sadd,hset,zadd";
    let _load = Running::logging(redis.client(load).stdout(std::process::Stdio::null()));
    assert_eq!(most_leaked_blocks(redis.server.pid()), 0);
}

#[test]
fn busy_tokio_server_leaks_nothing() {
    let server = Running::ready(env!("CARGO_BIN_EXE_tokio_loopback"));
    assert_eq!(most_leaked_blocks(server.pid()), 0);
}

#[test]
fn busy_python_leaks_nothing() {
    let script = "import json, queue, threading
jobs, recent = queue.Queue(50), {}
def make():
    for n in range(10**12): jobs.put((n, json.dumps([list(range(n % 300)), 'x' * (n % 3000)])))
def use():
    while True: n, text = jobs.get(); recent[n % 2000] = json.loads(text)
for work in make, use, use: threading.Thread(target=work, daemon=True).start()
print('ready', flush=True); input()";
    let mut python = Running::spawn(command("/usr/bin/python3 -c").arg(script));
    python.expect("ready");
    assert_eq!(most_leaked_blocks(python.pid()), 0);
}

#[test]
fn busy_nginx_leaks_no_more_than_at_its_start() {
    let (folder, is_done) = (TestDir::new(), Arc::new(AtomicBool::new(false)));
    let (root, socket) = (folder.path("").display().to_string(), folder.path("socket"));
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {it};"));
    let settings = format!(
        "daemon off; master_process off; pid pid; events {{}} http {{ access_log off; gzip on; gzip_types *; {} \
         server {{ listen unix:{root}socket; root {root}; }} }}",
        paths.concat()
    );
    fs::write(folder.path("conf"), settings).unwrap();
    let nginx = Running::spawn(&mut command(&format!("nginx -e stderr -p {root} -c conf")));
    let ask = move || {
        let (mut stream, mut answer) = (UnixStream::connect(&socket).ok()?, Vec::new());
        let request =
            "GET /conf HTTP/1.1\r\nHost: a\r\nAccept-Encoding: gzip\r\nConnection: close\r\n\r\n";
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut answer)).ok()?;
        Some(answer.starts_with(b"HTTP/1.1 200"))
    };
    eventually("nginx answers", || ask() == Some(true));
    let (at_start, is_stopped) = (leaked_blocks(nginx.pid()), is_done.clone());
    let load = std::thread::spawn(move || {
        while !is_stopped.load(Relaxed) {
            assert_eq!(ask(), Some(true));
        }
    });
    let most = most_leaked_blocks(nginx.pid());
    is_done.store(true, Relaxed);
    load.join().unwrap();
    println!("nginx: {at_start} at the start, at most {most}");
    assert!(most <= at_start, "{most} > {at_start}");
}

#[test]
fn busy_postgres_leaks_no_more_than_at_its_start() {
    let folder = TestDir::new();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    let tool = |line: &str| {
        let user = "setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig=QUIT";
        let mut tool = command(&format!("{user} /usr/lib/postgresql/15/bin/{line}"));
        tool.current_dir(&folder).env("PGHOST", folder.path("")).env("PGDATABASE", "postgres");
        tool
    };
    output(&mut tool("initdb --no-sync --no-locale data"));
    let mut line =
        tool(&format!("postgres -D data -F -c listen_addresses= -k {}", folder.path("").display()));
    let server = Running::logging(&mut line);
    eventually("postgres answers", || tool("pg_isready").output().unwrap().status.success());
    output(&mut tool("pgbench --initialize --quiet"));
    let at_start = leaked_blocks(server.pid());
    let _load = Running::logging(&mut tool("pgbench --no-vacuum --client=2 --time=3600"));
    let query = "select pid from pg_stat_activity where application_name = 'pgbench' and query like 'UPDATE%' limit 1";
    let mut backend = None;
    eventually("a backend is busy", || {
        backend = output(tool("psql --no-psqlrc -Atc").arg(query)).trim().parse().ok();
        backend.is_some()
    });
    let most = most_leaked_blocks(backend.unwrap());
    println!("postgres: {at_start} at the start, at most {most}");
    assert!(most <= at_start, "{most} > {at_start}");
}

/// The first three are compared in every run, and all in a thorough one.
const SYSTEM_PROGRAMS: [&str; 20] = [
    "perl -e print(1)",
    "git config --list --file settings",
    "sort settings",
    "git init --quiet",
    "perl -MPOSIX -MData::Dumper -e print(Dumper({1..100}))",
    "ls -l /usr",
    "sed s/a/b/ settings",
    "grep -E a+ settings",
    "find /usr/share/doc/git -name x",
    "tar cf /dev/null settings",
    "diff settings settings",
    "date",
    "du -s /usr/share/doc/git",
    "awk {print} settings",
    "bash -c echo",
    "sqlite3 :memory: select(1)",
    "openssl sha256 settings",
    "readelf -a /bin/true",
    "objdump -d /bin/true",
    "as -o /dev/null /dev/null",
];

#[test]
#[expect(unsafe_code, reason = "turns off address randomization")]
fn leaked_bytes_are_at_most_valgrinds_and_at_least_four_fifths_of_them() {
    // With random addresses, a stale word points into one of perl's lost blocks in about one run
    // of 15. Valgrind's addresses are not random either.
    // SAFETY: the call takes no pointer, and affects only this thread and its children.
    let previous = unsafe { nix::libc::personality(nix::libc::ADDR_NO_RANDOMIZE as _) };
    assert!(previous >= 0, "address randomization cannot be turned off here");
    let mut wrong = Vec::new();
    for line in &SYSTEM_PROGRAMS[..if is_thorough() { 20 } else { 3 }] {
        let folders = [(); 2].map(|()| TestDir::new());
        folders.iter().for_each(|it| fs::write(it.path("settings"), "[a]\nb = c\n").unwrap());
        let [ours, theirs] = folders;
        let log = text(
            &command(&format!("valgrind {line}")).current_dir(&theirs).output().unwrap().stderr,
        );
        assert!(log.contains("HEAP SUMMARY"), "{log}");
        let lost = ["definitely lost: ", "indirectly lost: "].map(|key| {
            let number = log.split_once(key).and_then(|(_, rest)| rest.split(' ').next());
            number.map_or(0, |it| it.replace(',', "").parse::<u64>().unwrap())
        });
        let traced = ours.run_with("", line, |command| command);
        let (expected, found) =
            (lost[0] + lost[1], traced.json["processes"][0]["leaked"]["bytes"].as_u64().unwrap());
        println!("{line}: {found} of {expected}");
        if found > expected || 5 * found < 4 * expected {
            wrong.push(format!("{line}: {found} of {expected}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
