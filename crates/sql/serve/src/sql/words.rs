//! What the statements that we parse ourselves need from the parser.

use datafusion::sql::sqlparser::parser::{Parser, ParserError};

use super::{folded, parse::is_word};

pub(super) type Parsed<T> = Result<T, ParserError>;

pub(super) trait Words {
    /// Takes these words, which are parted by spaces, if they all come next.
    fn words(&mut self, phrase: &str) -> bool;

    /// The value of the first phrase that comes next.
    fn one_of<T: Clone>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        choices.iter().find(|choice| self.words(choice.0)).map(|choice| choice.1.clone())
    }

    fn expect_words(&mut self, phrase: &str) -> Parsed<()>;

    /// An identifier, with its case folded.
    fn name(&mut self) -> Parsed<String>;
}

impl Words for Parser<'_> {
    fn words(&mut self, phrase: &str) -> bool {
        let is_next = phrase
            .split(' ')
            .enumerate()
            .all(|(at, word)| is_word(self.peek_nth_token_ref(at), word));
        phrase.split(' ').filter(|_| is_next).for_each(|_| self.advance_token());
        is_next
    }

    fn expect_words(&mut self, phrase: &str) -> Parsed<()> {
        if self.words(phrase) {
            Ok(())
        } else {
            self.expected(&phrase.to_uppercase(), self.peek_token())
        }
    }

    fn name(&mut self) -> Parsed<String> {
        self.parse_identifier().map(|name| folded(&name))
    }
}
