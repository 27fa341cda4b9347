//! The live view of `tracer top`: what is shown, and what each key does. The only user of ratatui.

mod screen;
mod snapshot;
mod table;
mod terminal;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use self::table::{Level, Order, Row, RowKey, Scope};
pub use self::{
    snapshot::{Snapshot, Snapshotter},
    terminal::{Input, Terminal},
};

const PAGE_ROWS: isize = 10;

/// A request from a key press that the caller must carry out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Quit,
    Save,
    Suspend,
}

/// A table that the user has descended from and can return to.
struct Parent {
    scope: Scope,
    selected: RowKey,
}

/// A stack that is shown in full, in place of the table.
#[derive(Clone, Copy)]
struct OpenStack {
    /// An index into [`Snapshot::stacks`].
    stack: usize,
    scrolled: usize,
}

#[derive(Default)]
pub struct Top {
    snapshot: Snapshot,
    scope: Scope,
    order: Order,
    rows: Vec<Row>,
    /// The selection follows its row when the order changes. `None` selects the first row.
    selected: Option<RowKey>,
    parents: Vec<Parent>,
    opened: Option<OpenStack>,
    typing: bool,
    /// The keys are listed in place of the table.
    shows_keys: bool,
    paused: bool,
    /// Shown until the next key.
    pub message: String,
}

impl Top {
    pub fn update(&mut self, snapshot: Snapshot) {
        if !self.paused {
            self.snapshot = snapshot;
            self.rebuild_rows();
        }
    }

    fn rebuild_rows(&mut self) {
        self.rows = table::rows(&self.snapshot, &self.scope, self.order);
    }

    fn selected_index(&self) -> usize {
        self.rows.iter().position(|row| Some(row.key) == self.selected).unwrap_or(0)
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        self.message.clear();
        let showed_keys = std::mem::take(&mut self.shows_keys);
        match key.code {
            KeyCode::Char(letter) if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return match letter {
                    'c' => Some(Action::Quit),
                    'z' => Some(Action::Suspend),
                    _ => None,
                };
            }
            _ if showed_keys => {}
            KeyCode::Char(letter) if self.typing => self.scope.filter.push(letter),
            KeyCode::Backspace if self.typing => drop(self.scope.filter.pop()),
            KeyCode::Enter if self.typing => self.typing = false,
            KeyCode::Esc
                if self.typing || (self.opened.is_none() && !self.scope.filter.is_empty()) =>
            {
                (self.typing, self.scope.filter) = (false, String::new())
            }
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Char('?') => self.shows_keys = true,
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
                (self.scope, self.parents, self.opened) =
                    (Scope { level, ..Scope::default() }, Vec::new(), None);
            }
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => self.enter(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => self.back(),
            KeyCode::Up | KeyCode::Char('k') => return self.move_selection(-1),
            KeyCode::Down | KeyCode::Char('j') => return self.move_selection(1),
            KeyCode::PageUp => return self.move_selection(-PAGE_ROWS),
            KeyCode::PageDown => return self.move_selection(PAGE_ROWS),
            KeyCode::Home => return self.move_selection(isize::MIN),
            KeyCode::End => return self.move_selection(isize::MAX),
            _ => {}
        }
        self.rebuild_rows();
        None
    }

    fn move_selection(&mut self, by: isize) -> Option<Action> {
        let moved =
            |from: usize, len: usize| from.saturating_add_signed(by).min(len.saturating_sub(1));
        match &mut self.opened {
            Some(OpenStack { stack, scrolled }) => {
                *scrolled = moved(*scrolled, self.snapshot.stacks[*stack].frames.len())
            }
            None => {
                self.selected =
                    self.rows.get(moved(self.selected_index(), self.rows.len())).map(|row| row.key)
            }
        }
        None
    }

    fn enter(&mut self) {
        let Some(&Row { key, process, .. }) =
            self.rows.get(self.selected_index()).filter(|_| self.opened.is_none())
        else {
            return;
        };
        let (level, thread) = match key {
            RowKey::Process(_) => (Level::Threads, None),
            RowKey::Thread(thread) => (Level::Stacks, Some(thread)),
            RowKey::Stack(stack) => return self.opened = Some(OpenStack { stack, scrolled: 0 }),
        };
        let inner = Scope { level, process: Some(process), thread, filter: String::new() };
        let scope = std::mem::replace(&mut self.scope, inner);
        self.parents.push(Parent { scope, selected: key });
        self.selected = None;
    }

    fn back(&mut self) {
        if self.opened.take().is_none()
            && let Some(parent) = self.parents.pop()
        {
            (self.scope, self.selected) = (parent.scope, Some(parent.selected));
        }
    }
}
