//! The checks that Pyroscope makes of a profile by default, with the text of its refusals.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use prost::Message;

const MAX_SAMPLES: usize = 16_000;
/// The burst that a tenant may send. It is less than the limit of 4 MiB on one profile.
const MAX_BYTES: usize = 2_000_000;
const MAX_AGE: Duration = Duration::from_secs(3600);

/// The parts of a pprof profile that the checks need.
#[derive(Message)]
pub struct PprofHead {
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub samples: Vec<Vec<u8>>,
    #[prost(uint64, tag = "9")]
    pub time_nanos: u64,
    #[prost(uint64, tag = "10")]
    pub duration_nanos: u64,
}

fn gunzip(gzipped: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(gzipped).read_to_end(&mut bytes).unwrap();
    bytes
}

impl PprofHead {
    pub fn of(gzipped: &[u8]) -> Self {
        Self::decode(&gunzip(gzipped)[..]).unwrap()
    }

    pub fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.time_nanos)
    }
}

pub fn pyroscope_refusal(gzipped: &[u8]) -> Option<&'static str> {
    let head = PprofHead::of(gzipped);
    if head.samples.len() > MAX_SAMPLES {
        Some("invalid_argument: too many samples")
    } else if gunzip(gzipped).len() > MAX_BYTES {
        Some("invalid_argument: too large")
    } else if head.time() + MAX_AGE < SystemTime::now() {
        Some("invalid_argument: too old")
    } else {
        None
    }
}
