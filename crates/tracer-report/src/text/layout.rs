//! Paragraphs and tables of plain text.

use std::io::{self, Write};

pub const WIDTH: usize = 100;

fn width(text: &str) -> usize {
    text.chars().count()
}

/// Wraps at spaces, and indents the lines after the first.
pub fn paragraph(out: &mut dyn Write, text: &str) -> io::Result<()> {
    let mut line = String::new();
    for word in text.split(' ') {
        if !line.is_empty() && width(&line) + 1 + width(word) > WIDTH {
            writeln!(out, "{line}")?;
            line = " ".into();
        }
        if !line.is_empty() {
            line.push(' ');
        }
        line.push_str(word);
    }
    writeln!(out, "{line}")
}

/// Writes items after a label, and goes on in a further line wherever the next item does not fit.
pub fn list(out: &mut dyn Write, label: &str, separator: &str, items: &[String]) -> io::Result<()> {
    let Some((first, others)) = items.split_first() else { return Ok(()) };
    let mut line = format!("    {label} {first}");
    for item in others {
        if width(&line) + width(separator) + 2 + width(item) > WIDTH {
            writeln!(out, "{}", std::mem::replace(&mut line, "     ".into()))?;
        }
        line += &format!(" {separator} {item}");
    }
    writeln!(out, "{line}")
}

/// The first column is aligned left and the others right.
pub fn table(out: &mut dyn Write, rows: &[Vec<String>]) -> io::Result<()> {
    let widest =
        |column| rows.iter().filter_map(|row| row.get(column)).map(|it: &String| width(it)).max();
    let widths: Vec<usize> = (0..).map_while(widest).collect();
    for row in rows {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, widest))| {
            // `format!` panics at a width above 65,535, and a name in a recording can be longer.
            let padding = " ".repeat(widest - width(cell));
            if column == 0 { format!("{cell}{padding}") } else { format!("  {padding}{cell}") }
        });
        writeln!(out, "{}", cells.collect::<String>().trim_end())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn table_aligns_cells_of_any_width() {
        let (long, mut out) = ("é".repeat(70_000), Vec::new());
        let rows = [vec![long.clone(), "1".into()], vec!["a".into(), "22".into()]];
        super::table(&mut out, &rows).unwrap();
        assert!(out == format!("{long}   1\na{}22\n", " ".repeat(70_001)).as_bytes());
    }
}
