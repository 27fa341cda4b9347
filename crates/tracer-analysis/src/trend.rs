//! Which stacks were still piling blocks up when the window ended.

use rustc_hash::FxHashMap;
use tracer_format::{
    amount::Amount,
    ids::{Nanos, SECOND, StackId},
    model::{LayerTotals, Model, Process},
    recording::{Layer, Memory, Step, tick_length},
};

use super::view::{Row, stacks, total, totals_by};

/// Less growth than this is the ordinary coming and going of blocks.
const MIN_GROWTH: u64 = 4 << 10;
/// Less than this is growth only if it is steady: start-up and lazy set-up leave as much behind.
pub const MATERIAL: u64 = 1 << 20;
const PARTS: usize = 8;
/// Blocks that turn over are sampled anew, so their level wanders. A rise that nothing else bears
/// out must be so many times the sampling error.
const WANDERING: u64 = 3;
/// A window shows a trend if it has this many ticks, and has lasted so long or has ended by itself.
const MIN_TICKS: u64 = 5;
pub const MIN_WINDOW: Nanos = SECOND;
pub const MIN_LIFE: Nanos = SECOND / 5;

/// The live bytes of some stacks in one part of the window.
#[derive(Clone, Copy, Default)]
struct Part {
    floor: u64,
    ceiling: u64,
    end: u64,
    fell: bool,
}

struct Course([Part; PARTS]);

impl Course {
    fn end(&self, part: usize) -> u64 {
        self.0[part].end
    }

    /// By how much the end lies above the whole first half, or the floor of the last quarter above
    /// that of the one before. Blocks that only come and go do neither.
    fn risen(&self) -> u64 {
        let ceiling = self.0[..4].iter().map(|it| it.ceiling).max().unwrap_or(0);
        let floor = |from: usize| self.0[from].floor.min(self.0[from + 1].floor);
        self.end(7).saturating_sub(ceiling).max(floor(6).saturating_sub(floor(4)))
    }

    /// The parts at whose end there were more bytes that never went away again.
    fn rises(&self) -> Vec<usize> {
        let lasting = |part: usize| {
            self.0[part + 1..].iter().fold(self.end(part), |least, it| least.min(it.floor))
        };
        (0..PARTS).filter(|&part| lasting(part) > part.checked_sub(1).map_or(0, lasting)).collect()
    }

    /// It has paused for longer than it ever did before, or each quarter has added far less than the last.
    fn levels_off(&self) -> bool {
        let rises = self.rises();
        let longest = rises.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(1);
        let [second, third, fourth] =
            [3, 5, 7].map(|part| self.end(part).saturating_sub(self.end(part - 2)) as f64);
        rises.last().is_none_or(|last| PARTS - 1 - last > 2 * longest)
            || (third < 0.7 * second && fourth < 0.7 * third)
    }

    fn has_fallen(&self) -> bool {
        self.0[4..].iter().any(|it| it.fell)
    }

    fn is_unbroken(&self) -> bool {
        !self.has_fallen() && self.end(3) < self.end(5) && self.end(5) < self.end(7)
    }

    /// What it lost in the later half, if it did so steadily.
    fn shrunk(&self) -> u64 {
        let falls = (4..PARTS).filter(|&part| self.end(part) < self.end(part - 1)).count();
        if falls >= 3 { self.end(3).saturating_sub(self.end(7)) } else { 0 }
    }
}

pub struct Growth {
    pub rows: Vec<Row>,
    /// In the later half of the window.
    pub risen: u64,
    /// No stack grows enough by itself.
    pub diffuse: bool,
}

/// One layer of one process over a window that is long enough to show a trend.
pub struct Trend<'a> {
    start: Nanos,
    window: Nanos,
    mean: f64,
    /// What the process gained in the later half, by the kernel's figures.
    gained: u64,
    /// How many parts a small rise must be spread over.
    steady: usize,
    layer_totals: &'a LayerTotals,
    steps: FxHashMap<StackId, Vec<&'a Step>>,
}

/// How long a layer was followed.
pub fn window(model: &Model, process: &Process, layer: Layer) -> Nanos {
    match layer {
        Layer::Mapped(_) | Layer::Resident(_) | Layer::Released => model.life(process),
        _ => model.heap_window(process),
    }
}

/// The most by which the process was larger, resident or not, than at `since`.
fn gained(process: &Process, since: Nanos) -> u64 {
    let before = process.memory.partition_point(|it| it.time <= since);
    let readings = &process.memory[before.saturating_sub(1)..];
    let gain = |figure: fn(&Memory) -> u64| {
        Some(readings.iter().map(figure).max()? - figure(readings.first()?))
    };
    gain(|it| it.anonymous).max(gain(|it| it.data)).unwrap_or(0)
}

