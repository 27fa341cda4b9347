//! A whole trace, from a scripted backend down to the verdict. It needs no privilege.

use std::{
    collections::VecDeque,
    io,
    process::{Command, Stdio},
    sync::{Arc, Mutex, mpsc},
};

use anyhow::Result;
use serde_json::{Value, json};
use tracer_capture::{
    Sink,
    backend::{
        Backend, Connected, Context, EventSource, Lifecycle, MappedCode, Notice, Outbox, Polled,
        Prepared,
    },
    event::{Caller, Event, Fact, HeapEvent, Kind, Sample},
    process_table::IdAllocator,
};
use tracer_format::{
    ids::{Nanos, ProcessId, ThreadId},
    recording::{Allocator, Fate, Losses, Probed, Sampling},
};
use tracer_report::{Format, Options};

use super::{Session, Settings};

const MIB: u64 = 1 << 20;
/// Above the kernel's highest pid, so that no real process is looked at.
const CHILD_PID: u32 = 5_000_000;

/// What the test and the two halves of the backend share.
#[derive(Default)]
struct State {
    context: Option<(IdAllocator, Outbox)>,
    attached: Option<(u32, ProcessId)>,
    unread: Vec<Event>,
    /// Frees that the backend reports only when it is flushed.
    late_frees: Vec<Event>,
    losses: Losses,
    stopped: Option<mpsc::Sender<ProcessId>>,
}

#[derive(Clone, Default)]
struct Fake(Arc<Mutex<State>>);

impl Prepared for Fake {
    fn connect(self: Box<Self>, context: Context) -> Result<Connected> {
        self.0.lock().unwrap().context = Some((context.ids, context.outbox));
        let events = FakeEvents { fake: (*self).clone(), waiting: VecDeque::new(), read_until: 0 };
        Ok(Connected { backend: self, events: vec![Box::new(events)] })
    }
}

impl Backend for Fake {
    fn start(&mut self, code: &MappedCode, _: Nanos) -> Result<()> {
        self.0.lock().unwrap().attached = Some((code.process.pid, code.process.id));
        Ok(())
    }

    fn stop(&mut self, process: ProcessId) {
        self.0.lock().unwrap().stopped.as_ref().unwrap().send(process).unwrap();
    }

    fn stop_heap(&mut self, _: ProcessId) {
        unreachable!("nothing is too costly");
    }

    fn stop_all(&mut self) {}

    fn current_process(&self, pid: u32) -> Option<ProcessId> {
        let attached = self.0.lock().unwrap().attached;
        attached.filter(|&(known, _)| known == pid).map(|(_, process)| process)
    }

    fn pids(&self) -> Vec<u32> {
        self.0.lock().unwrap().attached.iter().map(|&(pid, _)| pid).collect()
    }

    fn flush(&mut self) -> Lifecycle {
        let state = &mut *self.0.lock().unwrap();
        let (_, outbox) = state.context.as_ref().unwrap();
        state.late_frees.drain(..).for_each(|event| outbox.late_event(event));
        if state.losses != Losses::default() {
            outbox.send(Fact::Record(std::mem::take(&mut state.losses).into()));
        }
        Lifecycle::Complete
    }
}

struct FakeEvents {
    fake: Fake,
    waiting: VecDeque<Event>,
    read_until: Nanos,
}

impl EventSource for FakeEvents {
    fn poll(&mut self, now: Nanos, notify: &mut dyn FnMut(Notice)) -> Polled {
        let new = std::mem::take(&mut self.fake.0.lock().unwrap().unread);
        new.iter().for_each(|event| notify(Notice::Event(event)));
        let polled = if new.is_empty() { Polled::Nothing } else { Polled::Some };
        self.waiting.extend(new);
        self.read_until = now;
        polled
    }

    fn horizon(&self) -> Nanos {
        self.waiting.front().map_or(self.read_until, |first| first.time)
    }

    fn deliver(&mut self, until: Nanos, sink: &mut dyn Sink) -> bool {
        let due = self.waiting.partition_point(|event| event.time <= until);
        self.waiting.drain(..due).for_each(|event| sink.event(event, None));
        due > 0
    }

    fn close(&mut self) {
        self.read_until = Nanos::MAX;
    }
}

/// Adds events to a locked [`State`], so that the capture sees all of them at once.
struct Script<'a> {
    state: &'a mut State,
    ids: IdAllocator,
    outbox: Outbox,
}

