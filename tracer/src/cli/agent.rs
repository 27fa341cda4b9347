//! `tracer agent`.

use std::{io::Write, net::TcpListener};

use anyhow::{Result, anyhow};
use clap::error::ErrorKind;
use nix::sys::signal::{SigSet, Signal};
use tracer_capture::capture::{self, Engine, Search};
use tracer_format::escape;
use tracer_linux::sys::signal::{is_ignored, watch_signals};

use super::{
    args::{self, Mode},
    cause, say,
    target::Aim,
    trace::{allow_many_files, block_on},
};
use crate::{
    agent::{Agent, Secret, Shelf, push},
    session::{self, Session},
};

/// A prime, so that it keeps step with no timer, and low enough for a whole host.
const CPU_FREQUENCY: u64 = 19;

pub fn agent(arguments: args::Agent) -> Result<u8> {
    let args::Agent { target, listen, capture, shelf, .. } = &arguments;
    if capture.record.is_some() {
        let message =
            "the agent keeps rolling recordings; give --dir a folder instead of --record\n";
        clap::Error::raw(ErrorKind::ArgumentConflict, message).exit();
    }
    let search = match target.aim(true)? {
        Aim::Pids(pids) => Search::following(&pids),
        Aim::Search(search) => search,
    };
    let token =
        arguments.token_file.as_ref().map(|path| Secret::read(path, "--token-file")).transpose()?;
    let client = client(&arguments)?;
    capture::check_privilege()?;
    let listener = TcpListener::bind(listen).map_err(|error| {
        anyhow!("cannot listen on {listen}: {}; give --listen another address", cause(&error))
    })?;
    let address = listener.local_addr()?;
    if token.is_none() && !address.ip().is_loopback() {
        say(format!(
            "warning: other machines get only /healthz and /metrics from {address}; add --token-file to serve them the rest"
        ));
    }
    let folder = shelf.dir.as_ref().filter(|_| !capture.no_record);
    let mut shelf_in_use =
        folder.map(|it| Shelf::open(it, shelf.max_dir_size, shelf.max_age)).transpose()?;

    allow_many_files()?;
    // Blocked before any thread starts, so that all inherit it.
    let hangup = (!is_ignored(libc::SIGHUP)).then_some(Signal::SIGHUP);
    let ends: SigSet =
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT].into_iter().chain(hangup).collect();
    (ends | Signal::SIGXFSZ).thread_block()?;
    let settings = settings(&arguments)?;
    let engine = Engine::load(settings.capture.clone())?;
    let sink = shelf_in_use.as_mut().map_or(Ok(Box::new(std::io::sink()) as _), Shelf::begin)?;
    let mut session = Session::start(engine, &settings, sink)?;
    if client.is_some() {
        push::open_taps(&session.remote);
    }
    let wanted = search.to_string();
    let pids = session.search(search)?;
    session.capture.missing_pool().into_iter().for_each(|it| say(format!("warning: {it}")));
    block_on(async {
        let signals = watch_signals(&ends)?;
        let agent = Agent {
            session,
            shelf: shelf_in_use,
            roll_every: shelf.roll_every,
            token,
            client,
            log_kills: !capture.quiet,
            log: |line| say(line),
        };
        let line = escape::text(target.announce(&pids, Some(&wanted)));
        let _ = writeln!(std::io::stderr(), "tracing {line}; serving http://{address}");
        agent.run(listener, async { drop(signals.readable().await) }).await.map(|()| 0)
    })
}

fn settings(arguments: &args::Agent) -> Result<session::Settings> {
    let mut settings = arguments.capture.settings(Mode::Search, false)?;
    settings.rolling = true;
    let wish = &mut settings.capture.events;
    if !arguments.no_cpu && !arguments.capture.provides("cpu") {
        if wish.events.is_empty() {
            wish.frequency = Some(CPU_FREQUENCY);
        }
        wish.events.push("cpu".into());
    }
    Ok(settings)
}

fn client(args::Agent { target, push: options, .. }: &args::Agent) -> Result<Option<push::Client>> {
    let Some(url) = options.push.clone() else { return Ok(None) };
    let token =
        options.push_token_file.as_ref().map(|path| Secret::read(path, "--push-token-file"));
    let settings = push::Settings {
        url,
        service: options.push_name.clone().unwrap_or_else(|| push::service_like(&target.word())),
        labels: options.push_label.clone(),
        interval: options.push_interval,
        token: token.transpose()?,
        user: options.push_user.clone(),
        tenant: options.push_tenant.clone(),
    };
    push::Client::new(settings, options.push_ca.as_deref()).map(Some)
}
