//! Conversations: from OpenAI's messages and tools to a prompt, and from a reply's text back.

mod conversation;
mod reply;
mod tools;

pub use self::conversation::Conversation;
pub use self::reply::{Call, Part, ReplyParser};
pub use self::tools::CallStyle;
