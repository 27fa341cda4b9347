//! The agent's routes, limits and recordings, checked with Prometheus and pprof.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::process::CommandExt,
    path::Path,
    process::Stdio,
};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::*;

/// Starts an agent on a target whose 40 threads have each leaked 1,000 bytes, and which is now
/// idle.
fn after_leaks(options: &str) -> (Running, Agent) {
    let mut target = Running::ready("service leaks_in_threads 40");
    let agent = agent(&format!("-p {} {options}", target.pid()));
    leak(&mut target, &agent, 1);
    (target, agent)
}

fn leak(target: &mut Running, agent: &Agent, round: u32) {
    target.resume();
    target.expect("ready");
    eventually("the leaks are in", || {
        agent.metric("tracer_heap_outlived_bytes") == f64::from(round * 40_000)
    });
}

#[test]
fn pprof_totals_equal_the_jsons() {
    let (_target, agent) = after_leaks("");
    let report = agent.json();
    let process = &report["processes"][0];
    assert_eq!([&process["end"]["kind"], &process["verdict"]["kind"]], ["running", "outlived"]);
    for (route, kind, key) in [("heap", "inuse", "live"), ("allocs", "alloc", "allocated")] {
        let url = format!("http://{}/debug/pprof/{route}", agent.address);
        let [blocks, bytes] =
            ["objects", "space"].map(|unit| pprof(&agent.dir, &url, &format!("{kind}_{unit}")));
        assert_eq!(amount(&process[key]), (blocks.total, bytes.total), "{}", bytes.listing);
        assert!(bytes.listing.contains("leak_session"), "{}", bytes.listing);
    }
    fs::write(agent.dir.path("heap"), agent.bytes("/debug/pprof/heap")).unwrap();
    let tags = output(command("go tool pprof -tags heap").current_dir(&agent.dir));
    assert!(tags.contains("thread:") && tags.contains("worker"), "{tags}");
    assert!(agent.text("/folded?view=outlived").ends_with(";work;leak_session 40000\n"));
    assert!(agent.text("/").contains("Verdict: outlived"));
}

#[test]
fn cpu_profile_covers_only_the_seconds_asked_for_even_across_rolls() {
    let target = Running::ready("service computes");
    let agent = agent(&format!("-p {} --roll-every 300ms --max-overhead off", target.pid()));
    let sampled =
        || agent.json()["processes"][0]["events"]["cpu"]["total"].as_u64().unwrap_or(0) * 1000;
    eventually("the target has computed for a while", || sampled() > 500_000_000);
    let before = sampled();
    fs::write(agent.dir.path("cpu"), agent.bytes("/debug/pprof/profile?seconds=2")).unwrap();
    let (max_total, PprofTop { total, listing }) =
        (sampled() - before, pprof(&agent.dir, "cpu", "cpu"));
    assert!(
        listing.contains("compute") && (max_total / 2..max_total + 1_000_000).contains(&total),
        "{max_total}: {listing}"
    );
}

#[test]
fn prometheus_scrapes_it_and_promtool_accepts_metrics_and_rules() {
    let (_target, agent) = after_leaks("");
    let metrics = agent.dir.path("metrics");
    fs::write(&metrics, agent.bytes("/metrics")).unwrap();
    output(command("promtool check metrics").stdin(fs::File::open(metrics).unwrap()));
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
    output(command("promtool test rules alerts.test.yaml").current_dir(&deploy));
    let rules = fs::read_to_string(deploy.join("alerts.yaml")).unwrap();
    for name in rules
        .split(|it: char| !it.is_ascii_lowercase() && it != '_')
        .filter(|it| it.starts_with("tracer_"))
    {
        assert!(agent.text("/metrics").contains(&format!("# TYPE {name} ")), "{name}");
    }

    let job = format!(
        "{{job_name: tracer, scrape_interval: 1s, static_configs: [{{targets: ['{}']}}]}}",
        agent.address
    );
    let config =
        format!("rule_files: ['{}/alerts.yaml']\nscrape_configs: [{job}]", deploy.display());
    fs::write(agent.dir.path("prometheus.yml"), config).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let line = format!(
        "prometheus --config.file prometheus.yml --storage.tsdb.path data --web.listen-address {address}"
    );
    let _server = Running::spawn(command(&line).current_dir(&agent.dir).stderr(Stdio::null()));
    eventually("Prometheus has the figure", || {
        let answer = get(&address, "/api/v1/query?query=tracer_heap_outlived_bytes").body;
        let series =
            &serde_json::from_slice::<Value>(&answer).unwrap_or_default()["data"]["result"][0];
        series["metric"]["process"] == "service" && series["value"][1] == "40000"
    });
}

