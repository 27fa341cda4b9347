//! Finds the user who owns a TCP socket on this machine.

use std::net::SocketAddr;

use procfs_core::{
    ExplicitSystemInfo, FromReadSI,
    net::{TcpNetEntries, TcpNetEntry},
};

/// The user who owns the `client` end of a connection to `server`, if a process in our network
/// namespace still has it open.
pub fn socket_owner(client: SocketAddr, server: SocketAddr) -> Option<u32> {
    // Of these facts, the parser of socket tables uses only the byte order.
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: 0,
        page_size: 0,
        is_little_endian: cfg!(target_endian = "little"),
    };
    // An IPv6 socket shows an IPv4 peer as `::ffff:a.b.c.d`.
    let canonical = |address: SocketAddr| (address.ip().to_canonical(), address.port());
    let is_the_client = |socket: &TcpNetEntry| {
        // A socket that its process has closed has no inode, and the kernel lists it as root's.
        socket.inode != 0
            && canonical(socket.local_address) == canonical(client)
            && canonical(socket.remote_address) == canonical(server)
    };
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().find_map(|table| {
        let TcpNetEntries(sockets) = TcpNetEntries::from_file(table, &system).ok()?;
        sockets.into_iter().find(is_the_client).map(|socket| socket.uid)
    })
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::socket_owner;

    #[test]
    fn open_socket_has_an_owner_and_a_closed_one_has_none() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let stream = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        assert_eq!(socket_owner(client, server), Some(nix::unistd::geteuid().as_raw()));
        drop(stream);
        assert_eq!(socket_owner(client, server), None);
    }
}
