//! Plays the fuzzer's bytes as the processes of a command and their gates, for the real reader.
//!
//! The bytes are a list of steps. Most steps write what a gate would write, so that the reader goes
//! on. The others damage the shared memory, or have the reader take a pass between two changes.

use std::sync::{
    Arc,
    atomic::Ordering::Relaxed,
    mpsc::{self, Sender},
};

use tracer_common::{
    event::call,
    sampler::Mean,
    shm::{
        self, MIN_RING_BYTES,
        record::{GUESSED, Head, StackHead, end, flag, kind},
    },
};
use tracer_format::{
    ids::{Nanos, ProcessId},
    recording::Sampling,
};
use tracer_linux::{arch::MIN_PAGE_SIZE, binary::Binary, sys::shared_memory::Shared};

use super::{
    process_file::ProcessFile,
    reader::Reader,
    shared::{Change, Common, Update},
    stamp::Stamper,
};
use crate::{
    Settings, Sink,
    backend::{Context, EventSource, Outbox},
    clock::Clock,
    event::{Fact, Kind},
    process_table::IdAllocator,
};

/// Steps below this are ones that a gate takes, and the rest do damage.
const FIRST_DAMAGE: u8 = 0xe0;
/// A byte from here up stands for a number that no gate would write.
const FIRST_EXTREME: u8 = 0xfc;
/// These keep a short input from taking long. A real trace has no such limits.
const MAX_RECORDS: usize = 10_000;
const MAX_RINGS: usize = 100;
const MAX_PROCESSES: u32 = 8;
/// Where the binary, the heap and the stack lie in each process.
const CODE: u64 = 0x40_0000;
const CODE_BYTES: u64 = 0x4000;
const HEAP: u64 = 0x1000_0000;
const STACK: u64 = 0x7000_0000;
/// The functions of the binary lie in the 256 bytes from here.
const TEXT_OFFSET: u64 = 0x380;
/// No real process has a pid from here up.
const FIRST_PID: u32 = 1 << 23;

/// Runs the steps in `bytes`, in processes that have `binary` mapped. Returns how many allocations
/// were written, unless some step did what no gate does.
pub fn feed(
    bytes: &[u8],
    binary: &Arc<Binary>,
    settings: &Settings,
    sink: &mut dyn Sink,
) -> Option<u64> {
    let (clock, ids) = (Clock::start(), IdAllocator::default());
    let common =
        Arc::new(Common::new(settings, Stamper::new(clock), false).expect("shared memory"));
    let context =
        Context { ids: ids.clone(), library: Arc::default(), outbox: Outbox::new(clock).0 };
    let (updates, update_queue) = mpsc::channel();
    let mut command = Command {
        input: Input { bytes, is_plausible: true },
        reader: Reader::new(settings, common.clone(), &context, update_queue, None),
        stamper: Stamper::new(clock),
        processes: Vec::new(),
        totals: Totals::default(),
        settings,
        binary,
        sink,
        common,
        ids,
        updates,
    };
    command.begin_process(|pid, name| Kind::Exec { replaced: None, pid, name, held: false });
    while !command.input.bytes.is_empty() && command.totals.records < MAX_RECORDS {
        match command.input.byte() {
            step @ ..FIRST_DAMAGE => command.behave(step),
            step => command.damage(step),
        }
    }
    command.common.stop();
    command.read();
    command.sink.input(Fact::End(clock.now()).into());
    command.sink.flush(None);
    command.input.is_plausible.then_some(command.totals.allocations)
}

/// The rest of the fuzzer's bytes, followed by zeros.
struct Input<'a> {
    bytes: &'a [u8],
    /// A gate could have written everything so far.
    is_plausible: bool,
}

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.bytes.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    /// Mostly one of the first few multiples of `step` above `base`, so that values recur.
    fn word(&mut self, base: u64, step: u64) -> u64 {
        let choice = self.byte();
        self.is_plausible &= choice < FIRST_EXTREME;
        match choice.checked_sub(FIRST_EXTREME) {
            None => base + u64::from(choice) * step,
            Some(0) => u64::MAX - u64::from(self.byte()),
            Some(1) => 1 << self.below(64),
            Some(2) => u64::MAX >> self.below(64),
            Some(_) => u64::from_le_bytes(std::array::from_fn(|_| self.byte())),
        }
    }

    fn return_address(&mut self) -> u64 {
        self.word(CODE + TEXT_OFFSET, 1)
    }
}

