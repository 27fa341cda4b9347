//! The tracer's end of the sockets to the gates.

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
};

use anyhow::Result;
use bytemuck::Pod;
use nix::sys::socket::{
    AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, bind, listen,
    recv, sendmsg, socket, socketpair,
};
use tracer_common::shm::socket::{Request, Secret};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);
const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize;

pub struct Listener {
    pub socket: std::os::unix::net::UnixListener,
    pub name: [u8; 32],
    pub tracer_secret: Secret,
    pub gate_secret: Secret,
}

impl Listener {
    pub fn new() -> Result<Self> {
        let mut random = [0u64; 5];
        getrandom::fill(bytemuck::cast_slice_mut(&mut random))?;
        let [unique, first, second, third, fourth] = random;
        let name: [u8; 32] = format!("tracer-{unique:025x}").as_bytes().try_into()?;
        let fd = socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
        bind(fd.as_raw_fd(), &UnixAddr::new_abstract(&name)?)?;
        listen(&fd, Backlog::MAXALLOWABLE)?;
        Ok(Self {
            socket: fd.into(),
            name,
            tracer_secret: [first, second],
            gate_secret: [third, fourth],
        })
    }
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::Unix, SockType::SeqPacket, None, FLAGS)?)
}

pub enum Incoming {
    Nothing,
    Request {
        request: Request,
        path: Vec<u8>,
    },
    /// The gate has hung up, or the peer is no gate of ours.
    Closed,
}

pub fn receive(socket: &OwnedFd, secret: Secret) -> Incoming {
    let mut buffer = [0; size_of::<Request>() + MAX_PATH_BYTES];
    let len = match recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
        Err(nix::Error::EAGAIN) => return Incoming::Nothing,
        // A peer that closes with a message of ours unread causes this error, ahead of its last message.
        Err(nix::Error::ECONNRESET) => return receive(socket, secret),
        result => result.unwrap_or(0),
    };
    match buffer[..len].split_at_checked(size_of::<Request>()) {
        Some((request, path)) if request.starts_with(bytemuck::bytes_of(&secret)) => {
            Incoming::Request {
                request: bytemuck::pod_read_unaligned(request),
                path: path.to_vec(),
            }
        }
        _ => Incoming::Closed,
    }
}

/// This fails only if the process has gone, which its pidfd reports.
pub fn send(socket: &impl AsFd, message: &impl Pod, descriptors: &[RawFd]) {
    let rights = [ControlMessage::ScmRights(descriptors)];
    let rights = if descriptors.is_empty() { &[] } else { &rights[..] };
    let (parts, flags) = (
        [IoSlice::new(bytemuck::bytes_of(message))],
        MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL,
    );
    let _ = sendmsg::<()>(socket.as_fd().as_raw_fd(), &parts, rights, flags, None);
}
