//! rankbook in a real pseudo-terminal, and the screen that a terminal would show.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use super::{DEADLINE, RANKBOOK, Sandbox};

pub struct Pty {
    child: Box<dyn Child + Send + Sync>,
    master: Box<dyn MasterPty + Send>,
    keys: Box<dyn Write + Send>,
    terminal: Arc<Mutex<vt100::Parser>>,
    reader: Option<JoinHandle<()>>,
    cooked: String,
}

impl Pty {
    pub fn start(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let pair = native_pty_system().openpty(PtySize { rows: 40, cols: 120, ..PtySize::default() }).unwrap();
        let cooked = modes(&*pair.master);
        let mut command = CommandBuilder::new(RANKBOOK);
        command.args(arguments);
        command.cwd(sandbox.path(""));
        command.env("RANKBOOK_STORE", sandbox.path("store"));
        command.env("CUDA_VISIBLE_DEVICES", "");
        command.env("LC_ALL", "C.UTF-8");
        command.env("TERM", "xterm-256color");
        let child = pair.slave.spawn_command(command).unwrap();

        let terminal = Arc::new(Mutex::new(vt100::Parser::new(40, 120, 0)));
        let (mut output, parser) = (pair.master.try_clone_reader().unwrap(), terminal.clone());
        let reader = std::thread::spawn(move || {
            let mut bytes = [0; 1 << 16];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                parser.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self {
            child,
            keys: pair.master.take_writer().unwrap(),
            master: pair.master,
            terminal,
            reader: Some(reader),
            cooked,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().unwrap()
    }

    pub fn screen(&self) -> String {
        self.terminal.lock().unwrap().screen().contents()
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self
    }

    pub fn resize(&mut self, cols: u16, rows: u16) -> &mut Self {
        self.terminal.lock().unwrap().screen_mut().set_size(rows, cols);
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        self
    }

    #[track_caller]
    pub fn shows(&mut self, expected: &str) -> &mut Self {
        let began = Instant::now();
        loop {
            let is_over = self.reader.as_ref().is_none_or(JoinHandle::is_finished) || began.elapsed() > DEADLINE;
            let screen = self.screen();
            if screen.contains(expected) {
                return self;
            }
            assert!(!is_over, "{expected:?} never came on the screen:\n{screen}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits for the exit, checks that the terminal is as it was, and gives the exit code.
    #[track_caller]
    pub fn ends_cleanly(&mut self) -> u32 {
        super::eventually("the program exits", || self.child.try_wait().unwrap().is_some());
        self.reader.take().unwrap().join().unwrap();
        let terminal = self.terminal.lock().unwrap();
        assert!(!terminal.screen().alternate_screen() && !terminal.screen().hide_cursor());
        assert_eq!(terminal.screen().mouse_protocol_mode(), vt100::MouseProtocolMode::None);
        assert_eq!(modes(&*self.master), self.cooked);
        self.child.wait().unwrap().exit_code()
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            let _ = self.child.kill();
        }
    }
}

fn modes(master: &dyn MasterPty) -> String {
    format!("{:?}", master.get_termios().unwrap().local_flags)
}
