//! Fetches debug files by build id, with the variables and the cache of elfutils' client.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tracer_format::{recording::Module, units::size};
use tracer_linux::{binary::Elf, procfs::open_regular};
use ureq::{http::Uri, tls::RootCerts};

use crate::http;

const CONNECTING: Duration = Duration::from_secs(10);
/// A server may have to unpack a package first.
const ANSWERING: Duration = Duration::from_secs(90);
const DOWNLOADING: Duration = Duration::from_secs(1800);
const LARGEST_FILE: u64 = 8 << 30;
const PIECE: u64 = 1 << 20;

pub struct Servers<'a> {
    /// Those that have not failed.
    urls: Vec<String>,
    cache: PathBuf,
    tell: &'a dyn Fn(String),
    pub warnings: Vec<String>,
}

impl<'a> Servers<'a> {
    pub fn new(tell: &'a dyn Fn(String)) -> Self {
        let urls = env::var("DEBUGINFOD_URLS").unwrap_or_default();
        let urls = urls.split_whitespace().map(|it| it.trim_end_matches('/').into()).collect();
        let folder = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache =
            folder("DEBUGINFOD_CACHE_PATH").or(caches.map(|it| it.join("debuginfod_client")));
        Self {
            urls,
            cache: cache.unwrap_or_else(|| "debuginfod_client".into()),
            tell,
            warnings: Vec::new(),
        }
    }

    /// None was named.
    pub fn is_empty(&self) -> bool {
        self.urls.is_empty() && self.warnings.is_empty()
    }

    pub fn fetch(&mut self, module: &Module) -> Option<Elf> {
        let id: String =
            module.build_id.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
        let path = self.cache.join(&id).join("debuginfo");
        let cached =
            || Elf::new(open_regular(&path).ok()?).filter(|it| it.build_id == module.build_id);
        for url in self.urls.clone().into_iter().take_while(|_| cached().is_none()) {
            if let Err(error) =
                self.download(&format!("{url}/buildid/{id}/debuginfo"), module, &path)
            {
                self.warnings.push(format!(
                    "debuginfod at {url} is passed over: {error:#}; check DEBUGINFOD_URLS"
                ));
                self.urls.retain(|it| *it != url);
            }
        }
        cached().filter(|_| !self.is_empty())
    }

    /// A server that lacks the file is no error.
    fn download(&self, url: &str, module: &Module, to: &Path) -> Result<()> {
        let (url, name): (Uri, _) =
            (url.parse()?, module.path.rsplit('/').next().unwrap_or_default());
        (self.tell)(format!("asking for the symbols of {name}"));
        let config = http::config(&url, RootCerts::WebPki)
            .timeout_connect(Some(CONNECTING))
            .timeout_recv_response(Some(ANSWERING))
            .timeout_recv_body(Some(DOWNLOADING));
        let answer = config.build().new_agent().get(url).call()?;
        if answer.status() == 404 {
            return Ok(());
        }
        ensure!(answer.status() == 200, "it answers {}", answer.status());
        let folder = to.parent().context("no folder")?;
        let file =
            fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
        let mut file = file.with_context(|| format!("cannot write to {}", folder.display()))?;
        let (mut body, mut done) = (answer.into_body().into_reader(), 0);
        while let piece @ 1.. = io::copy(&mut io::Read::take(&mut body, PIECE), &mut file)? {
            done += piece;
            ensure!(
                done <= LARGEST_FILE,
                "its file for {name} is larger than {}",
                size(LARGEST_FILE)
            );
            (self.tell)(format!("fetching the symbols of {name}: {}", size(done)));
        }
        let is_right = Elf::new(file.reopen()?).is_some_and(|it| it.build_id == module.build_id);
        ensure!(is_right, "its file for {name} is of another build");
        Ok(file.persist(to).map(drop)?)
    }
}
