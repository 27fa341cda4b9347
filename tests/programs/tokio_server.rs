//! An HTTP server on loopback for the benchmark. It allocates a few dozen blocks for each request.

use std::{collections::HashMap, io};

use tokio::net::{TcpListener, TcpStream};

fn answer(request: &str) -> String {
    let fields = request.lines().filter_map(|line| line.split_once(": "));
    let fields: HashMap<_, _> =
        fields.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let body: Vec<_> = fields.iter().map(|(name, value)| format!("{name:?}: {value:?}")).collect();
    let body = format!("{{{}}}+", body.join(", "));
    format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

async fn serve(stream: TcpStream) -> io::Result<()> {
    let (mut request, mut buffer) = (Vec::new(), [0; 1024]);
    loop {
        stream.readable().await?;
        match stream.try_read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => request.extend(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(error) => return Err(error),
        }
        if request.ends_with(b"\r\n\r\n") {
            let whole = std::mem::take(&mut request);
            let reply = tokio::spawn(async move { answer(&String::from_utf8_lossy(&whole)) });
            let reply = reply.await?;
            stream.writable().await?;
            // The client waits for each reply, so the socket's buffer is empty.
            assert_eq!(stream.try_write(reply.as_bytes())?, reply.len());
        }
    }
}

fn main() -> io::Result<()> {
    let port = std::env::args().nth(1).ok_or(io::ErrorKind::InvalidInput)?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
        loop {
            tokio::spawn(serve(listener.accept().await?.0));
        }
    })
}
