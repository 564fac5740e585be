//! What `rekindle run` and the guest agent tell each other, through a small drive: the mailbox.
//!
//! The host fills it with a [`Job`]. The agent overwrites the first sector with an [`Outcome`] as
//! soon as the program has ended, and again before it powers off. Each is a magic, then fields that
//! end in NUL, then an empty field.

const JOB_MAGIC: &str = "rekindle-job 1";
const OUTCOME_MAGIC: &str = "rekindle-outcome 1";
pub const SECTOR: usize = 512;

/// No text in it holds a NUL.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// The program, and its arguments.
    pub arguments: Vec<String>,
    /// Each is `NAME=VALUE`. Of two with one name, the later counts.
    pub env: Vec<String>,
    /// `USER` or `USER:GROUP`, by name or number. Empty for root.
    pub user: String,
    pub working_dir: String,
    /// The program gets the console as its terminal, in place of no input and a pipe for output.
    pub terminal: bool,
}

impl Job {
    /// Whole sectors.
    pub fn encode(&self) -> Vec<u8> {
        let mut fields = vec![JOB_MAGIC.to_owned()];
        fields.extend(self.arguments.iter().map(|argument| format!("argument={argument}")));
        fields.extend(self.env.iter().map(|variable| format!("env={variable}")));
        fields.push(format!("user={}", self.user));
        fields.push(format!("working_dir={}", self.working_dir));
        fields.push(format!("terminal={}", self.terminal));
        sectors(&fields)
    }

    pub fn decode(mailbox: &[u8]) -> Option<Self> {
        let mut job = Self::default();
        for (key, value) in fields(mailbox, JOB_MAGIC)? {
            match &*key {
                "argument" => job.arguments.push(value),
                "env" => job.env.push(value),
                "user" => job.user = value,
                "working_dir" => job.working_dir = value,
                "terminal" => job.terminal = value == "true",
                _ => {}
            }
        }
        Some(job)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// The program's exit status, or 128 plus the signal that ended it.
    pub status: u8,
    /// Why the program did not start.
    pub error: Option<String>,
    /// The guest may still hold output, and writes that the program did not flush.
    pub is_flushing: bool,
}

impl Outcome {
    /// One sector.
    pub fn encode(&self) -> Vec<u8> {
        let mut fields = vec![OUTCOME_MAGIC.to_owned(), format!("status={}", self.status)];
        fields.push(format!("flushing={}", self.is_flushing));
        let cut = |error: &String| format!("error={}", &error[..error.floor_char_boundary(400)]);
        fields.extend(self.error.iter().map(cut));
        sectors(&fields)
    }

    /// The guest can write anything, so the error comes back as one harmless line.
    pub fn decode(sector: &[u8; SECTOR]) -> Option<Self> {
        let fields = fields(sector, OUTCOME_MAGIC)?;
        let find = |name| fields.iter().find(|(key, _)| key == name).map(|(_, value)| value);
        let error = find("error").map(|error| error.replace(char::is_control, " "));
        let is_flushing = find("flushing").is_some_and(|value| value == "true");
        Some(Self { status: find("status")?.parse().ok()?, error, is_flushing })
    }
}

fn sectors(fields: &[String]) -> Vec<u8> {
    let mut bytes = fields.join("\0").into_bytes();
    bytes.resize((bytes.len() + 2).next_multiple_of(SECTOR), 0);
    bytes
}

fn fields(bytes: &[u8], magic: &str) -> Option<Vec<(String, String)>> {
    let text = String::from_utf8_lossy(bytes);
    let mut fields = text.split('\0').take_while(|field| !field.is_empty());
    fields.next().filter(|first| *first == magic)?;
    fields
        .map(|field| field.split_once('=').map(|(key, value)| (key.into(), value.into())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_keeps_empty_and_odd_arguments() {
        let arguments = ["sh", "", "a=b\n", &"é".repeat(600)].map(String::from).into();
        let job = Job { arguments, env: vec!["A==".into()], terminal: true, ..Job::default() };
        assert_eq!(Job::decode(&job.encode()), Some(job.clone()));
        assert_eq!(Outcome::decode(job.encode().first_chunk().unwrap()), None);
    }

    #[test]
    fn an_outcome_fits_a_sector_and_cannot_forge_a_line() {
        let error = Some(format!("a\nb{}", "é".repeat(600)));
        let outcome = Outcome { status: 127, error, is_flushing: true };
        let back = Outcome::decode(&outcome.encode().try_into().unwrap()).unwrap();
        assert!(back.status == 127 && back.is_flushing && back.error.unwrap().starts_with("a béé"));
    }
}