impl<'a> Trend<'a> {
    pub fn of(model: &Model, process: &'a Process, layer: Layer) -> Option<Self> {
        let (start, window, layer_totals) =
            (process.started, window(model, process, layer), process.layer_totals(layer));
        let ticks = window / tick_length(start.saturating_add(window));
        if ticks < MIN_TICKS || window < if process.fate.is_some() { MIN_LIFE } else { MIN_WINDOW }
        {
            return None;
        }
        let mut steps: FxHashMap<_, Vec<_>> = FxHashMap::default();
        layer_totals
            .history
            .iter()
            .for_each(|step| steps.entry(step.owner.1).or_default().push(step));
        let mean = if layer == Layer::Heap { process.mean } else { 0.0 };
        let gained = gained(process, start.saturating_add(window / 2));
        let steady = if ticks < 7 { 3 } else { 5 };
        Some(Self { start, window, mean, gained, steady, layer_totals, steps })
    }

    fn course(&self, steps: &[&Step]) -> Course {
        let (mut ticks, mut live) =
            (steps.chunk_by(|one, other| one.time == other.time).peekable(), 0u64);
        Course(std::array::from_fn(|index| {
            let end = self.start.saturating_add(self.window / PARTS as u64 * (index as u64 + 1));
            let mut part = Part { floor: live, ceiling: live, ..Part::default() };
            while let Some(tick) = ticks.next_if(|tick| tick[0].time <= end || index == PARTS - 1) {
                let change = tick.iter().fold(0i64, |sum, step| sum.saturating_add(step.bytes));
                live = live.saturating_add_signed(change);
                (part.floor, part.ceiling) = (part.floor.min(live), part.ceiling.max(live));
                part.fell |= change < 0;
            }
            Part { end: live, ..part }
        }))
    }

    /// The rise must pass the sampling error, and be a tenth of what is held unless it is unbroken.
    fn rise(&self, course: &Course, held: Amount) -> Option<u64> {
        let (risen, error) = (course.risen(), held.bytes - held.interval(self.mean).0);
        let is_borne_out = !course.has_fallen() || self.gained >= risen / 4;
        let noise = if is_borne_out { error } else { error.saturating_mul(WANDERING) };
        (risen > MIN_GROWTH.max(noise) && (risen > held.bytes / 10 || course.is_unbroken()))
            .then_some(risen)
    }

    fn steady_rise(&self, course: &Course, held: Amount) -> Option<u64> {
        let risen = self.rise(course, held)?;
        let needed = if risen < MATERIAL { self.steady } else { 3 };
        (course.rises().len() >= needed && !course.levels_off()).then_some(risen)
    }

    fn by_stack(
        &self,
        rows: &[Row],
        judge: impl Fn(&Course, Amount) -> Option<u64>,
    ) -> Option<Growth> {
        let held = totals_by(rows.iter().copied(), |row| row.stack);
        let rises = held.into_iter().filter_map(|(stack, held)| {
            Some((stack, judge(&self.course(self.steps.get(&stack)?), held)?))
        });
        let rises: FxHashMap<_, _> = rises.collect();
        let rows: Vec<_> =
            rows.iter().filter(|row| rises.contains_key(&row.stack)).copied().collect();
        (!rows.is_empty()).then(|| Growth {
            rows,
            diffuse: false,
            risen: rises.values().fold(0, |sum, &it| sum.saturating_add(it)),
        })
    }

    /// Each stack is judged alone, so that neither a large steady heap nor a spike hides a leak. If
    /// none grows enough, all are judged together. Growth that only takes over from stacks that
    /// shrink is none.
    pub fn growing(&self, rows: &[Row]) -> Option<Growth> {
        let growth =
            self.by_stack(rows, |course, held| self.steady_rise(course, held)).or_else(|| {
                let stacks = stacks(rows);
                let steps: Vec<_> = self
                    .layer_totals
                    .history
                    .iter()
                    .filter(|it| stacks.contains(&it.owner.1))
                    .collect();
                let risen = self.steady_rise(&self.course(&steps), total(rows))?;
                Some(Growth {
                    risen,
                    diffuse: true,
                    ..self.by_stack(rows, |it, _| (it.end(7) > it.end(3)).then_some(0))?
                })
            })?;
        let shrunk =
            self.steps.values().fold(0u64, |sum, it| sum.saturating_add(self.course(it).shrunk()));
        (growth.risen.saturating_sub(shrunk) > growth.risen / 4).then_some(growth)
    }

    /// The stacks that rose late in too few steps to tell whether they will go on.
    pub fn stepping(&self, rows: &[Row]) -> Option<Growth> {
        self.by_stack(rows, |course, held| {
            self.rise(course, held)
                .filter(|_| course.rises().len() < 3 && course.rises().last() >= Some(&5))
        })
    }
}

/// The most that was live at the end of any tick from `since` to `until`, and just before.
pub fn most_live(layer_totals: &LayerTotals, since: Nanos, until: Nanos) -> u64 {
    let levels = layer_totals.levels().take_while(|level| level.0 <= until);
    levels.fold(0, |most, (time, live)| if time < since { live } else { most.max(live) })
}