#[test]
fn each_recording_opens_alone_with_the_totals_so_far() {
    let (mut target, mut agent) = after_leaks("--dir kept --roll-every 200ms");
    for round in 2..=3 {
        let before = agent.recordings().len();
        eventually("the agent starts new recordings", || agent.recordings().len() > before + 1);
        leak(&mut target, &agent, round);
    }
    let listing: Value = serde_json::from_slice(&agent.bytes("/recordings")).unwrap();
    let first = listing["recordings"][0]["name"].as_str().unwrap();
    assert_eq!(
        agent.bytes(&format!("/recordings/{first}")),
        fs::read(&agent.recordings()[0]).unwrap()
    );
    agent.stop();
    let reports: Vec<_> = agent.recordings().iter().map(|it| agent.open(it)).collect();
    let processes: Vec<_> = reports.iter().map(|it| &it["processes"][0]).collect();
    assert!(processes.iter().map(|it| amount(&it["outlived"])).is_sorted());
    assert!(reports.iter().all(|it| it["trust"]["exact"] == true));
    let last = processes[processes.len() - 1];
    assert_eq!(amount(&last["outlived"]), (120, 120_000));
    assert_eq!(amount(&last["counted"]), amount(&last["allocated"]));
    assert_eq!(
        last["stacks"][0]["frames"].as_array().unwrap().last().unwrap()["name"],
        "leak_session"
    );
    assert_eq!(last["rss"]["first"], processes[0]["rss"]["first"]);
    let threads = last["threads"].as_array().unwrap();
    assert!(
        threads.len() < 80
            && threads.iter().map(|it| number(&it["stands_for"])).sum::<u64>() == 121
    );
}

#[test]
fn old_and_surplus_recordings_go_and_other_files_stay() {
    let (target, dir) = (Running::ready("service serves"), TestDir::new());
    fs::create_dir(dir.path("kept")).unwrap();
    let planted = [
        "agent-20200101T000000000Z",
        "agent-20200102T000000000Z-oom-7",
        "agent-20200103T000000000Z",
        "agent-notes",
    ];
    let planted = planted.map(|name| dir.path(&format!("kept/{name}.trace")));
    planted.iter().for_each(|path| fs::write(path, [0; 30_000]).unwrap());
    fs::File::open(&planted[0]).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let agent = dir.agent(
        &format!("-p {} --dir kept --max-dir-size 64k --roll-every 100ms", target.pid()),
        |it| it,
    );
    eventually("the agent starts new recordings", || agent.recordings().len() > 5);
    assert_eq!(planted.map(|path| path.exists()), [false, true, false, true]);
    let second = agent
        .dir
        .tracer(&format!("agent --listen 0 -p {} --dir kept", target.pid()))
        .output()
        .unwrap();
    assert!(text(&second.stderr).contains("another agent records in kept"), "{second:?}");
}

#[test]
fn target_is_followed_across_a_restart_and_its_twin_is_not() {
    let dir = TestDir::new();
    let line = format!("{} leaks 1", dir.unique_copy("service").path);
    let (mut first, twin) = (Running::ready(&line), Running::ready(&line));
    let mut agent = dir.agent(&format!("-p {} --dir kept", first.pid()), |it| it);
    // As in a graceful restart, the new process starts before the old one exits.
    let second = Running::ready(&line);
    signal(first.pid(), Signal::SIGKILL);
    first.child.wait().unwrap();
    agent.tracer.expect("was killed by SIGKILL");
    agent.tracer.expect(&format!("-killed-{}.trace", first.pid()));
    eventually("the new process is traced", || has_blocks(&agent.json(), second.pid()));
    let report = agent.json();
    assert_eq!(by_pid(&report, first.pid())["end"]["out_of_memory"], false);
    assert!(by_pid(&report, twin.pid()).is_null());
}

#[test]
fn without_a_token_other_users_get_only_health_and_metrics() {
    let (sudo_caller, nobody) = (54321, 65534);
    let target = Running::ready("service serves");
    let agent = TestDir::new().agent(&format!("-p {} --dir kept", target.pid()), |command| {
        command.env("SUDO_UID", sudo_caller.to_string())
    });
    let status = |user: u32, route: &str| {
        let mut curl = command("curl -q --silent --noproxy * -o /dev/null -w %{http_code}");
        output(curl.arg(format!("http://{}{route}", agent.address)).uid(user).gid(user))
    };
    let recording = agent.recordings().remove(0);
    let recording = format!("/recordings/{}", recording.file_name().unwrap().display());
    let private = "/ /report.txt /report.json /folded /recordings /debug/pprof/heap \
                   /debug/pprof/allocs /debug/pprof/profile?seconds=1";
    for route in private.split(' ').chain([recording.as_str()]) {
        let statuses = [nobody, sudo_caller, 0].map(|user| status(user, route));
        assert_eq!(statuses, ["403", "200", "200"], "{route}");
    }
    assert_eq!([status(nobody, "/metrics"), status(nobody, "/healthz")], ["200", "200"]);
}

