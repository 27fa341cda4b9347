//! Repeats a tracee's system call that a stop has made fail with `EINTR`. The kernel does not restart
//! calls such as `epoll_wait` by itself.

use std::fs;

use super::{ptrace, saved_registers::SavedRegisters};
use crate::{
    arch::{RESULT_REPLACES_FIRST_ARGUMENT, Registers},
    procfs,
};

pub struct InterruptedCall {
    task: u32,
    registers: Registers,
    pub syscall: i64,
    pub arguments: [u64; 6],
    /// It cannot be a call that has failed earlier, and to which a signal handler has just returned.
    pub is_certain: bool,
}

impl InterruptedCall {
    /// Whether [`Self::of`] can find a call's arguments with our rights.
    pub fn can_be_repeated() -> bool {
        !RESULT_REPLACES_FIRST_ARGUMENT || SavedRegisters::are_available()
    }

    /// For a tracee that has stopped for a signal or an interrupt. `close` is never repeated: it has
    /// closed the descriptor even when it reports an interruption.
    pub fn of(task: u32) -> Option<Self> {
        let registers = ptrace::registers(task).ok().filter(has_failed_with_eintr)?;
        let syscall = registers.returned_syscall(|address| ptrace::peek(task, address).ok());
        let syscall = syscall.filter(|&number| number != libc::SYS_close)?;
        let mut arguments = std::array::from_fn(|index| registers.argument(index));
        if RESULT_REPLACES_FIRST_ARGUMENT {
            arguments[0] = SavedRegisters::of_thread(task)?.last_call().arguments[0];
            // After a signal handler's return the registers look the same, but that argument is another.
            let is_epoll = || {
                let file = fs::read_link(format!("/proc/{task}/fd/{}", arguments[0] as i32));
                file.is_ok_and(|it| it.as_os_str() == "anon_inode:[eventpoll]")
            };
            (!matches!(syscall, libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2) || is_epoll())
                .then_some(())?;
        }
        Some(Self {
            task,
            registers,
            syscall,
            arguments,
            is_certain: !RESULT_REPLACES_FIRST_ARGUMENT,
        })
    }

    pub fn repeat(&self) {
        drop(ptrace::set_registers(self.task, self.registers.restarting(self.arguments[0])));
    }

    pub fn finish(&self, result: i64) {
        drop(ptrace::set_registers(self.task, self.registers.returning(result)));
    }

    /// Lets the call fail after all if a signal handler is about to run, as it would have without the
    /// stop. `signal` is the one that the tracee has stopped for, or zero.
    pub fn fail_for_handler(&self, signal: i32) {
        let bits = |key| procfs::status_bits(self.task, key);
        let delivered = 1u64.unbounded_shl((signal - 1) as u32);
        if RESULT_REPLACES_FIRST_ARGUMENT
            && (delivered | (bits("SigPnd") | bits("ShdPnd")) & !bits("SigBlk")) & bits("SigCgt")
                != 0
        {
            self.finish(self.registers.result());
        }
    }
}

pub fn has_failed_with_eintr(registers: &Registers) -> bool {
    registers.result() == -i64::from(libc::EINTR)
}
