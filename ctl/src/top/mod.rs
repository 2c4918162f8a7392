//! `senicctl top`: the terminal, and the keys.

mod view;

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use senic::Client;
use senic_ipc::control::Request;

use self::view::{Line, View};
use crate::daemon;

const REFRESH: Duration = Duration::from_secs(1);

/// Without a terminal, it prints the whole view once.
pub(crate) fn run(client: &Client) -> anyhow::Result<()> {
    let fetch = || daemon::fetch(client, &Request::Status).map(|status| View::new(&status));
    let (mut view, out) = (fetch()?, &mut io::stdout().lock());
    if !out.is_terminal() {
        return Ok(view
            .head
            .iter()
            .chain(&view.rows)
            .try_for_each(|line| writeln!(out, "{}", line.text))?);
    }
    let _screen = Screen::enter()?;
    let (mut first, mut due) = (0, Instant::now() + REFRESH);
    loop {
        let (width, height) = terminal::size()?;
        let room = usize::from(height).saturating_sub(view.head.len() + 1);
        first = first.min(view.rows.len().saturating_sub(room));
        draw(out, &view, first..view.rows.len().min(first + room), (width, height))?;
        if !event::poll(due.saturating_duration_since(Instant::now()))? {
            view = fetch().unwrap_or_else(|error| View::of_error(&error));
            due = Instant::now() + REFRESH;
        } else if let Event::Key(key) = event::read()? {
            first = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => first + 1,
                KeyCode::Up | KeyCode::Char('k') => first.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => first + room,
                KeyCode::PageUp => first.saturating_sub(room),
                KeyCode::Home => 0,
                KeyCode::End => view.rows.len(),
                _ => first,
            };
        }
    }
}

fn draw(
    out: &mut impl Write,
    view: &View,
    shown: std::ops::Range<usize>,
    (width, height): (u16, u16),
) -> io::Result<()> {
    let (last, all) = (shown.end, view.rows.len());
    let foot = format!(
        "{}-{last} of {all}, worst first; ↑ ↓ PgUp PgDn scroll, q quits",
        last.min(shown.start + 1)
    );
    let (mut frame, foot) = (Vec::new(), Line::plain(foot));
    let mut lines = view.head.iter().chain(&view.rows[shown]);
    for row in 0..height {
        queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
        if let Some(Line { text, style }) =
            if row + 1 == height { Some(&foot) } else { lines.next() }
        {
            let text = format!("{text:.*}", usize::from(width));
            queue!(frame, SetAttribute(*style), Print(text), SetAttribute(Attribute::Reset))?;
        }
    }
    out.write_all(&frame).and_then(|()| out.flush())
}

/// Dropping it leaves the terminal as it was.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
