//! A terminal for a plugin to run in.

#![allow(unsafe_code, reason = "the standard library has no terminals")]

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    process::{Child, Command},
    sync::{Arc, Mutex, Weak},
    thread::{self, JoinHandle},
    time::Duration,
};

pub const COLUMNS: u16 = 100;

pub struct Terminal {
    keyboard: Arc<File>,
    received: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Terminal {
    pub const CTRL_S: u8 = 0x13;
    pub const CTRL_Q: u8 = 0x11;

    /// Starts `command` in a new session, with a new terminal that controls it.
    pub fn run(mut command: Command) -> (Self, Child) {
        let flags = libc::O_NOCTTY | libc::O_NONBLOCK;
        let master = File::options().read(true).write(true).custom_flags(flags).open("/dev/ptmx").unwrap();
        let size = libc::winsize { ws_row: 40, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: `master` is open, `size` outlives the call, and the new descriptor has no other owner.
        let slave = unsafe {
            assert_eq!(libc::unlockpt(master.as_raw_fd()), 0);
            assert_eq!(libc::ioctl(master.as_raw_fd(), libc::TIOCSWINSZ, &size), 0);
            let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
            let slave = libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags);
            assert!(slave >= 0, "{}", io::Error::last_os_error());
            OwnedFd::from_raw_fd(slave)
        };
        command.env("TERM", "xterm").stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap());
        // SAFETY: between fork and exec the closure makes system calls and allocates nothing.
        unsafe {
            command.stderr(slave).pre_exec(|| {
                if libc::setsid() < 0 || libc::ioctl(0, libc::TIOCSCTTY, 0) < 0 {
                    return Err(io::Error::last_os_error());
                }
                Ok(())
            });
        }
        let child = command.spawn().unwrap();
        let (keyboard, received) = (Arc::new(master), Arc::default());
        let (master, sink) = (Arc::downgrade(&keyboard), Arc::clone(&received));
        let reader = thread::spawn(move || receive(&master, &sink));
        (Self { keyboard, received, reader }, child)
    }

    pub fn press(&self, key: u8) {
        (&*self.keyboard).write_all(&[key]).unwrap();
    }

    /// Closes the window.
    pub fn close(self) {
        drop(self.keyboard);
        self.reader.join().unwrap();
    }

    /// Everything that it has been sent.
    pub fn so_far(&self) -> String {
        String::from_utf8_lossy(&self.received.lock().unwrap()).into_owned()
    }

    /// What stays on the screen once the plugin has exited, with wrapped lines joined again.
    pub fn screen(self) -> String {
        self.reader.join().unwrap();
        let text = String::from_utf8_lossy(&self.received.lock().unwrap()).replace("\r\n", "\n");
        let (mut rows, mut chars) = (vec![String::new()], text.chars());
        while let Some(c) = chars.next() {
            match c {
                '\r' => {}
                '\x1b' => {
                    let mut digits = String::new();
                    let command = chars.by_ref().skip(1).find(|c| {
                        digits.extend(c.is_ascii_digit().then_some(c));
                        c.is_ascii_alphabetic()
                    });
                    match command {
                        Some('A') => rows.truncate(rows.len() - digits.parse::<usize>().unwrap()),
                        Some('J') => rows.last_mut().unwrap().clear(),
                        other => panic!("unknown escape {other:?}"),
                    }
                }
                _ => {
                    if c != '\n' && rows.last().unwrap().chars().count() == usize::from(COLUMNS) {
                        rows.push(String::new());
                    }
                    rows.last_mut().unwrap().push(c);
                    rows.extend((c == '\n').then(String::new));
                }
            }
        }
        rows.concat()
    }
}

/// Reads until either end is closed.
fn receive(master: &Weak<File>, received: &Mutex<Vec<u8>>) {
    let mut buffer = [0; 4096];
    while let Some(master) = master.upgrade() {
        match (&*master).read(&mut buffer) {
            Ok(count @ 1..) => received.lock().unwrap().extend(&buffer[..count]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(Duration::from_millis(5))
            }
            _ => return,
        }
    }
}
