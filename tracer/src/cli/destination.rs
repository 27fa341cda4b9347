//! The files and streams that reports and recordings are written to.
//!
//! A file is opened before anything is attached, so that a bad path fails early, and is emptied
//! only when there is something to put in it.

use std::{
    fs::{self, File},
    io::{self, BufWriter, IsTerminal, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, FileTypeExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, ensure};
use tracer_format::recording::HEADER;
use tracer_linux::files::{self, Access};
use tracer_report::Format;

use super::{
    args::{Output, Recording},
    cause,
};

pub struct Destination {
    file: File,
    /// `None` for a standard stream.
    pub path: Option<PathBuf>,
    /// The tracer created the file and has not used it, so it is deleted if the command fails.
    unused: bool,
}

#[derive(Debug)]
struct Unwritable {
    message: String,
    is_out_of_space: bool,
}

impl std::fmt::Display for Unwritable {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Unwritable {}

fn unwritable(path: &Path, error: &io::Error, fix: &str) -> anyhow::Error {
    anyhow!(Unwritable {
        message: format!("cannot write {}: {}; {fix}", path.display(), cause(error)),
        is_out_of_space: matches!(
            error.kind(),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
        ),
    })
}

/// Whether a file could not be made or begun because its disk is full.
pub fn is_out_of_space(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Unwritable>().is_some_and(|it| it.is_out_of_space)
}

impl Destination {
    pub fn stream(stream: impl AsFd) -> Result<Self> {
        Ok(Self { file: stream.as_fd().try_clone_to_owned()?.into(), path: None, unused: false })
    }

    /// `-` is standard output.
    pub fn named(path: &Path, option: &str) -> Result<Self> {
        if path == Path::new("-") {
            return Self::stream(io::stdout());
        }
        let opened = files::open_or_create(path, Access::Private).map(|(file, unused)| Self {
            file,
            path: Some(path.into()),
            unused,
        });
        opened.map_err(|error| {
            unwritable(path, &error, &format!("give {option} a file of yours in a writable folder"))
        })
    }

    /// The file that `-o` names, or else `stream`.
    pub fn report(options: &Output, stream: impl AsFd, format: Format) -> Result<Self> {
        let output = match &options.output {
            Some(path) => Self::named(path, "-o")?,
            None => Self::stream(stream)?,
        };
        ensure!(
            format != Format::Pprof || !output.file.is_terminal(),
            "a pprof profile is not text; give -o a file, such as heap.pb.gz"
        );
        Ok(output)
    }

    /// The recording that the options ask for. A generated name never replaces an existing file.
    pub fn recording(options: &Recording, name: &str) -> Result<Option<Self>> {
        let mut recording = match &options.record {
            Some(path) => Self::named(path, "--record")?,
            None if options.no_record => return Ok(None),
            None => Self::with_generated_name(name, "trace", "pass --record FILE or --no-record")?,
        };
        ensure!(
            !recording.file.is_terminal(),
            "a recording is not text; redirect it, or give --record a file"
        );
        if recording.unused {
            recording.begin_recording()?;
        }
        Ok(Some(recording))
    }

    /// A new file in the current folder, named after a target and the time.
    pub fn with_generated_name(name: &str, extension: &str, fix: &str) -> Result<Self> {
        let plain = |letter: char| {
            if letter.is_ascii_alphanumeric() || "-_.".contains(letter) { letter } else { '_' }
        };
        let name: String = name.chars().take(40).map(plain).collect();
        let stem =
            format!("tracer-{name}-{}", jiff::ZonedDateTime::now().strftime("%Y%m%d-%H%M%S"));
        let (mut path, mut copy) = (PathBuf::from(format!("{stem}.{extension}")), 1);
        loop {
            match files::create(&path) {
                Ok(file) => return Ok(Self { file, path: Some(path), unused: true }),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => copy += 1,
                Err(error) => return Err(unwritable(&path, &error, fix)),
            }
            path = format!("{stem}-{copy}.{extension}").into();
        }
    }

    pub fn is_stdout(&self) -> bool {
        self.path.as_ref().is_none_or(|path| path.starts_with("/dev"))
            && self.is_same_file(io::stdout())
    }

    /// Whether writing here would write into `other`. A character device never counts, because it
    /// can have several writers.
    pub fn is_same_file(&self, other: impl AsFd) -> bool {
        let other = other.as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
        let (Ok(ours), Ok(other)) = (self.file.metadata(), other) else { return false };
        files::is_same(&ours, &other) && !ours.file_type().is_char_device()
    }

    /// Empties the file and returns a handle for writing.
    pub fn begin(&mut self) -> io::Result<File> {
        self.begin_with(&[])
    }

    /// Like [`Self::begin`], but leaves the recording's header in the file, so that the file is a
    /// valid recording even if the tracer is killed.
    pub fn begin_recording(&mut self) -> Result<File> {
        self.begin_with(&HEADER).map_err(|error| {
            let path = self.path.as_deref().unwrap_or(Path::new("the recording"));
            unwritable(path, &error, "give --record a place with room")
        })
    }

    /// Truncates the file to `head`, which must equal the first bytes that the caller will write.
    fn begin_with(&mut self, head: &[u8]) -> io::Result<File> {
        if self.path.as_ref().is_some_and(|path| !path.starts_with("/dev/std"))
            && self.file.metadata()?.is_file()
        {
            self.file.write_all_at(head, 0)?;
            self.file.set_len(head.len() as u64)?;
        }
        self.file.try_clone()
    }

    /// Prevents the file from being deleted on drop.
    pub fn keep(&mut self) {
        self.unused = false;
    }

    /// A reader that stops reading, as `head` does, is not an error.
    pub fn write(mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        self.keep();
        let written = self.begin().and_then(|file| {
            let mut out = BufWriter::new(file);
            write(&mut out).and_then(|()| out.flush())
        });
        match written {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                let path = self.path.as_deref().unwrap_or(Path::new("the report"));
                Err(unwritable(
                    path,
                    &error,
                    "free some space, or run `tracer report` with another -o",
                ))
            }
            _ => Ok(()),
        }
    }
}

impl AsFd for Destination {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // Delete only the file that was created: the path may be a link, or may have been replaced.
        if let Some(path) = self.path.as_ref().filter(|_| self.unused)
            && let (Ok(at_path), Ok(ours)) = (path.symlink_metadata(), self.file.metadata())
            && files::is_same(&at_path, &ours)
        {
            let _ = fs::remove_file(path);
        }
    }
}
