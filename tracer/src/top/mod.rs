//! The live view of `tracer top`: what is shown, and what each key does. The only user of ratatui.

mod screen;
mod survey;
mod table;
mod terminal;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use self::table::{Key, Level, Order, Row, Scope};
pub use self::{
    survey::{Survey, Surveyor},
    terminal::{Input, Terminal},
};

const PAGE: isize = 10;

/// What a key asks of the command.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Quit,
    Save,
    Suspend,
}

#[derive(Default)]
pub struct Top {
    survey: Survey,
    scope: Scope,
    order: Order,
    rows: Vec<Row>,
    /// It stays on its row as they change places. Until it is moved, it is on the first.
    selected: Option<Key>,
    /// The way back.
    trail: Vec<(Scope, Option<Key>)>,
    /// The stack that is shown whole, and how far that is scrolled.
    opened: Option<(usize, usize)>,
    typing: bool,
    paused: bool,
    /// Shown until the next key.
    pub message: String,
}

impl Top {
    pub fn update(&mut self, survey: Survey) {
        if !self.paused {
            self.survey = survey;
            self.sum();
        }
    }

    fn sum(&mut self) {
        self.rows = table::rows(&self.survey, &self.scope, self.order);
    }

    fn place(&self) -> usize {
        self.rows.iter().position(|row| Some(row.key) == self.selected).unwrap_or(0)
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message.clear();
        match key.code {
            KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return [('c', Action::Quit), ('z', Action::Suspend)]
                    .into_iter()
                    .find(|it| it.0 == letter)
                    .map(|it| it.1);
            }
            KeyCode::Char(letter) if self.typing => self.scope.filter.push(letter),
            KeyCode::Backspace if self.typing => drop(self.scope.filter.pop()),
            KeyCode::Enter if self.typing => self.typing = false,
            KeyCode::Esc
                if self.typing || (self.opened.is_none() && !self.scope.filter.is_empty()) =>
            {
                (self.typing, self.scope.filter) = (false, String::new())
            }
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('w') => return Some(Action::Save),
            KeyCode::Char('/') => (self.typing, self.opened) = (true, None),
            KeyCode::Char('p' | ' ') => self.paused ^= true,
            KeyCode::Char('s') => {
                self.order = [Order::Growth, Order::Rate, Order::Live][self.order as usize];
                self.selected = None;
            }
            KeyCode::Tab => {
                let level =
                    [Level::Threads, Level::Stacks, Level::Processes][self.scope.level as usize];
                (self.scope, self.trail, self.opened) =
                    (Scope { level, ..Scope::default() }, Vec::new(), None);
            }
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => self.enter(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => self.back(),
            KeyCode::Up | KeyCode::Char('k') => return self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => return self.step(1),
            KeyCode::PageUp => return self.step(-PAGE),
            KeyCode::PageDown => return self.step(PAGE),
            KeyCode::Home => return self.step(isize::MIN),
            KeyCode::End => return self.step(isize::MAX),
            _ => {}
        }
        self.sum();
        None
    }

    fn step(&mut self, by: isize) -> Option<Action> {
        let moved =
            |from: usize, len: usize| from.saturating_add_signed(by).min(len.saturating_sub(1));
        match &mut self.opened {
            Some((stack, scrolled)) => {
                *scrolled = moved(*scrolled, self.survey.stacks[*stack].frames.len())
            }
            None => {
                self.selected =
                    self.rows.get(moved(self.place(), self.rows.len())).map(|row| row.key)
            }
        }
        None
    }

    fn enter(&mut self) {
        let Some(&Row { key, process, .. }) =
            self.rows.get(self.place()).filter(|_| self.opened.is_none())
        else {
            return;
        };
        let (level, thread) = match key {
            Key::Process(_) => (Level::Threads, None),
            Key::Thread(thread) => (Level::Stacks, Some(thread)),
            Key::Stack(stack) => return self.opened = Some((stack, 0)),
        };
        let inner = Scope { level, process: Some(process), thread, filter: String::new() };
        self.trail.push((std::mem::replace(&mut self.scope, inner), Some(key)));
        self.selected = None;
    }

    fn back(&mut self) {
        if self.opened.take().is_none()
            && let Some(outer) = self.trail.pop()
        {
            (self.scope, self.selected) = outer;
        }
    }
}
