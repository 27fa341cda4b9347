//! Joins a new process to the trace.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tracer_common::shm::{
    socket::{Setup, option, request},
    stop,
};

use super::{
    patch,
    process::{self, INHERITED},
    socket::{Received, Socket},
    wait,
};

/// For a new program, which has inherited the socket with the tracer's setup waiting in it. It returns
/// once the program's functions are patched.
pub fn after_exec(socket: Socket, stack_top: u64) -> Option<()> {
    let Received::<Setup> { message: setup, descriptors: [file, doorbell, rules] } =
        socket.receive_promptly()?;
    process::adopt_trace(setup, doorbell.0, rules.0)?;
    let header = process::adopt_file(file.0, setup.seed)?;
    let answered = header.answered.load(Acquire);
    socket.send(request::STARTED, 0, &[])?;
    drop((socket, file, doorbell, rules));
    INHERITED.main_stack_top.store(stack_top, Relaxed);
    INHERITED.is_on.store(true, Release);
    wait::for_change(&header.answered, answered).then(|| patch::apply(header))
}

/// For a forked child, whose code is patched already. The caller must hold the process's lock.
pub fn as_forked_child() -> Option<()> {
    if process::has_option(option::ATTACHED) {
        process::stop(stop::BY_TRACER);
        return None;
    }
    let connect = || {
        let socket = Socket::connect()?;
        socket.send(request::FORKED, INHERITED.code_id.load(Relaxed) as i64, &[])?;
        let Received::<Setup> { message: setup, descriptors: [file, ..] } = socket.receive()?;
        (setup.tracer_secret == process::setup().tracer_secret).then_some(())?;
        process::adopt_file(file.0, setup.seed).map(drop)
    };
    connect().or_else(|| {
        process::doorbell().untraced_forks.fetch_add(1, Relaxed);
        process::stop(stop::TRACER_UNRESPONSIVE);
        None
    })
}
