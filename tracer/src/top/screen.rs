//! Draws the live view.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span},
    widgets::{Block, Borders, Cell, Paragraph, Row as TableRow, Table, TableState, Wrap},
};
use tracer_format::{
    amount::about,
    escape,
    ids::SECOND,
    names::fit,
    units::{counted, duration, signed_size, size},
};

use super::{
    OpenStack, Top,
    snapshot::HISTORY_SECONDS,
    table::{Level, Row, RowKey},
};

/// Taller bars would touch the row above.
const BARS: [char; 6] = ['▁', '▂', '▃', '▄', '▅', '▆'];
const FIGURE_WIDTH: u16 = 10;
const KEYS: [(&str, &str); 8] = [
    ("Tab", "view"),
    ("Enter", "open"),
    ("Esc", "back"),
    ("s", "sort"),
    ("/", "filter"),
    ("w", "save"),
    ("?", "keys"),
    ("q", "quit"),
];
const ALL_KEYS: [(&str, &str); 11] = [
    ("Tab", "Switch between processes, threads and stacks"),
    ("Enter, Right, l", "Open the row. A stack opens with its full names"),
    ("Esc, Left, h", "Go back, or clear the filter"),
    ("Up, Down, k, j", "Move by a row"),
    ("PgUp, PgDn, Home, End", "Move further"),
    ("s", "Sort by live bytes, growth or allocation rate"),
    ("/", "Filter by a name, or by any frame of a stack"),
    ("p, Space", "Pause the screen, while the trace goes on"),
    ("w", "Save the recording"),
    ("q, Ctrl-C", "Quit"),
    ("any key", "Close this list"),
];

pub fn draw(top: &Top, frame: &mut Frame, coloured: bool) {
    let tint = |colour| if coloured { Style::new().fg(colour) } else { Style::new() };
    let detail =
        if frame.area().height >= 16 && top.opened.is_none() && !top.shows_keys { 5 } else { 0 };
    let heights = [
        Constraint::Length(1),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(detail),
        Constraint::Length(1),
    ];
    let [title, tabs, body, detail, keys] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(headline(top, tint(Color::Yellow)), title);
    frame.render_widget(breadcrumbs(top, tint(Color::Cyan)), tabs);
    match top.opened {
        _ if top.shows_keys => {
            let line = |(key, meaning): (&str, &'static str)| {
                Line::from(vec![
                    Span::styled(format!(" {key:<23}"), tint(Color::Cyan).bold()),
                    meaning.into(),
                ])
            };
            frame.render_widget(Paragraph::new(Vec::from(ALL_KEYS.map(line))), body);
        }
        Some(OpenStack { stack, scrolled }) => {
            let stack = &top.snapshot.stacks[stack];
            let lines =
                stack.full_frames.iter().enumerate().skip(scrolled).take(body.height.into()).map(
                    |(at, text)| {
                        Line::styled(
                            format!(" {at:>3}  {text}"),
                            if at == stack.head { tint(Color::Cyan).bold() } else { Style::new() },
                        )
                    },
                );
            frame.render_widget(
                Paragraph::new(lines.collect::<Vec<_>>()).wrap(Wrap { trim: false }),
                body,
            );
        }
        None => table(top, frame, body, &tint),
    }
    let rule = Block::new().borders(Borders::TOP).border_style(Style::new().dim());
    frame.render_widget(Paragraph::new(details(top)).wrap(Wrap { trim: true }).block(rule), detail);
    let help = KEYS.iter().flat_map(|&(key, meaning)| {
        [Span::styled(key, tint(Color::Cyan).bold()), format!(" {meaning}  ").dim()]
    });
    let line = match () {
        _ if top.typing => Line::from(format!("filter: {}▏", escape::text(&top.scope.filter))),
        _ if !top.message.is_empty() => {
            Line::styled(escape::text(&top.message), tint(Color::Yellow))
        }
        _ => help.collect(),
    };
    frame.render_widget(line, keys);
}

fn headline(top: &Top, warning: Style) -> Line<'static> {
    let snapshot = &top.snapshot;
    let running = snapshot.processes.values().filter(|process| !process.ended).count();
    let state = match running {
        0 if snapshot.processes.is_empty() => "waiting for a process".into(),
        0 => "all have ended".into(),
        1 => format!("1 process  {} resident", size(snapshot.resident)),
        _ => format!("{running} processes  {} resident", size(snapshot.resident)),
    };
    let mut spans =
        vec!["tracer top".bold(), format!("  {}  {state}", duration(snapshot.now)).into()];
    spans.extend(
        (snapshot.lost > 0)
            .then(|| Span::styled(format!("  {} lost", counted(snapshot.lost, "event")), warning)),
    );
    spans.extend(top.paused.then(|| Span::styled("  PAUSED", warning.bold())));
    spans.into()
}

