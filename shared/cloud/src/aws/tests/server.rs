//! An HTTP server on loopback whose answers a test writes. The store's tests use it too.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Server {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gets each request as text, and gives a status and a body.
    pub fn start(answer: impl Fn(&str) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::raw(move |request, stream| {
            let (status, body) = answer(request);
            let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\netag: \"tag\"\r\n");
            write!(stream, "{head}content-length: {}\r\n\r\n{body}", body.len())
        })
    }

    /// `answer` writes to the connection itself.
    pub fn raw(answer: impl Fn(&str, &mut TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let (requests, answer) = (server.requests.clone(), Arc::new(answer));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (requests, answer) = (requests.clone(), answer.clone());
                thread::spawn(move || {
                    let request = read_request(&stream)?;
                    requests.lock().unwrap().push(request.clone());
                    answer(&request, &mut stream)
                });
            }
        });
        server
    }

    /// The requests so far that hold `text`.
    pub fn requests(&self, text: &str) -> Vec<String> {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(text)).cloned().collect()
    }
}

fn read_request(stream: &TcpStream) -> io::Result<String> {
    let (mut reader, mut text) = (BufReader::new(stream), String::new());
    while !text.ends_with("\r\n\r\n") && reader.read_line(&mut text)? > 0 {}
    let length = text.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    reader.take(length.unwrap_or(0)).read_to_string(&mut text)?;
    Ok(text)
}
