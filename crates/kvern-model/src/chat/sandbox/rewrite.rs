//! Rewrites a template so that every value is weighed before anything reads through it or keeps it.
//!
//! This follows minijinja's grammar only as far as it takes to find each operand. Whatever it cannot
//! place is an error, and words are written out with spaces between them, so minijinja sees no
//! expression that was not seen here.

use minijinja::{Error, ErrorKind};

use super::scale::{FIELD, GLANCE, WEIGH, WEIGH_PART};
use super::tags::{self, is_name, is_number, is_string, unexpected};

type Result<T, E = String> = std::result::Result<T, E>;

/// A string literal up to this length costs no more to use than an instruction does.
const CHEAP_BYTES: usize = 256;
const CONSTANTS: [&str; 6] = ["true", "True", "false", "False", "none", "None"];
const CONNECTIVES: [&str; 11] = ["==", "!=", "<", ">", "<=", ">=", "in", "and", "or", "if", "else"];

pub(super) fn template(source: &str) -> Result<String, Error> {
    let rewritten = tags::rewrite_each(source, |is_statement, words| {
        let mut tag = Tag { words };
        let text = if is_statement { tag.statement()? } else { tag.expression()? };
        tag.peek().map_or(Ok(text), |word| Err(unexpected(Some(word))))
    });
    rewritten.map_err(|reason| Error::new(ErrorKind::SyntaxError, reason))
}

fn through(check: &str, text: &str) -> String {
    format!("{check}( {text} ).{FIELD}")
}

enum Operand {
    /// Known to be small, or already paid for.
    Weighed(String),
    Unweighed(String),
}

impl Operand {
    fn after(self, check: &str) -> String {
        match self {
            Self::Weighed(text) => text,
            Self::Unweighed(text) => through(check, &text),
        }
    }

    fn unchecked(self) -> String {
        let (Self::Weighed(text) | Self::Unweighed(text)) = self;
        text
    }
}

/// The words of a tag that are still to be read.
struct Tag<'a> {
    words: &'a [&'a str],
}

