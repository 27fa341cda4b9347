//! Reads and sets the variables of a gate, while its process runs.

use std::{io, mem::offset_of, sync::Arc};

use tracer_common::{
    gate::{
        self, Bucket, Control, FRONTS, SLOTS, Slot, TIERS, UNPROBED, buckets_in, fronts, region_of,
    },
    sampler::Mean,
};
use tracer_linux::procfs::Memory;

/// What a gate is set to.
#[derive(Clone, Copy)]
pub struct Setting {
    /// A random number that stands for this tracer.
    pub owner: u64,
    pub seed: u64,
    pub mean: Mean,
    pub every_call: bool,
    pub credit: i64,
}

pub struct Controls {
    pub memory: Arc<Memory>,
    /// Of its [`gate::Memory`], and of its no-op.
    pub address: u64,
    pub site: u64,
}

macro_rules! field {
    ($controls:ident.$($name:ident).+) => {
        $controls.address + offset_of!(gate::Memory, $($name).+) as u64
    };
}

impl Controls {
    /// Whether a tracer other than `owner` listens.
    pub fn is_taken(&self, owner: u64) -> io::Result<bool> {
        Ok(self.memory.get::<u8>(self.site)? != UNPROBED && !self.is_of(owner)?)
    }

    fn is_of(&self, owner: u64) -> io::Result<bool> {
        Ok(self.memory.get::<u64>(field!(self.control.owner))? == owner)
    }

    /// Where a preloaded gate passes calls on to, once it knows.
    pub fn next(&self) -> Option<[u64; FRONTS.len()]> {
        self.memory.get::<u8>(field!(self.control.bound)).ok().filter(|&bound| bound != 0)?;
        self.memory.get(field!(self.control.next)).ok()
    }

    /// Sends the calls that pass the fronts to these addresses.
    pub fn route(&self, routes: [u64; FRONTS.len()]) -> io::Result<()> {
        // They may be in use, as a tracer that died has left them.
        if self.memory.get::<[u64; FRONTS.len()]>(field!(self.control.routes))? != routes {
            self.unroute()?;
            self.memory.set(field!(self.control.routes), routes)?;
        }
        self.memory.set(field!(self.control.fronts), fronts::ROUTED)
    }

    pub fn unroute(&self) -> io::Result<()> {
        self.memory.set(field!(self.control.fronts), fronts::DORMANT)
    }

    /// To be called before its no-op is probed, and [`Self::renew_gaps`] after.
    pub fn prepare(&self, setting: Setting) -> io::Result<()> {
        // A forked child's gate is ours, and may be adding to its filter.
        if !self.is_of(setting.owner)? {
            self.renew_gaps()?;
            self.empty_filter()?;
        }
        const { assert!(offset_of!(Control, credit) == offset_of!(Control, owner) + 40) };
        let Setting { owner, seed, mean, every_call, credit } = setting;
        self.memory.set(field!(self.draws), 0u64)?;
        self.memory.set(
            field!(self.control.owner),
            [owner, seed, mean.0, every_call.into(), 0, credit as u64],
        )
    }

    pub fn set_mean(&self, mean: Mean) -> io::Result<()> {
        self.memory.set(field!(self.control.mean), mean.0)
    }

    /// A sample that is taken between the read and the write goes free.
    pub fn change_credit(&self, change: impl FnOnce(i64) -> i64) -> io::Result<()> {
        let address = field!(self.control.credit);
        self.memory.set(address, change(self.memory.get(address)?))
    }

    /// Takes each thread's slot away, so that it draws a new gap.
    pub fn renew_gaps(&self) -> io::Result<()> {
        let taken = self.nonzero(field!(self.slots), SLOTS, size_of::<Slot>())?;
        taken.into_iter().try_for_each(|(address, _)| self.memory.set(address, 0u64))
    }

    /// Writes only where there is something, since a write makes its page resident.
    fn empty_filter(&self) -> io::Result<()> {
        let tiers = self.memory.get::<u64>(field!(self.control.tiers))?.min(TIERS);
        let words = buckets_in(tiers) * size_of::<Bucket>() / 8;
        for (address, block) in self.nonzero(field!(self.buckets), words, 8)? {
            self.memory.set(address, 0u64)?;
            self.memory.set(field!(self.regions) + 8 * region_of(block) as u64, 0u64)?;
        }
        Ok(())
    }

    /// The address and the first word of each entry of an array in which that word is not zero.
    fn nonzero(&self, start: u64, entries: usize, size: usize) -> io::Result<Vec<(u64, u64)>> {
        let bytes = self.memory.read(start, entries * size)?;
        let words = bytes.chunks(size).map(|it| bytemuck::pod_read_unaligned(&it[..8]));
        Ok((start..).step_by(size).zip(words).filter(|it| it.1 != 0).collect())
    }
}
