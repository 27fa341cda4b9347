//! Options from environment variables and a configuration file, and the errors for wrong ones.

use std::fs;

use crate::harness::*;

#[test]
fn flag_goes_before_variable_and_variable_before_file() {
    let sampling = |flags: &str, variable: &str| {
        let dir = TestDir::new();
        fs::write(
            dir.path("it.toml"),
            "\u{feff}sample = '4k'\r\nno_record = true\r\nevent = ['cpu']\r\n",
        )
        .unwrap();
        let traced = dir.run_with(flags, "processes in_child 1", |it| {
            it.env("TRACER_CONFIG", "it.toml").env("TRACER_SAMPLE", variable)
        });
        assert!(
            traced.process()["events"]["cpu"].is_object() && traced.dir.path("it.trace").exists()
        );
        traced.json["window"]["sample"].to_string()
    };
    assert_eq!(
        [sampling("--sample all", "8k"), sampling("", "8k"), sampling("", "")],
        ["\"all\"", "8192.0", "4096.0"]
    );
}

#[test]
fn example_file_starts_an_agent_and_a_typed_target_replaces_its_own() {
    let target = Running::ready("service serves");
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/agent.toml");
    let agent = agent(&format!("--config {example} -p {} --dir kept", target.pid()));
    assert_eq!(agent.json()["processes"][0]["pid"], target.pid());
}

#[test]
fn wrong_setting_is_named_with_its_fix() {
    let dir = TestDir::new();
    for (file, variable, message) in [
        (
            "lisen = 9470",
            "",
            "lisen in it.toml is no option of `tracer agent`; did you mean listen?",
        ),
        ("[agent]\nlisten = 1", "", "write the options without a [table]"),
        ("\nlisten = 127.0.0.1:1", "", "it.toml, line 2: "),
        ("sample = 'lots'", "", "sample in it.toml cannot be 'lots': expected auto, all"),
        ("listen = [1, 2]", "", "listen in it.toml takes one value"),
        ("no-cpu = 'perhaps'", "", "no-cpu in it.toml is perhaps; make it true or false"),
        ("push = 'ftp://there'", "", "expected a URL"),
        ("push-label = {a = 'b,c'}", "", "expected a value without"),
        ("", "TRACER_MAX_AGE=soon", "TRACER_MAX_AGE cannot be 'soon'"),
        (
            "",
            "TRACER_TOKENFILE=x",
            "TRACER_TOKENFILE is no option, and is ignored; did you mean TRACER_TOKEN_FILE?",
        ),
    ] {
        fs::write(dir.path("it.toml"), file).unwrap();
        let output =
            dir.wrapped(&format!("env {variable}"), "agent --config it.toml").output().unwrap();
        assert!(
            output.status.code() == Some(2) && text(&output.stderr).contains(message),
            "{output:?}"
        );
    }
}

#[test]
fn target_that_is_not_there_is_an_error_that_leaves_no_file() {
    let dir = TestDir::new();
    for (line, status, message) in [
        ("attach --cgroup /no/such/group", 1, "there is no cgroup /no/such/group"),
        ("attach --container no-such-container", 1, "no running container is no-such-container"),
        (
            "attach --name no-such-program --duration 200ms",
            1,
            "there were no processes named no-such-program",
        ),
        ("attach --name no-such-program --pid 4000000", 2, "cannot be used with"),
        ("agent --name no-such-program --record it.trace", 2, "give --dir a folder"),
        ("agent --name no-such-program --token-file /dev/null", 1, "it is empty"),
        (
            "agent --name no-such-program --listen 0 --dir /proc/nowhere",
            1,
            "give --dir a writable folder",
        ),
    ] {
        let output = dir.tracer(line).output().unwrap();
        assert!(
            output.status.code() == Some(status) && text(&output.stderr).contains(message),
            "{line}: {output:?}"
        );
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}
