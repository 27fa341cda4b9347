//! Fetches debug files by build id. The environment variables and the cache are those of elfutils'
//! client.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tracer_format::{recording::Module, units::size};
use tracer_linux::{binary::Elf, procfs::open_regular};
use ureq::http::Uri;

use crate::http;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server may have to unpack a package first.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(90);
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(1800);
const MAX_FILE_BYTES: u64 = 8 << 30;
const PROGRESS_STEP: u64 = 1 << 20;

pub struct Servers<'a> {
    /// The servers that have not failed.
    urls: Vec<String>,
    cache: PathBuf,
    on_progress: &'a dyn Fn(String),
    pub warnings: Vec<String>,
}

/// Returns the servers to ask, and a warning for each other one. A word such as `ima:enforcing` says
/// whether the files of the servers after it must have a signature, which we cannot check.
fn parse_urls(words: &str) -> (Vec<String>, Vec<String>) {
    let (mut urls, mut warnings, mut needs_signature) = (Vec::new(), Vec::new(), false);
    for word in words.split_whitespace().map(|url| url.trim_end_matches('/')) {
        match word.strip_prefix("ima:") {
            Some(policy) => needs_signature = policy == "enforcing",
            None if needs_signature => warnings.push(format!(
                "debuginfod at {word} is skipped: tracer cannot check IMA signatures; \
                 to use it without them, leave ima:enforcing out of DEBUGINFOD_URLS"
            )),
            None => urls.push(word.into()),
        }
    }
    (urls, warnings)
}

impl<'a> Servers<'a> {
    pub fn new(on_progress: &'a dyn Fn(String)) -> Self {
        let (urls, warnings) = parse_urls(&env::var("DEBUGINFOD_URLS").unwrap_or_default());
        let folder = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let cache = folder("DEBUGINFOD_CACHE_PATH")
            .or(caches.map(|caches| caches.join("debuginfod_client")));
        Self {
            urls,
            cache: cache.unwrap_or_else(|| "debuginfod_client".into()),
            on_progress,
            warnings,
        }
    }

    /// Whether no server was configured.
    pub fn is_empty(&self) -> bool {
        self.urls.is_empty() && self.warnings.is_empty()
    }

    pub fn fetch(&mut self, module: &Module) -> Option<Elf> {
        let id: String =
            module.build_id.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
        let path = self.cache.join(&id).join("debuginfo");
        let cached = || {
            Elf::of_any_machine(open_regular(&path).ok()?)
                .filter(|elf| elf.build_id == module.build_id)
        };
        for url in self.urls.clone().into_iter().take_while(|_| cached().is_none()) {
            if let Err(error) =
                self.download(&format!("{url}/buildid/{id}/debuginfo"), module, &path)
            {
                self.warnings.push(format!(
                    "debuginfod at {url} is skipped: {error:#}; check DEBUGINFOD_URLS"
                ));
                self.urls.retain(|other| *other != url);
            }
        }
        cached().filter(|_| !self.is_empty())
    }

    /// A 404 response is not an error.
    fn download(&self, url: &str, module: &Module, to: &Path) -> Result<()> {
        let (url, name): (Uri, _) =
            (url.parse()?, module.path.rsplit('/').next().unwrap_or_default());
        (self.on_progress)(format!("asking for the symbols of {name}"));
        let config = http::config(&url, http::default_roots())
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(Some(RESPONSE_TIMEOUT))
            .timeout_recv_body(Some(DOWNLOAD_TIMEOUT));
        let response = config.build().new_agent().get(url).call()?;
        if response.status() == 404 {
            return Ok(());
        }
        ensure!(response.status() == 200, "it answers {}", response.status());
        let folder = to.parent().context("no folder")?;
        let file =
            fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
        let mut file = file.with_context(|| format!("cannot write to {}", folder.display()))?;
        let (mut body, mut done) = (response.into_body().into_reader(), 0);
        while let copied @ 1.. = io::copy(&mut io::Read::take(&mut body, PROGRESS_STEP), &mut file)?
        {
            done += copied;
            ensure!(
                done <= MAX_FILE_BYTES,
                "its file for {name} is larger than {}",
                size(MAX_FILE_BYTES)
            );
            (self.on_progress)(format!("fetching the symbols of {name}: {}", size(done)));
        }
        let is_right =
            Elf::of_any_machine(file.reopen()?).is_some_and(|elf| elf.build_id == module.build_id);
        ensure!(is_right, "its file for {name} is of another build");
        Ok(file.persist(to).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ima_words_are_no_servers_and_a_server_that_needs_signatures_is_skipped() {
        let (urls, warnings) =
            parse_urls("http://a/ ima:enforcing https://b/ ima:ignore\nhttp://c ");
        assert_eq!(urls, ["http://a", "http://c"]);
        assert!(matches!(&warnings[..], [only] if only.contains("https://b is skipped")));
    }
}
