//! A server and its clients on loopback, on two runtimes, busy until standard input closes.

use std::{collections::HashMap, io, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Builder,
    sync::mpsc,
    task::{spawn, spawn_blocking},
    time::timeout,
};

async fn receive(stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 512];
    loop {
        timeout(Duration::from_secs(600), stream.readable()).await??;
        match stream.try_read(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            read => return Ok(bytes[..read?].to_vec()),
        }
    }
}

async fn serve(listener: std::net::TcpListener) -> io::Result<()> {
    let (listener, (sender, mut requests)) = (TcpListener::from_std(listener)?, mpsc::channel(64));
    spawn(async move {
        let mut recent = HashMap::new();
        for number in 0u64.. {
            recent.insert(number % 5000, requests.recv().await);
        }
    });
    loop {
        let ((stream, _), sender) = (listener.accept().await?, sender.clone());
        spawn(async move {
            let request = receive(&stream).await?;
            let answer = spawn_blocking(move || request.repeat(2)).await?;
            stream.try_write(&answer)?;
            sender.send(answer).await.map_err(io::Error::other)
        });
    }
}

async fn ask(address: SocketAddr) -> io::Result<()> {
    loop {
        let stream = TcpStream::connect(address).await?;
        stream.try_write(b"request")?;
        receive(&stream).await?;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn main() -> io::Result<()> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let (address, runtime) =
        (listener.local_addr()?, || Builder::new_current_thread().enable_all().build());
    let (server, clients) = (runtime()?, runtime()?);
    std::thread::spawn(move || server.block_on(serve(listener)));
    (0..8).for_each(|_| drop(clients.spawn(ask(address))));
    std::thread::spawn(move || clients.block_on(std::future::pending::<()>()));
    println!("ready");
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
