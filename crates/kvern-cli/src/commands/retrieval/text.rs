//! The text of the retrieval check: codes among filler and other codes, and then the questions.

use std::ops::Range;

use anyhow::{Result, ensure};
use kvern::formats::SplitMix64;
use kvern::{EncodeOptions, Tokenizer};

const COLOURS: [&str; 16] = [
    "red", "green", "blue", "yellow", "black", "white", "grey", "brown", "pink", "purple",
    "orange", "golden", "silver", "copper", "crimson", "amber",
];
const ANIMALS: [&str; 32] = [
    "fox", "owl", "bear", "wolf", "hare", "deer", "crow", "swan", "lion", "tiger", "horse", "goat",
    "sheep", "mouse", "whale", "shark", "eagle", "snake", "frog", "duck", "otter", "camel",
    "zebra", "panda", "rabbit", "turtle", "spider", "monkey", "salmon", "parrot", "beetle",
    "donkey",
];
const PEOPLE: [&str; 6] = ["miller", "baker", "smith", "weaver", "farmer", "brewer"];
const GOODS: [&str; 6] = ["rye", "oats", "barley", "wheat", "salt", "malt"];
const OPENING: &str =
    "Some secret codes are hidden in the following ledger. Remember them all.\n\n";
const CLOSING: &str = "\nThe ledger ends here. These are the codes that it gave:\n\n";
/// As many as there are pairs of a colour and an animal.
pub const MOST_CODES: usize = COLOURS.len() * ANIMALS.len();

pub struct Text {
    pub tokens: Vec<u32>,
    /// Where the code lies in each question.
    pub answers: Vec<Range<usize>>,
}

/// A sentence with a code, and where the code lies in it.
struct Fact {
    tokens: Vec<u32>,
    answer: Range<usize>,
}

impl Text {
    /// At most `context` tokens, with `keys` codes that are asked for and `distractors` that are not.
    pub fn new(
        tokenizer: &Tokenizer,
        context: usize,
        [keys, distractors]: [usize; 2],
        seed: u64,
    ) -> Result<Self> {
        let encode = |text: &str| tokenizer.encode(text, EncodeOptions::default());
        let mut random = Random(SplitMix64(seed));
        let mut names = Vec::from_iter(0..MOST_CODES);
        random.shuffle(&mut names);
        let facts = Vec::from_iter(names[..keys + distractors].iter().map(|name| {
            let colour = COLOURS[name % COLOURS.len()];
            let question = format!("The code of the {colour} {} is", ANIMALS[name / COLOURS.len()]);
            let answered = format!("{question} {}", 10_000 + random.below(90_000));
            let answer = encode(&question).len()..encode(&answered).len();
            Fact { tokens: encode(&format!("{answered}.\n")), answer }
        }));
        let mut asked = Vec::from_iter(&facts);
        random.shuffle(&mut asked);
        asked.truncate(keys);

        let mut tokens = tokenizer.encode(OPENING, EncodeOptions::default().add_special(true));
        let closing = encode(CLOSING);
        let sentences = facts.iter().chain(asked.iter().copied());
        let fixed =
            tokens.len() + closing.len() + sentences.map(|it| it.tokens.len()).sum::<usize>();
        ensure!(
            fixed <= context,
            "the codes and the questions take {fixed} tokens, and the context has {context}: raise \
             -c, or lower --keys or --distractors"
        );
        // The codes lie evenly in the filler.
        let mut filler = 0;
        for (index, fact) in facts.iter().enumerate() {
            tokens.extend(&fact.tokens);
            loop {
                let sentence = encode(&random.filler());
                if (filler + sentence.len()) * facts.len() > (context - fixed) * (index + 1) {
                    break;
                }
                filler += sentence.len().max(1);
                tokens.extend(sentence);
            }
        }
        tokens.extend(closing);
        let mut answers = Vec::new();
        for Fact { tokens: sentence, answer } in asked {
            answers.push(tokens.len() + answer.start..tokens.len() + answer.end);
            tokens.extend(sentence);
        }
        Ok(Self { tokens, answers })
    }
}

struct Random(SplitMix64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        (self.0.next_u64() % limit as u64) as usize
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        items.sort_by_cached_key(|_| self.0.next_u64());
    }

    fn filler(&mut self) -> String {
        let person = PEOPLE[self.below(PEOPLE.len())];
        let goods = GOODS[self.below(GOODS.len())];
        format!("The {person} bought {} sacks of {goods}.\n", 2 + self.below(97))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_is_a_code_that_the_ledger_gave_and_the_text_fills_the_context() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/tiny-llama/hf");
        let tokenizer = kvern::ModelFiles::open(folder).unwrap().tokenizer().unwrap();
        let Text { tokens, answers } = Text::new(&tokenizer, 4000, [10, 20], 1).unwrap();
        assert!((3950..=4000).contains(&tokens.len()) && answers.len() == 10);

        let text = tokenizer.decode(&tokens);
        let (ledger, questions) = text.split_once(CLOSING).unwrap();
        assert_eq!(ledger.matches("The code of").count(), 30);
        for (answer, question) in answers.into_iter().zip(questions.lines()) {
            let code = tokenizer.decode(&tokens[answer]);
            assert!(code.trim().parse::<u32>().is_ok_and(|code| code >= 10_000), "{code:?}");
            assert!(question.ends_with(&format!("{code}.")), "{question}");
            assert_eq!(ledger.matches(question).count(), 1, "{question}");
        }
    }
}
