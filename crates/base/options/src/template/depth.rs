//! Keeps a template from overflowing the stack.
//!
//! minijinja limits how deeply brackets and blocks nest. But it also recurses once for each link of
//! a chain (`elif`, `a + b + …`, `not not …`, `a.b.…`, `a | b | …`), with no limit. So chains are
//! measured first, from its own tokens, and what passes gets a stack that is large enough.

use minijinja::{
    Error, ErrorKind,
    machinery::{Token, tokenize},
};

const MAX_DEPTH: usize = 1000;
/// More than any token takes in a debug build.
const STACK_BYTES_PER_TOKEN: usize = 32 << 10;
const MAX_STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(super) enum Syntax {
    Template,
    /// What stands between `{{` and `}}`.
    Expression,
}

/// Runs `work`, which parses `source`, unless that is too deep.
pub(super) fn bounded<T>(
    source: &str,
    syntax: Syntax,
    work: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    let (depth, tokens) = measure(source, syntax);
    if depth > MAX_DEPTH {
        let why =
            format!("it chains or nests more than {MAX_DEPTH} `elif`s, operators and filters");
        return Err(Error::new(ErrorKind::SyntaxError, why));
    }
    let needed = tokens.saturating_mul(STACK_BYTES_PER_TOKEN).min(MAX_STACK_BYTES);
    stacker::maybe_grow(needed, needed, work)
}

/// What is between two brackets, or in one tag. Commas divide it into items.
#[derive(Default)]
struct Group {
    deepest_item: usize,
    /// In the current item.
    operators: usize,
    deepest_child: usize,
}

impl Group {
    fn depth(&self) -> usize {
        self.deepest_item.max(self.operators + self.deepest_child)
    }
}

/// The groups that are open, innermost last.
#[derive(Default)]
struct Tag {
    whole: Group,
    brackets: Vec<Group>,
    is_set: bool,
}

impl Tag {
    fn current(&mut self) -> &mut Group {
        self.brackets.last_mut().unwrap_or(&mut self.whole)
    }

    fn close_bracket(&mut self) {
        if let Some(closed) = self.brackets.pop() {
            let parent = self.current();
            parent.deepest_child = parent.deepest_child.max(closed.depth());
        }
    }

    fn depth(mut self) -> usize {
        while !self.brackets.is_empty() {
            self.close_bracket();
        }
        self.whole.depth()
    }
}

/// An upper bound on the length of any chain, and the number of tokens. The parser gets no further
/// than the first bad token, so neither does this.
fn measure(source: &str, syntax: Syntax) -> (usize, usize) {
    let in_expression = matches!(syntax, Syntax::Expression);
    let tokens = tokenize(source, in_expression, Default::default(), Default::default());
    // Each `elif` is inside the last, and each `set` may wrap the value of the last.
    let (mut across_tags, mut deepest_tag, mut count) = (0, 0, 0);
    let mut tag = Tag::default();
    for (token, _) in tokens.map_while(Result::ok) {
        count += 1;
        match token {
            Token::VariableEnd | Token::BlockEnd if tag.is_set => {
                across_tags += std::mem::take(&mut tag).depth();
            }
            Token::VariableEnd | Token::BlockEnd => {
                deepest_tag = deepest_tag.max(std::mem::take(&mut tag).depth());
            }
            Token::Ident("elif") => across_tags += 1,
            Token::Ident("set") => tag.is_set = true,
            Token::BracketOpen | Token::ParenOpen | Token::BraceOpen => {
                tag.current().operators += 1;
                tag.brackets.push(Group::default());
            }
            Token::BracketClose | Token::ParenClose | Token::BraceClose => tag.close_bracket(),
            Token::Comma => {
                let group = tag.current();
                *group = Group { deepest_item: group.depth(), ..Group::default() };
            }
            token => tag.current().operators += usize::from(is_operator(&token)),
        }
    }
    (across_tags + deepest_tag.max(tag.depth()), count)
}

fn is_operator(token: &Token<'_>) -> bool {
    use Token::*;
    match token {
        Ident(word) => ["and", "or", "not", "if", "in", "is"].contains(word),
        Str(_) | String(_) | Int(_) | Int128(_) | Float(_) => false,
        TemplateData(_) | VariableStart | BlockStart | Assign | Colon => false,
        _ => true,
    }
}
