//! The least that a durable AMQP broker can do, and so the limit of a machine: it appends what one producer sends to a
//! file, syncs that, confirms, and forwards to one consumer. It keeps no queue, and ignores acknowledgements.
//!
//! `relay PORT FILE` serves `triq bench` on loopback. `compare.py` builds and starts it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const READ_BYTES: usize = 4 << 20;

type Consumer = Arc<Mutex<Option<TcpStream>>>;

fn put_method(out: &mut Vec<u8>, (class, method): (u8, u8), fields: &[&[u8]]) {
    let size: u32 = 4 + fields.iter().map(|field| field.len() as u32).sum::<u32>();
    out.extend([METHOD, 0, u8::from(class != 10)]);
    out.extend(size.to_be_bytes());
    out.extend([0, class, 0, method]);
    fields.iter().for_each(|field| out.extend_from_slice(field));
    out.push(0xCE);
}

fn first_frame(input: &[u8]) -> Option<&[u8]> {
    input.get(..8 + u32::from_be_bytes(*input.get(3..)?.first_chunk()?) as usize)
}

fn serve(mut socket: TcpStream, path: &str, consumer: &Consumer) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.read_exact(&mut [0; 8])?;
    let (mut input, mut filled, mut log) = (vec![0; READ_BYTES], 0, None);
    let (mut replies, mut deliveries) = (Vec::new(), Vec::new());
    let (mut published, mut confirmed, mut body_left) = (0u64, 0u64, 0u64);
    put_method(&mut replies, (10, 10), &[]);
    socket.write_all(&std::mem::take(&mut replies))?;
    while let read @ 1.. = socket.read(&mut input[filled..])? {
        filled += read;
        let mut used = 0;
        while let Some(frame) = first_frame(&input[used..filled]) {
            used += frame.len();
            match (frame[0], frame.get(8).copied().zip(frame.get(10).copied())) {
                (HEADER, _) => body_left = frame[11..].first_chunk().copied().map_or(0, u64::from_be_bytes),
                (BODY, _) => {
                    body_left -= frame.len() as u64 - 8;
                    published += u64::from(body_left == 0);
                }
                (_, Some((60, 40))) => {
                    put_method(&mut deliveries, (60, 60), &[b"\x01b", &(published + 1).to_be_bytes(), &[0; 3]]);
                }
                // An acknowledgement and a `tune-ok` have no answer.
                (_, None | Some((60, 80) | (10, 31))) => {}
                (_, Some((class, method))) => {
                    match (class, method) {
                        (85, 10) => log = Some(File::create(path)?),
                        (60, 20) => *consumer.lock().expect("no thread panics") = Some(socket.try_clone()?),
                        _ => {}
                    }
                    put_method(&mut replies, (class, method + 1), &[]);
                }
            }
            if frame[0] != METHOD {
                deliveries.extend_from_slice(frame);
            }
        }
        if let Some(log) = log.as_mut().filter(|_| published > confirmed) {
            log.write_all(&deliveries)?;
            log.sync_data()?;
            confirmed = published;
            put_method(&mut replies, (60, 80), &[&confirmed.to_be_bytes(), &[1]]);
            socket.write_all(&replies)?;
            consumer.lock().expect("no thread panics").iter_mut().try_for_each(|it| it.write_all(&deliveries))?;
            deliveries.clear();
        } else {
            socket.write_all(&replies)?;
        }
        replies.clear();
        input.copy_within(used..filled, 0);
        filled -= used;
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, port, path] = &arguments[..] else { return Err(io::Error::other("usage: relay PORT FILE")) };
    let consumer = Consumer::default();
    for socket in TcpListener::bind(format!("127.0.0.1:{port}"))?.incoming() {
        let (socket, path, consumer) = (socket?, path.clone(), consumer.clone());
        std::thread::spawn(move || serve(socket, &path, &consumer).inspect_err(|error| eprintln!("relay: {error}")));
    }
    Ok(())
}