impl Script<'_> {
    fn event(&mut self, process: ProcessId, kind: Kind) {
        self.state.unread.push(Event { time: self.outbox.clock.now(), process, kind });
    }

    fn thread(&mut self, process: ProcessId, pid: u32, tid: u32, name: &str) -> ThreadId {
        let thread = self.ids.thread();
        self.event(process, Kind::ThreadStart { thread, pid, tid, name: name.into() });
        thread
    }

    fn allocate(&mut self, process: ProcessId, thread: ThreadId, address: u64, size: u64) {
        let by = Caller { thread, calls: 0 };
        let sample = Sample { by, address, size, mean: 0.0, refills: None, gated: false };
        self.event(process, Kind::Alloc(sample));
    }

    fn free(&mut self, process: ProcessId, thread: ThreadId, address: u64) {
        self.event(process, Kind::Heap(HeapEvent::Free(Caller { thread, calls: 0 }, address)));
    }

    /// A worker of the parent leaves 3 MiB behind, and has 1 MiB freed by the main thread.
    fn parent(&mut self, parent: ProcessId, pid: u32) {
        self.outbox.note(parent, Probed { process: parent, allocator: Allocator::Glibc });
        let main = self.thread(parent, pid, pid, "main");
        let worker = self.thread(parent, pid, CHILD_PID + 1, "worker");
        self.allocate(parent, worker, 0x1000, 3 * MIB);
        self.allocate(parent, worker, 0x2000, MIB);
        self.free(parent, main, 0x2000);
        self.event(parent, Kind::ThreadExit { thread: worker, tid: CHILD_PID + 1, held: false });
    }

    /// A child calls `exec` and exits. The free of its worker's only block finds the ring full.
    fn child(&mut self, parent: ProcessId) -> [ProcessId; 2] {
        let (forked, child, pid) = (self.ids.process(), self.ids.process(), CHILD_PID);
        self.event(forked, Kind::Fork { parent, pid, name: "forked".into(), held: false });
        self.event(
            child,
            Kind::Exec { replaced: Some(forked), pid, name: "child".into(), held: false },
        );
        self.outbox.note(child, Probed { process: child, allocator: Allocator::Glibc });
        self.thread(child, pid, pid, "child");
        let worker = self.thread(child, pid, pid + 2, "worker");
        self.allocate(child, worker, 0x1000, 5 * MIB);
        let kind = Kind::Heap(HeapEvent::LateFree(0x1000));
        self.state.late_frees.push(Event { time: self.outbox.clock.now(), process: child, kind });
        self.state.losses = Losses { allocations: 2, late_frees: 1, ..Losses::default() };
        self.event(child, Kind::ThreadExit { thread: worker, tid: pid + 2, held: false });
        self.event(child, Kind::ProcessEnd { fate: Fate::Exited(7), out_of_memory: false });
        [forked, child]
    }
}

#[test]
fn scripted_backend_drives_a_trace_to_its_verdict() {
    // It only gives the capture a real process to read in /proc, and ends when its input closes.
    let mut cat = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let (fake, (stopped, stops)) = (Fake::default(), mpsc::channel());
    fake.0.lock().unwrap().stopped = Some(stopped);
    let capture = tracer_capture::Settings::for_tests(Sampling::All);
    let settings = Settings { capture, rolling: false };
    let mut session =
        Session::start(Box::new(fake.clone()), &settings, Box::new(io::sink())).unwrap();
    session.capture.attach(&[cat.id()]).unwrap();

    let ended = {
        let state = &mut *fake.0.lock().unwrap();
        let ((ids, outbox), (pid, parent)) =
            (state.context.clone().unwrap(), state.attached.unwrap());
        let mut script = Script { state, ids, outbox };
        script.parent(parent, pid);
        script.child(parent)
    };
    assert_eq!([stops.recv().unwrap(), stops.recv().unwrap()], ended);
    let model = session.finish().unwrap().model;
    cat.wait().unwrap();

    let mut report = Vec::new();
    tracer_report::write(&model, &Options::new(Format::Json, None), &mut report).unwrap();
    let report: Value = serde_json::from_slice(&report).unwrap();
    let [parent, child] = &report["processes"].as_array().unwrap()[..] else {
        panic!("{report:#}")
    };

    assert_eq!(parent["verdict"]["kind"], "outlived", "{parent:#}");
    assert_eq!(parent["outlived"], json!({ "blocks": 1, "bytes": 3 * MIB }));
    let [cross_thread] = &parent["cross_thread"].as_array().unwrap()[..] else {
        panic!("{parent:#}")
    };
    assert_eq!(cross_thread["bytes"], MIB, "{cross_thread}");

    assert_eq!(model.process(ended[0]).unwrap().fate, Some(Fate::Replaced));
    assert_eq!(child["end"], json!({ "kind": "exit", "status": 7 }));
    assert_eq!(child["freed"], json!({ "blocks": 1, "bytes": 5 * MIB }), "the late free counts");
    assert_eq!(child["outlived"]["bytes"], 0);

    assert_eq!(report["trust"]["lost_events"], 3);
    assert_eq!(report["trust"]["exact"], false);
}
