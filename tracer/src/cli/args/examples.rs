//! The examples at the end of each `--help`.

pub const ALL: &str = "\
Examples:
  tracer run -- ./app --port 8080
  sudo tracer attach -p 4312 --duration 30s -o report.html
  sudo tracer snapshot -p 4312
  sudo tracer top -p 4312
  sudo tracer agent --name app --dir /var/lib/tracer
  tracer report app.trace --view peak -o peak.svg
  tracer diff before.trace after.trace";

pub const RUN: &str = "\
Examples:
  tracer run -- ./app --port 8080
  tracer run --max-leaked 0 -- ./unit_tests
  sudo tracer run --sample off --event cpu --event off-cpu --view wall -- ./app";

pub const ATTACH: &str = "\
Examples:
  sudo tracer attach -p 4312 --duration 30s
  sudo tracer attach -p 4312 --duration 1h -o report.html
  sudo tracer attach --container 3f2a --duration 1m";

pub const SNAPSHOT: &str = "\
Examples:
  sudo tracer snapshot -p 4312
  sudo tracer snapshot --name app --view retained -o holders.svg
  tracer snapshot --core core.4312";

pub const TOP: &str = "\
Examples:
  sudo tracer top -p 4312 --event cpu
  tracer top --log app.log -- ./app --port 8080";

pub const AGENT: &str = "\
Examples:
  sudo tracer agent --name app --dir /var/lib/tracer
  sudo tracer agent --all --push http://pyroscope:4040";

pub const REPORT: &str = "\
Examples:
  tracer report app.trace -o report.html
  tracer report app.trace --view peak -o peak.svg
  tracer report app.trace --thread 'worker*' --group-threads --function parse
  tracer report app.trace --debug-dir build/debug --since 1m";

pub const DIFF: &str = "\
Examples:
  tracer diff before.trace after.trace
  tracer diff before.trace after.trace --view peak -o change.svg
  tracer diff baseline.trace new.trace --max-growth 1M";

pub const GATE: &str = "\
Examples:
  LD_PRELOAD=$(tracer gate install /opt/tracer) ./app";

pub const DOCTOR: &str = "\
Examples:
  tracer doctor
  sudo tracer doctor --pid 4312";

pub const COMPLETIONS: &str = "\
Examples:
  tracer completions bash > ~/.local/share/bash-completion/completions/tracer";

pub const MAN: &str = "\
Examples:
  tracer man ~/.local/share/man/man1";