/// The writing end of a ring.
struct Ring {
    shared: Shared<shm::Ring>,
    head: usize,
    tid: u64,
    calls: u32,
    /// How many frames the next stack can keep.
    frames: usize,
}

impl Ring {
    /// Returns whether there was room.
    fn write(&mut self, record: &[u64]) -> bool {
        let (words, tail) = (self.shared.words(), self.shared.tail.position.load(Relaxed) as usize);
        let limit = if tail > self.head { tail } else { words.len() };
        if self.head + record.len() >= limit {
            if tail > self.head || record.len() >= tail {
                return false;
            }
            words[self.head].store(Head::new(kind::WRAP, 0, 1, 0).0, Relaxed);
            self.head = 0;
        }
        words[self.head..].iter().zip(record).for_each(|(to, &word)| to.store(word, Relaxed));
        self.head += record.len();
        self.shared.head.store(self.head as u32, Relaxed);
        true
    }
}

struct Process {
    id: ProcessId,
    file: Arc<ProcessFile>,
    /// The last is the one that the next step writes to.
    rings: Vec<Ring>,
    rings_end: u64,
}

#[derive(Default)]
struct Totals {
    allocations: u64,
    records: usize,
    rings: usize,
    threads: u64,
    processes: u32,
}

struct Command<'a> {
    input: Input<'a>,
    settings: &'a Settings,
    binary: &'a Arc<Binary>,
    sink: &'a mut dyn Sink,
    common: Arc<Common>,
    reader: Reader,
    stamper: Stamper,
    ids: IdAllocator,
    updates: Sender<Update>,
    /// The last is the one that takes the next step.
    processes: Vec<Process>,
    totals: Totals,
}

