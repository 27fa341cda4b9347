//! The options of `tracer agent`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::Args;
use tracer_format::units;

use super::{Capture, Target};
use crate::agent::push;

const DEFAULT_PORT: u16 = 9470;

#[derive(Args)]
#[command(
    mut_arg("buffer_size", |option| option.default_value("8M")),
    mut_arg("max_tracked", |option| option.default_value("100000")),
    mut_arg("record", |option| option.hide(true)),
    mut_arg("no_record", |option| option.help("Keep no recordings, even if --dir is given")),
    mut_arg("quiet", |option| option.help("Do not log the processes that are killed"))
)]
pub struct Agent {
    #[command(flatten)]
    pub target: Target,
    /// The address to serve on, such as 0.0.0.0:9470; a port alone means loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9470", value_parser = parse_address)]
    pub listen: SocketAddr,
    /// Answer only requests with the bearer token in this file; /healthz stays open. Without a token,
    /// /metrics is open too, and the other routes answer only root and the user who started the agent, over loopback
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// Do not sample CPU time. By default it is sampled 19 times a second
    #[arg(long)]
    pub no_cpu: bool,
    #[command(flatten)]
    pub recordings: Recordings,
    #[command(flatten)]
    pub push: Push,
    #[command(flatten)]
    pub capture: Capture,
}

#[derive(Args)]
#[command(next_help_heading = "Recordings")]
pub struct Recordings {
    /// Keep rolling recordings in this folder
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// The maximum total size of the recordings
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = parse_dir_size)]
    pub max_dir_size: u64,
    /// Delete recordings that are older than this
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = units::parse_duration)]
    pub max_age: Duration,
    /// Start a new recording at least this often
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = units::parse_duration)]
    pub roll_every: Duration,
}

#[derive(Args)]
#[group(id = "pushing")]
#[command(next_help_heading = "Pushing to Pyroscope")]
pub struct Push {
    /// The server, such as https://pyroscope.example.com
    #[arg(long, value_name = "URL", value_parser = push::parse_url)]
    pub push: Option<push::Url>,
    /// The service name [default: from the target]
    #[arg(long, value_name = "NAME", requires = "push", value_parser = push::parse_service)]
    pub push_name: Option<String>,
    /// A label for every profile; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "push", value_parser = push::parse_label)]
    pub push_label: Vec<String>,
    /// The time that each profile covers
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = units::parse_duration)]
    pub push_interval: Duration,
    /// A file with the bearer token, or with the password if --push-user is given
    #[arg(long, value_name = "FILE", requires = "push")]
    pub push_token_file: Option<PathBuf>,
    /// The user for basic authentication
    #[arg(long, value_name = "USER", requires = "push_token_file")]
    pub push_user: Option<String>,
    /// The tenant, sent as X-Scope-OrgID to a multi-tenant server
    #[arg(long, value_name = "ID", requires = "push", value_parser = push::parse_service)]
    pub push_tenant: Option<String>,
    /// Trust these PEM certificates instead of Mozilla's
    #[arg(long, value_name = "FILE", requires = "push")]
    pub push_ca: Option<PathBuf>,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().replace("localhost", "127.0.0.1");
    let on_loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let address = text.parse().ok();
    let address = address.or_else(|| text.trim_start_matches(':').parse().ok().map(on_loopback));
    let address = address.or_else(|| Some(SocketAddr::new(text.parse().ok()?, DEFAULT_PORT)));
    address.ok_or("expected an IP address and a port, such as 127.0.0.1:9470 or [::]:9470".into())
}

fn parse_dir_size(text: &str) -> Result<u64, String> {
    let bytes = units::parse_size(text)?;
    if bytes >= 65_536.0 { Ok(bytes as u64) } else { Err("expected at least 64k".into()) }
}
