//! Carries progress bars to the outbox.
//!
//! indicatif draws each frame relative to the one before, so none of its frames could be skipped while
//! the terminal is stopped. Here its cursor movements are ignored and only the text of the latest frame
//! is kept. The outbox erases and draws that itself.

use std::{
    io, mem,
    sync::{Mutex, PoisonError},
};

use console::Term;
use indicatif::TermLike;

use super::{frame::Frame, writer};

/// What indicatif draws on in place of the terminal. It never blocks and never fails.
#[derive(Debug, Default)]
pub(crate) struct Canvas(Mutex<String>);

impl TermLike for Canvas {
    fn width(&self) -> u16 {
        Term::stderr().size().1.max(1)
    }

    fn height(&self) -> u16 {
        Term::stderr().size().0
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push_str(text);
        Ok(())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    fn flush(&self) -> io::Result<()> {
        let text = mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let rows = console::measure_text_width(&text).div_ceil(self.width().into());
        writer::show_bars(Frame { text, rows });
        Ok(())
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        Ok(())
    }
}
