//! Who signs: a secret key, or a program that has the use of one, such as a KMS's client.

use std::io::{self, Seek, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use hex::FromHex;
use rekindle_format::{Document, PublicKey, SecretKey, Signature, Signed};

use crate::BuildError;
use crate::files::head;

/// Long enough for a person to touch a token. Other writers of the image wait meanwhile.
const TIME_LIMIT: Duration = Duration::from_secs(120);
const EXIT_POLL: Duration = Duration::from_millis(5);
const MAX_OUTPUT: usize = 1024;

pub enum Signer {
    Key(SecretKey),
    /// A line for `sh`, which reads the message and prints `key`'s signature of it.
    Command {
        line: String,
        key: PublicKey,
    },
}

impl Signer {
    pub fn public(&self) -> PublicKey {
        match self {
            Self::Key(key) => key.public(),
            Self::Command { key, .. } => *key,
        }
    }

    pub(crate) fn has_signed<T: Document>(&self, signed: &Signed<T>) -> bool {
        signed.signers().contains(&self.public())
    }

    pub fn sign<T: Document>(&self, document: &T) -> Result<Signed<T>, BuildError> {
        self.cosign(&Signed::unsigned(document)?)
    }

    pub(crate) fn cosign<T: Document>(&self, signed: &Signed<T>) -> Result<Signed<T>, BuildError> {
        let signature = match self {
            Self::Key(key) => key.sign(signed.message()),
            Self::Command { line, key } => {
                let signature = ask(line, signed.message(), TIME_LIMIT);
                let signature = signature.map_err(BuildError::SignCommand)?;
                if !key.verifies(signed.message(), &signature) {
                    let why = "its signature is not that of --key, in Ed25519, over its input";
                    return Err(BuildError::SignCommand(why.to_owned()));
                }
                signature
            }
        };
        Ok(signed.with_signature(self.public(), signature)?)
    }
}

fn ask(line: &str, message: &[u8], limit: Duration) -> Result<Signature, String> {
    let start = || {
        // A file, because Ed25519 reads its message twice, and `openssl` wants to know its size.
        let mut input = tempfile::tempfile()?;
        input.write_all(message)?;
        input.rewind()?;
        Command::new("sh").args(["-c", line]).stdin(input).stdout(Stdio::piped()).spawn()
    };
    let mut child = start().map_err(|why| format!("it cannot be started: {why}"))?;
    let output = output_of(&mut child, limit).inspect_err(|_| {
        let _ = child.kill().and_then(|()| child.wait());
    });
    decode(&output.map_err(|why| why.to_string())?).ok_or_else(|| {
        "it printed no signature: 64 bytes, raw, in hexadecimal or in Base64".to_owned()
    })
}

fn output_of(child: &mut Child, limit: Duration) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + limit;
    let late = || io::Error::other(format!("it did not end in {limit:?}"));
    let stdout = child.stdout.take().expect("it is piped");
    let (sender, printed) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || sender.send(head(stdout, MAX_OUTPUT as u64)))?;
    let bytes = printed.recv_timeout(limit).map_err(|_| late())??;
    if bytes.len() == MAX_OUTPUT {
        return Err(io::Error::other("it printed far more than a signature"));
    }
    loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(bytes),
            Some(status) => return Err(io::Error::other(format!("it ended with {status}"))),
            None if Instant::now() >= deadline => return Err(late()),
            None => thread::sleep(EXIT_POLL),
        }
    }
}

fn decode(output: &[u8]) -> Option<Signature> {
    let text = Vec::from_iter(output.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
    (output.try_into().ok())
        .or_else(|| Signature::from_hex(&text).ok())
        .or_else(|| BASE64_STANDARD.decode(&text).ok()?.try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_read_in_each_form_that_tools_print() {
        let signature = std::array::from_fn(|at| at as u8);
        for line in ["cat", "base64", "base64 -w0", "od -An -v -tx1"] {
            assert_eq!(ask(line, &signature, TIME_LIMIT), Ok(signature), "{line}");
        }
    }

    #[test]
    fn a_command_that_misbehaves_is_named_and_ended() {
        let long = TIME_LIMIT;
        let short = Duration::from_millis(50);
        for (line, limit, why) in [
            ("cat; exit 3", long, "exit status: 3"),
            ("head -c 63", long, "no signature"),
            ("exec yes", long, "far more"),
            ("exec sleep 600", short, "did not end"),
            ("exec sleep 600 >&-", short, "did not end"),
        ] {
            let refusal = ask(line, &[1; 64], limit).unwrap_err();
            assert!(refusal.contains(why), "{line}: {refusal}");
        }
    }
}
