//! Events that we put in the ring ourselves, so that they take their place among the kernel's.

use std::{collections::VecDeque, time::Duration};

use tracer_common::state::command;
use tracer_format::ids::ProcessId;

use super::kernel::Kernel;

/// Holds them while the ring is full.
#[derive(Default)]
pub struct Mailbox(VecDeque<[u64; 5]>);

impl Mailbox {
    /// `time` is on the monotonic clock.
    pub fn post(&mut self, kind: u16, process: ProcessId, address: u64, time: u64) {
        self.0.push_back([command::EMIT, kind.into(), process.0.into(), address, time]);
    }

    pub fn forget(&mut self, process: ProcessId, addresses: &[u64]) {
        self.0.extend(
            addresses.iter().map(|&address| [command::FORGET, process.0.into(), address, 0, 0]),
        );
    }

    /// Delivers a bounded number, so that the caller's lock is not held for long. Returns whether
    /// the mailbox is empty.
    pub fn deliver(&mut self, kernel: &mut Kernel) -> bool {
        for _ in 0..4096 {
            if self.0.pop_front_if(|letter| kernel.command(*letter) != 0).is_none() {
                break;
            }
        }
        self.0.is_empty()
    }

    /// Waits for the ring to be drained if need be, unless it makes no progress for seconds.
    pub fn deliver_all(&mut self, kernel: &mut Kernel) {
        let mut stalls = 0;
        while stalls < 5000 {
            let before = self.0.len();
            if self.deliver(kernel) {
                return;
            }
            if self.0.len() == before {
                stalls += 1;
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// At the end of the window it no longer matters which blocks the kernel watches.
    pub fn drop_forgets(&mut self) {
        self.0.retain(|letter| letter[0] != command::FORGET);
    }
}