#[test]
fn token_guards_every_route_but_health_and_can_be_replaced() {
    let (target, dir) = (Running::ready("service serves"), TestDir::new());
    fs::write(dir.path("token"), "\u{feff}sesame\r\n").unwrap();
    let agent = dir.agent(&format!("-p {} --token-file token", target.pid()), |it| it);
    let status = |route: &str, token: &str| {
        ask(
            &agent.address,
            &format!("GET {route} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n"),
        )
        .status
    };
    for route in ["/", "/metrics", "/report.json", "/folded", "/recordings", "/debug/pprof/heap"] {
        assert_eq!(
            [get(&agent.address, route).status, status(route, "sesam"), status(route, "sesame")],
            [401, 401, 200]
        );
    }
    assert_eq!(agent.text("/healthz"), "ok\n");
    fs::write(agent.dir.path("token"), "other").unwrap();
    eventually("the new token works", || status("/metrics", "other") == 200);
    assert_eq!(status("/metrics", "sesame"), 401);
}

#[test]
fn requests_reach_no_other_file_and_are_bounded() {
    let (_target, agent) = after_leaks("--dir kept");
    fs::write(agent.dir.path("secret"), "secret").unwrap();
    let link = "agent-20200101T000000000Z.trace";
    std::os::unix::fs::symlink(agent.dir.path("secret"), agent.dir.path("kept").join(link))
        .unwrap();
    for (request, status) in [
        ("GET /recordings/../secret HTTP/1.0", 404),
        ("GET /recordings/..%2Fsecret HTTP/1.0", 404),
        (&format!("GET /recordings/{link} HTTP/1.0"), 404),
        ("GET /folded?pid=1 HTTP/1.0", 400),
        ("GET /folded?view=%1b%ff HTTP/1.0", 400),
        ("GET /folded?view=faults HTTP/1.0", 404),
        ("GET /debug/pprof/profile?seconds=99999 HTTP/1.0", 400),
        ("GET /metrics HTTP/1.1\r\nHost: rebound.example", 403),
        ("DELETE /metrics HTTP/1.0", 405),
        ("POST /metrics HTTP/1.0\r\nContent-Length: 1000000000", 413),
    ] {
        assert_eq!(ask(&agent.address, &format!("{request}\r\n\r\n")).status, status, "{request}");
    }
    let huge = format!("GET /metrics HTTP/1.0\r\nFiller: {}\r\n\r\n", "x".repeat(100_000));
    assert!([0, 431].contains(&ask(&agent.address, &huge).status));

    let begin = |request: &str| {
        let mut stream = TcpStream::connect(&agent.address).unwrap();
        stream.write_all(request.as_bytes()).map(|()| stream).unwrap()
    };
    let long: Vec<_> =
        (0..4).map(|_| begin("GET /debug/pprof/heap?seconds=300 HTTP/1.0\r\n\r\n")).collect();
    eventually("profiles are refused", || {
        get(&agent.address, "/debug/pprof/heap?seconds=1").status == 503
    });
    drop(long);
    // Open more connections than the agent serves at once. Each times out, which lets the rest
    // through.
    for mut slow in (0..70).map(|_| begin("GET /met")).collect::<Vec<_>>().into_iter().take(60) {
        assert!(slow.read_to_end(&mut Vec::new()).is_ok());
    }
    assert!(agent.metric(r#"tracer_requests_refused_total{reason="too_slow"}"#) >= 60.0);
    assert_eq!(get(&agent.address, "/debug/pprof/heap?seconds=1").status, 200);
}

#[test]
fn full_disk_is_told_and_old_recordings_make_room() {
    let (target, dir) = (Running::ready("service leaks 1"), TestDir::new());
    fs::create_dir(dir.path("kept")).unwrap();
    let script = format!(
        "mount -t tmpfs -o size=16k none kept && exec {} agent --listen 0 -p {} --dir kept --roll-every 1s",
        binary().display(),
        target.pid()
    );
    let mut agent =
        Running::logging(command("unshare --mount sh -c").arg(script).current_dir(&dir));
    agent.expect("tracing ");
    let filler = format!("/proc/{}/cwd/kept/filler", agent.pid());
    assert!(fs::write(&filler, [0; 20_000]).is_err());
    // The first recording still fits into its last disk page. The agent deletes it to make room for
    // the next.
    agent.expect("a recording is incomplete: no space left on device");
    let is_whole = |entry: fs::DirEntry| {
        dir.tracer("report").arg(entry.path()).output().unwrap().status.success()
    };
    let folder = Path::new(&filler).parent().unwrap();
    eventually("the agent records again", || fs::read_dir(folder).unwrap().flatten().any(is_whole));
}

#[test]
fn heap_that_cannot_be_seen_has_no_series() {
    let target = Running::ready("stacks-static-stripped on_cue");
    let agent = agent(&format!("-p {}", target.pid()));
    eventually("the process is listed", || agent.metric("tracer_processes_without_heap") == 1.0);
    assert!(!agent.text("/metrics").contains("tracer_heap_live_bytes{"));
}
