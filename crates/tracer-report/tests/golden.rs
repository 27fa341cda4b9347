//! Recordings in format 1, one for each verdict, must keep giving the reports stored beside them.
//!
//! After a deliberate change, run this test with `TRACER_UPDATE_GOLDEN=1` and review the diff.
//! Never replace a recording: each was written by a released tracer.

use std::{
    env, fs,
    io::Read,
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;
use tracer_format::model::{Model, TimeRange};
use tracer_report::{Format, Options, write};

const FORMATS: [(Format, &str); 4] = [
    (Format::Text, "txt"),
    (Format::Json, "json"),
    (Format::Folded, "folded"),
    (Format::Pprof, "pb.gz"),
];

fn path(name: &str, extension: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/recordings/golden");
    folder.join(format!("{name}.{extension}"))
}

/// A profile is compared unpacked, since the compressed bytes depend on the version of flate2.
fn comparable(format: Format, report: &[u8]) -> String {
    if format != Format::Pprof {
        return String::from_utf8(report.to_vec()).unwrap();
    }
    let mut profile = Vec::new();
    GzDecoder::new(report).read_to_end(&mut profile).unwrap();
    profile.escape_ascii().to_string()
}

fn check(name: &str) {
    let recording = fs::File::open(path(name, "trace")).unwrap();
    let (model, _) = Model::read(recording, TimeRange::default(), usize::MAX, &mut |_| {}).unwrap();
    assert!(model.complete, "{name} did not open whole");
    for (format, extension) in FORMATS {
        let (mut report, golden) = (Vec::new(), path(name, extension));
        write(&model, &Options::new(format, None), &mut report).unwrap();
        if env::var_os("TRACER_UPDATE_GOLDEN").is_some() {
            fs::write(&golden, &report).unwrap();
        }
        let actual = comparable(format, &report);
        let expected = comparable(format, &fs::read(&golden).unwrap());
        let difference = actual.lines().zip(expected.lines()).find(|(new, old)| new != old);
        assert!(actual == expected, "{} differs (new, old): {difference:#?}", golden.display());
    }
}

macro_rules! golden_tests {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            check(&stringify!($name).replace('_', "-"));
        }
    )*};
}

golden_tests! {
    no_growth outlived stranded heap_growth allocator_retention mapped_growth thread_stacks
    outside_process unknown events processes leak retained
}
