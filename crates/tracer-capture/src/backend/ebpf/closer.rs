//! Closes links on threads of their own, so that their grace periods pass together and nobody waits.

use super::programs::Link;

const MAX_CLOSING: usize = 128;

#[derive(Default)]
pub struct Closer(Vec<std::thread::JoinHandle<()>>);

impl Closer {
    pub fn close(&mut self, links: impl IntoIterator<Item = Link>) {
        for link in links {
            self.0.retain(|thread| !thread.is_finished());
            // Where processes come and go faster than their links close, the caller has to wait.
            if self.0.len() >= MAX_CLOSING {
                drop(self.0.remove(0).join());
            }
            // Where no thread can be had, the link is closed here as the closure is dropped.
            self.0
                .extend(std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(link)));
        }
    }

    pub fn wait(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