fn breadcrumbs(top: &Top, accent: Style) -> Line<'static> {
    let tabs = [
        (Level::Processes, " Processes "),
        (Level::Threads, " Threads "),
        (Level::Stacks, " Stacks "),
    ];
    let tabs = tabs.map(|(level, name)| {
        Span::styled(
            name,
            if level == top.scope.level { accent.reversed() } else { Style::new().dim() },
        )
    });
    let process = top
        .scope
        .process
        .and_then(|id| top.snapshot.processes.get(&id))
        .map(|process| format!(" of {}", process.label));
    let thread = top
        .scope
        .thread
        .and_then(|id| top.snapshot.threads.get(&id))
        .map(|label| format!(" › {label}"));
    let filter = (!top.scope.filter.is_empty())
        .then(|| format!(" with \"{}\"", escape::text(&top.scope.filter)));
    tabs.into_iter()
        .chain([process, thread, filter].into_iter().flatten().map(Span::from))
        .collect()
}

fn table(top: &Top, frame: &mut Frame, area: Rect, tint: &dyn Fn(Color) -> Style) {
    let sparkline_width = match area.width {
        ..70 => 0,
        70..110 => 10,
        _ => HISTORY_SECONDS,
    };
    // The others are the mark of the selected row, and a space between two columns.
    let name_width = usize::from(area.width)
        .saturating_sub(3 * usize::from(FIGURE_WIDTH) + sparkline_width + 2 + 4);
    let right = |text: String| Cell::from(Line::from(text).right_aligned());
    let titles = ["live", "growth/s", "alloc/s"].into_iter().enumerate();
    let titles = titles.map(|(at, title)| {
        right(format!("{}{title}", if at == top.order as usize { "▾" } else { "" }))
    });
    let name = ["process", "thread", "allocated in"][top.scope.level as usize];
    let header = [Cell::from(name)]
        .into_iter()
        .chain(titles)
        .chain([Cell::from(format!("last {sparkline_width} s"))]);
    // Only the visible rows are built.
    let (selected_index, visible) =
        (top.selected_index(), usize::from(area.height.saturating_sub(1)).max(1));
    let first = selected_index / visible * visible;
    let rows = top.rows.iter().skip(first).take(visible).map(|row| {
        let (about, name) = (about(row.estimated), fit(&row.name, name_width).into_owned());
        let callers = callers(top, row, name_width.saturating_sub(name.chars().count()));
        let growth = if row.growth as i64 == 0 {
            "-".into()
        } else {
            format!("{about}{}", signed_size(row.growth as i128))
        };
        TableRow::new([
            Cell::from(Line::from(vec![name.into(), callers.dim()])),
            right(match top.snapshot.processes[&row.process].is_traced {
                true => format!("{about}{}", size(row.live_history[0].max(0) as u64)),
                false => "not traced".into(),
            }),
            right(growth).style(if row.growth >= 1.0 { tint(Color::Red) } else { Style::new() }),
            right(if row.rate < 1.0 {
                "-".into()
            } else {
                format!("{about}{}", size(row.rate as u64))
            }),
            Cell::from(sparkline(row, sparkline_width, (top.snapshot.now / SECOND) as usize + 1))
                .style(tint(Color::Cyan)),
        ])
    });
    let figure = Constraint::Length(FIGURE_WIDTH);
    let table = Table::new(
        rows,
        [Constraint::Fill(1), figure, figure, figure, Constraint::Length(sparkline_width as u16)],
    );
    let table = table
        .header(TableRow::new(header).bold())
        .row_highlight_style(Style::new().bold())
        .highlight_symbol("▶ ");
    frame.render_stateful_widget(
        table,
        area,
        &mut TableState::new().with_selected(selected_index - first),
    );
}

/// As many callers as fit. They distinguish stacks that allocate in the same function.
fn callers(top: &Top, row: &Row, mut width: usize) -> String {
    let RowKey::Stack(at) = row.key else { return String::new() };
    let stack = &top.snapshot.stacks[at];
    let callers = stack.frames.iter().skip(stack.head + 1).map(|frame| format!(" < {frame}"));
    callers
        .take_while(|it| width.checked_sub(it.chars().count()).map(|left| width = left).is_some())
        .collect()
}

/// The scale runs from zero to the row's maximum, so that a steady value looks flat.
fn sparkline(row: &Row, width: usize, seconds_traced: usize) -> String {
    let live_history = &row.live_history[..width.min(seconds_traced)];
    let highest = live_history.iter().copied().max().unwrap_or(0).max(1) as f64;
    let bars = live_history.iter().rev().map(|&bytes| {
        BARS[(bytes.max(0) as f64 / highest * (BARS.len() - 1) as f64).round() as usize]
    });
    format!("{:>width$}", bars.collect::<String>())
}

fn details(top: &Top) -> String {
    match top.rows.get(top.selected_index()) {
        None if top.scope.filter.is_empty() => "No block has been seen here yet.".into(),
        None => "Nothing matches the filter. Esc clears it.".into(),
        Some(&Row { key: RowKey::Stack(at), .. }) => {
            top.snapshot.stacks[at].frames[top.snapshot.stacks[at].head..].join(" < ")
        }
        Some(row) => top.snapshot.processes[&row.process].details.clone(),
    }
}