impl<'a> Tag<'a> {
    fn peek(&self) -> Option<&'a str> {
        self.words.first().copied()
    }

    fn take_if(&mut self, is_wanted: impl Fn(&str) -> bool) -> Option<&'a str> {
        let word = self.peek().filter(|word| is_wanted(word))?;
        self.words = &self.words[1..];
        Some(word)
    }

    fn take(&mut self, wanted: &[&str]) -> Option<&'a str> {
        self.take_if(|word| wanted.contains(&word))
    }

    fn require(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<&'a str> {
        self.take_if(is_wanted).ok_or_else(|| unexpected(self.peek()))
    }

    fn statement(&mut self) -> Result<String> {
        let keyword = self.require(is_name)?;
        let rest = match keyword {
            "if" | "elif" | "autoescape" => self.expression()?,
            "for" => {
                let names = self.declarations(&["in"])?;
                self.require(|word| word == "in")?;
                let items = self.expression()?;
                format!("{names} in {items} {}", self.take(&["recursive"]).unwrap_or_default())
            }
            "set" => self.assignment()?,
            "with" | "macro" => self.declarations(&[])?,
            "filter" => self.block_filters()?,
            "call" if self.take(&["("]).is_some() => {
                let parameters = self.declarations(&[")"])?;
                self.require(|word| word == ")")?;
                format!("( {parameters} ) {}", self.accessed()?.unchecked())
            }
            // These must end in a call, and its result is printed or dropped.
            "call" | "do" => self.accessed()?.unchecked(),
            _ if self.words.is_empty() => String::new(),
            _ => return Err(format!("unknown statement {keyword}")),
        };
        Ok(format!("{keyword} {rest}"))
    }

    /// Names that are being bound, and the values of any that have one, up to one of `ends`.
    fn declarations(&mut self, ends: &[&str]) -> Result<String> {
        let mut parts = Vec::new();
        while let Some(word) = self.take_if(|word| !ends.contains(&word)) {
            parts.push(match word {
                "=" => format!("= {}", self.expression()?),
                "(" | ")" | "," | "." => word.to_owned(),
                _ if is_name(word) => word.to_owned(),
                _ => return Err(unexpected(Some(word))),
            });
        }
        Ok(parts.join(" "))
    }

    fn assignment(&mut self) -> Result<String> {
        let target = self.declarations(&["=", "|"])?;
        Ok(match self.take(&["=", "|"]) {
            Some("=") => match self.items(None, WEIGH)? {
                (value, _) if target.contains('.') => {
                    format!("{target} = {}", through(WEIGH_PART, &format!("( {value} )")))
                }
                (value, marks) if marks.is_empty() => format!("{target} = {value}"),
                (tuple, _) => format!("{target} = {}", through(WEIGH, &format!("( {tuple} )"))),
            },
            Some(_) => format!("{target} | {}", self.block_filters()?),
            None => target,
        })
    }

    /// Filters on a block's text. Nothing can be wrapped round them, so the check is a filter too.
    fn block_filters(&mut self) -> Result<String> {
        let mut text = format!("{WEIGH} | {} | {WEIGH}", self.filter()?);
        while self.take(&["|"]).is_some() {
            text += &format!(" | {} | {WEIGH}", self.filter()?);
        }
        Ok(text)
    }

    fn filter(&mut self) -> Result<String> {
        let name = self.require(is_name)?;
        Ok(match self.take(&["("]) {
            Some(_) => format!("{name} ( {} )", self.items(Some(")"), WEIGH)?.0),
            None => name.to_owned(),
        })
    }

    /// Expressions up to `end`, and the marks that part them.
    fn items(&mut self, end: Option<&str>, check: &str) -> Result<(String, Vec<&'a str>)> {
        let (mut parts, mut marks) = (Vec::new(), Vec::new());
        while self.peek() != end {
            parts.push(if let Some(mark) = self.take(&[",", ":", "*", "**"]) {
                marks.push(mark);
                mark.to_owned()
            } else if let [name, "=", rest @ ..] = self.words {
                self.words = rest;
                format!("{} =", Some(name).filter(|name| is_name(name)).ok_or("unexpected `=`")?)
            } else if check == WEIGH {
                self.expression()?
            } else {
                through(check, &self.expression()?)
            });
        }
        self.take_if(|_| true);
        Ok((parts.join(" "), marks))
    }

    /// The result is weighed, since it is a truth value or one of the operands.
    fn expression(&mut self) -> Result<String> {
        let mut parts = Vec::new();
        loop {
            parts.extend(std::iter::from_fn(|| self.take(&["not"])).map(str::to_owned));
            parts.push(self.sum()?);
            if let ["not", "in", ..] = self.words {
                parts.extend(self.take(&["not"]).map(str::to_owned));
            }
            match self.take(&CONNECTIVES) {
                Some(connective) => parts.push(connective.to_owned()),
                None => return Ok(parts.join(" ")),
            }
        }
    }

    fn sum(&mut self) -> Result<String> {
        let (mut text, mut may_grow) = (self.product()?, false);
        while let Some(operator) = self.take(&["+", "~", "-"]) {
            may_grow |= operator != "-";
            text += &format!(" {operator} {}", self.product()?);
        }
        Ok(if may_grow { through(WEIGH, &text) } else { text })
    }

    fn product(&mut self) -> Result<String> {
        let mut text = self.power()?;
        while let Some(operator) = self.take(&["*", "/", "//", "%"]) {
            text += &format!(" {operator} {}", self.power()?);
            if operator == "*" {
                text = through(WEIGH, &text);
            }
        }
        Ok(text)
    }

    fn power(&mut self) -> Result<String> {
        let mut text = self.filtered()?;
        while self.take(&["**"]).is_some() {
            text += &format!(" ** {}", self.filtered()?);
        }
        Ok(text)
    }

    /// An operand with its filters and tests.
    fn filtered(&mut self) -> Result<String> {
        let mut operand = self.accessed()?;
        loop {
            operand = match self.take(&["|", "is"]) {
                Some("|") => {
                    let check = if self.peek() == Some("length") { GLANCE } else { WEIGH };
                    Operand::Unweighed(format!("{} | {}", operand.after(check), self.filter()?))
                }
                Some(_) => Operand::Weighed(self.test(operand)?),
                None => return Ok(operand.after(WEIGH)),
            };
        }
    }

    fn test(&mut self, operand: Operand) -> Result<String> {
        let not = self.take(&["not"]).unwrap_or_default();
        let name = self.require(is_name)?;
        let arguments = match self.peek().unwrap_or_default() {
            "(" => {
                self.take(&["("]);
                self.items(Some(")"), WEIGH)?.0
            }
            "and" | "or" | "if" | "else" | "is" => String::new(),
            "-" | "[" | "{" => self.accessed()?.after(WEIGH),
            word if is_name(word) || is_number(word) || is_string(word) => {
                self.accessed()?.after(WEIGH)
            }
            _ => String::new(),
        };
        let check = if arguments.is_empty() { GLANCE } else { WEIGH };
        Ok(format!("( {} is {not} {name} ( {arguments} ) )", operand.after(check)))
    }

    /// An operand with its sign, attributes, subscripts and calls.
    fn accessed(&mut self) -> Result<Operand> {
        if self.take(&["-"]).is_some() {
            return Ok(Operand::Weighed(format!("- {}", self.accessed()?.after(GLANCE))));
        }
        let mut operand = self.primary()?;
        while let Some(opening) = self.take(&[".", "[", "("]) {
            operand = Operand::Unweighed(match opening {
                "." => self.member(operand)?,
                "[" => {
                    let (index, marks) = self.items(Some("]"), WEIGH)?;
                    let check = if marks.is_empty() { GLANCE } else { WEIGH };
                    format!("{} [ {index} ]", operand.after(check))
                }
                _ => format!("{} ( {} )", operand.unchecked(), self.items(Some(")"), WEIGH)?.0),
            });
        }
        Ok(operand)
    }

    fn member(&mut self, operand: Operand) -> Result<String> {
        let name = self.require(|word| is_name(word) || is_number(word))?;
        Ok(if is_number(name) {
            format!("{} [ {name} ]", operand.after(GLANCE))
        } else if self.take(&["("]).is_some() {
            // `loop.changed` keeps its arguments.
            let arguments = self.items(Some(")"), WEIGH_PART)?.0;
            format!("{} . {name} ( {arguments} )", operand.after(WEIGH))
        } else {
            format!("{} . {name}", operand.unchecked())
        })
    }

    fn primary(&mut self) -> Result<Operand> {
        let word = self.require(|_| true)?;
        let (text, is_weighed) = match word {
            "(" => {
                let (inside, marks) = self.items(Some(")"), WEIGH)?;
                (format!("( {inside} )"), marks.is_empty())
            }
            "[" => (format!("[ {} ]", self.items(Some("]"), WEIGH)?.0), false),
            "{" => (format!("{{ {} }}", self.items(Some("}"), WEIGH)?.0), false),
            _ if is_string(word) => {
                let more = std::iter::from_fn(|| self.take_if(is_string));
                let text = Vec::from_iter([word].into_iter().chain(more)).join(" ");
                let is_cheap = text.len() <= CHEAP_BYTES;
                (text, is_cheap)
            }
            _ if is_number(word) => (word.to_owned(), true),
            _ if is_name(word) => (word.to_owned(), CONSTANTS.contains(&word)),
            _ => return Err(unexpected(Some(word))),
        };
        Ok(if is_weighed { Operand::Weighed(text) } else { Operand::Unweighed(text) })
    }
}
