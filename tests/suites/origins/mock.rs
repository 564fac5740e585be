//! A server on loopback that answers as a closure says, often by changing a real server's reply.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

/// Names are in lower case.
#[derive(Clone, Debug, Default)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(key, _)| key != name);
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.remove(name);
        self.0.push((name.to_owned(), value.to_string()));
    }

    /// The first line of a message, and its headers.
    fn read(stream: &mut impl BufRead) -> io::Result<(Vec<String>, Self)> {
        let mut lines = stream.lines();
        let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let lines = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
        let pair = |line: String| {
            line.split_once(':').map(|(key, value)| (key.to_lowercase(), value.trim().to_owned()))
        };
        Ok((first.split(' ').map(str::to_owned).collect(), Self(lines.filter_map(pair).collect())))
    }

    fn text(&self) -> String {
        self.0.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Request {
    pub fn is(&self, method: &str, part_of_target: &str) -> bool {
        self.method == method && self.target.contains(part_of_target)
    }

    pub fn range(&self) -> Option<Range<usize>> {
        let (first, last) = self.headers.get("range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some(first.parse().ok()?..last.parse::<usize>().ok()? + 1)
    }

    /// With another range, or none.
    pub fn for_range(&self, range: Option<Range<usize>>) -> Self {
        let mut request = self.clone();
        match range {
            Some(range) => {
                request.headers.set("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            None => request.headers.remove("range"),
        }
        request
    }

    /// Keeps the `Host` header, which signatures cover. HTTP/1.0 keeps the reply from being chunked.
    pub fn forward(&self, upstream: &str) -> Reply {
        let exchange = || -> io::Result<Reply> {
            let mut server = TcpStream::connect(upstream.trim_start_matches("http://"))?;
            let Self { method, target, headers, body } = self;
            server.write_all(
                format!("{method} {target} HTTP/1.0\r\n{}\r\n", headers.text()).as_bytes(),
            )?;
            server.write_all(body)?;
            let (mut server, mut body) = (BufReader::new(server), Vec::new());
            let (words, mut headers) = Headers::read(&mut server)?;
            server.read_to_end(&mut body)?;
            headers.remove("connection");
            Ok(Reply { headers, ..Reply::new(words[1].parse().unwrap(), body) })
        };
        exchange().unwrap_or_else(|_| Reply::new(502, ""))
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub manner: Manner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Plain,
    Chunked,
    /// A byte at a time, never silent for long.
    Drip,
    /// Closes the connection in place of the reply.
    Lost,
    /// Closes it after this many bytes of the body.
    CutAfter(usize),
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Headers::default(), body: body.into(), manner: Manner::Plain }
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.set(name, value);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.headers.remove(name);
        self
    }

    fn send(mut self, request: &Request, mut client: &TcpStream) -> io::Result<()> {
        if self.manner == Manner::Chunked {
            self = self.without("content-length").with("transfer-encoding", "chunked");
            let size = format!("{:x}\r\n", self.body.len());
            self.body = [size.as_bytes(), &self.body, b"\r\n0\r\n\r\n"].concat();
        } else if request.method != "HEAD" {
            self.headers.set("content-length", self.body.len());
        }
        let head = format!("HTTP/1.1 {} Mock\r\n{}\r\n", self.status, self.headers.text());
        match self.manner {
            Manner::Lost => Err(io::ErrorKind::ConnectionAborted.into()),
            Manner::CutAfter(count) if count < self.body.len() => {
                client.write_all(&[head.as_bytes(), &self.body[..count]].concat())?;
                Err(io::ErrorKind::ConnectionAborted.into())
            }
            Manner::Drip => {
                client.write_all(head.as_bytes())?;
                self.body.iter().try_for_each(|byte| {
                    thread::sleep(Duration::from_millis(500));
                    client.write_all(&[*byte])
                })
            }
            _ => client.write_all(&[head.as_bytes(), &self.body].concat()),
        }
    }
}

pub struct Mock {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
    listener: TcpListener,
}

impl Mock {
    /// As a proxy's would, a success in answer to `CONNECT` opens a tunnel, but only to loopback.
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mock = Self { url, log: Arc::default(), listener: listener.try_clone().unwrap() };
        let shared = Arc::new((mock.log.clone(), answer));
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let shared = shared.clone();
                thread::spawn(move || converse(&client, &shared.0, &shared.1));
            }
        });
        mock
    }

    pub fn host(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    /// Without their bodies.
    pub fn requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }

    pub fn count(&self, method: &str, part_of_target: &str) -> usize {
        self.requests().iter().filter(|request| request.is(method, part_of_target)).count()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
    }
}

fn converse(
    client: &TcpStream,
    log: &Mutex<Vec<Request>>,
    answer: &impl Fn(&Request) -> Reply,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    let mut reader = BufReader::new(client);
    // A client that tries TLS first must learn that this is no TLS server.
    if reader.fill_buf()?.first().is_some_and(|byte| !byte.is_ascii_uppercase()) {
        return (&mut &*client).write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    loop {
        let (words, headers) = Headers::read(&mut reader)?;
        let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
        let (method, target) = (words[0].clone(), words[1].clone());
        let mut request = Request { method, target, headers, body: Vec::new() };
        log.lock().unwrap().push(request.clone());
        request.body.resize(length, 0);
        reader.read_exact(&mut request.body)?;
        let reply = answer(&request);
        let opens_tunnel = request.method == "CONNECT" && reply.status == 200;
        reply.send(&request, client)?;
        if opens_tunnel {
            let port: u16 = request.target.rsplit(':').next().unwrap().parse().unwrap();
            return tunnel(client, port);
        }
    }
}

/// Joins `client` to a port on loopback.
pub fn tunnel(client: &TcpStream, port: u16) -> io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port))?;
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        to.shutdown(Shutdown::Both)
    };
    thread::scope(|scope| {
        scope.spawn(|| pump(&server, client));
        pump(client, &server)
    })
}
