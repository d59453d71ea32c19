//! Settles colour depth and ASCII in one place. The terminal's own foreground and background are kept.

use rankbook_runs::layers::HeatScale;
use rankbook_runs::text::BARS;
use ratatui::buffer::Buffer;
use ratatui::style::{Color, Style};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Colours {
    None,
    Sixteen,
    Full,
}

#[derive(Clone, Copy, Debug)]
pub struct Theme {
    pub colours: Colours,
    pub ascii: bool,
}

impl Theme {
    pub fn from_environment(ascii: bool) -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable).unwrap_or_default().to_lowercase();
        let colours = match (variable("NO_COLOR"), variable("COLORTERM").as_deref()) {
            (Some(_), _) => Colours::None,
            (None, Some("truecolor" | "24bit")) => Colours::Full,
            (None, _) => Colours::Sixteen,
        };
        Self { colours, ascii: ascii || !locale.replace('-', "").contains("utf8") }
    }

    /// The colours are Okabe and Ito's, which can be told apart on black and on white, and a grey and a brown.
    pub(crate) fn line(&self, index: usize) -> Style {
        use Color::{Blue, Cyan, Green, LightBlue, LightRed, Magenta, Red, Yellow};

        let full = [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x888888, 0x996633];
        match self.colours {
            Colours::None => Style::new(),
            Colours::Sixteen => {
                Style::new().fg([Blue, Red, Cyan, Magenta, Yellow, Green, LightBlue, LightRed][index % 8])
            }
            Colours::Full => Style::new().fg(Color::from_u32(full[index % 8])),
        }
    }

    /// A cell of a heat map. Without full colour, its height shows the level.
    pub(crate) fn heat(&self, level: usize) -> (char, Style) {
        let [red, green, blue] = HeatScale::COLOURS[level];
        match self.colours {
            Colours::Full if !self.ascii => ('▇', Style::new().fg(Color::Rgb(red, green, blue))),
            _ => (BARS[level], self.line(0)),
        }
    }

    pub(crate) fn alarm(&self) -> Style {
        self.line(1).bold()
    }

    /// Converts a finished frame to ASCII if the terminal needs that, so that no view has to think of it.
    pub(crate) fn finish(&self, buffer: &mut Buffer) {
        for cell in buffer.content.iter_mut().filter(|cell| self.ascii && !cell.symbol().is_ascii()) {
            cell.set_char(in_ascii(cell.symbol().chars().next().unwrap_or(' ')));
        }
    }
}

fn in_ascii(symbol: char) -> char {
    match symbol {
        '\u{2801}'..='\u{28ff}' | '●' => '*',
        '─' => '-',
        '│' | '┊' | '‖' => '|',
        '┌' | '┐' | '└' | '┘' | '┤' | '├' | '┬' | '┴' | '┼' => '+',
        '▁' => '_',
        '▂' | '▃' | '·' => '.',
        '▄' | '▅' => ':',
        '▆' | '▇' | '━' => '=',
        '█' | '■' => '#',
        '▲' | '↑' => '^',
        '↓' => 'v',
        '✕' | '×' => 'x',
        '▶' | '▸' | '→' => '>',
        '←' | '◂' => '<',
        '◆' => 'o',
        'µ' => 'u',
        '…' => '~',
        _ => '?',
    }
}
