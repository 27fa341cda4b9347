//! The workloads that are real programs. Most are stripped, so a function to blame is either a
//! dynamic symbol or in the preloaded fault.

use nix::sys::signal::Signal;

use super::{
    load::{Channel, Load, input, requests},
    workload::{Workload, workload},
};

const LINES: Load = input(20, line);
const FEW_LINES: Load = input(2, line);
const JSON: Load = input(10, |n| format!("{{\"id\": {n}, \"tags\": [\"a\", \"b{n}\"]}}\n"));
const PATHS: Load = input(2, |_| "/etc/passwd\n".into());
const KEPT_ALIVE: Load = requests(Channel::Connection, 1, http_request);
const RECONNECTING: Load = requests(Channel::Connections, 1, http_request);
const REDIS_NEW_KEYS: Load = redis(|n| redis_command(&format!("SET key{n} {n:0500}")));
const REDIS_SAME_KEYS: Load = redis(|n| redis_command(&format!("SET key{} {n:0500}", n % 1000)));
const SQLITE_SAME_ROWS: Load = input(3, |n| sqlite_row(n % 200));
const QUERIES: Load = requests(Channel::Postgres, 1, |n| {
    postgres_query(&format!("SELECT count(*) + {n} FROM pg_am WHERE amname > 'b'"))
});

const AWK: Workload = workload("awk-counts", "mawk").script("{ seen[$2]++ }").load(LINES);
const SED: Workload = workload("sed", "sed -E s/user([0-9]+)/\\1/").load(LINES);
const GREP: Workload = workload("grep", "grep -E user[0-9]*7").load(LINES);
const XZ: Workload = workload("xz", "xz -0 -T1").load(input(60, line));
const JQ: Workload = workload("jq", "jq -c .tags").load(JSON);
const GIT: Workload = workload("git-hash", "git hash-object --stdin-paths").load(PATHS);
const SQLITE: Workload = workload("sqlite-same-rows", "sqlite3 :memory: -cmd")
    .script("CREATE TABLE log (id INTEGER PRIMARY KEY, text)")
    .load(SQLITE_SAME_ROWS);
const REDIS: Workload = workload("redis-same-keys", REDIS_LINE).load(REDIS_SAME_KEYS);
// nginx loses its connection table when it shuts down, so it gets a signal that it does not handle.
const NGINX: Workload = workload("nginx", "nginx -e stderr -c nginx.conf -p . -g")
    .script("master_process off;")
    .load(KEPT_ALIVE)
    .signal(Signal::SIGVTALRM);
const POSTGRES: Workload = workload("postgres", POSTGRES_LINE).load(QUERIES);
const PYTHON: Workload = workload("python-cache", "python3 {sources}/service.py cache").load(LINES);
// With the compilers and a larger young generation, V8 would warm up for minutes.
const NODE: Workload =
    workload("node", "node --jitless --max-semi-space-size=1 {sources}/service.js {port}")
        .load(requests(Channel::Connection, 40, http_request));
const PYTHON_OBJECTS: &str = "python3 {sources}/service.py objects";
const JAVA: Workload = workload(
    "java",
    "java -XX:+PreserveFramePointer -Xmx32m -XX:MaxDirectMemorySize=1g -cp {programs} Service",
)
.load(input(10, line));
const TOKIO: Workload = workload("tokio", "tokio_server {port}").load(KEPT_ALIVE);

const REDIS_LINE: &str = "redis-server --bind 127.0.0.1 --port {port} --save \"\"";
const POSTGRES_LINE: &str =
    "/usr/lib/postgresql/15/bin/postgres -D data -h 127.0.0.1 -p {port} -k . -F -c autovacuum=off";

pub const HEALTHY: &[Workload] = &[
    SED.quick(),
    AWK,
    GREP,
    XZ,
    JQ.quick(),
    workload("uniq", "uniq -c").load(LINES),
    GIT,
    workload("perl-ring", "perl -e")
        .script("while (<STDIN>) { $ring{$. % 1000} = [split] }")
        .load(LINES),
    workload("bash-words", "bash -c")
        .script("while read -r id user rest; do last[id % 50]=${user#user}; done")
        .load(FEW_LINES),
    SQLITE,
    REDIS,
    workload("redis-ttl", REDIS_LINE).load(redis(|n| redis_command(&format!("SET key{n} {n:0500} PX 500")))),
    workload(
        "redis-lru",
        "redis-server --bind 127.0.0.1 --port {port} --save \"\" --maxmemory 2mb --maxmemory-policy allkeys-lru",
    )
        .load(REDIS_NEW_KEYS),
    NGINX.quick(),
    named("nginx-reconnecting", NGINX).load(RECONNECTING),
    POSTGRES,
    PYTHON,
    workload("python-threads", "python3 {sources}/service.py threads {port}").load(RECONNECTING),
    NODE,
    TOKIO,
    named("tokio-reconnecting", TOKIO).load(RECONNECTING),
    workload("bc", "bc -l").load(input(2, |n| format!("sqrt({n}) * 3\n"))),
    workload("perl-flushes", "perl -e")
        .script("while (<STDIN>) { push @lines, $_; @lines = () if @lines > 1500 }")
        .load(LINES),
    named("sqlite-queries", SQLITE).load(input(2, |n| {
        format!("SELECT sum(value) FROM json_each('[{n}, 2, 3]') GROUP BY value % 2;\n")
    })),
    workload("python-history", PYTHON_OBJECTS).script("1000").load(LINES),
    named("java-closes", JAVA).script("closes"),
    named("java-counts", JAVA).script("counts"),
];

