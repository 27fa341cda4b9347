//! Reads and writes a gate's variables from outside, while its process runs.

use std::{io, mem::offset_of, sync::Arc};

use tracer_common::{
    gate::{
        self, Bucket, Control, INTERPOSERS, SLOTS, Slot, TIERS, UNPROBED, buckets_in,
        interposer_state, region_of,
    },
    sampler::Mean,
};
use tracer_linux::procfs::Memory;

/// The configuration that a tracer writes into a gate. The fields are those of [`Control`].
#[derive(Clone, Copy)]
pub struct GateConfig {
    /// A random number that identifies this tracer.
    pub owner: u64,
    pub seed: u64,
    pub mean: Mean,
    pub every_call: bool,
    pub credit: i64,
}

/// Access to the variables of the gate in one process.
pub struct GateControl {
    pub memory: Arc<Memory>,
    /// The address of the gate's [`gate::Memory`].
    pub address: u64,
    /// The address of the no-op that the gate executes to report a call.
    pub site: u64,
}

/// The address, in the target process, of a field of [`gate::Memory`].
macro_rules! field {
    ($control:ident.$($name:ident).+) => {
        $control.address + offset_of!(gate::Memory, $($name).+) as u64
    };
}

impl GateControl {
    /// Whether a tracer other than `owner` has a uprobe on the gate.
    pub fn is_taken(&self, owner: u64) -> io::Result<bool> {
        Ok(self.memory.get::<u8>(self.site)? != UNPROBED && !self.is_owned_by(owner)?)
    }

    fn is_owned_by(&self, owner: u64) -> io::Result<bool> {
        Ok(self.memory.get::<u64>(field!(self.control.owner))? == owner)
    }

    /// The functions to which a preloaded gate forwards calls, or `None` until the gate has looked
    /// them up.
    pub fn next(&self) -> Option<[u64; INTERPOSERS.len()]> {
        self.memory.get::<u8>(field!(self.control.bound)).ok().filter(|&bound| bound != 0)?;
        self.memory.get(field!(self.control.next)).ok()
    }

    /// Makes the interposers jump to these addresses.
    pub fn route(&self, routes: [u64; INTERPOSERS.len()]) -> io::Result<()> {
        // A tracer that died may have left its routes active, and they cannot be replaced
        // atomically.
        if self.memory.get::<[u64; INTERPOSERS.len()]>(field!(self.control.routes))? != routes {
            self.unroute()?;
            self.memory.set(field!(self.control.routes), routes)?;
        }
        self.memory.set(field!(self.control.interposers), interposer_state::ROUTED)
    }

    /// Makes the interposers forward calls directly to the allocator again.
    pub fn unroute(&self) -> io::Result<()> {
        self.memory.set(field!(self.control.interposers), interposer_state::DORMANT)
    }

    /// Configures the gate. Call this before attaching the uprobe, and reset the countdowns
    /// afterwards.
    pub fn prepare(&self, config: GateConfig) -> io::Result<()> {
        // A forked child inherits a gate that we already own, and may be adding to its filter right
        // now.
        if !self.is_owned_by(config.owner)? {
            self.reset_countdowns()?;
            self.clear_filter()?;
        }
        const { assert!(offset_of!(Control, credit) == offset_of!(Control, owner) + 40) };
        let GateConfig { owner, seed, mean, every_call, credit } = config;
        self.memory.set(field!(self.draws), 0u64)?;
        self.memory.set(
            field!(self.control.owner),
            [owner, seed, mean.0, every_call.into(), 0, credit as u64],
        )
    }

    pub fn set_mean(&self, mean: Mean) -> io::Result<()> {
        self.memory.set(field!(self.control.mean), mean.0)
    }

    /// The update is not atomic: a sample taken between the read and the write is not charged.
    pub fn change_credit(&self, change: impl FnOnce(i64) -> i64) -> io::Result<()> {
        let address = field!(self.control.credit);
        self.memory.set(address, change(self.memory.get(address)?))
    }

    /// Clears every slot, so that each thread starts a new countdown.
    pub fn reset_countdowns(&self) -> io::Result<()> {
        let taken = self.used_entries(field!(self.slots), SLOTS, size_of::<Slot>())?;
        taken.into_iter().try_for_each(|slot| self.memory.set(slot.address, 0u64))
    }

    /// Writes only to entries that are in use, because a write makes its page resident.
    fn clear_filter(&self) -> io::Result<()> {
        let tiers = self.memory.get::<u64>(field!(self.control.tiers))?.min(TIERS);
        let words = buckets_in(tiers) * size_of::<Bucket>() / 8;
        for UsedEntry { address, first_word: block } in
            self.used_entries(field!(self.buckets), words, 8)?
        {
            self.memory.set(address, 0u64)?;
            self.memory.set(field!(self.regions) + 8 * region_of(block) as u64, 0u64)?;
        }
        Ok(())
    }

    /// Reads an array, and returns the entries whose first word is not zero.
    fn used_entries(&self, start: u64, entries: usize, size: usize) -> io::Result<Vec<UsedEntry>> {
        let bytes = self.memory.read(start, entries * size)?;
        let words = bytes.chunks(size).map(|it| bytemuck::pod_read_unaligned(&it[..8]));
        let all = (start..)
            .step_by(size)
            .zip(words)
            .map(|(address, first_word)| UsedEntry { address, first_word });
        Ok(all.filter(|entry| entry.first_word != 0).collect())
    }
}

struct UsedEntry {
    address: u64,
    first_word: u64,
}
