//! `senicctl top`: drives the terminal, handles key presses, and refreshes the view.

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

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Shows the view until the user quits. If stdout is not a terminal, prints the whole view once.
pub(crate) fn run(client: &Client) -> anyhow::Result<()> {
    let fetch = || daemon::fetch(client, &Request::Status).map(|status| View::new(&status));
    let (mut view, out) = (fetch()?, &mut io::stdout().lock());
    if !out.is_terminal() {
        return Ok(view
            .header
            .iter()
            .chain(&view.rows)
            .try_for_each(|line| writeln!(out, "{}", line.text))?);
    }
    let _screen = TerminalGuard::enter()?;
    let (mut first_row, mut next_refresh) = (0, Instant::now() + REFRESH_INTERVAL);
    loop {
        let (width, height) = terminal::size()?;
        let page_rows = usize::from(height).saturating_sub(view.header.len() + 1);
        first_row = first_row.min(view.rows.len().saturating_sub(page_rows));
        draw(out, &view, first_row..view.rows.len().min(first_row + page_rows), (width, height))?;
        if !event::poll(next_refresh.saturating_duration_since(Instant::now()))? {
            view = fetch().unwrap_or_else(|error| View::from_error(&error));
            next_refresh = Instant::now() + REFRESH_INTERVAL;
        } else if let Event::Key(key) = event::read()? {
            first_row = match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Down | KeyCode::Char('j') => first_row + 1,
                KeyCode::Up | KeyCode::Char('k') => first_row.saturating_sub(1),
                KeyCode::PageDown | KeyCode::Char(' ') => first_row + page_rows,
                KeyCode::PageUp => first_row.saturating_sub(page_rows),
                KeyCode::Home => 0,
                KeyCode::End => view.rows.len(),
                _ => first_row,
            };
        }
    }
}

/// Draws one frame: the header, the rows in the range `shown`, and a footer on the last line.
fn draw(
    out: &mut impl Write,
    view: &View,
    shown: std::ops::Range<usize>,
    (width, height): (u16, u16),
) -> io::Result<()> {
    let (last, all) = (shown.end, view.rows.len());
    let footer = format!(
        "{}-{last} of {all}, worst first; ↑ ↓ PgUp PgDn scroll, q quits",
        last.min(shown.start + 1)
    );
    let (mut frame, footer) = (Vec::new(), Line::plain(footer));
    let mut lines = view.header.iter().chain(&view.rows[shown]);
    for row in 0..height {
        queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
        if let Some(Line { text, style }) =
            if row + 1 == height { Some(&footer) } else { lines.next() }
        {
            let text = format!("{text:.*}", usize::from(width));
            queue!(frame, SetAttribute(*style), Print(text), SetAttribute(Attribute::Reset))?;
        }
    }
    out.write_all(&frame).and_then(|()| out.flush())
}

/// Keeps the terminal in raw mode on the alternate screen, and restores it when dropped.
struct TerminalGuard;

impl TerminalGuard {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }
}

impl Drop for TerminalGuard {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, terminal::LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
