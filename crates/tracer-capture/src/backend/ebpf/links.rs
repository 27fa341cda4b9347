//! Closes eBPF links in the background.
//!
//! Closing a link waits for an RCU grace period. Each is closed on a thread of its own, so that
//! these waits overlap and hold up nobody.

use std::thread::{Builder, JoinHandle};

use super::programs::Link;

const MAX_THREADS: usize = 128;

#[derive(Default)]
pub struct BackgroundClose {
    threads: Vec<JoinHandle<()>>,
}

impl BackgroundClose {
    pub fn close(&mut self, links: impl IntoIterator<Item = Link>) {
        for link in links {
            self.threads.retain(|thread| !thread.is_finished());
            // If processes come and go faster than their links close, the caller has to wait.
            if self.threads.len() >= MAX_THREADS {
                drop(self.threads.remove(0).join());
            }
            // If no thread can be started, the closure is dropped, which closes the link here.
            self.threads.extend(Builder::new().stack_size(64 << 10).spawn(move || drop(link)));
        }
    }

    pub fn wait(&mut self) {
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
