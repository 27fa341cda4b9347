//! A service whose idle blocking threads exit, while the last 64 of their results are in use.

use std::{collections::VecDeque, time::Duration};

fn main() -> std::io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().thread_keep_alive(Duration::from_millis(5)).build()?.block_on(async {
        let mut recent = VecDeque::new();
        for _ in 0..60 {
            let jobs = [(); 4].map(|()| tokio::task::spawn_blocking(|| vec![1u8; 32 << 10]));
            for job in jobs {
                recent.push_front(job.await?);
                recent.truncate(64);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        std::process::exit(0)
    })
}
