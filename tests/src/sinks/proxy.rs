//! Stands between a sink and a real server, to lose connections at chosen moments.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

/// What to do with some bytes from the client.
pub enum Verdict {
    Pass,
    /// The server gets them, and the client never hears the reply.
    LoseReply,
    /// The server gets them, and this runs between its reply and the client hearing that.
    BeforeReply(Box<dyn FnOnce() + Send>),
    /// The server does not get them. The client gets this, and the connection ends.
    Answer(&'static [u8]),
}

type Rule = Box<dyn FnMut(&[u8]) -> Verdict + Send>;

pub struct Proxy {
    pub port: u16,
    rule: Arc<Mutex<Rule>>,
}

impl Proxy {
    /// Forwards to a port on loopback. It passes everything until it is given a rule.
    pub fn start(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let port = listener.local_addr().expect("an address").port();
        let rule: Arc<Mutex<Rule>> = Arc::new(Mutex::new(Box::new(|_| Verdict::Pass)));
        let shared = Arc::downgrade(&rule);
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(rule) = shared.upgrade() else { return };
                thread::spawn(move || relay(&client, &TcpStream::connect(("127.0.0.1", target))?, &rule));
            }
        });
        Self { port, rule }
    }

    pub fn rule(&self, rule: impl FnMut(&[u8]) -> Verdict + Send + 'static) {
        *self.rule.lock().expect("the rule") = Box::new(rule);
    }
}

fn relay(mut client: &TcpStream, mut server: &TcpStream, rule: &Mutex<Rule>) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (is_muted, (defer, deferred)) = (&AtomicBool::new(false), mpsc::channel::<Box<dyn FnOnce() + Send>>());
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = server.read(&mut buffer) {
                deferred.try_iter().for_each(|act| act());
                if is_muted.load(Ordering::SeqCst) || client.write_all(&buffer[..length]).is_err() {
                    break;
                }
            }
            let _ = client.shutdown(Shutdown::Both);
        });
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            let verdict = rule.lock().expect("the rule")(&buffer[..length]);
            match verdict {
                Verdict::Pass => {}
                Verdict::LoseReply => is_muted.store(true, Ordering::SeqCst),
                Verdict::BeforeReply(act) => _ = defer.send(act),
                Verdict::Answer(reply) => {
                    let _ = client.write_all(reply);
                    break;
                }
            }
            if server.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        server.shutdown(Shutdown::Both)
    })
}