impl Command<'_> {
    fn process(&mut self) -> &mut Process {
        self.processes.last_mut().expect("the last process never ends")
    }

    fn ring(&mut self) -> &mut Ring {
        self.process().rings.last_mut().expect("a process starts with a ring")
    }

    /// One pass of the merge thread.
    fn read(&mut self) {
        self.reader.poll(0, &mut |_| {});
        self.reader.deliver(Nanos::MAX, self.sink);
        self.sink.flush(Some(self.reader.horizon().min(self.stamper.now().time)));
    }

    fn update(&self, process: ProcessId, change: Change) {
        let update = Update { stamp: self.stamper.now().stamp, process, change };
        self.updates.send(update).expect("the reader is alive");
    }

    fn write(&mut self, kind: u8, flags: u8, body: &[u64]) {
        let head = Head::new(kind, flags, body.len() + 2, self.ring().calls);
        self.write_words(&[&[head.0, self.stamper.now().stamp], body].concat());
    }

    /// Like a gate, this waits for the reader once if the ring is full.
    fn write_words(&mut self, record: &[u64]) {
        self.totals.records += 1;
        if !self.ring().write(record) {
            self.read();
            self.ring().write(record);
        }
    }

    fn begin_process(&mut self, event: impl FnOnce(u32, String) -> Kind) {
        self.totals.processes += 1;
        let file = ProcessFile::new(&self.common.setup, &Settings::for_tests(Sampling::All))
            .expect("shared memory");
        let (id, file) = (self.ids.process(), Arc::new(file));
        let event = event(FIRST_PID + self.totals.processes, "fuzzed".into());
        self.update(id, Change::Begun { event, file: Some(file.clone()) });
        self.read();
        self.sink.unwinder().map(id, CODE..CODE + CODE_BYTES, 0, self.binary.clone());
        let rings_end = shm::offset::RINGS;
        self.processes.push(Process { id, file, rings: Vec::new(), rings_end });
        self.add_ring(MIN_RING_BYTES);
        self.start_thread(true);
    }

    fn add_ring(&mut self, bytes: u64) {
        self.totals.rings += 1;
        self.input.is_plausible &= self.totals.rings <= self.settings.max_threads as usize;
        let Process { file, rings, rings_end, .. } = self.process();
        let shared: Shared<shm::Ring> = file.file.map(*rings_end, bytes).expect("a ring");
        shared.bytes.store(bytes, Relaxed);
        *rings_end += bytes;
        file.header.rings_end.store(*rings_end, Relaxed);
        rings.push(Ring { shared, head: 0, tid: 0, calls: 0, frames: 0 });
    }

    fn start_thread(&mut self, is_main: bool) {
        self.totals.threads += 1;
        let (tid, name) = (self.totals.threads, u64::from_le_bytes(*b"worker\0\0"));
        let ring = self.ring();
        (ring.tid, ring.calls, ring.frames) = (tid, 0, 0);
        self.write(kind::THREAD_START, is_main.into(), &[tid, name, 0]);
    }

    fn move_thread(&mut self) {
        self.write(kind::CLOSE, 0, &[]);
        let Ring { tid, calls, .. } = self.process().rings.pop().expect("a ring");
        let bytes = MIN_RING_BYTES << self.input.below(3);
        self.add_ring(bytes);
        let ring = self.ring();
        (ring.tid, ring.calls) = (tid, calls);
        self.write(kind::THREAD_MOVED, 0, &[tid]);
    }

    /// Writes a record whose `body` is followed by a stack.
    fn write_with_stack(&mut self, kind: u8, flags: u8, body: &[u64]) {
        let (choice, known) = (self.input.byte(), self.ring().frames);
        let (how, new) = (choice & 3, usize::from(choice >> 2 & 7));
        let room = self.settings.depth as usize + 1;
        let kept = if how == end::KEPT { self.input.below(known.min(room) + 1) } else { 0 };
        let guessed = if choice >> 5 == 7 { GUESSED } else { 0 };
        let mut body = [body, &[StackHead::new(how, kept, new).0]].concat();
        body.extend((0..new).map(|_| self.input.return_address() | guessed));
        self.ring().frames = if how == end::COPIED { 0 } else { kept + new };
        if how == end::COPIED {
            body.push(self.input.return_address());
            body.extend([STACK; 3].map(|base| self.input.word(base, 8)));
            for _ in 0..self.input.below(16) {
                let is_code = self.input.below(2) == 0;
                body.push(if is_code {
                    self.input.return_address()
                } else {
                    self.input.word(STACK, 8)
                });
            }
        }
        self.write(kind, flags, &body);
    }

    fn allocate(&mut self, flags: u8, address: u64) {
        self.totals.allocations += 1;
        self.ring().calls += 1;
        let mut body = vec![address, self.input.word(1, 24)];
        if self.settings.sampling != Sampling::All {
            body.push(self.input.word(Mean::from_bytes(1024.0).0, 1 << 10));
        }
        self.write_with_stack(kind::ALLOC, flags, &body);
    }

    fn change_region(&mut self) {
        let calls = [call::MMAP, call::MUNMAP, call::MREMAP, call::BRK, call::MADVISE];
        let which = calls[self.input.below(calls.len())] as u8;
        let [start, len, new_len, result] =
            [CODE, 0, 0, CODE].map(|base| self.input.word(base, MIN_PAGE_SIZE));
        let (flags, age) = (self.input.word(0, 1), self.input.word(0, 1000));
        let began = self.stamper.now().stamp.wrapping_sub(age);
        let body = [start, len, new_len, flags, result, began, self.input.return_address()];
        self.write_with_stack(kind::REGION, which, &body);
    }

    /// Takes a step that a process with a gate can take.
    fn behave(&mut self, step: u8) {
        let has_room = self.totals.rings < MAX_RINGS;
        let may_begin = self.totals.processes < MAX_PROCESSES;
        let number = self.input.byte();
        let block = HEAP + u64::from(number) * 16;
        match step % 28 {
            0..4 => self.allocate(0, block),
            4 => self.allocate(1 << flag::POOL_SHIFT, block),
            5..8 => self.write(kind::FREE, 0, &[block]),
            8 => self.write(kind::RELEASE, 0, &[block]),
            9 => self.allocate(flag::COMMITS, block),
            10 => self.write(kind::COMMIT, 0, &[]),
            11 => self.write(kind::RESTORE, 0, &[block]),
            12 => self.write(kind::ALLOCATOR_USED, number, &[]),
            13 => {
                let body = [self.input.word(HEAP, 16), self.input.word(0, 8)];
                self.write_with_stack(kind::POOL_TAKE + number % 2, 0, &body);
            }
            14 | 15 => self.change_region(),
            16 => {
                let body = [number.into(), self.input.word(0, 0x0101), self.input.word(0, 1)];
                self.write(kind::THREAD_NAME, 0, &body);
            }
            17 => self.write(kind::THREAD_EXIT, 0, &[]),
            18 => self.write(kind::CODE_CHANGED + number % 2, number & 2, &[number.into(); 8]),
            19 => self.start_thread(false),
            20 if has_room => {
                self.add_ring(MIN_RING_BYTES);
                self.start_thread(false);
            }
            21 if has_room => self.move_thread(),
            22 => move_to_end(&mut self.process().rings, number),
            23 => move_to_end(&mut self.processes, number),
            24 => match (number % 4, self.process().id) {
                (0 | 1, parent) if may_begin => {
                    self.begin_process(|pid, name| Kind::Fork { parent, pid, name, held: false });
                }
                (2, old) if may_begin => {
                    self.processes.pop();
                    let replaced = Some(old);
                    self.begin_process(|pid, name| Kind::Exec { replaced, pid, name, held: false });
                }
                (_, id) if self.processes.len() > 1 => {
                    self.update(id, Change::Ended { fate: None, out_of_memory: number >= 0x80 });
                    self.processes.pop();
                }
                _ => {}
            },
            // Enough records to wrap a ring, with the same stack. Every third block stays live.
            25 => {
                let again = self.input.bytes;
                for index in 0..u64::from(number) {
                    self.input.bytes = again;
                    self.allocate(0, block + index * 16);
                    if index % 3 != 0 {
                        self.write(kind::FREE, 0, &[block + index * 16]);
                    }
                }
            }
            _ => self.read(),
        }
    }

    /// Takes a step that only a process which writes to the shared memory itself can take.
    fn damage(&mut self, step: u8) {
        self.input.is_plausible = false;
        let (place, value) = (usize::from(self.input.byte()), self.input.word(0, 1));
        let (file, now) = (self.process().file.clone(), self.stamper.now().stamp);
        let header = &*file.header;
        match step % 8 {
            0 => self.allocate(place as u8, value),
            1 | 2 => {
                let (flags, count) = (self.input.byte(), self.input.below(16));
                let head = Head::new(place as u8 % 20, flags, count + 2, value as u32);
                let shift = self.input.word(0, 1 << 10);
                let stamp = if step % 8 == 1 { now.wrapping_add(shift) } else { now ^ shift };
                let body = (0..count).map(|_| self.input.word(0, 1));
                let record: Vec<_> = [head.0, stamp].into_iter().chain(body).collect();
                self.write_words(&record);
            }
            // One of the latest words, which the reader may or may not have seen.
            3 => {
                let Ring { shared, head, .. } = self.ring();
                shared.words()[head.saturating_sub(place)].fetch_xor(value, Relaxed);
            }
            4 => self.ring().shared.head.store(value as u32, Relaxed),
            5 => self.ring().shared.bytes.store(value.wrapping_mul(MIN_PAGE_SIZE), Relaxed),
            6 => {
                let fields = [
                    &header.stopped,
                    &header.rings_end,
                    &header.lost_allocations,
                    &header.lost_frees,
                    &header.lost_others,
                    &header.untraced_children,
                ];
                fields[place % fields.len()].fetch_add(value, Relaxed);
            }
            _ => self.common.doorbell.untraced_forks.store(value as u32, Relaxed),
        }
    }
}

fn move_to_end<T>(items: &mut [T], choice: u8) {
    items.swap(usize::from(choice) % items.len(), items.len() - 1);
}