pub const GROWING: &[Workload] = &[
    named("redis-new-keys", REDIS)
        .load(REDIS_NEW_KEYS)
        .blame("processMultibulkBuffer createStringObject createRawStringObject"),
    named("sqlite-table", SQLITE)
        .load(input(3, sqlite_row))
        .blame("sqlite3BtreeInsert sqlite3PcacheFetch sqlite3PagerGet"),
    named("redis-list", REDIS)
        .load(redis(|n| redis_command(&format!("RPUSH jobs {n:x<300}"))))
        .blame("pushGenericCommand listTypePush quicklistPushTail lpAppend lpInsert"),
    workload("perl-hash", "perl -ne")
        .script("$seen{$_ x 4} = 1")
        .load(LINES)
        .blame("Perl_hv_common Perl_pp_helem"),
    workload("bash-array", "bash -c")
        .script("while read -r line; do lines[count++]=$line$line$line$line; done")
        .load(FEW_LINES)
        .blame("array_create_element array_insert bind_array_variable assign_array_element"),
    workload("perl-array", "perl -ne")
        .script("push @lines, \"$_\" x 4")
        .load(LINES)
        .blame("Perl_pp_push Perl_pp_repeat Perl_newSVsv_flags Perl_sv_setsv_flags"),
    named("postgres-prepared", POSTGRES)
        .load(requests(Channel::Postgres, 1, |n| {
            postgres_query(&format!("PREPARE plan{n} AS SELECT * FROM pg_am WHERE oid = {n}"))
        }))
        .blame("PrepareQuery CreateCachedPlan CompleteCachedPlan copyObjectImpl"),
    named("awk-loses", AWK).fault("lose_record 4000 400").quick(),
    named("grep-keeps", GREP).fault("keep_record 1000 100"),
    named("sed-loses", SED).fault("lose_record 100 50"),
    named("xz-keeps", XZ).fault("keep_record 2000 100"),
    named("jq-loses", JQ).fault("lose_record 200 200"),
    named("git-extends", GIT).fault("extend_journal 4000 100"),
    named("redis-loses", REDIS).fault("lose_record 500 100"),
    named("sqlite-loses", SQLITE).fault("lose_record 64 300"),
    workload("nginx-worker-loses", "nginx -e stderr -c nginx.conf -p .")
        .load(KEPT_ALIVE)
        .fault("lose_record 4000 100"),
    named("python-loses", PYTHON).fault("lose_record 8000 200").quick(),
    named("nginx-keeps", NGINX).load(RECONNECTING).fault("keep_record 4000 100"),
    named("postgres-loses", POSTGRES).fault("lose_record 2000 100"),
    named("node-loses", NODE).fault("lose_record 4000 100"),
    named("python-maps", PYTHON).fault("map_buffer 16384 100"),
    named("tokio-keeps", TOKIO).fault("keep_record 8000 200").quick(),
    named("python-keeps", PYTHON).fault("keep_record 500 100"),
    named("node-keeps", NODE).fault("keep_record 10000 100"),
    named("tokio-loses", TOKIO).load(RECONNECTING).fault("lose_record 50 40"),
    workload("python-pages", "python3 {sources}/service.py pages").load(LINES).blame("keep_page"),
    named("java-buffers", JAVA).script("buffers").blame("Service.keepBuffer"),
    workload("python-objects", PYTHON_OBJECTS).load(LINES).blame("remember"),
    named("java-inflaters", JAVA).script("inflaters").blame("Service.openInflater"),
    workload(
        "node-buffers",
        "node --perf-basic-prof --interpreted-frames-native-stack {sources}/service.js {port} keep",
    )
    .load(KEPT_ALIVE)
    .blame("keepBuffer"),
];

const fn named(name: &'static str, mut workload: Workload) -> Workload {
    workload.name = name;
    workload
}

const fn redis(command: fn(u64) -> String) -> Load {
    requests(Channel::Connection, 20, command)
}

fn line(number: u64) -> String {
    let session = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!("{number} user{} GET /items/{session:016x} 200 Mozilla/5.0\n", number % 500)
}

fn http_request(number: u64) -> String {
    format!("GET /item?id={number} HTTP/1.1\r\nHost: localhost\r\nCookie: id={number}\r\n\r\n")
}

fn redis_command(text: &str) -> String {
    let words: Vec<_> = text.split(' ').map(|it| format!("${}\r\n{it}\r\n", it.len())).collect();
    format!("*{}\r\n{}", words.len(), words.concat())
}

fn sqlite_row(id: u64) -> String {
    format!("INSERT OR REPLACE INTO log VALUES ({id}, hex(randomblob(500)));\n")
}

/// A simple query of the wire protocol. It must be short enough for its length to be ASCII.
fn postgres_query(text: &str) -> String {
    format!("Q\0\0\0{}{text}\0", char::from(text.len() as u8 + 5))
}
