//! `tracer agent`.

use std::{io::Write, net::TcpListener};

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use nix::sys::signal::{SigSet, Signal};
use tracer_capture::{Search, backend::ebpf};
use tracer_format::escape;
use tracer_linux::sys::signal::{is_ignored, watch_signals};

use super::{
    args::{self, Mode},
    backend, cause,
    live_trace::{block_on, raise_open_file_limit},
    say,
    target::Selection,
};
use crate::{
    agent::{Agent, RecordingStore, TokenFile, push},
    session::{self, Session},
};

/// In Hz. A prime avoids sampling in lockstep with timers, and this one is low enough for a whole
/// host.
const CPU_FREQUENCY: u64 = 19;

pub fn agent(arguments: args::Agent) -> Result<u8> {
    let args::Agent { target, listen, capture, recordings, .. } = &arguments;
    if capture.recording.record.is_some() {
        let message =
            "the agent keeps rolling recordings; give --dir a folder instead of --record\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    let search = match target.selection(true)? {
        Selection::Pids(pids) => Search::following(&pids, !target.no_children),
        Selection::Search(search) => search,
    };
    let token = arguments
        .token_file
        .as_ref()
        .map(|path| TokenFile::read(path, "--token-file"))
        .transpose()?;
    let client = push_client(&arguments)?;
    let settings = settings(&arguments)?;
    let needs_ebpf =
        capture.option_needing_ebpf().is_some() || !settings.capture.events.events.is_empty();
    backend::check_privilege(Mode::Search, needs_ebpf)?;
    let listener = TcpListener::bind(listen).map_err(|error| {
        anyhow!("cannot listen on {listen}: {}; give --listen another address", cause(&error))
    })?;
    let address = listener.local_addr()?;
    if token.is_none() && !address.ip().is_loopback() {
        say(format!(
            "warning: other machines get only /healthz and /metrics from {address}; add --token-file to serve them the rest"
        ));
    }
    let folder = recordings.dir.as_ref().filter(|_| !capture.recording.no_record);
    let mut store = folder
        .map(|path| RecordingStore::open(path, recordings.max_dir_size, recordings.max_age))
        .transpose()?;

    raise_open_file_limit()?;
    // Block the signals before any thread starts, so that every thread inherits the mask.
    let hangup = (!is_ignored(libc::SIGHUP)).then_some(Signal::SIGHUP);
    let shutdown_signals: SigSet =
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT].into_iter().chain(hangup).collect();
    (shutdown_signals | Signal::SIGXFSZ).thread_block()?;
    let engine = backend::prepare(Mode::Search, needs_ebpf, settings.capture.clone())?;
    let sink = store
        .as_mut()
        .map_or(Ok(Box::new(std::io::sink()) as _), RecordingStore::start_recording)?;
    let mut session = Session::start(engine, &settings, sink)?;
    if client.is_some() {
        push::start_profiles(&session.recorder);
    }
    let wanted = search.to_string();
    let pids = session.search(search)?;
    session.capture.missing_pool().into_iter().for_each(|it| say(format!("warning: {it}")));
    block_on(async {
        let signals = watch_signals(&shutdown_signals)?;
        let agent = Agent {
            session,
            store,
            roll_every: recordings.roll_every,
            token,
            push_client: client,
            log_kills: !capture.quiet,
            log: |line| say(line),
        };
        let line = escape::text(target.describe(&pids, Some(&wanted)));
        let _ = writeln!(std::io::stderr(), "tracing {line}; serving http://{address}");
        target.warn_of_cost_to_others(capture);
        agent.run(listener, async { drop(signals.readable().await) }).await.map(|()| 0)
    })
}

fn settings(arguments: &args::Agent) -> Result<session::Settings> {
    let mut settings = arguments.capture.settings(Mode::Search, false)?;
    settings.rolling = true;
    let request = &mut settings.capture.events;
    if !arguments.no_cpu && !arguments.capture.provides("cpu") {
        if request.events.is_empty() && ebpf::check_privilege().is_err() {
            say("warning: CPU time is not sampled, since that needs root");
            return Ok(settings);
        } else if request.events.is_empty() {
            request.frequency = Some(CPU_FREQUENCY);
        }
        request.events.push("cpu".into());
    }
    Ok(settings)
}

fn push_client(
    args::Agent { target, push: options, .. }: &args::Agent,
) -> Result<Option<push::Client>> {
    let Some(url) = options.push.clone() else { return Ok(None) };
    let token =
        options.push_token_file.as_ref().map(|path| TokenFile::read(path, "--push-token-file"));
    let settings = push::Settings {
        url,
        service: options
            .push_name
            .clone()
            .unwrap_or_else(|| push::default_service_name(&target.short_name())),
        labels: options.push_label.clone(),
        interval: options.push_interval,
        token: token.transpose()?,
        user: options.push_user.clone(),
        tenant: options.push_tenant.clone(),
    };
    push::Client::new(settings, options.push_ca.as_deref()).map(Some)
}
