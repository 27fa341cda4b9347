//! Plans the probes for one side of a pool in one file.

use tracer_common::pool::{Operand, PoolSite, role};
use tracer_linux::binary::{Binary, Function};

use super::{
    MAX_SUGGESTED, names,
    spec::{Name, Side, Size},
    usdt,
};
use crate::{
    allocator::Deadline,
    arch::{self, operand},
};

pub struct Probe {
    pub offset: u64,
    /// The file offset of a USDT marker's semaphore, or zero.
    pub semaphore: u64,
    pub stepped: bool,
    pub site: PoolSite,
}

/// Whether `binary` is the file that the side names, if it names one. The user may give a path, a
/// file name, or a file name without its suffix.
pub fn matches_file(side: &Side, binary: &Binary) -> bool {
    side.file.as_ref().is_none_or(|file| {
        let name = binary.path.file_name().unwrap_or_default().to_string_lossy();
        let typed = file.rsplit('/').next().unwrap_or(file);
        name.strip_prefix(typed).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-']))
    })
}

pub struct Planner<'a> {
    pub binary: &'a Binary,
    pub side: &'a Side,
    /// This is the side that hands out blocks.
    pub takes: bool,
    pub number: u32,
}

impl Planner<'_> {
    /// Returns no probes if the file lacks the function or marker. Attaching the probes in order
    /// ensures that a call's entry is never observed while its return could be missed.
    pub fn plan(&self) -> Result<Vec<Probe>, String> {
        let name = &self.side.name;
        let unreadable =
            || format!("the code of {name} in {} cannot be read", self.binary.path.display());
        match name {
            _ if !matches_file(self.side, self.binary) => Ok(Vec::new()),
            Name::Function(typed) => {
                let (found, deadline) = (names::find(self.binary, typed), Deadline::new());
                if found.len() > 1 {
                    let all: Vec<_> = found.into_keys().take(MAX_SUGGESTED).collect();
                    return Err(format!(
                        "{typed} could be {}; give one of them whole",
                        all.join(" or ")
                    ));
                }
                let plans = found
                    .into_values()
                    .flatten()
                    .map(|it| self.function(it, deadline).ok_or_else(unreadable));
                Ok(plans.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
            }
            Name::Marker(provider, name) => {
                let markers = usdt::markers(&self.binary.elf).into_iter();
                let ours = markers.filter(|it| it.provider == *provider && it.name == *name);
                ours.map(|it| self.marker(&it)?.ok_or_else(unreadable)).collect()
            }
        }
    }

    fn probe(
        &self,
        address: u64,
        stepped: bool,
        role: u32,
        [pointer, size]: [Operand; 2],
    ) -> Option<Probe> {
        let site = PoolSite { role, pool: self.number, pointer, size };
        Some(Probe { offset: self.binary.elf.offset_of(address)?, semaphore: 0, stepped, site })
    }

    fn function(&self, function: Function, deadline: Deadline) -> Option<Vec<Probe>> {
        let (Side { pointer, size, .. }, none) = (self.side, Operand::default());
        let code = arch::function_code(self.binary, function)?;
        let size_argument = if let Size::Argument(number) = *size { Some(number) } else { None };
        let entry = arch::entry_site(&code, function.address, [*pointer, size_argument, None]);
        let operands = [
            pointer.map_or(none, |_| operand::tracked(entry.registers[0])),
            if let Size::Fixed(bytes) = *size {
                Operand::constant(bytes)
            } else {
                operand::tracked(entry.registers[1])
            },
        ];
        if !self.takes {
            return Some(vec![self.probe(
                entry.address,
                entry.stepped,
                role::RELEASE,
                operands,
            )?]);
        }
        let (exits, mut probes) = (
            arch::exit_sites(self.binary, function.address, || deadline.has_passed())?,
            Vec::new(),
        );
        for (address, exit) in exits.returns {
            probes.push(self.probe(
                address,
                exit.stepped,
                role::RETURN,
                [operand::tracked(exit.register), none],
            )?);
        }
        for &address in exits.tails.iter().filter(|&&it| it != entry.address) {
            probes.push(self.probe(address, false, role::TAIL, [none; 2])?);
        }
        let role =
            if exits.tails.contains(&entry.address) { role::ENTER_AND_LEAVE } else { role::ENTER };
        probes.push(self.probe(entry.address, entry.stepped, role, operands)?);
        Some(probes)
    }

    fn marker(&self, marker: &usdt::Marker) -> Result<Option<Probe>, String> {
        let (elf, name) = (&self.binary.elf, &self.side.name);
        let argument = |number: usize| {
            let text = marker.arguments.get(number).ok_or_else(|| {
                format!("{name} has no arg{number}; add size=BYTES, or name another")
            })?;
            usdt::operand_of(text).ok_or_else(|| format!("arg{number} of {name} is at {text}, which cannot be read; pass it in a local variable"))
        };
        let size = match self.side.size {
            Size::Argument(number) => argument(number)?,
            Size::Fixed(bytes) => Operand::constant(bytes),
        };
        let role = if self.takes { role::MARK_TAKEN } else { role::MARK_RELEASED };
        let probe = self.probe(
            marker.address,
            false,
            role,
            [argument(self.side.pointer.unwrap_or(0))?, size],
        );
        let semaphore =
            if marker.semaphore == 0 { Some(0) } else { elf.offset_of(marker.semaphore) };
        // The note is untrusted. Unless it points at a no-op, the breakpoint could land inside an
        // instruction.
        let is_marked = elf.loaded(marker.address, operand::NO_OPERATION.len() as u64).as_deref()
            == Some(operand::NO_OPERATION);
        Ok(probe
            .zip(semaphore)
            .filter(|_| is_marked)
            .map(|(probe, semaphore)| Probe { semaphore, ..probe }))
    }
}
