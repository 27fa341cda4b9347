//! The gate's end of the socket to the tracer.

use bytemuck::{Pod, Zeroable};
use tracer_common::shm::socket::Request;

use super::{process, sys, wait};
use crate::arch::{self, nr, syscall};

const AF_UNIX: u16 = 1;
const SOCK_SEQPACKET: u64 = 5;
const NONBLOCK: u64 = 0o4000;
const CLOEXEC: u64 = 0o2_000_000;
const MSG_DONTWAIT: u64 = 0x40;
const MSG_NOSIGNAL: u64 = 0x4000;
const MSG_CMSG_CLOEXEC: u64 = 0x4000_0000;
pub const MAX_DESCRIPTORS: usize = 3;

/// Closed when it is dropped.
pub struct Descriptor(pub i64);

impl Descriptor {
    /// Lets the next program inherit it.
    pub fn keep_across_exec(&self) {
        self.set_flags(0);
    }

    pub fn close_at_exec(&self) {
        self.set_flags(1);
    }

    fn set_flags(&self, flags: u64) {
        const F_SETFD: u64 = 2;
        // SAFETY: the call takes numbers.
        unsafe { syscall(nr::FCNTL, [self.0 as u64, F_SETFD, flags]) };
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.0 >= 0 {
            sys::close(self.0);
        }
    }
}

/// The kernel's `user_msghdr`.
#[repr(C)]
struct Message {
    name: [u64; 2],
    parts: *const [u64; 2],
    part_count: usize,
    control: *mut Rights,
    control_len: usize,
    flags: u64,
}

/// A control message of the type `SCM_RIGHTS`.
#[repr(C)]
struct Rights {
    header: [u64; 2],
    descriptors: [i32; MAX_DESCRIPTORS + 1],
}

pub struct Received<T> {
    pub message: T,
    /// Negative where the message had none.
    pub descriptors: [Descriptor; MAX_DESCRIPTORS],
}

pub struct Socket(pub Descriptor);

impl Socket {
    pub fn connect() -> Option<Self> {
        #[repr(C)]
        struct Address(u16, u8, [u8; 32]);
        let address = Address(AF_UNIX, 0, process::setup().address);
        // SAFETY: the call takes numbers.
        let fd = unsafe {
            syscall(nr::SOCKET, [AF_UNIX.into(), SOCK_SEQPACKET | NONBLOCK | CLOEXEC, 0])
        };
        let socket = Self(Descriptor(fd));
        // SAFETY: the call reads the address, without its padding.
        (unsafe { syscall(nr::CONNECT, [fd as u64, &raw const address as u64, 35]) } == 0)
            .then_some(socket)
    }

    pub fn send(&self, kind: u32, argument: i64, path: &[u8]) -> Option<()> {
        let secret = process::setup().gate_secret;
        let request = Request { secret, kind, tid: sys::gettid(), socket: self.0.0, argument };
        let parts = [
            [&raw const request as u64, size_of::<Request>() as u64],
            [path.as_ptr() as u64, path.len() as u64],
        ];
        let control = core::ptr::null_mut();
        let message = Message {
            name: [0; 2],
            parts: parts.as_ptr(),
            part_count: 2,
            control,
            control_len: 0,
            flags: 0,
        };
        let arguments = [self.0.0 as u64, &raw const message as u64, MSG_DONTWAIT | MSG_NOSIGNAL];
        // SAFETY: the call reads the message and its parts.
        (unsafe { syscall(nr::SENDMSG, arguments) } > 0).then_some(())
    }

    /// Takes a message that is there already. The error is the kernel's, or zero if the tracer has
    /// hung up or the message is of another size.
    fn try_receive<T: Pod + Zeroable>(&self) -> Result<Received<T>, i64> {
        let (mut value, mut rights) =
            (T::zeroed(), Rights { header: [0; 2], descriptors: [-1; _] });
        let part = [&raw mut value as u64, size_of::<T>() as u64];
        // The kernel closes any descriptors beyond this length.
        let control_len = size_of::<[u64; 2]>() + MAX_DESCRIPTORS * size_of::<i32>();
        let mut message = Message {
            name: [0; 2],
            parts: &part,
            part_count: 1,
            control: &mut rights,
            control_len,
            flags: 0,
        };
        let arguments = [self.0.0 as u64, &raw mut message as u64, MSG_DONTWAIT | MSG_CMSG_CLOEXEC];
        // SAFETY: the call writes within the value and the rights.
        let len = unsafe { syscall(nr::RECVMSG, arguments) };
        let [first, second, third, _] = rights.descriptors;
        let descriptors = [first, second, third].map(|fd| Descriptor(fd.into()));
        if len == size_of::<T>() as i64 {
            Ok(Received { message: value, descriptors })
        } else {
            Err(len.min(0))
        }
    }

    fn poll(&self, nanos: u64) {
        const POLLIN: u32 = 1;
        arch::poll(&mut [self.0.0 as u32, POLLIN], nanos);
    }

    /// Takes a message that the tracer has sent or is just sending. A new program cannot see the
    /// tracer's heartbeat yet.
    pub fn receive_promptly<T: Pod + Zeroable>(&self) -> Option<Received<T>> {
        self.poll(wait::MAX_SILENCE_NANOS);
        self.try_receive().ok()
    }

    /// Waits for a message for as long as the tracer runs.
    pub fn receive<T: Pod + Zeroable>(&self) -> Option<Received<T>> {
        let mut received = Err(sys::EAGAIN);
        wait::for_tracer(|| {
            self.poll(wait::SLICE_NANOS);
            received = self.try_receive();
            !matches!(received, Err(sys::EAGAIN | sys::EINTR))
        });
        received.ok()
    }
}
