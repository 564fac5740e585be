//! Origins behind a SOCKS proxy.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;

use super::mock::tunnel;
use super::servers::*;
use super::site::Site;

/// Speaks versions 4, 4a and 5, and returns the port that the client wants.
fn handshake(mut client: &TcpStream) -> io::Result<u16> {
    let mut reader = BufReader::new(client);
    let mut take = |count: u8| {
        let mut bytes = vec![0; count.into()];
        reader.read_exact(&mut bytes).map(|()| bytes)
    };
    let port = |bytes: &[u8]| u16::from_be_bytes([bytes[0], bytes[1]]);
    let greeting = take(2)?;
    if greeting[0] == 4 {
        let request = take(6)?;
        let has_name = request[2..5] == [0, 0, 0] && request[5] != 0;
        for _ in 0..=u8::from(has_name) {
            reader.skip_until(0)?;
        }
        return client.write_all(&[0, 90, 0, 0, 0, 0, 0, 0]).map(|()| port(&request));
    }
    take(greeting[1])?;
    client.write_all(&[5, 2])?;
    let length = take(2)?[1];
    let user = take(length)?;
    let length = take(1)?[0];
    assert_eq!((&user[..], &take(length)?[..]), (USER.as_bytes(), SECRET.as_bytes()));
    client.write_all(&[1, 0])?;
    let length = if take(4)?[3] == 3 { take(1)?[0] } else { 4 };
    take(length)?;
    let wanted = port(&take(2)?);
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).map(|()| wanted)
}

#[test]
fn each_version_of_socks_carries_an_origin() {
    let site = Site::published();
    let server = site.world.serve();
    // It reaches this machine, and is not exempt from proxies as 127.0.0.1 is.
    let origin = server.url.replace("127.0.0.1", "0.0.0.0");
    let login = format!("{USER}:{SECRET}@");
    for (scheme, login) in
        [("socks4", ""), ("socks4a", ""), ("socks5", &login), ("socks5h", &login)]
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = format!("{scheme}://{login}{}", listener.local_addr().unwrap());
        let (report, ports) = mpsc::channel();
        thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let port = handshake(&client).unwrap();
                let _ = report.send(port);
                thread::spawn(move || tunnel(&client, port));
            }
        });
        let (heal, disk) = site.new_host("os", &[&origin]);
        site.finishes((heal.env("ALL_PROXY", proxy), disk), 1);
        assert!(origin.contains(&format!(":{}", ports.try_recv().unwrap())), "{scheme}");
    }
}
